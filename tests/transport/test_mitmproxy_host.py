"""Living inside mitmdump: faults in our hooks, edits to the addon, and shutting down."""

import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from tests.support.calls import crm, outcome
from tests.support.ports import PATIENCE, is_listening, wait_for
from tests.support.stack import ADDON, Stack, route
from tests.support.upstream import Upstream, echo, sse_data, tool_call

# Makes one step raise, named in a file.
SABOTAGE = """
from wake_gateway.brake.brake import Brake
from wake_gateway.core.admission import refusals
from wake_gateway.core.handlers.mcp.handler import McpHandler
from wake_gateway.core.router import Router
from wake_gateway.proxy.flows import _Flow
from pathlib import Path

def sabotage(kind, name):
    real = getattr(kind, name)
    def step(*arguments, **options):
        if Path("fault").exists() and Path("fault").read_text() == name:
            raise RuntimeError("sabotage")
        return real(*arguments, **options)
    setattr(kind, name, step)

for kind, names in {
    Router: "receive check",
    Brake: "screen evaluate commit add_origin",
    refusals: "denied_event",
    McpHandler: "read begin on_head on_event error_reply finish",
    _Flow: "request_head request stream_head whole_reply",
}.items():
    for name in names.split():
        sabotage(kind, name)
"""
DIES_AS_IT_ANSWERS = """
import os
from wake_gateway.transport.relay import Relay

Relay.end = lambda *_: os._exit(1)
"""
IDLE_ONLY_WHEN_TOLD = """
from pathlib import Path
from wake_gateway.transport import connection

class Limit(float):
    def __lt__(self, _):
        return Path("idle").exists()

connection.DRAINING_KEEP_ALIVE_SECONDS = Limit()
"""
BEFORE_THE_UPSTREAM = ["receive", "check", "screen", "evaluate", "commit", "read", "begin"]
HOOKS_BEFORE = ["request_head", "request"]


@pytest.fixture
def upstream():
    with Upstream() as upstream:
        yield upstream


def test_a_fault_in_any_step_refuses_the_call(tmp_path, upstream, adapter):
    addon = tmp_path / "addon.py"
    addon.write_text(ADDON.read_text() + SABOTAGE)
    is_stock = adapter == "stock"

    def streaming(request):
        request.begin()
        request.event({"jsonrpc": "2.0", "id": 1, "result": "secret"})
        request.end()

    with Stack(tmp_path, crm(upstream), addon=addon, collector=False) as stack:
        for step in BEFORE_THE_UPSTREAM + HOOKS_BEFORE * is_stock:
            (tmp_path / "fault").write_text(step)
            assert ("secret" in outcome(stack), upstream.received) == (False, []), step
        for script, steps in (
            (echo, ["whole_reply"] * is_stock),
            (streaming, ["on_event"] + ["stream_head"] * is_stock),
        ):
            upstream.script = script
            for step in ["on_head", "add_origin", *steps]:
                (tmp_path / "fault").write_text(step)
                assert "secret" not in outcome(stack), step
        (tmp_path / "fault").write_text("error_reply")
        assert "fault in the gateway" in outcome(stack, {"not": "JSON-RPC"})

        (tmp_path / "fault").unlink()
        assert "secret" in outcome(stack)


def test_a_refusal_is_on_disk_before_its_caller_hears_of_it(tmp_path, upstream):
    addon = tmp_path / "addon.py"
    addon.write_text(ADDON.read_text() + DIES_AS_IT_ANSWERS)
    with Stack(tmp_path, crm(upstream, "callers = []"), addon=addon) as stack:
        outcome(stack)
        stack.gateway.wait(PATIENCE)
        stack.start_gateway()

        assert stack.events("denied", agent="support")


