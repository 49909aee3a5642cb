"""Moves one exchange's bytes between its two connections."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, Protocol

from wake_gateway.core.exchange import Exchange
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.interfaces import Peer
from wake_gateway.core.routes import Outgoing, Site
from wake_gateway.protocols.http import ErrorReply, Fields, Head, Problem, Reply
from wake_gateway.transport import framing, sockets
from wake_gateway.transport.aws.signing import signed
from wake_gateway.transport.inspection import Dropped, Inspection, Inspector
from wake_gateway.transport.pool import Pool
from wake_gateway.transport.request_parser import IncomingRequest
from wake_gateway.transport.upstream import SEPARATE_WRITE_BYTES, Upstream


class CallerConnection(Protocol):
    """The caller's connection, as a relay needs it."""

    gateway: Gateway
    pool: Pool
    inspector: Inspector | None
    transport: asyncio.Transport
    is_full: bool

    def identified(self, name: str) -> None: ...

    def open_tunnel(self, site: Site, fields: Fields) -> None: ...

    def relay_done(self, relay: "Relay") -> None: ...

    def drop(self) -> None: ...


class Relay:
    """Carries one request and its reply. It is the exchange's `Downstream`, and the upstream's `ReplyReader`."""

    __slots__ = (
        *("_body_wait", "_client", "_has_written", "_head", "_incoming", "_inspection", "_is_chunked", "_is_ended"),
        *("_is_inspected", "_is_streaming", "_is_written", "_out", "_peer", "_task", "_transport", "_upstream"),
        *("_ending", "_has_waited", "_whole", "exchange", "moved"),
    )

    def __init__(self, client: CallerConnection, incoming: IncomingRequest, head: Head, peer: Peer, now: float) -> None:
        self.exchange = Exchange(client.gateway, head, peer, self)
        self.moved = now
        self._client = client
        self._transport = transport = client.transport
        self._incoming = incoming
        self._peer = peer
        self._inspection: Inspection | None = None
        if client.inspector is not None and head.method != "CONNECT":
            self._inspection = client.inspector(peer, *map(transport.get_extra_info, ("peername", "sockname")))
        self._upstream: Upstream | None = None
        self._task: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._body_wait: asyncio.Future[None] | None = None
        # What has yet to be written: the head of a stream and its chunks, or else a whole reply.
        self._head: tuple[int, Fields] | None = None
        self._out: list[bytes] = []
        self._whole: Reply | None = None
        self._has_written = self._is_streaming = self._is_chunked = self._is_ended = self._is_written = False
        self._has_waited, self._is_inspected = False, self._inspection is None

    def start(self) -> None:
        # An eager task that never waits, as most don't, is never scheduled.
        task = asyncio.Task(self._guarded(self._run()), loop=asyncio.get_running_loop(), eager_start=True)
        if not task.done():
            self._task = task

    async def _guarded(self, step: Coroutine[Any, Any, None]) -> None:
        try:
            await step
        except Dropped:
            self._client.drop()
        except Exception as error:
            self.exchange.end(error)

    async def _run(self) -> None:
        exchange, incoming, inspection = self.exchange, self._incoming, self._inspection
        # A caller that is turned away at its headers keeps no connection.
        keeps_alive, incoming.keeps_alive = incoming.keeps_alive, False
        if (precedence := self._client.gateway.brake.replica.precedence).is_on:
            await precedence.turn()
        if inspection is not None:
            exchange.head = await inspection.request_head(exchange.head)
        await exchange.open()
        if exchange.is_over or (context := exchange.context) is None:
            return
        self._client.identified(context.caller.name)
        if exchange.head.method == "CONNECT" and self._peer.site is not None:
            exchange.end()
            self._client.open_tunnel(self._peer.site, exchange.head.fields)
            return
        if not self._take_request():
            if incoming.expects_continue:
                self._transport.write(framing.CONTINUE)
            self._body_wait = asyncio.get_running_loop().create_future()
            self._transport.resume_reading()
            await self._body_wait
        incoming.keeps_alive = keeps_alive and incoming.is_complete and incoming.fault is None
        if incoming.fault is not None:
            exchange.end(incoming.fault)
        if inspection is not None and not exchange.is_over and exchange.refusal is None:
            exchange.replace_request(*await inspection.request(context, exchange.request_as_sent()))
        if (outgoing := await exchange.decide()) is not None:
            if sockets.is_loop_busy():
                await asyncio.sleep(0)
            await self._send(outgoing)

    def _take_request(self) -> bool:
        """Hands over what has come of the body, and says whether there is any need to wait for more."""
        incoming = self._incoming
        if incoming.chunks:
            self.exchange.request_data(incoming.take_chunks())
        return incoming.is_complete or incoming.fault is not None or not self.exchange.needs_body

    async def _send(self, outgoing: Outgoing) -> None:
        pool = self._client.pool
        try:
            if self._inspection is not None and (reply := self._inspection.reply) is not None:
                asyncio.get_running_loop().call_soon(self._play, reply)
                return
            if outgoing.route.aws_region is not None:
                outgoing = await signed(outgoing)
            upstream = pool.take(outgoing.route) or await pool.connect(outgoing.route)
            if not self.exchange.may_go_on():
                upstream.drop()
                return
            self._upstream = upstream
            upstream.send(outgoing, self)
        except OSError as error:
            self.reply_failed(sockets.reason_for(error))
        finally:
            self._task = None

    def _play(self, reply: Reply) -> None:
        self._begin_reply(reply.status, reply.fields)
        self.reply_data_received(reply.body)
        self.reply_ended()
        self.flush()

    def request_data_received(self) -> None:
        if self._is_written:
            if not sockets.has_unsent(self._transport):
                self._close()
        elif self._body_wait is not None:
            if not self._body_wait.done() and self._take_request():
                self._body_wait.set_result(None)
        elif not (self._incoming.is_complete or self._incoming.fault):
            # The caller is still unknown, so its body can wait in the kernel.
            self._transport.pause_reading()

    def reply_started(self, status: int, fields: Fields) -> None:
        if status >= 300 and (outgoing := self.exchange.redirected(status, fields)) is not None:
            self._drop_upstream()
            self._run_before_writing(self._send(outgoing))
        else:
            self._begin_reply(status, fields)

    def _begin_reply(self, status: int, fields: Fields) -> None:
        if (passed := self.exchange.reply_head(status, fields)) is not None:
            self._head, self._is_streaming = (status, passed), True
            self._is_chunked = not (self._incoming.is_http_1_0 or framing.has_length(passed))

    def reply_data_received(self, chunk: bytes) -> None:
        if data := self.exchange.reply_data(chunk):
            self._out.append(framing.chunk(data) if self._is_chunked else data)

    def reply_ended(self) -> None:
        if self._upstream is not None:
            self._upstream.resume()
            self._upstream = None
        if self.exchange.end_must_wait:
            # What a stream has said so far goes on meanwhile.
            self._ending = asyncio.get_running_loop().create_task(self._guarded(self._end_reply_when_ready()))
        else:
            self._end_reply()

    async def _end_reply_when_ready(self) -> None:
        await self.exchange.prepare_end()
        self._ending = None
        self._end_reply()
        self.flush()

    def _end_reply(self) -> None:
        if (reply := self.exchange.reply_end()) is None:
            return
        if self._is_streaming:
            self._out.append(self._last_bytes(reply.body))
        else:
            self._whole = reply
        self._is_ended = True

    def reply_failed(self, reason: str) -> None:
        self._upstream = None
        title = self.exchange.context.route.title if self.exchange.context else ""
        self.exchange.end(Problem(502, f"Wake got no complete reply from the upstream of {title}: {reason}."))

    def flush(self) -> None:
        """Writes what is ready, once the writes to the brake's state that it waits for are done."""
        if self.exchange.is_over or self._task is not None or self._is_written:
            return
        if self.exchange.waits or not (self._is_inspected or (self._head or self._whole) is None):
            self.pause()
            self._run_before_writing(self._flush_when_settled())
            return
        if self._whole is not None and not self._has_waited and sockets.is_loop_busy():
            self._has_waited = True
            asyncio.get_running_loop().call_soon(self._flush_if_allowed)
            return
        if out := self._take_output():
            self._has_written = True
            if len(out[-1]) < SEPARATE_WRITE_BYTES:
                self._transport.write(b"".join(out))
            else:
                self._transport.write(b"".join(out[:-1]))
                self._transport.write(memoryview(out[-1]))
            if self._client.is_full:
                self.exchange.note_unsent(self._transport.get_write_buffer_size())
        if self._is_ended and not self.exchange.is_over:
            self._is_written = True
            sockets.when_sent(self._transport, self._close)
        else:
            self.moved = time.monotonic()

    def _flush_if_allowed(self) -> None:
        if self.exchange.may_go_on():
            self.flush()

    def _take_output(self) -> list[bytes]:
        out, self._out = self._out, []
        if (whole := self._whole) is not None:
            self._whole = None
            return list(framing.whole_reply(whole, self.exchange.head.method, closes=self._closes()))
        if self._head is not None:
            (status, fields), self._head = self._head, None
            own = [framing.CHUNKED] * self._is_chunked + [framing.CLOSE] * self._closes()
            out.insert(0, framing.reply_head(status, fields + own))
        return out

    async def _flush_when_settled(self) -> None:
        await self.exchange.settle()
        if (inspection := self._inspection) is not None and not self._is_inspected and not self.exchange.is_over:
            if self._whole is not None:
                self._whole, self._is_inspected = await inspection.whole_reply(self._whole), True
            elif (head := self._head) is not None:
                self._head, self._is_inspected = (head[0], await inspection.stream_head(*head)), True
        self._task = None
        self._flush_if_allowed()
        if not self._client.is_full:
            self.resume()

    def pause(self) -> None:
        if self._upstream is not None:
            self._upstream.pause()

    def resume(self) -> None:
        if self._upstream is not None and self._task is None:
            self._upstream.resume()

    def inject(self, frame: bytes) -> None:
        if self._is_streaming and not self._is_ended:
            self._out.append(framing.chunk(frame) if self._is_chunked else frame)
            self.flush()

    def end(self, error: ErrorReply) -> None:
        self._release(error.reply)
        transport = self._transport
        is_mute = self._has_written and not self._is_written and error.frame is None
        if is_mute or (self._has_written and sockets.has_unsent(transport)):
            self._client.drop()
            return
        if not self._has_written:
            closes = self._closes()
            transport.write(b"".join(framing.whole_reply(error.reply, self.exchange.head.method, closes=closes)))
        elif not self._is_written:
            transport.write(self._last_bytes(error.frame or b""))
        self._is_written = True
        self._client.relay_done(self)

    def abandon(self) -> None:
        """The caller has gone."""
        self._release(None)
        self.exchange.end()

    def _run_before_writing(self, step: Coroutine[Any, Any, None]) -> None:
        """Nothing is written until the step has cleared `_task`."""
        self._task = asyncio.Task(self._guarded(step), loop=asyncio.get_running_loop())

    def _closes(self) -> bool:
        """Decided as the reply's head is written, so that the caller is never surprised."""
        self._incoming.keeps_alive &= not self._client.gateway.is_draining
        return not self._incoming.keeps_alive

    def _last_bytes(self, data: bytes) -> bytes:
        return framing.chunk(data) + framing.LAST_CHUNK if self._is_chunked else data

    def _drop_upstream(self) -> None:
        if (upstream := self._upstream) is not None:
            self._upstream = None
            upstream.drop()

    def _release(self, error: Reply | None) -> None:
        self._out, self._head, self._whole = [], None, None
        self._incoming.chunks.clear()
        self._drop_upstream()
        if self._body_wait is not None and not self._body_wait.done():
            self._body_wait.set_result(None)
        if (inspection := self._inspection) is not None:
            self._inspection, self._is_inspected = None, True
            inspection.ended(None if self._has_written else error, is_complete=self._is_written)

    def _close(self) -> None:
        if self._inspection is not None:
            self._release(None)
        self.exchange.end()
        self._client.relay_done(self)
