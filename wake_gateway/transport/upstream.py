"""Where an admitted request goes, and the usual such place: a connection to an HTTP server."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from wake_gateway.core.routes import Outgoing
from wake_gateway.transport import framing, sockets
from wake_gateway.transport.response_parser import ReplyReader, ResponseParser

SEPARATE_WRITE_BYTES = 64 << 10


class Upstream(Protocol):
    """Takes one request at a time, and never sends one twice."""

    def send(self, outgoing: Outgoing, reader: ReplyReader) -> None: ...

    def pause(self) -> None:
        """Stops giving the reader the reply, until `resume`."""

    def resume(self) -> None: ...

    def drop(self) -> None:
        """Abandons the request. The reader hears no more."""


class HttpUpstream(ResponseParser, asyncio.Protocol):
    """One HTTP/1.1 connection."""

    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["HttpUpstream"], None]) -> None:
        super().__init__()
        self.idle_since = self.closed_at = 0.0
        self._on_idle = on_idle

    def send(self, outgoing: Outgoing, reader: ReplyReader) -> None:
        """One system call for a small request, and no copy of a large one."""
        self.expect(outgoing.method, reader)
        head, body = framing.request_head(outgoing), outgoing.body
        if len(body) < SEPARATE_WRITE_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.write(head)
            self.transport.write(memoryview(body))

    def pause(self) -> None:
        self.transport.pause_reading()

    def resume(self) -> None:
        self.transport.resume_reading()

    def drop(self) -> None:
        super().drop()
        self.closed_at = self.closed_at or time.monotonic()
        sockets.drop(self.transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader is None:
            self.drop()
            return
        self.feed(data)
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
        self.is_usable, self.closed_at = False, self.closed_at or time.monotonic()
        # llhttp's parser refers back to this, and the pair should not have to wait for the garbage collector.
        self._parser = httptools.HttpResponseParser(None)
        if (reader := self._reader) is None:
            return
        if self._has_begun and self._ends_at_close and exc is None:
            self.on_message_complete()
            reader.flush()
        else:
            self._break(sockets.reason_for(exc) if exc else "it closed the connection")
