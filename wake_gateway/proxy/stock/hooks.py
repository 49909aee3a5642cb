"""mitmproxy's hooks, turned into the steps of an exchange."""

import asyncio
import ssl
from collections.abc import Callable
from typing import cast

from mitmproxy import connection as mitm_connection
from mitmproxy import http
from mitmproxy.net.tls import starts_like_tls_record
from mitmproxy.proxy import layer, layers, server_hooks
from mitmproxy.proxy.layers.http import HTTPMode
from mitmproxy.proxy.mode_specs import RegularMode

from wake_gateway.core.exchange import Exchange
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.ports import Peer
from wake_gateway.core.routes import Site
from wake_gateway.identity.tls import peer_chain
from wake_gateway.protocols.http import Head, Reply, index, without
from wake_gateway.proxy import framing, host, sockets
from wake_gateway.proxy.incoming import HEAD_SECONDS, MAX_CONNECTIONS
from wake_gateway.proxy.pool import CONNECT_SECONDS, Pool
from wake_gateway.proxy.stock.connection import Connection, Stage
from wake_gateway.proxy.stock.layer import FencedLayer

# A stream's callback can't await, so a write to a shared state in mid-stream holds up the loop, this long at most.
SETTLE_SECONDS = 2

_PROXY_AUTHORIZATION = b"proxy-authorization"
_CREDENTIALS = frozenset((_PROXY_AUTHORIZATION, b"authorization", b"x-api-key", b"dpop"))


