"""Stdio servers as real processes, with the test in the relay's place and at the clock."""

import asyncio
import json
import logging
import os
import secrets
import signal
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ports import PATIENCE
from tests.support.stdio_server import COMMAND, stdio_route
from tests.support.upstream import tool_call
from wake_gateway.config.file import load_config
from wake_gateway.core.routes import Outgoing, Routes
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import jsonrpc, sse
from wake_gateway.transport.stdio import conversation, messages, process, servers
from wake_gateway.transport.stdio.servers import StdioServers

pytestmark = pytest.mark.anyio

MODERN = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}


def request(method, id=1, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Reply:
    def __init__(self, upstream):
        self.upstream, self.status, self.headers, self.body, self.is_ended = upstream, None, {}, b"", False

    def reply_started(self, status, fields):
        self.status, self.headers = status, dict(fields)

    def reply_data_received(self, chunk):
        self.body += chunk

    def reply_ended(self):
        self.is_ended = True

    def flush(self):
        pass

    @property
    def messages(self):
        is_stream = self.headers.get(b"content-type") == b"text/event-stream"
        texts = [event.data for event in sse.split(self.body)] if is_stream else [self.body]
        return [json.loads(text) for text in texts if text]

    async def last(self):
        await until(lambda: self.is_ended)
        return self.messages[-1] if self.body else None

    async def error(self):
        return (await self.last())["error"]["message"]


class Host:
    def __init__(self, folder):
        self.path, self.halted, self.servers = folder / "wake.toml", set(), None
        self.configure(stdio_route("tools"))

    def configure(self, toml):
        self.path.write_text(toml)
        config = load_config(self.path, serving=True)
        self.route = Routes(config.routes).by_prefix.get("/mcp/tools") or self.route
        self.servers = self.servers or StdioServers(config, self.check)
        self.servers.configure(config)

    def check(self, caller, _):
        return True if caller.name in self.halted else None

    def send(self, body=None, session=None, agent="support", method="POST", fields=()):
        caller = Caller(name=agent, identity=agent, under=frozenset([agent]))
        fields = [*fields, *([(b"Mcp-Session-Id", session)] if session else [])]
        reply = Reply(self.servers.upstream())
        text = b"" if body is None else json.dumps(body, indent=1).encode()
        reply.upstream.send(Outgoing(self.route, method, "/", fields, text, caller), reply)
        assert reply.status is None
        return reply

    async def session(self, agent="support"):
        reply = self.send(request("initialize", capabilities={"roots": {}}), agent=agent)
        assert "result" in await reply.last()
        self.send(request("notifications/initialized", None), session := reply.headers[b"mcp-session-id"], agent)
        return session

    async def call(self, tool, session=None, agent="support", **arguments):
        return (await self.send(tool_call(tool, arguments), session, agent).last())["result"]["structuredContent"]

    async def pid(self, session=None, agent="support"):
        return (await self.call("about", session, agent))["pid"]

    def later(self, seconds):
        self.servers.tick(time.monotonic() + seconds)

    @property
    def status(self):
        [row] = self.servers.status()
        return row


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "FIRST_BACKOFF_SECONDS", 0.01)
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    yield (host := Host(tmp_path))
    await host.servers.close()
    assert not faults


async def test_a_server_has_only_its_routes_environment_and_folder(host, tmp_path):
    (tmp_path / "data").mkdir()
    host.configure(stdio_route("tools", more='env = { MODE = "naïve" }\ncwd = "data"'))

    assert await host.call("environment") == {"MODE": "naïve"}
    assert (await host.call("about"))["cwd"] == str(tmp_path / "data")


async def test_a_folder_on_the_path_does_not_pass_for_the_program(host, tmp_path):
    folder, name = os.path.split(COMMAND[0])
    (tmp_path / name).mkdir()
    host.configure(stdio_route("tools", [name, *COMMAND[1:]], f'env.PATH = "{tmp_path}:{folder}"'))

    assert await host.pid()


