"""Moves one exchange's bytes between its two connections."""

import asyncio
import time
from typing import TYPE_CHECKING

from wake_gateway.core.exchange import Exchange
from wake_gateway.protocols.http import Ending, Fields, Head
from wake_gateway.proxy import framing, sockets
from wake_gateway.proxy.incoming import Incoming
from wake_gateway.proxy.upstream import SEPARATE_WRITE_BYTES, Upstream

if TYPE_CHECKING:
    from wake_gateway.proxy.direct.listener import Client


class Relay:
    """The exchange's `Wire`, and the upstream's `ReplyReader`."""

    __slots__ = (
        *("_body_wait", "_client", "_has_written", "_incoming", "_is_chunked", "_is_ended", "_is_streaming", "_out"),
        *("_task", "_transport", "_upstream", "exchange", "is_written", "moved"),
    )

    def __init__(self, client: "Client", incoming: Incoming, head: Head) -> None:
        self.exchange = Exchange(client.listener.gateway, head, client.peer, self)
        self.is_written = False
        self.moved = client.reader.heard
        self._client = client
        self._transport = client.transport
        self._incoming = incoming
        self._upstream: Upstream | None = None
        self._task: asyncio.Task[None] | None = None
        self._body_wait: asyncio.Future[None] | None = None
        self._out: list[bytes] = []
        self._has_written = self._is_streaming = self._is_chunked = self._is_ended = False

    def start(self) -> None:
        # An eager task that never waits, as most don't, is never scheduled.
        task = asyncio.Task(self._run(), loop=self._client.listener.loop, eager_start=True)
        if not task.done():
            self._task = task

    async def _run(self) -> None:
        exchange, incoming, client = self.exchange, self._incoming, self._client
        # A caller that is turned away at its headers keeps no connection.
        keeps_alive, incoming.keeps_alive = incoming.keeps_alive, False
        await exchange.open()
        incoming.keeps_alive = keeps_alive and not exchange.is_over and incoming.fault is None
        if not (incoming.is_complete or incoming.fault or exchange.is_over):
            if incoming.expects_continue:
                self._transport.write(framing.CONTINUE)
            self._body_wait = client.listener.loop.create_future()
            self._transport.resume_reading()
            await self._body_wait
        if incoming.fault is not None:
            exchange.give_up(incoming.fault)
        if (outgoing := await exchange.decide(incoming.take_body())) is None:
            return
        pool = client.listener.pool
        try:
            upstream = pool.take(outgoing.route) or await pool.connect(outgoing.route)
            if not exchange.may_go_on():
                upstream.drop()
                return
            self._upstream = upstream
            upstream.send(outgoing, self)
        except OSError as error:
            exchange.upstream_failed(sockets.reason_for(error))
        except Exception as error:
            exchange.give_up(error)
        finally:
            self._task = None

    def request_went_on(self) -> None:
        incoming = self._incoming
        if self.is_written:
            if not sockets.has_unsent(self._transport):
                self._close()
        elif incoming.is_complete or incoming.fault:
            if self._body_wait is not None and not self._body_wait.done():
                self._body_wait.set_result(None)
        elif self._body_wait is None:
            # The caller is still unknown, so its body can wait in the kernel.
            self._transport.pause_reading()

    def reply_began(self, status: int, fields: Fields) -> None:
        if (passed := self.exchange.reply_head(status, fields)) is None:
            return
        self._is_streaming = True
        self._is_chunked = not (self._incoming.is_http_1_0 or framing.has_length(passed))
        own = ([framing.CHUNKED] if self._is_chunked else []) + ([framing.CLOSE] if self._closes() else [])
        self._out.append(framing.reply_head(status, passed + own))

    def reply_went_on(self, chunk: bytes) -> None:
        if data := self.exchange.reply_data(chunk):
            self._out.append(framing.chunk(data) if self._is_chunked else data)

    def reply_ended(self) -> None:
        self.resume()
        self._upstream = None
        if self.exchange.end_is_costly:
            self._task = asyncio.Task(self._end_in_turn(), loop=self._client.listener.loop)
        else:
            self._end_reply()

    async def _end_in_turn(self) -> None:
        await self.exchange.take_turn()
        self._task = None
        self._end_reply()
        self.flush()

    def _end_reply(self) -> None:
        if (reply := self.exchange.reply_end()) is None:
            return
        if self._is_streaming:
            self._out.append(self._last_bytes(reply.body))
        else:
            self._out += framing.whole_reply(reply, self.exchange.head.method, closes=self._closes())
        self._is_ended = True

    def reply_broke(self, reason: str) -> None:
        self._upstream = None
        self.exchange.upstream_failed(reason)

    def flush(self) -> None:
        if self.exchange.is_over or self._task is not None:
            return
        if self.exchange.waits:
            self.pause()
            self._task = asyncio.Task(self._flush_when_settled(), loop=self._client.listener.loop)
            return
        if out := self._out:
            self._out, self._has_written = [], True
            if len(out[-1]) < SEPARATE_WRITE_BYTES:
                self._transport.write(b"".join(out))
            else:
                self._transport.write(b"".join(out[:-1]))
                self._transport.write(memoryview(out[-1]))
        if self._is_ended:
            self.is_written = True
            sockets.when_sent(self._transport, self._close)
        else:
            self.moved = time.monotonic()

    async def _flush_when_settled(self) -> None:
        await self.exchange.settle()
        self._task = None
        if self.exchange.may_go_on():
            self.flush()
        if not self._client.is_full:
            self.resume()

    def pause(self) -> None:
        if self._upstream is not None:
            self._upstream.transport.pause_reading()

    def resume(self) -> None:
        if self._upstream is not None and (self._task is None or self._is_ended):
            self._upstream.transport.resume_reading()

    def inject(self, frame: bytes) -> None:
        if self._is_streaming and not self._is_ended:
            self._out.append(framing.chunk(frame) if self._is_chunked else frame)
            self.flush()

    def end(self, ending: Ending) -> None:
        self._let_go()
        transport = self._transport
        is_mute = self._has_written and not self.is_written and ending.frame is None
        if is_mute or (self._has_written and sockets.has_unsent(transport)):
            self._client.drop()
            return
        if not self._has_written:
            closes = self._closes()
            transport.write(b"".join(framing.whole_reply(ending.reply, self.exchange.head.method, closes=closes)))
        elif not self.is_written:
            transport.write(self._last_bytes(ending.frame or b""))
        self.is_written = True
        self._client.relay_done(self)

    def abandon(self) -> None:
        """The caller has gone."""
        self._let_go()
        self.exchange.close()

    def _closes(self) -> bool:
        """Decided as the reply's head is written, so that the caller is never surprised."""
        self._incoming.keeps_alive &= not self._client.listener.gateway.is_draining
        return not self._incoming.keeps_alive

    def _last_bytes(self, data: bytes) -> bytes:
        return framing.chunk(data) + framing.LAST_CHUNK if self._is_chunked else data

    def _let_go(self) -> None:
        self._out = []
        self._incoming.chunks.clear()
        if self._upstream is not None:
            self._upstream.drop()
            self._upstream = None
        if self._body_wait is not None and not self._body_wait.done():
            self._body_wait.set_result(None)

    def _close(self) -> None:
        self.exchange.close()
        self._client.relay_done(self)
