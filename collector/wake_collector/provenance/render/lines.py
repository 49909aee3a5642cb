"""Reports as lines of styled pieces. Printing makes the pieces inert, so nothing here escapes or reads markup."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Literal

from wake.schema import events
from wake_collector.content.text import shorten
from wake_collector.provenance.ingest.entries import UNANSWERED, UNCONFIRMED, WAS_CUT
from wake_collector.provenance.ingest.indexed_events import Erased, IndexedEvent

NAME_LENGTH = 80
REASON_LENGTH = 200
NARROWEST = 40

type Style = Literal["", "faint", "strong", "quote", "origin", "alarm", "good"]
type Piece = tuple[str, Style]
type Line = list[Piece]
type Refs = Mapping[int, str]

_WORD = re.compile(r" *[^ ]+| +")
_VERBS = {
    events.TOOL_CALL: "called",
    events.MODEL_CALL: "asked the model",
    events.MEMORY_READ: "read memory",
    events.MEMORY_WRITE: "wrote memory",
    events.TOOL_LISTING: "listed the tools of",
    events.MCP_MESSAGE: "took part in",
}
_CHANGES = {
    "halt": "set",
    "lift": "lifted",
    "approve": "approved",
    "deny": "denied",
    "charter": "put",
    "end-charter": "ended",
    "quarantine": "set",
    "clear-origins": "cleared origins",
    "pin-tools": "pinned",
    "tools-changed": "noted a change to",
    "approve-tools": "approved",
    "trip": "tripped",
    "aws-policy": "changed an AWS role's policy",
    "aws-unconfirmed": "got no confirmation from AWS",
    "reset": "reset the brake",
    "upgrade": "migrated the brake's state",
    "reload": "reloaded the configuration",
    "sandbox-start": "started",
    "sandbox-stop": "saw the end of",
    "sandbox-freeze": "froze",
    "sandbox-thaw": "thawed",
}


def when(ns: int, *, day: bool = True) -> str:
    moment = datetime.fromtimestamp(ns // 1_000_000 / 1000, UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S}Z" if day else f"{moment:%H:%M:%S}.{moment.microsecond // 1000:03}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summary(event: IndexedEvent) -> Line:
    """Who did what, as a short sentence."""
    flag: Line = [] if event.valid else [("INVALID ", "alarm")]
    return [*flag, *_subject(event), *_outcome(event)]


def erased_note(erased: Erased) -> str:
    why = f": {shorten(erased.reason, REASON_LENGTH)}" if erased.reason else ""
    return f"erased {when(erased.at_ns)} by {shorten(erased.by, NAME_LENGTH)}{why}"


def gist_of(event: IndexedEvent) -> str:
    """The start of what it said, or else what became of that."""
    return f"[{erased_note(event.erased)}]" if event.erased else event.gist


def stamp(event: IndexedEvent, refs: Refs, beside: IndexedEvent | None = None) -> Piece:
    """The event's id and time. The day is left out when it is that of the event `beside`."""
    same_day = beside is not None and when(beside.happened_ns)[:10] == when(event.happened_ns)[:10]
    return f"  {refs.get(event.index, event.ref)}  {when(event.happened_ns, day=not same_day)}", "faint"


def wrapped(line: Line, width: int) -> Iterator[Line]:
    """Breaks a line of a tree between words. Its first piece, when that is the branches, goes on down the left."""
    has_branches = bool(line) and not line[0][0].strip("│├└─ ")
    margin = line[0][0].replace("├─", "│ ").replace("└─", "  ") + "  " if has_branches else "  "
    current: Line = line[:1] if has_branches else []
    used, words = sum(len(text) for text, _ in current), 0
    for text, style in line[has_branches:]:
        for word in _WORD.findall(text):
            if words and used + len(word) > max(width, len(margin) + NARROWEST):
                yield current
                current, used, word = [(margin, "faint")], len(margin), word.lstrip(" ")
            current.append((word, style))
            used, words = used + len(word), words + 1
    yield current


def listed(event: IndexedEvent, refs: Refs) -> Line:
    """One line of `wake log tail`."""
    gist: Line = [(f"  {said}", "faint")] if (said := gist_of(event)) else []
    return [(f"{when(event.happened_ns)}  {refs.get(event.index, event.ref):8}  ", "faint"), *summary(event), *gist]


def _name(name: str) -> Piece:
    return shorten(name, NAME_LENGTH) if len(name) > NAME_LENGTH else name, "strong"


def _subject(event: IndexedEvent) -> Line:
    if event.kind == events.AGENT_MESSAGE:
        verb = " replied to " if event.text(events.A2A_DIRECTION) == "reply" else " messaged "
        return [_name(event.actor), (verb, ""), _name(event.agent)]
    if event.kind == events.BRAKE:
        did, order = _CHANGES.get(event.name, f"changed the brake: {event.name}"), event.text(events.BRAKE_ID)
        return [_name(event.text(events.OPERATOR)), (f" {did} " if order else f" {did}", ""), _name(order)]
    if event.kind == events.DENIED:
        return _refusal(event)
    if event.kind == events.ERASURE and event.capture == events.BY_COLLECTOR:
        count = event.attributes.get(events.ERASURE_COUNT)
        what = counted(count, "event") if type(count) is int else "events"
        return [_name(event.text(events.ERASURE_OPERATOR)), (f" erased the payloads of {what}", "")]
    if event.kind == events.GAP:
        return [("recording gap", "alarm")]
    verb = (
        "deleted memory" if event.attributes.get(events.MEMORY_DELETED) is True else _VERBS.get(event.kind, event.kind)
    )
    name = event.text(events.MCP_SERVER) if event.kind == events.TOOL_LISTING else event.name
    return [_name(event.agent), (f" {verb} " if name else f" {verb}", ""), _name(name)]


def _refusal(event: IndexedEvent) -> Line:
    verb = "was cut off from" if WAS_CUT in event.attributes else "was refused"
    if name := event.text(events.RECEIVER):
        return [_name(event.agent), (f" {verb} a call to ", ""), _name(name)]
    if event.name:
        return [_name(event.agent), (f" {verb} ", ""), _name(event.name)]
    route = event.text(events.ROUTE)
    return [_name(event.agent), (f" {verb} a call to " if route else f" {verb} a call", ""), _name(route)]


def _outcome(event: IndexedEvent) -> Iterator[Piece]:
    if event.refused_by:
        yield f" by {event.refused_by}", "alarm"
        if type(count := event.attributes.get(events.DENIED_COUNT)) is int:
            yield f" ({counted(count, 'time')})", "alarm"
    elif event.attributes.get(events.CALL_OK) is False:
        yield " (failed)", "alarm"
    elif event.attributes.get(events.CALL_INTERRUPTED) is True:
        yield " (interrupted)", "alarm"
    elif UNANSWERED in event.attributes:
        yield " (no answer)", "alarm"
    elif UNCONFIRMED in event.attributes:
        yield " (not confirmed)", "alarm"
    if event.attributes.get(events.CALL_CONTINUES) is True:
        yield " (continued)", "faint"
    if rules := event.texts(events.WOULD_DENY):
        yield f" ({', '.join(rules)} would refuse it)", "alarm"
    if event.attributes.get(events.MEMORY_CHANGED) is True:
        yield " (changed since it was written)", "alarm"
    elif event.attributes.get(events.MEMORY_LABELED) is False:
        yield " (no label)", "alarm"
    if event.capture == events.BY_SDK:
        yield " [sdk]", "faint"
