"""The ports that agents call, and the limit on their connections."""

import asyncio
import ssl
import time
from collections import Counter
from collections.abc import Callable

from wake_gateway.config.values import Address
from wake_gateway.core.gateway import Gateway
from wake_gateway.protocols.http import Head
from wake_gateway.transport.connection import Connection, PortContext
from wake_gateway.transport.inspection import Inspector
from wake_gateway.transport.pool import Pool
from wake_gateway.transport.service_ports import BACKLOG, PortError

EVICTED_SHARE = 0.01
"""Of all connections, this many are closed at a time, so that a flood doesn't cost a search for each."""
GREEDY_SHARE = 0.1
GRACE_SECONDS = 1
"""How long a new connection has to say who it is before it may be closed for room, unless there are very many."""
REPORTED_SECONDS = 60


class Listeners:
    """Accepts agents' connections, and decides which to close when there are too many."""

    def __init__(self, gateway: Gateway, pool: Pool, inspector: Inspector | None) -> None:
        self._gateway = gateway
        self._pool = pool
        self._inspector = inspector
        self._connections: dict[Connection, None] = {}
        self._servers: list[asyncio.Server] = []
        self._no_eviction_until = 0.0
        self._last_refusal = self._last_eviction = -float("inf")

    async def listen(
        self,
        key: str,
        address: Address,
        tls: ssl.SSLContext | None,
        tunnel_tls: Callable[[str], ssl.SSLContext] | None = None,
    ) -> None:
        """With `tunnel_tls`, which gives the certificate to show for a host, the port is a forward proxy."""
        port = PortContext(self._gateway, self._pool, self._inspector, tls, tunnel_tls, self._admit, self._forget)
        try:
            server = await asyncio.get_running_loop().create_server(
                lambda: Connection(port), address.host, address.port, backlog=BACKLOG
            )
        except OSError as error:
            raise PortError(key, address, error) from None
        self._servers.append(server)

    def for_sandbox(
        self, add_credential: Callable[[Head], Head], tunnel_tls: Callable[[str], ssl.SSLContext] | None
    ) -> Callable[[], Connection]:
        """Makes the protocol for each connection to a sandbox's port."""
        shared = (self._gateway, self._pool, self._inspector)
        port = PortContext(*shared, None, tunnel_tls, self._admit, self._forget, add_credential)
        return lambda: Connection(port)

    def count(self) -> int:
        return len(self._connections)

    def stop_accepting(self) -> None:
        for server in self._servers:
            server.close()

    def tick(self, now: float) -> None:
        for connection in list(self._connections):
            connection.check_timeouts(now)

    def wind_down(self, now: float) -> int:
        """Closes idle connections, and counts those that a draining gateway must still wait for."""
        return sum(connection.wind_down(now) for connection in list(self._connections))

    def problems(self) -> list[str]:
        since, limit = time.monotonic() - REPORTED_SECONDS, self._gateway.shares.max_connections
        if self._last_refusal > since:
            return [f"it has refused connections in the last minute, since agents hold all {limit:,}. Add a replica"]
        if self._last_eviction > since:
            return [f"it reached {limit:,} connections in the last minute, and closed unidentified or idle ones"]
        return []

    def _admit(self, connection: Connection) -> bool:
        limit, now = self._gateway.shares.max_connections, time.monotonic()
        if len(self._connections) >= limit and now >= self._no_eviction_until:
            self._evict(limit, now)
        has_room = len(self._connections) < limit
        if not has_room:
            self._last_refusal, self._no_eviction_until = now, max(self._no_eviction_until, now + GRACE_SECONDS / 10)
        self._connections[connection] = None
        return has_room

    def _forget(self, connection: Connection) -> None:
        self._connections.pop(connection, None)

    def _evict(self, limit: int, now: float) -> None:
        """Closes the oldest unidentified connections or else, if one agent holds very many, its oldest idle ones."""
        wanted = max(1, int(limit * EVICTED_SHARE)) + len(self._connections) - limit
        strangers = [each for each in self._connections if each.agent is None]
        spared = 2 * wanted
        leaving = [*strangers[:-spared], *(each for each in strangers[-spared:] if now - each.opened > GRACE_SECONDS)]
        if len(leaving) < wanted:
            idle = [each for each in self._connections if each.agent is not None and not each.has_call]
            for agent, count in Counter(each.agent for each in idle).most_common(1):
                leaving += [each for each in idle if each.agent == agent] if count > limit * GREEDY_SHARE else []
        for connection in leaving[:wanted]:
            self._last_eviction = now
            connection.drop()
