"""Connections to PostgreSQL's primary, on which a write succeeds only once it would survive a failover."""

import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from wake_collector.errors import WakeError
from wake_gateway.brake.state.database import (
    Database,
    SqlCursor,
    StateError,
    Statement,
    StateMissing,
    StateUnavailable,
    Unreplicated,
)

STANDBY_SECONDS = 2.0
"""The longest that a commit waits for a synchronous standby."""
WAITS_PER_LEASE = 3
"""With a short lease it waits less, so that a replica knows the cause by the time its lease runs out."""
WATCH_SECONDS = 0.25

_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 5000, "keepalives_idle": 5, "application_name": "wake"}
_SESSION_LOCK = int.from_bytes(b"wake")
# These override the server's, the database's, the role's and the URL's settings, also after a reload of the server.
# A replica that is disconnected in the middle of a transaction must not keep its locks from the others.
# The planner overrates tables that it has not analysed, and compiling a query takes ten times as long as a halt's work.
# The shared lock blocks nobody. It identifies Wake's sessions, which can tell a cancelled wait from a good commit.
_SESSION = f"""
    SET statement_timeout = '15s';
    SET jit = off;
    SET idle_in_transaction_session_timeout = '5s';
    SET default_transaction_isolation = 'read committed';
    SET synchronous_commit = on;
    SET client_min_messages = warning;
    SELECT pg_advisory_lock_shared({_SESSION_LOCK}, 0)
"""
# No timeout of PostgreSQL's ends this wait, and neither does hanging up. So this covers dead replicas' sessions too.
_CANCEL_WAITS = f"""
    SELECT pg_cancel_backend(pid) FROM pg_stat_activity
    WHERE wait_event = 'SyncRep' AND usename = session_user
    AND (query_start IS NULL OR query_start < now() - make_interval(secs => ?))
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_SESSION_LOCK})
"""
_NO_STANDBY = "no synchronous standby has confirmed the last write, so a failover would lose it"

type _Host = dict[str, str]


