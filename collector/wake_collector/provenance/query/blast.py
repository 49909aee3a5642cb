"""Everything downstream of an origin or an event, and the commands that would contain it."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

import msgspec

from wake.schema import events
from wake_collector.content.text import string
from wake_collector.provenance.ingest import indexed_events
from wake_collector.provenance.ingest.indexed_events import (
    TOOL_CALLS,
    AmbiguousEvent,
    IndexedEvent,
    NoSuchEvent,
    load,
    matching,
)
from wake_collector.provenance.query.graph import MAX_EVENTS, Edge, walk
from wake_collector.provenance.query.shell import commands


class Blast(msgspec.Struct, frozen=True):
    """The result of `wake blast`."""

    subject: str
    starts: list[IndexedEvent]
    """The event, or each one at which the origin entered."""
    events: list[IndexedEvent]
    """What edges reach from the starts, earliest first. `agents`, `calls` and `memory` sum it up."""
    agents: list[str]
    calls: list[int]
    memory: list[str]
    commands: list[str]
    possible: list[IndexedEvent]
    """What is reached only through a lead."""
    possible_agents: list[str]
    possible_commands: list[str]
    edges: list[Edge]
    truncated: bool


def blast(database: sqlite3.Connection, subject: str) -> Blast:
    subject = string(subject)
    entered = "SELECT DISTINCT event FROM origins WHERE name BETWEEN ? AND ? ORDER BY event DESC LIMIT ?"
    starts = [at for (at,) in database.execute(entered, (*matching(subject), MAX_EVENTS // 2))]
    is_origin = bool(starts)
    starts = starts or [_event(database, subject).index]
    found = walk(database, starts, back=False)
    known = load(database, [*found.sure, *found.possible])
    fed = {edge.child for edge in found.edges if edge.sure}.intersection(found.sure)
    first, reached, possible = (
        sorted(map(known.__getitem__, each), key=lambda event: (event.happened_ns, event.index))
        for each in (starts, fed, found.possible)
    )
    touched = [each for each in (*first, *reached) if each.valid]
    agents = _agents(touched)
    if is_origin and subject.startswith("agent:"):
        agents = list(dict.fromkeys([*(each.actor for each in first if each.actor), *agents]))
    others = [name for name in _agents(possible) if name not in agents]
    reason = f"--reason=downstream of {subject if is_origin else first[0].ref}"
    return Blast(
        subject=subject,
        starts=first,
        events=reached,
        agents=agents,
        calls=[each.index for each in reached if each.kind in TOOL_CALLS],
        memory=list(dict.fromkeys(each.name for each in _writes(touched))),
        commands=list(_containing(reason, agents, touched, subject if is_origin else None)),
        possible=possible,
        possible_agents=others,
        possible_commands=list(_containing(reason, others, possible, None)),
        edges=found.edges,
        truncated=found.truncated or len(starts) == MAX_EVENTS // 2,
    )


def _event(database: sqlite3.Connection, subject: str) -> IndexedEvent:
    try:
        return indexed_events.find(database, subject)
    except AmbiguousEvent:
        raise
    except NoSuchEvent:
        pass
    names = [name for (name,) in database.execute("SELECT DISTINCT name FROM origins LIMIT 2000")]
    nearest = get_close_matches(subject, names)
    hint = (
        f"Did you mean {' or '.join(nearest)}?" if nearest else "An origin looks like tool:fetch_page or agent:support"
    )
    raise NoSuchEvent(f"the log has no origin or event {subject!r}. {hint}")


def _agents(touched: Sequence[IndexedEvent]) -> list[str]:
    """The busiest first."""
    return [name for name, _ in Counter(each.agent for each in touched if each.agent).most_common()]


def _writes(touched: Sequence[IndexedEvent]) -> list[IndexedEvent]:
    return [e for e in touched if e.kind == events.MEMORY_WRITE and e.attributes.get(events.MEMORY_DELETED) is not True]


def _containing(reason: str, agents: list[str], touched: list[IndexedEvent], origin: str | None) -> Iterator[str]:
    # `wake halt` refuses a name that the gateway hasn't seen, and then halts none of the others either.
    callers = {each.actor for each in touched if each.from_gateway} | {e.agent for e in touched if e.from_gateway}
    yield from commands(["wake", "halt", reason], [name for name in agents if name in callers])
    yield from commands(["wake", "halt", "--force", reason], [name for name in agents if name not in callers])
    selectors = [f"--write={each.id}" for each in _writes(touched)]
    # An entry that was planted has no write to name.
    planted = [e for e in touched if e.kind == events.MEMORY_READ and origin and origin.startswith("memory:")]
    selectors += dict.fromkeys(f"--key={each.name}" for each in planted if f"memory:{each.name}" == origin)
    if selectors and origin:
        selectors.insert(0, f"--origin={origin}")
    yield from commands(["wake", "quarantine", reason], selectors)
