"""Spends charters' budgets, and counts their progress towards `done`."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from time import monotonic

from wake_gateway.brake.policy.charters import BudgetCounter, CompiledCharter, StoredCounter
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.brake.state.runtime import digest
from wake_gateway.brake.state.store import Store

BLOCK_CALLS, BUSY_SECONDS, LEAST_ROOM = 64, 0.01, 10_000
"""A lone gateway takes a block of calls at once from a busy budget with this much room. A crash wastes its rest."""


class Budgets:
    """Keeps the counts of charters' budgets and goals in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._done: dict[CompiledCharter, bool] = {}
        self._drawn: dict[StoredCounter, int] = {}
        self._spent_at = 0.0

    def forget(self) -> None:
        self._done = {}

    def forfeit_blocks(self) -> None:
        """The state may no longer be the one that counted them."""
        self._drawn = {}

    async def give_back(self) -> None:
        """Makes the stored counts exact."""
        drawn, self._drawn = self._drawn, {}
        if unused := {counter: -left for counter, left in drawn.items() if left}:
            await self._store.query(self._store.runtime.spend, unused)

    async def done_denial(self, charters: Iterable[CompiledCharter]) -> Denial | None:
        """The refusal of the first charter that is done."""
        for charter in charters:
            done = self._done.get(charter)
            if done is None:
                done = charter.is_done(await self._store.query(self._store.runtime.counts, [charter.serial]))
                # Another replica may finish it at any moment, but nothing undoes it.
                if done or self._store.is_exclusive:
                    self._done[charter] = done
            if done:
                return charter.done
        return None

    async def spend(self, budgets: Sequence[BudgetCounter], each: int = 1) -> BudgetCounter | None:
        """Charges all the budgets. If one is spent, it charges none and returns that one."""
        if each == len(budgets) == 1 and self._store.is_exclusive and await self._draw(budgets[0].counter):
            return None
        amounts: dict[StoredCounter, int] = {}
        for budget in budgets:
            amounts[budget.counter] = amounts.get(budget.counter, 0) + each
        spent = await self._store.query(self._store.runtime.spend, amounts)
        return None if spent is None else next(budget for budget in budgets if budget.counter == spent)

    async def _draw(self, counter: StoredCounter) -> bool:
        if left := self._drawn.get(counter):
            self._drawn[counter] = left - 1
            return True
        earlier, self._spent_at = self._spent_at, monotonic()
        if counter.limit <= LEAST_ROOM or (left is None and self._spent_at - earlier > BUSY_SECONDS):
            return False
        roomy = StoredCounter(counter.serial, counter.key, counter.limit - LEAST_ROOM)
        if await self._store.query(self._store.runtime.spend, {roomy: BLOCK_CALLS}) is not None:
            return False
        self._drawn[counter] = self._drawn.get(counter, 0) + BLOCK_CALLS - 1
        return True

    def record_success(
        self, call: Call, goals: Iterable[tuple[CompiledCharter, StoredCounter]], task: str | None
    ) -> Future[None] | None:
        if call.tool is None and task is None:
            return None
        steps = []
        for charter, goal in goals:
            if not self._done.get(charter):
                self._done.pop(charter, None)
                steps.append({goal: 1})
                if task is not None:
                    # Spent together with the goal, so that a task counts once however often it is polled.
                    key = digest(f"{goal.key} {call.receiver or call.route} {task}").hex()
                    steps[-1][StoredCounter(goal.serial, f"task {key}", 1)] = 1
        return self._store.submit_write(self._write, steps) if steps else None

    def _write(self, steps: Iterable[dict[StoredCounter, int]]) -> None:
        for step in steps:
            self._store.runtime.spend(step)
