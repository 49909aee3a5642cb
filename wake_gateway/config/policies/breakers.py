"""The [[breakers]] tables."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import msgspec

from wake_gateway.config.patterns import LOCAL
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
        if self.repeats and any(tool.startswith(LOCAL) for tool in self.tools or ()):
            raise ValueError("repeats compares results, and a local tool's result passes no route. Use refusals")


def check_breakers(breakers: Sequence[BreakerSettings], routes: Collection[str]) -> None:
    check_ids("breaker", breakers)
    for breaker in breakers:
        named = [pattern for pattern in breaker.routes or () if not pattern.startswith("http:")]
        check_routes(f"breaker {breaker.id}: routes", named, routes)
        check_tools("breaker", breaker, routes)
