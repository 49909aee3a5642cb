"""Finds the events that hold any part of a value.

The index keeps each distinct passage once more, folded and packed into large blocks, and a search reads the blocks
from the newest back. An inverted index of trigrams costs far more to write, can't find two characters, and narrows
nothing among numbers. To erase, the blocks are dropped and packed again.
"""

import re
import sqlite3
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from wake.schema import events
from wake_collector.provenance.folding import fold
from wake_collector.provenance.ingest.database import transaction
from wake_collector.provenance.ingest.indexed_events import (
    LATEST_NS,
    Filter,
    IndexedEvent,
    as_list,
    condition,
    load,
    select,
)

BLOCK_BYTES = 256 * 1024
# A last block that is smaller than this is packed again with what came after it.
SMALL_BLOCK_BYTES = 32 * 1024
# Up to this many events, or matching passages, are looked at one by one.
FEW = 5000

_CAUSES = (events.HALT_ID, events.APPROVAL, events.BRAKE_ID)
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")
# Folded text has none, so no match runs from one passage into the next.
_BETWEEN = b"\n"

_NEW_NAMES = """WITH new AS (
    SELECT DISTINCT agent, actor, iif(kind IN ('tool_call', 'denied'), name, '') AS tool
    FROM events WHERE position >= (SELECT packed FROM progress)
) INSERT OR IGNORE INTO names SELECT * FROM (
    SELECT 'agent', agent AS name FROM new UNION SELECT 'agent', actor FROM new UNION SELECT 'tool', tool FROM new
) WHERE name != '' """
# The newest events that hold one of these passages, directly or through runs.
_HOLDING = """WITH RECURSIVE found(id) AS (
    SELECT value FROM json_each(?) UNION SELECT run FROM found JOIN members ON member = found.id
) SELECT DISTINCT holders.event FROM found CROSS JOIN holders ON holders.passage = found.id AND holders.event IN (
    SELECT event FROM holders CROSS JOIN events NOT INDEXED ON position = event
    WHERE passage = found.id AND event > ? AND event < ? AND {where} ORDER BY event DESC LIMIT ?
) ORDER BY 1 DESC LIMIT ?"""
# Every passage below ?1 that the wanted events hold. For speed it takes in what any run from ?1 to ?2 holds, too.
_HELD = """WITH RECURSIVE held(id) AS (
    SELECT abs(value) FROM passages, json_each(items)
    WHERE passages.id BETWEEN ?1 AND ?2 AND role = 'run' AND abs(value) < ?1
    UNION SELECT passage FROM holders INDEXED BY holders_by_event WHERE passage < ?1 AND {wanted}
    UNION SELECT abs(value) FROM held JOIN passages USING (id), json_each(items) WHERE role = 'run'
) SELECT id FROM held ORDER BY id"""


