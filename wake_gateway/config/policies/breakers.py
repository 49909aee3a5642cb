"""The [[breakers]] tables."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec

from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.patterns import LOCAL, matches_any
from wake_gateway.config.policies.selection import check_ids, check_routes, check_selection, check_tools
from wake_gateway.config.values import Duration, Name, Section

MAX_COUNT = 1000


class BreakerSettings(Section, frozen=True):
    """One [[breakers]] table: which calls it watches, when it trips, and what it then does."""

    id: Name
    callers: tuple[str, ...] | None = None
    receivers: tuple[str, ...] | None = None
    routes: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    path_prefixes: tuple[str, ...] | None = None
    repeats: Annotated[int, msgspec.Meta(ge=3, le=MAX_COUNT)] | None = None
    refusals: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)] | None = None
    per: Duration = Duration("1m")
    action: Literal["halt", "notify"] = "halt"

    def __post_init__(self) -> None:
        check_selection("breaker", self)
        if self.repeats is None and self.refusals is None:
            raise ValueError("a breaker needs repeats or refusals, or it never trips")


def check_breakers(breakers: Sequence[BreakerSettings], routes: Mapping[str, RouteSettings]) -> None:
    check_ids("breaker", breakers)
    for breaker in breakers:
        named = [pattern for pattern in breaker.routes or () if not pattern.startswith("http:")]
        check_routes(f"breaker {breaker.id}: routes", named, routes)
        check_tools("breaker", breaker, routes)
        if named and len(named) == len(breaker.routes or ()):
            chosen = (route for name, route in routes.items() if any(matches_any(each, (name,)) for each in named))
            _check_reach(breaker, list(chosen))


def _check_reach(breaker: BreakerSettings, routes: Sequence[RouteSettings]) -> None:
    """Refuses keys that no call on the breaker's routes could match."""
    kinds, never = {route.kind for route in routes}, f"breaker {breaker.id} could never trip"
    if breaker.receivers and "a2a" not in kinds:
        raise ValueError(f"{never}: receivers: only A2A messages have one, and none of its routes is an A2A route")
    if not breaker.tools or "mcp" in kinds or any(route.paths for route in routes):
        return
    if "model" not in kinds:
        raise ValueError(f"{never}: tools: its routes are A2A routes, which carry no tool calls")
    if breaker.repeats and not any(each.startswith(LOCAL) for each in breaker.tools):
        raise ValueError(f'{never} on repeats: tools: on a model route only local tools repeat, as in "local:Bash"')
