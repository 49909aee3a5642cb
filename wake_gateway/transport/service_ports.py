"""Opens the HTTP ports that the gateway and the collector serve beside agents' routes."""

import asyncio
import os
import ssl
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from wake_collector.errors import WakeError
from wake_gateway.config.values import Address
from wake_gateway.transport.tls import start_server_tls

SHUTDOWN_SECONDS = 2.0
BACKLOG = 4096
HEAD_SECONDS = 30
KEEP_ALIVE_SECONDS = 120
MAX_SILENT_CONNECTIONS = 2000


class PortError(WakeError):
    """A port that can't be opened, with the setting that named it."""

    def __init__(self, key: str, address: Address, error: OSError) -> None:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        super().__init__(f"can't listen on {address}: {reason}. Stop what uses it, or change {key} in wake.toml")


def metrics_app() -> web.Application:
    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler())
    return app


async def serve(
    app: web.Application,
    key: str,
    address: Address,
    tls: ssl.SSLContext | None,
    on_connection: Callable[[], None] | None = None,
) -> web.AppRunner:
    """Serves `app` until the runner's `cleanup`. `key` names the setting that gave the address."""
    silent, servers = _SilentConnections(), list[asyncio.Server]()

    async def stop_accepting(_: web.Application) -> None:
        for server in servers:
            server.close()

    app.middlewares.append(silent.middleware)
    app.on_shutdown.insert(0, stop_accepting)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS, keepalive_timeout=KEEP_ALIVE_SECONDS
    )
    await runner.setup()
    handlers = cast(web.Server, runner.server)

    def accept() -> _Accepted:
        if on_connection is not None:
            on_connection()
        return _Accepted(handlers(), tls, silent)

    try:
        loop = asyncio.get_running_loop()
        servers.append(await loop.create_server(accept, address.host, address.port, backlog=BACKLOG))
    except OSError as error:
        await runner.cleanup()
        raise PortError(key, address, error) from None
    return runner


class _SilentConnections:
    """Those that have yet to make a request. aiohttp would keep them for good, until no file could be opened."""

    def __init__(self) -> None:
        self._waiting: dict[web.RequestHandler, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}

    def add(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        self._waiting[handler] = transport, asyncio.get_running_loop().call_later(HEAD_SECONDS, self._close, handler)
        if len(self._waiting) > MAX_SILENT_CONNECTIONS:
            self._close(next(iter(self._waiting)))

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if waiting := self._waiting.pop(request.protocol, None):
            waiting[1].cancel()
        return await handler(request)

    def _close(self, handler: web.RequestHandler) -> None:
        transport, timer = self._waiting.pop(handler)
        timer.cancel()
        transport.abort()


class _Accepted(asyncio.Protocol):
    """Notes a connection before its TLS handshake, and hands it to aiohttp."""

    def __init__(self, handler: web.RequestHandler, tls: ssl.SSLContext | None, silent: _SilentConnections) -> None:
        self._handler, self._tls, self._silent = handler, tls, silent

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport = cast(asyncio.Transport, transport)
        self._silent.add(self._handler, transport)
        if self._tls is not None:
            start_server_tls(transport, self._handler, self._tls)
        else:
            transport.set_protocol(self._handler)
            self._handler.connection_made(transport)
