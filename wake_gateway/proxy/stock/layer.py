"""mitmproxy's HTTP layer, fenced: it is given only well-framed messages, and reaches no upstream without a verdict."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from mitmproxy.connection import Server
from mitmproxy.proxy import commands, events, layer
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layers import http
from mitmproxy.proxy.layers.http._http1 import Http1Server

from wake_gateway.protocols.http import MAX_BODY_BYTES, Problem, plain_error, without
from wake_gateway.proxy import framing
from wake_gateway.proxy.incoming import Incoming, RequestReader
from wake_gateway.proxy.stock.upstream import Upstream

if TYPE_CHECKING:
    from wake_gateway.proxy.stock.connection import Connection

type Commands = layer.CommandGenerator[None]

UNJUDGED = Problem(500, "Wake refused this call, because it was about to go on without a verdict.")
_BROKEN = Problem(502, "Wake ended this call, because mitmproxy can't read it or its reply.")
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))


@dataclass
class Write(events.Event):
    """Bytes of Wake's own for the caller, sent through whatever TLS and tunnel lie beneath."""

    data: bytes
    closes: bool


class FencedLayer(http.HttpLayer):
    def __init__(self, context: Context, mode: http.HTTPMode, connection: "Connection") -> None:
        super().__init__(context, mode)
        self.reader = RequestReader()
        self.incoming: Incoming | None = None
        self._connection = connection
        self._has_body_gone = False
        self._after_connect = b""
        self._waiting_bytes = 0
        self._upstream: Upstream | None = None
        connection.layer = self

    @property
    def _is_tunnel(self) -> bool:
        return self.mode is http.HTTPMode.regular and self._connection.site is not None

    def _handle_event(self, event: events.Event) -> Commands:
        client = self.context.client
        if self._is_tunnel:
            yield from self._carry_tunnel(event)
            return
        if isinstance(event, events.ConnectionClosed) and event.connection is client and self._connection.is_ended:
            self._connection.close_when_sent()
        elif isinstance(event, Write):
            if event.data:
                yield commands.SendData(client, event.data)
            if event.closes:
                self._connection.close_when_sent()
        try:
            for command in self._react(event):
                if self._may_pass(command):
                    yield command
        except Exception:
            self._connection.fail(_BROKEN)

    def _react(self, event: events.Event) -> Commands:
        if isinstance(event, Write):
            pass
        elif not isinstance(event, events.DataReceived):
            yield from super()._handle_event(event)
        elif event.connection is self.context.client:
            self._after_connect += self.reader.feed(event.data)
            self._waiting_bytes = self._waiting_bytes + len(event.data) if len(self.reader.queue) > 1 else 0
            if self._waiting_bytes > MAX_BODY_BYTES:
                self._connection.drop()
        elif self._upstream is not None and event.connection is self._connection.secured:
            data = self._upstream.rewritten(event.data)
            yield from super()._handle_event(events.DataReceived(event.connection, data)) if data else ()
        yield from self._hand_over()

    def _may_pass(self, command: commands.Command) -> bool:
        connection = self._connection
        if isinstance(command, commands.SendData):
            return connection.may_send(command.connection)
        if isinstance(command, commands.CloseConnection) and command.connection is self.context.client:
            if not connection.is_ended:
                connection.close_when_sent()
            return False
        return True

    def _hand_over(self) -> Commands:
        """Gives mitmproxy one request at a time, written afresh."""
        server = cast(Http1Server, self.connections[self.context.client])
        if self.incoming is not None and self._has_body_gone and server.request is None:
            self.incoming = None
            self.reader.queue.popleft()
            self._connection.reply_written()
        if self._connection.is_ended or not self.reader.queue or self._connection.is_sending:
            return
        incoming = self.reader.queue[0]
        if incoming.head is None:
            self._connection.write_last(framing.whole_reply(plain_error(_fault_of(incoming)), "GET", closes=True))
            return
        data = b""
        if self.incoming is None:
            self.incoming, self._has_body_gone = incoming, incoming.is_complete
            data = self._first_bytes(incoming)
        elif incoming.is_complete and not self._has_body_gone:
            self._has_body_gone = True
            data = framing.chunk(incoming.take_body()) + framing.LAST_CHUNK
        if data:
            yield from super()._handle_event(events.DataReceived(self.context.client, data))
        if incoming.fault is not None:
            self._connection.request_broke()

    def _first_bytes(self, incoming: Incoming) -> bytes:
        head = incoming.head
        assert head is not None
        fields, body = without(head.fields, _FRAMING), incoming.take_body() if incoming.is_complete else b""
        if not incoming.is_complete:
            fields.append(framing.CHUNKED)
        elif body:
            fields.append((b"content-length", b"%d" % len(body)))
        version = "1.0" if incoming.is_http_1_0 else "1.1"
        return framing.head(f"{head.method} {head.target} HTTP/{version}".encode("latin-1"), fields) + body

    def _carry_tunnel(self, event: events.Event) -> Commands:
        if isinstance(event, Write):
            yield from self.event_to_child(next(iter(self.streams.values())), event)
            return
        yield from super()._handle_event(event)
        if early := self._after_connect:
            self._after_connect = b""
            yield from super()._handle_event(events.DataReceived(self.context.client, early))

    def get_connection(self, event: http.GetHttpConnection, *, reuse: bool = True) -> Commands:
        route, exchange = self._connection.cleared_route(), self._connection.exchange
        if route is None or exchange is None:
            self._connection.fail(UNJUDGED)
            return
        # The verdict's own address, whatever a later addon did to the flow. TLS is added once it is connected.
        event.address, event.tls, event.via = (route.address, route.site.port), False, None
        servers = [other for other in self.connections if isinstance(other, Server)]
        upstream = self._upstream
        if upstream is None or not upstream.can_carry(route) or not any(server.connected for server in servers):
            upstream = self._upstream = Upstream(route, self._connection.upstream_failed)
            reuse = False
            for server in servers:
                if server.connected:
                    yield commands.CloseConnection(server)
        # mitmproxy never forgets a closed connection, and would give its error to the next request.
        for server in servers:
            if server.timestamp_end:
                del self.connections[server]
        upstream.expect(exchange.head.method, upstream)
        yield from super().get_connection(event, reuse=reuse)


def _fault_of(incoming: Incoming) -> Problem:
    return incoming.fault.problem if incoming.fault else _BROKEN
