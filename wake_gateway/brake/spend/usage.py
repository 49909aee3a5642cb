"""Adds up the tokens and the cost of logged model calls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from wake.schema import events
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.brake.spend.demands import by_model, usage_in
from wake_gateway.brake.spend.prices import Prices
from wake_gateway.config.policies.spend import NANODOLLARS

GROUPS: dict[str, Callable[[IndexedEvent], str]] = {
    "agent": lambda event: event.agent,
    "model": lambda event: event.text(events.MODEL) or event.text(events.RESPONSE_MODEL),
    "user": lambda event: event.text(events.TOKEN_SUBJECT) if event.texts(events.TOKEN_ACTORS) else "",
    "day": lambda event: datetime.fromtimestamp(event.start_ns // 10**9, UTC).date().isoformat(),
}


class UsageRow(msgspec.Struct):
    """The model calls of one agent, model, user or day."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float = 0
    estimated_calls: int = 0
    uncounted_calls: int = 0
    """Calls that may have used tokens, and whose events give none."""
    unpriced_models: list[str] = []
    """Their tokens are counted, but are not in `usd`."""


def add_up(logged: Iterable[IndexedEvent], by: str, prices: Prices) -> dict[str, UsageRow]:
    rows = add_up_by(logged, GROUPS[by], prices)
    return dict(sorted(rows.items(), key=lambda item: (0 if by == "day" else -item[1].usd, item[0])))


def add_up_by[K](logged: Iterable[IndexedEvent], key: Callable[[IndexedEvent], K], prices: Prices) -> dict[K, UsageRow]:
    """Of the gateway's own events. An SDK's are only an agent's word, and mostly tell of the same calls."""
    rows, costs, unpriced = defaultdict[K, UsageRow](UsageRow), Counter[K](), set[tuple[K, str]]()
    for event in _once_each(event for event in logged if event.from_gateway):
        usage, attributes = usage_in(event.attributes), event.attributes
        if usage is None and events.MODEL not in attributes:
            continue
        row = rows[name := key(event)]
        row.calls += 1
        if usage is None:
            row.uncounted_calls += attributes.get(events.CALL_OK) is not False
            continue
        row.input_tokens += usage.input
        row.output_tokens += usage.output
        row.cache_read_tokens += usage.cache_read
        row.cache_write_tokens += usage.cache_write
        row.reasoning_tokens += usage.reasoning
        row.estimated_calls += attributes.get(events.USAGE_ESTIMATED) is True
        provider, when = event.text(events.PROVIDER), event.start_ns / 1e9
        for model, used in by_model(usage):
            models = (model,) if model else (event.text(events.MODEL), event.text(events.RESPONSE_MODEL))
            if rates := next(filter(None, (prices.rates(provider, each, used.input, when) for each in models)), None):
                costs[name] += rates.cost(used)
            else:
                unpriced.add((name, models[0] or models[-1]))
    for name, model in sorted(unpriced, key=lambda each: each[1]):
        rows[name].unpriced_models.append(model)
    for name, cost in costs.items():
        rows[name].usd = cost / NANODOLLARS
    return rows


def _once_each(logged: Iterable[IndexedEvent]) -> Iterator[IndexedEvent]:
    """The fetch that counted a background response takes the place of the call that began it, its last parent."""
    unsure, replaced = list[IndexedEvent](), set[str]()
    for event in logged:
        attributes = event.attributes
        is_counted = events.INPUT_TOKENS in attributes
        if is_counted and event.text(events.OPERATION) == "responses" and events.RESPONSE_ID in attributes:
            replaced.update(event.texts(events.PARENTS)[-1:])
        elif event.text(events.MODEL_API) == "openai.responses" and (
            not is_counted or events.USAGE_ESTIMATED in attributes
        ):
            unsure.append(event)
            continue
        yield event
    yield from (event for event in unsure if event.id not in replaced)
