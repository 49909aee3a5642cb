"""The bytes that an event's signature covers."""

import math
from collections.abc import Mapping
from decimal import Decimal
from itertools import compress, filterfalse
from operator import not_
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.events import VOCABULARY, Event
from wake_collector.errors import WakeError

_PLAIN = frozenset({str, bool, int, bytes, type(None)})
_encode = msgspec.json.Encoder(order="sorted").encode


class Unloggable(WakeError):
    """An event that no log entry can hold. `reason` labels the count of such events."""

    reason = "unloggable"


def _is_signed(key: str) -> bool:
    if key.startswith(events.SIGNATURE) or key in (events.SIGNER, events.PAYLOAD, events.RECEIVED):
        return False
    return key.startswith(("wake.", "gen_ai."))


# Worked out once for the known names, since testing each name of each event costs more than encoding it.
_SIGNED = frozenset(filter(_is_signed, VOCABULARY))


def signed_bytes(event: Event) -> bytes:
    attributes = event.attributes.copy()
    for key in filterfalse(_SIGNED.__contains__, event.attributes):
        if key in VOCABULARY or not _is_signed(key):
            del attributes[key]
    for key in compress(attributes, map(not_, map(_PLAIN.__contains__, map(type, attributes.values())))):
        attributes[key] = _exact(attributes[key])
    return encode_json(
        {
            "attributes": attributes,
            "end_time_unix_nano": event.end_ns,
            "span_id": event.span_id,
            "start_time_unix_nano": event.start_ns,
            "trace_id": event.trace_id,
        }
    )


def encode_json(value: object) -> bytes:
    """JSON with sorted keys and the record's escapes, for a value that holds no float."""
    text = _encode(value)
    return text if text.isascii() else text.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")


def _exact(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return value if _PLAIN.issuperset(map(type, value)) else list(map(_exact, value))
    if isinstance(value, Mapping):
        return {key: _exact(item) for key, item in value.items()}
    return msgspec.Raw(_as_ecmascript(value)) if isinstance(value, float) else value


def _as_ecmascript(number: float) -> str:
    if not math.isfinite(number):
        raise Unloggable(f"an attribute holds {number}, which JSON can't")
    if number == 0:
        return "0"
    # repr gives the same shortest digits as ECMAScript, and differs only in where it turns to an exponent.
    return format(Decimal(repr(number)).normalize(), "f" if 1e-6 <= abs(number) < 1e21 else "e")