async def test_each_session_and_each_agent_without_one_has_a_process(host):
    one, other = await host.session(), await host.session()
    pids = [await host.pid(one), await host.pid(other), await host.pid(), await host.pid(agent="billing")]

    assert len(set(pids)) == 4
    assert [await host.pid(one), await host.pid()] == pids[::2]

    await host.send(session=one, method="DELETE").last()
    await until(lambda: is_gone(pids[0]))
    assert "no such session" in await (reply := host.send(tool_call(), one)).error()
    assert reply.status == 404


async def test_clients_that_share_a_process_may_use_the_same_ids_and_tokens(host):
    waiting = [host.send(tool_call("wait", _meta=MODERN | {"progressToken": "p"})) for _ in range(2)]
    listening = host.send(request("subscriptions/listen", _meta=MODERN))
    echoes = [host.send(tool_call("echo", {"n": n}, _meta=MODERN)) for n in range(3)]

    for n, reply in enumerate(echoes):
        assert await reply.last() == {
            "jsonrpc": "2.0",
            "id": 1,
            "result": {"content": [], "structuredContent": {"n": n}},
        }
    assert [[each["params"]["progressToken"] for each in reply.messages] for reply in waiting] == [["p"], ["p"]]
    assert listening.messages[0]["params"]["_meta"] == {messages.SUBSCRIPTION_ID: 1}

    waiting[1].upstream.drop()
    about = await host.send(tool_call("about", _meta=MODERN)).last()
    received = about["result"]["structuredContent"]["received"]
    assert (received[-2]["method"], received[-2]["params"]["requestId"]) == (messages.CANCELLED, received[1]["id"])


@pytest.mark.parametrize("hangs_up_first", [False, True])
async def test_in_a_session_only_a_notification_cancels_a_call(host, hangs_up_first):
    session = await host.session()
    waiting = host.send(tool_call("wait", id="slow"), session)
    if hangs_up_first:
        waiting.upstream.drop()
    host.send(request(messages.CANCELLED, None, requestId="slow"), session)

    *_, call, cancellation, _ = (await host.call("about", session))["received"]
    assert cancellation["params"] == {"requestId": call["id"]}
    assert waiting.is_ended != hangs_up_first


async def test_a_servers_request_comes_on_the_calls_stream_and_is_no_hang(host):
    reply = host.send(tool_call("ask"), session := await host.session())
    [asked] = await until(lambda: reply.messages)
    host.later(1000)
    host.later(1000)
    host.send({"jsonrpc": "2.0", "id": asked["id"], "result": {"roots": []}}, session)

    assert (await reply.last())["result"] == {"jsonrpc": "2.0", "id": 0, "result": {"roots": []}}


