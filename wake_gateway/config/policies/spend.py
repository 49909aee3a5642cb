"""The [[limits]] and [prices] tables."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Annotated

import msgspec

from wake_gateway.config.patterns import check_given
from wake_gateway.config.policies.selection import check_ids, check_routes, check_selection, check_tools
from wake_gateway.config.values import Duration, Name, Section

NANODOLLARS = 10**9
"""To the dollar. Money is counted in whole nanodollars, so that sums are exact."""
MAX_PERIOD_DAYS = 366

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Dollars = Annotated[float, msgspec.Meta(ge=0, le=10**9)]


class Unit(StrEnum):
    """What a limit or a budget counts. Tokens are input and output together."""

    CALLS = "calls"
    TOKENS = "tokens"
    USD = "usd"

    def as_written(self, amount: int) -> float:
        return amount / NANODOLLARS if self is Unit.USD else amount

    def describe(self, amount: int) -> str:
        if self is Unit.USD:
            return f"{amount / NANODOLLARS:,.6f}".rstrip("0").removesuffix(".") + " USD"
        return f"{amount:,} {self.removesuffix('s') if amount == 1 else self}"


class Allowance(Section, frozen=True):
    """The base class of a table that allows so many calls, tokens or dollars."""

    calls: Count | msgspec.UnsetType = msgspec.UNSET
    tokens: Count | msgspec.UnsetType = msgspec.UNSET
    usd: Dollars | msgspec.UnsetType = msgspec.UNSET
    tools: tuple[str, ...] | None = None
    receivers: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if (self.calls, self.tokens, self.usd).count(msgspec.UNSET) != len(Unit) - 1:
            raise ValueError("give one of calls, tokens and usd. To count two of them, write two tables")
        check_given(tools=self.tools, receivers=self.receivers)
        if self.unit is not Unit.CALLS and (self.tools or self.receivers):
            raise ValueError(f"only model calls use {self.unit}, so it can't go with tools or receivers")

    @property
    def unit(self) -> Unit:
        return next(unit for unit in Unit if getattr(self, unit) is not msgspec.UNSET)

    @property
    def amount(self) -> int:
        return round(self.usd * NANODOLLARS) if self.usd else self.calls or self.tokens or 0


class LimitSettings(Allowance, frozen=True, kw_only=True):
    """One [[limits]] table: how much the calls that it selects may use in any period of the length `per`."""

    id: Name
    per: Duration
    callers: tuple[str, ...] | None = None
    routes: tuple[str, ...] | None = None
    path_prefixes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_selection("limit", self)
        if not 1 <= self.per.seconds <= MAX_PERIOD_DAYS * 86400:
            raise ValueError(f"per must be from 1s to {MAX_PERIOD_DAYS}d")


class PriceSettings(Section, frozen=True):
    """One [prices.MODEL] table, in USD per million tokens. The cache's tokens cost as `input` unless they are given."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    max_output_tokens: Count | None = None


def check_prices(models: Collection[str]) -> None:
    """Refuses a pattern, which would leave its models at the library's price."""
    for model in models:
        if "*" in model:
            raise ValueError(f"prices: {model!r} is a pattern. Give each model a table, under its whole name")


def check_limits(limits: Sequence[LimitSettings], routes: Collection[str], model_routes: Collection[str]) -> None:
    """Refuses a repeated id, and a limit that a wrong route would switch off."""
    check_ids("limit", limits)
    for limit in limits:
        what, known = ("route", routes) if limit.unit is Unit.CALLS else ("model route", model_routes)
        check_routes(f"limit {limit.id}: routes", limit.routes or (), known, what)
        check_tools("limit", limit, routes)
