"""The store that replicas share."""

import os
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from wake_collector.errors import WakeError
from wake_gateway.brake.database import Cursor, Database, StateError, Statement, StateMissing, StateUnavailable
from wake_gateway.brake.store import TABLES, Head, Lease, News, Store, first_rows, insert_rows

LAPSED_REPLICA_SECONDS = 300
"""How long a replica that lost its lease is still named."""
RELISTEN_SECONDS = 0.5

_TABLES = TABLES | {
    "wake_replicas": "id TEXT PRIMARY KEY, epoch TEXT, name TEXT, version BIGINT, until DOUBLE PRECISION, "
    "report BYTEA, policy TEXT"
}
# Leases run on the database's clock alone, so replicas' clocks needn't agree.
_NOW = "date_part('epoch', clock_timestamp())"
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('wake_state'))"
_NOTIFY = "SELECT pg_notify('wake_state', concat_ws(' ', ?::text, epoch, ?::text)) FROM wake_state"
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 5000, "keepalives_idle": 5, "application_name": "wake"}
# A replica that is cut off in the middle of a transaction must not keep its locks from the others.
# The planner overrates tables that it has not analysed, and compiling a query takes ten times as long as a halt's work.
_SESSION = """
    SET statement_timeout = '15s';
    SET jit = off;
    SET idle_in_transaction_session_timeout = '5s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


class _Connection:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.raw = psycopg.connect(autocommit=True, **parameters)
        self._closing = threading.Lock()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        return self.raw.execute(sql.replace("?", "%s"), parameters or None)

    def executemany(self, sql: str, rows: Sequence[Sequence[Any]], /) -> None:
        self.raw.cursor().executemany(sql.replace("?", "%s"), rows)

    def interrupt(self) -> None:
        """Fails whatever another thread is waiting for on this connection."""
        with self._closing, suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.raw.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self.raw.close()


class _Server(Database[_Connection]):
    failures = psycopg.Error

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            self._parameters = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:
            # The library's own message would quote the password.
            form = "postgresql://USER:PASSWORD@HOST/NAME, with any % in the password as %25"
            raise WakeError(f"state.url is not a PostgreSQL URL: write {form}") from None
        self.place = f"PostgreSQL ({self._parameters.get('host', '')}/{self._parameters.get('dbname', '')})"
        self._open: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._opening = threading.Lock()

    def connect(self) -> _Connection:
        connection = _Connection(self._parameters)
        with self._opening:
            self._open.add(connection)
        connection.execute(_SESSION)
        return connection

    def at_once(self, statements: Sequence[Statement]) -> list[Any]:
        """In one round trip, so no lock is held while the network or this process is slow."""
        sql = "; ".join(sql for sql, _ in statements).replace("?", "%s")
        parameters = [each for _, parameters in statements for each in parameters]
        with self.connection() as connection:
            return psycopg.ClientCursor(connection.raw).execute(sql, parameters).fetchall()

    def is_alive(self, connection: _Connection) -> bool:
        # An idle connection has nothing to read, unless the server has said goodbye.
        poller = select.poll()
        poller.register(connection.raw.fileno(), select.POLLIN)
        return not poller.poll(0)

    def explain(self, failure: Exception) -> StateError:
        reason = str(failure).partition("\n")[0]
        if isinstance(failure, psycopg.errors.UndefinedTable):
            return StateMissing(f"the brake's state is missing from {self.place}: {reason}")
        if isinstance(failure, psycopg.errors.UndefinedColumn | psycopg.errors.DataCorrupted):
            return StateError(f"the brake's state in {self.place} is damaged: {reason}")
        return StateUnavailable(f"can't use the brake's state in {self.place}: {reason}")

    def disconnect(self) -> None:
        super().disconnect()
        with self._opening:
            connections = list(self._open)
        for connection in connections:
            connection.interrupt()


class PostgresStore(Store):
    shared = True
    announcement = ((_NOTIFY, (News.ORDERS.value, "")),)

    def __init__(self, url: str) -> None:
        self._server = _Server(url)
        self._closed = threading.Event()
        self.place = self._server.place
        super().__init__(self._server, self._server)

    def create(self, head: Head, source: Store | None = None) -> bool:
        rows = first_rows(head)
        if source:
            rows = {table: database.read(f"SELECT * FROM {table}") for table, database in source.databases.items()}
        with self._server.transaction() as connection:
            connection.execute(_ONE_AT_A_TIME)
            if _existing(connection):
                return False
            for table, columns in _TABLES.items():
                connection.execute(f"CREATE TABLE {table} ({columns})")
                insert_rows(connection, table, rows.get(table, ()))
        return True

    def set_aside(self) -> str | None:
        suffix = f"{time.strftime('%Y%m%d_%H%M%S', time.gmtime())}_{secrets.token_hex(2)}"
        with self._server.transaction() as connection:
            connection.execute(_ONE_AT_A_TIME)
            tables = _existing(connection)
            for table in tables:
                connection.execute(f"ALTER TABLE {table} RENAME TO {table}_{suffix}")
        return f"the tables wake_*_{suffix}" if tables else None

    def check(self) -> None:
        self._server.read("SELECT " + ", ".join(f"EXISTS (SELECT FROM {table} WHERE false)" for table in _TABLES))

    def tidy(self) -> None:
        self._server.write(f"DELETE FROM wake_replicas WHERE until < {_NOW} - ?", LAPSED_REPLICA_SECONDS)

    def listen(self, heard: Callable[[list[str]], object]) -> None:
        threading.Thread(target=self._listen, args=(heard,), name="wake-listen", daemon=True).start()

    def _listen(self, heard: Callable[[list[str]], object]) -> None:
        while not self._closed.is_set():
            # Polling finds whatever is announced while this is away. RuntimeError: the loop has closed.
            with suppress(psycopg.Error, RuntimeError), closing(self._server.connect()) as connection:
                connection.execute("LISTEN wake_state")
                while not self._closed.is_set():
                    for notice in connection.raw.notifies(timeout=RELISTEN_SECONDS):
                        heard(notice.payload.split(" ", 2))
            self._closed.wait(RELISTEN_SECONDS)

    def announce(self, news: News, detail: str = "") -> None:
        self._server.write(_NOTIFY, news.value, detail)

    def renew(self, replica: str, epoch: str, lease: Lease) -> None:
        self._server.write(
            f"INSERT INTO wake_replicas VALUES (?, ?, ?, ?, {_NOW} + ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
            "epoch = excluded.epoch, version = excluded.version, until = excluded.until, report = excluded.report, "
            "policy = excluded.policy",
            *(replica, epoch, lease.name, lease.version, lease.remaining, lease.report, lease.policy),
        )

    def acknowledge(self, replica: str, epoch: str, lease: Lease) -> None:
        # It needn't wait for the disk: the next renewal says it again.
        self._server.write(
            "UPDATE wake_replicas SET epoch = ?, version = ?, report = ? "
            "WHERE id = ? AND set_config('synchronous_commit', 'off', true) = 'off'",
            *(epoch, lease.version, lease.report, replica),
        )

    def resign(self, replica: str) -> None:
        self._server.write("DELETE FROM wake_replicas WHERE id = ?", replica)

    def leases(self, epoch: str) -> dict[str, Lease]:
        sql = (
            f"SELECT id, name, CASE WHEN epoch = ? THEN version ELSE -1 END, until - {_NOW}, report, policy "
            "FROM wake_replicas"
        )
        return {replica: Lease(*lease) for replica, *lease in self._server.read(sql, epoch)}

    def close(self) -> None:
        self._closed.set()
        super().close()


def _existing(connection: _Connection) -> list[str]:
    sql = "SELECT name FROM unnest(?::text[]) AS name WHERE to_regclass(name) IS NOT NULL"
    return [name for (name,) in connection.execute(sql, (list(_TABLES),)).fetchall()]
