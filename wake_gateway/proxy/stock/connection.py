"""One caller's connection to mitmproxy, and the `Wire` of the exchange that is under way on it."""

import asyncio
import time
from contextlib import suppress
from enum import Enum, auto
from typing import cast

from mitmproxy import http
from mitmproxy.connection import ConnectionState
from mitmproxy.proxy.server import ConnectionHandler

from wake_gateway.core.exchange import Exchange
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.ports import Peer
from wake_gateway.core.routes import Route, Site
from wake_gateway.protocols.http import Ending, Fields, Problem, Reply, plain_error
from wake_gateway.proxy import framing, sockets
from wake_gateway.proxy.incoming import (
    DRAINING_KEEP_ALIVE_SECONDS,
    KEEP_ALIVE_SECONDS,
    LINGER_SECONDS,
    QUIET_SECONDS,
    TOO_QUIET,
    Incoming,
)
from wake_gateway.proxy.stock.layer import UNJUDGED, FencedLayer, Write


class Stage(Enum):
    IN_HOOK = auto()
    """A hook is running that can still set the flow's response, which keeps the connection open."""
    WAITING = auto()
    STREAMING = auto()
    WRITTEN = auto()


class Connection:
    def __init__(self, gateway: Gateway, handler: ConnectionHandler, peer: Peer, *, is_proxy: bool) -> None:
        self.handler = handler
        self.peer = peer
        self.is_proxy = is_proxy
        self.layer: FencedLayer | None = None
        self.site: Site | None = None
        """Where the tunnel leads, once CONNECT has opened one."""
        self.tunnel_fields: Fields = []
        self.exchange: Exchange | None = None
        self.route: Route | None = None
        self.last_route: Route | None = None
        """Outlasts a cut, after which the flow still holds the route's secrets."""
        self.stage = Stage.WAITING
        self.answer: Reply | None = None
        self.secured: object = None
        """The upstream connection whose TLS, if it needs any, is in place."""
        self.has_reply = False
        self.is_reply_judged = False
        self.is_chunked = False
        self.is_ended = False
        self.is_sending = False
        self._gateway = gateway
        self._has_written = False
        self._moved = time.monotonic()
        self._tasks: set[asyncio.Task[None]] = set()
        self._transport = cast(asyncio.StreamWriter, handler.transports[handler.client].writer).transport

    @property
    def incoming(self) -> Incoming | None:
        return self.layer.incoming if self.layer else None

    def begin(self, exchange: Exchange) -> None:
        self.exchange, self.route, self.answer, self.stage = exchange, None, None, Stage.IN_HOOK
        self.has_reply = self.is_reply_judged = self._has_written = False
        self._moved = time.monotonic()

    @property
    def closing_fields(self) -> Fields:
        """mitmproxy closes the connection after a reply that says so."""
        stays = self.incoming is not None and self.incoming.keeps_alive and not self._gateway.is_draining
        return [] if stays else [framing.CLOSE]

    def response_for(self, reply: Reply) -> http.Response:
        now, method = time.time(), self.exchange.head.method if self.exchange else "GET"
        fields = (*framing.whole_fields(reply, method), *self.closing_fields)
        body = b"" if method == "HEAD" else reply.body
        return http.Response(b"HTTP/1.1", reply.status, framing.reason_of(reply), fields, body, None, now, now)

    def cleared_route(self) -> Route | None:
        return self.route if self.exchange is not None and self.exchange.may_go_on() else None

    def may_send(self, to: object) -> bool:
        """Bytes need a mark that a hook sets last, so a hook that fails lets none by."""
        if self.is_ended:
            return False
        to_caller = to is self.handler.client
        if (self.route is not None and not self.is_reply_judged) if to_caller else to is not self.secured:
            self.fail(UNJUDGED)
            return False
        self._moved = time.monotonic()
        self._has_written |= to_caller and self.has_reply
        return True

    def reply_written(self) -> None:
        self.stage, self.is_sending = Stage.WRITTEN, True
        exchange = self.exchange
        sockets.when_sent(self._transport, lambda: self._reply_sent(exchange))

    def end(self, ending: Ending) -> None:
        self.route = None
        if self.stage is Stage.IN_HOOK:
            self.answer = ending.reply
        elif self.stage is Stage.WRITTEN:
            if sockets.has_unsent(self._transport):
                self.drop()
        elif not self._has_written:
            self.end_before_body(ending.reply)
        elif ending.frame is None or self.stage is not Stage.STREAMING or sockets.has_unsent(self._transport):
            self.drop()
        else:
            self.write_last((framing.chunk(ending.frame), framing.LAST_CHUNK) if self.is_chunked else (ending.frame,))

    def end_before_body(self, reply: Reply) -> None:
        self.write_last(framing.whole_reply(reply, self.exchange.head.method if self.exchange else "GET", closes=True))

    def inject(self, frame: bytes) -> None:
        if self.stage is Stage.STREAMING and not self.is_ended:
            self._tell_layer(Write(framing.chunk(frame) if self.is_chunked else frame, closes=False))

    def write_last(self, parts: tuple[bytes, ...]) -> None:
        """From this call on, the layer drops all that mitmproxy sends in either direction."""
        if not self.is_ended:
            self.is_ended = True
            self._drop_upstreams()
            self._tell_layer(Write(b"".join(parts), closes=True))

    def fail(self, problem: Problem) -> None:
        if self.stage is Stage.IN_HOOK:
            self.stage = Stage.WAITING
        if self.exchange is not None and not self.exchange.is_over:
            self.exchange.fail(problem)
        elif self._has_written and self.stage is not Stage.WRITTEN:
            self.drop()
        else:
            self.end_before_body(self.answer or plain_error(problem))

    def upstream_failed(self, reason: str) -> None:
        if self.exchange is not None:
            self.exchange.upstream_failed(reason)

    def mitmproxy_failed(self, reason: str) -> None:
        """mitmproxy is about to answer with a page of its own."""
        if self.route is None:
            self.fail(Problem(400, f"Wake refused this request: {reason}."))
        else:
            self.upstream_failed("connection refused" if "Connect call failed" in reason else reason[:200])

    def request_broke(self) -> None:
        """While a hook is still identifying the caller, it is left to that hook."""
        incoming = self.incoming
        if incoming and incoming.fault and self.stage is not Stage.IN_HOOK and not self.is_ended:
            self.fail(incoming.fault.problem)

    def close_when_sent(self) -> None:
        if not self.is_ended:
            self.is_ended, self.stage = True, Stage.WRITTEN
        # What is queued in this turn of the loop has yet to reach the socket.
        asyncio.get_running_loop().call_soon(sockets.when_sent, self._transport, self._close)

    def drop(self) -> None:
        self.is_ended = True
        self._drop_upstreams()
        sockets.drop(self._transport)
        asyncio.get_running_loop().call_soon(self._hang_up)

    def check_pace(self, now: float) -> None:
        if self.layer is not None and len(self.layer.reader.queue) < 2 and self.layer.reader.check_pace(now):
            self._nudge()
        is_busy = self.exchange is not None and not self.exchange.is_over
        if is_busy and now - self._moved > QUIET_SECONDS:
            self.fail(TOO_QUIET)
        elif not is_busy and now - self._moved > (LINGER_SECONDS if self.is_ended else KEEP_ALIVE_SECONDS):
            self.drop()

    def wind_down(self, now: float) -> bool:
        if self.exchange is not None and not self.exchange.is_over:
            return not self.exchange.only_listens
        if not self.is_ended and now - self._moved > DRAINING_KEEP_ALIVE_SECONDS:
            self.close_when_sent()
        return not self.is_ended

    def _reply_sent(self, exchange: Exchange | None) -> None:
        was_waiting, self.is_sending = self.is_sending, False
        if exchange is not None:
            exchange.close()
        if was_waiting and self.layer is not None and self.layer.reader.queue and self.layer.incoming is None:
            self._nudge()

    def _nudge(self) -> None:
        self._tell_layer(Write(b"", closes=False))

    def _close(self) -> None:
        """Closing on a caller that is still sending would reset the connection, and lose it the reply."""
        if self.exchange is not None:
            self.exchange.close()
        self._moved = time.monotonic()
        can_linger = self.handler.client.state & ConnectionState.CAN_READ and not self._transport.is_closing()
        if can_linger and self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()
                return
        # TLS can't close one way only, so there the caller hangs up, or `check_pace` does.
        if not (can_linger and self.layer is not None and self.layer.reader.is_mid_request):
            self._hang_up()

    def _hang_up(self) -> None:
        if (io := self.handler.transports.get(self.handler.client)) and io.handler:
            self.handler.close_connection(self.handler.client)

    def _drop_upstreams(self) -> None:
        for other, io in self.handler.transports.items():
            if other is not self.handler.client and io.writer is not None:
                sockets.drop(cast(asyncio.StreamWriter, io.writer).transport)

    def _tell_layer(self, event: Write) -> None:
        task = asyncio.create_task(self.handler.server_event(event))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
