"""Serves the page and its API on loopback."""

import asyncio
import gc
import json
import os
import signal
import socket
import typing
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from wake_collector.console.access import HOST, SESSION_PATH, ConsoleAuth, add_headers
from wake_collector.console.api import Api
from wake_collector.console.log_health import LogHealth
from wake_collector.console.sources import GatewayUnreachable, Sources
from wake_collector.console.views.endpoints import Endpoints
from wake_collector.errors import WakeError
from wake_collector.log.errors import LogDamaged
from wake_collector.provenance.ingest.indexed_events import NoSuchEvent

STATIC = Path(__file__).with_name("static")
SHUTDOWN_SECONDS = 0.5
GC_THRESHOLD = 200_000

# Not left to `mimetypes`, which trusts the system's tables: with `nosniff`, a wrong type means a blank page.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def serve(sources: Sources, port: int, event: str | None, announce: Callable[[str], None]) -> None:
    """Blocks until SIGINT or SIGTERM. `announce` gets the first link, and a new one whenever the last was used."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise WakeError(f"can't listen on {HOST}:{port}: {reason}. Choose another --port, or leave it out") from None
    # A large payload is parsed into a million objects, and the default would have them scanned again and again.
    gc.set_threshold(GC_THRESHOLD)
    with listener:
        asyncio.run(_serve(sources, listener, event, announce))


async def _serve(sources: Sources, listener: socket.socket, event: str | None, announce: Callable[[str], None]) -> None:
    port = listener.getsockname()[1]

    def announce_link() -> None:
        # Browsers send a fragment to no server.
        view, query = ("event", {"id": event}) if event else ("fleet", {})
        announce(f"http://{HOST}:{port}/#/{view}?{urlencode(query | {'ticket': access.ticket})}")

    access, api = ConsoleAuth(port, announce_link), Api(sources)
    runner = web.AppRunner(console_app(api, access), access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    stopping = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stopping.set)
    try:
        await web.SockSite(runner, listener).start()
        announce_link()
        await stopping.wait()
    finally:
        await runner.cleanup()
        await api.health.stop()


def console_app(api: Api, access: ConsoleAuth) -> web.Application:
    app = web.Application(middlewares=[access.guard])
    app.on_response_prepare.append(add_headers)
    app.router.add_post(SESSION_PATH, access.redeem, name="session")
    queries: Endpoints = [api.brake, api.fleet, api.log, api.events, api.names, api.payload]
    # `event` and `rows` change nothing, but their parameters are too long for an address.
    commands: Endpoints = [api.halt, api.lift, api.check, api.event, api.rows]
    for query in [*queries, api.why, api.blast, api.origin, *api.view_queries]:
        app.router.add_get(f"/api/{query.__name__}", _handler(query, api.health))
    for command in commands + api.view_commands:
        app.router.add_post(f"/api/{command.__name__}", _handler(command, api.health))
    app.router.add_get("/{file:(?!api/).*}", _page_handler(), name="page")
    return app


def _page_handler() -> Handler:
    files = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*") if path.suffix in _TYPES}

    async def handle(request: web.Request) -> web.Response:
        if (path := files.get(request.match_info["file"] or "index.html")) is None:
            raise web.HTTPNotFound
        return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")

    return handle


def _handler(method: Callable[[Any], Awaitable[object]], health: LogHealth) -> Handler:
    """The request's query or body becomes the type of `method`'s one parameter. Bytes are sent as they are."""
    kind = next(iter(typing.get_type_hints(method).values()))

    async def handle(request: web.Request) -> web.Response:
        try:
            if request.method == "POST":
                given = msgspec.json.decode(await request.read(), type=kind)
            else:
                given = msgspec.convert(dict(request.query), kind, strict=False)
        except (ValueError, msgspec.DecodeError) as error:
            raise web.HTTPBadRequest(text=ascii(str(error))[1:-1]) from None
        try:
            result, status = await method(given), 200
        except (WakeError, OSError) as error:
            if isinstance(error, LogDamaged):
                health.met(str(error))
            status = 404 if isinstance(error, NoSuchEvent) else 503 if isinstance(error, GatewayUnreachable) else 409
            result = {"error": str(error)}
        if isinstance(result, bytes):
            return web.Response(body=result, content_type="application/octet-stream")
        return web.Response(body=_encoded(result), status=status, content_type="application/json")

    return handle


def _encoded(result: object) -> bytes:
    try:
        return msgspec.json.encode(result)
    except UnicodeEncodeError:
        # Unlike msgspec, json writes the halves of surrogate pairs that a payload may hold.
        return json.dumps(msgspec.to_builtins(result)).encode()
