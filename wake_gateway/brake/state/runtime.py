"""The part of the store that calls write: counts that never pass a limit, and rows that expire."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import batched, chain
from typing import Any, NamedTuple

from wake_collector.errors import WakeError
from wake_gateway.brake.policy.charters import StoredCounter
from wake_gateway.brake.state.database import Database

ROWS_PER_WRITE = 64
"""Small, because a call may be waiting to write."""
NAMES_PER_READ = 500
MAX_STORED_ROWS = 200_000

RUNTIME_TABLES = {
    "wake_ledger": "epoch TEXT PRIMARY KEY",
    "wake_counts": "serial BIGINT, key TEXT, used BIGINT, PRIMARY KEY (serial, key)",
    "wake_marks": "space TEXT, name BYTEA, item BYTEA, value BYTEA, until DOUBLE PRECISION, "
    "PRIMARY KEY (space, name, item)",
}

_REPLACE_IF_OVER_BY = (
    "ON CONFLICT (space, name, item) DO UPDATE SET value = excluded.value, until = excluded.until "
    "WHERE wake_marks.until <= "
)
KEEP_LONGEST = _REPLACE_IF_OVER_BY + "excluded.until"
_CLAIM = f"INSERT INTO wake_marks VALUES (?, ?, ?, ?, ?) {_REPLACE_IF_OVER_BY} ?"
_COUNT = (
    "INSERT INTO wake_counts VALUES (?, ?, ?) ON CONFLICT (serial, key) "
    "DO UPDATE SET used = wake_counts.used + excluded.used WHERE wake_counts.used + excluded.used <= ?"
)


class Namespace(StrEnum):
    """The kinds of expiring row. The values are stored, so they can't be renamed."""

    ORIGINS = "origins"
    PROOFS = "proofs"
    CONTINUATIONS = "links"
    CALLERS = "callers"
    NAMES = "names"
    AGENTS = "agents"
    TOKENS = "tokens"
    NEW_AGENTS = "newcomers"
    PROCESSES = "processes"
    SANDBOXES = "sandboxes"
    TOOLS = "tools"
    LISTINGS = "listings"
    OWNERS = "owners"
    OPEN_CALLS = "open"
    AWS_ROLES = "roles"
    APPROVALS = "approvals"
    APPROVAL_CONTENTS = "asked"
    ENTRIES = "entries"
    JOURNALS = "journals"
    MARKS = "marks"
    FORBIDDEN_CALLS = "forbidden"
    KEYS = "keys"


# Forgetting an origin or a proof early would let a call through, so those only ever expire. Journals and marks
# have limits of their own.
_UNCAPPED = (Namespace.ORIGINS, Namespace.PROOFS, Namespace.JOURNALS, Namespace.MARKS)
# In these the item is an agent's name. The limit is for each agent, so that none can push out another's rows.
_CAPPED_BY_ITEM = (Namespace.FORBIDDEN_CALLS, Namespace.CONTINUATIONS, Namespace.OWNERS)


class ExpiringRow(NamedTuple):
    """A stored value with an expiry. Of two with the same namespace, name and item, the longer-lasting one is kept."""

    namespace: Namespace
    name: str
    value: bytes
    until: float
    item: str = ""


class _Spent(WakeError):
    """Rolls back a transaction."""


def digest(text: str) -> bytes:
    """A key of fixed size, as names may be long and hold what a database's text can't."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16] if text else b""


def in_batches[T](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Pauses between batches. Locks are not fair, the interpreter's included, so calls would otherwise starve."""
    for index, some in enumerate(batched(items, ROWS_PER_WRITE)):
        if index:
            time.sleep(0.0002)
        yield some


