"""How a charter in force judges and counts calls."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from wake_gateway.brake.policy.cedar import CedarPolicy
from wake_gateway.brake.policy.directives import Charter
from wake_gateway.brake.policy.selector import CallNames, Selector, SelectorIndex, chosen
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.config.patterns import LOCAL
from wake_gateway.config.policies.spend import Unit
from wake_gateway.identity.caller import Caller


class StoredCounter(msgspec.Struct, frozen=True, order=True):
    """A count in the store that never passes `limit`. `serial` tells a charter from an earlier one of its name."""

    serial: int
    key: str
    limit: int


class BudgetCounter(msgspec.Struct, frozen=True):
    """One budget, and the refusal that it gives once it is spent."""

    counter: StoredCounter
    denial: Denial


class CompiledCharter:
    """A charter with its Cedar parsed and its selectors indexed, and the refusals that it can give."""

    def __init__(self, charter: Charter, serial: int) -> None:
        self.charter = charter
        self.id, self.scope = charter.id, charter.scope
        self.serial = serial
        self.expires = charter.expires or math.inf
        self.budgets: list[BudgetCounter] = []
        self.model_budgets: list[tuple[Unit, StoredCounter]] = []
        """Those of tokens and dollars, which model calls reserve and settle."""
        self._counters = [StoredCounter(serial, f"budget {n}", each.amount) for n, each in enumerate(charter.budget)]
        selectors = []
        for counter, each in zip(self._counters, charter.budget, strict=True):
            if each.unit is not Unit.CALLS:
                self.model_budgets.append((each.unit, counter))
                continue
            selectors.append(Selector(receivers=each.receivers, tools=each.tools))
            denial = self._denial("budget", f"its budget of {each.description} is spent")
            self.budgets.append(BudgetCounter(counter, denial))
        self.goals = [StoredCounter(serial, f"done {index}", each.calls) for index, each in enumerate(charter.done)]
        self.done = self._denial("done", f"its work is done ({'; '.join(each.description for each in charter.done)})")
        when = datetime.fromtimestamp(charter.expires or 0, UTC)
        self.expired = self._denial("expired", f"it expired at {when:%Y-%m-%dT%H:%M:%SZ}")
        self._budgets = SelectorIndex(selectors)
        self._goals = SelectorIndex([Selector(receivers=each.receivers, tools=each.tools) for each in charter.done])
        self._cedar = self._unreadable = None
        try:
            self._cedar = None if charter.never is None else CedarPolicy(charter.never)
        except ValueError as error:
            self._unreadable = self._denial("unreadable", str(error))
        self._never_local = (
            frozenset(tool for tool in self._cedar.tools if tool.startswith(LOCAL)) if self._cedar else ()
        )
        self.local_patterns = self._budgets.local_patterns.union(self._goals.local_patterns, self._never_local)

    def forbids(self, caller: Caller, names: CallNames) -> Denial | None:
        applies = self._never_local or not names.is_local
        detail = self._cedar.forbids(caller, names) if self._cedar and applies else None
        return self._denial("never", detail) if detail else self._unreadable

    def budgets_for(self, names: CallNames, is_incidental: bool) -> list[BudgetCounter]:
        bits = self._budgets.matching_tools(names)
        return chosen(bits & ~self._budgets.unconditional if is_incidental else bits, self.budgets)

    def goals_for(self, names: CallNames) -> list[StoredCounter]:
        return chosen(self._goals.matching_tools(names), self.goals)

    def used(self, counts: Mapping[tuple[int, str], int]) -> list[float]:
        """Of each budget, in the unit that it is written in."""
        budgets = zip(self.charter.budget, self._counters, strict=True)
        return [each.unit.as_written(counts.get((self.serial, counter.key), 0)) for each, counter in budgets]

    def is_done(self, counts: Mapping[tuple[int, str], int]) -> bool:
        return bool(self.goals) and all(counts.get((goal.serial, goal.key), 0) >= goal.limit for goal in self.goals)

    def _denial(self, why: str, detail: str) -> Denial:
        name = self.charter.name
        message = f"Wake refused this call under the charter {name}: {detail}. Do not retry it."
        return Denial((self.charter.id,), message, {"charter": name, "why": why, "detail": detail})
