"""Reads callers' requests with llhttp, strictly and within limits, for both adapters."""

import time
from collections import deque
from weakref import WeakSet

import httptools

from wake_gateway.core import requests
from wake_gateway.protocols.http import (
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
    Fields,
    Head,
    Problem,
    Refused,
    Unreadable,
    index,
    size_in_words,
    size_of,
)

MAX_CONNECTIONS = 10_000
MAX_ARRIVING_BYTES = 1 << 30
"""Of all the bodies past `SMALL_BODY_BYTES` that are still being read."""
SMALL_BODY_BYTES = 128 << 10
HEAD_SECONDS = 30
BODY_SECONDS = 60
"""The longest pause within a body."""
KEEP_ALIVE_SECONDS = 15 * 60
DRAINING_KEEP_ALIVE_SECONDS = 1
"""Closing a connection that is in steady use would race with its next request, so that one's reply closes it."""
LINGER_SECONDS = 10
"""How long a caller that is still sending has to read its last reply."""
QUIET_SECONDS = 24 * 3600
"""The longest that an exchange may pass no byte."""

TOO_MANY = Problem(503, f"Wake refused this connection: it already holds {MAX_CONNECTIONS:,}.")
TOO_QUIET = Problem(504, f"Wake ended this call, because no byte passed for {QUIET_SECONDS // 3600} hours.")


class Incoming:
    """One request. With a `fault` it is the connection's last, and without a `head` nothing of it could be read."""

    __slots__ = ("__weakref__", "chunks", "fault", "head", "is_complete", "is_http_1_0", "keeps_alive", "size")

    def __init__(self, head: Head | None, keeps_alive: bool, is_http_1_0: bool = False) -> None:
        self.head = head
        self.keeps_alive = keeps_alive
        self.is_http_1_0 = is_http_1_0
        self.chunks: list[bytes] = []
        self.size = 0
        self.is_complete = False
        self.fault: Refused | None = None

    @property
    def expects_continue(self) -> bool:
        return self.head is not None and self.head.headers.get(b"expect", b"").lower() == b"100-continue"

    def take_body(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        if self.size >= SMALL_BODY_BYTES:
            _arriving.discard(self)
        return b"".join(chunks)


_arriving: WeakSet[Incoming] = WeakSet()


class RequestReader:
    """Requests join `queue` at the end of their headers. The methods named `on_*` are llhttp's callbacks."""

    def __init__(self) -> None:
        self.queue: deque[Incoming] = deque()
        self.is_finished = False
        self.heard = time.monotonic()
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._fields: Fields = []
        self._current: Incoming | None = None
        self._head_began = self.heard
        self._is_last = False
        self._unplaced = 0

    @property
    def is_mid_request(self) -> bool:
        """Whether the caller may still be sending, and so not yet reading."""
        return self._current is not None

    def feed(self, data: bytes) -> bytes:
        """Returns the bytes that follow a CONNECT."""
        if self.is_finished:
            return b""
        self.heard = time.monotonic()
        self._unplaced += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.is_finished = True
            return data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, Refused) else Unreadable(f"it is not valid HTTP/1.1 ({error})"))
        if self._unplaced > 2 * MAX_HEAD_BYTES:
            self._refuse(_head_too_large())
        return b""

    def check_pace(self, now: float) -> bool:
        """Refuses a request that comes too slowly. Call it only while the connection is being read."""
        if self.is_finished:
            return False
        if self._current is not None and now - self.heard > BODY_SECONDS:
            self._refuse(Unreadable(f"its body paused for more than {BODY_SECONDS} seconds", 408))
        elif self._current is None and self._target and not self.queue and now - self._head_began > HEAD_SECONDS:
            self._refuse(Unreadable(f"its headers took more than {HEAD_SECONDS} seconds", 408))
        return self.is_finished

    def on_url(self, piece: bytes) -> None:
        if not self._target:
            self._head_began = self.heard
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, self._fields
        self._target, self._fields = b"", []
        if self._unplaced > MAX_HEAD_BYTES and len(target) + size_of(fields) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._unplaced = 0
        head = Head(parser.get_method().decode(), target.decode("latin-1"), fields, index(fields))
        version = parser.get_http_version()
        if version not in ("1.1", "1.0"):
            raise Unreadable("Wake speaks HTTP/1.1", 505)
        if head.headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise Unreadable("its only transfer encoding may be chunked")
        self._is_last = version == "1.0" or not parser.should_keep_alive() or parser.should_upgrade()
        self._current = Incoming(head, not self._is_last, version == "1.0")
        self.queue.append(self._current)
        if len(length := head.headers.get(b"content-length", b"")) > 7 and int(length[-20:]) > MAX_BODY_BYTES:
            raise requests.too_large()

    def on_body(self, chunk: bytes) -> None:
        self._unplaced = 0
        if (current := self._current) is not None:
            current.size += len(chunk)
            if current.size > MAX_BODY_BYTES:
                raise requests.too_large()
            current.chunks.append(chunk)
            # Once for each step of that size, however small the chunks are.
            if current.size // SMALL_BODY_BYTES > (current.size - len(chunk)) // SMALL_BODY_BYTES:
                _arriving.add(current)
                if sum(each.size for each in _arriving if each.chunks) > MAX_ARRIVING_BYTES:
                    raise requests.no_room()

    def on_message_complete(self) -> None:
        if self._fields:
            raise Unreadable("it has trailers, which an upstream could take for headers that Wake never saw")
        if (current := self._current) is not None:
            current.is_complete = True
            self.is_finished = self._is_last
        self._current = None

    def _refuse(self, fault: Refused) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        if self._current is None:
            self._current = Incoming(None, keeps_alive=False)
            self.queue.append(self._current)
        self._current.fault, self._current.keeps_alive, self._current.chunks = fault, False, []


def _head_too_large() -> Unreadable:
    return Unreadable(f"its headers are larger than {size_in_words(MAX_HEAD_BYTES)}", 431)
