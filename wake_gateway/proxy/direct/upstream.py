"""One connection to an upstream. It carries one request at a time, and never sends one twice."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols.http import MAX_HEAD_BYTES, Fields, size_in_words
from wake_gateway.proxy import framing, sockets

SEPARATE_WRITE_BYTES = 64 << 10


class ReplyReader(Protocol):
    def reply_began(self, status: int, fields: Fields) -> None: ...

    def reply_went_on(self, chunk: bytes) -> None: ...

    def reply_ended(self) -> None: ...

    def reply_broke(self, reason: str) -> None: ...

    def flush(self) -> None:
        """All that one read brought has been handed over."""


class Upstream(asyncio.Protocol):
    """The methods named `on_*` are llhttp's callbacks."""

    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["Upstream"], None]) -> None:
        self.idle_since = 0.0
        self.is_usable = True
        self._on_idle = on_idle
        self._parser = httptools.HttpResponseParser(self)
        self._reader: ReplyReader | None = None
        self._fields: Fields = []
        self._is_head = False
        self._has_begun = False
        self._ends_at_close = False
        self._unplaced = 0

    def send(self, outgoing: Outgoing, reader: ReplyReader) -> None:
        self._reader, self._is_head, self._has_begun = reader, outgoing.method == "HEAD", False
        write_parts(self.transport, framing.request_head(outgoing), outgoing.body)

    def drop(self) -> None:
        self._reader, self.is_usable = None, False
        sockets.drop(self.transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader is None:
            self.drop()
            return
        self._unplaced += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break(f"its reply is not valid HTTP/1.1 ({error})")
        if self._unplaced > 2 * MAX_HEAD_BYTES:
            self._break(f"its headers are larger than {size_in_words(MAX_HEAD_BYTES)}")
        if self._reader is None:
            if self.is_usable and not self.transport.get_write_buffer_size():
                self.idle_since = time.monotonic()
                self._on_idle(self)
            else:
                self.drop()
        reader.flush()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_usable = False
        if (reader := self._reader) is None:
            return
        if self._has_begun and self._ends_at_close and exc is None:
            self.on_message_complete()
            reader.flush()
        else:
            self._break(sockets.reason_for(exc) if exc else "it closed the connection")

    def on_message_begin(self) -> None:
        self._fields = []
        if self._reader is None:
            # Bytes that nobody asked for would pass for the next caller's reply.
            self.is_usable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip()))

    def on_headers_complete(self) -> None:
        self._unplaced = 0
        status = self._parser.get_status_code()
        if self._reader is None or (100 <= status < 200 and status != 101):
            return
        fields, self._fields, self._has_begun = self._fields, [], True
        self._ends_at_close = False
        # llhttp can't be told that a reply to HEAD has no body.
        if self._is_head or not self._parser.should_keep_alive():
            self.is_usable = False
            self._ends_at_close = not any(
                name.lower() in (b"content-length", b"transfer-encoding") for name, _ in fields
            )
        self._reader.reply_began(status, fields)
        if self._is_head:
            self.on_message_complete()

    def on_body(self, chunk: bytes) -> None:
        self._unplaced = 0
        if self._reader is not None:
            self._reader.reply_went_on(chunk)

    def on_message_complete(self) -> None:
        if self._has_begun and (reader := self._reader) is not None:
            self._reader = None
            reader.reply_ended()

    def _break(self, reason: str) -> None:
        reader = self._reader
        self.drop()
        if reader is not None:
            reader.flush()
            reader.reply_broke(reason)


def write_parts(transport: asyncio.WriteTransport, head: bytes, body: bytes) -> None:
    """One system call for a small message, and no copy of a large one."""
    if len(body) < SEPARATE_WRITE_BYTES:
        transport.write(head + body)
    else:
        transport.write(head)
        transport.write(memoryview(body))
