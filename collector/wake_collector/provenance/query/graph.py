"""Edges between events, declared and derived, and walks along them."""

import sqlite3
from collections.abc import Iterable, Sequence

import msgspec

from wake_collector.provenance.ingest.database import DECLARED
from wake_collector.provenance.ingest.indexed_events import as_list

# A walk stops once it has this many events, and says so.
MAX_EVENTS = 100_000

_EDGES = """
    SELECT child, edges.parent, how, sure, evidence, quote FROM json_each(?1) JOIN edges ON edges.{0} = value
    UNION ALL
    SELECT child, declared.parent, 'declared', 1, 'named in wake.parents', ''
    FROM json_each(?1) JOIN declared ON declared.{0} = value WHERE sound
"""


class Edge(msgspec.Struct, frozen=True):
    """Says that `parent` fed `child`, and how that is known. Both are indexes in the log."""

    child: int
    parent: int
    how: str
    """declared, or for a derived edge: asked, read, continues, carried, stored or forbidden."""
    derived: bool
    sure: bool
    """False for a lead: a match that fits other events too. A lead is not an edge, and proves nothing."""
    evidence: str
    quote: str
    """The text that both hold, when there is any."""


class Walk(msgspec.Struct, frozen=True):
    """The events and edges that a walk through the graph reached."""

    sure: list[int]
    """The starts and all that edges reach, nearest first."""
    possible: list[int]
    """What is reached only through a lead."""
    edges: list[Edge]
    truncated: bool


def walk(database: sqlite3.Connection, starts: Iterable[int], *, back: bool, added: Sequence[Edge] = ()) -> Walk:
    """`added` are edges of the starts that the index doesn't keep."""
    reached = dict.fromkeys(starts)
    edges = list(added)

    def spread(frontier: list[int], through_leads: bool) -> bool:
        while frontier:
            found = _edges(database, frontier, "child" if back else "parent")
            edges.extend(found)
            frontier = arrive([edge for edge in found if edge.sure or through_leads])
        return len(reached) >= MAX_EVENTS

    def arrive(along: list[Edge]) -> list[int]:
        ends = dict.fromkeys(edge.parent if back else edge.child for edge in along)
        new = [end for end in ends if end not in reached][: max(MAX_EVENTS - len(reached), 0)]
        reached.update(dict.fromkeys(new))
        return new

    spread([*reached, *arrive([edge for edge in added if edge.sure])], through_leads=False)
    sure = list(reached)
    truncated = spread(arrive(edges), through_leads=True)
    within = [edge for edge in edges if edge.child in reached and edge.parent in reached]
    return Walk(sure, list(reached)[len(sure) :], within, truncated)


def _edges(database: sqlite3.Connection, positions: list[int], end: str) -> list[Edge]:
    merged: dict[tuple[int, int], Edge] = {}
    for child, parent, how, sure, evidence, quote in database.execute(_EDGES.format(end), (as_list(positions),)):
        # Declared edges come last, and take the place of a derived one between the same events, with its quotation.
        derived = merged.get((child, parent))
        merged[child, parent] = Edge(
            child, parent, how, how != DECLARED, bool(sure), evidence, derived.quote if derived else quote
        )
    return [edge for edge in merged.values() if edge.child != edge.parent]
