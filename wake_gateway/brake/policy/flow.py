"""Flow rules: which calls they select, and which origins in the caller they forbid."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from wake.schema.names import lineage, names_under, outermost
from wake_gateway.brake.policy.selector import PatternIndex, Selector, SelectorIndex
from wake_gateway.config.brake import FlowRule
from wake_gateway.config.patterns import LOCAL, matches_any
from wake_gateway.identity.caller import Caller

MAX_ORIGINS = 256
CACHED_ORIGINS = 8192

type Origin = tuple[str, str]
"""The route that content came through, and `tool:<name>` or `agent:<id>`.

`(reason, "*")` means that the caller counts as having every origin.
"""

EVERY = "*"
UNLISTED: Origin = (f"more than {MAX_ORIGINS} origins entered it, or an agent that it heard from", EVERY)
"""A condition can't read all of `origins`. Flow rules lose nothing, since origins that they forbid are kept."""
TRUNCATED_CHAIN: Origin = ("its chain of actors is cut, or that of an agent that it heard from", EVERY)


class FlowRules:
    """The flow rules of one configuration. A set of them is an integer with one bit for each rule."""

    def __init__(self, rules: Sequence[FlowRule], *, watches_all: bool = False) -> None:
        self.rules = rules
        self.watches_all = watches_all
        """Whether some rule's `when` reads `origins`, so that any origin may decide a verdict."""
        self._all = (1 << len(rules)) - 1
        self.selectors = SelectorIndex([Selector.of(rule) for rule in rules])
        self._forbidden = PatternIndex([rule.forbid_origins for rule in rules])
        self._allowed = PatternIndex([rule.allow_origins for rule in rules])
        self._restrictive = sum(1 << position for position, rule in enumerate(rules) if rule.forbid_origins)
        self._restrictive |= self._all & ~self._allowed.matching([EVERY])
        self._vouchers = PatternIndex([rule.vouchers for rule in rules])
        self.judging_values = sum(1 << place for place, rule in enumerate(rules) if rule.arguments is not None)
        self.listed_by = lru_cache(CACHED_ORIGINS)(self._listed_by)
        self.judges = lru_cache(CACHED_ORIGINS)(self._judges)
        self.watches_local = watches_all or any(
            rule.allow_origins is not None or any(map(_may_name_local, rule.forbid_origins)) for rule in rules
        )
        """Whether a verdict may depend on the results of local tools."""
        self.violated_by = lru_cache(CACHED_ORIGINS)(self._violated_by)
        self.matters = lru_cache(CACHED_ORIGINS)(self._matters)

    def _judges(self, caller: Caller) -> bool:
        """Whether a rule may judge the values of this caller, or of one that shares its content."""
        own = outermost(caller.name)
        return any(
            rule.callers is None
            or caller.chain_truncated
            or any(outermost(each.removesuffix("*")) == own or matches_any(each, caller.under) for each in rule.callers)
            for rule in self.rules
            if rule.arguments is not None
        )

    def _matters(self, origin: Origin) -> bool:
        """Whether some verdict may depend on it."""
        return self.watches_all or self.violated_by(origin) != 0

    def _listed_by(self, origin: Origin) -> int:
        """The rules whose `vouched_by` has it."""
        return self._vouchers.matching(_spellings(*origin, lineage)) if origin[1] != EVERY else 0

    def _violated_by(self, origin: Origin) -> int:
        route, name = origin
        if name == EVERY:
            return 0 if origin == UNLISTED else self._restrictive
        forbidden = self._forbidden.matching(_spellings(route, name, names_under))
        return forbidden | self._all & ~self._allowed.matching(_spellings(route, name, lineage))


def _spellings(route: str, origin: str, covering: Callable[[str], Sequence[str]]) -> list[str]:
    """The ways in which a rule may name an origin."""
    names = [origin]
    if origin.startswith("agent:"):
        names = [f"agent:{agent}" for agent in covering(origin.removeprefix("agent:"))]
    return names + [f"{route}/{each}" for each in names]


def _may_name_local(pattern: str) -> bool:
    local = f"tool:{LOCAL}"
    name = pattern if pattern.startswith(("tool:", "agent:")) else pattern.partition("/")[2] or pattern
    return name.startswith(local) or matches_any(name, [local])
