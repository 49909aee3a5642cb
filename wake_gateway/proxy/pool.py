"""Connections to upstreams, kept briefly between calls."""

import asyncio
import ssl
import time
from functools import lru_cache, partial

from wake_gateway.core.routes import Route
from wake_gateway.identity.contexts import by_host_name
from wake_gateway.identity.service import Identity
from wake_gateway.proxy.upstream import Upstream

CONNECT_SECONDS = 30
# A call that meets a closing connection can't be sent again, so these stay under servers' own keep-alive times:
# 2 s for gunicorn, and 5 s for uvicorn, Node and Apache. Only TLS is dear enough to be worth the longer one.
IDLE_SECONDS = {"http": 1.5, "https": 4.0}


class Pool:
    def __init__(self, identity: Identity) -> None:
        self._idle: dict[Route, list[Upstream]] = {}
        self._for_route = lru_cache(maxsize=1024)(lambda route: identity.upstream_context(route.settings))

    def take(self, route: Route) -> Upstream | None:
        idle = self._idle.get(route)
        while idle:
            upstream = idle.pop()
            if upstream.is_usable and time.monotonic() - upstream.idle_since < IDLE_SECONDS[route.site.scheme]:
                return upstream
            upstream.drop()
        return None

    async def connect(self, route: Route) -> Upstream:
        tls = self.context_for(route)
        async with asyncio.timeout(CONNECT_SECONDS):
            _, upstream = await asyncio.get_running_loop().create_connection(
                partial(Upstream, partial(self._keep, route)),
                route.address,
                route.site.port,
                ssl=tls,
                server_hostname=route.site.host if tls else None,
            )
        if not upstream.is_usable:
            raise ConnectionResetError("it closed the connection")
        return upstream

    def context_for(self, route: Route) -> ssl.SSLContext | None:
        if route.site.scheme != "https":
            return None
        return self._for_route(route) if route.settings else by_host_name(None)

    def close_idle(self, now: float) -> None:
        for route, idle in list(self._idle.items()):
            while idle and now - idle[0].idle_since >= IDLE_SECONDS[route.site.scheme]:
                idle.pop(0).drop()
            if not idle:
                del self._idle[route]

    def _keep(self, route: Route, upstream: Upstream) -> None:
        self._idle.setdefault(route, []).append(upstream)
