"""OTLP's two encodings. JSON is the quicker for small events, and protobuf, which escapes nothing, for large ones."""

from collections.abc import Callable, Iterable

import msgspec

from wake.schema import otlp
from wake.schema.events import PAYLOAD, Event
from wake.schema.otlp import ExportResponse
from wake_collector.intake import otlp_protobuf

LARGE_EVENT_BYTES = 16 << 10


class OtlpEncoding(msgspec.Struct, frozen=True):
    """The content type and the functions of one of OTLP's encodings."""

    content_type: str
    encode_span: Callable[[Event], bytes]
    encode_request: Callable[[Iterable[bytes]], bytes]
    read_response: Callable[[bytes, bool], ExportResponse]


def encoding_for(mean_event_bytes: float) -> OtlpEncoding:
    return _PROTOBUF if mean_event_bytes > LARGE_EVENT_BYTES else _JSON


def fit_integers(event: Event) -> None:
    """Protobuf would send one that is past 63 bits as text, which must be what is signed."""
    for key, value in event.attributes.items() if int in map(type, event.attributes.values()) else ():
        if type(value) is int and value.bit_length() > 63:
            event.attributes[key] = str(value)


def _protobuf_span(event: Event) -> bytes:
    """A whole request of one span. Protobuf messages merge when their bytes are joined."""
    as_bytes = event.attributes if event.payload is None else event.attributes | {PAYLOAD: event.payload}
    return otlp_protobuf.write_request([msgspec.structs.replace(event, attributes=as_bytes, payload=None)])


_PROTOBUF = OtlpEncoding(otlp_protobuf.CONTENT_TYPE, _protobuf_span, b"".join, otlp_protobuf.read_response)
_JSON = OtlpEncoding(otlp.CONTENT_TYPE, otlp.encode_span, otlp.encode_request, otlp.read_response)
