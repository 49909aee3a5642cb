"""What the store needs of a database, and how a database fails."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

from wake_collector.errors import WakeError

type Statement = tuple[str, Sequence[Any]]


class StateError(WakeError):
    """The state is damaged, so the brake no longer knows what is in force."""

    cause = "unreadable-state"


class StateMissing(StateError):
    """The state was never made, or is gone."""

    cause = "uninitialized-state"


class StateUnavailable(StateError):
    """The store can't be reached or written just now. What it holds is unharmed."""


class Unreplicated(StateUnavailable):
    """A write is committed on the primary, but no synchronous standby is known to have it."""


class StateTooNew(StateError):
    """A later release has migrated the state. It is whole, so a reset would be the wrong cure."""


class SqlCursor(Protocol):
    """The result of one SQL statement."""

    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class SqlConnection(Protocol):
    """A database connection in autocommit mode, with `?` for parameters."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> SqlCursor: ...

    def executemany(self, sql: str, rows: Sequence[Sequence[Any]], /) -> object: ...

    def close(self) -> None: ...


class Database[C: SqlConnection](ABC):
    """A pool of connections, for any thread. Every failure is a StateError."""

    failures: type[Exception]
    writing: AbstractContextManager[object] = nullcontext()
    """Held around each write, where writers take turns."""
    reading: AbstractContextManager[object] = nullcontext()

    def __init__(self) -> None:
        self._idle: list[C] = []

    @abstractmethod
    def connect(self) -> C: ...

    @abstractmethod
    def explain(self, failure: Exception) -> StateError: ...

    def is_alive(self, connection: C) -> bool:
        return True

    def among(self, joined: bytes, size: int) -> Statement:
        """SQL that follows a column and tests for one of the values in `joined`, each of `size` bytes."""
        values = [joined[start : start + size] for start in range(0, len(joined), size)]
        return f"IN ({', '.join('?' * len(values))})", values

    def read(self, sql: str, *parameters: Any) -> list[Any]:
        with self.reading, self.connection() as connection:
            return connection.execute(sql, parameters).fetchall()

    def write(self, sql: str, *parameters: Any) -> int:
        """Gives the number of rows changed."""
        with self.writing, self.connection() as connection:
            return connection.execute(sql, parameters).rowcount

    def run_atomically(self, statements: Sequence[Statement]) -> list[Any]:
        """Runs them in one transaction, and gives the rows of the first."""
        with self.transaction() as connection:
            return [connection.execute(*statement).fetchall() for statement in statements][0]  # noqa: RUF015

    @contextmanager
    def transaction(self) -> Iterator[C]:
        with self.writing, self.connection() as connection:
            connection.execute("BEGIN")
            try:
                yield connection
            except WakeError:
                connection.execute("ROLLBACK")
                raise
            connection.execute("COMMIT")

    @contextmanager
    def connection(self) -> Iterator[C]:
        pool, connection = self._idle, None
        try:
            connection = self._take(pool)
            yield connection
        except self.failures as failure:
            pool = []
            raise self.explain(failure) from None
        except BaseException as error:
            # Closing is what ends a transaction that anything but a WakeError left open.
            pool = pool if isinstance(error, WakeError) else []
            raise
        finally:
            if connection is not None and pool is self._idle:
                pool.append(connection)
            elif connection is not None:
                connection.close()

    def _take(self, pool: list[C]) -> C:
        with suppress(IndexError):
            while not self.is_alive(connection := pool.pop()):
                connection.close()
            return connection
        return self.connect()

    def disconnect(self) -> None:
        """Closes each connection, at once or when its user is done. Later work opens new ones."""
        pool, self._idle = self._idle, []
        with suppress(IndexError):
            while True:
                pool.pop().close()
