"""One caller's connection: its TLS, its tunnel if it asked for one, its requests in turn, and its end."""

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar, cast

import msgspec

from wake_gateway.core.gateway import Gateway
from wake_gateway.core.interfaces import Peer
from wake_gateway.core.limits.shares import UNCOUNTED_BYTES, NoRoom, Reservation, agent_of
from wake_gateway.core.routes import Site
from wake_gateway.identity.svids.tls import peer_chain
from wake_gateway.protocols.http import MAX_BODY_BYTES, Fields, Head, Problem, Refused, plain_error
from wake_gateway.transport import forward_proxy, framing, sockets
from wake_gateway.transport.inspection import Inspector
from wake_gateway.transport.pool import Pool
from wake_gateway.transport.relay import Relay
from wake_gateway.transport.request_parser import HEAD_SECONDS, IncomingRequest, RequestParser
from wake_gateway.transport.tls import start_server_tls

KEEP_ALIVE_SECONDS = 15 * 60
DRAINING_KEEP_ALIVE_SECONDS = 1
"""Closing a connection that is in steady use would race with its next request, so that one's reply closes it."""
LINGER_SECONDS = 10
"""How long a caller that has stopped sending has to read its last reply."""
DISCARD_SECONDS = 0.002
"""The pause after each read of a refused body, times the number of connections that are sending one."""
QUIET_SECONDS = 24 * 3600
"""The longest that an exchange may pass no byte."""

TOO_MANY = Problem(503, "Wake refused this connection: it holds as many as it can.")
TOO_QUIET = Problem(504, f"Wake ended this call, because no byte passed for {QUIET_SECONDS // 3600} hours.")
_TLS_HANDSHAKE = b"\x16"


class PortContext(msgspec.Struct, frozen=True):
    """What the connections to one port share."""

    gateway: Gateway
    pool: Pool
    inspector: Inspector | None
    tls: ssl.SSLContext | None
    tunnel_tls: Callable[[str], ssl.SSLContext] | None
    admit: Callable[["Connection"], bool]
    forget: Callable[["Connection"], None]
    add_credential: Callable[[Head], Head] | None = None
    """For a port inside a sandbox, whose callers hold no credential."""


