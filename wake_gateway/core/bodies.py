"""The three ways in which a reply passes: event by event, held until whole, or as it comes."""

from typing import Protocol

from wake_gateway.core import cors
from wake_gateway.core.discovery import Discovery
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols.codings import decoder_for
from wake_gateway.protocols.http import (
    HOP_HEADERS,
    MAX_BODY_BYTES,
    Fields,
    Refused,
    index,
    media_type,
    size_in_words,
    without,
)
from wake_gateway.protocols.sse import Splitter, SseEvent

MAX_INFLATED_CHUNK_BYTES = 16 << 20

_CODING = frozenset((b"content-encoding",))
_ABOUT_THE_BODY = _CODING | {b"etag", b"content-md5", b"content-digest", b"digest"}
# Only this gateway speaks for the brake and for browsers, and Alt-Svc would send the caller elsewhere.
_NEVER_RETURNED = HOP_HEADERS | cors.UPSTREAM_HEADERS | {b"wake-halt", b"wake-halts", b"alt-svc"}
_NEVER_RETURNED_WITH_LENGTH = _NEVER_RETURNED - {b"content-length"}


class BodyMode(Protocol):
    """Hands a reply's body to its handler, and returns the bytes that may go on to the caller."""

    fields: Fields

    @property
    def size(self) -> int:
        """The bytes that it holds, or is about to."""

    def feed(self, chunk: bytes) -> bytes: ...

    def end(self) -> bytes: ...


class FramedBody:
    """Only whole events go on, and decoded, so that a last one of Wake's own can always follow."""

    def __init__(self, handler: ProtocolHandler, fields: Fields, coding: bytes | None, splitter: Splitter) -> None:
        self.fields = without(fields, _CODING) if coding else fields
        self._handler = handler
        self._decode = decoder_for(coding)
        self._splitter = splitter

    @property
    def size(self) -> int:
        return self._splitter.size + self._handler.kept_bytes

    def feed(self, chunk: bytes) -> bytes:
        if self._decode is not None:
            chunk = _within_limit(self._decode(chunk, MAX_BODY_BYTES))
        # Most chunks of a model's stream are one more delta, and need not even be split.
        run = self._handler.run
        if run and self._handler.keeps_more and not self._splitter.size and (passed := run.add(chunk)):
            return passed
        return b"".join(map(self._pass, self._splitter.feed(chunk)))

    def end(self) -> bytes:
        return b"".join(map(self._pass, self._splitter.rest()))

    def _pass(self, event: SseEvent) -> bytes:
        run = self._handler.run
        return (run.add(event.raw) if run and self._handler.keeps_more else None) or self._handler.on_event(event)


class BufferedBody:
    """Nothing goes on until all has come, so the handler can change it, and a cut can be told in its place."""

    def __init__(self, handler: ProtocolHandler, fields: Fields, coding: bytes | None, length: int) -> None:
        self.fields = fields
        self.size = _checked(length)
        self.is_compressed = coding is not None
        self._handler = handler
        self._decode = decoder_for(coding)
        self._chunks: list[bytes] = []
        self._received = 0
        self._decoded: bytes | None = None

    def feed(self, chunk: bytes) -> bytes:
        self._received += len(chunk)
        self.size = max(self.size, _checked(self._received))
        self._chunks.append(chunk)
        return b""

    def decoded(self) -> bytes:
        if self._decoded is None:
            self._chunks = [body := b"".join(self._chunks)]
            self._decoded = body if self._decode is None else _within_limit(self._decode(body, MAX_BODY_BYTES))
        return self._decoded

    def end(self) -> bytes:
        decoded, [body], self._chunks, self._decoded = self.decoded(), self._chunks, [], None
        self._handler.on_content()
        if (replacement := self._handler.on_body(decoded, is_whole=True)) is None:
            return body
        return self.replace(replacement)

    def replace(self, replacement: bytes) -> bytes:
        added = self._handler.replaced_fields()
        self.fields = without(self.fields, _ABOUT_THE_BODY.union(name for name, _ in added)) + added
        self.size = len(replacement)
        return replacement


class StreamedBody:
    """A download of any size, which is kept up to the limit on a body."""

    def __init__(self, handler: ProtocolHandler, fields: Fields, coding: bytes | None) -> None:
        self.fields = fields
        self._handler = handler
        self._decode = decoder_for(coding)
        self._start = bytearray()
        self._is_truncated = False

    @property
    def size(self) -> int:
        return len(self._start)

    def feed(self, chunk: bytes) -> bytes:
        self._handler.on_content()
        self._is_truncated |= bool(chunk) and not self._handler.keeps_more
        if not self._is_truncated:
            # A compressed chunk may inflate a thousandfold before the memory for it has been reserved.
            room = min(MAX_BODY_BYTES - len(self._start), max(len(chunk), MAX_INFLATED_CHUNK_BYTES))
            decoded = chunk if self._decode is None else self._decode(chunk, room)
            self._start += memoryview(decoded)[:room]
            self._is_truncated = len(decoded) > room
        return chunk

    def end(self, *, is_whole: bool = True) -> bytes:
        kept, self._start = bytes(self._start), bytearray()
        self._handler.on_body(kept, is_whole=is_whole and not self._is_truncated)
        return b""


def read_reply_head(
    handler: ProtocolHandler, discovery: Discovery, sent: Outgoing, status: int, fields: Fields
) -> BodyMode:
    """How its body is to be carried, with the fields to send. Raises Refused."""
    headers = index(fields)
    if status < 200 or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
        raise Refused(502, "Wake can't pass this reply on: it switches protocol or transfer encoding.")
    if status == 407 and sent.route.proxy is not None:
        raise Refused(502, f"Wake can't reach the upstream of {sent.route.title}: its proxy wants a credential.")
    has_body = sent.method != "HEAD" and status not in (204, 304)
    mode = _mode_for(handler, status, headers, fields, has_body=has_body)
    keeps_length = isinstance(mode, StreamedBody) or not has_body
    passed = without(mode.fields, _NEVER_RETURNED_WITH_LENGTH if keeps_length else _NEVER_RETURNED)
    mode.fields = handler.on_head(status, headers, discovery.lead_back(handler.context, status, headers, passed))
    return mode


def _mode_for(
    handler: ProtocolHandler, status: int, headers: dict[bytes, bytes], fields: Fields, *, has_body: bool
) -> BodyMode:
    if not has_body:
        return BufferedBody(handler, fields, None, 0)
    media, coding, length = media_type(headers), headers.get(b"content-encoding"), headers.get(b"content-length")
    if handler.holds_reply(status, media) or length == b"0":
        return BufferedBody(handler, fields, coding, int(length) if length and length.isdigit() else 0)
    if (splitter := handler.splitter(media)) is not None:
        return FramedBody(handler, fields, coding, splitter)
    return StreamedBody(handler, fields, coding)


def _checked(size: int) -> int:
    if size > MAX_BODY_BYTES:
        raise Refused(502, f"Wake can't pass this reply on: it is larger than {size_in_words(MAX_BODY_BYTES)}.")
    return size


def _within_limit(decoded: bytes) -> bytes:
    _checked(len(decoded))
    return decoded
