"""Reads callers' requests with llhttp, strictly and within limits."""

import time
from collections import deque
from itertools import islice

import httptools

from wake_gateway.core import request_checks
from wake_gateway.protocols.http import (
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
    Fields,
    Head,
    Refused,
    Unreadable,
    index,
    size_in_words,
    size_of,
    without,
)
from wake_gateway.transport import framing

HEAD_SECONDS = 30
BODY_SECONDS = 60
"""The longest pause within a body."""
MAX_FIELDS = 1000
FREE_CHUNKS, MIN_MEAN_CHUNK_BYTES = 16_384, 64
"""Each chunk costs as much to read as a kilobyte does, so a body may have only so many tiny ones."""
_REQUEST_BYTES = 1 << 10
_UPGRADE_HEADERS = frozenset((b"upgrade", b"http2-settings"))


class IncomingRequest:
    """One request. With a `fault` it is the connection's last, and without a `head` nothing of it could be read."""

    __slots__ = ("chunks", "count", "fault", "head", "is_complete", "is_http_1_0", "keeps_alive", "size")

    def __init__(self, head: Head | None, keeps_alive: bool, is_http_1_0: bool = False) -> None:
        self.head = head
        self.keeps_alive = keeps_alive
        self.is_http_1_0 = is_http_1_0
        self.chunks: list[bytes] = []
        self.size = self.count = 0
        self.is_complete = False
        self.fault: Refused | None = None

    @property
    def expects_continue(self) -> bool:
        return self.head is not None and self.head.headers.get(b"expect", b"").lower() == b"100-continue"

    def take_chunks(self) -> bytes:
        chunks, self.chunks = self.chunks, []
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)


class RequestParser:
    """Requests join `queue` at the end of their headers. The methods named `on_*` are llhttp's callbacks."""

    def __init__(self) -> None:
        self.queue: deque[IncomingRequest] = deque()
        self.after_connect = b""
        """The bytes that followed a CONNECT."""
        self.is_finished = False
        self.heard = time.monotonic()
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._fields: Fields = []
        self._current: IncomingRequest | None = None
        self._head_began = self.heard
        self._has_had_head = self._is_last = self._is_tunnel = False
        self._without_upgrade = b""
        self._pending_bytes = 0

    @property
    def is_mid_request(self) -> bool:
        """Whether the caller may still be sending, and so not yet reading."""
        return self._current is not None

    @property
    def size(self) -> int:
        """About how much memory it holds that no exchange has taken."""
        if len(self.queue) < 2:
            return self._pending_bytes
        return self._pending_bytes + sum(_REQUEST_BYTES + each.size for each in islice(self.queue, 1, None))

    def feed(self, data: bytes) -> None:
        if self.is_finished:
            self.after_connect += data if self._is_tunnel else b""
            return
        self.heard = time.monotonic()
        while data:
            data = self._parse(data)
        if self._pending_bytes > 2 * MAX_HEAD_BYTES:
            self._refuse(_head_too_large())

    def close(self) -> None:
        """llhttp's parser refers back to this one, and the pair should not have to wait for the garbage collector."""
        self.is_finished, self._parser = True, httptools.HttpRequestParser(None)

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed again."""
        self._pending_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest, again, self._without_upgrade = data[upgrade.args[0] :], self._without_upgrade, b""
            if again:
                self._parser, self._pending_bytes = httptools.HttpRequestParser(self), 0
                return again + rest
            self.is_finished, self.after_connect = True, rest if self._is_tunnel else b""
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause if isinstance(cause, Refused) else Unreadable(f"it is not valid HTTP/1.1 ({error})"))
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
        # The first request's time runs from the connection's start.
        if not self._target and self._has_had_head:
            self._head_began = self.heard
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip()))
        if len(self._fields) > MAX_FIELDS:
            raise Unreadable(f"it has more than {MAX_FIELDS:,} headers", 431)

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, self._fields
        self._target, self._fields, self._has_had_head = b"", [], True
        if self._pending_bytes > MAX_HEAD_BYTES and len(target) + size_of(fields) > MAX_HEAD_BYTES:
            raise _head_too_large()
        self._pending_bytes = 0
        head = Head(parser.get_method().decode(), target.decode("latin-1"), fields, index(fields))
        version = parser.get_http_version()
        if version not in ("1.1", "1.0"):
            raise Unreadable("Wake speaks HTTP/1.1", 505)
        if head.headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise Unreadable("its only transfer encoding may be chunked")
        self._is_tunnel = head.method == "CONNECT"
        if parser.should_upgrade() and not (self._is_tunnel or request_checks.asks_for_websocket(head)):
            # A server may ignore an offer such as h2c. llhttp would skip the body, so it gets the request without one.
            first_line = b"%b %b HTTP/%b" % (parser.get_method(), target, version.encode())
            self._without_upgrade = framing.head(first_line, without(fields, _UPGRADE_HEADERS))
            return
        self._is_last = version == "1.0" or not parser.should_keep_alive() or parser.should_upgrade()
        self._current = IncomingRequest(head, not self._is_last, version == "1.0")
        self.queue.append(self._current)
        if len(length := head.headers.get(b"content-length", b"")) > 7 and int(length[-20:]) > MAX_BODY_BYTES:
            raise request_checks.too_large()

    def on_body(self, chunk: bytes) -> None:
        self._pending_bytes = 0
        if (current := self._current) is not None:
            current.size += len(chunk)
            if current.size > MAX_BODY_BYTES:
                raise request_checks.too_large()
            current.chunks.append(chunk)
            current.count += 1
            if current.count > FREE_CHUNKS and current.size < current.count * MIN_MEAN_CHUNK_BYTES:
                raise Unreadable(f"its body comes in more than {FREE_CHUNKS:,} tiny chunks")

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
            self._current = IncomingRequest(None, keeps_alive=False)
            self.queue.append(self._current)
        self._current.fault, self._current.keeps_alive, self._current.chunks = fault, False, []


def _head_too_large() -> Unreadable:
    return Unreadable(f"its headers are larger than {size_in_words(MAX_HEAD_BYTES)}", 431)
