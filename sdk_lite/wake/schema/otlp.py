"""Events as an OTLP trace request, in OTLP's JSON encoding."""

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any, Final, Generic, TypeVar

import msgspec

from wake.schema.events import PAYLOAD, Event

TRACES_PATH: Final = "/v1/traces"
CONTENT_TYPE: Final = "application/json"
LOGGED_HEADER: Final = "wake-logged"
"""On an answer, it shows that a Wake collector has logged the request, and not some other OTLP receiver."""
TRY_AGAIN: Final = (408, 429, 502, 503, 504)
"""The statuses after which the same request may yet be taken."""

Time = TypeVar("Time")
Pair = TypeVar("Pair")


class JsonSpan(msgspec.Struct, Generic[Time, Pair], rename="camel", gc=False):
    """A span in OTLP's JSON. Its times are written as strings, and read as integers."""

    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: int | Time = 0
    end_time_unix_nano: int | Time = 0
    attributes: Sequence[Pair] = ()


class ExportResponse(msgspec.Struct, frozen=True):
    """A collector's response: how many spans can never be logged and why, or why the whole request was refused."""

    rejected: int = 0
    message: str = ""


class _PartialSuccess(msgspec.Struct, rename="camel", omit_defaults=True):
    rejected_spans: int = 0
    error_message: str = ""


class _Success(msgspec.Struct, rename="camel", omit_defaults=True):
    partial_success: _PartialSuccess | None = None


class _Failure(msgspec.Struct):
    message: str = ""


# Structs are built and encoded several times faster than dicts.
class _Text(msgspec.Struct, rename="camel", gc=False):
    string_value: str


class _Integer(msgspec.Struct, rename="camel", gc=False):
    int_value: str


class _Pair(msgspec.Struct, gc=False):
    key: str
    value: object


_BOOLEANS = (msgspec.Raw(b'{"boolValue":false}'), msgspec.Raw(b'{"boolValue":true}'))
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_encode = msgspec.json.Encoder().encode


def encode_span(event: Event) -> bytes:
    try:
        return _encode_span(event)
    except UnicodeEncodeError:
        return _encode_span(msgspec.structs.replace(event, name=_utf8(event.name), attributes=_utf8(event.attributes)))


def _utf8(value: Any) -> Any:
    """`value` with each lone surrogate written as its escape, since UTF-8 has no form for one."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_utf8(key): _utf8(item) for key, item in value.items()}
    return [_utf8(item) for item in value] if isinstance(value, (list, tuple)) else value


def _encode_span(event: Event) -> bytes:
    attributes = _pairs(event.attributes)
    if event.payload is not None:
        attributes.append(_Pair(PAYLOAD, _payload_value(event.payload)))
    start, end = str(event.start_ns), str(event.end_ns)
    return _encode(JsonSpan(event.trace_id, event.span_id, event.parent_span_id, event.name, start, end, attributes))


def encode_request(spans: Iterable[bytes]) -> bytes:
    """One join, since a request runs to megabytes and each copy of it holds the gateway's loop."""
    pieces = [piece for span in spans for piece in (b",", span)]
    return b"".join((b'{"resourceSpans":[{"scopeSpans":[{"scope":{"name":"wake"},"spans":[', *pieces[1:], b"]}]}]}"))


def write_response(response: ExportResponse) -> bytes:
    if response.rejected:
        return _encode(_Success(_PartialSuccess(response.rejected, response.message)))
    return _encode(_Failure(response.message) if response.message else _Success())


def read_response(body: bytes, was_taken: bool) -> ExportResponse:
    """`was_taken` says whether the status was a success. Raises ValueError."""
    try:
        if not was_taken:
            return ExportResponse(message=msgspec.json.decode(body, type=_Failure).message)
        partial = msgspec.json.decode(body or b"{}", type=_Success, strict=False).partial_success
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return ExportResponse(partial.rejected_spans, partial.error_message) if partial else ExportResponse()


def _pairs(attributes: dict[str, Any]) -> list[_Pair]:
    """Most values are text, so all are wrapped as text at C speed, and the others mended."""
    pairs = list(map(_Pair, attributes, map(_Text, attributes.values())))
    for pair in compress(pairs, map(is_not, map(type, attributes.values()), repeat(str))):
        pair.value = _any_value(attributes[pair.key])
    return pairs


def _payload_value(payload: bytes) -> object:
    try:
        return _Text(payload.decode())
    except UnicodeDecodeError:
        return {"bytesValue": payload}


def _any_value(value: object) -> object:
    if value is True or value is False:
        return _BOOLEANS[value]
    if isinstance(value, (list, tuple)):
        return {"arrayValue": {"values": [_Text(item) if type(item) is str else _any_value(item) for item in value]}}
    if isinstance(value, int):
        return _Integer(f"{value:d}")
    if isinstance(value, str):
        return _Text(str.__str__(value))
    if isinstance(value, float):
        return {"doubleValue": _NOT_FINITE.get(str(value), value)}
    if isinstance(value, bytes):
        return {"bytesValue": value}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _pairs(value)}}
    if value is None:
        return {}
    raise TypeError(f"an attribute can't hold a {type(value).__name__}")
