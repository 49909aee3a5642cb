"""The brake's promises under races, kills and replicas, through the real mitmdump."""

import http.client
import json
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from tests.support.brakes import lose_state
from tests.support.ports import PATIENCE, wait_for
from tests.support.postgres import Link, run_sql
from tests.support.stack import ADDON, Stack
from tests.support.upstream import a2a_message, echo, sse_data, tool_call
from wake.quarantine import Quarantine

CALLERS = 200
NO_PAY = '[[flow.rules]]\nid = "no-pay"\ntools = ["pay"]\nforbid_origins = ["tool:fetch"]\n'
BUDGET = 'id = "run"\nagents = ["billing"]\n[[budget]]\ntools = ["refund"]\ncalls = 10\n'
# SIGSTOP mostly finds the loop waiting, and then its timers come first. Frozen in a callback, it sees sockets first.
FREEZER = """
import asyncio, pathlib, signal
def running():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, pathlib.Path("thaw").read_bytes)
"""


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.script, shared_upstream.received = answer, []
    return shared_upstream


def answer(request):
    if request.json.get("method") == "SendMessage":
        return request.result({"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": [{"text": "ok"}]}})
    return echo(request)


def streaming_until(returned):
    """The tool `stream` sends events for ever, and marks as late those that it sends once `returned` is set.

    So does `murmur`, in comments, which bring no origin for the brake to note.
    """

    def script(request):
        if (name := request.json["params"].get("name")) not in ("stream", "murmur"):
            return answer(request)
        request.begin()
        while not request.hung_up.wait(0.1):
            said = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"late": returned.is_set()}}
            request.chunk(f"{'data' if name == 'stream' else ''}: {json.dumps(said)}\n\n".encode())
        return None

    return script


@contextmanager
def gateways(folder, upstream, urls, lease="60s", **options):
    """One gateway for each state URL, joined as the docs say, with one collector."""
    toml = NO_PAY + f'[routes.crm]\nkind = "mcp"\nupstream = "{upstream.url}/mcp"\n'
    toml += "".join(f'[routes.{name}]\nkind = "a2a"\nupstream = "{upstream.url}/"\n' for name in ("relay", "payer"))
    with ExitStack() as running:
        stacks = []
        for number, url in enumerate(urls):
            text = toml + (f'[state]\nurl = "{url}"\nlease = "{lease if number else "60s"}"\n' if url else "")
            if stacks:
                text += f'[collector]\nlisten = "127.0.0.1:{stacks[0].ports["collector"]}"\n'
                left_out = shutil.ignore_patterns("log", "spool", "collector")
                shutil.copytree(stacks[0].home, folder / str(number) / ".wake", ignore=left_out)
            stacks.append(running.enter_context(Stack(folder / str(number), text, collector=not stacks, **options)))
        yield stacks


@pytest.fixture(scope="module", params=[1, 3], ids=["sqlite", "three-replicas"])
def stacks(request, tmp_path_factory, shared_upstream):
    url = request.getfixturevalue("postgres").database() if request.param > 1 else None
    with gateways(tmp_path_factory.mktemp("races"), shared_upstream, [url] * request.param) as running:
        yield running


@contextmanager
def post(stack, headers, body, path="/mcp/crm"):
    with closing(http.client.HTTPConnection("127.0.0.1", stack.ports["listen"], timeout=PATIENCE)) as connection:
        connection.request("POST", path, json.dumps(body), headers | {"content-type": "application/json"})
        yield connection.getresponse()


def cause(stack, headers, body, path="/mcp/crm"):
    """What refused the call, if anything did."""
    with post(stack, headers, body, path) as reply:
        text = reply.read()
        assert reply.status == 200 or reply.getheader("wake-halt"), text
        return reply.getheader("wake-halt")


def names_of(upstream):
    return [each.json["params"].get("name") for each in upstream.received]


