"""Stdio routes and `wake stdio` on a real gateway, with the official Python client and server."""

import asyncio
import json
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated

import pytest
from click.testing import CliRunner
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from pydantic import Field

from tests.gateway.transport.test_stdio import is_gone, request, until
from tests.support.ports import PATIENCE, wait_for
from tests.support.servers import Replay, Tools
from tests.support.stack import BIN, Stack, forbid, route
from tests.support.stdio_server import COMMAND, stdio_route
from tests.support.upstream import tool_call
from tests.system.test_mcp_clients import agree, connect
from wake_gateway.cli.commands.clients.stdio import stdio
from wake_gateway.demo.serving import serving

pytestmark = pytest.mark.anyio

OFFICIAL = """
import anyio
from typing import Annotated
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

server, cancelled = MCPServer("official", log_level=None), anyio.Event()

class Consent(BaseModel):
    agreed: bool

def ask() -> Elicit[Consent]:
    return Elicit("May I?", Consent)

@server.tool()
def careful(consent: Annotated[Consent, Resolve(ask)]) -> str:
    return f"agreed: {consent.agreed}"

@server.tool()
async def slow(context: Context) -> str:
    try:
        await context.report_progress(1, 2, "half way")
        await anyio.sleep_forever()
    finally:
        cancelled.set()

@server.tool()
async def after_cancel() -> str:
    await cancelled.wait()
    return "it was cancelled"

server.run()
"""


