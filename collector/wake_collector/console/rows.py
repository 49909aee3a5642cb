"""An event as a line in a list."""

import msgspec

from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.render.lines import Line, gist_of, summary

FULL_ID = 36


class EventRow(msgspec.Struct, frozen=True):
    """One event as a line in a list. `deed` says who did what, and `gist` is the start of its text."""

    index: int
    ref: str
    kind: str
    actor: str
    deed: Line
    gist: str
    at: float
    valid: bool


def row_of(event: IndexedEvent) -> EventRow:
    at = event.happened_ns / 1e9
    # An agent can give its event the start of another's id, and a link by that would lead to the other.
    ref = event.ref if len(event.ref) >= FULL_ID else f"@{event.index}"
    return EventRow(event.index, ref, event.kind, event.actor, summary(event), gist_of(event), at, event.valid)