def test_it_goes_on_when_its_output_cannot_be_written(tmp_path, upstream):
    stack = Stack(tmp_path, crm(upstream))
    stack.wake("init")
    env = stack.env | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(stack.gateway_command(), env=env, stdout=subprocess.PIPE) as gateway:
        try:
            gateway.stdout.readline()
            gateway.stdout.close()
            wait_for(lambda: is_listening(stack.ports["listen"]) or gateway.poll() is not None)

            assert "secret" in outcome(stack)
        finally:
            gateway.kill()


@pytest.mark.parametrize("damage", ["edit", "delete"])
def test_the_addons_file_can_change_or_go_without_opening_the_proxy(tmp_path, upstream, damage):
    addon, witness = shutil.copy(ADDON, tmp_path / "wake.py"), tmp_path / "witness.py"
    # It outlasts two of the loader's own checks for changes.
    witness.write_text(
        "import asyncio, pathlib\nfrom mitmproxy.addons.script import ReloadInterval\n"
        "async def watch():\n"
        "    while not pathlib.Path('damaged').exists(): await asyncio.sleep(0.02)\n"
        "    await asyncio.sleep(2 * ReloadInterval); pathlib.Path('waited').touch()\n"
        "def running(): global task; task = asyncio.create_task(watch())\n"
    )
    toml = '[gateway]\nproxy_listen = "{proxy}"\n' + crm(upstream)
    with Stack(tmp_path, toml, addon=addon, mitmdump=["-s", witness], collector=False) as stack:
        addon.write_text("this is not Python") if damage == "edit" else addon.unlink()
        (tmp_path / "damaged").touch()
        wait_for((tmp_path / "waited").exists)

        proxy = f"http://127.0.0.1:{stack.ports['proxy']}"
        assert httpx.get(upstream.url, proxy=proxy, trust_env=False, timeout=PATIENCE).status_code == 407
        assert stack.client(None).post("/mcp/crm", json=tool_call()).status_code == 401
        assert not upstream.received
        assert "secret" in outcome(stack)


def test_it_listens_only_where_it_is_told_and_prints_no_credential(tmp_path, upstream):
    toml = route("crm", "mcp", f"{upstream.url}/mcp?key=in-the-query", 'headers = { x-key = "in-a-header" }')
    with Stack(tmp_path, toml, mitmdump=["-vv", "--flow-detail", "4"], collector=False) as stack:
        outcome(stack)
        sockets = psutil.Process(stack.gateway.pid).net_connections("inet")
        listening = {tuple(each.laddr) for each in sockets if each.status == "LISTEN" or each.type == socket.SOCK_DGRAM}
        stack.stop_gateway()

    assert listening == {("127.0.0.1", stack.ports[name]) for name in ("listen", "control", "rules")}
    assert not [secret for secret in ("eyJ", "in-the-query", "in-a-header") if secret in stack.output()]


def test_a_draining_gateway_fails_no_call_on_an_open_connection(tmp_path, upstream):
    def script(request):
        if request.json["params"]["name"] == "streamed":
            request.begin()
            request.event({"method": "note"})
            request.hold(release)
            request.event({"jsonrpc": "2.0", "id": 1, "result": {}})
            return request.end()
        return (request.json["params"]["name"] != "held" or request.hold(release)) and echo(request)

    def send(name):
        connection = running.enter_context(
            closing(HTTPConnection("127.0.0.1", stack.ports["listen"], timeout=PATIENCE))
        )
        connection.request("POST", "/mcp/crm", json.dumps(tool_call(name)), stack.headers("support"))
        return connection

    release, addon, upstream.script = threading.Event(), tmp_path / "addon.py", script
    addon.write_text(ADDON.read_text() + IDLE_ONLY_WHEN_TOLD)
    with Stack(tmp_path, '[gateway]\ndrain = "5m"\n' + crm(upstream), addon=addon) as stack, ExitStack() as running:
        idle, held, streamed = map(send, ("quick", "held", "streamed"))
        idle.getresponse().read()
        stream = streamed.getresponse()
        wait_for(lambda: len(upstream.received) == 3)
        stack.gateway.terminate()
        wait_for(lambda: not is_listening(stack.ports["listen"]))
        release.set()

        assert b'"result"' in stream.read()
        streamed.request("POST", "/mcp/crm", json.dumps(tool_call("next")), stack.headers("support"))
        for reply, name in ((held.getresponse(), b"held"), (streamed.getresponse(), b"next")):
            assert (reply.status, reply.getheader("connection"), name in reply.read()) == (200, "close", True)
        (tmp_path / "idle").touch()
        assert idle.sock.recv(1) == b""
        assert stack.gateway.wait(PATIENCE) == 0
        assert [event["wake.call.ok"] for event in stack.logged()] == [True] * 4


