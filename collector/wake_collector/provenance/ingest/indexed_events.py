"""An event as the index knows it, and how to find one."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from wake.schema import events
from wake_collector.content.text import string, strings
from wake_collector.errors import WakeError

SHORT_ID = 8
LATEST_NS = (1 << 63) - 1
# The kinds of event for a call that was made, or was tried.
TOOL_CALLS = (events.TOOL_CALL, events.DENIED)

_COLUMNS = "position, id, kind, capture, agent, actor, name, trace, start_ns, end_ns, problem, refused_by, gist"
SELECT = f"""SELECT {_COLUMNS}, standing, attributes,
    (SELECT details FROM erasures WHERE erasures.position = erasure) FROM events"""
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_POSITION = re.compile(r"@?([0-9]{1,18})")
_decode_attributes = msgspec.json.Decoder(dict[str, Any]).decode


class NoSuchEvent(WakeError):
    """No event has that id or index."""


class AmbiguousEvent(NoSuchEvent):
    """Several events' ids start with that text."""


class Erased(msgspec.Struct, frozen=True):
    """When an event's payload was erased, by whom and why. `event` is the id of the erasure event."""

    at_ns: int
    by: str
    reason: str
    event: str


class IndexedEvent(msgspec.Struct, frozen=True):
    """An event in the index. Nothing in one that isn't `valid` can be relied on, and all of its text is untrusted."""

    index: int
    id: str
    kind: str
    capture: str
    agent: str
    actor: str
    """Whose step it was: the sender of a message, else `agent`."""
    name: str
    """The tool, model, memory entry, route or brake action."""
    trace_id: str
    start_ns: int
    end_ns: int
    problem: str | None
    refused_by: str | None
    gist: str
    """The start of what it said."""
    valid: bool
    ref: str
    """What names this event and no other: its id, or @ and its index when another event owns that id."""
    attributes: dict[str, Any]
    erased: Erased | None = None

    def text(self, attribute: str) -> str:
        return string(self.attributes.get(attribute))

    def texts(self, attribute: str) -> tuple[str, ...]:
        return strings(self.attributes.get(attribute))

    @property
    def happened_ns(self) -> int:
        """An A2A reply starts with the message that it answers, so it happens at its end."""
        return self.end_ns if self.text(events.A2A_DIRECTION) == "reply" else self.start_ns

    @property
    def from_gateway(self) -> bool:
        return self.valid and self.capture == events.BY_PROXY


class FullEvent(IndexedEvent, frozen=True, kw_only=True):
    """An event with all that its log entry holds, read from the log again and proven."""

    payload: Any
    """Its JSON value, or its text when it isn't JSON."""
    payload_problem: str | None
    span_id: str
    signer: str
    received_ns: int

    @property
    def signed_attributes(self) -> dict[str, Any]:
        """Without the index's own notes."""
        return {key: self.attributes[key] for key in sorted(self.attributes) if not key.startswith("index.")}


class Filter(msgspec.Struct, frozen=True, kw_only=True):
    """Selects the events that match every field that is set. `after` and `before` are exclusive indexes."""

    agent: str | None = None
    """Includes its sub-agents, and the messages that it sent."""
    tool: str | None = None
    """Exact, or ending in *."""
    agents: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    """Any of these exact names."""
    kinds: tuple[str, ...] = ()
    trace: str | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    refused: bool = False
    judged: bool = False
    """Refusals, changes to the brake, and calls that were approved or that a rule reported."""
    invalid: bool = False
    search: str | None = None
    """Any part of a value in the payload, or of the id of a rule, halt or approval. See `fold`."""
    after: int | None = None
    before: int | None = None


class AgentSummary(msgspec.Struct, frozen=True):
    """One agent's totals in the log."""

    name: str
    events: int
    refused: int
    last_ns: int
    sdk: bool


_decode_erased = msgspec.json.Decoder(Erased).decode


def select(database: sqlite3.Connection, clause: str, *values: object) -> Iterator[IndexedEvent]:
    for row in database.execute(f"{SELECT} {clause}", values):
        ref = row[1] if row[13] and _PLAIN_ID.fullmatch(row[1]) else f"@{row[0]}"
        rest = (row[10] is None, ref, _decode_attributes(row[14]), row[15] and _decode_erased(row[15]))
        yield IndexedEvent(*row[:13], *rest)  # type: ignore[call-arg]


def load(database: sqlite3.Connection, positions: Iterable[int]) -> dict[int, IndexedEvent]:
    found = select(database, "WHERE position IN (SELECT value FROM json_each(?))", as_list(positions))
    return {event.index: event for event in found}


def as_list(values: Iterable[object]) -> str:
    """One SQL parameter for json_each, however many values there are."""
    return msgspec.json.encode(list(values)).decode()


