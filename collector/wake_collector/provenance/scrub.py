"""Takes the text of erased events out of the index, and then out of its files.

`progress.scrub` says which steps remain, and each can be repeated, so the next command finishes after a crash.
"""

import sqlite3
from collections.abc import Iterable

import msgspec

from wake.schema import events
from wake_collector.progress import Progress
from wake_collector.provenance.derive.edges import derive
from wake_collector.provenance.derive.steps import StepStore
from wake_collector.provenance.ingest.database import BUSY_SECONDS, transaction
from wake_collector.provenance.ingest.entries import PAYLOAD_LOST, name_of, text_without_payload
from wake_collector.provenance.ingest.indexed_events import Erased, IndexedEvent, as_list, select

DONE, EMPTY_WAL, VACUUM, DELETE = range(4)
SCRUBBING = "Removing erased text from the index"

_ERASING = "(SELECT event FROM erasing)"
_ERASED = "(SELECT position FROM events WHERE erasure IS NOT NULL)"
# A quotation is cut from the child's text. A tool-use id stays while one end of its edge still holds it.
_DELETE_TEXT = (
    *(f"DELETE FROM {table} WHERE event IN {_ERASING}" for table in ("holders", "marks", "own", "secrets")),
    f"UPDATE origins SET quote = '' WHERE event IN {_ERASING}",
    f"UPDATE edges SET quote = '' WHERE child IN {_ERASING}",
    f"""UPDATE edges SET call = '', evidence = iif(evidence LIKE 'tool-use id %', 'tool-use id', evidence)
    WHERE child IN {_ERASED} AND parent IN {_ERASED}""",
)
_DELETE_UNHELD = (
    """WITH RECURSIVE held(id) AS (
        SELECT passage FROM holders UNION SELECT abs(value) FROM held JOIN passages USING (id), json_each(items)
    ) DELETE FROM passages WHERE id NOT IN (SELECT held.id FROM held)""",
    "DELETE FROM members WHERE run NOT IN (SELECT id FROM passages)",
    "DELETE FROM readings WHERE abs(item) NOT IN (SELECT id FROM passages)",
    "DELETE FROM listings WHERE passage NOT IN (SELECT id FROM passages)",
    "DELETE FROM listed WHERE passage NOT IN (SELECT passage FROM listings)",
    "DELETE FROM blocks",
    "DELETE FROM names",
    "UPDATE progress SET packed = 0",
    "DELETE FROM erasing",
)


def note_erasure(database: sqlite3.Connection, erasure: IndexedEvent, named: Iterable[range]) -> None:
    """Marks the events that a valid erasure event names. The first that names one is the one that erased it."""
    by, reason = erasure.text(events.ERASURE_OPERATOR), erasure.text(events.ERASURE_REASON)
    details = msgspec.json.encode(Erased(erasure.start_ns, by, reason, erasure.id))
    database.execute("INSERT INTO erasures VALUES (?, ?)", (erasure.index, details))
    new = "position BETWEEN ? AND ? AND erasure IS NULL"
    for run in named:
        if database.execute(f"INSERT INTO erasing SELECT position FROM events WHERE {new}", (run[0], run[-1])).rowcount:
            database.execute(f"UPDATE events SET erasure = ? WHERE {new}", (erasure.index, run[0], run[-1]))
            database.execute("UPDATE progress SET scrub = ?", (DELETE,))


def remaining(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT scrub FROM progress").fetchone()[0])


def scrub(database: sqlite3.Connection, progress: Progress, patience: float) -> None:
    """Needs the index's lock. The last step remains if a reader keeps an older view for over `patience` seconds."""
    if remaining(database) == DELETE:
        derive(StepStore(database), progress)
        progress(SCRUBBING, 0, 2)
        with transaction(database):
            _delete(database)
            database.execute("UPDATE progress SET scrub = ?", (VACUUM,))
    if remaining(database) == VACUUM:
        progress(SCRUBBING, 1, 2)
        # `secure_delete` would miss the copies that rows leave behind when they move between pages.
        database.execute("VACUUM")
        database.execute("UPDATE progress SET scrub = ?", (EMPTY_WAL,))
        progress(SCRUBBING, 2, 2)
    if remaining(database) == EMPTY_WAL:
        database.execute(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
        is_busy = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        database.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
        if not is_busy:
            database.execute("UPDATE progress SET scrub = ?", (DONE,))


def _delete(database: sqlite3.Connection) -> None:
    for statement in _DELETE_TEXT:
        database.execute(statement)
    steps = StepStore(database)
    for (position,) in database.execute("SELECT event FROM erasing"):
        _keep_only_attributes(steps, next(select(database, "WHERE position = ?", position)))
    for statement in _DELETE_UNHELD:
        database.execute(statement)


def _keep_only_attributes(steps: StepStore, event: IndexedEvent) -> None:
    kept = {key: value for key, value in event.attributes.items() if key != PAYLOAD_LOST}
    attributes = {**kept, events.KIND: event.kind}
    texts = text_without_payload(attributes)
    sent, name = steps.segments.add_all(texts.sent), name_of(attributes, texts)
    steps.database.execute(
        "UPDATE events SET name = ?, gist = '', attributes = ?, sent = ?, received = '[]' WHERE position = ?",
        (name, msgspec.json.encode(kept), as_list(sent), event.index),
    )
    steps.database.executemany("INSERT INTO holders VALUES (?, ?)", [(each, event.index) for each in sent])
    steps.replace_text(event.index, name, texts, sent)