def test_sigterm_lets_calls_finish_and_ends_the_rest_on_the_record(tmp_path, upstream):
    release = threading.Event()

    def script(request):
        request.begin()
        request.event({"method": "note"})
        if request.hold(release if request.json["params"]["name"] == "brief" else None):
            request.event({"jsonrpc": "2.0", "id": 1, "result": {}})
            request.end()

    def last_event(name):
        with stack.client("support").stream("POST", "/mcp/crm", json=tool_call(name)) as reply:
            return list(sse_data(reply))[-1]

    upstream.script = script
    with Stack(tmp_path, '[gateway]\ndrain = "5s"\n' + crm(upstream)) as stack, ThreadPoolExecutor() as pool:
        brief, endless = pool.submit(last_event, "brief"), pool.submit(last_event, "endless")
        wait_for(lambda: len(upstream.received) == 2)
        assert stack.client(None).get("/readyz").status_code == 200

        stack.gateway.terminate()
        wait_for(lambda: not is_listening(stack.ports["listen"]))
        release.set()

        assert brief.result()["result"] == {}
        assert "shutting down" in endless.result()["error"]["message"]
        assert stack.gateway.wait(PATIENCE) == 0
        assert {event["gen_ai.tool.name"]: event.get("wake.call.ok") for event in stack.logged()} == {
            "brief": True,
            "endless": None,
        }


def test_a_reload_keeps_streams_and_a_bad_one_changes_nothing(tmp_path, upstream):
    release = threading.Event()

    def script(request):
        if request.target != "/mcp":
            return echo(request)
        request.begin()
        request.event({"method": "note"})
        request.hold(release)
        request.event({"jsonrpc": "2.0", "id": 1, "result": {}})
        return request.end()

    upstream.script = script
    with Stack(tmp_path, crm(upstream)) as stack, stack.client("support") as client:
        with client.stream("POST", "/mcp/crm", json=tool_call()) as reply:
            events = sse_data(reply)
            next(events)
            other = route("other", "mcp", f"{upstream.url}/other")
            stack.configure(other)
            assert stack.wake_json("reload") == {"changed": ["routes.crm", "routes.other"], "notes": []}
            release.set()
            assert next(events)["result"] == {}

        stack.configure(crm(upstream, "calers = []"))
        assert "Did you mean callers" in stack.wake("reload", status=1).stderr
        stack.configure('[gateway]\nproxy_listen = "{proxy}"\n' + crm(upstream))
        assert "gateway.proxy_listen needs a restart" in stack.wake("reload", status=1).stderr

        assert [client.post(f"/mcp/{name}", json=tool_call()).status_code for name in ("crm", "other")] == [404, 200]
        assert [event["wake.brake.action"] for event in stack.events("brake")] == ["reload"]


@pytest.mark.parametrize("fault", ["finish", "denied_event"])
def test_a_fault_in_making_an_event_is_logged_as_a_gap(tmp_path, upstream, fault):
    addon = tmp_path / "addon.py"
    addon.write_text(ADDON.read_text() + SABOTAGE)
    (tmp_path / "fault").write_text(fault)
    with Stack(tmp_path, crm(upstream), addon=addon) as stack:
        if fault == "denied_event":
            stack.control("halt", fleet=True)
        assert "secret" not in outcome(stack)

        assert stack.events("gap")[0]["wake.gap.reason"] == "unloggable"
