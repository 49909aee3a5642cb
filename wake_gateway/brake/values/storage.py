"""Where journals and marks are kept: in the brake's state or, when rules are tried on the log, in memory."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import batched, chain
from typing import NamedTuple, Protocol

import msgspec

from wake_collector.content.fingerprints import digest as fingerprint_of
from wake_gateway.brake.state.runtime import KEEP_LONGEST, NAMES_PER_READ, Namespace, digest, in_batches, placeholders
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.values.marks import Mark

JOURNAL_SECONDS = 7 * 86400
MARK_SECONDS = 30 * 86400
MAX_MARKS = 200_000
"""For each agent. Past it the oldest go, and whatever their routes return has their origins instead."""
MAX_KNOWN_MARKS = 2_000_000
"""With more in all, a gateway asks its store about each result, as replicas do."""

_JOURNAL = f"FROM wake_marks WHERE space = '{Namespace.JOURNALS}' AND name = ?"
_MARKS = f"FROM wake_marks WHERE space = '{Namespace.MARKS}'"
_decode_mark = msgspec.msgpack.Decoder(Mark).decode


class Row(NamedTuple):
    """Some entries of a journal, written together."""

    number: int
    entries: bytes
    written: float


class Storage(Protocol):
    """Its methods may block, and raise StateError."""

    is_shared: bool
    """Whether other gateways write to it too."""

    def rows(self, agent: str, first: int) -> list[Row]:
        """In order, from the number `first`."""

    def append(self, agent: str, row: Row) -> bool:
        """False if its number is taken."""

    def drop_rows(self, agent: str, before: int) -> None: ...

    def may_have_marks(self) -> bool: ...

    def marks_version(self) -> object:
        """Equal to an earlier one only if no mark has been added since."""

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]: ...

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None: ...

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        """What was added under `Namespace.FORBIDDEN_CALLS`."""


def agent_fingerprint(agent: str) -> int:
    """Among the forbidden calls, it says that the agent has had some forbidden text."""
    return fingerprint_of("agent", agent)


def route_fingerprint(route: str) -> int:
    """Marks under it stand for all that an agent sent to this route and there was no room to mark."""
    return fingerprint_of("route", route)


class StateStorage:
    """Journals and marks in the brake's state, as expiring rows."""

    def __init__(self, store: Store) -> None:
        self.is_shared = not store.is_exclusive
        self._database = store.databases["wake_marks"]
        self._runtime = store.runtime
        self._known: set[int] | None = None
        """Where no other gateway writes: every mark's fingerprint, so that most results need no query."""
        self._version, self._is_crowded = 0, False

    @property
    def is_warm(self) -> bool:
        return self._known is not None

    def warm(self) -> None:
        if self._known is None and not (self.is_shared or self._is_crowded):
            version, rows = self._version, self._database.read(f"SELECT name {_MARKS} LIMIT ?", MAX_KNOWN_MARKS)
            self._is_crowded = len(rows) == MAX_KNOWN_MARKS
            if version == self._version and not self._is_crowded:
                self._known = {int.from_bytes(name, signed=True) for (name,) in rows}

    def forget(self) -> None:
        self._known, self._version, self._is_crowded = None, self._version + 1, False

    def has_rows(self, agent: str) -> bool:
        return bool(self._database.read(f"SELECT 1 {_JOURNAL} LIMIT 1", digest(agent)))

    def is_untouched(self, agent: str) -> bool:
        """Whether no agent has left a mark, and no forbidden text has reached this one."""
        if self._known:
            return False
        sql = f"SELECT 1 FROM wake_marks WHERE space = '{Namespace.FORBIDDEN_CALLS}' AND name = ?"
        marks = f" UNION ALL SELECT 1 {_MARKS} LIMIT 1" * (self._known is None)
        return not self._database.read(sql + marks, _name(agent_fingerprint(agent)))

    def rows(self, agent: str, first: int) -> list[Row]:
        sql = f"SELECT item, value, until {_JOURNAL} AND item >= ? ORDER BY item"
        found = self._database.read(sql, digest(agent), first.to_bytes(8))
        return [Row(int.from_bytes(item), value, until - JOURNAL_SECONDS) for item, value, until in found]

    def append(self, agent: str, row: Row) -> bool:
        sql = f"INSERT INTO wake_marks VALUES ('{Namespace.JOURNALS}', ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        until = row.written + JOURNAL_SECONDS
        return bool(self._database.write(sql, digest(agent), row.number.to_bytes(8), row.entries, until))

    def drop_rows(self, agent: str, before: int) -> None:
        self._database.write(f"DELETE {_JOURNAL} AND item < ?", digest(agent), before.to_bytes(8))

    def may_have_marks(self) -> bool:
        return self._known is None or bool(self._known)

    def marks_version(self) -> object:
        return object() if self.is_shared else self._version

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]:
        sought = set(fingerprints) if (known := self._known) is None else known.intersection(fingerprints)
        return self._find(Namespace.MARKS, sought) if sought else {}

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        return self._find(Namespace.FORBIDDEN_CALLS, [fingerprint]).get(fingerprint, ())

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None:
        self._add(digest(agent), marks, namespace, time.time() + MARK_SECONDS)

    def drop_route_marks(self, agent: str, routes: Collection[str]) -> None:
        rows = [(_name(route_fingerprint(route)), digest(agent)) for route in routes]
        self._runtime.write(f"DELETE {_MARKS} AND name = ? AND item = ?", rows)
        self._version += 1

    def sweep(self) -> None:
        """Keeps each agent's marks within their limit."""
        crowded = self._database.read(f"SELECT item {_MARKS} GROUP BY item HAVING count(*) > ?", MAX_MARKS)
        for (item,) in crowded:
            sql = f"SELECT name, value, until {_MARKS} AND item = ? ORDER BY until DESC LIMIT ? OFFSET ?"
            oldest = self._database.read(sql, item, MAX_MARKS * 10, MAX_MARKS)
            origins = defaultdict[str, set[tuple[str, str]]](set)
            for mark in map(_decode_mark, {bytes(value) for _, value, _ in oldest}):
                origins[mark.route].update(mark.origins)
            coarse = {route_fingerprint(route): route for route in origins}
            for name, value in self._database.read(f"SELECT name, value {_MARKS} AND item = ?", item):
                if route := coarse.get(int.from_bytes(name, signed=True)):
                    origins[route].update(_decode_mark(value).origins)
            marks = {name: Mark(route, tuple(sorted(origins[route]))) for name, route in coarse.items()}
            self._add(item, marks, Namespace.MARKS, time.time() + MARK_SECONDS)
            rows = sorted((name, item, until) for name, _, until in oldest)
            self._runtime.write(f"DELETE {_MARKS} AND name = ? AND item = ? AND until = ?", rows)
        if self._is_crowded or len(self._known or ()) > MAX_KNOWN_MARKS:
            self.forget()

    def _find(self, namespace: Namespace, fingerprints: Collection[int]) -> dict[int, list[Mark]]:
        found = defaultdict[int, list[Mark]](list)
        for some in batched(map(_name, fingerprints), NAMES_PER_READ * 4):
            sql = f"SELECT name, value FROM wake_marks WHERE space = ? AND until > ? AND name IN ({placeholders(some)})"
            for name, value in self._database.read(sql, namespace.value, time.time(), *some):
                found[int.from_bytes(name, signed=True)].append(_decode_mark(value))
        return dict(found)

    def _add(self, item: bytes, marks: Mapping[int, Mark], namespace: Namespace, until: float) -> None:
        encoded = {mark: msgspec.msgpack.encode(mark) for mark in set(marks.values())}
        # In order, so that replicas can't deadlock.
        rows = sorted([(namespace.value, _name(each), item, encoded[mark], until) for each, mark in marks.items()])
        for some in in_batches(rows):
            sql = f"INSERT INTO wake_marks VALUES {', '.join(['(?, ?, ?, ?, ?)'] * len(some))} {KEEP_LONGEST}"
            self._database.write(sql, *chain.from_iterable(some))
        if namespace is Namespace.MARKS:
            self._version += 1
            if (known := self._known) is not None:
                known.update(marks)


