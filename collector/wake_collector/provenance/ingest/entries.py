"""Reads log entries into the events that the index keeps."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from wake.schema import events
from wake_collector.content.extract import extract_text, read_payload
from wake_collector.content.fingerprints import digest
from wake_collector.content.segments import REQUEST, SAID, EventText, Segment
from wake_collector.content.text import fields, flatten, shorten, string, strings
from wake_collector.log.errors import LogDamaged
from wake_collector.provenance.ingest.contexts import ContextReader, Unusual
from wake_collector.provenance.ingest.indexed_events import LATEST_NS, IndexedEvent
from wake_collector.provenance.ingest.segment_store import SegmentStore
from wake_collector.record import parts
from wake_collector.record.entry import Entry, EntryError, parse_entry
from wake_collector.record.erasure import named_by
from wake_collector.record.payloads import PayloadReader
from wake_collector.record.trust import Trust

GIST_LENGTH = 120
# Set by the index alone, on an event whose payload file is gone or changed.
PAYLOAD_LOST = "index.payload_lost"
# Likewise: on the refusal of a call that a halt cut, and on a call whose answer the gateway never saw.
WAS_CUT = "index.cut"
UNANSWERED = "index.unanswered"
# On a refusal by a flow rule: the origins in the caller that the rule forbids.
FORBIDDEN_ORIGINS = "index.forbidden_origins"
MAX_FORBIDDEN = 16
# On a halt or a quarantine that a replica or an SDK process did not confirm.
UNCONFIRMED = "index.unconfirmed"
UNREADABLE_PAYLOAD = (LogDamaged, parts.PartsError)

_IN_COLUMNS = frozenset({events.EVENT_ID, events.KIND, events.CAPTURE, events.AGENT, events.PAYLOAD_SHA256})
_NAMES = (events.TOOL_NAME, events.MODEL, events.BRAKE_ACTION, events.MCP_METHOD, events.RECEIVER, events.MCP_SERVER)
_SCOPES = ("agents", "tokens", "lock", "written_by", "origins", "writes", "keys")
_UNREADABLE = Entry(signed=b"", attributes={}, trace_id="", span_id="", start_ns=0, end_ns=0)


class Described(msgspec.Struct, frozen=True):
    """A checked event whose text is in the index, ready to be added itself."""

    event: IndexedEvent
    texts: EventText
    sent: list[int]
    received: list[int]
    """The items of the SegmentStore that hold its text."""
    clock: int
    """The same for events that one host stamped, as far as their certificates tell."""
    erases: list[range]


def read_entry(data: bytes) -> tuple[Entry, str | None]:
    try:
        return parse_entry(data), None
    except EntryError as error:
        return _UNREADABLE, str(error)


def describe(index: int, data: bytes, reader: PayloadReader, trust: Trust, segments: SegmentStore) -> Described:
    entry, problem = read_entry(data)
    problem = problem or trust.check(entry)
    attributes = entry.attributes
    try:
        body, texts, sent = _read(entry, reader, segments, is_valid=problem is None)
    except UNREADABLE_PAYLOAD as error:
        # The signature still vouches for the event. Were it void, deleting one file would erase a call.
        body, texts, attributes = None, text_without_payload(attributes), {**attributes, PAYLOAD_LOST: str(error)}
        sent = segments.add_all(texts.sent)
    received = sent if texts.received is texts.sent else segments.add_all(texts.received)
    attributes = {**attributes, **_notes(attributes, body)}
    kind, agent = string(attributes.get(events.KIND)), string(attributes.get(events.AGENT))
    start_ns, end_ns = (min(max(moment, 0), LATEST_NS) for moment in entry.true_times)
    event = IndexedEvent(
        index=index,
        id=string(attributes.get(events.EVENT_ID)),
        kind=kind,
        capture=string(attributes.get(events.CAPTURE)),
        agent=agent,
        actor=_sender(attributes) or agent if kind == events.AGENT_MESSAGE else agent,
        name=name_of(attributes, texts),
        trace_id=entry.trace_id,
        start_ns=start_ns,
        end_ns=end_ns,
        problem=problem,
        refused_by=string(attributes.get(events.HALT_ID)) if kind == events.DENIED else None,
        gist=shorten(_gist(attributes, texts, body), GIST_LENGTH),
        valid=problem is None,
        ref="",
        attributes={key: value for key, value in attributes.items() if key not in _IN_COLUMNS},
    )
    return Described(event, texts, sent, received, digest(entry.certificate), [] if problem else named_by(index, entry))


def text_without_payload(attributes: Mapping[str, Any]) -> EventText:
    """A tool call's id is signed, and links it to the model that asked for it even when its payload is gone."""
    if attributes.get(events.KIND) != events.TOOL_CALL or not (call := string(attributes.get(events.TOOL_CALL_ID))):
        return EventText()
    return EventText((Segment(REQUEST, "", call, string(attributes.get(events.TOOL_NAME))),))


