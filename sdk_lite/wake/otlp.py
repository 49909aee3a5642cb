"""Events as an OTLP trace request, in OTLP's JSON encoding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

import msgspec

from wake.events import PAYLOAD, Event

TRACES_PATH: Final = "/v1/traces"
CONTENT_TYPE: Final = "application/json"

_encode = msgspec.json.Encoder().encode


def encode_span(event: Event) -> bytes:
    attributes = [{"key": key, "value": _any_value(value)} for key, value in event.attributes.items()]
    if event.payload is not None:
        attributes.append({"key": PAYLOAD, "value": _payload_value(event.payload)})
    return _encode(
        {
            "traceId": event.trace_id,
            "spanId": event.span_id,
            "parentSpanId": event.parent_span_id,
            "name": event.name,
            "startTimeUnixNano": str(event.start_ns),
            "endTimeUnixNano": str(event.end_ns),
            "attributes": attributes,
        }
    )


def encode_request(spans: Iterable[bytes]) -> bytes:
    return b'{"resourceSpans":[{"scopeSpans":[{"scope":{"name":"wake"},"spans":[%b]}]}]}' % b",".join(spans)


def _payload_value(payload: bytes) -> dict[str, Any]:
    try:
        return {"stringValue": payload.decode()}
    except UnicodeDecodeError:
        return {"bytesValue": payload}


def _any_value(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, (list, tuple)):
        return {"arrayValue": {"values": [_any_value(item) for item in value]}}
    if isinstance(value, float):
        return {"doubleValue": value}
    raise TypeError(f"an attribute can't hold a {type(value).__name__}")