def is_packed(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT packed = size FROM progress").fetchone()[0])


def pack(database: sqlite3.Connection) -> None:
    """Makes the passages and events that were indexed since the last time searchable. Needs the index's lock."""
    with transaction(database):
        newest = "first = (SELECT max(first) FROM blocks)"
        database.execute(f"DELETE FROM blocks WHERE {newest} AND length(text) < ?", (SMALL_BLOCK_BYTES,))
        (last,) = database.execute(f"SELECT last FROM blocks WHERE {newest}").fetchone() or (0,)
        database.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", _blocks_after(database, last))
        braked = "WHERE position >= (SELECT packed FROM progress) AND instr(attributes, ?)"
        causes = ((each.index, _causes(each)) for each in select(database, braked, b'"wake.brake.'))
        database.executemany("INSERT OR IGNORE INTO causes VALUES (?, ?)", (each for each in causes if each[1]))
        database.execute(_NEW_NAMES)
        database.execute("UPDATE progress SET packed = size")


def search(database: sqlite3.Connection, wanted: Filter, limit: int) -> list[IndexedEvent]:
    """The newest `limit` events that match, in the log's order."""
    if not (needles := _needles(wanted.search or "")) or not limit:
        return []
    found = _Search(database, wanted, needles, limit).positions()
    return sorted(load(database, found).values(), key=lambda event: event.index)


def _blocks_after(database: sqlite3.Connection, last: int) -> Iterator[tuple[int, int, bytes, bytes, bytes]]:
    passages = database.execute("SELECT id, name, text FROM passages WHERE id > ? AND text IS NOT NULL", (last,))
    while True:
        ids, texts, size = array("q"), [], 0
        for number, name, text in passages:
            ids.append(number)
            texts.append(fold(name) + _BETWEEN + fold(text) + _BETWEEN if name else fold(text) + _BETWEEN)
            if (size := size + len(texts[-1])) >= BLOCK_BYTES:
                break
        if not ids:
            return
        yield ids[0], ids[-1], b"".join(texts), ids.tobytes(), array("q", accumulate(map(len, texts))).tobytes()


def _causes(event: IndexedEvent) -> bytes:
    """The ids of the rules, breakers, halts and approvals that an event names."""
    names = [*map(event.text, _CAUSES), *event.texts(events.WOULD_DENY), *event.texts(events.RULES)]
    if (operator := event.text(events.OPERATOR)).startswith("breaker:"):
        names.append(operator)
    return _BETWEEN.join(map(fold, filter(None, names)))


def _needles(text: str) -> set[bytes]:
    # The index holds a number such as 4800.50 as 4800.5, unless its payload had it in quotes.
    spellings = (text, str(float(text))) if _DECIMAL.fullmatch(text.strip()) else (text,)
    return set(filter(None, map(fold, spellings)))


class _Search:
    """One search. Once it has enough events, only newer ones can displace them, and it reads only what those hold."""

    def __init__(self, database: sqlite3.Connection, wanted: Filter, needles: Collection[bytes], limit: int) -> None:
        (size,) = database.execute("SELECT size FROM progress").fetchone()
        self._database, self._needles, self._limit = database, needles, min(limit, size)
        self._filter = replace(wanted, after=None, before=None, search=None)
        self._after = min(max(-1 if wanted.after is None else wanted.after, -1), size)
        self._before = max(min(size if wanted.before is None else wanted.before, size), 0)
        self._found: list[int] = []
        # No wanted event holds a newer passage than this, since a run's id is above that of everything in it.
        newest = "SELECT max(passage) FROM holders INDEXED BY holders_by_event WHERE event > ? AND event < ?"
        self._newest = self._column(newest, self._after, self._before)[0] if self._before < size else LATEST_NS

    def positions(self) -> list[int]:
        self._keep(self._by_cause())
        blocks = "SELECT first, last FROM blocks WHERE first <= ? ORDER BY first DESC"
        held: list[int] | None = None
        tried, patience = 0, FEW
        for first, last in self._database.execute(blocks, (self._newest,)).fetchall():
            if tried > patience or (held is None and self._before - self._after <= FEW):
                held, patience = self._held_below(last + 1), 4 * max(tried, FEW)
            among = None if held is None else held[bisect_left(held, first) : bisect_right(held, last)]
            if among != [] and (matches := self._matches(first, among)):
                tried += len(matches)
                self._keep(self._holding(matches))
        return self._found

    def _keep(self, positions: Sequence[int]) -> None:
        self._found = sorted({*self._found, *positions}, reverse=True)[: self._limit]
        if self._found and len(self._found) == self._limit:
            self._after = self._found[-1]

    def _by_cause(self) -> list[int]:
        where, values = condition(self._filter)
        named = " OR ".join("instr(names, ?)" for _ in self._needles)
        return self._column(
            f"""SELECT event FROM causes CROSS JOIN events NOT INDEXED ON position = event
            WHERE event > ? AND event < ? AND ({named}) AND {where} ORDER BY event DESC LIMIT ?""",
            *(self._after, self._before, *self._needles, *values, self._limit),
        )

    def _matches(self, block: int, among: Sequence[int] | None) -> set[int]:
        text = self._read(block, "text")
        if not (needles := [each for each in self._needles if each in text]):
            return set()
        ids, ends = (array("q", self._read(block, column)) for column in ("ids", "ends"))
        found = set()
        for needle in needles:
            end = 0
            while (start := text.find(needle, end)) >= 0:
                end = ends[at := bisect_right(ends, start)]
                found.add(ids[at])
        return found if among is None else found.intersection(among)

    def _holding(self, passages: Collection[int]) -> list[int]:
        where, values = condition(self._filter)
        bounds, limits = (self._after, self._before), (self._limit, self._limit)
        return self._column(_HOLDING.format(where=where), as_list(passages), *bounds, *values, *limits)

    def _held_below(self, passage: int) -> list[int]:
        where, values = condition(replace(self._filter, after=self._after, before=self._before))
        is_filtered = self._filter != Filter()
        wanted = f"event IN (SELECT position FROM events WHERE {where})" if is_filtered else "event > ? AND event < ?"
        return self._column(_HELD.format(wanted=wanted), passage, self._newest, *values)

    def _read(self, block: int, column: str) -> bytes:
        with self._database.blobopen("blocks", column, block, readonly=True) as blob:
            return blob.read()

    def _column(self, query: str, *values: object) -> list[int]:
        return [value for (value,) in self._database.execute(query, values)]
