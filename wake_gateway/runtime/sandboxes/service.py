"""Attaches the sandboxes of `wake run` to the gateway, and clears up after them."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from wake.schema.events import Event, new_event_id
from wake_collector.errors import WakeError
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.commands import ControlService
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.tracking.sandboxes import remove_sandbox, stored_sandboxes
from wake_gateway.config.file import Config
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.router import denial_on
from wake_gateway.core.routes import Site
from wake_gateway.identity.caller import Caller
from wake_gateway.identity.local import OWNER_ID
from wake_gateway.identity.service import Identity
from wake_gateway.proxy import authority
from wake_gateway.runtime.health import SandboxHealth
from wake_gateway.runtime.sandboxes.attached import AttachedSandbox
from wake_gateway.runtime.sandboxes.credential import SandboxCredential
from wake_gateway.runtime.sandboxes.ports import SandboxPorts
from wake_gateway.sandbox.files import guards
from wake_gateway.sandbox.files.servers import kept_from_agents
from wake_gateway.sandbox.link import Change, Ports, RouteInfo, SandboxSpec, Welcome
from wake_gateway.sandbox.providers import provider_of
from wake_gateway.sandbox.roots import RootLimit
from wake_gateway.transport.listener import Listeners
from wake_gateway.transport.stdio.servers import StdioServers

STATUS_SECONDS = 2

logger = logging.getLogger("wake")


class Sandboxes:
    """The sandboxes whose network is this gateway."""

    def __init__(
        self,
        gateway: Gateway,
        identity: Identity,
        listeners: Listeners,
        servers: StdioServers,
        record: Callable[[Event], None],
    ) -> None:
        self._gateway, self._identity, self._listeners, self._record = gateway, identity, listeners, record
        self._brake: Brake = gateway.brake
        self._servers = servers
        self._folders: set[Path] = set()
        """Those that a sandbox could write in since the gateway started."""
        self._attached: dict[str, tuple[AttachedSandbox, SandboxCredential, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._attaching = asyncio.Lock()
        self._is_stopping = False
        self.by_token: dict[str | None, Callable[[Site], None]] = {}
        """For the router: by each sandbox's token id, whom to tell of a refused host."""

    async def attach(self, operator: str, spec: SandboxSpec, address: str, ticket: str) -> Welcome:
        """Connects to the `wake run` that listens at `address`. One that was attached already starts a new link."""
        if operator != OWNER_ID:
            raise WakeError("only the owner of .wake/ may use `wake run`, since it acts with an agent's credential")
        if self._is_stopping:
            raise WakeError("the gateway is shutting down")
        brake, config = self._brake, self._brake.config
        brake.require_state()
        credential = SandboxCredential(config, spec)
        ports = SandboxPorts(spec, credential, brake, self._identity)
        caller = await ports.identify()
        if not caller.admitted:
            raise WakeError(f"[agents] doesn't list {spec.agent}. Add [agents.{spec.agent}], and run `wake reload`")
        required = await asyncio.to_thread(lambda: guards.of_config(config) + guards.of_gateway())
        sandbox = AttachedSandbox(spec, caller, _connect(address, ticket), brake, self._record)
        async with self._attaching:
            try:
                await self._replace(sandbox)
                # Whoever halted without finding this row had stored their halt by then, so it is read here.
                await sandbox.save()
                await brake.replica.catch_up()
            except BaseException:
                sandbox.connection.close()
                raise
            brake.agents.saw(caller, time.time())
            task = asyncio.create_task(self._serve(sandbox, credential, ports))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            self._attached[spec.id], self.by_token[spec.token_id] = (sandbox, credential, task), sandbox.tell_of_refusal
        return Welcome(self._routes(caller), required, sandbox.stopped_by())

    async def listed(self) -> list[SandboxHealth]:
        """Those of every replica, or only this one's while the store is slow."""
        store, found = self._brake.store, {}
        with suppress(StateError, TimeoutError):
            if not self._brake.replica.error:
                async with asyncio.timeout(STATUS_SECONDS):
                    found = {each.id: each for each in await store.run_background(stored_sandboxes, store)}
        found |= {name: sandbox.stored() for name, (sandbox, _, _) in self._attached.items()}
        return [SandboxHealth(each.agent, each.id, each.state, each.since) for each in found.values()]

    def check(self, config: Config) -> None:
        """Raises if an edited configuration relies on something that a running agent can change."""
        for sandbox, _, _ in self._attached.values():
            guards.require_guarded(guards.of_config(config), sandbox.spec)

    def reload(self, config: Config) -> None:
        self._servers.configure(kept_from_agents(config, self._folders))
        for _, credential, _ in self._attached.values():
            with suppress(WakeError):
                credential.issue(config)

    async def stop(self) -> None:
        """Each `wake run` freezes its sandbox when its link closes, and waits for the gateway to return."""
        self._is_stopping = True
        async with self._attaching:
            for _, _, task in self._attached.values():
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @cached_property
    def _tunnels(self) -> Callable[[str], ssl.SSLContext]:
        return authority.tunnel_contexts(self._brake.config.home)

    def _routes(self, caller: Caller) -> list[RouteInfo]:
        return [
            RouteInfo(route.name, route.kind, provider_of(route.name, route.settings))
            for route in self._gateway.router.routes.by_prefix.values()
            if route.settings and not denial_on(route, caller)
        ]

    async def _replace(self, sandbox: AttachedSandbox) -> None:
        if earlier := self._attached.pop(sandbox.spec.id, None):
            earlier[2].cancel()
            await asyncio.wait([earlier[2]])
            sandbox.recorded = earlier[0].recorded

    async def _serve(self, sandbox: AttachedSandbox, credential: SandboxCredential, ports: SandboxPorts) -> None:
        orders = None
        try:
            if len(sockets := await sandbox.receive_sockets()) == len(Ports._fields):
                self._confine_servers(sandbox.spec, credential)
                await ports.serve(sockets, self._listeners, lambda host: self._tunnels(host))
                orders = asyncio.create_task(sandbox.give_orders())
                await sandbox.read_reports(self._restart_servers)
                orders.cancel()
            await self._end(sandbox)
        except Exception:
            logger.exception("Wake lost its link to the sandbox %s", sandbox.spec.id)
        finally:
            if orders:
                orders.cancel()
            sandbox.connection.close()
            if self._attached.get(sandbox.spec.id, (None,))[0] is sandbox:
                del self._attached[sandbox.spec.id], self.by_token[sandbox.spec.token_id]
            await ports.close()

    def _confine_servers(self, spec: SandboxSpec, credential: SandboxCredential) -> None:
        """The sandbox's folders are marked by now, and its command starts only at the first order."""
        if spec.is_confined:
            self._folders |= set(map(Path, spec.writable))
            # The connections of an earlier link may still be open, so all of a run's links share one limit.
            credential.root_limit = self._servers.rewrites.setdefault(spec.token_id, RootLimit(spec.writable))
            self._restart_servers()

    def _restart_servers(self) -> None:
        """Those that were started on another view of the files, each once it has finished its calls."""
        self._servers.configure(kept_from_agents(self._brake.config, self._folders))

    async def _end(self, sandbox: AttachedSandbox) -> None:
        """A `wake run` that has reported on a link closes it only by ending, and its sandbox ends with it."""
        if sandbox.report and not sandbox.has_stopped:
            sandbox.record(Change(sandbox.recorded + 1, new_event_id(), "stop", time.time_ns(), "wake run was killed"))
        with suppress(StateError):
            async with sandbox.saving:
                await self._brake.store.run_priority(remove_sandbox, self._brake.store, sandbox.spec.id)
        if sandbox.has_stopped and sandbox.spec.charter:
            with suppress(WakeError):
                await ControlService(self._brake).end_charter(OWNER_ID, sandbox.spec.charter, "its run has ended")
        sandbox.send_order()


def _connect(address: str, ticket: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.setblocking(False)
    try:
        connection.connect(f"\0{address}")
        connection.send(ticket.encode())
    except OSError as error:
        connection.close()
        raise WakeError(
            f"the gateway can't reach this `wake run` ({error.strerror}). Both must run on one machine, and in one "
            "network namespace"
        ) from None
    return connection
