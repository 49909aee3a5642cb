"""Opens the HTTP ports that the gateway and the collector serve beside agents' routes."""

import os
import ssl

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from wake_collector.errors import WakeError
from wake_gateway.config.values import Address

SHUTDOWN_SECONDS = 2.0
BACKLOG = 4096


class PortError(WakeError):
    def __init__(self, key: str, address: Address, error: OSError) -> None:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        super().__init__(f"can't listen on {address}: {reason}. Stop what uses it, or change {key} in wake.toml")


def metrics_app() -> web.Application:
    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler())
    return app


async def serve(app: web.Application, key: str, address: Address, tls: ssl.SSLContext | None) -> web.AppRunner:
    """Serves `app` until the runner's `cleanup`. `key` names the setting that gave the address."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, address.host, address.port, ssl_context=tls, backlog=BACKLOG).start()
    except OSError as error:
        await runner.cleanup()
        raise PortError(key, address, error) from None
    return runner
