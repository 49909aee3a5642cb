"""Adds up the tokens and the cost of logged model calls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import msgspec

from wake.schema import events
from wake_collector.content.models.usage import Usage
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

    def add(self, usage: Usage) -> None:
        self.input_tokens += usage.input
        self.output_tokens += usage.output
        self.cache_read_tokens += usage.cache_read
        self.cache_write_tokens += usage.cache_write


def add_up(logged: Iterable[IndexedEvent], by: str, prices: Prices) -> dict[str, UsageRow]:
    rows = add_up_by(logged, lambda event, model: model if model and by == "model" else GROUPS[by](event), prices)
    return dict(sorted(rows.items(), key=lambda item: (0 if by == "day" else -item[1].usd, item[0])))


def add_up_by[K](
    logged: Iterable[IndexedEvent], key: Callable[[IndexedEvent, str | None], K], prices: Prices
) -> dict[K, UsageRow]:
    """Of the gateway's own events. An SDK's are only an agent's word, and mostly tell of the same calls.

    `key` also gets the model, for each part of a call that had fallbacks.
    """
    rows, costs, unpriced = defaultdict[K, UsageRow](UsageRow), Counter[K](), set[tuple[K, str]]()
    for event in _once_each(event for event in logged if event.from_gateway):
        usage, attributes = usage_in(event.attributes), event.attributes
        if usage is None and events.MODEL not in attributes:
            continue
        name = key(event, None)
        if usage is None:
            rows[name].calls += 1
            rows[name].uncounted_calls += attributes.get(events.CALL_OK) is not False
            continue
        provider, when, parts = event.text(events.PROVIDER), event.start_ns / 1e9, by_model(usage)
        names = [key(event, model) if model else name for model, _ in parts]
        for name, (model, used) in zip(names, parts, strict=True):
            rows[name].add(used)
            models = (model,) if model else (event.text(events.MODEL), event.text(events.RESPONSE_MODEL))
            if rates := next(filter(None, (prices.rates(provider, each, used.input, when) for each in models)), None):
                costs[name] += rates.cost(used)
            else:
                unpriced.add((name, models[0] or models[-1]))
        # No reply divides these, so they go to the model that answered.
        rows[names[max(len(usage.by_model) - 1, 0)]].reasoning_tokens += usage.reasoning
        for name in set(names):
            rows[name].calls += 1
            rows[name].estimated_calls += attributes.get(events.USAGE_ESTIMATED) is True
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
