"""The questions that the index answers. Each first catches up with the log."""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import asdict, replace

from wake_collector.content.extract import read_payload
from wake_collector.errors import WakeError
from wake_collector.log.anchor import anchor_in
from wake_collector.log.checkpoint import CHECKPOINT, Checkpoint
from wake_collector.log.errors import LogDamaged
from wake_collector.log.interfaces import Storage
from wake_collector.log.reader import LogReader, NoLog
from wake_collector.log.storage import open_storage
from wake_collector.log.tiles import WIDTH
from wake_collector.progress import Progress
from wake_collector.provenance.audit.checks import Audit, audit, audited_entries
from wake_collector.provenance.derive.edges import derive, pending
from wake_collector.provenance.derive.steps import StepStore
from wake_collector.provenance.follow import Backlog, check_continues, follow, indexed
from wake_collector.provenance.ingest import indexed_events
from wake_collector.provenance.ingest.damage import Damage, find_damage
from wake_collector.provenance.ingest.database import (
    BUSY_SECONDS,
    FILE,
    IndexUnusable,
    LogReplaced,
    connect,
    transaction,
    writing,
)
from wake_collector.provenance.ingest.entries import UNREADABLE_PAYLOAD, read_entry
from wake_collector.provenance.ingest.indexed_events import AgentSummary, Erased, Filter, FullEvent, IndexedEvent
from wake_collector.provenance.query.blast import Blast, blast
from wake_collector.provenance.query.turns import Turn, turns
from wake_collector.provenance.query.why import Why, why
from wake_collector.provenance.scrub import remaining, scrub
from wake_collector.provenance.search import is_packed, pack, search
from wake_collector.record.entry import Entry
from wake_collector.record.erasure import Erasures
from wake_collector.record.payloads import PayloadReader
from wake_collector.record.trust import Trust
from wake_collector.verification.checker import load_log_key
from wake_collector.verification.report import MAX_LISTED

EVERYTHING = Filter()
POLL_SECONDS = 0.2
SCANNED_AT_ONCE = 512
CACHED_BUNDLES = 8

_CHECKING = "Checking the log"
_WAITING = "Waiting for another command to index the log"


