"""Serves the sockets that listen inside one sandbox: routes, the forward proxy, and the SDK's two ports."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import cast

import aiohttp
from aiohttp import web

from wake.schema.otlp import LOGGED_HEADER, TRACES_PATH
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.rules_port.local_user import user_at
from wake_gateway.brake.rules_port.server import rules_app
from wake_gateway.identity.caller import Caller, Presented
from wake_gateway.identity.service import Identity
from wake_gateway.identity.tokens.headers import PROXY_AUTHORIZATION
from wake_gateway.runtime.sandboxes.credential import SandboxCredential
from wake_gateway.sandbox.link import SandboxSpec
from wake_gateway.transport.listener import Listeners

MAX_SDK_CONNECTIONS = 256
MAX_UPLOAD_BYTES = 32 << 20
MAX_UPLOADS = 2
"""How many of a sandbox's uploads are held in memory at once."""
UPLOAD_SECONDS = 60
RETRY_SECONDS = 0.1

_SENT_HEADERS = ("content-type", "content-encoding")
_RETURNED_HEADERS = ("content-type", "retry-after", LOGGED_HEADER)


class SandboxPorts:
    """Whatever connects to these ports is the sandbox's agent, and each of its requests gets that credential."""

    def __init__(self, spec: SandboxSpec, credential: SandboxCredential, brake: Brake, identity: Identity) -> None:
        self._spec, self._credential, self._brake, self._identity = spec, credential, brake, identity
        self._cleanup = AsyncExitStack()
        self._uploads = asyncio.Semaphore(MAX_UPLOADS)
        self._session: aiohttp.ClientSession | None = None

    async def identify(self, _: Presented | None = None) -> Caller:
        return await self._identity.identify(Presented("GET", "", {PROXY_AUTHORIZATION: self._credential.header()}))

    async def serve(
        self, sockets: list[socket.socket], listeners: Listeners, tunnels: Callable[[str], ssl.SSLContext]
    ) -> None:
        for each in sockets:
            self._cleanup.enter_context(each)
        app = rules_app(self._brake, self.identify, self._spec.id)
        app.router.add_post(TRACES_PATH, self._upload)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=RETRY_SECONDS, auto_decompress=False)
        await runner.setup()
        self._cleanup.push_async_callback(runner.cleanup)
        sdk = cast(web.Server, runner.server)
        routes, proxy = (listeners.for_sandbox(self._credential.added_to, each) for each in (None, tunnels))

        def for_sdk() -> asyncio.BaseProtocol | None:
            return sdk() if len(sdk.connections) < MAX_SDK_CONNECTIONS else None

        for listener, protocol in zip(sockets, (routes, proxy, for_sdk, for_sdk), strict=True):
            listener.setblocking(False)
            self._cleanup.push_async_callback(_cancel, asyncio.create_task(self._accept(listener, protocol)))

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _accept(self, listener: socket.socket, make: Callable[[], asyncio.BaseProtocol | None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, peer = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            # With no sandbox the ports are on the host's loopback, where other users could borrow the credential.
            is_agent = self._spec.is_confined or user_at(peer, listener.getsockname()) == os.geteuid()
            if is_agent and (protocol := make()):
                with suppress(OSError):
                    await loop.connect_accepted_socket(lambda: protocol, connection)
            else:
                connection.close()
                await asyncio.sleep(0)

    async def _upload(self, request: web.Request) -> web.Response:
        """Passes the SDK's events to the collector that holds the log. Nothing else of the collector can be reached."""
        headers = {name: request.headers[name] for name in _SENT_HEADERS if name in request.headers}
        headers["authorization"] = self._credential.header().decode()
        answer = web.Response(status=503, text="the gateway can't reach the collector")
        async with self._uploads, asyncio.timeout(UPLOAD_SECONDS):
            body = await request.clone(client_max_size=MAX_UPLOAD_BYTES).read()
            for url in self._brake.config.collector.endpoints:
                with suppress(aiohttp.ClientError, OSError):
                    answer = await self._post(url + TRACES_PATH, headers, body)
                if answer.status != 503:
                    break
        return answer

    async def _post(self, url: str, headers: dict[str, str], body: bytes) -> web.Response:
        if self._session is None:
            self._session = aiohttp.ClientSession()
            self._cleanup.push_async_callback(self._session.close)
        # With the gateway's own SVID beside the token, the collector would take the gateway for the sender.
        tls = self._identity.collector_context(presents=False) if url.startswith("https:") else True
        async with self._session.post(url, data=body, headers=headers, ssl=tls, allow_redirects=False) as reply:
            kept = {name: reply.headers[name] for name in _RETURNED_HEADERS if name in reply.headers}
            return web.Response(status=reply.status, body=await reply.read(), headers=kept)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