class Connection(asyncio.Protocol):
    """Reads requests, and gives each in turn to a `Relay`."""

    transport: asyncio.Transport
    _discarding: ClassVar[int] = 0

    def __init__(self, port: PortContext) -> None:
        self.gateway, self.pool, self.inspector = port.gateway, port.pool, port.inspector
        self.agent: str | None = None
        """Who was last identified on it."""
        self.is_full = False
        self._port = port
        self._parser = RequestParser()
        self.opened = self._parser.heard
        self._peer: Peer | None = None
        self._tunnel: forward_proxy.Tunnel | None = None
        self._relay: Relay | None = None
        self._closing_since: float | None = None
        self._has_room = True
        self._discarded, self._is_holding = 0, False
        self._memory = Reservation(port.gateway.shares)

    @property
    def has_call(self) -> bool:
        return self._relay is not None and self._relay.exchange.refusal is None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Called when it is accepted, and again after each TLS handshake."""
        self.transport, tls = cast(asyncio.Transport, transport), transport.get_extra_info("ssl_object")
        if self._tunnel is not None:
            self._tunnel.server_name = forward_proxy.server_name_of(tls)
            return
        if tls is None:
            self._has_room = self._port.admit(self)
            if self._port.tls is not None:
                self._start_tls(self._port.tls)
                return
        self._peer = Peer(tls is not None, peer_chain(tls))
        if not self._has_room:
            self._refuse(TOO_MANY)

    def data_received(self, data: bytes) -> None:
        if self._closing_since is not None:
            self._discard(len(data))
        elif self._tunnel is not None and not self._tunnel.is_begun:
            self._begin_tunnel(self._tunnel, data)
        else:
            self._parser.feed(data)
            self._advance()

    def pause_writing(self) -> None:
        self.is_full = True
        if self._relay is not None:
            self._relay.pause()

    def resume_writing(self) -> None:
        self.is_full = False
        if self._relay is not None:
            self._relay.resume()
        else:
            self._advance()

    def eof_received(self) -> None:
        if self._relay is not None and sockets.has_unsent(self.transport):
            self.drop()
        self._abandon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._port.forget(self)
        self._abandon()
        self._parser.close()

    def identified(self, name: str) -> None:
        self.agent = agent_of(name)

    def relay_done(self, relay: Relay) -> None:
        if relay is not self._relay:
            return
        self._relay = None
        queue = self._parser.queue
        if not queue.popleft().keeps_alive:
            self._close_gently()
        elif queue:
            asyncio.get_running_loop().call_soon(self._advance)
        else:
            self._parser.heard = time.monotonic()
            self.transport.resume_reading()

    def open_tunnel(self, site: Site, fields: Fields) -> None:
        """Whatever follows is read as HTTP/1.1 for that site, within TLS or without, and never passed on as it is."""
        asyncio.get_running_loop().call_soon(self._parser.close)
        early, self._relay, self._parser = self._parser.after_connect, None, RequestParser()
        self._tunnel = forward_proxy.Tunnel(site, fields)
        self.transport.write(forward_proxy.ESTABLISHED)
        self.transport.resume_reading()
        if early:
            self.data_received(early)

    def drop(self) -> None:
        self._port.forget(self)
        self._abandon()
        sockets.drop(self.transport)

    def check_timeouts(self, now: float) -> None:
        parser, relay = self._parser, self._relay
        if self._closing_since is not None:
            if now - self._closing_since > LINGER_SECONDS:
                self.drop()
        elif len(parser.queue) > 1 and sockets.has_hung_up(self.transport):
            self.drop()
        elif len(parser.queue) < 2 and parser.check_pace(now):
            self._advance()
            if self._relay is None and not parser.queue:
                self._close_gently()
        elif relay is not None:
            if now - relay.moved > QUIET_SECONDS:
                relay.exchange.end(TOO_QUIET)
        # Empty lines before a request are allowed, and must not keep a stranger's connection open.
        elif now - parser.heard > KEEP_ALIVE_SECONDS or (self.agent is None and now - self.opened > HEAD_SECONDS):
            self.drop()

    def wind_down(self, now: float) -> bool:
        if self._relay is not None:
            return not self._relay.exchange.only_listens
        if self._closing_since is None and now - self._parser.heard > DRAINING_KEEP_ALIVE_SECONDS:
            self._close_gently() if self._peer else self.drop()
        return self._closing_since is None

    def _start_tls(self, context: ssl.SSLContext, first_bytes: bytes = b"") -> None:
        start_server_tls(self.transport, self, context, first_bytes=first_bytes, on_failure=self.drop)

    def _begin_tunnel(self, tunnel: forward_proxy.Tunnel, data: bytes) -> None:
        assert self._port.tunnel_tls is not None
        tunnel.begin(is_tls=data.startswith(_TLS_HANDSHAKE))
        if tunnel.site.scheme == "https":
            self._start_tls(self._port.tunnel_tls(tunnel.site.host), data)
        else:
            self.data_received(data)

    def _advance(self) -> None:
        parser = self._parser
        if self._relay is None and parser.queue and self._closing_since is None and not self.is_full:
            self._start_relay(parser.queue[0])
        if parser is not self._parser:
            return
        if self._relay is not None:
            self._relay.request_data_received()
        if (len(parser.queue) > 1 or parser.after_connect) and self._closing_since is None:
            self.transport.pause_reading()
        elif parser.queue and parser.queue[0].is_complete:
            self.transport.resume_reading()
        if (size := parser.size) > UNCOUNTED_BYTES or self._is_holding:
            self._hold(size)

    def _start_relay(self, incoming: IncomingRequest) -> None:
        assert self._peer is not None
        try:
            if incoming.head is None:
                raise incoming.fault or AssertionError("a request has neither a head nor a fault")
            head, peer = self._with_target(incoming.head, self._peer)
            if self._port.add_credential is not None:
                head = self._port.add_credential(head)
        except Refused as refused:
            self._refuse(refused.problem)
            return
        self._relay = Relay(self, incoming, head, peer, self._parser.heard)
        self._relay.start()

    def _with_target(self, head: Head, peer: Peer) -> tuple[Head, Peer]:
        if self._tunnel is not None:
            return self._tunnel.request(head, peer)
        return (head, peer) if self._port.tunnel_tls is None else forward_proxy.proxied_request(head, peer)

    def _hold(self, size: int) -> None:
        """Counts what has been read and is no exchange's yet: an unfinished head, or requests that wait their turn."""
        memory, shares = self._memory, self.gateway.shares
        memory.resize(0)
        memory.share, self._is_holding = shares.unidentified if self.agent is None else shares.of(self.agent), size > 0
        try:
            memory.resize(size if self._closing_since is None else 0)
        except NoRoom:
            self.drop()

    def _refuse(self, problem: Problem) -> None:
        self.transport.write(b"".join(framing.whole_reply(plain_error(problem), "GET", closes=True)))
        self._close_gently()

    def _close_gently(self) -> None:
        """Closing on a caller that is still sending would reset the connection, and lose it the reply."""
        self._abandon()
        self.transport.resume_reading()
        if self.transport.is_closing():
            return
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        # TLS can't close one way only, so there the caller hangs up, or `check_timeouts` does.
        elif not self._parser.is_mid_request:
            self.transport.close()

    def _discard(self, size: int) -> None:
        """Most clients send a whole body before they read, so it must be taken, but it need not be taken fast."""
        self._discarded += size
        if self._discarded > 2 * MAX_BODY_BYTES:
            self.drop()
        elif size > UNCOUNTED_BYTES:
            self._closing_since = time.monotonic()
            Connection._discarding += 1
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(DISCARD_SECONDS * Connection._discarding, self._discard_more)

    def _discard_more(self) -> None:
        Connection._discarding -= 1
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _abandon(self) -> None:
        self._closing_since = self._closing_since or time.monotonic()
        self._parser.queue.clear()
        self._memory.resize(0)
        if (relay := self._relay) is not None:
            self._relay = None
            relay.abandon()