class Index:
    """The way to query a log. It holds nothing open, so threads may share it and its folder may be deleted."""

    def __init__(
        self,
        home: Path,
        location: str | Path | None = None,
        progress: Progress | None = None,
        on_lost: Callable[[str], None] | None = None,
    ) -> None:
        """`on_lost` is told why, whenever a valid event's payload turns out to be changed or missing."""
        self._folder = home / "index"
        self._public = home / "public"
        self._anchor = anchor_in(home)
        self._storage: Storage = open_storage(location or home / "log")
        self._progress = progress or (lambda stage, done, total: None)
        self._on_lost = on_lost or (lambda problem: None)

    def checkpoint(self) -> Checkpoint:
        """The checkpoint that the index has caught up with."""
        with self._current() as (_, checkpoint):
            return checkpoint

    def head(self) -> Checkpoint:
        """The log's checkpoint, checked against what the index has followed. It never waits for indexing."""
        reader = self._reader()
        try:
            with connect(self._folder) as database:
                return self._head(database, reader)
        except IndexUnusable as error:
            if isinstance(error, LogReplaced):
                raise
            return reader.checkpoint()

    def event(self, name: str) -> IndexedEvent:
        with self._current() as (database, _):
            return indexed_events.find(database, name)

    def events(self, wanted: Filter = EVERYTHING, limit: int = 100) -> list[IndexedEvent]:
        """The newest `limit` events that match, in the log's order."""
        with self._current() as (database, _):
            return _listing(database, wanted, limit)

    def events_at(self, indexes: Sequence[int]) -> list[IndexedEvent]:
        with self._current() as (database, _):
            found = indexed_events.load(database, indexes)
        return [found[at] for at in indexes if at in found]

    def names(self, of: Literal["agent", "tool"]) -> list[str]:
        with self._current() as (database, _):
            return [name for (name,) in database.execute("SELECT name FROM names WHERE kind = ? ORDER BY 1", (of,))]

    def scan(self, wanted: Filter) -> Iterator[IndexedEvent]:
        """Every event that matches, in the log's order."""
        with self._current() as (database, checkpoint):
            for first in range(0, checkpoint.size, SCANNED_AT_ONCE):
                some = replace(wanted, after=first - 1, before=first + SCANNED_AT_ONCE)
                yield from _listing(database, some, SCANNED_AT_ONCE)

    def scan_by_start(self) -> Iterator[IndexedEvent]:
        """Every event, in the order in which they began. The log has them in the order in which they ended."""
        with self._current() as (database, _):
            order = database.execute("SELECT position FROM events ORDER BY start_ns, position").fetchall()
            for some in batched((position for (position,) in order), SCANNED_AT_ONCE):
                yield from map(indexed_events.load(database, some).__getitem__, some)

    def follow(self, wanted: Filter, backlog: int) -> Iterator[list[IndexedEvent]]:
        """The newest `backlog` events that match, and then each later batch, for ever."""
        size = self.checkpoint().size
        yield self.events(replace(wanted, before=size), backlog)
        while True:
            time.sleep(POLL_SECONDS)
            seen, size = size, self.checkpoint().size
            if size > seen:
                yield self.events(replace(wanted, after=seen - 1, before=size), size - seen)

    def agents(self) -> list[AgentSummary]:
        with self._current() as (database, _):
            return indexed_events.agents(database)

    def records(self, found: Sequence[IndexedEvent]) -> Iterator[FullEvent]:
        return (replace(record, payload=read_payload(payload)) for record, payload in self.unparsed(found))

    def unparsed(
        self, found: Sequence[IndexedEvent], *, whole: bool = True
    ) -> Iterator[tuple[FullEvent, bytes | None]]:
        """Each record, with its payload's bytes beside it. Unless `whole`, a payload in parts is its signed list."""
        reader = self._reader()
        entry_at = _entry_reader(reader)
        payloads, erased = PayloadReader(reader), self._erased_since(min((each.index for each in found), default=0))
        read = payloads.whole if whole else payloads.stored
        for event in found:
            record, payload = _record(event, entry_at(event.index), read, erased)
            if record.payload_problem and record.valid:
                self._on_lost(record.payload_problem)
            yield record, payload

    def payload_reader(self) -> Callable[[IndexedEvent], bytes | None]:
        """Gives an event's payload as it was logged, or None if it is gone. It is quickest in the log's order."""
        reader = self._reader()
        entry_at, payloads = _entry_reader(reader), PayloadReader(reader)

        def read(event: IndexedEvent) -> bytes | None:
            data = entry_at(event.index)
            try:
                return None if event.erased else payloads.whole(read_entry(data)[0])
            except UNREADABLE_PAYLOAD:
                return None

        return read

    def record(self, name: str) -> FullEvent:
        return next(self.records([self.event(name)]))

    def short_refs(self, found: Sequence[IndexedEvent]) -> dict[int, str]:
        """By index, the start of each event's id where that names no other."""
        with connect(self._folder) as database:
            return {event.index: indexed_events.shortest_ref(database, event) for event in found}

    def why(self, name: str) -> Why:
        with self._current(edges=True) as (database, _):
            return why(database, indexed_events.find(database, name))

    def blast(self, subject: str) -> Blast:
        with self._current(edges=True) as (database, _):
            return blast(database, subject)

    def turns(self, name: str, back: int, count: int) -> list[Turn]:
        with self._current(edges=True) as (database, _):
            return turns(database, indexed_events.find(database, name), back, count)

    def audit(self, since_ns: int = 0) -> Audit:
        """Reads the log again, since the index shows only what the log held when it was indexed."""
        # Only an audit needs the verifier, which is slow to import.
        from wake_collector.verification.verify import check_past, earlier_checkpoints

        reader, storage, key = self._reader(), self._storage, load_log_key(self._public)
        earlier = earlier_checkpoints(storage, key, self._anchor)
        with self._current(edges=True) as (database, checkpoint):
            entries = self._with_progress(audited_entries(database, since_ns), checkpoint.size)
            erased = {at for (at,) in database.execute("SELECT position FROM events WHERE erasure IS NOT NULL")}
            damage = self._unexplained(find_damage(reader, checkpoint, entries, erased), checkpoint.size)
            if all(each.is_payload for each in damage):
                damage += [Damage(each.message) for each in check_past(storage, reader.tree(checkpoint), earlier)]
            report = audit(database, self._payloads, since_ns, damage)
        return replace(report, restored=sorted(reader.all_restored())[:MAX_LISTED])

    def advance(self, should_stop: Callable[[], bool]) -> Backlog:
        """Indexes until `should_stop`, and leaves scrubbing, which can't be stopped, to `scrub`."""
        reader = self._reader()
        with connect(self._folder) as database:
            checkpoint = self._head(database, reader)
            if indexed(database)[0] < checkpoint.size or pending(database) or not is_packed(database):
                with writing(self._folder):
                    checkpoint, steps = self._head(database, reader), StepStore(database)
                    # Edges go first, so that they never fall far behind.
                    if not pending(database):
                        follow(steps, reader, Trust.load(self._public), checkpoint, self._progress, should_stop)
                    if not is_packed(database):
                        pack(database)
                    derive(steps, self._progress, should_stop)
            return Backlog(indexed(database)[0] < checkpoint.size or pending(database), bool(remaining(database)))

    def scrub(self) -> None:
        """Catches up with the log, and leaves no byte of what was erased from it. With no index it does nothing.

        Call it before payloads are erased too, so that the edges which only their text shows are found and kept.
        """
        if (self._folder / FILE).exists():
            with self._current(edges=True, patience=BUSY_SECONDS) as (database, _):
                if remaining(database):
                    raise WakeError(
                        f"another program is still reading {self._folder / FILE}, which keeps erased text in it. "
                        "When that has ended, `wake log tail` removes the text"
                    )

    def damage(self, found: Iterable[IndexedEvent]) -> list[Damage]:
        """What is changed or missing in the log, of these events and their payloads."""
        reader, by_index = self._reader(), {event.index: event for event in found}
        gone = {at for at, event in by_index.items() if event.erased}
        damage = find_damage(reader, reader.checkpoint(), sorted(by_index), gone)
        return self._unexplained(damage, min(by_index, default=0))

    def changed(self, indexes: Sequence[int]) -> list[Damage]:
        """Like `damage`, for entries in rising order. It leaves their payload files unread."""
        reader = self._reader()
        return list(find_damage(reader, reader.checkpoint(), indexes, set(indexes)))

    def _unexplained(self, damage: Iterable[Damage], start: int) -> list[Damage]:
        erased = self._erased_since(start)
        return [each for each in damage if not (each.is_payload and erased(each.index))]

    def _erased_since(self, start: int) -> Callable[[int], Erased | None]:
        """To be asked when a file is missing, since an erasure may have come after the index caught up."""
        known = cache(lambda: (Erasures(Trust.load(self._public), start), self._reader()))

        def erased(index: int) -> Erased | None:
            erasures, reader = known()
            if index not in erasures:
                erasures.catch_up(reader)
            found = erasures.get(index)
            return Erased(found.time_ns, found.operator, found.reason, found.event) if found else None

        return erased

    def _payloads(self, found: Sequence[IndexedEvent]) -> Iterator[tuple[IndexedEvent, Any]]:
        return ((each, each.payload) for each in self.records(found))

    def _with_progress(self, indexes: Iterable[int], size: int) -> Iterator[int]:
        for index in indexes:
            self._progress(_CHECKING, index, size)
            yield index
        self._progress(_CHECKING, size, size)

    def _reader(self) -> LogReader:
        return LogReader(self._storage, load_log_key(self._public))

    @contextmanager
    def _current(
        self, *, edges: bool = False, patience: float = POLL_SECONDS
    ) -> Iterator[tuple[sqlite3.Connection, Checkpoint]]:
        """One unchanging view of the index, which holds all that the log did when the question was asked."""
        reader = self._reader()
        with connect(self._folder) as database:
            with transaction(database):
                checkpoint = self._head(database, reader)
                is_behind = indexed(database)[0] != checkpoint.size or remaining(database) or not is_packed(database)
                if not is_behind and not (edges and pending(database)):
                    yield database, checkpoint
                    return
            with writing(self._folder, lambda: self._report_waiting(database, checkpoint.size)):
                self._progress(_WAITING, 0, 0)
                checkpoint = self._head(database, reader)
                steps = StepStore(database)
                while indexed(database)[0] < checkpoint.size:
                    if follow(steps, reader, Trust.load(self._public), checkpoint, self._progress):
                        checkpoint = self._head(database, reader)
                if remaining(database):
                    scrub(database, self._progress, patience)
                    steps = StepStore(database)
                if not is_packed(database):
                    pack(database)
                if edges:
                    derive(steps, self._progress)
                # The view begins under the lock, before another command can take edges away to derive them again.
                database.execute("BEGIN")
                indexed(database)
            yield database, checkpoint

    def _report_waiting(self, database: sqlite3.Connection, size: int) -> None:
        if (done := indexed(database)[0]) >= size:
            done = size - max(database.execute("SELECT count(*) FROM pending").fetchone()[0], 1)
        self._progress(_WAITING, done, size)

    def _head(self, database: sqlite3.Connection, reader: LogReader) -> Checkpoint:
        # In this order, since another command may meanwhile index a newer checkpoint than the one that we read.
        followed = indexed(database)[1]
        try:
            checkpoint = reader.checkpoint()
        except NoLog:
            if followed is None:
                return self._first_checkpoint(reader)
            missing = f"{CHECKPOINT} is missing from {self._storage}, which had {followed.size:,} entries"
            raise LogDamaged(missing, CHECKPOINT) from None
        check_continues(reader, followed, checkpoint, self._folder)
        return checkpoint

    def _first_checkpoint(self, reader: LogReader) -> Checkpoint:
        """Tells a log that has not begun from one whose checkpoint was taken away."""
        from wake_collector.verification.verify import earlier_checkpoints, required_checkpoint

        earlier = earlier_checkpoints(self._storage, load_log_key(self._public), self._anchor)
        return required_checkpoint(reader, self._storage, had_one=bool(earlier))


