"""Brings the index up to the log's checkpoint, through entries that are proven to be in it."""

import re
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from wake.schema import events
from wake_collector.log.checkpoint import Checkpoint
from wake_collector.log.reader import LogReader
from wake_collector.progress import Progress
from wake_collector.provenance.derive.steps import KINDS, SKEW_NS, GatewayStep, StepStore, scope_of
from wake_collector.provenance.ingest.database import LogReplaced, transaction
from wake_collector.provenance.ingest.entries import PAYLOAD_LOST, Described, describe
from wake_collector.provenance.ingest.indexed_events import LATEST_NS, IndexedEvent, as_list
from wake_collector.provenance.scrub import note_erasure
from wake_collector.record.payloads import PayloadReader
from wake_collector.record.trust import Trust

# Each batch is one transaction, so an interrupted command loses no more work than this.
BATCH = 8192
INDEXING = "Indexing the log"

_PLACEHOLDER = re.compile(r"\[redacted (\w+) sha256:([0-9a-f]{12})")
# An edge to or from such an event could not be found again.
_TEXT_IS_GONE = """EXISTS (
    SELECT 1 FROM events WHERE events.position = {} AND erasure IS NOT NULL AND events.position NOT IN erasing
)"""


class Backlog(msgspec.Struct, frozen=True):
    """What is left to do after `Index.advance`."""

    is_behind: bool
    holds_erased: bool


def indexed(database: sqlite3.Connection) -> tuple[int, Checkpoint | None]:
    """How many entries the index holds, and the checkpoint that they were proven against."""
    size, origin, log_size, root = database.execute("SELECT size, origin, log_size, root FROM progress").fetchone()
    return size, None if origin is None else Checkpoint(origin, log_size, root)


def check_continues(reader: LogReader, old: Checkpoint | None, new: Checkpoint, folder: Path) -> None:
    if old is None or (old.origin, old.size, old.root) == (new.origin, new.size, new.root) or reader.extends(old, new):
        return
    change = f"is now {new.origin}" if old.origin != new.origin else f"now has {new.size:,} that don't begin with them"
    raise LogReplaced(
        folder,
        f"the log was replaced or rewritten: the index followed {old.origin} through {old.size:,} entries, and the log "
        f"{change}. If nobody meant that, keep a copy of the index, which is evidence of what the log held",
    )


def follow(
    steps: StepStore,
    reader: LogReader,
    trust: Trust,
    checkpoint: Checkpoint,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
) -> bool:
    """Returns whether it missed a payload, which an erasure after `checkpoint` may explain.

    `should_stop` is asked after each entry. What was indexed until then is kept.
    """
    database, payloads, has_missed, has_stopped = steps.database, PayloadReader(reader), False, False
    first = size = indexed(database)[0]
    while size < checkpoint.size and not has_stopped:
        with transaction(database):
            added = []
            for index, data in reader.entries(checkpoint, size, size + BATCH):
                progress(INDEXING, index - first, checkpoint.size - first)
                described = describe(index, data, payloads, trust, steps.segments)
                has_missed |= PAYLOAD_LOST in described.event.attributes
                added.append(_add(steps, described))
                if has_stopped := should_stop():
                    break
            _requeue_stale(database, filter(None, added), size)
            size += len(added)
            database.execute(
                "UPDATE progress SET size = ?, origin = ?, log_size = ?, root = ?",
                (size, checkpoint.origin, checkpoint.size, checkpoint.root),
            )
    progress(INDEXING, size - first, checkpoint.size - first)
    return has_missed


def _add(steps: StepStore, described: Described) -> GatewayStep | None:
    database, event, texts = steps.database, described.event, described.texts
    sent, received = described.sent, described.received
    database.execute(
        f"INSERT INTO events VALUES ({', '.join('?' * 19)}, NULL)",
        (
            *msgspec.structs.astuple(event)[:13],
            msgspec.json.encode(event.attributes),
            event.text(events.MEMORY_SHA256) if event.kind in (events.MEMORY_READ, events.MEMORY_WRITE) else None,
            described.clock,
            _take_id(database, event),
            as_list(sent),
            as_list(received),
        ),
    )
    held = [(abs(each), event.index) for each in {*sent, *received}]
    database.executemany("INSERT INTO holders VALUES (?, ?)", held)
    if not event.valid:
        return None
    if described.erases:
        note_erasure(database, event, described.erases)
    _add_declared(database, described)
    return steps.add(event, texts, sent, received) if event.from_gateway and event.kind in KINDS else None


