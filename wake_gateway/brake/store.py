"""The brake's state, in SQL that SQLite and PostgreSQL both take. Its methods block, and raise StateError."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.brake.database import Connection, Database, StateError
from wake_gateway.brake.ledger import LEDGER_TABLES, Ledger
from wake_gateway.brake.orders import Charter, Order

STATE_FORMAT = 1
MAX_ORDERS = 20_000
LEDGER_THREADS = 8
ORDER_THREADS = 4

ORDER_TABLES = {
    "wake_state": "format INTEGER PRIMARY KEY, epoch TEXT, reset_at DOUBLE PRECISION, "
    "version BIGINT, rules_version BIGINT, clearings BIGINT",
    "wake_orders": "id TEXT PRIMARY KEY, serial BIGINT, body BYTEA",
    "wake_unlogged": "id TEXT PRIMARY KEY, made DOUBLE PRECISION, event BYTEA",
}
TABLES = ORDER_TABLES | LEDGER_TABLES

_ORDER = msgspec.json.Decoder[Order](Order)


class Head(msgspec.Struct, frozen=True):
    """`epoch` names one life of the state. `version` counts its changes, and `rules_version` is the last for SDKs."""

    epoch: str = ""
    reset_at: float = 0
    version: int = 0
    rules_version: int = 0
    clearings: int = 0


class Change(msgspec.Struct, frozen=True):
    """Stored whole or not at all, with the `brake` event that tells of it, which stays until it is `logged`."""

    event_id: str
    event: bytes
    remove: str | None = None
    put: Order | None = None
    clears_origins: bool = False


class Lease(msgspec.Struct, frozen=True):
    """A replica's last word: what it enforces, and what it cut. `remaining` is negative once the lease has run out."""

    name: str
    version: int
    remaining: float
    report: bytes


class Conflict(WakeError):
    """The change doesn't fit what is in force."""


