"""Tokens and money over time, for a chart and for a spreadsheet."""

import csv
import io
import math
import re
import time
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import msgspec

from wake_collector.console.reports import LimitChart, UsageCell, UsageSeries
from wake_collector.console.sources import NoParams, Sources, in_thread
from wake_collector.log.reader import NoLog
from wake_collector.provenance.index import Index

# Each period's number of steps, and their length in seconds.
PERIODS = {"1h": (60, 60), "24h": (48, 1800), "7d": (56, 3 * 3600), "30d": (30, 86400)}
MAX_CHARTED = 6
MAX_ROWS = 200
MAX_LIMITS = 24

_NOT_TEXT = re.compile(r"(?i)(?:true|false|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ .,\d]*\d) *")
_SUMMED = ("calls", "input_tokens", "cache_read_tokens", "output_tokens", "usd", "estimated_calls", "uncounted_calls")


class _UsageParams(NoParams, frozen=True):
    period: Literal["1h", "24h", "7d", "30d"] = "24h"
    by: Literal["agent", "model"] = "agent"
    unit: Literal["usd", "tokens"] = "usd"


class UsageView(msgspec.Struct, frozen=True, kw_only=True):
    """What the Usage view draws. Each list of amounts has one for each step."""

    start: int
    step: int
    total: dict[str, float]
    rows: list[tuple[str, dict[str, float]]]
    """The largest first."""
    more_rows: int
    series: list[tuple[str | None, list[float]]]
    """Those of the first rows, and under None the sum of the rest."""
    unpriced: list[str]
    limits: list[LimitChart]
    more_limits: int


class UsageApi:
    """The endpoints of the Usage view."""

    def __init__(self, sources: Sources, index: Index) -> None:
        self._reports, self._index = sources.reports, index

    async def usage(self, params: _UsageParams) -> UsageView:
        return await in_thread(lambda: _view(self._series(params), params))

    async def usage_csv(self, params: _UsageParams) -> bytes:
        return await in_thread(lambda: as_csv(self._series(params)))

    def _series(self, params: _UsageParams) -> UsageSeries:
        steps, step = PERIODS[params.period]
        start = (math.floor(time.time() / step) + 1 - steps) * step
        try:
            return self._reports.usage(self._index, start, step, steps)
        except NoLog:
            return UsageSeries(start, step, steps, [], [])


def _view(series: UsageSeries, params: _UsageParams) -> UsageView:
    def amount(cell: UsageCell) -> float:
        return cell.usd if params.unit == "usd" else cell.input_tokens + cell.output_tokens

    groups = defaultdict[str, list[UsageCell]](list)
    for cell in series.cells:
        groups[getattr(cell, params.by)].append(cell)
    names = sorted(groups, key=lambda name: (-sum(map(amount, groups[name])), name))
    charted = {name: [0.0] * series.steps for name in (*names[:MAX_CHARTED], *[None] * (len(names) > MAX_CHARTED))}
    for name, cells in groups.items():
        for cell in cells:
            charted[name if name in charted else None][cell.step] += amount(cell)
    return UsageView(
        start=series.start,
        step=series.step,
        total=_total(series.cells),
        rows=[(name, _total(groups[name])) for name in names[:MAX_ROWS]],
        more_rows=len(names[MAX_ROWS:]),
        series=list(charted.items()),
        unpriced=sorted({model for cell in series.cells for model in cell.unpriced_models})[:MAX_ROWS],
        limits=series.limits[:MAX_LIMITS],
        more_limits=len(series.limits[MAX_LIMITS:]),
    )


def _total(cells: list[UsageCell]) -> dict[str, float]:
    total = {key: sum(getattr(cell, key) for cell in cells) for key in _SUMMED}
    return total | {"unpriced": any(cell.unpriced_models for cell in cells)}


def as_csv(series: UsageSeries) -> bytes:
    """With a byte order mark, without which Excel doesn't read it as UTF-8."""
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_STRINGS)
    writer.writerow(("start_utc", "agent", "model", *_SUMMED, "unpriced_models"))
    for cell in series.cells:
        start = f"{datetime.fromtimestamp(series.start + cell.step * series.step, UTC):%Y-%m-%d %H:%M}"
        numbers = (Decimal(f"{cell.usd:.9f}") if key == "usd" else getattr(cell, key) for key in _SUMMED)
        unpriced = " ".join(cell.unpriced_models)
        writer.writerow((start, _inert(cell.agent), _inert(cell.model), *numbers, _inert(unpriced)))
    return out.getvalue().encode("utf-8-sig", "backslashreplace")


def _inert(name: str) -> str:
    """A spreadsheet takes `=A1` for a formula, `007` for 7 and `MAR1` for a date, even in quotes."""
    # Where cells are divided by semicolons, what follows one starts a cell.
    text = "".join(each if each.isprintable() and each != ";" else f"\\u{ord(each):04x}" for each in name)
    return f"'{text}" if text and (not text[0].isalpha() or _NOT_TEXT.fullmatch(text)) else text
