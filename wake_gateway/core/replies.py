"""The three ways in which a reply passes: event by event, held until whole, or as it comes."""

from typing import Protocol

from wake_gateway.capture.payloads import KEPT_BYTES
from wake_gateway.core.conversation import Conversation
from wake_gateway.core.pace import may_be_costly
from wake_gateway.protocols.codings import CodingError, decoder_for
from wake_gateway.protocols.http import (
    MAX_BODY_BYTES,
    Fields,
    Refused,
    is_json_type,
    media_type,
    size_in_words,
    without,
)
from wake_gateway.protocols.sse import SseSplitter

_CODING = frozenset((b"content-encoding",))
_ABOUT_THE_BODY = _CODING | {b"etag", b"content-md5", b"content-digest", b"digest"}


class Passage(Protocol):
    fields: Fields

    def feed(self, chunk: bytes) -> bytes: ...

    def end(self) -> bytes: ...

    def break_off(self) -> None:
        """The reply won't end. Hands over what has passed and is not yet recorded."""


class Events:
    """Only whole events go on, and decoded, so that a last one of Wake's own can always follow."""

    def __init__(self, conversation: Conversation, fields: Fields, coding: bytes | None) -> None:
        self.fields = without(fields, _CODING) if coding else fields
        self._conversation = conversation
        self._decode = decoder_for(coding)
        self._splitter = SseSplitter()

    def feed(self, chunk: bytes) -> bytes:
        if self._decode is not None:
            chunk = _within_limit(self._decode(chunk, MAX_BODY_BYTES))
        return b"".join(map(self._conversation.on_event, self._splitter.feed(chunk)))

    def end(self) -> bytes:
        return b"".join(map(self._conversation.on_event, self._splitter.rest()))

    def break_off(self) -> None:
        pass


class Held:
    def __init__(self, conversation: Conversation, fields: Fields, coding: bytes | None) -> None:
        self.fields = fields
        self._conversation = conversation
        self._decode = decoder_for(coding)
        self._chunks: list[bytes] = []
        self._size = 0

    @property
    def is_costly(self) -> bool:
        return may_be_costly(self._size, self._decode is not None)

    def feed(self, chunk: bytes) -> bytes:
        self._size += len(chunk)
        if self._size > MAX_BODY_BYTES:
            raise too_large()
        self._chunks.append(chunk)
        return b""

    def end(self) -> bytes:
        body = b"".join(self._chunks)
        self._chunks.clear()
        self._conversation.on_content()
        decoded = body if self._decode is None else _within_limit(self._decode(body, MAX_BODY_BYTES))
        replacement = self._conversation.on_body(decoded, is_whole=True)
        if replacement is None:
            return body
        self.fields = without(self.fields, _ABOUT_THE_BODY)
        return replacement

    def break_off(self) -> None:
        self._chunks.clear()


class AsItComes:
    """A download of any size, of which only the start is kept."""

    def __init__(self, conversation: Conversation, fields: Fields, coding: bytes | None) -> None:
        self.fields = fields
        self._conversation = conversation
        self._decode = decoder_for(coding)
        self._start = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._conversation.on_content()
        if (room := KEPT_BYTES - len(self._start)) > 0:
            self._start += (chunk if self._decode is None else self._decode(chunk, room))[:room]
        return chunk

    def end(self) -> bytes:
        self._conversation.on_body(bytes(self._start), is_whole=len(self._start) < KEPT_BYTES)
        return b""

    def break_off(self) -> None:
        self._conversation.on_body(bytes(self._start), is_whole=False)


def passage_for(conversation: Conversation, headers: dict[bytes, bytes], fields: Fields, has_body: bool) -> Passage:
    media = media_type(headers)
    coding = headers.get(b"content-encoding")
    if not has_body:
        return Held(conversation, fields, None)
    if conversation.rewrites_reply or (conversation.reads_json and is_json_type(media)):
        return Held(conversation, fields, coding)
    if media == b"text/event-stream":
        return Events(conversation, fields, coding)
    return (Held if headers.get(b"content-length") == b"0" else AsItComes)(conversation, fields, coding)


def too_large() -> Refused:
    return Refused(502, f"Wake can't pass this reply on: it is larger than {size_in_words(MAX_BODY_BYTES)}.")


def unreadable_reply(error: CodingError) -> Refused:
    return Refused(502, f"Wake can't pass this reply on: {error}.")


def _within_limit(decoded: bytes) -> bytes:
    if len(decoded) > MAX_BODY_BYTES:
        raise too_large()
    return decoded
