"""Starts the gateway's parts in order, keeps them going, and stops them so that nothing is lost."""

import asyncio
import contextlib
import gc
import logging
import os
import ssl
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.metadata import version
from typing import Any

from aiohttp import web

from wake_collector.errors import WakeError
from wake_collector.redaction import redactor
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.api import Method, control_app
from wake_gateway.brake.control.confirmation import standings
from wake_gateway.brake.control.lockouts import locked_out
from wake_gateway.brake.control.name_checks import unknown_in_rules
from wake_gateway.brake.control.tool_checks import unlisted_in_rules
from wake_gateway.brake.rules_port.server import rules_app
from wake_gateway.brake.state.database import StateError
from wake_gateway.capture.export.exporter import Exporter
from wake_gateway.capture.spool.draining import drain
from wake_gateway.capture.spool.spool import Spool
from wake_gateway.config.changes import describe_changes, describe_rules, load_edited
from wake_gateway.config.file import Config
from wake_gateway.config.values import Address
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.limits.shares import MAX_CONNECTIONS
from wake_gateway.core.router import Router
from wake_gateway.identity.service import Identity
from wake_gateway.proxy import authority, host, saving
from wake_gateway.proxy.flows import Flows
from wake_gateway.runtime import tuning
from wake_gateway.runtime.garbage import collect_in_steps
from wake_gateway.runtime.health import GatewayHealth
from wake_gateway.runtime.sandboxes.service import Sandboxes
from wake_gateway.sandbox.files.servers import kept_from_agents
from wake_gateway.transport import service_ports
from wake_gateway.transport.listener import Listeners
from wake_gateway.transport.network import Network
from wake_gateway.transport.pool import Pool
from wake_gateway.transport.stdio.servers import StdioServers

TICK_SECONDS = 2
DRAIN_TICK_SECONDS = 0.05
CANCEL_SECONDS = 2
SPARE_FILES = 10_000
_PROXY_VARIABLES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")

logger = logging.getLogger("wake")


