"""The [[rules]], [flow] and [state] tables."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

from wake_gateway.config.patterns import check_patterns
from wake_gateway.config.policies.conditions import condition_for
from wake_gateway.config.policies.selection import check_ids, check_routes, check_selection, check_tools
from wake_gateway.config.values import Duration, Name, Section

MAX_WINDOW_DAYS = 30
MIN_LEASE_SECONDS, MAX_LEASE_SECONDS = 1, 60
POSTGRESQL_SCHEMES = ("postgresql://", "postgres://")

_ORIGIN = re.compile(r"(?:(?P<route>[^/:*]+)/)?(?:\*|tool:.+|agent:(?:[^#]+|.*://.*))")
_ARGUMENT = re.compile(r"(?!\$\.)[^.*\[\],]+(?:\.(?!\d+(?:\.|$))[^.*\[\],]+)*")
_SDK_ORIGIN = re.compile(r"user|memory:.+")


class Rule(Section, frozen=True):
    """One [[rules]] table: which calls it applies to, when it fires, and what happens then."""

    id: Name
    callers: tuple[str, ...] | None = None
    receivers: tuple[str, ...] | None = None
    routes: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    path_prefixes: tuple[str, ...] | None = None
    when: str | None = None
    action: Literal["deny", "ask"] = "deny"
    message: Name | None = None
    report_only: bool = False

    def __post_init__(self) -> None:
        check_selection("rule", self)
        if self.when is not None:
            try:
                condition_for(self.when)
            except ValueError as error:
                raise ValueError(f"{self.title}: {error}") from None

    @property
    def title(self) -> str:
        return f"{'flow rule' if isinstance(self, FlowRule) else 'rule'} {self.id}"


class FlowRule(Rule, frozen=True):
    """One [[flow.rules]] table: a rule that fires only if certain origins have entered the caller."""

    forbid_origins: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] | None = None
    arguments: tuple[str, ...] | None = None
    """With these, even none, it fires only if a value that steers the call has nobody to vouch for it."""
    vouched_by: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.forbid_origins and self.allow_origins is None:
            raise ValueError("a rule needs forbid_origins or allow_origins, or it refuses nothing")
        _check_origins("forbid_origins", self.forbid_origins)
        # An origin that only an SDK sees may be allowed, but not forbidden: the gateway could not enforce that.
        _check_origins("allow_origins", [each for each in self.allow_origins or () if not _SDK_ORIGIN.fullmatch(each)])
        if self.vouched_by is not None and self.arguments is None:
            raise ValueError("vouched_by: it applies to values, so name their arguments too, or write arguments = []")
        _check_origins("vouched_by", [each for each in self.vouchers if each != "user"])
        check_patterns("arguments", self.arguments)
        for path in self.arguments or ():
            if not _ARGUMENT.fullmatch(path):
                raise ValueError(
                    f'arguments: {path!r} must be a name or a dotted path, such as "payee.account". '
                    "Every value beneath it counts, so a list needs no index or *"
                )

    @property
    def vouchers(self) -> tuple[str, ...]:
        return () if self.arguments is None else ("user",) if self.vouched_by is None else self.vouched_by


def _check_origins(field: str, patterns: Collection[str]) -> None:
    check_patterns(field, list(patterns))
    for pattern in patterns:
        if not _ORIGIN.fullmatch(pattern):
            raise ValueError(
                f"{field}: the gateway never notes {pattern!r}. "
                'Write "tool:NAME", "agent:NAME" with no #instance, "ROUTE/tool:NAME" or "*"'
            )


class FlowSettings(Section, frozen=True):
    """The [flow] table: the flow rules, and how long an origin lasts."""

    window: Duration = Duration("15m")
    rules: tuple[FlowRule, ...] = ()

    def __post_init__(self) -> None:
        if self.window.seconds > MAX_WINDOW_DAYS * 86400:
            raise ValueError(f"window: {self.window} is longer than {MAX_WINDOW_DAYS} days")
        check_ids("rule", self.rules)

    def check_routes(self, routes: Collection[str]) -> None:
        """Refuses a rule that a misspelt route would switch off."""
        for rule in self.rules:
            in_origins = [found["route"] for each in rule.forbid_origins if (found := _ORIGIN.fullmatch(each))]
            check_routes(f"flow rule {rule.id}: routes", rule.routes or (), routes)
            check_routes(f"flow rule {rule.id}: forbid_origins", in_origins, routes)
            in_vouchers = [found["route"] for each in rule.vouchers if (found := _ORIGIN.fullmatch(each))]
            check_routes(f"flow rule {rule.id}: vouched_by", in_vouchers, routes)

    def notes(self, has_model_route: bool) -> list[str]:
        """What an operator should hear at start-up."""
        if has_model_route or not (names := [rule.id for rule in self.rules if "user" in rule.vouchers]):
            return []
        return [
            f'there is no model route, so Wake sees no prompts and "user" vouches for nothing in the flow '
            f'rule{"s" * (len(names) > 1)} {", ".join(names)}. Add a route of kind "model", and have agents call it'
        ]


def check_rules(rules: Sequence[Rule], flow: FlowSettings, routes: Collection[str]) -> None:
    """Checks [[rules]] against the rest of the file. Both kinds of rule give the cause `policy:<id>`."""
    check_ids("rule", (*rules, *flow.rules))
    for rule in rules:
        check_routes(f"rule {rule.id}: routes", rule.routes or (), routes)
        check_tools("rule", rule, routes)


class StateSettings(Section, frozen=True):
    """The [state] table: the database that holds the brake's state, and a replica's lease on it."""

    url: str | None = None
    lease: Duration = Duration("5s")

    def __post_init__(self) -> None:
        if self.url is not None and not self.url.startswith((*POSTGRESQL_SCHEMES, "${")):
            raise ValueError('url must start with "postgresql://". Leave it out for SQLite')
        if not MIN_LEASE_SECONDS <= self.lease.seconds <= MAX_LEASE_SECONDS:
            raise ValueError(f"lease must be from {MIN_LEASE_SECONDS}s to {MAX_LEASE_SECONDS}s")
