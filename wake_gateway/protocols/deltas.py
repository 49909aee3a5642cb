"""Joins the events of a model's stream that differ only in their piece of text, so that they are parsed once."""

import re
from typing import Self

from wake_gateway.protocols import jsontext
from wake_gateway.protocols.sse import SseEvent

MAX_EVENT_BYTES = 4 << 10
MAX_RUN_BYTES = 4 << 10
NULL_USAGE = b',"usage":null'

_TEXT_KEYS = b"content|text|delta|thinking|reasoning|reasoning_content|partial_json|arguments|response"
# Padding, counters and timestamps, which nothing reads.
_IDLE_KEYS = b"obfuscation|sequence_number|created_at"
_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++'
_VARYING = re.compile(rb'"(?:(%b)": ?"(%b)"|(?:%b)": ?(?:"[\w:.+-]*+"|\d++))' % (_TEXT_KEYS, _STRING, _IDLE_KEYS))
_split = _VARYING.split


class DeltaRun:
    """The events that follow one that only added to a text, for as long as they have its shape."""

    __slots__ = ("_at", "_first", "_shape", "_text", "drops_usage")

    def __init__(self, first: SseEvent, shape: list[bytes], at: int, drops_usage: bool) -> None:
        self.drops_usage = drops_usage
        self._first, self._shape, self._at = first, shape, at
        self._text = bytearray()

    @classmethod
    def after(cls, event: SseEvent, added_bytes: int, passed: bytes) -> Self | None:
        """`added_bytes` is what the event added to the reply, and `passed` is what the caller got for it."""
        raw = event.raw
        # Where a tool's name is repeated, its arguments may begin another call.
        if not 0 < added_bytes < len(raw) <= MAX_EVENT_BYTES or event.other or b'"name"' in raw or raw[-1:] != b"\n":
            return None
        # Its text must be in its data, and not in a comment or an id.
        if raw.count(b'"') != event.data.count(b'"') or event.data not in raw:
            return None
        if passed != raw and passed != raw.replace(NULL_USAGE, b""):
            return None
        shape = _split(raw)
        places = [at for at in range(2, len(shape), 3) if shape[at]]
        if len(places) != 1 or len(str(jsontext.value_of(b'"%b"' % shape[places[0]])).encode()) != added_bytes:
            return None
        shape[places[0]] = b""
        return cls(event, shape, places[0], passed != raw)

    def add(self, raw: bytes) -> bytes | None:
        """The bytes for the caller, if `raw` is one whole event of the run."""
        if len(raw) > MAX_EVENT_BYTES or len(self._text) > MAX_RUN_BYTES:
            return None
        parts, at = _split(raw), self._at
        if len(parts) <= at:
            return None
        piece, parts[at] = parts[at], b""
        if parts != self._shape:
            return None
        self._text += piece
        return raw.replace(NULL_USAGE, b"") if self.drops_usage else raw

    def joined(self) -> SseEvent | None:
        """One event with the text of all that were added."""
        if not self._text:
            return None
        data = self._first.data
        start, end = next(found.span(2) for found in _VARYING.finditer(data) if found[2])
        return SseEvent(b"", self._first.name, data[:start] + self._text + data[end:])
