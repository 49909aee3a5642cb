"""One attached sandbox: the orders that the gateway gives it, and the record of what it did."""

import asyncio
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.events import brake_event
from wake_gateway.brake.tracking.sandboxes import PRESENT_SECONDS, StoredSandbox, save_sandbox
from wake_gateway.config.file import Config
from wake_gateway.config.gateway import HOST_PATTERN
from wake_gateway.core.egress import why_out_of_reach
from wake_gateway.core.routes import Site
from wake_gateway.identity.caller import Caller
from wake_gateway.identity.local import OWNER_ID
from wake_gateway.sandbox import link
from wake_gateway.sandbox.link import Change, Notice, Order, Report, SandboxSpec

MAX_HOSTS_SHOWN = 50


class AttachedSandbox:
    """The gateway's end of the link to one `wake run`."""

    def __init__(
        self,
        spec: SandboxSpec,
        caller: Caller,
        connection: socket.socket,
        brake: Brake,
        record: Callable[[Event], None],
    ) -> None:
        self.spec, self.connection = spec, connection
        self.report: Report | None = None
        self.recorded = 0
        self.has_stopped = False
        self._caller, self._brake, self._record = caller, brake, record
        self._serial, self._freeze = 0, self.stopped_by()
        self._since = spec.since
        self._saved: StoredSandbox | None = None
        self._saved_at = -math.inf
        self.saving = asyncio.Lock()
        self._hosts: set[str] = set()

    def stopped_by(self) -> str | None:
        denial = self._brake.stopped(self._caller, None)
        return denial.causes[0] if denial else None

    async def receive_sockets(self) -> list[socket.socket]:
        """Empty if `wake run` ended before it had a sandbox."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self.connection)
        try:
            spec, passed, _, _ = socket.recv_fds(self.connection, link.MAX_MESSAGE_BYTES, len(link.Ports._fields))
        except OSError:
            return []
        sockets = [socket.socket(fileno=each) for each in passed]
        for each in sockets:
            each.set_inheritable(False)
        if sockets:
            self.spec = msgspec.json.decode(spec, type=SandboxSpec)
        return sockets

    async def read_reports(self, on_replaced: Callable[[], None]) -> None:
        """Returns when the run has ended."""
        with suppress(OSError):
            while data := await self._receive():
                self.report = link.REPORT.decode(data)
                for change in self.report.changes:
                    if change.number > self.recorded and change.reason == link.REPLACED:
                        on_replaced()
                    self.record(change)
                if self.has_stopped:
                    return
                await self.update()

    async def _receive(self) -> bytes:
        """A run that is killed with an order unread resets the link, and its last reports wait behind that error."""
        loop = asyncio.get_running_loop()
        with suppress(ConnectionResetError):
            return await loop.sock_recv(self.connection, link.MAX_MESSAGE_BYTES)
        return await loop.sock_recv(self.connection, link.MAX_MESSAGE_BYTES)

    async def give_orders(self) -> None:
        while True:
            changed = self._brake.replica.rules_changed
            await self.update()
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), link.HEARTBEAT_SECONDS)

    async def update(self) -> None:
        """The order goes first, so that a slow store delays no freeze."""
        self.send_order()
        with suppress(StateError):
            await self.save()

    def send_order(self) -> None:
        self._judge()
        if self.report is None or self.report.state != "suspended":
            self._send(Order(self._serial, self._freeze, self.recorded))

    async def save(self) -> None:
        async with self.saving:
            stored, now = self.stored(), time.monotonic()
            if not self.has_stopped and (stored != self._saved or now - self._saved_at > PRESENT_SECONDS / 3):
                await self._brake.store.run_priority(save_sandbox, self._brake.store, stored)
                self._saved, self._saved_at = stored, now

    def stored(self) -> StoredSandbox:
        self._judge()
        spec, report, version = self.spec, self.report, self._brake.replica.state
        state: str = report.state if report else "starting"
        if report and state != "suspended" and report.serial != self._serial:
            # It has yet to act on the last order, and may still be acting on one to thaw.
            state = "freezing" if self._freeze else "thawing"
        elif state == "frozen" and not self._freeze:
            state = "freezing"
        return StoredSandbox(
            id=spec.id,
            agent=spec.agent,
            state=state,
            since=self._since,
            problem=report.problem if report else "",
            under=self._caller.under,
            token_id=spec.token_id,
            is_confined=spec.is_confined,
            epoch=version.epoch,
            has=version.version if state in ("frozen", "suspended") else -1,
        )

    def record(self, change: Change) -> None:
        if change.number <= self.recorded:
            return
        self.recorded, self._since = change.number, change.time_ns / 1e9
        self.has_stopped = change.action == "stop"
        spec = self.spec
        details: dict[str, object] = {"agent": spec.agent, "reason": change.reason}
        if change.action == "start":
            details |= {"for": spec.subject, "token": spec.token_id, "charter": spec.charter, "command": spec.command}
            details |= {"folder": spec.folder, "writable": spec.writable, "sandboxed": spec.is_confined}
        event = brake_event(f"sandbox-{change.action}", OWNER_ID, details, spec.id)
        # A change may be reported again after a restart, and the collector logs each id once.
        event.attributes |= {events.EVENT_ID: change.event_id, events.AGENT: self._caller.name}
        event.start_ns = event.end_ns = change.time_ns
        self._record(event)

    def tell_of_refusal(self, site: Site) -> None:
        host = site.authority.removesuffix(":80").removesuffix(":443")
        if host in self._hosts or len(self._hosts) >= MAX_HOSTS_SHOWN:
            return
        self._hosts.add(host)
        last = "\nNo more refused hosts are shown here. `wake log tail` has them all."
        text = f"refused a connection to {host}. {_how_to_allow(site, host, self._brake.config)}"
        self._send(Notice(text + last * (len(self._hosts) == MAX_HOSTS_SHOWN)))

    def _judge(self) -> None:
        if (freeze := self.stopped_by()) != self._freeze:
            self._serial, self._freeze = self._serial + 1, freeze

    def _send(self, message: Order | Notice) -> None:
        # If `wake run` isn't reading, the next heartbeat repeats the order.
        with suppress(OSError):
            self.connection.send(msgspec.json.encode(message))


def _how_to_allow(site: Site, host: str, config: Config) -> str:
    """The agent chose the host, so a pattern or a name that wake.toml would refuse is never suggested."""
    if "*" in host or not HOST_PATTERN.fullmatch(host):
        return "That is no host's name."
    with suppress(ValueError):
        if why := why_out_of_reach("127.0.0.1" if site.host == "localhost" else site.host, site.port, ()):
            return f"That is {why}, which only a route in {config.path.name} can reach."
    hosts = msgspec.json.format(msgspec.json.encode([*config.gateway.allow_hosts, host]), indent=0).decode()
    return (
        f"To allow it, put this under [gateway] in {config.path.name} and run `wake reload`:\n  allow_hosts = {hosts}"
    )