def starting(prefix: str) -> tuple[str, str]:
    """The bounds for BETWEEN that take in all text that starts with `prefix`."""
    return prefix, prefix + "\U0010ffff"


def matching(pattern: str) -> tuple[str, str]:
    return starting(pattern[:-1]) if pattern.endswith("*") else (pattern, pattern)


def find(database: sqlite3.Connection, name: str) -> IndexedEvent:
    """The event with this id, the one whose id starts so, or the one at an index, written as @12 or 12."""
    name = string(name).strip()
    position = _POSITION.fullmatch(name)
    at = list(select(database, "WHERE position = ?", int(position[1]))) if position else []
    if name.startswith("@") or not name:
        found = at
    elif found := list(select(database, "WHERE id = ? AND standing = 1", name)):
        if len(name) >= SHORT_ID and not found[0].from_gateway:
            # An agent chooses its events' ids, and could choose the shortened id of one of the gateway's.
            found = [each for each in _by_prefix(database, name) if each.from_gateway] or found
    else:
        by_index = at if len(name) < SHORT_ID else []
        found = by_index or _by_prefix(database, name) or _by_prefix(database, name.lower()) or at
    if not found:
        raise NoSuchEvent(f"the log has no event {name!r}. `wake log tail` lists the latest")
    if len(found) > 1:
        raise AmbiguousEvent(f"{name!r} starts the ids of several events, such as {', '.join(e.ref for e in found)}")
    return found[0]


def _by_prefix(database: sqlite3.Connection, prefix: str) -> list[IndexedEvent]:
    return list(
        select(database, "WHERE id BETWEEN ? AND ? AND standing ORDER BY capture != 'proxy' LIMIT 3", *starting(prefix))
    )


def shortest_ref(database: sqlite3.Connection, event: IndexedEvent) -> str:
    if len(event.ref) > SHORT_ID and len(_by_prefix(database, event.ref[:SHORT_ID])) == 1:
        return event.ref[:SHORT_ID]
    return event.ref


def listing(database: sqlite3.Connection, wanted: Filter, limit: int) -> list[IndexedEvent]:
    """The newest `limit` events that match all but the filter's `search`, in the log's order."""
    where, values = condition(wanted)
    found = list(select(database, f"WHERE {where} ORDER BY position DESC LIMIT ?", *values, min(limit, LATEST_NS)))
    return found[::-1]


def condition(wanted: Filter) -> tuple[str, list[object]]:
    """All but the filter's `search`, as SQL about a row of `events`, and its parameters."""
    conditions = list(_conditions(wanted))
    values = [string(value) if isinstance(value, str) else value for _, given in conditions for value in given]
    return " AND ".join(test for test, _ in conditions) or "1", values


def _conditions(wanted: Filter) -> Iterator[tuple[str, tuple[object, ...]]]:
    if wanted.agent is not None:
        under = "({0} = ? OR {0} BETWEEN ? AND ? OR {0} BETWEEN ? AND ?)"
        names = (wanted.agent, *starting(f"{wanted.agent}/"), *starting(f"{wanted.agent}#"))
        yield f"({under.format('agent')} OR {under.format('actor')})", names * 2
    if wanted.tool is not None:
        yield "+kind IN ('tool_call', 'denied') AND name BETWEEN ? AND ?", matching(wanted.tool)
    among = "IN (SELECT value FROM json_each(?))"
    if wanted.agents is not None:
        yield f"(agent {among} OR actor {among})", (as_list(wanted.agents),) * 2
    if wanted.tools is not None:
        yield f"+kind IN ('tool_call', 'denied') AND name {among}", (as_list(wanted.tools),)
    if wanted.kinds:
        yield f"kind IN ({', '.join('?' * len(wanted.kinds))})", wanted.kinds
    if wanted.trace is not None:
        yield "trace BETWEEN ? AND ?", starting(wanted.trace.lower())
    if wanted.refused:
        yield "kind = 'denied'", ()
    if wanted.judged:
        marked = (events.APPROVAL.encode(), events.WOULD_DENY.encode())
        yield "(+kind IN ('denied', 'brake') OR instr(attributes, ?) OR instr(attributes, ?))", marked
    if wanted.invalid:
        yield "problem IS NOT NULL", ()
    bounds = {
        "end_ns >= ?": wanted.since_ns,
        "start_ns <= ?": wanted.until_ns,
        "position > ?": wanted.after,
        "position < ?": wanted.before,
    }
    yield from ((test, (min(max(bound, -1), LATEST_NS),)) for test, bound in bounds.items() if bound is not None)


def agents(database: sqlite3.Connection) -> list[AgentSummary]:
    rows = database.execute("SELECT name, events, refused, last_ns, sdk FROM agents ORDER BY name")
    return [AgentSummary(name, count, refused, last_ns, bool(sdk)) for name, count, refused, last_ns, sdk in rows]