def test_nothing_covered_passes_after_a_halt_returns(stacks, upstream):
    returned, streaming, called = threading.Event(), set(), set()

    def listen(number, stack, headers):
        with post(stack, headers, tool_call("stream")) as reply:
            heard = reply.readline()
            streaming.add(number)
            return heard + reply.read()

    def hammer(number, stack, headers):
        while True:
            late = returned.wait(0.1)
            if cause(stack, headers, tool_call("late" if late else "early")) is None:
                called.add(number)
            if late:
                return

    upstream.script = streaming_until(returned)
    callers = [(n, stacks[n % len(stacks)], stacks[0].headers(f"rogue/worker#{n}")) for n in range(CALLERS)]
    with ThreadPoolExecutor(CALLERS) as pool:
        try:
            streams = [pool.submit(listen, *each) for each in callers[: CALLERS // 2]]
            hammers = [pool.submit(hammer, *each) for each in callers[CALLERS // 2 :]]
            wait_for(lambda: len(streaming | called) == CALLERS, "every caller to be under way")
            halt = stacks[-1].wake_json("halt", "rogue")
            acknowledged = time.time_ns()
        finally:
            returned.set()
        heard = [each.result() for each in streams]
        assert [each.result() for each in hammers] == [None] * len(hammers)

    assert "late" not in names_of(upstream)
    assert not any(b'"late": true' in text for text in heard)
    assert all(halt["id"].encode() in text for text in heard)
    assert halt["cut"] >= len(streams)
    assert [each["state"] for each in halt["replicas"]] == (["confirmed"] * 3 if len(stacks) > 1 else [])
    assert cause(stacks[0], stacks[0].headers("bystander"), tool_call("other")) is None
    for stack in stacks:
        stack.flush()
    [change] = stacks[0].events("brake", where=lambda each: each.get("wake.brake.id") == halt["id"])
    assert change.entry.valid
    admitted = [each.entry.start_ns for each in stacks[0].events("tool_call") if "rogue" in each.agent]
    assert max(admitted) < change.entry.end_ns < acknowledged


def test_a_budget_holds_through_a_race_and_a_kill(stacks, upstream):
    victim, headers = stacks[-1], stacks[0].headers("billing")
    (victim.folder / "run.toml").write_text(BUDGET)
    victim.wake("charter", "put", "run.toml")

    def script(request):
        if len(upstream.received) >= 3 and victim.gateway is doomed:
            doomed.kill()
        answer(request)

    def refund(number):
        with suppress(OSError, http.client.HTTPException):
            return cause(stacks[number % len(stacks)], headers, tool_call("refund"))
        return "killed"

    upstream.script, doomed = script, victim.gateway
    with ThreadPoolExecutor(CALLERS) as pool:
        first = list(pool.map(refund, range(CALLERS)))
        assert doomed.wait(PATIENCE) == -signal.SIGKILL
        victim.start_gateway()
        second = list(pool.map(refund, range(CALLERS)))

    assert "killed" in first or len(stacks) > 1
    assert 3 <= len(upstream.received) <= 10
    assert second.count("charter:run") >= CALLERS - 7
    assert victim.wake_json("charter", "list")[0]["used"] == [10]


def test_content_cannot_be_laundered(stacks, upstream):
    first, middle, last = stacks[0], stacks[len(stacks) // 2], stacks[-1]
    headers = first.headers
    assert cause(last, headers("payer"), tool_call("pay")) is None
    assert cause(first, headers("reader/scout#1"), tool_call("fetch")) is None
    assert cause(middle, headers("reader"), a2a_message(), "/a2a/relay") is None
    assert cause(last, headers("relay/fresh#2"), a2a_message(), "/a2a/payer") is None
    assert cause(first, headers("asker"), a2a_message(), "/a2a/payer") is None
    tainted = [headers(name) for name in ("reader/fresh#9", "relay", "payer", "asker")]
    tainted.append(headers("delegate", subject="user-1", via=["payer"]))

    assert [cause(middle, each, tool_call("pay")) for each in tainted] == ["policy:no-pay"] * 5
    last.flush()
    last.kill_gateway()
    last.start_gateway()
    assert [cause(last, each, tool_call("pay")) for each in tainted] == ["policy:no-pay"] * 5
    assert cause(last, headers("stranger", subject="user-1"), tool_call("pay")) is None
    assert names_of(upstream).count("pay") == 2
    assert first.events("denied", agent="payer")[0].payload["origins"] == ["tool:fetch"]


def test_a_halt_reaches_the_sdk_and_outlasts_a_kill_but_a_lost_state_passes_nothing(tmp_path, upstream):
    with gateways(tmp_path, upstream, [None]) as [stack]:
        with closing(Quarantine(stack.rules_url, agent="support")):
            wait_for(lambda: any(each["via"] == "sdk" for each in stack.control("agents")), "the SDK's first poll")
            halt = stack.wake_json("halt", "support/researcher#7", "--wait", "60s")
        assert [each["confirmed"] for each in halt["processes"]] == [True]
        stack.kill_gateway()
        stack.start_gateway()
        assert cause(stack, stack.headers("support/researcher#7"), tool_call()) == halt["id"]

        stack.kill_gateway()
        lose_state(stack.home)
        assert "never remakes" in stack.wake("init", status=1).stderr
        stack.start_gateway()
        assert cause(stack, stack.headers("support"), tool_call()) == "uninitialized-state"
        assert upstream.received == []
        stack.wake("state", "reset")
        assert cause(stack, stack.headers("support"), tool_call()) is None
        assert {each["wake.brake.action"] for each in stack.events("brake", count=2)} == {"halt", "reset"}


def test_a_call_that_no_budget_or_rule_concerns_is_answered_without_the_database(tmp_path, upstream, postgres):
    with Link(postgres, postgres.database()) as link, gateways(tmp_path, upstream, [link.url]) as [stack]:
        (stack.folder / "run.toml").write_text(BUDGET)
        stack.wake("charter", "put", "run.toml")
        # Any result may bring back forbidden text, so every flow rule concerns it.
        stack.path.write_text(stack.path.read_text().replace(NO_PAY, ""))
        stack.control("reload")
        headers, link.broken = stack.headers("billing"), True
        with post(stack, headers, tool_call("lookup")) as reply:
            assert b"lookup" in reply.read()
        with post(stack, headers, a2a_message(), "/a2a/relay") as reply:
            assert json.load(reply)["result"]["message"]["parts"] == [{"text": "ok"}]
        link.broken = False
        assert {each["origin"] for each in stack.control("origins", agent="relay")} >= {"agent:billing", "tool:lookup"}


def test_a_task_begun_without_the_database_is_linked_on_another_replica(tmp_path, upstream, postgres):
    url, task = postgres.database(), {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}
    upstream.script = lambda request: request.result({"task": task} if "message" in request.json["params"] else task)
    with Link(postgres, url) as link, gateways(tmp_path, upstream, [url, link.url]) as (near, far):
        far.path.write_text(far.path.read_text().replace(NO_PAY, ""))
        far.control("reload")
        wait_for(lambda: "has other agents, routes or rules" in near.wake("status", status=None).stdout, "the odd one")
        headers, link.broken = near.headers("billing"), True
        with post(far, headers, a2a_message(), "/a2a/relay") as reply:
            assert json.load(reply)["result"] == {"task": task}
        link.broken = False
        wait_for(lambda: run_sql(url, "SELECT 1 FROM wake_marks WHERE space = 'links'"), "the link to be saved")
        poll = {"jsonrpc": "2.0", "id": 2, "method": "GetTask", "params": {"id": "t"}}
        assert cause(near, headers, poll, "/a2a/relay") is None
        far.flush()
        logged = near.events("agent_message", count=3)
    [message] = [each for each in logged if each["wake.a2a.direction"] == "message"]
    assert [each.parents for each in logged if each is not message] == [[message.id]] * 2


def test_what_needs_affinity_works_with_it_and_fails_clearly_without(tmp_path, upstream, postgres):
    def script(request):
        if request.method == "POST" and "mcp-session-id" not in request.headers:
            return request.reply(status=202)
        request.begin()
        if request.method == "POST":
            request.event("", id="1")
            return request.end()
        if "last-event-id" not in request.headers:
            request.event("/messages", name="endpoint")
        elif "x-has-result" in request.headers:
            request.event({"jsonrpc": "2.0", "id": 1, "result": {"content": []}}, id="2")
        else:
            request.event({"jsonrpc": "2.0", "method": "notifications/progress", "params": {}})
        return request.hold()

    def resume(client, **more):
        return client.stream("GET", "/mcp/crm", headers={"mcp-session-id": "s", "last-event-id": "1"} | more)

    upstream.script = script
    with gateways(tmp_path, upstream, [postgres.database()] * 2) as (one, other):
        here, there = one.client("support"), other.client("support")
        with here.stream("GET", "/mcp/crm") as stream:
            lines = stream.iter_lines()
            endpoint = next(line for line in lines if line.startswith("data:"))[5:].strip()
            assert here.post(endpoint, json=tool_call() | {"method": "ping"}).status_code == 202
            stray = there.post(endpoint, json=tool_call())
            assert (stray.status_code, "on another gateway" in stray.json()["error"]["message"]) == (404, True)
            told = next(each for each in lines if "another gateway" in each)
            assert (json.loads(told[5:])["id"], "load balancer" in told) == (1, True)

        here.post("/mcp/crm", json=tool_call(), headers={"mcp-session-id": "s"})
        with resume(there, **{"x-has-result": "1"}) as stream:
            assert "through another gateway" in next(sse_data(stream))["error"]["message"]
        with resume(here) as stream:
            events = sse_data(stream)
            assert next(events)["method"] == "notifications/progress"
            halt = other.control("halt", agents=["support"], reason="drill")
            [last] = [each for each in events if "id" in each]
            assert (last["id"], f"({halt['id']}): drill" in last["result"]["content"][0]["text"]) == (1, True)


def test_a_replica_that_is_cut_off_or_frozen_passes_nothing_after_a_halt(tmp_path, upstream, postgres):
    url, freezer = postgres.database(), tmp_path / "freezer.py"
    freezer.write_text(ADDON.read_text() + FREEZER)
    with (
        Link(postgres, url) as link,
        gateways(tmp_path, upstream, [url, link.url], lease="2s", addon=freezer) as (near, far),
    ):
        wait_for(lambda: cause(far, near.headers("rogue"), tool_call()) is None, "the second replica")
        link.broken = True
        halt = near.wake_json("halt", "rogue", "--force")
        assert sorted(each["state"] for each in halt["replicas"]) == ["confirmed", "lost its lease"]
        assert cause(far, near.headers("rogue"), tool_call("late")) == "unreadable-state"
        status = near.wake("status").stdout
        assert f"(pid {near.gateway.pid}), this one\n" in status
        assert f"(pid {far.gateway.pid}): lost its lease\n" in status
        link.broken = False
        wait_for(lambda: cause(far, near.headers("rogue"), tool_call("late")) == halt["id"], "the replica's return")

        returned = threading.Event()
        upstream.script = streaming_until(returned)
        with post(far, near.headers("other"), tool_call("murmur")) as stream, ThreadPoolExecutor(1) as pool:
            stream.readline()
            os.mkfifo(far.folder / "thaw")
            far.gateway.send_signal(signal.SIGUSR1)
            with (far.folder / "thaw").open("wb"):
                assert "lost its lease" in near.wake("halt", "other", "--force").stdout
                returned.set()
                waiting = pool.submit(cause, far, near.headers("other"), tool_call("late"))
                # Late bytes gather at the frozen replica's sockets.
                time.sleep(0.3)
            assert waiting.result() is not None
            assert b'"late": true' not in stream.read()
    assert "late" not in names_of(upstream)
