"""Stores each segment of text once, and each run of segments that contexts share.

An event's text is a short list of items. An item is a passage's id, or the negated id of a run, which is a list of
items itself. Both take their ids from one series, so a run's id is above that of everything in it.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from heapq import heapify, heappop, heappush
from itertools import islice
from zlib import crc32

import msgspec

from wake_collector.content.fingerprints import Fingerprints
from wake_collector.content.segments import Segment
from wake_collector.provenance.ingest.indexed_events import as_list

CACHED_SEGMENTS = 4096
CACHED_RUNS = 16_384
# Longer texts get a small cache of their own, and the longest a smaller one: fingerprints take 30 times a text's size.
LONG_TEXT = 4096
CACHED_LONG_TEXTS = 24
HUGE_TEXT = 1 << 20
CACHED_HUGE_TEXTS = 3
# A longer list of items is grouped into runs of about half this length.
MAX_ITEMS = 12
# How much of the end of a context is the text that a model call itself sent.
LATEST_SEGMENTS = 8

_RUN = "run"
_decode_items = msgspec.json.Decoder(list[int]).decode


class SegmentStore:
    """Reads and writes segments, and caches their fingerprints. Use one for a single pass over the log."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self._texts = [
            lru_cache(count)(Fingerprints) for count in (CACHED_SEGMENTS, CACHED_LONG_TEXTS, CACHED_HUGE_TEXTS)
        ]
        self._members = lru_cache(CACHED_RUNS)(self._load_members)
        self._ids: dict[Segment, int] = {}
        self._segments: dict[int, Segment] = {}

    def add(self, segment: Segment) -> int:
        """Each turn of a short conversation repeats the earlier ones, which are then known without a query."""
        if number := self._ids.get(segment):
            return number
        return self._remember(self._stored(segment), segment)

    def _remember(self, number: int, segment: Segment) -> int:
        if len(segment.text) <= LONG_TEXT:
            if len(self._segments) >= 4 * CACHED_SEGMENTS:
                self._ids.clear()
                self._segments.clear()
            self._ids[segment], self._segments[number] = number, segment
        return number

    def _stored(self, segment: Segment) -> int:
        values = (segment.role, segment.text, segment.call, segment.name, segment.arguments)
        key = key_of("{0}\0{2!r}{3!r}{4}\0{1}".format(*values).encode())
        if known := self._find(key):
            return known
        number = self.database.execute(
            "INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL)", (key, *values)
        ).lastrowid
        return number or 0

    def add_all(self, segments: Iterable[Segment]) -> list[int]:
        return self.grouped([self.add(each) for each in segments])

    def grouped(self, items: list[int]) -> list[int]:
        """The same passages in few items. A run ends where an item says so, so lists that overlap share their runs."""
        rest: list[int] = []
        while len(items) > MAX_ITEMS:
            runs, start = [], 0
            for end, item in enumerate(items, 1):
                is_end = end - start > 1 and crc32(b"%d" % item) % (MAX_ITEMS // 2) == 0
                if is_end or end - start == MAX_ITEMS:
                    runs.append(self.run(items[start:end]))
                    start = end
            items, rest = runs, items[start:] + rest
        return items + rest

    def run(self, items: Sequence[int]) -> int:
        """One item that stands for these, of which there is at least one."""
        if len(items) == 1:
            return items[0]
        listed = as_list(items)
        if known := self._find(key := key_of(f"{_RUN}\0{listed}".encode())):
            return -known
        made = "INSERT INTO passages (digest, role, items) VALUES (?, ?, ?)"
        number = self.database.execute(made, (key, _RUN, listed)).lastrowid or 0
        self.database.executemany("INSERT INTO members VALUES (?, ?)", [(abs(each), number) for each in set(items)])
        return -number

    def get(self, number: int) -> Segment:
        if (segment := self._segments.get(number)) is None:
            row = "SELECT role, text, call, name, arguments FROM passages WHERE id = ?"
            self._remember(number, segment := Segment(*self.database.execute(row, (number,)).fetchone()))
        return segment

    def passages(self, items: Sequence[int], *, backwards: bool = False) -> Iterator[int]:
        for item in reversed(items) if backwards else items:
            if item > 0:
                yield item
            else:
                yield from self.passages(self._members(item), backwards=backwards)

    def beyond(self, items: Sequence[int], others: Iterable[int]) -> list[int]:
        """The passages of `items` that `others` lack, in order and each once. Runs that both have are never opened."""
        theirs = set(others)
        mine, unshared = set(items) - theirs, set()
        # The newest goes first, since nothing older can hold it.
        queue = [(-abs(each), each) for each in mine | theirs]
        heapify(queue)
        while mine:
            item = heappop(queue)[1]
            members = self._members(item) if item < 0 else []
            for each in {each for each in members if each not in mine and each not in theirs}:
                heappush(queue, (-abs(each), each))
            if item in theirs:
                theirs.update(members)
                mine.difference_update(members)
            else:
                mine.remove(item)
                unshared.add(item)
                mine.update(each for each in members if each not in theirs)
        return list(self._among(items, unshared))

    def whole(self, position: int) -> str:
        """All that an event sent. For a model call `sent` gives only the end."""
        return self.text_of(self._items("sent", position))

    def sent(self, position: int) -> str:
        return self.end_of(self._items("sent", position))

    def received(self, position: int) -> str:
        return self.text_of(self._items("received", position))

    def text_of(self, items: Sequence[int]) -> str:
        if len(items) == 1 and items[0] > 0:
            return self.get(items[0]).text
        return "\n".join([self.get(each).text for each in self.passages(items)])

    def end_of(self, items: Sequence[int]) -> str:
        if len(items) == 1 and items[0] > 0:
            return self.get(items[0]).text
        return self.text_of(list(islice(self.passages(items, backwards=True), LATEST_SEGMENTS))[::-1])

    def fingerprints(self, text: str) -> Fingerprints:
        return self._texts[(len(text) > LONG_TEXT) + (len(text) > HUGE_TEXT)](text)

    def _among(self, items: Sequence[int], wanted: set[int]) -> Iterator[int]:
        for item in items:
            if item in wanted:
                wanted.remove(item)
                yield from (item,) if item > 0 else self._among(self._members(item), wanted)

    def _find(self, key: bytes) -> int:
        known = self.database.execute("SELECT id FROM passages WHERE digest = ?", (key,)).fetchone()
        return int(known[0]) if known else 0

    def _load_members(self, run: int) -> list[int]:
        return _decode_items(self.database.execute("SELECT items FROM passages WHERE id = ?", (-run,)).fetchone()[0])

    def _items(self, side: str, position: int) -> list[int]:
        row = self.database.execute(f"SELECT {side} FROM events WHERE position = ?", (position,))
        return _decode_items(row.fetchone()[0])


def key_of(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()
