"""Reserves a call's worst case under its limits and budgets, and settles when the call ends."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic, time
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from wake_collector.content.models.usage import Usage
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.notices.notifier import Notifier
from wake_gateway.brake.policy.charters import CompiledCharter
from wake_gateway.brake.policy.verdict import Call, Denial, Reserved
from wake_gateway.brake.spend.accounts import Accounts
from wake_gateway.brake.spend.demands import Demand, EstimatedUsage, by_model
from wake_gateway.brake.spend.known_inputs import Conversation, KnownInputs, Turn
from wake_gateway.brake.spend.ledger import Entry
from wake_gateway.brake.spend.limits import Account, Charge, Limits, Shortfall, charter_accounts
from wake_gateway.brake.spend.prices import MAX_MODEL_LENGTH, Prices, load_library
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.store import Store
from wake_gateway.config.file import Config
from wake_gateway.config.policies.spend import Unit
from wake_gateway.protocols.contexts import ModelContext

WAIT_SECONDS = 5.0
"""How long a call waits for room that calls in progress may give back, while none of them ends."""
MAX_WAIT_SECONDS = 45.0
LONG_INPUT_TOKENS = 4096
LARGE_SHARE = 100
"""A long context is worth a closer bound when this many calls like it wouldn't fit in the limit."""
MAX_KNOWN_TURNS = 20_000
RETRY_SECONDS = 0.05
UNSEEN_INPUT_TOKENS = 200_000
"""Reserved, as far as there is room, for input that a provider adds to a request."""
MAX_SETTLED = 10**16
"""Whatever a provider claims, sums must fit the store's integers."""

type ReadDemand = Callable[[], Demand | None]
type _Charges = Callable[[], Sequence[Charge]]
"""Asked again while a call waits, since its worst case falls if an earlier turn of its conversation ends."""


class Meter:
    """Admits calls under [[limits]], and under charters' budgets of tokens and dollars."""

    def __init__(
        self, store: Store, config: Config, notices: Notifier, warn: Callable[[str, StateError], None]
    ) -> None:
        self._notices = notices
        self.accounts = Accounts(store, warn)
        self._known: KnownInputs = BoundedDict(MAX_KNOWN_TURNS)
        self._queues = WeakValueDictionary[str, _Queue]()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.written = config.limits
        self._limits, self._prices = Limits(config.limits), Prices(config.prices)
        self.local_patterns = self._limits.local_patterns
        self.accounts.close_blocks()

    def counts(self, call: Call) -> bool:
        """Whether a limit counts this call to a tool."""
        return bool(self._limits.charges([call]))

    async def sweep(self) -> None:
        await self.accounts.sweep(time())

    async def reserve(
        self, calls: Sequence[Call], charters: Iterable[CompiledCharter], read_demand: ReadDemand | None
    ) -> Reserved | Denial | None:
        """None if nothing counts these calls. Raises StateError."""
        if (demand := read_demand() if read_demand else None) is not None:
            return await self._reserve_for_model(calls, charters, demand)
        if not (charges := self._limits.charges(calls)):
            return None
        taken = self.accounts.draw(charges, time()) or await self._take(partial(list, charges))
        return taken if isinstance(taken, Denial) else _Counted(self.accounts, taken)

    async def _reserve_for_model(
        self, calls: Sequence[Call], charters: Iterable[CompiledCharter], demand: Demand
    ) -> Reserved | Denial | None:
        accounts, prices = self._limits.model_accounts(calls), self._prices
        for charter in charters:
            accounts = [*accounts, *charter_accounts(charter)]
        # With fallbacks, the reply may name a model that only the library knows.
        is_ready = prices.is_ready_for("" if demand.fallbacks else demand.model)
        if not is_ready and any(account.unit is Unit.USD for account in accounts):
            await asyncio.to_thread(load_library)
        charges: list[Charge] = []
        for account in accounts:
            if isinstance(charge := _worst_case(account, demand, prices), Denial):
                return self._told(account, charge)
            charges.append(charge)
        if not charges:
            return None
        turn: Turn | None = None
        wanted: _Charges = charges.copy
        if (context := _long_context(demand, charges)) is not None:
            conversation = Conversation(f"{calls[0].caller.name} {calls[0].path}", context)
            turn, wanted = conversation.turn, partial(self._lowered, charges, demand, conversation)
        taken = self.accounts.draw(wanted(), now := time()) or await self._take(wanted)
        if isinstance(taken, Denial):
            return taken
        return _Reserved(self.accounts, taken, replace(demand, context=None), prices, now, self._known, turn)

    def _lowered(self, charges: list[Charge], demand: Demand, conversation: Conversation) -> list[Charge]:
        closer = replace(demand, input=min(demand.input, conversation.most_input(self._known) or demand.input))
        found = (_worst_case(charge.account, closer, self._prices) for charge in charges)
        return [new if isinstance(new, Charge) else old for new, old in zip(found, charges, strict=True)]

    async def _take(self, charges: _Charges) -> list[Entry] | Denial:
        taken = await self.accounts.take(charges(), time())
        if isinstance(taken, Shortfall) and taken.may_clear:
            taken = await self._wait_for_room(charges, taken)
        return self._told(taken.account, taken.denial()) if isinstance(taken, Shortfall) else taken

    def _told(self, account: Account, denial: Denial) -> Denial:
        self._notices.send("limit", account.name, denial.message.replace("this call", "a call", 1))
        return denial

    async def _wait_for_room(self, charges: _Charges, lack: Shortfall) -> list[Entry] | Shortfall:
        """Calls queue, so that only the first keeps asking the store."""
        came, queue = monotonic(), self._queues.setdefault(lack.account.name, _Queue(lack.used))
        async with queue.turn:
            while True:
                taken = await self.accounts.take(charges(), time())
                if not isinstance(taken, Shortfall) or taken.used != queue.used:
                    queue.moved_at = monotonic()
                if not isinstance(taken, Shortfall) or not taken.may_clear:
                    return taken
                queue.used = taken.used
                if monotonic() >= min(max(came, queue.moved_at) + WAIT_SECONDS, came + MAX_WAIT_SECONDS):
                    return taken
                await asyncio.sleep(RETRY_SECONDS)