class MemoryStorage:
    """Journals and marks that last as long as this object. `now` is the time by which marks expire."""

    is_shared = False

    def __init__(self) -> None:
        self.now = 0.0
        self._rows = defaultdict[str, list[Row]](list)
        self._marks = defaultdict[Namespace, dict[int, dict[str, tuple[Mark, float]]]](dict)
        self._version = 0

    def rows(self, agent: str, first: int) -> list[Row]:
        return [row for row in self._rows[agent] if row.number >= first]

    def append(self, agent: str, row: Row) -> bool:
        self._rows[agent].append(row)
        return True

    def drop_rows(self, agent: str, before: int) -> None:
        self._rows[agent] = self.rows(agent, before)

    def may_have_marks(self) -> bool:
        return bool(self._marks[Namespace.MARKS])

    def marks_version(self) -> object:
        return self._version

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]:
        marks = self._marks[Namespace.MARKS]
        return {each: self._live(marks[each]) for each in fingerprints if each in marks}

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        return self._live(self._marks[Namespace.FORBIDDEN_CALLS].get(fingerprint, {}))

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None:
        self._version += namespace is Namespace.MARKS
        for fingerprint, mark in marks.items():
            self._marks[namespace].setdefault(fingerprint, {})[agent] = (mark, self.now + MARK_SECONDS)

    def _live(self, by_agent: Mapping[str, tuple[Mark, float]]) -> list[Mark]:
        return [mark for mark, until in by_agent.values() if until > self.now]


def _name(fingerprint: int) -> bytes:
    return fingerprint.to_bytes(8, signed=True)
