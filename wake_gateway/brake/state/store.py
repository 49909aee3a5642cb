"""The brake's state, in SQL that SQLite and PostgreSQL both take. Its methods block, and raise StateError."""

import asyncio
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from enum import StrEnum
from typing import Any

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.brake.policy.directives import Charter, Directive
from wake_gateway.brake.state.database import (
    Database,
    SqlConnection,
    StateError,
    Statement,
    StateTooNew,
    StateUnavailable,
)
from wake_gateway.brake.state.runtime import RUNTIME_TABLES, RuntimeStore, placeholders

STATE_FORMAT = 2
"""Earlier formats are brought up to this one by `migrations`."""
MAX_DIRECTIVES = 20_000
MAX_DETAIL_BYTES = 7900
"""The limit on an announcement's detail. PostgreSQL takes 8,000 bytes in all."""
BACKGROUND_THREADS = 8
PRIORITY_THREADS = 4
MAX_WAIT_SECONDS = 1
"""For `may_query`, in case the loop that would set it has stopped."""

DIRECTIVE_TABLES = {
    "wake_state": "format INTEGER PRIMARY KEY, epoch TEXT, reset_at DOUBLE PRECISION, "
    "version BIGINT, rules_version BIGINT, clearings BIGINT",
    "wake_orders": "id TEXT PRIMARY KEY, serial BIGINT, body BYTEA",
    "wake_unlogged": "id TEXT PRIMARY KEY, made DOUBLE PRECISION, event BYTEA",
}
TABLES = DIRECTIVE_TABLES | RUNTIME_TABLES

_DIRECTIVE = msgspec.json.Decoder[Directive](Directive)
_SINCE = (
    "SELECT wake_state.*, id, serial, CASE WHEN epoch <> ? OR serial > ? THEN body END "
    "FROM wake_state LEFT JOIN wake_orders ON epoch <> ? OR version <> ? ORDER BY serial"
)
_ADVANCE = (
    "UPDATE wake_state SET version = version + 1, clearings = clearings + ?, "
    "rules_version = CASE WHEN ? THEN version + 1 ELSE rules_version END RETURNING *"
)
_PUT = "INSERT INTO wake_orders VALUES (?, (SELECT version FROM wake_state), ?) ON CONFLICT DO NOTHING"
_UNLOGGED = "INSERT INTO wake_unlogged VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class Topic(StrEnum):
    """The subject of an announcement from one replica to the others. The values are sent, so they can't be renamed."""

    DIRECTIVES = "orders"
    NEW_AGENTS = "newcomers"
    MISROUTED = "stray"


class StateVersion(msgspec.Struct, frozen=True):
    """Identifies the state at one moment. A reset gives it a new `epoch`, and each change a higher `version`."""

    epoch: str = ""
    reset_at: float = 0
    version: int = 0
    rules_version: int = 0
    """The version of the last change that SDKs must learn of."""
    clearings: int = 0
    """How often an operator has cleared origins."""


class StateChange(msgspec.Struct, frozen=True):
    """One atomic change to the state, with its `brake` event. The store keeps the event until it is `logged`."""

    event_id: str
    event: bytes
    remove: str | None = None
    put: Directive | None = None
    clears_origins: bool = False


class ReplicaLease(msgspec.Struct, frozen=True):
    """What a replica last said that it enforces and has cut. `remaining` is negative once the lease has run out."""

    name: str
    version: int
    remaining: float
    report: bytes
    policy: str


class Conflict(WakeError):
    """The change doesn't fit what is in force."""


