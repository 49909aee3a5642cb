"""The two ends of a run's link to the gateway, each with the test in the other's place."""

import asyncio
import gc
import secrets
import socket
from contextlib import ExitStack
from unittest.mock import Mock

import msgspec
import pytest

from tests.support.ports import PATIENCE
from tests.support.rig import Rig
from wake_collector.errors import WakeError
from wake_gateway.identity.local import OWNER_ID
from wake_gateway.runtime.sandboxes.service import Sandboxes
from wake_gateway.sandbox import run
from wake_gateway.sandbox.link import MAX_MESSAGE_BYTES, Order, Ports, SandboxSpec, Welcome
from wake_gateway.sandbox.session import Session
from wake_gateway.transport.listener import Listeners
from wake_gateway.transport.stdio.servers import StdioServers


def spec_in(folder):
    own = {"id": "sandbox-1", "agent": "support", "subject": None, "token_id": "run-1", "since": 0}
    return SandboxSpec(**own, command=["true"], folder=str(folder), writable=[str(folder)], is_confined=True)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def test_the_limit_on_a_runs_roots_lasts_as_long_as_any_of_its_connections(tmp_path):
    spec = spec_in(tmp_path / "project")

    async def connection_of_an_ended_link(sandboxes, listeners):
        address, before = secrets.token_hex(8), listeners.count()
        with ExitStack() as opened:
            listener = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(f"\0{address}")
            listener.listen()
            await sandboxes.attach(OWNER_ID, spec, address, "ticket")
            link = opened.enter_context(listener.accept()[0])
            link.recv(MAX_MESSAGE_BYTES)
            ports = [opened.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in Ports._fields]
            socket.send_fds(link, [msgspec.json.encode(spec)], [each.fileno() for each in ports])
            connection = socket.create_connection(ports[0].getsockname())
            await until(lambda: listeners.count() > before)
        await until(lambda: not sandboxes.by_token)
        return connection

    async def check(rig):
        servers, listeners = StdioServers(rig.config, rig.brake.halted), Listeners(rig.gateway, Mock(), None)
        sandboxes = Sandboxes(rig.gateway, rig._identity, listeners, servers, rig.around.put)

        def is_limited():
            gc.collect()
            return spec.token_id in servers.rewrites

        with await connection_of_an_ended_link(sandboxes, listeners):
            (await connection_of_an_ended_link(sandboxes, listeners)).close()
            await sandboxes.stop()
            await until(lambda: listeners.count() == 1)
            assert is_limited()
        await until(lambda: not is_limited())

    with Rig(tmp_path) as rig:
        rig.run(check(rig))


def test_a_run_whose_end_is_recorded_does_not_attach_again(tmp_path):
    channel, other = socket.socketpair()
    process, watch = Mock(channel=channel, status=lambda: 0), Mock()
    link = Mock(connection=other, receive=Mock(side_effect=[[Order(0, None, recorded=1)], None]))
    session = Session(
        spec_in(tmp_path), process, Mock(is_interactive=False), watch, launch=Mock(), attach=Mock(), show=print
    )
    session._reattach = Mock()

    async def end():
        session._begin(link)
        session._is_ending = True
        ending = asyncio.create_task(session._report_end(0))
        await asyncio.sleep(0)
        session._on_link()
        session._on_link()
        await ending

    with channel, other:
        asyncio.run(end())

    session._reattach.assert_not_called()


def test_a_run_that_cannot_start_closes_its_link(monkeypatch):
    ours, gateways = socket.socketpair()
    monkeypatch.setattr(run, "Control", Mock())
    monkeypatch.setattr(run, "Attachment", lambda *_: Mock(connection=ours, welcome=Welcome([], [], "halt-1")))

    with gateways, pytest.raises(WakeError, match="halt-1"):
        run.Run(run.RunRequest("support", ("true",), is_confined=False), print).execute(Mock())

    assert ours.fileno() == -1
