"""Connections to upstreams, kept between calls for as long as that is known to be safe."""

import asyncio
import math
import ssl
import time
from functools import lru_cache, partial

from wake_gateway.core.routes import STDIO, Route
from wake_gateway.identity.service import Identity
from wake_gateway.identity.svids.contexts import by_host_name
from wake_gateway.transport import outbound_proxy
from wake_gateway.transport.stdio.servers import StdioServers
from wake_gateway.transport.upstream import HttpUpstream, Upstream

CONNECT_SECONDS = 30
ALWAYS_SAFE_SECONDS = 0.05
MAX_IDLE_SECONDS = 10
MAX_IDLE_CONNECTIONS = 2000


class _Idle:
    """One route's idle connections, the newest last, and what they have shown of how long its upstream keeps one.

    A call that meets a closing connection can't be sent again, since the upstream may have read it. So a connection is
    used again only within half the time that another has been seen to last.
    """

    __slots__ = ("connections", "lasted")

    def __init__(self) -> None:
        self.connections: list[HttpUpstream] = []
        self.lasted = 0.0

    def take(self, now: float) -> HttpUpstream | None:
        connections = self.connections
        if connections and now - connections[-1].idle_since >= max(ALWAYS_SAFE_SECONDS, self.lasted / 2):
            self.learn(now)
        while connections and now - connections[-1].idle_since < max(ALWAYS_SAFE_SECONDS, self.lasted / 2):
            if (upstream := connections.pop()).is_usable:
                return upstream
        return None

    def learn(self, now: float) -> None:
        closed = [each.closed_at - each.idle_since for each in self.connections if not each.is_usable]
        self.connections[:] = [each for each in self.connections if each.is_usable]
        oldest = now - self.connections[0].idle_since if self.connections else 0
        self.lasted = min(max(self.lasted, oldest, min(closed, default=0)), min(closed, default=math.inf))


class Pool:
    """Gives a relay the `Upstream` for a route."""

    def __init__(self, identity: Identity, servers: StdioServers | None = None) -> None:
        self._servers = servers
        self._idle: dict[Route, _Idle] = {}
        self._for_route = lru_cache(maxsize=1024)(lambda route: identity.upstream_context(route.settings))

    def take(self, route: Route) -> Upstream | None:
        if (idle := self._idle.get(route)) is not None:
            return idle.take(time.monotonic())
        return self._servers.upstream() if self._servers and route.site.scheme == STDIO else None

    async def connect(self, route: Route) -> Upstream:
        tls, upstream = self._context_for(route), HttpUpstream(partial(self._keep, route))
        async with asyncio.timeout(CONNECT_SECONDS):
            if route.proxy is not None:
                await outbound_proxy.connect(route, route.proxy, upstream, tls)
            else:
                name = route.site.host if tls else None
                loop = asyncio.get_running_loop()
                await loop.create_connection(
                    lambda: upstream, route.address, route.site.port, ssl=tls, server_hostname=name
                )
        if not upstream.is_usable:
            raise ConnectionResetError("it closed the connection")
        return upstream

    def close_idle(self, now: float) -> None:
        is_crowded = sum(len(idle.connections) for idle in self._idle.values()) > MAX_IDLE_CONNECTIONS
        for route, idle in list(self._idle.items()):
            idle.learn(now)
            while idle.connections and now - idle.connections[0].idle_since >= (1 if is_crowded else MAX_IDLE_SECONDS):
                idle.connections.pop(0).drop()
            # Agents choose the hosts with no route, so what is learnt of those is not kept.
            if not idle.connections and route.settings is None:
                del self._idle[route]

    def _context_for(self, route: Route) -> ssl.SSLContext | None:
        if route.site.scheme != "https":
            return None
        return self._for_route(route) if route.settings else by_host_name(None)

    def _keep(self, route: Route, upstream: HttpUpstream) -> None:
        (self._idle.get(route) or self._idle.setdefault(route, _Idle())).connections.append(upstream)
