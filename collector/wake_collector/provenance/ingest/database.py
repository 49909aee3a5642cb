"""The index's file: its tables, its format, and the lock that lets one process at a time add to it."""

import fcntl
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from wake_collector.errors import WakeError
from wake_collector.log.errors import LogDamaged

FORMAT = 2
FILE = "index.db"
CACHE_KIB = 256 * 1024
BUSY_SECONDS = 60
LOCK_POLL_SECONDS = 0.05
# Whoever waits for the lock holds a shared lock on this file, which tells the background indexer to give way.
_WAITERS = "waiters"

# The kinds of edge, as `edges.how` holds them.
DECLARED = "declared"
ASKED = "asked"
READ = "read"
CONTINUES = "continues"
CARRIED = "carried"
STORED = "stored"
# Found when a refusal is asked about, and never kept.
FORBIDDEN = "forbidden"

# Fingerprints use Python's hash of a tuple, so an index from a Python that hashes differently counts as outdated.
_HASHING = hash((1, 2, 3)) & 0x7FFFFFFF

_SCHEMA = """
-- `scrub` counts the steps that remain before no byte of erased text is left in the files.
-- `packed` counts the events that a search can find.
CREATE TABLE progress (size INTEGER, origin TEXT, log_size INTEGER, root BLOB, scrub INTEGER, packed INTEGER);

-- Of the events that claim one id, the one with `standing` owns it.
CREATE TABLE events (
    position INTEGER PRIMARY KEY, id TEXT, kind TEXT, capture TEXT, agent TEXT, actor TEXT, name TEXT, trace TEXT,
    start_ns INTEGER, end_ns INTEGER, problem TEXT, refused_by TEXT, gist TEXT, attributes BLOB,
    content TEXT, clock INTEGER, standing INTEGER, sent TEXT, received TEXT, erasure INTEGER
);
CREATE INDEX events_by_id ON events (id, standing);
CREATE INDEX events_by_kind ON events (kind);
CREATE INDEX events_by_trace ON events (trace);
CREATE INDEX events_erased ON events (name) WHERE erasure IS NOT NULL;
CREATE INDEX events_in_doubt ON events (position) WHERE problem IS NOT NULL OR NOT standing;
CREATE TABLE erasures (position INTEGER PRIMARY KEY, details BLOB);
-- The erased events whose text is yet to be deleted.
CREATE TABLE erasing (event INTEGER PRIMARY KEY);
CREATE TABLE agents (name TEXT PRIMARY KEY, events INTEGER, refused INTEGER, last_ns INTEGER, sdk INTEGER);

-- A passage is a Segment, or a run of `items`. Each is stored once, however many contexts repeat it. An event holds a
-- few of them, and through `members` the rest. `readings` gives the item that a part of a payload yielded, or 0.
CREATE TABLE passages (
    id INTEGER PRIMARY KEY, digest BLOB UNIQUE, role TEXT, text TEXT, call TEXT, name TEXT, arguments INTEGER,
    items TEXT
);
CREATE TABLE members (member INTEGER, run INTEGER, PRIMARY KEY (member, run)) WITHOUT ROWID;
CREATE TABLE readings (key BLOB PRIMARY KEY, item INTEGER) WITHOUT ROWID;
CREATE TABLE holders (passage INTEGER, event INTEGER, PRIMARY KEY (passage, event)) WITHOUT ROWID;
CREATE INDEX holders_by_event ON holders (event);
CREATE TABLE secrets (
    digest TEXT, received INTEGER, event INTEGER, PRIMARY KEY (digest, received, event)
) WITHOUT ROWID;

-- What a search reads. A block is the folded text of the passages from `first` to `last`, with arrays of their ids and
-- of where each ends. `causes` has the folded ids of the rules, halts and approvals that an event names.
CREATE TABLE blocks (first INTEGER PRIMARY KEY, last INTEGER, text BLOB, ids BLOB, ends BLOB);
CREATE TABLE causes (event INTEGER PRIMARY KEY, names BLOB);
-- Every agent and tool that an event names.
CREATE TABLE names (kind TEXT, name TEXT, PRIMARY KEY (kind, name)) WITHOUT ROWID;

CREATE TABLE origins (event INTEGER, name TEXT, derived INTEGER, quote TEXT, PRIMARY KEY (event, name)) WITHOUT ROWID;
CREATE INDEX origins_by_name ON origins (name);
CREATE TABLE claims (child INTEGER, parent TEXT, PRIMARY KEY (child, parent)) WITHOUT ROWID;
CREATE INDEX claims_by_parent ON claims (parent);
CREATE TABLE edges (
    child INTEGER, parent INTEGER, how TEXT, sure INTEGER, evidence TEXT, quote TEXT, call TEXT,
    PRIMARY KEY (child, parent)
) WITHOUT ROWID;
CREATE INDEX edges_by_parent ON edges (parent, how);

-- What deriving edges needs: the gateway's valid events, the lookup keys of what each gave an agent (`marks`), the
-- fingerprints that an agent used with no source (`own`), and the steps whose edges are yet to be found.
CREATE TABLE steps (position INTEGER PRIMARY KEY, scope INTEGER, acted_ns INTEGER, thread INTEGER, step BLOB);
CREATE INDEX steps_by_time ON steps (scope, acted_ns);
CREATE TABLE marks (mark INTEGER, at_ns INTEGER, event INTEGER, PRIMARY KEY (mark, at_ns, event)) WITHOUT ROWID;
CREATE TABLE own (mark INTEGER PRIMARY KEY, first_ns INTEGER, event INTEGER);
CREATE TABLE pending (acted_ns INTEGER, event INTEGER, PRIMARY KEY (acted_ns, event)) WITHOUT ROWID;
-- The passages that are tool listings or long results that came again, and their fingerprints, which all agents share.
CREATE TABLE listings (passage INTEGER PRIMARY KEY);
CREATE TABLE listed (mark INTEGER, passage INTEGER, PRIMARY KEY (mark, passage)) WITHOUT ROWID;

-- A memory label is only a pointer: it holds when the write that it names has the digest of what was read.
CREATE VIEW declared AS
    SELECT claims.child, claims.parent AS id, parent.position AS parent,
        parent.position IS NOT NULL AND parent.problem IS NULL AND (
            child.kind != 'memory_read' OR (parent.kind = 'memory_write' AND parent.content IS child.content)
        ) AS sound
    FROM claims JOIN events child ON child.position = claims.child
    LEFT JOIN events parent ON parent.id = claims.parent AND parent.standing = 1;
"""


