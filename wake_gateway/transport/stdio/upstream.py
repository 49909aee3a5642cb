"""One HTTP request to a stdio route, whose reply the gateway writes as an MCP server on HTTP would."""

import asyncio
from collections.abc import Callable
from typing import Protocol

import msgspec

from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols import jsonrpc, sse
from wake_gateway.protocols.http import JSON_TYPE, Fields, Problem
from wake_gateway.transport.response_parser import ReplyReader

_STREAM_FIELDS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

type _Piece = tuple[int, Fields, bytes, bool]
"""A status, or 0 once the head has gone. Then the head's fields, some of the body, and whether that is its end."""


class Source(Protocol):
    """What feeds a reply."""

    def set_paused(self, reply: "StdioUpstream", is_paused: bool) -> None: ...

    def abandon(self, reply: "StdioUpstream") -> None: ...


class StdioUpstream:
    """An `Upstream`. Its reply is one JSON body, unless the server has something else to say before it answers."""

    __slots__ = (
        *("_answers", "_early", "_is_paused", "_is_streaming", "_reader", "_serve"),
        *("awaited", "fields", "is_batch", "source"),
    )

    def __init__(self, serve: Callable[[Outgoing, "StdioUpstream"], None]) -> None:
        self.source: Source | None = None
        self.fields: Fields = []
        self.awaited = 0
        """How many answers are still to come."""
        self.is_batch = False
        self._serve = serve
        self._reader: ReplyReader | None = None
        self._answers: list[bytes] = []
        self._early: list[_Piece] | None = []
        self._is_streaming = self._is_paused = False

    def send(self, outgoing: Outgoing, reader: ReplyReader) -> None:
        """A reader expects nothing before this has returned, so a reply that is ready at once waits a turn."""
        self._reader = reader
        self._serve(outgoing, self)
        if self._early:
            asyncio.get_running_loop().call_soon(self._hand_over_early)
        else:
            self._early = None

    def pause(self) -> None:
        if self.source is not None and not self._is_paused:
            self._is_paused = True
            self.source.set_paused(self, True)

    def resume(self) -> None:
        if self.source is not None and self._is_paused:
            self._is_paused = False
            self.source.set_paused(self, False)

    def drop(self) -> None:
        self.resume()
        source, self.source, self._reader = self.source, None, None
        if source is not None:
            source.abandon(self)

    def event(self, message: bytes, name: bytes = b"message") -> None:
        self.open_stream()
        self._give(0, [], sse.frame(message, name), False)

    def open_stream(self) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            answers, self._answers = self._answers, []
            self._give(200, _STREAM_FIELDS + self.fields, b"".join(sse.frame(a, b"message") for a in answers), False)

    def answer(self, message: bytes | None, status: int = 200) -> None:
        """None stands for a call that was cancelled, and so has no answer."""
        self.awaited -= 1
        if message is None:
            self.open_stream()
        if self._is_streaming:
            self._give(0, [], sse.frame(message, b"message") if message else b"", not self.awaited)
        elif message is not None and not self.is_batch:
            self._give(status, [JSON_TYPE, *self.fields], message, True)
        elif message is not None:
            self._answers.append(message)
            if not self.awaited:
                self._give(200, [JSON_TYPE, *self.fields], b"[%b]" % b",".join(self._answers), True)

    def end(self, status: int = 200) -> None:
        """With nothing more in its body."""
        self._give(0 if self._is_streaming else status, [], b"", True)

    def refuse(self, problem: Problem, request_id: jsonrpc.Id | None = None) -> None:
        self._give(problem.status, [JSON_TYPE], msgspec.json.encode(jsonrpc.error_for(request_id, problem)), True)

    def _give(self, status: int, fields: Fields, data: bytes, is_last: bool) -> None:
        if is_last:
            self.resume()
            self.source = None
        if self._early is not None:
            self._early.append((status, fields, data, is_last))
        elif (reader := self._reader) is not None:
            if status:
                reader.reply_started(status, [*fields, (b"content-length", b"%d" % len(data))] if is_last else fields)
            if data and self._reader is not None:
                reader.reply_data_received(data)
            if is_last and self._reader is not None:
                self._reader = None
                reader.reply_ended()
            reader.flush()

    def _hand_over_early(self) -> None:
        early, self._early = self._early or [], None
        for piece in early:
            self._give(*piece)
