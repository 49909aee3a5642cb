"""The `brake` events that record changes to the brake."""

import hashlib
import json
import time
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.content.text import storable
from wake_collector.redaction.redactor import redact_credentials, redact_text
from wake_gateway.brake.policy.directives import Directive
from wake_gateway.brake.state.store import StateChange, Store

MAX_REASON_LENGTH = 1000


def kept_reason(text: str) -> str:
    """Redacted, because agents read it, and truncated, because refusing a long one would delay a halt."""
    return redact_text(storable(text))[:MAX_REASON_LENGTH].strip()


def brake_event(action: str, operator: str, details: object, subject: str | None = None) -> Event:
    payload = redact_credentials(json.dumps(msgspec.to_builtins(details)).encode())
    attributes: dict[str, Any] = {
        events.EVENT_ID: events.new_event_id(),
        events.KIND: events.BRAKE,
        events.CAPTURE: events.BY_PROXY,
        events.BRAKE_ACTION: action,
        events.OPERATOR: operator,
    }
    if subject:
        attributes[events.BRAKE_ID] = subject
    if payload.kinds:
        attributes[events.PAYLOAD_REDACTED] = list(payload.kinds)
    now = time.time_ns()
    return Event(f"brake {action}", events.new_trace_id(), events.new_span_id(), now, now, attributes, payload.text)


def change_for(
    event: Event, remove: str | None = None, put: Directive | None = None, clears: bool = False
) -> StateChange:
    return StateChange(event.attributes[events.EVENT_ID], msgspec.msgpack.encode(event), remove, put, clears)


def identify_brake(event: Event, store: Store, epoch: str) -> None:
    """Says which brake a change was made to, as several may write to one log."""
    event.attributes[events.BRAKE_STORE] = hashlib.sha256(store.address.encode(errors="replace")).hexdigest()[:12]
    if epoch:
        event.attributes[events.BRAKE_EPOCH] = epoch
