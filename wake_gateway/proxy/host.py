"""Takes charge of the mitmproxy process that loaded Wake, several of whose defaults fail open."""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from mitmproxy import addonmanager, ctx
from mitmproxy.connection import Client
from mitmproxy.proxy.layer import NextLayer
from mitmproxy.proxy.server import ConnectionHandler
from mitmproxy.tools.dump import DumpMaster

from wake_collector.errors import WakeError
from wake_gateway.config.values import Address
from wake_gateway.ports import BACKLOG, PortError
from wake_gateway.protocols.http import MAX_BODY_BYTES
from wake_gateway.proxy.incoming import QUIET_SECONDS

# With any of these, mitmproxy would pass traffic that Wake hasn't judged, or listen where wake.toml doesn't say.
_FORBIDDEN = ["stream_large_bodies", "ignore_hosts", "allow_hosts", "tcp_hosts", "udp_hosts", "mode", "client_replay"]
# These act on flows, and the direct adapter makes none.
_NEED_FLOWS = [
    "save_stream_file",
    "hardump",
    "modify_headers",
    "modify_body",
    "map_local",
    "map_remote",
    "block_list",
    "server_replay",
    "anticache",
    "anticomp",
    "stickycookie",
    "stickyauth",
]
# Built-in addons that do nothing here unless an option above is set. mitmproxy asks every addon about every event.
_IDLE_ADDONS = [
    "anticache",
    "anticomp",
    "blocklist",
    "browser",
    "commandhistory",
    "comment",
    "cut",
    "disableh2c",
    "dnsresolver",
    "export",
    "maplocal",
    "mapremote",
    "modifybody",
    "modifyheaders",
    "save",
    "savehar",
    "serverplayback",
    "stickyauth",
    "stickycookie",
    "stripdnshttpsrecords",
]
# These would print URLs and headers, answer or admit callers on their own, or pick a layer when our hook has failed.
_UNWANTED_ADDONS = ["dumper", "onboarding", "proxyauth", "upstreamauth", "updatealtsvc", "block", "nextlayer"]


class _LastResort:
    """Hangs up when no layer was chosen, where mitmproxy would wait and buffer for good."""

    def next_layer(self, choice: NextLayer) -> None:
        client = choice.context.client
        if choice.layer is None and (writer := handler_of(client).transports[client].writer) is not None:
            writer.close()


def handler_of(client: Client) -> ConnectionHandler:
    handler: ConnectionHandler = ctx.master.addons.get("proxyserver").connections[client.id]
    return handler


def hold_listeners() -> None:
    """mitmproxy is about to listen on every interface at port 8080, as an open proxy."""
    for task in asyncio.all_tasks():
        if task.get_name().startswith("setup_servers"):
            task.cancel()


def hold_scripts() -> None:
    """An edit to the addon's file, or its loss, would otherwise unload Wake and leave mitmproxy running."""
    for script in ctx.master.addons.get("scriptloader").addons:
        if script.reloadtask is not None:
            script.reloadtask.cancel()


def outlive_output() -> None:
    """mitmproxy exits when it can't print, so a full disk would end the gateway just as it warned of it."""
    if (termlog := ctx.master.addons.get("termlog")) is None:
        return
    emit = termlog.logger.emit

    def emit_if_possible(record: logging.LogRecord) -> None:
        with suppress(SystemExit):
            emit(record)

    termlog.logger.emit = emit_if_possible


def check_options() -> None:
    for name in _FORBIDDEN:
        if ctx.options.has_changed(name):
            raise WakeError(f"Wake can't run with mitmproxy's option {name}: leave it out, and use wake.toml")
    if ctx.options.has_changed("listen_port") or ctx.options.has_changed("listen_host"):
        logging.getLogger("wake").warning("Wake listens where wake.toml says, whatever mitmproxy's options are.")


def why_flows_are_needed(wake: object) -> str | None:
    scripts = ctx.master.addons.get("scriptloader").addons
    addons = addonmanager.traverse([script.ns for script in scripts if script.ns])
    if len(scripts) > 1 or any(addon is not wake and not isinstance(addon, ModuleType) for addon in addons):
        return "other addons are loaded"
    if not isinstance(ctx.master, DumpMaster):
        return "mitmproxy's interface shows flows"
    return next((f"{name} is set" for name in _NEED_FLOWS if ctx.options.has_changed(name)), None)


def secure(confdir: Path, *, keeps_builtins: bool) -> None:
    for name in ("mitmproxy.proxy.server", "mitmproxy.proxy.mode_servers", "httpx", "httpcore", "aiohttp"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # It warns when it finds no `nextlayer` addon.
    logging.getLogger("mitmproxy.addons.proxyserver").setLevel(logging.ERROR)
    proxyserver = ctx.master.addons.get("proxyserver")
    # `hold_listeners` left a server here that never started, and that mitmproxy would try to stop.
    proxyserver.servers._instances = {
        mode: each for mode, each in proxyserver.servers._instances.items() if each.is_running
    }
    ctx.options.update(
        mode=[],
        confdir=str(confdir),
        connection_strategy="lazy",
        upstream_cert=False,
        http2=False,
        http3=False,
        rawtcp=False,
        websocket=False,
        keep_host_header=True,
        validate_inbound_headers=False,
        body_size_limit=str(MAX_BODY_BYTES),
        tcp_timeout=QUIET_SECONDS + 60,
    )
    unwanted = _UNWANTED_ADDONS + ([] if keeps_builtins else _IDLE_ADDONS)
    # A new list, since mitmproxy is walking the old one to tell each addon that it is running.
    ctx.master.addons.chain = [
        addon for addon in ctx.master.addons.chain if addonmanager._get_name(addon) not in unwanted
    ]
    ctx.master.addons.chain.append(_LastResort())


async def listen(routes: Address | None, proxy: Address | None) -> None:
    modes = []
    # The reverse mode's target is a placeholder: each request is sent where its verdict says.
    for key, mode, address in (("listen", "reverse:http://wake.invalid", routes), ("proxy_listen", "regular", proxy)):
        if address is not None:
            _require_free(f"gateway.{key}", address)
            modes.append(f"{mode}@{address.host}:{address.port}")
    ctx.options.update(mode=modes)
    proxyserver = ctx.master.addons.get("proxyserver")
    await proxyserver.setup_servers()
    for instance in proxyserver.servers:
        if not instance.is_running:
            raise WakeError(f"mitmproxy could not listen: {instance.last_exception}")
        for server in instance._servers:
            for listening in server.sockets if isinstance(server, asyncio.Server) else ():
                with listening.dup() as own:
                    own.listen(BACKLOG)


def _require_free(key: str, address: Address) -> None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        raise PortError(key, address, error) from None
