"""Everything in force at one moment, indexed so that a call costs one look-up however much there is."""

import math
from collections.abc import Iterable
from functools import lru_cache

import msgspec

from wake.schema.names import names_under
from wake_gateway.brake.policy.charters import BudgetCounter, CompiledCharter, StoredCounter
from wake_gateway.brake.policy.directives import Charter, Halt, Quarantine
from wake_gateway.brake.policy.rules import CompiledRule, RuleSet
from wake_gateway.brake.policy.selector import CallNames, SelectionCache, Selector, SelectorIndex, chosen
from wake_gateway.brake.policy.verdict import Call, Denial
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.http import MAX_CAUSES

CACHED_CALLS = 32768


type InForce = Halt | Quarantine | CompiledCharter


class CallMatch(msgspec.Struct, frozen=True):
    """What applies to a call, as far as is known without the time, the caller's origins and the charters' counts."""

    halted: Denial | None
    rules: int
    """The flow rules that select it, as bits."""
    call_rules: list[CompiledRule]
    """The [[rules]] that select it."""
    reads_origins: bool
    """Whether the `when` of one of those reads `origins`."""
    charters: list[CompiledCharter]
    expires: float
    forbidden: Denial | None
    budgets: list[BudgetCounter]
    with_goals: list[CompiledCharter]
    """The charters that refuse it once they are done."""
    goals: list[tuple[CompiledCharter, StoredCounter]]
    """The goals that it counts towards if it succeeds."""

    def charter_denial(self, now: float) -> Denial | None:
        if now < self.expires:
            return self.forbidden
        return _merged([*(each.expired for each in self.charters if each.expires <= now), self.forbidden])


class PolicySnapshot:
    """The halts, quarantines, charters and rules in force, oldest first. A change makes a new snapshot."""

    def __init__(self, directives: Iterable[InForce], rules: RuleSet) -> None:
        self.directives = {each.id: each for each in directives}
        self.rules, self.flow = rules, rules.flow
        self.halts = [each for each in self.directives.values() if isinstance(each, Halt)]
        self.quarantines = [each for each in self.directives.values() if isinstance(each, Quarantine)]
        self.charters = [each for each in self.directives.values() if isinstance(each, CompiledCharter)]
        self.has_goals = any(each.goals for each in self.charters)
        self.has_model_budgets = any(each.model_budgets for each in self.charters)
        named = (self.flow.selectors.local_patterns, *(each.local_patterns for each in self.charters))
        self.local_patterns = rules.selectors.local_patterns.union(*named)
        """How rules and charters name local tools."""
        self._halts = SelectorIndex([Selector() if each.fleet else _selector(each) for each in self.halts])
        self._charters = SelectorIndex([_selector(each.charter) for each in self.charters])
        self.halted = lru_cache(CACHED_CALLS)(self._halted)
        self._matches = SelectionCache(self._match)
        self.match = self._matches.of

    def clear_caches(self) -> None:
        """The caches are in reference cycles, so they would otherwise stay until the next garbage collection."""
        self.halted.cache_clear()
        self._matches.clear()

    def halts_on(self, caller: Caller, receiver: str | None) -> list[Halt]:
        return chosen(self._halts.matching_any(CallNames.of(Call(caller, "", "", None, receiver))), self.halts)

    def expired(self, caller: Caller, receiver: str | None, now: float) -> Denial | None:
        """The refusal from the charters that apply to this caller or receiver and have expired."""
        bits = self._charters.matching_any(CallNames.of(Call(caller, "", "", None, receiver)))
        return _merged(each.expired for each in chosen(bits, self.charters) if each.expires <= now)

    def next_expiry(self, after: float = 0) -> float:
        return min((each.expires for each in self.charters if each.expires > after), default=math.inf)

    def _halted(self, caller: Caller, receiver: str | None) -> Denial | None:
        halts = self.halts_on(caller, receiver)[:MAX_CAUSES]
        if not halts:
            return None
        first = halts[0]
        reason = f": {first.reason.rstrip('.')}" if first.reason else ""
        message = f"Wake refused this call: an operator halted {_who_is_halted(first, caller, receiver)}"
        return Denial(tuple(halt.id for halt in halts), f"{message} ({first.id}){reason}. Stop, and do not retry.")

    def _match(self, call: Call) -> CallMatch:
        names = CallNames.of(call)
        charters = chosen(self._charters.matching_any(names), self.charters)
        if call.is_local:
            charters = [each for each in charters if each.local_patterns]
        is_new_work = (call.tool is not None or call.is_message) and not call.continues
        counting = charters if is_new_work else []
        call_rules = chosen(self.rules.selectors.matching_all(names), self.rules.call_rules)
        return CallMatch(
            halted=self.halted(call.caller, call.receiver),
            rules=self.flow.selectors.matching_all(names),
            call_rules=call_rules,
            reads_origins=any("origins" in rule.reads for rule in call_rules),
            charters=charters,
            expires=min((each.expires for each in charters), default=math.inf),
            forbidden=_merged([each.forbids(call.caller, names) for each in charters]),
            budgets=[budget for each in counting for budget in each.budgets_for(names, call.incidental)],
            with_goals=[each for each in counting if each.goals],
            goals=[(each, goal) for each in charters if each.goals for goal in each.goals_for(names)],
        )


def _selector(directive: Halt | Charter) -> Selector:
    """It applies to calls by its agents or their sub-agents, to messages sent to them, and to calls with its tokens."""
    return Selector(directive.agents or None, directive.agents or None, tokens=directive.tokens or None)


def _who_is_halted(halt: Halt, caller: Caller, receiver: str | None) -> str:
    """Names only the part of the halt that applies to this call, so that a caller can't learn who else is halted."""
    if halt.fleet:
        return "every agent"
    if caller.token_id in halt.tokens:
        return "this token"
    for name in halt.agents:
        if name in caller.under or (receiver is not None and name in names_under(receiver)):
            return name
    return "an agent that this token's cut chain may hide"


def _merged(denials: Iterable[Denial | None]) -> Denial | None:
    """The first of `denials`, with the causes of all."""
    found = [each for each in denials if each]
    if not found:
        return None
    causes = tuple(dict.fromkeys(cause for each in found for cause in each.causes))
    return msgspec.structs.replace(found[0], causes=causes[:MAX_CAUSES])
