"""Which rules, limits and breakers fired in the log, and on which events."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from wake.schema import events
from wake_collector.content.extract import read_payload
from wake_collector.content.text import fields, strings
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter, IndexedEvent

READ_AT_ONCE = 1 << 15

type Outcome = Literal["refused", "asked", "reported", "tripped"]


class Firing(NamedTuple):
    """One event about a rule. Those about one request for approval share its id, and count once."""

    position: int
    at_ns: int
    outcome: Outcome
    times: int = 1
    request: str = ""


class Firings:
    """Follows the log, and keeps no text from it. Its methods block, and threads may share it."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._size = 0
        self._by_cause = defaultdict[str, list[Firing]](list)
        self._asking: dict[str, tuple[str, ...]] = {}

    def since(self, since_ns: int) -> dict[str, list[Firing]]:
        """By cause, in the log's order."""
        with self._lock:
            self._catch_up()
            found = {
                cause: [each for each in every if each.at_ns >= since_ns] for cause, every in self._by_cause.items()
            }
        return {cause: some for cause, some in found.items() if some}

    def _catch_up(self) -> None:
        size, read = self._index.checkpoint().size, self._index.payload_reader()
        while self._size < size:
            end = min(self._size + READ_AT_ONCE, size)
            batch = self._index.events(Filter(judged=True, after=self._size - 1, before=end), READ_AT_ONCE)
            for cause, firing in [each for event in batch if event.from_gateway for each in self._of(event, read)]:
                self._by_cause[cause].append(firing)
            self._size = end

    def _of(self, event: IndexedEvent, read: Callable[[IndexedEvent], bytes | None]) -> Iterator[tuple[str, Firing]]:
        def listed(key: str) -> tuple[str, ...]:
            return strings(fields(read_payload(read(event))).get(key))

        place, cause = (event.index, event.start_ns), event.refused_by or ""
        count = event.attributes.get(events.DENIED_COUNT, 1)
        request = event.text(events.APPROVAL)
        if event.kind == events.BRAKE:
            if event.name in ("halt", "trip") and (operator := event.text(events.OPERATOR)).startswith("breaker:"):
                yield operator, Firing(*place, "tripped")
            elif event.name in ("approve", "deny"):
                request = event.text(events.BRAKE_ID)
                self._note(request, lambda: tuple(f"policy:{each}" for each in listed("rules")))
        elif cause.startswith("approval:"):
            self._note(request := cause, lambda: listed("halts")[1:])
        elif cause.startswith(("policy:", "limit:")):
            # Only the payload names the causes after the first.
            for each in dict.fromkeys((cause, *(listed("halts") if cause.startswith("policy:") else ()))):
                yield each, Firing(*place, "refused", count)
        for each in self._asking.get(request, ()):
            yield each, Firing(*place, "asked", 1, request)
        for each in event.texts(events.WOULD_DENY):
            yield each, Firing(*place, "reported", count)

    def _note(self, request: str, rules: Callable[[], tuple[str, ...]]) -> None:
        self._asking[request] = self._asking.get(request) or rules()


def counted(firings: list[Firing]) -> Counter[str]:
    counts = Counter[str]()
    for each in firings:
        counts[each.outcome] += 0 if each.request else each.times
    counts["asked"] = len({each.request for each in firings if each.request})
    return +counts