class _Queue:
    """The calls that wait for room in one account, and when its count last changed."""

    def __init__(self, used: int) -> None:
        self.turn, self.used, self.moved_at = asyncio.Lock(), used, 0.0


class _Counted(msgspec.Struct, gc=False):
    accounts: Accounts
    entries: Sequence[Entry]

    def release(self) -> None:
        self.accounts.settle([(entry, 0) for entry in self.entries])

    def settle(self, usage: Usage | None) -> None:
        """A count of calls is right from the start."""


class _Reserved(_Counted, gc=False):
    demand: Demand
    prices: Prices
    since: float
    known: KnownInputs
    turn: Turn | None

    def settle(self, usage: Usage | None) -> None:
        if self.turn and usage and usage.input and not isinstance(usage, EstimatedUsage):
            self.known.put(self.turn, usage.input)
        self.accounts.settle([(entry, self._cost(entry, usage)) for entry in self.entries if entry.open_row])

    def _cost(self, entry: Entry, usage: Usage | None) -> int:
        if usage is None:
            return entry.amount
        if entry.account.unit is Unit.TOKENS or not (usage.input or usage.output):
            return usage.input + usage.output
        total = 0
        for model, used in by_model(usage):
            # Where the reply names no model with a price, it may have been the dearest.
            cost = self._dearest([(model, None)], used) if model else -1
            if cost < 0 and (cost := self._dearest(self.demand.attempts, used)) < 0:
                return entry.amount
            total += cost
        return min(total, MAX_SETTLED)

    def _dearest(self, attempts: Iterable[tuple[str, object]], used: Usage) -> int:
        """-1 if none of the models has a price."""
        cost = -1
        for model, _ in attempts:
            if rates := self.prices.rates(self.demand.provider, model, used.input, self.since):
                cost = max(cost, rates.cost(used))
        return cost


def _long_context(demand: Demand, charges: Sequence[Charge]) -> ModelContext | None:
    """The context, if earlier turns may bound it. Fallbacks' counts are sums, and Ollama's leave out its cache."""
    if demand.input < LONG_INPUT_TOKENS or demand.fallbacks or demand.provider == "ollama":
        return None
    is_large = any(not charge.is_final and charge.amount * LARGE_SHARE > charge.account.allowed for charge in charges)
    return demand.context if is_large else None


def _worst_case(account: Account, demand: Demand, prices: Prices) -> Charge | Denial:
    if account.unit is Unit.CALLS:
        return Charge(account, 1, is_final=True)
    if isinstance(least := _worst_amount(account, demand, demand.input, prices), Denial):
        return least
    if not demand.has_unseen_input:
        return Charge(account, least)
    most = _worst_amount(account, demand, demand.input + UNSEEN_INPUT_TOKENS, prices)
    return most if isinstance(most, Denial) else Charge(account, least, max(most - least, 0))


def _worst_amount(account: Account, demand: Demand, tokens: int, prices: Prices) -> int | Denial:
    """Each model that is tried may use its whole cap before it declines. Refuses one that lacks a price it needs."""
    amount = 0
    for model, cap in demand.attempts:
        output = min((prices.max_output(model) if cap is None else cap) * demand.replies, MAX_SETTLED)
        if account.unit is Unit.TOKENS:
            amount += tokens + output
        elif rates := prices.rates(demand.provider, model, tokens, time()):
            amount += rates.worst_cost(Usage(tokens, output))
        elif demand.model and not model:
            return account.denial("a fallback that the provider chooses has no price. Name each one.", unpriced="")
        else:
            return _unpriced(account, model)
    return amount


def _unpriced(account: Account, model: str) -> Denial:
    name = model[:MAX_MODEL_LENGTH]
    why = f"the model {name!r} has no price" if name else "the request names no model, so it has no price"
    return account.denial(f"{why}. Use another model, or ask the operator to add it to [prices].", unpriced=name)
