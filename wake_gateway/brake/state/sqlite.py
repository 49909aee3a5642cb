"""The store of a single gateway: two SQLite files, so that syncing a halt to disk never holds up a call."""

import fcntl
import os
import secrets
import socket
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from wake_collector.durable import create_once
from wake_collector.errors import WakeError
from wake_gateway.brake.state.database import Database, StateError, StateMissing, StateUnavailable
from wake_gateway.brake.state.runtime import RUNTIME_TABLES
from wake_gateway.brake.state.store import DIRECTIVE_TABLES, StateChange, StateVersion, Store, first_rows, insert_rows

CHECKPOINT_BYTES = 8 << 20
RUNTIME_PAGE_BYTES = 1024
"""Each budgeted call rewrites one page."""

_TRANSIENT = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
_TRANSIENT |= {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_NOMEM}


class _File(Database[sqlite3.Connection]):
    failures = sqlite3.Error

    def __init__(self, path: Path, pragmas: str, timeout: float) -> None:
        super().__init__()
        self.path = path
        self.writing = threading.RLock()
        self.checked: tuple[int, int, int] | None = None
        self._pragmas = pragmas
        self._timeout = timeout

    def connect(self) -> sqlite3.Connection:
        # mode=rw, since an empty file made in place of a lost one would say that nobody is halted.
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        connection = sqlite3.connect(
            uri, timeout=self._timeout, uri=True, isolation_level=None, check_same_thread=False
        )
        try:
            # By the time this connection closes, the files at its path may be damaged, or another state's.
            connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
            connection.executescript(self._pragmas)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def explain(self, failure: Exception) -> StateError:
        if getattr(failure, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT:
            return StateUnavailable(f"can't use the brake's state in {self.path}: {failure}")
        self.checked = None
        return StateError(f"the brake's state in {self.path} is damaged: {failure}")

    def signature(self) -> tuple[int, int, int]:
        try:
            found = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise StateMissing(f"the brake's state is missing: there is no {self.path}") from None
        except OSError as error:
            raise StateError(f"can't read the brake's state in {self.path}: {error.strerror}") from None
        return found.st_ino, found.st_size, found.st_ctime_ns

    def generation(self) -> int:
        return int(self.read("PRAGMA user_version")[0][0])

    def verify(self) -> bool:
        """Checks the whole file if it has changed, and says whether it had."""
        signature = self.signature()
        if signature == self.checked:
            return False
        self.disconnect()
        [(verdict,)] = self.read("PRAGMA quick_check(1)")
        if verdict != "ok":
            raise StateError(f"the brake's state in {self.path} is damaged: {' '.join(verdict.split())}")
        self.checked = signature
        return True


class SqliteStore(Store):
    """The brake's state in a folder, which one gateway holds at a time."""

    is_exclusive, uses_leases = True, False

    def __init__(self, folder: Path) -> None:
        self.place = str(folder)
        self.address = f"{socket.gethostname()}:{folder}"
        self._folder = folder
        self._directive_file = _File(folder / "orders.db", "PRAGMA synchronous = EXTRA", timeout=2)
        # Otherwise a slow disk would time out a reader behind our own write, and the state would seem unreadable.
        self._directive_file.reading = self._directive_file.writing
        # A commit has reached the kernel on return, so it survives kill -9. `maintain` takes it to disk.
        pragmas = "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 0"
        # The arguments of a call that waited for approval must not stay behind in a free page.
        pragmas += "; PRAGMA secure_delete = ON"
        self._runtime_file = _File(folder / "ledger.db", pragmas, timeout=0.1)
        self._wal = folder / "ledger.db-wal"
        self._checking = threading.Lock()
        self._is_checkpointing = False
        self._numbering = threading.Lock()
        self._is_numbered = False
        self._lock: int | None = None
        super().__init__(self._directive_file, self._runtime_file)

    def create(self, state: StateVersion, source: Store | None = None) -> bool:
        if self._directive_file.path.exists() or self._runtime_file.path.exists():
            return False
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for file, tables in ((self._runtime_file, RUNTIME_TABLES), (self._directive_file, DIRECTIVE_TABLES)):
            with closing(sqlite3.connect(":memory:")) as draft:
                draft.execute(f"PRAGMA page_size = {RUNTIME_PAGE_BYTES}")
                for table, columns in tables.items():
                    draft.execute(f"CREATE TABLE {table} ({columns}) WITHOUT ROWID")
                    insert_rows(draft, table, first_rows(state).get(table, ()))
                draft.commit()
                create_once(file.path, draft.serialize(), 0o600)
        return True

    def set_aside(self) -> str | None:
        kept = self._folder.with_name(f"state-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}")
        with self._numbering:
            self.disconnect()
            self._is_numbered = False
            if not os.path.lexists(self._folder):
                return None
            self._folder.rename(kept)
        return str(kept)

    def check(self) -> None:
        with self._checking:
            try:
                # A halt is not to wait for a checkpoint, during which ledger.db is expected to change.
                if self._directive_file.verify() | (not self._is_checkpointing and self._runtime_file.verify()):
                    if self._runtime_file.read("SELECT epoch FROM wake_ledger") != [(self.read_version().epoch,)]:
                        raise StateError(f"the two files in {self.place} belong to different states")
                    if self._directive_file.generation() > self._runtime_file.generation():
                        raise StateError(
                            f"the brake's state in {self.place} is damaged: it has lost counts and origins, "
                            f"as when {self._wal.name} is removed"
                        )
                    if self._runtime_file.read("PRAGMA journal_mode") != [("wal",)]:
                        self._runtime_file.read("PRAGMA journal_mode = WAL")
                        self._runtime_file.read("SELECT epoch FROM wake_ledger")
                if not self._wal.exists():
                    raise StateError(f"the brake's state is damaged: {self._wal} was removed")
            except StateError:
                self._directive_file.checked = None
                raise

    async def query[*A, T](self, work: Callable[[*A], T], *arguments: *A) -> T:
        """Runs on the event loop, as does `submit_write`: a thread would cost more than SQLite does."""
        return work(*arguments)

    def submit_write[*A](self, work: Callable[[*A], None], *arguments: *A) -> None:
        work(*arguments)

    def format(self) -> int:
        # A migration must not write to a damaged file.
        self.check()
        return super().format()

    def sync_runtime(self) -> None:
        self._sync_wal()

    def change(self, change: StateChange) -> StateVersion:
        # An open connection would go on writing to a file that has been removed.
        self.check()
        return super().change(change)

    def discard_deleted(self) -> None:
        self.check()
        self._checkpoint()

    def maintain(self) -> None:
        if self._sync_wal() > CHECKPOINT_BYTES:
            self._checkpoint()
        if not self._is_numbered:
            self._number_files()

    def _sync_wal(self) -> int:
        """Syncs the write-ahead log, and gives its size."""
        try:
            with self._wal.open("rb") as wal:
                os.fsync(wal.fileno())
                return os.fstat(wal.fileno()).st_size
        except OSError as error:
            raise StateUnavailable(f"can't sync {self._wal}: {error.strerror}") from None

    def _number_files(self) -> None:
        """Writes a generation to the write-ahead log, then to orders.db, since SQLite doesn't notice a lost log."""
        with self._numbering:
            numbering = f"PRAGMA user_version = {self._runtime_file.generation() + 1}"
            self._runtime_file.write(numbering)
            self._sync_wal()
            self._directive_file.write(numbering)
            self._is_numbered = True

    def _checkpoint(self) -> None:
        file = self._runtime_file
        with self._checking:
            if self._is_checkpointing or file.checked != file.signature():
                return
            self._is_checkpointing, self._is_numbered = True, False
        try:
            # The bulk moves while calls go on. They wait only for the last few pages, and the log's restart.
            file.read("PRAGMA wal_checkpoint(PASSIVE)")
            with file.writing:
                file.read("PRAGMA wal_checkpoint(PASSIVE)")
                file.write(f"PRAGMA user_version = {file.generation()}")
            # If a call found damage meanwhile, the file must still be checked.
            file.checked = file.checked and file.signature()
        finally:
            self._is_checkpointing = False

    def lock(self) -> None:
        # Beside the folder, so that the lock outlasts a lost state.
        path = self._folder.with_name("state.lock")
        try:
            self._lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WakeError(
                f"a running gateway holds the brake's state in {self.place}. Stop it first. "
                "Gateways that run side by side need PostgreSQL: see [state] url"
            ) from None
        except FileNotFoundError:
            raise WakeError(f"there is no {path.parent}. Run `wake init` to make it") from None

    def close(self) -> None:
        # A write that is under way must end before the next gateway can take the lock.
        self._stop_threads(wait=True)
        if self._lock is not None and self._directive_file.checked:
            with suppress(StateError):
                self._checkpoint()
        super().close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