class Store(ABC):
    """The brake's state: directives, which are few and synced to disk, and the `runtime` rows that calls write."""

    is_exclusive: bool
    """Whether this gateway is the only writer, so that what it caches stays true."""
    uses_leases: bool
    """Whether a gateway needs a lease to take calls, which lets the others confirm a halt while it is unreachable."""
    place: str
    """Where the state is, for people."""
    address: str
    """The same, exactly enough to tell it from any other store."""
    may_fail_over = False
    """Whether it was given several hosts."""
    change_notification: Sequence[Statement] = ()
    """Runs with each change, to wake the other replicas."""

    def __init__(self, directives: Database[Any], runtime: Database[Any]) -> None:
        self.databases = dict.fromkeys(DIRECTIVE_TABLES, directives) | dict.fromkeys(RUNTIME_TABLES, runtime)
        self.runtime = RuntimeStore(runtime)
        self._directives = directives
        self._priority_threads = ThreadPoolExecutor(PRIORITY_THREADS, "wake-priority")
        self._background_threads = ThreadPoolExecutor(BACKGROUND_THREADS, "wake-background")
        self.may_query = threading.Event()
        """Background work waits for it. It is cleared while control work goes first."""
        self.may_query.set()
        self._is_closed = False

    @abstractmethod
    def create(self, state: StateVersion, source: "Store | None" = None) -> bool:
        """Makes the state, with all that `source` holds. False if there is one."""

    @abstractmethod
    def set_aside(self) -> str | None:
        """Moves whatever is left of the state out of the way, and says where to."""

    @abstractmethod
    def check(self) -> None:
        """Raises unless the state is there and whole. Quick when nothing has changed."""

    def maintain(self) -> None:  # noqa: B027 (optional)
        """Runs about once a second."""

    def sync_runtime(self) -> None:  # noqa: B027
        """Syncs the runtime rows to disk, if their commits don't."""

    def discard_deleted(self) -> None:  # noqa: B027
        """Empties any journal on this disk that still holds deleted rows."""

    def lock(self) -> None:  # noqa: B027
        """Locks the state, if only one process may use it."""

    def listen(self, listener: Callable[[list[str]], object]) -> None:  # noqa: B027
        """Has `listener` called, on any thread, with the topic, epoch and the detail of each announcement."""

    def announce(self, topic: Topic, detail: str = "") -> None:  # noqa: B027
        """Wakes the other replicas."""

    def renew(self, replica: str, epoch: str, lease: ReplicaLease) -> None:  # noqa: B027
        """Extends a replica's lease by `lease.remaining`."""

    def acknowledge(self, replica: str, epoch: str, lease: ReplicaLease) -> None:  # noqa: B027
        """Says what a replica enforces, and extends nothing."""

    def resign(self, replica: str) -> None:  # noqa: B027
        """Gives up a lease."""

    def leases(self, epoch: str) -> dict[str, ReplicaLease]:
        return {}

    def waits_for_standby(self) -> bool:
        """Whether commits are replicated synchronously."""
        return False

    def disconnect(self) -> None:
        for database in set(self.databases.values()):
            database.disconnect()

    def close(self) -> None:
        self._stop_threads(wait=False)
        self.disconnect()

    def _stop_threads(self, *, wait: bool) -> None:
        self._is_closed = True
        self.may_query.set()
        self._priority_threads.shutdown(wait)
        self._background_threads.shutdown(wait)

    def run_priority[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> "asyncio.Future[T]":
        """Runs blocking work on threads of its own, so that a halt never queues behind calls."""
        return asyncio.wrap_future(self._priority_threads.submit(work, *arguments))

    def run_background[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._background_threads.submit(self._in_turn, lambda: work(*arguments)))

    async def query[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Runs small blocking work that a call waits for."""
        return await self.run_background(work, *arguments)

    def submit_write[*A](self, work: Callable[[*A], None], *arguments: *A) -> Future[None] | None:
        """Starts a small blocking write. It is done on return, or else when the future is."""
        return self._background_threads.submit(self._in_turn, lambda: work(*arguments))

    def _in_turn[T](self, work: Callable[[], T]) -> T:
        self.may_query.wait(MAX_WAIT_SECONDS)
        if self._is_closed:
            # It would open the state again.
            raise StateUnavailable("the gateway is stopping")
        return work()

    def format(self) -> int:
        """Raises StateTooNew for one that this release doesn't know."""
        return self._format_in(self._directives.read("SELECT format FROM wake_state"))

    def read_version(self) -> StateVersion:
        """Works on a state that has yet to be migrated too."""
        rows = self._directives.read("SELECT * FROM wake_state")
        self._format_in(rows)
        return StateVersion(*rows[0][1:])

    def count_directives(self) -> int:
        return int(self._directives.read("SELECT count(*) FROM wake_orders")[0][0])

    def since(self, known: StateVersion) -> tuple[StateVersion, list[tuple[str, int, Directive | None]]]:
        """The version and, if it differs from `known`, each directive's id, serial and (if new) body, oldest first."""
        rows = self._directives.read(_SINCE, known.epoch, known.version, known.epoch, known.version)
        state = self._version_in(list({row[:-3] for row in rows}))
        try:
            return state, [
                (
                    name,
                    serial,
                    _DIRECTIVE.decode(body) if state.epoch != known.epoch or serial > known.version else None,
                )
                for *_, name, serial, body in rows
                if name is not None
            ]
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            raise StateError(f"the brake's state in {self.place} holds a damaged order: {error}") from None

    def _format_in(self, rows: Sequence[Sequence[Any]]) -> int:
        found = rows[0][0] if len(rows) == 1 else None
        if not isinstance(found, int) or found < 1:
            raise StateError(f"the brake's state in {self.place} is damaged: it has no version")
        if found > STATE_FORMAT:
            raise StateTooNew(f"the brake's state in {self.place} has format {found}: upgrade Wake to read it")
        return found

    def _version_in(self, rows: Sequence[Sequence[Any]]) -> StateVersion:
        if (found := self._format_in(rows)) < STATE_FORMAT:
            raise StateError(f"the brake's state in {self.place} has format {found}, and is not migrated yet")
        return StateVersion(*rows[0][1:])

    def change(self, change: StateChange) -> StateVersion:
        """Gives the version that the change made, once it is on disk and announced."""
        subject = change.put.id if change.put else change.remove
        advance = (_ADVANCE, (int(change.clears_origins), subject is not None and not subject.startswith("charter:")))
        writes: list[Statement] = [(_UNLOGGED, (change.event_id, time.time(), change.event)), *self.change_notification]
        if change.put:
            writes.append((_PUT, (change.put.id, msgspec.json.encode(change.put))))
        if change.remove is None and not isinstance(change.put, Charter):
            # Nothing may stand in the way of a halt, so it skips the checks and takes one round trip.
            rows = self._directives.run_atomically([advance, *writes])
        else:
            with self._directives.transaction() as connection:
                rows = connection.execute(*advance).fetchall()
                _check_and_remove(connection, change)
                for statement in writes:
                    connection.execute(*statement)
        return self._version_in(rows)

    def store_event(self, connection: SqlConnection, change: StateChange) -> None:
        """Within a transaction, stores only the change's event, for a gateway to record, and wakes the replicas."""
        for statement in ((_UNLOGGED, (change.event_id, 0, change.event)), *self.change_notification):
            connection.execute(*statement)

    def unlogged(self, before: float) -> list[tuple[str, bytes]]:
        return self._directives.read("SELECT id, event FROM wake_unlogged WHERE made < ? ORDER BY made", before)

    def logged(self, event_id: str) -> None:
        self._directives.write("DELETE FROM wake_unlogged WHERE id = ?", event_id)


def new_state(*, reset: bool = False) -> StateVersion:
    return StateVersion(secrets.token_hex(6), time.time() if reset else 0)


def first_rows(state: StateVersion) -> dict[str, Sequence[Sequence[Any]]]:
    """What the tables of a new state hold."""
    return {"wake_state": [(STATE_FORMAT, *msgspec.structs.astuple(state))], "wake_ledger": [(state.epoch,)]}


def insert_rows(connection: SqlConnection, table: str, rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        connection.executemany(f"INSERT INTO {table} VALUES ({placeholders(rows[0])})", rows)


def _check_and_remove(connection: SqlConnection, change: StateChange) -> None:
    if change.remove and not connection.execute("DELETE FROM wake_orders WHERE id = ?", (change.remove,)).rowcount:
        raise Conflict(f"{change.remove} is no longer in force")
    if isinstance(change.put, Charter):
        if connection.execute("SELECT count(*) FROM wake_orders").fetchall()[0][0] >= MAX_DIRECTIVES:
            raise Conflict(f"{MAX_DIRECTIVES:,} halts and charters are in force: end some with `wake charter end`")
        if connection.execute("SELECT 1 FROM wake_orders WHERE id = ?", (change.put.id,)).fetchall():
            raise Conflict(f"{change.put.id} is already in force")
