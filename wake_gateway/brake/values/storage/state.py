"""Journals and marks in the brake's state.

A fingerprint confirms a guess at its text. So journals are encrypted and marks are named by its key.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import batched

import msgspec

from wake_collector.content.fingerprints import digest as fingerprint_of
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.state.key import NAME_BYTES, StateKey
from wake_gateway.brake.state.runtime import Namespace, digest
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.values.marks import Mark
from wake_gateway.brake.values.storage.interface import JOURNAL_SECONDS, MARK_SECONDS, Row

MAX_MARKS = 200_000
"""For each agent. Past it the oldest go, and whatever their routes return has their origins instead."""
MAX_KNOWN_MARKS = 2_000_000
"""With more in all, a gateway asks its store about each result, as replicas do."""
FINGERPRINTS_PER_READ = 2000

_JOURNAL = f"FROM wake_marks WHERE space = '{Namespace.JOURNALS}' AND name = ?"
_MARKS = f"FROM wake_marks WHERE space = '{Namespace.MARKS}'"
_decode_mark = msgspec.msgpack.Decoder(Mark).decode


class StateStorage:
    """Journals and marks in the brake's state, as expiring rows."""

    def __init__(self, store: Store, key: StateKey) -> None:
        self.is_shared = not store.is_exclusive
        self.key, self.has_wrong_key = key, False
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
                known = set(self.key.fingerprints(name for (name,) in rows if len(name) == NAME_BYTES))
                self._known = known.union(_number(name) for (name,) in rows if len(name) != NAME_BYTES)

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
        return not self._database.read(sql + marks, _agent_name(agent))

    def rows(self, agent: str, first: int) -> list[Row]:
        sql = f"SELECT item, value, until {_JOURNAL} AND item >= ? ORDER BY item"
        name, decrypt = digest(agent), self.key.decrypt
        return [
            Row(int.from_bytes(item), decrypt(value, name + item) or b"", until - JOURNAL_SECONDS)
            for item, value, until in self._database.read(sql, name, first.to_bytes(8))
        ]

    def append(self, agent: str, row: Row) -> bool:
        sql = f"INSERT INTO wake_marks VALUES ('{Namespace.JOURNALS}', ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        name, item, until = digest(agent), row.number.to_bytes(8), row.written + JOURNAL_SECONDS
        return bool(self._database.write(sql, name, item, self.key.encrypt(row.entries, name + item), until))

    def drop_rows(self, agent: str, before: int) -> None:
        self._database.write(f"DELETE {_JOURNAL} AND item < ?", digest(agent), before.to_bytes(8))

    def may_have_marks(self) -> bool:
        return self._known is None or bool(self._known)

    def marks_version(self) -> object:
        return object() if self.is_shared else self._version

    def find_marks(self, fingerprints: Iterable[int]) -> Mapping[int, Sequence[Mark]]:
        sought = set(fingerprints) if (known := self._known) is None else known.intersection(fingerprints)
        return self._find(Namespace.MARKS, sought) if sought else {}

    def route_origins(self, route: str) -> Sequence[Origin]:
        name = _route_name(route)
        if self._known is not None and _number(name) not in self._known:
            return ()
        rows = self._database.read(f"SELECT value {_MARKS} AND name = ? AND until > ?", name, time.time())
        return [origin for (value,) in rows for origin in _decode_mark(value).origins]

    def find_call(self, fingerprint: int) -> Sequence[Mark]:
        return self._find(Namespace.FORBIDDEN_CALLS, [fingerprint]).get(fingerprint, ())

    def add_marks(self, agent: str, marks: Mapping[int, Mark], namespace: Namespace = Namespace.MARKS) -> None:
        is_text, item, names = namespace is Namespace.MARKS, digest(agent), self.key.names(marks)
        encoded = {mark: msgspec.msgpack.encode(self._keyed(mark) if is_text else mark) for mark in set(marks.values())}
        starts = range(0, len(names), NAME_BYTES)
        values = {names[at : at + NAME_BYTES]: encoded[mark] for at, mark in zip(starts, marks.values(), strict=True)}
        self._put(namespace, item, values)
        if is_text:
            self._learn(marks)
            if self.has_wrong_key:
                self._mark_routes(item, encoded)

    def touch(self, agent: str) -> None:
        self._put(Namespace.FORBIDDEN_CALLS, digest(agent), {_agent_name(agent): b""})

    def mark_all_routes(self) -> None:
        """For marks that were named by another key, and so will never be found."""
        by_agent = defaultdict[bytes, list[Mark]](list)
        sql = f"SELECT DISTINCT item, value {_MARKS} AND until > ? AND length(name) = {NAME_BYTES}"
        for item, value in self._database.read(sql, time.time()):
            by_agent[item].append(_decode_mark(value))
        for item, marks in by_agent.items():
            self._mark_routes(item, marks)

    def drop_route_marks(self, agent: str, routes: Collection[str]) -> None:
        rows = [(_route_name(route), digest(agent)) for route in routes]
        self._runtime.write(f"DELETE {_MARKS} AND name = ? AND item = ?", rows)
        self._version += 1

    def sweep(self) -> None:
        """Keeps each agent's marks within their limit."""
        crowded = self._database.read(f"SELECT item {_MARKS} GROUP BY item HAVING count(*) > ?", MAX_MARKS)
        for (item,) in crowded:
            sql = f"SELECT name, value, until {_MARKS} AND item = ? ORDER BY until DESC LIMIT ? OFFSET ?"
            oldest = self._database.read(sql, item, MAX_MARKS * 10, MAX_MARKS)
            self._mark_routes(item, map(_decode_mark, {bytes(value) for _, value, _ in oldest}))
            rows = sorted((name, item, until) for name, _, until in oldest)
            self._runtime.write(f"DELETE {_MARKS} AND name = ? AND item = ? AND until = ?", rows)
        if self._is_crowded or len(self._known or ()) > MAX_KNOWN_MARKS:
            self.forget()

    def _keyed(self, mark: Mark) -> Mark:
        """`call` is a digest of the call's arguments."""
        return msgspec.structs.replace(mark, call=self.key.digest(mark.call.encode())[:16]) if mark.call else mark

    def _mark_routes(self, item: bytes, marks: Iterable[Mark]) -> None:
        """Gives the origins of one agent's marks to all that their routes return."""
        origins, values = defaultdict[str, set[Origin]](set), {}
        for mark in marks:
            origins[mark.route].update(mark.origins)
        for route, own in origins.items():
            name = _route_name(route)
            for (value,) in self._database.read(f"SELECT value {_MARKS} AND name = ? AND item = ?", name, item):
                own.update(_decode_mark(value).origins)
            values[name] = msgspec.msgpack.encode(Mark(route, tuple(sorted(own))))
        self._put(Namespace.MARKS, item, values)
        self._learn(map(_number, values))

    def _find(self, namespace: Namespace, fingerprints: Collection[int]) -> dict[int, list[Mark]]:
        rows, found = [], defaultdict[int, list[Mark]](list)
        for some in batched(fingerprints, FINGERPRINTS_PER_READ):
            among, names = self._database.among(self.key.names(some), NAME_BYTES)
            sql = f"SELECT name, value, until FROM wake_marks WHERE space = '{namespace}' AND name {among}"
            rows += self._database.read(sql, *names)
        now = time.time()
        for fingerprint, (_, value, until) in zip(self.key.fingerprints(row[0] for row in rows), rows, strict=True):
            if until > now:
                found[fingerprint].append(_decode_mark(value))
        return dict(found)

    def _put(self, namespace: Namespace, item: bytes, values: Mapping[bytes, bytes]) -> None:
        space, until = namespace.value, time.time() + MARK_SECONDS
        self._runtime.put_columns([(space, name, item, value, until) for name, value in values.items()])

    def _learn(self, fingerprints: Iterable[int]) -> None:
        self._version += 1
        if (known := self._known) is not None:
            known.update(fingerprints)


def _agent_name(agent: str) -> bytes:
    return fingerprint_of("agent", agent).to_bytes(8, signed=True)


def _route_name(route: str) -> bytes:
    """It tells nothing of any text, and must mean the same under every key."""
    return fingerprint_of("route", route).to_bytes(8, signed=True)


def _number(route_name: bytes) -> int:
    return int.from_bytes(route_name, signed=True)