def regional(_):
    server = MCPServer("regional", log_level=None)

    @server.tool()
    def where(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    return server.streamable_http_app()


def dawdling(_):
    server = MCPServer("dawdling", log_level=None)

    @server.tool()
    async def dawdle() -> str:
        await asyncio.sleep(0.5)
        return "done"

    return server.sse_app()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    tools = Tools()
    with ExitStack() as running:
        resumable = running.enter_context(serving(lambda _: tools.server().streamable_http_app(event_store=Replay())))
        toml = stdio_route("official", [sys.executable, "-c", OFFICIAL]) + stdio_route("small")
        toml += route("resumable", "mcp", f"{resumable}/mcp")
        toml += route("old", "mcp", running.enter_context(serving(lambda _: tools.server().sse_app())) + "/sse")
        toml += route("dawdling", "mcp", running.enter_context(serving(dawdling)) + "/sse")
        toml += route("regional", "mcp", running.enter_context(serving(regional)) + "/mcp")
        stack = running.enter_context(Stack(tmp_path_factory.mktemp("stdio"), toml))
        forbid(stack, "wipe")
        yield stack
        assert "Traceback" not in stack.output()


@pytest.fixture(autouse=True)
def patient_client(monkeypatch):
    """The official client takes a server that needs 10 s to start for one of an earlier revision."""
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", PATIENCE)


def bridge_to(stack, name, agent):
    arguments = ["stdio", name, "--agent", agent, "--config", str(stack.path)]
    return StdioServerParameters(command=str(BIN / "wake"), args=arguments)


@asynccontextmanager
async def client_of(stack, name, agent, mode, way="bridge"):
    if way == "bridge":
        options = {"mode": mode, "elicitation_callback": agree, "read_timeout_seconds": PATIENCE}
        opening = Client(bridge_to(stack, name, agent), **options)
    else:
        opening = connect(stack.url("mcp", name) + "/sse" * (way == "sse"), stack.headers(agent), mode)
    async with opening as client:
        yield client


async def text_of(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


def result_of(client, tool, name="small", **arguments):
    return client.post(f"/mcp/{name}", json=tool_call(tool, arguments)).json()["result"]["structuredContent"]


@pytest.mark.parametrize(
    ("mode", "way", "version"),
    [("auto", "bridge", "2026-07-28"), ("legacy", "bridge", "2025-11-25"), ("legacy", "sse", "2025-11-25")],
)
async def test_elicitation_progress_cancellation_rules_and_the_record(stack, agent, mode, way, version):
    progress = []

    async def note(*reported):
        progress.append(reported)

    async with client_of(stack, "official", agent, mode, way) as client:
        assert client.protocol_version == version
        assert await text_of(client, "careful") == "agreed: True"
        assert "no-wipe" in await text_of(client, "wipe")
        slow = asyncio.create_task(client.call_tool("slow", progress_callback=note))
        assert await until(lambda: progress) == [(1, 2, "half way")]
        slow.cancel()
        assert await text_of(client, "after_cancel") == "it was cancelled"

    [event] = stack.events("tool_call", agent=agent, where=lambda each: each.origins == ["tool:after_cancel"])
    assert event.payload["output"]["content"][0]["text"] == "it was cancelled"
    assert stack.events("denied", agent=agent)


@pytest.mark.parametrize(
    ("name", "mode", "tool", "arguments", "text"),
    [
        ("resumable", "legacy", "resumed", {}, "back again"),
        ("old", "auto", "careful", {}, "agreed: True"),
        ("regional", "auto", "where", {"region": " Zürich"}, " Zürich"),
    ],
)
async def test_wake_stdio_serves_routes_on_http(stack, agent, name, mode, tool, arguments, text):
    async with client_of(stack, name, agent, mode) as client:
        await client.list_tools()
        assert await text_of(client, tool, **arguments) == text


def test_wake_stdio_answers_every_line_even_with_a_bad_token(stack):
    lines = "\ufeffnonsense\r\n\n" + json.dumps(request("initialize", 7))
    env = {"WAKE_URL": stack.base_url, "WAKE_TOKEN": "stale"}
    done = subprocess.run([BIN / "wake", "stdio", "small"], input=lines, env=env, capture_output=True, encoding="utf-8")

    unread, refused = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, done.stderr, unread["error"]["code"], refused["id"]) == (0, "", -32700, 7)
    assert "can't tell who is calling" in refused["error"]["message"]


def test_wake_stdio_waits_for_answers_on_http_sse_after_its_input_ends(stack, agent):
    greeting = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    sent = [request("initialize", 1, **greeting), request("notifications/initialized", None)]
    sent.append(request("tools/call", 2, name="dawdle"))
    bridge, lines = bridge_to(stack, "dawdling", agent), "\n".join(map(json.dumps, sent))

    done = subprocess.run([bridge.command, *bridge.args], input=lines, capture_output=True, text=True)

    assert [(each["id"], "result" in each) for each in map(json.loads, done.stdout.splitlines())] == [
        (1, True),
        (2, True),
    ]


def answer_through_bridge(stack, *options, **env):
    line, env = json.dumps(request("initialize", 7)), {"WAKE_URL": stack.base_url} | env
    command = [BIN / "wake", "stdio", "small", *options]
    return json.loads(subprocess.run(command, input=line, env=env, capture_output=True, text=True).stdout)


def test_wake_stdio_makes_its_own_token_although_the_address_is_given(stack, agent):
    assert "result" in answer_through_bridge(stack, "--agent", agent, "--config", stack.path)


def test_wake_stdio_names_a_token_file_that_it_cannot_read(stack, tmp_path):
    refused = answer_through_bridge(stack, WAKE_TOKEN_FILE=str(tmp_path / "lost"))

    assert "lost, which WAKE_TOKEN_FILE names" in refused["error"]["message"]


@pytest.mark.parametrize(
    ("url", "cause"), [("http://127.0.0.1:x", "can't use"), ("localhost", "http or https"), ("https://[::1]:1", "PEM")]
)
def test_wake_stdio_names_a_setting_that_it_cannot_use(url, cause):
    result = CliRunner().invoke(stdio, ["small", "--ca", __file__], env={"WAKE_URL": url})

    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_a_halt_ends_that_agents_servers_and_a_lift_lets_its_session_go_on(stack, agent):
    with stack.client(agent) as client, stack.client("bystander") as other, stack.client("stranger") as stranger:
        session = client.post("/mcp/small", json=request("initialize")).headers["mcp-session-id"]
        client.headers["mcp-session-id"] = stranger.headers["mcp-session-id"] = session
        pids, spared = result_of(client, "breed")["pids"], result_of(other, "about")["pid"]
        assert "belongs to another agent" in stranger.post("/mcp/small", json=tool_call("about")).text

        with client.stream("POST", "/mcp/small", json=tool_call("wait", _meta={"progressToken": 1})) as waiting:
            halt = stack.control("halt", agents=[agent])
            assert "halted" in waiting.read().decode()
        wait_for(lambda: all(map(is_gone, pids)))
        assert result_of(other, "about")["pid"] == spared

        stack.wake("lift", halt["id"])
        assert result_of(client, "about")["received"][0]["method"] == "initialize"


def test_a_servers_death_and_its_stderr_reach_the_operator(stack, agent):
    with stack.client(agent) as client:
        assert "exited with status 3" in client.post("/mcp/small", json=tool_call("die")).json()["error"]["message"]
        assert result_of(client, "echo", n=1) == {"n": 1}

    assert f"small for {agent}: out of luck" in stack.output()
    assert f"small for {agent}: running; restarts: 1; last error: the server exited" in stack.wake("status").stdout


async def test_an_imported_server_is_reloaded_dies_with_the_gateway_and_comes_back_with_it(tmp_path):
    key, server = secrets.token_hex(16), {"command": COMMAND[0], "args": COMMAND[1:]}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"small": server | {"env": {"KEY": key}}}}))

    with Stack(tmp_path, collector=False, adapter="stock") as stack:
        stack.wake("import", ".mcp.json")
        stack.control("reload")
        bridge = bridge_to(stack, "small", "support")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([bridge.command, *bridge.args], **pipes) as running:

            def ask(message):
                print(json.dumps(message), file=running.stdin, flush=True)
                return json.loads(running.stdout.readline())

            ask(request("initialize", capabilities={"roots": {}}))
            assert ask(tool_call("environment"))["result"]["structuredContent"]["KEY"] == key
            pids = ask(tool_call("breed"))["result"]["structuredContent"]["pids"]
            stack.kill_gateway()
            wait_for(lambda: all(map(is_gone, pids)))
            assert "Is it up?" in ask(tool_call("about"))["error"]["message"]

            stack.start_gateway()
            about = ask(tool_call("about"))["result"]["structuredContent"]
            assert about["received"][0]["params"] == {"capabilities": {"roots": {}}}
            assert stack.stop_gateway() == 0
            assert is_gone(about["pid"])
    assert key not in stack.path.read_text()


def test_replicas_each_run_their_own_servers_and_a_halt_ends_them_all(tmp_path, postgres):
    toml = f'[state]\nurl = "{postgres.database()}"\n' + stdio_route("small")
    with Stack(tmp_path / "one", toml, collector=False) as one:
        shutil.copytree(one.home, tmp_path / "other" / ".wake", ignore=shutil.ignore_patterns("spool"))
        with Stack(tmp_path / "other", toml, collector=False) as other:
            clients = [each.client("support") for each in (one, other)]
            pids = {result_of(client, "about")["pid"] for client in clients}
            session = clients[0].post("/mcp/small", json=request("initialize")).headers["mcp-session-id"]
            astray = clients[1].post("/mcp/small", json=tool_call("about"), headers={"mcp-session-id": session})
            assert (len(pids), astray.status_code, "load balancer" in astray.text) == (2, 404, True)

            assert one.control("halt", agents=["support"])["confirmed"]
            wait_for(lambda: all(map(is_gone, pids)))
