"""The turns of a conversation: each model call, and the calls that its reply asked for."""

import sqlite3

import msgspec

from wake.schema import events
from wake_collector.provenance.ingest.database import ASKED, CONTINUES
from wake_collector.provenance.ingest.indexed_events import TOOL_CALLS, IndexedEvent, load

_CHAIN = """WITH RECURSIVE chain(position, back) AS (
    VALUES (?1, 0) UNION SELECT parent, back + 1 FROM chain JOIN edges ON child = position
    WHERE how = ?2 AND sure AND back + 1 < ?3 + ?4
) SELECT min(position) FROM chain WHERE back >= ?3 GROUP BY back ORDER BY back"""
_ASKED = """SELECT child, '' FROM declared WHERE parent = ?1 AND sound
    UNION ALL SELECT child, call FROM edges WHERE parent = ?1 AND how = ?2 AND sure"""


class Turn(msgspec.Struct, frozen=True):
    """A model call, and the gateway's event for each call that it asked for, with the model's id for that call."""

    call: IndexedEvent
    asked: list[tuple[str, IndexedEvent]]


def turns(database: sqlite3.Connection, last: IndexedEvent, back: int, count: int) -> list[Turn]:
    """At most `count`, newest first, from the one that is `back` turns before `last`."""
    found = []
    for (position,) in database.execute(_CHAIN, (last.index, CONTINUES, back, count)).fetchall():
        ids = dict(database.execute(_ASKED, (position, ASKED)))
        loaded = load(database, [position, *ids])
        asked = [
            (ids[at] or loaded[at].text(events.TOOL_CALL_ID), loaded[at])
            for at in sorted(ids)
            if loaded[at].from_gateway and loaded[at].kind in TOOL_CALLS
        ]
        found.append(Turn(loaded[position], asked))
    return found
