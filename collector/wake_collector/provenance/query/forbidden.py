"""For a call that a flow rule refused, the events at which the origins that the rule forbids had entered."""

import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence

from wake.schema import events
from wake_collector.provenance.derive.steps import ANY_INPUT, SKEW_NS, StepStore, scope_of
from wake_collector.provenance.ingest.database import FORBIDDEN, STORED
from wake_collector.provenance.ingest.entries import FORBIDDEN_ORIGINS
from wake_collector.provenance.ingest.indexed_events import IndexedEvent, as_list
from wake_collector.provenance.query.graph import Edge

# An origin is sought in this many of an agent's latest steps, and in this many of the agents that it heard from.
MAX_STEPS = 20_000
MAX_AGENTS = 64

_LATEST = f"""
    SELECT position, at_ns FROM (
        SELECT position, acted_ns AS at_ns FROM steps WHERE scope = ?1 AND acted_ns < ?2
        ORDER BY acted_ns DESC LIMIT {MAX_STEPS}
    ) JOIN events USING (position) WHERE kind != 'agent_message'
    UNION SELECT * FROM (
        SELECT event, at_ns FROM marks WHERE mark = ?3 AND at_ns < ?2 ORDER BY at_ns DESC LIMIT {MAX_STEPS}
    ) ORDER BY 2 DESC
"""
_ENTRANCE = "SELECT event FROM json_each(?) CROSS JOIN origins ON event = value AND name = ? LIMIT 1"
_FROM_OTHERS = f"""
    SELECT value, coalesce(edges.parent, value) FROM json_each(?) CROSS JOIN events ON position = value
    LEFT JOIN edges ON child = value AND how = '{STORED}'
    WHERE edges.parent IS NOT NULL OR kind = 'agent_message'
"""


def forbidden_origins(event: IndexedEvent) -> Sequence[str]:
    return event.texts(FORBIDDEN_ORIGINS) if event.kind == events.DENIED and event.from_gateway else ()


def forbidden_edges(database: sqlite3.Connection, refusal: IndexedEvent, ancestors: Sequence[int]) -> Iterator[Edge]:
    """For each forbidden origin that no ancestor has, an edge from the latest event that gave it to the agent."""
    for origin in forbidden_origins(refusal):
        is_behind = database.execute(_ENTRANCE, (as_list(ancestors), origin)).fetchone()
        if not is_behind and (entrance := _latest_entrance(database, refusal, origin)) is not None:
            yield Edge(refusal.index, entrance, FORBIDDEN, True, True, f"the rule forbids {origin}", "")


def _latest_entrance(database: sqlite3.Connection, refusal: IndexedEvent, origin: str) -> int | None:
    """An origin also passes with every message and stored text, so the search goes on to the agents that sent those."""
    steps = StepStore(database)
    own = scope_of(refusal.actor)
    waiting, seen = deque([(own, refusal.start_ns)]), {own}
    while waiting:
        scope, before_ns = waiting.popleft()
        latest = as_list(
            at for at, _ in database.execute(_LATEST, (scope, before_ns + SKEW_NS * (scope != own), ANY_INPUT ^ scope))
        )
        if found := database.execute(_ENTRANCE, (latest, origin)).fetchone():
            return int(found[0])
        for _, sent in database.execute(_FROM_OTHERS, (latest,)).fetchall():
            step = steps.get(sent)
            if (sender := scope_of(step.actor)) not in seen and len(seen) < MAX_AGENTS:
                seen.add(sender)
                waiting.append((sender, step.acted_ns))
    return None