def placeholders(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


class RuntimeStore:
    """The counters and expiring rows that calls read and write. Its methods block, and raise StateError."""

    def __init__(self, database: Database[Any]) -> None:
        self._database = database

    def spend(self, amounts: Mapping[StoredCounter, int]) -> StoredCounter | None:
        """Adds all the amounts. If a counter has no room, it adds none and returns that counter."""
        if len(amounts) == 1:
            [(only, amount)] = amounts.items()
            fits = amount <= only.limit and self._database.write(_COUNT, only.serial, only.key, amount, only.limit)
            return None if fits else only
        try:
            with self._database.transaction() as connection:
                # Replicas take rows in one order, so that they can't deadlock.
                for counter, amount in sorted(amounts.items()):
                    row = (counter.serial, counter.key, amount, counter.limit)
                    if amount > counter.limit or not connection.execute(_COUNT, row).rowcount:
                        raise _Spent
        except _Spent:
            return counter
        return None

    def counts(self, serials: Iterable[int]) -> dict[tuple[int, str], int]:
        rows = self._among(
            "SELECT serial, key, used FROM wake_counts WHERE key NOT LIKE ? AND serial", serials, "task%"
        )
        return {(serial, key): used for serial, key, used in rows}

    def put(self, rows: Iterable[ExpiringRow]) -> None:
        keyed = {(row.namespace.value, digest(row.name), digest(row.item)): (row.value, row.until) for row in rows}
        self.put_columns([(*key, *rest) for key, rest in keyed.items()])

    def put_columns(self, rows: Iterable[tuple[str, bytes, bytes, bytes, float]]) -> None:
        """One round trip for each batch. Rows are sorted so that replicas can't deadlock."""
        for some in in_batches(sorted(rows)):
            sql = f"INSERT INTO wake_marks VALUES {', '.join(['(?, ?, ?, ?, ?)'] * len(some))} {KEEP_LONGEST}"
            self._database.write(sql, *chain.from_iterable(some))

    def claim(self, proof: str, until: float) -> bool:
        """True for just one of those who claim `proof` before it expires."""
        return bool(self._database.write(_CLAIM, Namespace.PROOFS.value, digest(proof), b"", b"", until, time.time()))

    def get(self, namespace: Namespace, names: Iterable[str] | None = None) -> list[tuple[bytes, float]]:
        """The value and expiry of each live row: of `names`, or of the whole namespace."""
        sql = "SELECT value, until FROM wake_marks WHERE space = ? AND until > ?"
        if names is None:
            return self._database.read(sql, namespace.value, time.time())
        return self._among(f"{sql} AND name", map(digest, names), namespace.value, time.time())

    def get_from(self, namespaces: Collection[Namespace], names: Iterable[str]) -> list[tuple[bytes, float]]:
        sql = f"SELECT value, until FROM wake_marks WHERE space IN ({placeholders(namespaces)}) AND until > ? AND name"
        return self._among(sql, map(digest, names), *(each.value for each in namespaces), time.time())

    def delete(self, namespace: Namespace, name: str, item: str | None = None) -> None:
        sql = "DELETE FROM wake_marks WHERE space = ? AND name = ? AND item = coalesce(?, item)"
        self._database.write(sql, namespace.value, digest(name), None if item is None else digest(item))

    def sweep(self, version: int, serials: Collection[int]) -> None:
        """Drops expired rows, the oldest past each limit, and the counts of charters that had ended by `version`."""
        for namespace in Namespace:
            self._drop("space = ? AND until <= ?", namespace.value, time.time())
            if namespace in _CAPPED_BY_ITEM:
                sql = "SELECT item FROM wake_marks WHERE space = ? GROUP BY item HAVING count(*) > ?"
                for (item,) in self._database.read(sql, namespace.value, MAX_STORED_ROWS):
                    self._drop_oldest("space = ? AND item = ?", namespace.value, item)
            elif namespace not in _UNCAPPED:
                self._drop_oldest("space = ?", namespace.value)
        counted = self._database.read("SELECT DISTINCT serial FROM wake_counts WHERE serial <= ?", version)
        self.write("DELETE FROM wake_counts WHERE serial = ?", sorted(r for r in counted if r[0] not in serials))

    def _drop_oldest(self, where: str, *parameters: object) -> None:
        sql = f"SELECT until FROM wake_marks WHERE {where} ORDER BY until DESC LIMIT 1 OFFSET ?"
        for (edge,) in self._database.read(sql, *parameters, MAX_STORED_ROWS):
            self._drop(f"{where} AND until <= ?", *parameters, edge)

    def _drop(self, where: str, *parameters: object) -> None:
        rows = self._database.read(f"SELECT space, name, item, until FROM wake_marks WHERE {where}", *parameters)
        self.write("DELETE FROM wake_marks WHERE space = ? AND name = ? AND item = ? AND until = ?", sorted(rows))

    def write(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Runs `sql` once for each row."""
        for some in in_batches(rows):
            if len(some) == 1:
                self._database.write(sql, *some[0])
            else:
                with self._database.transaction() as connection:
                    connection.executemany(sql, some)

    def _among(self, sql: str, values: Iterable[object], *parameters: object) -> list[Any]:
        return [
            row
            for some in batched(values, NAMES_PER_READ)
            for row in self._database.read(f"{sql} IN ({placeholders(some)})", *parameters, *some)
        ]