def _entry_reader(reader: LogReader) -> Callable[[int], bytes]:
    """Gives the entry at an index, which is empty past the log's present end."""
    checkpoint = reader.checkpoint()
    bundle = lru_cache(CACHED_BUNDLES)(lambda first: dict(reader.entries(checkpoint, first, first + WIDTH)))
    return lambda index: bundle(index - index % WIDTH).get(index, b"")


def _listing(database: sqlite3.Connection, wanted: Filter, limit: int) -> list[IndexedEvent]:
    return (indexed_events.listing if wanted.search is None else search)(database, wanted, limit)


def _record(
    event: IndexedEvent, data: bytes, read: Callable[[Entry], bytes | None], erased: Callable[[int], Erased | None]
) -> tuple[FullEvent, bytes | None]:
    entry, _ = read_entry(data)
    payload, problem = None, None
    try:
        payload = None if event.erased else read(entry)
    except UNREADABLE_PAYLOAD as error:
        if erasure := erased(event.index):
            event = replace(event, erased=erasure, gist="")
        else:
            problem = str(error)
    record = FullEvent(
        **asdict(replace(event, attributes=event.attributes | entry.attributes)),
        payload=None,
        payload_problem=problem,
        span_id=entry.span_id,
        signer=entry.signer,
        received_ns=entry.received_ns,
    )
    return record, payload
