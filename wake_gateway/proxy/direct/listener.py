"""The route listener, and its connections from callers."""

import asyncio
import ssl
import time
from contextlib import suppress
from typing import cast

from wake_gateway.config.values import Address
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.ports import Peer
from wake_gateway.identity.tls import peer_chain
from wake_gateway.ports import BACKLOG, PortError
from wake_gateway.protocols.http import Problem, plain_error
from wake_gateway.proxy import framing, sockets
from wake_gateway.proxy.direct.relay import Relay
from wake_gateway.proxy.incoming import (
    DRAINING_KEEP_ALIVE_SECONDS,
    HEAD_SECONDS,
    KEEP_ALIVE_SECONDS,
    LINGER_SECONDS,
    MAX_CONNECTIONS,
    QUIET_SECONDS,
    TOO_MANY,
    TOO_QUIET,
    RequestReader,
)
from wake_gateway.proxy.pool import Pool


class Listener:
    def __init__(self, gateway: Gateway, pool: Pool) -> None:
        self.gateway = gateway
        self.pool = pool
        self.loop = asyncio.get_running_loop()
        self.clients: set[Client] = set()
        self._server: asyncio.Server | None = None

    async def start(self, address: Address, tls: ssl.SSLContext | None) -> None:
        try:
            self._server = await self.loop.create_server(
                lambda: Client(self),
                address.host,
                address.port,
                ssl=tls,
                ssl_handshake_timeout=HEAD_SECONDS if tls else None,
                backlog=BACKLOG,
            )
        except OSError as error:
            raise PortError("gateway.listen", address, error) from None

    def check_pace(self, now: float) -> None:
        for client in list(self.clients):
            client.check_pace(now)

    def wind_down(self, now: float) -> int:
        """Closes idle connections, and counts those that a draining gateway must still wait for."""
        return sum(client.wind_down(now) for client in list(self.clients))

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()


class Client(asyncio.Protocol):
    transport: asyncio.Transport
    peer: Peer

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.reader = RequestReader()
        self.is_full = False
        self._relay: Relay | None = None
        self._closing_since: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        tls = transport.get_extra_info("ssl_object")
        self.peer = Peer(tls is not None, peer_chain(tls))
        self.listener.clients.add(self)
        if len(self.listener.clients) > MAX_CONNECTIONS:
            self._refuse(TOO_MANY)

    def data_received(self, data: bytes) -> None:
        if self._closing_since is None:
            self.reader.feed(data)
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

    def connection_lost(self, exc: Exception | None) -> None:
        self.listener.clients.discard(self)
        self._abandon()

    def eof_received(self) -> None:
        if self._relay is not None and sockets.has_unsent(self.transport):
            self.drop()
        self._abandon()

    def relay_done(self, relay: Relay) -> None:
        if relay is not self._relay:
            return
        self._relay = None
        queue = self.reader.queue
        if not queue.popleft().keeps_alive:
            self._close_gently()
        elif queue:
            self.listener.loop.call_soon(self._advance)
        else:
            self.reader.heard = time.monotonic()
            self.transport.resume_reading()

    def drop(self) -> None:
        self._abandon()
        sockets.drop(self.transport)

    def check_pace(self, now: float) -> None:
        reader, relay = self.reader, self._relay
        if self._closing_since is not None:
            if now - self._closing_since > LINGER_SECONDS:
                self.transport.abort()
        elif len(reader.queue) > 1 and sockets.has_hung_up(self.transport):
            self.drop()
        elif len(reader.queue) < 2 and reader.check_pace(now):
            self._advance()
            if self._relay is None and not reader.queue:
                self._close_gently()
        elif relay is None and now - reader.heard > KEEP_ALIVE_SECONDS:
            self.transport.abort()
        elif relay is not None and now - relay.moved > QUIET_SECONDS:
            relay.exchange.fail(TOO_QUIET)

    def wind_down(self, now: float) -> bool:
        if self._relay is not None:
            return not self._relay.exchange.only_listens
        if self._closing_since is None and now - self.reader.heard > DRAINING_KEEP_ALIVE_SECONDS:
            self._close_gently()
        return self._closing_since is None

    def _advance(self) -> None:
        queue = self.reader.queue
        if self._relay is None and queue and self._closing_since is None and not self.is_full:
            incoming = queue[0]
            if incoming.head is not None:
                self._relay = Relay(self, incoming, incoming.head)
                self._relay.start()
            elif incoming.fault is not None:
                self._refuse(incoming.fault.problem)
        if self._relay is not None:
            self._relay.request_went_on()
        if len(queue) > 1 and self._closing_since is None:
            self.transport.pause_reading()
        elif queue and queue[0].is_complete:
            self.transport.resume_reading()

    def _refuse(self, problem: Problem) -> None:
        self.transport.write(b"".join(framing.whole_reply(plain_error(problem), "GET", closes=True)))
        self._close_gently()

    def _close_gently(self) -> None:
        """Closing on a caller that is still sending would reset the connection, and lose it the reply."""
        self._closing_since = self._closing_since or time.monotonic()
        self.transport.resume_reading()
        if self.transport.is_closing():
            return
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        # TLS can't close one way only, so there the caller hangs up, or `check_pace` does.
        elif not self.reader.is_mid_request:
            self.transport.close()

    def _abandon(self) -> None:
        self._closing_since = self._closing_since or time.monotonic()
        if (relay := self._relay) is not None:
            self._relay = None
            relay.abandon()