class GatewayApp:
    """The running gateway: identity, the brake, the spool and its exporter, the core, and the ports."""

    def __init__(self, config: Config, *, makes_flows: bool) -> None:
        if not config.has_home:
            raise WakeError(f"{config.home} is missing or empty. Run `wake init` first")
        self._config = config
        self._flows = Flows() if makes_flows else None
        self._started = time.time()
        self._cleanup = AsyncExitStack()
        authority.create(config.home)
        host.secure(authority.folder(config.home))
        if makes_flows:
            saving.protect()
        redactor.configure(config.redact.patterns, config.redact.fields)
        self._spool = Spool(config.home / "spool", config.spool.max_bytes)
        self._brake = Brake(config, self._spool.put)
        self._identity = Identity(config, self._brake.claim_proof, expirations=self._brake.agents.expirations)
        self._servers = StdioServers(kept_from_agents(config), self._brake.halted)
        self._brake.on_stop(self._servers.stop_halted)
        self._pool = Pool(self._identity, self._servers)
        self._network = Network(self._pool)
        self._gateway = Gateway(config, self._identity, self._brake, self._spool, self._network)
        self._exporter = Exporter(self._spool, config, self._identity, self._gateway.recorder)
        self._listeners = Listeners(self._gateway, self._pool, self._flows)
        self._sandboxes = Sandboxes(self._gateway, self._identity, self._listeners, self._servers, self._spool.put)
        self._gateway.router.sandboxed = self._sandboxes.by_token

    async def start(self) -> None:
        """The brake is in force before any port is open."""
        settings, cleanup = self._config.gateway, self._cleanup
        # Each call has two connections, and the other ports and the files need some too.
        open_files = tuning.allow_open_files(2 * MAX_CONNECTIONS + SPARE_FILES)
        self._gateway.shares.max_connections = min(MAX_CONNECTIONS, max(open_files - SPARE_FILES, open_files // 2) // 2)
        tuning.keep_freed_memory()
        tuning.favour_the_loop()
        tuning.share_tls_buffers()
        for part in (self._identity, self._exporter, self._brake):
            await part.start()
            cleanup.push_async_callback(part.stop)
        await self._serve_operators_and_sdks()
        cleanup.push_async_callback(self._servers.close)
        cleanup.push_async_callback(self._drain)
        cleanup.push_async_callback(self._sandboxes.stop)
        await self._listeners.listen("gateway.listen", settings.listen, self._tls_at(settings.listen))
        if (address := settings.proxy_listen) is not None:
            tunnels = authority.tunnel_contexts(self._config.home)
            await self._listeners.listen("gateway.proxy_listen", address, self._tls_at(address), tunnels)
        for chore in (self._keep_time(), tuning.return_freed_memory(), collect_in_steps(self._listeners.count)):
            cleanup.callback(asyncio.create_task(chore).cancel)
        # What start-up made lives for good, and each full collection would walk it all while callers wait.
        gc.freeze()
        behind = f", listening on {settings.listen}" if settings.public_url else ""
        logger.info("Gateway ready at %s%s", settings.url, behind)
        if settings.outbound_proxy is None and (name := next(filter(os.environ.get, _PROXY_VARIABLES), None)):
            logger.warning(
                "Wake doesn't read %s. To reach upstreams through a proxy, set gateway.outbound_proxy.", name
            )
        unknown = await unknown_in_rules(self._brake) if self._config.agents else []
        for problem in self._problems() + unknown + await unlisted_in_rules(self._brake):
            logger.warning("Wake: %s", problem)

    async def stop(self) -> None:
        await self._cleanup.aclose()

    async def _serve_operators_and_sdks(self) -> None:
        settings, identity = self._config.gateway, self._identity
        methods: dict[str, Method] = {"status": self._status, "reload": self._reload, "drain": self._drain_spool}
        methods["attach_sandbox"] = self._sandboxes.attach
        control = control_app(self._brake, identity.operator, methods)
        rules = rules_app(self._brake, identity.identify)
        hurry = self._brake.replica.precedence.note_connection
        await self._serve(control, "control_listen", settings.control_listen, identity.control_context(), hurry)
        await self._serve(rules, "rules_listen", settings.rules_listen, self._tls_at(settings.rules_listen))
        if (address := settings.metrics_listen) is not None:
            await self._serve(service_ports.metrics_app(), "metrics_listen", address, self._tls_at(address))

    async def _serve(
        self,
        app: web.Application,
        key: str,
        address: Address,
        tls: ssl.SSLContext | None,
        on_connection: Callable[[], None] | None = None,
    ) -> None:
        runner = await service_ports.serve(app, f"gateway.{key}", address, tls, on_connection)
        self._cleanup.push_async_callback(runner.cleanup)

    def _tls_at(self, address: Address) -> ssl.SSLContext | None:
        settings = self._config.gateway
        if not settings.speaks_tls(address):
            return None
        return self._identity.listener_context(settings.certificate, settings.key)

    def _problems(self) -> list[str]:
        return self._brake.problems() + self._identity.problems() + self._listeners.problems()

    async def _status(self, _operator: str, probe: bool = False) -> GatewayHealth:
        distrust = await self._exporter.why_distrusted() if probe else []
        settings, problems = self._config.gateway, self._problems() + distrust + self._brake.notices.problems()
        return GatewayHealth(
            version=version("wake-gateway"),
            pid=os.getpid(),
            started=self._started,
            url=settings.url,
            adapter="stock" if self._flows else "direct",
            routes=list(self._gateway.router.routes.by_prefix),
            halts=None if self._brake.replica.error else len(self._brake.replica.snapshot.halts),
            open_exchanges=len(self._gateway.exchanges),
            problems=problems
            + self._brake.aws.problems()
            + (["it is shutting down"] if self._gateway.is_draining else []),
            spool=self._exporter.status(),
            state=self._brake.store.place,
            replicas=await standings(self._brake.replica),
            aws_roles=self._brake.aws.status(),
            expired=self._brake.agents.expired(),
            sandboxes=await self._sandboxes.listed(),
            servers=self._servers.status(),
        )

    async def _reload(self, operator: str) -> Any:
        """All that can fail comes before the first change."""
        config = await asyncio.to_thread(load_edited, self._config)
        router, changes = Router(config, self._identity, self._network), describe_changes(self._config, config)
        router.sandboxed = self._sandboxes.by_token
        self._sandboxes.check(config)
        self._identity.reload(config)
        self._brake.reload(config)
        self._gateway.reload(config, router)
        self._sandboxes.reload(config)
        old, self._config = self._config, config
        redactor.configure(config.redact.patterns, config.redact.fields)
        self._brake.record_change("reload", operator, {"changed": changes, **describe_rules(config)})
        notes = await self._brake.aws.after_reload()
        notes += await locked_out(self._brake, old, config) + await unknown_in_rules(self._brake)
        return {"changed": changes, "notes": notes + await unlisted_in_rules(self._brake)}

    async def _drain_spool(self, _operator: str, forget: bool = False) -> None:
        """`forget` says that the log has lost parts, so that later events bring theirs again."""
        if forget:
            self._gateway.recorder.forget()
        if splitting := self._gateway.recorder.splitting:
            await asyncio.wait(splitting)
        await drain(self._spool)
        # The state's journal may hold the arguments of calls that waited for approval.
        with contextlib.suppress(StateError):
            await self._brake.approvals.drop_expired()
            await self._brake.store.run_background(self._brake.store.discard_deleted)

    def _tell_health(self, _now: float) -> None:
        if self._brake.notices.receivers:
            error = self._exporter.status().collector_error
            problems = self._problems() + self._brake.aws.problems()
            self._brake.notices.note_health(problems + [f"its events wait in the spool: {error}"] * bool(error))

    async def _keep_time(self) -> None:
        chores = (
            self._listeners.tick,
            self._pool.close_idle,
            self._servers.tick,
            self._gateway.tick,
            self._tell_health,
        )
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            for chore in chores:
                try:
                    chore(now)
                except Exception:
                    logger.exception("Wake could not check its connections.")

    async def _drain(self) -> None:
        """Calls under way may finish, and a halt can still cut them. The rest are ended, and recorded."""
        gateway = self._gateway
        gateway.is_draining = True
        self._listeners.stop_accepting()
        deadline = time.monotonic() + self._config.gateway.drain.seconds
        if busy := sum(not exchange.only_listens for exchange in gateway.exchanges):
            logger.info("Waiting up to %s for %d calls to finish.", self._config.gateway.drain, busy)
        while (now := time.monotonic()) < deadline and self._listeners.wind_down(now):
            await asyncio.sleep(DRAIN_TICK_SECONDS)
        gateway.close()
        if last_steps := self._network.sending | (self._flows.ending if self._flows else set()):
            await asyncio.wait(last_steps, timeout=CANCEL_SECONDS)
        await asyncio.gather(*gateway.recorder.splitting)