async def test_a_notification_between_calls_waits_for_a_stream(host):
    await host.send(tool_call("announce"), session := await host.session()).last()
    stream = host.send(session=session, method="GET")

    assert await until(lambda: stream.messages) == [{"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}]


async def test_a_batch_is_answered_as_one(host):
    batch = [tool_call("echo", {"n": 1}, id=1), request("notifications/other", None), request("ping", "b")]

    assert [each["id"] for each in await host.send(batch, await host.session()).last()] == [1, "b"]


async def test_a_large_call_passes_whole(host):
    text = "line\n\u2028" * 400_000

    assert await host.call("echo", text=text) == {"text": text}


async def test_an_older_server_keeps_no_process_for_the_probe(host):
    assert "not found" in await host.send(request("server/discover", _meta=MODERN)).error()
    assert (host.status.state, host.status.last_error) == ("stopped", None)


async def test_a_server_that_dies_is_started_again_in_the_same_session(host):
    session = await host.session()
    for number, method in enumerate(("resources/subscribe", "resources/subscribe", "resources/unsubscribe")):
        await host.send(request(method, uri=f"file:{number % 2}"), session).last()

    error = await host.send(tool_call("die"), session).error()
    assert "exited with status 3" in error
    assert "luck" not in error
    assert (host.status.state, host.status.last_error[-11:]) == ("failed", "out of luck")

    received = (await host.call("about", session))["received"]
    assert [(each["method"], each.get("params")) for each in received[:-1]] == [
        ("initialize", {"capabilities": {"roots": {}}}),
        ("notifications/initialized", None),
        ("resources/subscribe", {"uri": "file:1"}),
    ]
    assert (host.status.state, host.status.restarts) == ("running", 1)


async def test_restarts_back_off_until_the_route_is_mended(host, monkeypatch):
    monkeypatch.setattr(servers, "FIRST_BACKOFF_SECONDS", 30)
    host.configure(stdio_route("tools", ["no-such-program"]))

    assert "could not be run" in await host.send(request("initialize")).error()
    assert "can't run no-such-program" in host.status.last_error
    assert "can be started again in" in await (reply := host.send(request("initialize"))).error()
    assert b"mcp-session-id" not in reply.headers

    host.configure(stdio_route("tools"))
    assert await host.pid()


@pytest.mark.parametrize(
    ("tool", "error"), [("flood", "messages a second that answer no call"), ("ramble", "a line longer than 1 MiB")]
)
async def test_a_server_that_never_stops_talking_is_ended(host, monkeypatch, tool, error):
    monkeypatch.setattr(conversation, "UNASKED_BURST", 500)
    monkeypatch.setattr(process, "MAX_BODY_BYTES", 1 << 20)
    pid = await host.pid()

    assert error in await host.send(tool_call(tool)).error()
    assert error in host.status.last_error
    await until(lambda: is_gone(pid))
    assert await host.pid() != pid


async def test_a_server_that_closes_its_stdout_is_ended_and_leaves_no_descriptor(host, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    before = psutil.Process().num_fds()

    assert "closed its stdout" in await host.send(tool_call("hush")).error()
    await until(lambda: psutil.Process().num_fds() <= before)


async def test_a_flood_on_stderr_is_read_at_a_bounded_rate(host, monkeypatch):
    sizes = []
    monkeypatch.setattr(process.StderrLog, "feed", lambda _, data: sizes.append(len(data)))
    host.send(tool_call("grumble"))
    await until(lambda: sizes)
    began, seen = time.monotonic(), len(sizes)
    await until(lambda: sum(sizes[seen:]) > 1 << 20)

    assert sum(sizes[seen:-1]) <= (time.monotonic() - began) * process.STDERR_BYTES_PER_SECOND


async def test_a_reply_that_is_not_read_holds_up_its_server(host):
    (reply := host.send(tool_call("flood"), await host.session())).upstream.pause()
    assert await host.pid(agent="billing")
    assert not reply.body

    reply.upstream.resume()
    await until(lambda: reply.body)


async def test_a_stray_line_is_a_failure_only_if_no_answer_follows(host, caplog):
    caplog.set_level(logging.INFO)
    pid = await host.pid()
    await host.call("babble", answers=True)
    host.later(60)
    assert await host.pid() == pid

    reply = host.send(tool_call("babble"))
    await until(lambda: caplog.text.count("not JSON-RPC: Listening on stdio") == 2)
    host.later(60)
    assert "not JSON-RPC" in await reply.error()
    assert host.status.last_error.endswith("Listening on stdio")


async def test_a_slow_tool_may_go_on_but_a_server_that_ignores_a_ping_is_hung(host):
    slow = host.send(tool_call("wait"), session := await host.session())
    for _ in range(2):
        host.later(1000)
        assert (await host.call("about", session))["received"][-2]["method"] == "ping"
    assert not slow.is_ended

    frozen = host.send(tool_call("freeze", id=2), session)
    host.later(1000)
    host.later(1000)
    assert "hangs" in await frozen.error()
    assert "hangs" in await slow.error()
    assert await host.pid(session)


async def test_a_server_that_never_answers_is_given_up(host):
    host.configure(stdio_route("tools", ["sleep", "600"], 'timeout = "20s"'))
    reply = host.send(request("initialize"))
    assert host.status.state == "starting"
    host.later(21)

    assert "didn't answer within 20 s" in await reply.error()


async def test_an_idle_server_is_stopped_unless_its_client_listens(host):
    quiet, listening = await host.session(), await host.session()
    host.send(session=listening, method="GET")
    pids = await host.pid(quiet), await host.pid(listening)
    host.later(servers.IDLE_SECONDS + 1)

    await until(lambda: is_gone(pids[0]))
    assert await host.pid(listening) == pids[1]
    assert await host.pid(quiet) != pids[0]
    assert host.status.restarts == 0


async def test_an_agent_and_its_sub_agents_have_a_share_of_the_processes(host, monkeypatch):
    monkeypatch.setattr(servers, "SPARE_SECONDS", PATIENCE)
    host.configure("[gateway]\nmax_servers = 4\n" + stdio_route("tools"))
    host.send(tool_call("wait"))

    assert "one agent's share" in await host.send(tool_call(), agent="support/helper").error()
    pids = [await host.pid(agent=name) for name in "abc"]
    assert "the gateway has 4" in await host.send(tool_call(), agent="d").error()

    monkeypatch.setattr(servers, "SPARE_SECONDS", 0)
    assert await host.pid(agent="d")
    await until(lambda: is_gone(pids[0]))


@pytest.mark.parametrize("how", ["halt", "death", "idleness", "shutdown"])
async def test_a_servers_descendants_end_with_it(host, how):
    session, other = await host.session(), await host.pid(agent="billing")
    pids = (await host.call("breed", session))["pids"]
    assert not any(map(is_gone, pids))

    if how == "halt":
        host.halted.add("support")
        host.servers.stop_halted(host.check)
        assert "halted" in await host.send(request("tasks/cancel"), session).error()
        assert await host.pid(agent="billing") == other
    elif how == "death":
        os.kill(pids[0], signal.SIGKILL)
    elif how == "idleness":
        host.later(servers.IDLE_SECONDS + 1)
    else:
        await host.servers.close()
    await until(lambda: all(map(is_gone, pids)))


async def test_a_reload_lets_calls_finish_and_then_runs_the_new_command(host):
    session = await host.session()
    pid, reply = await host.pid(session), host.send(tool_call("ask"), session)
    [asked] = await until(lambda: reply.messages)
    host.configure(stdio_route("tools", more='env = { NEW = "yes" }'))
    host.send({"jsonrpc": "2.0", "id": asked["id"], "result": {}}, session)
    assert "result" in await reply.last()
    host.later(0)

    assert await host.call("environment", session) == {"NEW": "yes"}
    pids = [pid, await host.pid(session)]
    host.configure("")
    await until(lambda: all(map(is_gone, pids)))
    assert host.servers.status() == []


async def test_stderr_is_shown_as_text_without_secrets_and_at_a_bounded_rate(host, caplog):
    caplog.set_level(logging.INFO)
    password, argument, token, key = "open sesame", "swordfish", "ghp_" + secrets.token_hex(18), secrets.token_hex(32)
    host.configure(stdio_route("tools", [*COMMAND, "--token", argument], f'env = {{ DB = "{password}" }}'))
    pem = f"-----BEGIN {'PRIVATE'} KEY-----\n{key}\n-----END PRIVATE KEY-----"
    await host.call("complain", text=f"\x1b[2Jusing {password}, {argument} and {token}\rhidden\n{pem}\n{'x' * 99_999}")
    await host.call("complain", text="again and again\n", times=20_000)
    await host.servers.close()

    assert caplog.messages[0].startswith("tools for support: \\x1b[2Jusing [redacted secret], [redacted secret] and [")
    assert not [each for each in (password, argument, token, key) if each in caplog.text]
    assert all(line.isprintable() and len(line) < 2100 for line in caplog.messages)
    assert "came too fast" in caplog.text
    assert len(caplog.messages) < 5000


JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner), max_leaves=5
)


@given(st.dictionaries(st.text(), JSON, max_size=3), st.integers() | st.text(), st.booleans())
def test_a_message_keeps_all_but_its_id_and_token_and_is_one_line(params, new_id, is_ascii):
    sent = request("tools/call", "old") | {"params": params | {"_meta": {"progressToken": "old", "other": 1}}}
    [message] = jsonrpc.read_server_messages(json.dumps(sent, indent="\r\n", ensure_ascii=is_ascii).encode())

    line = messages.line_for(messages.with_member(message, ("_meta", "progressToken"), new_id), new_id)

    sent["id"] = sent["params"]["_meta"]["progressToken"] = new_id
    assert (json.loads(line), len(line.splitlines())) == (sent, 1)
