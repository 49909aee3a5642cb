"""Reserves a call's worst case under its limits and budgets, and settles when the call ends."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from time import monotonic, time
from weakref import WeakValueDictionary

from wake_collector.content.models.usage import Usage
from wake_gateway.brake.notices.notifier import Notifier
from wake_gateway.brake.policy.charters import CompiledCharter
from wake_gateway.brake.policy.verdict import Call, Denial, Reserved
from wake_gateway.brake.spend.demands import Demand, by_model
from wake_gateway.brake.spend.ledger import Charge, Entry, Ledger
from wake_gateway.brake.spend.limits import Account, Limits, Shortfall, charter_accounts
from wake_gateway.brake.spend.prices import MAX_MODEL_LENGTH, Prices, load_library
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.store import Store
from wake_gateway.config.file import Config
from wake_gateway.config.policies.spend import Unit

WAIT_SECONDS = 5.0
"""How long a call waits for room that calls in progress may give back."""
RETRY_SECONDS = 0.05
UNSEEN_INPUT_TOKENS = 200_000
"""Reserved, as far as there is room, for input that a provider adds to a request."""
MAX_SETTLED = 10**16
"""Whatever a provider claims, sums must fit the store's integers."""

type ReadDemand = Callable[[], Demand | None]


class Meter:
    """Admits calls under [[limits]], and under charters' budgets of tokens and dollars."""

    def __init__(
        self, store: Store, config: Config, notices: Notifier, warn: Callable[[str, StateError], None]
    ) -> None:
        self._store, self._notices, self._warn = store, notices, warn
        self._ledger = Ledger(store.databases["wake_counts"])
        self._queues = WeakValueDictionary[str, asyncio.Lock]()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.written = config.limits
        self._limits, self._prices = Limits(config.limits), Prices(config.prices)
        self.local_patterns = self._limits.local_patterns

    def counts(self, call: Call) -> bool:
        """Whether a limit counts this call to a tool."""
        return bool(self._limits.accounts([call], is_model_call=False))

    async def sweep(self) -> None:
        await self._store.run_background(self._ledger.sweep, time())

    async def reserve(
        self, calls: Sequence[Call], charters: Iterable[CompiledCharter], read_demand: ReadDemand | None
    ) -> Reserved | Denial | None:
        """None if nothing counts these calls. Raises StateError."""
        demand, prices = read_demand() if read_demand else None, self._prices
        accounts = self._limits.accounts(calls, is_model_call=demand is not None)
        if demand is not None:
            accounts |= {account: 1 for charter in charters for account in charter_accounts(charter)}
        charges = []
        for account, count in accounts.items():
            if demand is None or account.unit is Unit.CALLS:
                charges.append(Charge(account, count, is_final=True))
                continue
            # With fallbacks, the reply may name a model that only the library knows.
            if account.unit is Unit.USD and not prices.is_ready_for("" if demand.fallbacks else demand.model):
                await asyncio.to_thread(load_library)
            if isinstance(charge := _worst_case(account, demand, prices), Denial):
                return self._told(account, charge)
            charges.append(charge)
        if not charges:
            return None
        taken = await self._store.query(self._ledger.reserve, charges, time())
        if isinstance(taken, Shortfall) and taken.may_clear:
            taken = await self._wait_for_room(charges, taken.account)
        if isinstance(taken, Shortfall):
            return self._told(taken.account, taken.denial())
        return _Reserved(taken, demand, prices, self._write)

    def _told(self, account: Account, denial: Denial) -> Denial:
        self._notices.send("limit", account.name, denial.message.replace("this call", "a call", 1))
        return denial

    async def _wait_for_room(self, charges: Sequence[Charge], account: Account) -> list[Entry] | Shortfall:
        """Calls queue, so that only the first keeps asking the store."""
        deadline = monotonic() + WAIT_SECONDS
        async with self._queues.setdefault(account.name, asyncio.Lock()):
            while True:
                taken = await self._store.query(self._ledger.reserve, charges, time())
                if not (isinstance(taken, Shortfall) and taken.may_clear and monotonic() < deadline):
                    return taken
                await asyncio.sleep(RETRY_SECONDS)

    def _write(self, settled: Sequence[tuple[Entry, int]]) -> None:
        def write() -> None:
            try:
                self._ledger.settle(settled)
            except StateError as error:
                self._warn("Wake could not settle a call, so all that it reserved stays counted", error)

        self._store.submit_write(write)


class _Reserved:
    def __init__(
        self,
        entries: Sequence[Entry],
        demand: Demand | None,
        prices: Prices,
        write: Callable[[Sequence[tuple[Entry, int]]], None],
    ) -> None:
        self._entries, self._demand, self._prices, self._write = entries, demand, prices, write
        self._since = time()

    def release(self) -> None:
        self._write([(entry, 0) for entry in self._entries])

    def settle(self, usage: Usage | None) -> None:
        if settled := [(entry, self._cost(entry, usage)) for entry in self._entries if entry.open_row]:
            self._write(settled)

    def _cost(self, entry: Entry, usage: Usage | None) -> int:
        if usage is None or (demand := self._demand) is None:
            return entry.amount
        if entry.account.unit is Unit.TOKENS or not (usage.input or usage.output):
            return usage.input + usage.output
        total = 0
        for model, used in by_model(usage):
            # Where the reply names no model with a price, it may have been the dearest.
            costs = self._costs(demand, [model] if model else [], used)
            if not (costs := costs or self._costs(demand, [name for name, _ in demand.attempts], used)):
                return entry.amount
            total += max(costs)
        return min(total, MAX_SETTLED)

    def _costs(self, demand: Demand, models: Iterable[str], used: Usage) -> list[int]:
        found = (self._prices.rates(demand.provider, model, used.input, self._since) for model in models)
        return [rates.cost(used) for rates in found if rates]


def _worst_case(account: Account, demand: Demand, prices: Prices) -> Charge | Denial:
    """Each model that is tried may use its whole cap before it declines. Refuses one that lacks a price it needs."""
    amounts = [0, 0]
    for model, cap in demand.attempts:
        output = min((prices.max_output(model) if cap is None else cap) * demand.replies, MAX_SETTLED)
        for place, tokens in enumerate((demand.input, demand.input + UNSEEN_INPUT_TOKENS * demand.has_unseen_input)):
            if account.unit is Unit.TOKENS:
                amounts[place] += tokens + output
            elif rates := prices.rates(demand.provider, model, tokens, time()):
                amounts[place] += rates.worst_cost(Usage(tokens, output))
            elif demand.model and not model:
                return account.denial("a fallback that the provider chooses has no price. Name each one.", unpriced="")
            else:
                return _unpriced(account, model)
    return Charge(account, amounts[0], max(amounts[1] - amounts[0], 0))


def _unpriced(account: Account, model: str) -> Denial:
    name = model[:MAX_MODEL_LENGTH]
    why = f"the model {name!r} has no price" if name else "the request names no model, so it has no price"
    return account.denial(f"{why}. Use another model, or ask the operator to add it to [prices].", unpriced=name)