class IndexUnusable(WakeError):
    """The index must be deleted and built again."""

    def __init__(self, folder: Path, why: str) -> None:
        super().__init__(f"{why}. Delete {folder} to build the index again from the log")


class LogReplaced(IndexUnusable, LogDamaged):
    """The log doesn't continue the one that the index followed."""


@contextmanager
def connect(folder: Path) -> Iterator[sqlite3.Connection]:
    try:
        if not _is_current(folder):
            with writing(folder):
                if not _is_current(folder):
                    _create(folder)
        with closing(sqlite3.connect(folder / FILE, timeout=BUSY_SECONDS, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute(f"PRAGMA cache_size = -{CACHE_KIB}")
            yield database
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise WakeError(f"the disk of {folder} is full. Free some space, and the index will catch up") from error
        raise IndexUnusable(folder, f"the index can't be used: {error}") from error


@contextmanager
def writing(folder: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits for whoever is adding to the index, however long that takes. Readers never wait."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with _lock_file(folder / "lock") as lock:
        with _lock_file(folder / _WAITERS) as waiters:
            fcntl.flock(waiters, fcntl.LOCK_SH)
            while not _try_lock(lock):
                while_waiting()
                time.sleep(LOCK_POLL_SECONDS)
        yield


def has_waiters(folder: Path) -> bool:
    """Whether anybody waits in `writing`."""
    with suppress(FileNotFoundError), (folder / _WAITERS).open("rb", buffering=0) as waiters:
        return not _try_lock(waiters)
    return False


def _lock_file(path: Path) -> FileIO:
    path.touch(mode=0o600)
    return FileIO(path)


def _try_lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN")
    with database:
        yield


def _is_current(folder: Path) -> bool:
    if not (folder / FILE).exists():
        return False
    with closing(sqlite3.connect(folder / FILE, timeout=BUSY_SECONDS)) as database:
        version, hashing = database.execute("SELECT * FROM pragma_user_version, pragma_application_id").fetchone()
    if version > FORMAT:
        raise IndexUnusable(folder, f"the index has format {version}, from a newer Wake, and this one reads {FORMAT}")
    return bool((version, hashing) == (FORMAT, _HASHING))


def _create(folder: Path) -> None:
    # Only the first command pays for loading it.
    from sqlite_utils import Database

    followed = (None, 0, None)
    if (folder / FILE).exists():
        # An index of another format is built again, but still knows which log it followed.
        with closing(sqlite3.connect(folder / FILE, timeout=BUSY_SECONDS)) as old, suppress(sqlite3.DatabaseError):
            followed = old.execute("SELECT origin, log_size, root FROM progress").fetchone() or followed
    _remove(folder, "draft.db*")
    draft = folder / "draft.db"
    draft.touch(mode=0o600)
    with closing(Database(draft)) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO progress VALUES (0, ?, ?, ?, 0, 0)", followed)
        database.executescript(f"PRAGMA user_version = {FORMAT}; PRAGMA application_id = {_HASHING};")
        database.enable_wal()
    # The old file stays until now, since a command that found it and then opened nothing would create an empty one.
    _remove(folder, f"{FILE}-*")
    draft.replace(folder / FILE)


def _remove(folder: Path, pattern: str) -> None:
    for stale in folder.glob(pattern):
        # SQLite removes the files beside a database when its last reader leaves, and readers take no lock of ours.
        stale.unlink(missing_ok=True)