def _read(
    entry: Entry, reader: PayloadReader, segments: SegmentStore, *, is_valid: bool
) -> tuple[object, EventText, list[int]]:
    """The payload's value and its text, and the items for what it sent. A context may be left out of the first two."""
    attributes = entry.attributes
    shape = tuple(map(attributes.get, (events.KIND, events.CAPTURE, events.PAYLOAD_FORMAT)))
    if is_valid and shape == (events.MODEL_CALL, events.BY_PROXY, parts.FORMAT):
        with suppress(Unusual, parts.PartsError):
            call = ContextReader(segments, reader.file).model_call(reader.stored(entry) or b"")
            return call.body, call.texts, call.sent
    body = read_payload(payload := reader.whole(entry))
    texts = extract_text(attributes, payload, body)
    return body, texts, segments.add_all(texts.sent)


def _notes(attributes: Mapping[str, Any], body: object) -> dict[str, object]:
    kind = attributes.get(events.KIND)
    if attributes.get(events.CAPTURE) != events.BY_PROXY or events.CALL_OK in attributes:
        return {}
    if kind == events.BRAKE and attributes.get(events.BRAKE_ACTION) in ("halt", "quarantine"):
        return {UNCONFIRMED: True} if fields(body).get("confirmed") is False else {}
    if kind == events.DENIED:
        forbidden = [each for each in strings(fields(body).get("origins")) if each != "*"][:MAX_FORBIDDEN]
        notes = {WAS_CUT: fields(body).get("cut") is True, FORBIDDEN_ORIGINS: forbidden}
        return {name: note for name, note in notes.items() if note}
    if kind in (events.TOOL_CALL, events.MODEL_CALL) and events.CALL_LOCAL not in attributes:
        return {UNANSWERED: True} if "input" in fields(body) and fields(body).get("output") is None else {}
    return {}


def _sender(attributes: Mapping[str, Any]) -> str:
    origins = strings(attributes.get(events.ORIGINS))
    agents = (each.removeprefix("agent:") for each in origins if each.startswith("agent:"))
    return next(agents, origins[0] if origins else "")


def name_of(attributes: Mapping[str, Any], texts: EventText) -> str:
    if attributes.get(events.KIND) == events.AGENT_MESSAGE:
        return ""
    if events.MEMORY_ENTRY in attributes:
        return f"{string(attributes.get(events.MEMORY_STORE))}/{string(attributes[events.MEMORY_ENTRY])}"
    called = texts.sent[0].name if texts.sent and attributes.get(events.KIND) == events.DENIED else ""
    return called or next((string(attributes[key]) for key in _NAMES if key in attributes), "")


def _gist(attributes: Mapping[str, Any], texts: EventText, body: object) -> str:
    kind = attributes.get(events.KIND)
    if kind == events.MODEL_CALL:
        asked = ", ".join(each.name for each in texts.received if each.role == REQUEST)
        words = " ".join(each.text for each in texts.received if each.role == SAID)
        return ": ".join(filter(None, [asked and f"asks for {asked}", words]))
    if kind == events.BRAKE:
        return _brake_gist(fields(body))
    if kind == events.TOOL_LISTING:
        tools = fields(fields(body).get("output")).get("tools")
        return ", ".join(string(fields(tool).get("name")) for tool in tools) if isinstance(tools, list) else ""
    if kind == events.ERASURE:
        return string(attributes.get(events.ERASURE_REASON))
    if kind == events.GAP:
        whose = f" of {agent}" if (agent := string(attributes.get(events.AGENT))) else ""
        return f"{attributes.get(events.GAP_EVENTS)} events{whose} lost: {flatten(attributes.get(events.GAP_REASON))}"
    said = texts.sent or texts.received
    text = said[-1].text.lstrip() if said else ""
    return text if kind == events.AGENT_MESSAGE else text.replace("\n", ", ")


def _brake_gist(change: Mapping[str, Any]) -> str:
    order = fields(change.get("lifted") or change.get("ended")) or change
    scope = [name for key in _SCOPES for name in strings(order.get(key))] or [string(order.get("agent"))]
    covered = "the fleet" if order.get("fleet") is True else ", ".join(scope)
    covered = covered or ", ".join(strings(change.get("changed")))
    return ": ".join(filter(None, [covered, string(change.get("reason"))]))