class Store(ABC):
    """Orders are few and synced to disk. The ledger holds what calls themselves write."""

    shared: bool
    """Whether other gateways use it too. If not, the ledger is quick enough to use from the event loop."""
    place: str

    def __init__(self, orders: Database[Any], ledger: Database[Any]) -> None:
        self.databases = dict.fromkeys(ORDER_TABLES, orders) | dict.fromkeys(LEDGER_TABLES, ledger)
        self.ledger = Ledger(ledger)
        self._orders = orders
        # A halt must not queue behind calls.
        self._order_threads = ThreadPoolExecutor(ORDER_THREADS, "wake-orders")
        self._ledger_threads = ThreadPoolExecutor(LEDGER_THREADS, "wake-ledger")

    @abstractmethod
    def create(self, head: Head, source: "Store | None" = None) -> bool:
        """Makes the state, with all that `source` holds. False if there is one."""

    @abstractmethod
    def set_aside(self) -> str | None:
        """Moves whatever is left of the state out of the way, and says where to."""

    @abstractmethod
    def check(self) -> None:
        """Raises unless the state is there and whole. Quick when nothing has changed."""

    def tidy(self) -> None:  # noqa: B027 (optional)
        """Upkeep, about once a second."""

    def claim(self) -> None:  # noqa: B027
        """Takes a state that only one process may use."""

    def listen(self, changed: Callable[[], object]) -> None:  # noqa: B027
        """Has `changed` called, on any thread, after another replica's `announce`."""

    def announce(self) -> None:  # noqa: B027
        """Wakes the other replicas."""

    def renew(self, replica: str, epoch: str, lease: Lease) -> None:  # noqa: B027
        """Extends a replica's lease by `lease.remaining`."""

    def acknowledge(self, replica: str, epoch: str, lease: Lease) -> None:  # noqa: B027
        """Says what a replica enforces, and extends nothing."""

    def resign(self, replica: str) -> None:  # noqa: B027
        """Gives up a lease."""

    def leases(self, epoch: str) -> dict[str, Lease]:
        return {}

    def disconnect(self) -> None:
        for database in set(self.databases.values()):
            database.disconnect()

    def close(self) -> None:
        self._order_threads.shutdown(wait=False)
        self._ledger_threads.shutdown(wait=False)
        self.disconnect()

    def urgently[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._order_threads.submit(work, *arguments))

    def aside[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._ledger_threads.submit(work, *arguments))

    async def ask[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Small work on the ledger. It suspends only for a shared store."""
        return await self.aside(work, *arguments) if self.shared else work(*arguments)

    def soon[*A](self, work: Callable[[*A], None], *arguments: *A) -> Future[None] | None:
        """A small write to the ledger: done on return, or else when the future is."""
        if self.shared:
            return self._ledger_threads.submit(work, *arguments)
        work(*arguments)
        return None

    def head(self) -> Head:
        rows = self._orders.read("SELECT * FROM wake_state")
        if len(rows) != 1:
            raise StateError(f"the brake's state in {self.place} is damaged: it has no version")
        if rows[0][0] != STATE_FORMAT:
            raise StateError(f"the brake's state in {self.place} has format {rows[0][0]}: upgrade Wake to read it")
        return Head(*rows[0][1:])

    def orders(self, known: int = 0) -> list[tuple[str, int, Order | None]]:
        """The id and serial of each order, oldest first, and the order itself if it is newer than version `known`."""
        sql = "SELECT id, serial, CASE WHEN serial > ? THEN body END FROM wake_orders ORDER BY serial"
        rows = self._orders.read(sql, known)
        try:
            return [(name, serial, _ORDER.decode(body) if serial > known else None) for name, serial, body in rows]
        except (msgspec.DecodeError, TypeError, UnicodeError) as error:
            raise StateError(f"the brake's state in {self.place} holds a damaged order: {error}") from None

    def change(self, change: Change) -> int:
        """Gives the version that the change made, once it is on disk."""
        subject = change.put.id if change.put else change.remove
        for_sdks = subject is not None and not subject.startswith("charter:")
        with self._orders.transaction() as connection:
            [(version,)] = connection.execute(
                "UPDATE wake_state SET version = version + 1, clearings = clearings + ?, "
                "rules_version = CASE WHEN ? THEN version + 1 ELSE rules_version END RETURNING version",
                (int(change.clears_origins), for_sdks),
            ).fetchall()
            remove = "DELETE FROM wake_orders WHERE id = ?"
            if change.remove and not connection.execute(remove, (change.remove,)).rowcount:
                raise Conflict(f"{change.remove} is no longer in force")
            if change.put:
                _insert(connection, change.put, version)
            unlogged = "INSERT INTO wake_unlogged VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            connection.execute(unlogged, (change.event_id, time.time(), change.event))
        return int(version)

    def unlogged(self, before: float) -> list[tuple[str, bytes]]:
        return self._orders.read("SELECT id, event FROM wake_unlogged WHERE made < ? ORDER BY made", before)

    def logged(self, event_id: str) -> None:
        self._orders.write("DELETE FROM wake_unlogged WHERE id = ?", event_id)


def new_head(*, reset: bool = False) -> Head:
    return Head(secrets.token_hex(6), time.time() if reset else 0)


def first_rows(head: Head) -> dict[str, Sequence[Sequence[Any]]]:
    """What the tables of a new state hold."""
    return {"wake_state": [(STATE_FORMAT, *msgspec.structs.astuple(head))], "wake_ledger": [(head.epoch,)]}


def insert_rows(connection: Connection, table: str, rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def _insert(connection: Connection, order: Order, serial: int) -> None:
    # Only charters are capped: nothing may stand in the way of a halt.
    is_charter = isinstance(order, Charter)
    if is_charter and connection.execute("SELECT count(*) FROM wake_orders").fetchall()[0][0] >= MAX_ORDERS:
        raise Conflict(f"{MAX_ORDERS:,} halts and charters are in force: end some with `wake charter end`")
    row = (order.id, serial, msgspec.json.encode(order))
    added = connection.execute("INSERT INTO wake_orders VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row).rowcount
    if is_charter and not added:
        raise Conflict(f"{order.id} is already in force")
