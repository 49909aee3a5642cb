"""Usage over time, and how each limit's count stood meanwhile, from the log."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from wake.schema import events
from wake_collector.console.reports import LimitChart, UsageCell, UsageSeries
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter, IndexedEvent
from wake_gateway.brake.replay.calls import CallReader, NotKept
from wake_gateway.brake.spend.ledger import SLOTS
from wake_gateway.brake.spend.limits import Account, Limits
from wake_gateway.brake.spend.prices import Prices
from wake_gateway.brake.spend.usage import GROUPS, UsageRow, add_up_by
from wake_gateway.config.file import Config
from wake_gateway.config.policies.spend import LimitSettings, Unit

type _Slot = tuple[Account, int]
"""An account, and one of the steps in which its period slides."""


def usage_series(index: Index, config: Config, start: int, step: int, steps: int) -> UsageSeries:
    # A limit's count at the start holds what was used in its period before that.
    since_ns = int(start - max((each.per.seconds for each in config.limits), default=0) * (1 + 1 / SLOTS)) * 10**9
    limits, reader = Limits(config.limits), CallReader(config.routes, lambda _: None)
    used = defaultdict[Account, dict[int, float]](lambda: defaultdict(float))

    def slots(event: IndexedEvent) -> dict[_Slot, int]:
        with suppress(NotKept):
            if config.limits and (calls := reader.calls(event)):
                accounts = limits.accounts(calls, is_model_call=event.kind == events.MODEL_CALL)
                return {(each, int(event.start_ns / 1e9 / each.per * SLOTS)): n for each, n in accounts.items()}
        return {}

    def key(event: IndexedEvent, model: str | None) -> tuple[int, str, str, tuple[_Slot, ...]]:
        at = (event.start_ns // 10**9 - start) // step
        return at, event.agent, model or GROUPS["model"](event), tuple(slots(event))

    cells = defaultdict[tuple[int, str, str], list[UsageRow]](list)
    logged = index.scan(Filter(kinds=(events.MODEL_CALL,), since_ns=since_ns))
    for (at, agent, model, drawn), row in add_up_by(logged, key, Prices(config.prices)).items():
        if 0 <= at < steps:
            cells[at, agent, model].append(row)
        amounts = {Unit.TOKENS: row.input_tokens + row.output_tokens, Unit.USD: row.usd}
        for account, slot in drawn:
            used[account][slot] += amounts.get(account.unit, 0)
    if any(each.unit is Unit.CALLS for each in config.limits):
        for event in index.scan(
            Filter(kinds=(events.TOOL_CALL, events.AGENT_MESSAGE, events.MODEL_CALL), since_ns=since_ns)
        ):
            for (account, slot), count in slots(event).items():
                used[account][slot] += count * (account.unit is Unit.CALLS)
    charts = [
        chart for limit in config.limits for chart in _charts(limit, used, range(start, start + steps * step, step))
    ]
    charts.sort(key=lambda each: -each.used / each.allowed if each.allowed else -math.inf)
    return UsageSeries(start, step, steps, [_cell(*where, cells[where]) for where in sorted(cells)], charts)


def _cell(step: int, agent: str, model: str, rows: list[UsageRow]) -> UsageCell:
    summed = {key: sum(getattr(row, key) for row in rows) for key in UsageCell.__struct_fields__[3:-1]}
    unpriced = sorted({name for row in rows for name in row.unpriced_models})
    return UsageCell(step=step, agent=agent, model=model, unpriced_models=unpriced, **summed)


def _charts(limit: LimitSettings, used: dict[Account, dict[int, float]], starts: range) -> Iterator[LimitChart]:
    prefix = f"limit {limit.id} {limit.unit} "
    named = {each.name.removeprefix(prefix): used[each] for each in used if each.cause == f"limit:{limit.id}"}
    width = limit.per.seconds / SLOTS
    for name in limit.callers or sorted(named) or (None,):
        amounts = named.get(name or "", {})

        def count_at(slot: int, amounts: dict[int, float] = amounts) -> float:
            return sum(amounts.get(each, 0) for each in range(slot - SLOTS, slot + 1))

        # The count rises only in a slot that has some use.
        peaks = [count_at(int(each / width)) for each in starts]
        for slot in amounts:
            if slot * width >= starts.start and (at := int(slot * width - starts.start) // starts.step) < len(peaks):
                peaks[at] = max(peaks[at], count_at(slot))
        yield LimitChart(
            id=limit.id,
            name=name,
            unit=limit.unit,
            allowed=limit.unit.as_written(limit.amount),
            per=str(limit.per),
            used=count_at(int(time.time() / width)),
            peaks=peaks,
            is_partial=any(path.rstrip("/*").count("/") > 2 for path in limit.path_prefixes or ()),
        )