def _take_id(database: sqlite3.Connection, event: IndexedEvent) -> bool:
    """Whether the event now owns its id. A gateway's event wins, then any valid one, then the first."""
    owner = database.execute(
        "SELECT position, (problem IS NULL) * (1 + (capture = ?)) FROM events WHERE id = ? AND standing = 1",
        (events.BY_PROXY, event.id),
    ).fetchone()
    if owner and owner[1] >= event.valid + event.from_gateway:
        return False
    if owner:
        database.execute("UPDATE events SET standing = 0 WHERE position = ?", (owner[0],))
    return True


def _add_declared(database: sqlite3.Connection, described: Described) -> None:
    event = described.event
    for parent in event.texts(events.PARENTS):
        database.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", (event.index, parent))
    for origin in event.texts(events.ORIGINS):
        database.execute("INSERT OR IGNORE INTO origins VALUES (?, ?, 0, '')", (event.index, origin))
    if event.agent and event.kind not in (events.BRAKE, events.GAP):
        database.execute(
            """INSERT INTO agents VALUES (?1, 1, ?2, ?3, ?4) ON CONFLICT DO UPDATE
            SET events = events + 1, refused = refused + ?2, last_ns = max(last_ns, ?3), sdk = sdk OR ?4""",
            (event.agent, event.kind == events.DENIED, event.end_ns, event.capture == events.BY_SDK),
        )
    if (redacted := event.texts(events.PAYLOAD_REDACTED)) and event.kind != events.MODEL_CALL:
        for received, segments in enumerate((described.texts.sent, described.texts.received)):
            for kind, short_digest in _PLACEHOLDER.findall("\n".join(each.text for each in segments)):
                if kind in redacted:
                    row = (f"{kind} sha256:{short_digest}", received, event.index)
                    database.execute("INSERT OR IGNORE INTO secrets VALUES (?, ?, ?)", row)


def _requeue_stale(database: sqlite3.Connection, added: Iterable[GatewayStep], first: int) -> None:
    """A source may reach the log after the steps that it fed, so their edges are found again."""
    spans: dict[int, tuple[int, int]] = {}
    written_ns = LATEST_NS
    for step in added:
        scope = scope_of(step.receiver)
        began, ended = step.start_ns if step.streams else step.given_ns, step.given_ns
        earlier = spans.get(scope, (began, ended))
        spans[scope] = (min(began, earlier[0]), min(ended, earlier[1]))
        if step.kind == events.TOOL_CALL:
            written_ns = min(written_ns, step.given_ns)
    # Any agent may have read back what a late call wrote.
    for (agent,) in database.execute("SELECT name FROM agents WHERE last_ns > ?", (written_ns,)).fetchall():
        began, ended = spans.get(scope_of(agent), (LATEST_NS, LATEST_NS))
        spans[scope_of(agent)] = (min(began, written_ns + SKEW_NS), min(ended, written_ns + SKEW_NS))
    for scope, (began, ended) in spans.items():
        # While a source was still streaming, it counts only for steps that have no other.
        stale = database.execute(
            f"""SELECT acted_ns, position FROM steps WHERE scope = ?1 AND acted_ns >= ?2 AND +position < ?4
            AND (acted_ns >= ?3 OR NOT EXISTS (SELECT 1 FROM edges WHERE child = position AND how = 'asked'))
            AND NOT {_TEXT_IS_GONE.format("steps.position")}""",
            (scope, began - SKEW_NS, ended - SKEW_NS, first),
        ).fetchall()
        database.executemany("INSERT OR IGNORE INTO pending VALUES (?, ?)", stale)
        positions = [(position,) for _, position in stale]
        database.executemany(f"DELETE FROM edges WHERE child = ? AND NOT {_TEXT_IS_GONE.format('parent')}", positions)
        database.executemany("DELETE FROM origins WHERE event = ? AND derived", positions)
