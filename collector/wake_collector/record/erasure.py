"""The signed event that says which entries' payloads were erased, and the set of entries that such events name.

An erasure event is durable in the log before any file is deleted. So a reader who misses a file, and then finds no
erasure event for its entry in the newest checkpoint, has found tampering. An entry that is named counts as erased even
while its files remain, as they do when other events share them.
"""

import re
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import batched, groupby

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.errors import WakeError
from wake_collector.log.checkpoint import Checkpoint
from wake_collector.log.errors import LogDamaged
from wake_collector.log.note import NoteSigner
from wake_collector.log.reader import LogReader
from wake_collector.log.tiles import WIDTH
from wake_collector.record.canonical import encode_json, signed_bytes
from wake_collector.record.entry import Entry, EntryError, parse_entry
from wake_collector.record.trust import Trust

MAX_RANGES = 1500
"""In one event. With the longest operator and reason, they still fit in an entry."""
MAX_TEXT_CHARACTERS = 1000

_RANGE = re.compile(r"([0-9]{1,19})(?:-([0-9]{1,19}))?")
ERASURE_KIND = encode_json({events.KIND: events.ERASURE})[1:-1]
"""Signed bytes are canonical, so a search for these finds every erasure event without parsing the other entries."""


class Erasure(msgspec.Struct, frozen=True):
    """One erasure event: its index in the log, its id, when it was signed, and who asked for it and why."""

    index: int
    event: str
    time_ns: int
    operator: str
    reason: str


def erasure_entries(key: NoteSigner, indexes: Iterable[int], operator: str, reason: str, now_ns: int) -> list[Entry]:
    """The signed events that name the entries at `indexes`. `key` is the collector's.

    `operator` and `reason` can never be erased, so redact them first. A running collector appends the events with
    `PendingEntry.of` and `Appender.append`. With none running, give `encode_entry(entry)[0]` to a `LogWriter`.
    """
    if max(len(operator), len(reason)) > MAX_TEXT_CHARACTERS:
        raise WakeError(f"an erasure's reason and its operator hold at most {MAX_TEXT_CHARACTERS:,} characters each")
    return [_signed(key, some, operator, reason, now_ns) for some in [*batched(_runs(indexes), MAX_RANGES)] or [()]]


def named_by(index: int, entry: Entry) -> list[range]:
    """The earlier entries that the entry at `index` erases: none, unless it is the collector's erasure event.

    The caller checks its signature, with `Trust.check`.
    """
    attributes, named = entry.attributes, entry.attributes.get(events.ERASURE_ENTRIES)
    is_erasure = (attributes.get(events.KIND), attributes.get(events.CAPTURE)) == (events.ERASURE, events.BY_COLLECTOR)
    if not (is_erasure and entry.valid and not entry.certificate and isinstance(named, str)):
        return []
    matches = filter(None, map(_RANGE.fullmatch, named.split(",")))
    return [run for each in matches if (run := range(int(each[1]), min(int(each[2] or each[1]) + 1, index)))]


class Erasures:
    """The indexes of the entries whose payloads were erased, for one thread at a time.

    Call `catch_up` before reading payloads, and again when a file is missing, since an erase may have run meanwhile.
    A reader that goes through the entries anyway can `add` each instead.
    """

    def __init__(self, trust: Trust, start: int = 0) -> None:
        """An erasure follows what it names, so a reader of the entries from `start` on need look no earlier."""
        self._trust = trust
        self._next = start
        self._checkpoint: Checkpoint | None = None
        self._runs: list[tuple[range, Erasure]] = []
        """In order, and not overlapping."""

    def __contains__(self, index: int) -> bool:
        return self.get(index) is not None

    def get(self, index: int) -> Erasure | None:
        """The first erasure event that named the entry."""
        place = self._place(index)
        return self._runs[place][1] if place < len(self._runs) and index in self._runs[place][0] else None

    def add(self, index: int, entry: Entry) -> list[range]:
        """Takes any entry. Returns the ranges that it names, if it is a valid erasure event."""
        if not (runs := named_by(index, entry)) or self._trust.check(entry) is not None:
            return []
        texts = (
            entry.attributes.get(key, "") for key in (events.EVENT_ID, events.ERASURE_OPERATOR, events.ERASURE_REASON)
        )
        event, operator, reason = map(str, texts)
        erasure = Erasure(index, event, entry.start_ns, operator, reason)
        for run in runs:
            self._insert(run, erasure)
        return runs

    def catch_up(self, reader: LogReader, checkpoint: Checkpoint | None = None) -> None:
        """Reads on to `checkpoint`, or to the log's newest. A damaged bundle erases nothing, and is passed over."""
        checkpoint = checkpoint or reader.checkpoint()
        if self._checkpoint and checkpoint.size <= self._checkpoint.size:
            return
        if self._checkpoint and not reader.extends(self._checkpoint, checkpoint):
            raise LogDamaged("history was rewritten while the log was being read")
        for first in range(self._next - self._next % WIDTH, checkpoint.size, WIDTH):
            try:
                entries = list(reader.entries(checkpoint, max(first, self._next), first + WIDTH))
            except LogDamaged:
                continue
            for index, data in entries:
                try:
                    if ERASURE_KIND in data:
                        self.add(index, parse_entry(data))
                except EntryError:
                    continue
        self._checkpoint, self._next = checkpoint, max(self._next, checkpoint.size)

    def _place(self, index: int) -> int:
        """That of the first run which ends after `index`."""
        return bisect_right(self._runs, index, key=lambda each: each[0].stop)

    def _insert(self, run: range, erasure: Erasure) -> None:
        start, place = run.start, self._place(run.start)
        while start < run.stop:
            following = self._runs[place][0] if place < len(self._runs) else range(run.stop, run.stop)
            if gap := range(start, min(following.start, run.stop)):
                self._runs.insert(place, (gap, erasure))
                place += 1
            start, place = following.stop, place + 1


def _runs(indexes: Iterable[int]) -> Iterator[range]:
    for offset, group in groupby(enumerate(sorted(set(indexes))), lambda each: each[1] - each[0]):
        places = [place for place, _ in group]
        yield range(offset + places[0], offset + places[-1] + 1)


def _signed(key: NoteSigner, runs: tuple[range, ...], operator: str, reason: str, now_ns: int) -> Entry:
    attributes = {
        events.EVENT_ID: events.new_event_id(),
        events.KIND: events.ERASURE,
        events.CAPTURE: events.BY_COLLECTOR,
        events.ERASURE_ENTRIES: ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs),
        events.ERASURE_COUNT: sum(map(len, runs)),
        events.ERASURE_OPERATOR: operator,
        events.ERASURE_REASON: reason,
    }
    event = Event(events.ERASURE, events.new_trace_id(), events.new_span_id(), now_ns, now_ns, attributes)
    signed = signed_bytes(event)
    return Entry(
        signed=signed,
        attributes=attributes,
        trace_id=event.trace_id,
        span_id=event.span_id,
        start_ns=now_ns,
        end_ns=now_ns,
        signature=b64encode(key.sign(signed)).decode(),
        signer=key.name,
        received_ns=now_ns,
        valid=True,
    )