class PostgresConnection:
    """One session, which any thread may interrupt."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.raw = psycopg.connect(autocommit=True, **parameters)
        self.busy_since = math.inf
        self.unreplicated = unreplicated = threading.Event()
        self._closing = threading.Lock()

        def on_notice(notice: psycopg.errors.Diagnostic) -> None:
            # A commit whose wait is cancelled succeeds, with only this warning. Its text may be in any language.
            if notice.source_function == "SyncRepWaitForLSN":
                unreplicated.set()

        self.raw.add_notice_handler(on_notice)

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> SqlCursor:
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


class PostgresServer(Database[PostgresConnection]):
    """A pool of connections to whichever of the URL's hosts takes writes."""

    failures = psycopg.Error

    def __init__(self, url: str, lease: float) -> None:
        super().__init__()
        try:
            given = conninfo_to_dict(url)
            self.hosts = _hosts_in(given)
        except (psycopg.Error, ValueError):
            # The library's own message would quote the password.
            form = "postgresql://USER:PASSWORD@HOST/NAME, with any % in the password as %25"
            raise WakeError(f"state.url is not a PostgreSQL URL: write {form}") from None
        self.place = f"PostgreSQL ({given.get('host', '')}/{given.get('dbname', '')})"
        self.address = repr([given.get(key) for key in ("host", "hostaddr", "port", "dbname", "user", "options")])
        self.closed = threading.Event()
        self.lacks_standby = False
        self._parameters = _DEFAULTS | given | {"target_session_attrs": "read-write"}
        self._lease = lease
        self._primary: _Host | None = None
        self._open: weakref.WeakSet[PostgresConnection] = weakref.WeakSet()
        self._opening = threading.RLock()

    def connect(self) -> PostgresConnection:
        host, connection = self._find_primary()
        with self._opening:
            if self._primary is None:
                threading.Thread(target=self._watch, name="wake-standby", daemon=True).start()
            elif host != self._primary:
                # The former primary may still be up, and nothing more must be read from it.
                self.disconnect()
            self._primary = host
            # Tried first from now on, as each dead host before it would cost a whole connect_timeout.
            self.hosts = sorted(self.hosts, key=lambda each: each != host)
            self._open.add(connection)
        connection.execute(_SESSION)
        return connection

    def _find_primary(self) -> tuple[_Host, PostgresConnection]:
        reasons = []
        for host in self.hosts:
            try:
                return host, PostgresConnection(self._parameters | host)
            except psycopg.OperationalError as failure:
                reasons.append(_first_line(failure))
        raise psycopg.OperationalError("; ".join(reasons))

    def try_other_hosts(self) -> None:
        """For a primary that has lost its standby, which may have been promoted."""
        with self._opening:
            if len(self.hosts) > 1:
                self.hosts = sorted(self.hosts, key=lambda each: each == self._primary)
                super().disconnect()

    @contextmanager
    def connection(self) -> Iterator[PostgresConnection]:
        with super().connection() as connection:
            connection.busy_since = time.monotonic()
            try:
                yield connection
            finally:
                connection.busy_since = math.inf
            if connection.unreplicated.is_set():
                connection.unreplicated.clear()
                self.lacks_standby = True
                raise Unreplicated(f"in {self.place}, {_NO_STANDBY}")

    def _watch(self) -> None:
        """Ends the waits of commits for a standby that doesn't answer."""
        while not self.closed.wait(WATCH_SECONDS):
            with self._opening:
                oldest = min((each.busy_since for each in self._open), default=math.inf)
            timeout = min(STANDBY_SECONDS, self._lease / WAITS_PER_LEASE)
            if time.monotonic() - oldest > timeout:
                with suppress(psycopg.Error), closing(self.connect()) as connection:
                    connection.execute(_CANCEL_WAITS, (timeout,))

    def run_atomically(self, statements: Sequence[Statement]) -> list[Any]:
        """In one round trip, so no lock is held while the network or this process is slow."""
        sql = "; ".join(sql for sql, _ in statements).replace("?", "%s")
        parameters = [each for _, parameters in statements for each in parameters]
        with self.connection() as connection:
            return psycopg.ClientCursor(connection.raw).execute(sql, parameters).fetchall()

    def among(self, joined: bytes, size: int) -> Statement:
        """A parameter for each value would cost both sides more than the lookups do, and a new plan each time."""
        starts = f"generate_series(1, ?::integer, {size}) AS start"
        return f"= ANY (ARRAY (SELECT substr(?::bytea, start, {size}) FROM {starts}))", (joined, len(joined))

    def is_alive(self, connection: PostgresConnection) -> bool:
        # An idle connection has nothing to read, unless the server has said goodbye.
        poller = select.poll()
        poller.register(connection.raw.fileno(), select.POLLIN)
        return not poller.poll(0)

    def explain(self, failure: Exception) -> StateError:
        reason = _first_line(failure)
        if isinstance(failure, psycopg.errors.UndefinedTable):
            return StateMissing(f"the brake's state is missing from {self.place}: {reason}")
        if isinstance(failure, psycopg.errors.UndefinedColumn | psycopg.errors.DataCorrupted):
            return StateError(f"the brake's state in {self.place} is damaged: {reason}")
        earlier = f". Before that, {_NO_STANDBY}" if self.lacks_standby else ""
        return StateUnavailable(f"can't use the brake's state in {self.place}: {reason}{earlier}")

    def disconnect(self) -> None:
        super().disconnect()
        with self._opening:
            connections = list(self._open)
        for connection in connections:
            connection.interrupt()


def _hosts_in(parameters: dict[str, Any]) -> list[_Host]:
    """libpq's parallel lists, as one set of parameters for each host. A single port is every host's."""
    lists = {key: str(parameters[key]).split(",") for key in ("host", "hostaddr", "port") if key in parameters}
    if len(lists.get("port", ())) == 1 or lists.keys() == {"port"}:
        del lists["port"]
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)] or [{}]


def _first_line(failure: Exception) -> str:
    return str(failure).partition("\n")[0]
