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
from wake_gateway.brake.spend import costs
from wake_gateway.brake.spend.accounts import Accounts
from wake_gateway.brake.spend.demands import Demand
from wake_gateway.brake.spend.known_inputs import MAX_KNOWN_TURNS, KnownInputs, Turn
from wake_gateway.brake.spend.ledger import Entry
from wake_gateway.brake.spend.limits import Account, Charge, Limits, Shortfall, charter_accounts
from wake_gateway.brake.spend.prices import Prices, load_library
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.store import Store
from wake_gateway.config.file import Config
from wake_gateway.config.policies.spend import Unit

WAIT_SECONDS = 5.0
"""How long a call waits for room that calls in progress may give back, while none of them ends."""
MAX_WAIT_SECONDS = 45.0
RETRY_SECONDS = 0.05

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
            if isinstance(charge := costs.worst_case(account, demand, prices), Denial):
                return self._told(account, charge)
            charges.append(charge)
        if not charges:
            return None
        turn: Turn | None = None
        wanted: _Charges = charges.copy
        if conversation := costs.conversation_of(calls[0], demand, charges):
            turn, wanted = conversation.turn, partial(costs.lowered, charges, demand, prices, conversation, self._known)
        taken = self.accounts.draw(wanted(), now := time()) or await self._take(wanted)
        if isinstance(taken, Denial):
            return taken
        return _Reserved(self.accounts, taken, replace(demand, context=None), prices, now, self._known, turn)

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
        if self.turn:
            costs.learn(self.known, self.turn, usage)
        settled = []
        for entry in self.entries:
            if entry.open_row:
                unit = entry.account.unit
                cost = costs.cost_of(usage, unit, self.demand, self.prices, self.since) if usage else None
                settled.append((entry, entry.amount if cost is None else cost))
        self.accounts.settle(settled)