class Hooks:
    """A hook that raises sets no verdict, and the fenced layer then refuses the call."""

    name = "wake-hooks"

    def __init__(self, gateway: Gateway, pool: Pool, tls_for: Callable[[bool], ssl.SSLContext | None]) -> None:
        self._gateway = gateway
        self._pool = pool
        self._tls_for = tls_for
        self._connections: dict[str, Connection] = {}

    def check_pace(self, now: float) -> None:
        for connection in list(self._connections.values()):
            connection.check_pace(now)

    def wind_down(self, now: float) -> int:
        return sum(connection.wind_down(now) for connection in list(self._connections.values()))

    async def client_connected(self, client: mitm_connection.Client) -> None:
        """TLS is the standard library's, as on every other port, and mitmproxy sees what is inside it."""
        earlier, client.error = client.error, "refused by Wake"
        if earlier or len(self._connections) >= MAX_CONNECTIONS:
            return
        handler = host.handler_of(client)
        writer = cast(asyncio.StreamWriter, handler.transports[client].writer)
        is_proxy = isinstance(client.proxy_mode, RegularMode)
        if (tls := self._tls_for(is_proxy)) is not None:
            try:
                await writer.start_tls(tls, ssl_handshake_timeout=HEAD_SECONDS)
            except OSError:
                return
        peer = Peer(tls is not None, peer_chain(writer.get_extra_info("ssl_object")))
        self._connections[client.id] = Connection(self._gateway, handler, peer, is_proxy=is_proxy)
        client.error = None

    def client_disconnected(self, client: mitm_connection.Client) -> None:
        if (connection := self._connections.pop(client.id, None)) is not None:
            connection.is_ended = True
            if connection.incoming is not None:
                connection.incoming.take_body()
            if connection.exchange is not None:
                connection.exchange.close()

    def next_layer(self, choice: layer.NextLayer) -> None:
        """Whatever arrives is read as HTTP/1.1. mitmproxy's own choice would let other traffic past every hook."""
        context, connection = choice.context, self._connections[choice.context.client.id]
        if connection.site is None:
            mode = HTTPMode.regular if connection.is_proxy else HTTPMode.transparent
            choice.layer = FencedLayer(context, mode, connection)
            return
        first = choice.data_client()
        tls = layers.ClientTLSLayer(context) if first[:1] == b"\x16" or starts_like_tls_record(first) else None
        connection.site = Site("https" if tls else "http", connection.site.host, connection.site.port)
        choice.layer = FencedLayer(context, HTTPMode.transparent, connection)
        if tls is not None:
            tls.child_layer, choice.layer = choice.layer, tls

    async def http_connect(self, flow: http.HTTPFlow) -> None:
        flow.response = http.Response.make(500)
        connection, request = self._connections[flow.client_conn.id], flow.request
        site = Site("https", request.host.lower().rstrip("."), request.port)
        is_proxied = connection.is_proxy and connection.site is None
        exchange = await self._open(connection, flow, "/", site if is_proxied else None)
        if connection.answer is not None:
            connection.end_before_body(connection.answer)
            return
        exchange.close()
        fields = exchange.head.fields
        connection.tunnel_fields = [field for field in fields if field[0].lower() == _PROXY_AUTHORIZATION]
        connection.site, flow.response = site, None

    async def requestheaders(self, flow: http.HTTPFlow) -> None:
        connection, request = self._connections[flow.client_conn.id], flow.request
        site = connection.site
        if connection.is_proxy and site is None:
            site = Site(request.scheme, request.host.lower().rstrip("."), request.port)
        incoming = connection.incoming
        if incoming is None or incoming.head is None:
            return
        # Only a proxy is sent whole URLs.
        is_own_form = site is not None or incoming.head.target.startswith("/")
        await self._open(
            connection, flow, request.data.path.decode("latin-1") if is_own_form else incoming.head.target, site
        )
        connection.stage = Stage.WAITING
        if connection.answer is not None:
            connection.end_before_body(connection.answer)
        connection.request_broke()

    async def request(self, flow: http.HTTPFlow) -> None:
        connection, request = self._connections[flow.client_conn.id], flow.request
        if (exchange := connection.exchange) is None:
            return
        connection.stage = Stage.IN_HOOK
        outgoing = await exchange.decide(request.raw_content or b"")
        connection.stage = Stage.WAITING
        if connection.answer is not None:
            flow.response = connection.response_for(connection.answer)
        elif outgoing is not None and flow.response is None:
            site = outgoing.route.site
            request.data.scheme, request.data.host, request.data.port = site.scheme.encode(), site.host, site.port
            request.data.http_version, request.data.authority = b"HTTP/1.1", b""
            request.data.path, request.data.content = outgoing.target.encode(), outgoing.body
            request.headers = http.Headers(framing.request_fields(outgoing))
            connection.route = connection.last_route = outgoing.route

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        connection = self._connections.get(data.client.id)
        if connection is None or connection.cleared_route() is None:
            data.server.error = "refused by Wake"
            return

        def give_up_if_waiting() -> None:
            if data.server.timestamp_tcp_setup is None and not data.server.error:
                connection.upstream_failed(sockets.reason_for(TimeoutError()))

        asyncio.get_running_loop().call_later(CONNECT_SECONDS, give_up_if_waiting)

    async def server_connected(self, data: server_hooks.ServerConnectionHookData) -> None:
        connection = self._connections[data.client.id]
        writer = cast(asyncio.StreamWriter, connection.handler.transports[data.server].writer)
        plain = writer.transport
        try:
            if (route := connection.cleared_route()) is None:
                plain.abort()
            elif (tls := self._pool.context_for(route)) is not None:
                await writer.start_tls(tls, server_hostname=route.site.host, ssl_handshake_timeout=CONNECT_SECONDS)
            connection.secured = data.server
        except Exception as error:
            plain.abort()
            connection.upstream_failed(sockets.reason_for(error))

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        connection, response = self._connections[flow.client_conn.id], flow.response
        exchange = connection.exchange
        _forget_credentials(flow, connection)
        connection.has_reply = True
        if exchange is None or response is None:
            return
        fields = exchange.reply_head(response.status_code, list(response.headers.fields))
        if fields is None:
            return
        is_old = connection.incoming is not None and connection.incoming.is_http_1_0
        connection.stage, connection.is_chunked = Stage.STREAMING, not (is_old or framing.has_length(fields))
        response.data.http_version = b"HTTP/1.1"
        response.headers = http.Headers(fields + [framing.CHUNKED] * connection.is_chunked + connection.closing_fields)
        response.stream = lambda chunk: _stream(exchange, chunk)
        connection.is_reply_judged = True

    async def response(self, flow: http.HTTPFlow) -> None:
        connection, response = self._connections[flow.client_conn.id], flow.response
        exchange = connection.exchange
        if exchange is None or response is None or exchange.is_over or response.stream:
            return
        connection.stage = Stage.IN_HOOK
        exchange.reply_data(response.raw_content or b"")
        if exchange.end_is_costly:
            await exchange.take_turn()
        reply = exchange.reply_end()
        await exchange.settle()
        connection.stage = Stage.WAITING
        flow.response = connection.response_for(connection.answer or reply or Reply(500, []))
        connection.is_reply_judged = reply is not None

    def error(self, flow: http.HTTPFlow) -> None:
        if (connection := self._connections.get(flow.client_conn.id)) is None:
            return
        _forget_credentials(flow, connection)
        if flow.client_conn.state & mitm_connection.ConnectionState.CAN_READ and not connection.is_ended:
            reason = flow.error.msg if flow.error else "it closed the connection"
            connection.mitmproxy_failed(reason)
        elif connection.exchange is not None:
            connection.exchange.close()

    async def _open(self, connection: Connection, flow: http.HTTPFlow, target: str, site: Site | None) -> Exchange:
        request, peer = flow.request, connection.peer
        fields = list(request.headers.fields)
        if connection.tunnel_fields:
            fields = without(fields, frozenset((_PROXY_AUTHORIZATION,))) + connection.tunnel_fields
        if site is not None:
            peer = Peer(peer.is_tls, peer.chain, site, flow.client_conn.sni)
        head = Head(request.data.method.decode("latin-1"), target, fields, index(fields))
        exchange = Exchange(self._gateway, head, peer, connection)
        connection.begin(exchange)
        _forget_credentials(flow, connection)
        await exchange.open()
        return exchange


def _stream(exchange: Exchange, chunk: bytes) -> list[bytes]:
    """mitmproxy marks the end with an empty chunk, and would take an empty one from us for the end too."""
    data = exchange.reply_data(chunk) if chunk else (exchange.reply_end() or Reply(0, [])).body
    if exchange.waits:
        exchange.settle_blocking(SETTLE_SECONDS)
    return [data] if data and not exchange.is_over else []


def _forget_credentials(flow: http.HTTPFlow, connection: Connection) -> None:
    """Other addons see the flow, and `-w` saves it."""
    route = connection.last_route
    added = frozenset(name for name, _ in route.fields[1:]) if route else frozenset()
    if route and route.query:
        flow.request.data.path = flow.request.data.path.replace(b"?" + route.query.encode(), b"?", 1)
    flow.request.headers = http.Headers(without(flow.request.headers.fields, _CREDENTIALS | added))
