"""Approvals through the real mitmdump, the real command and the official clients, on both stores."""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from tests.support.peers import peer
from tests.support.ports import PATIENCE, wait_for
from tests.support.stack import replicas, route
from tests.support.upstream import echo, tool_call
from wake_gateway.demo import tools
from wake_gateway.demo.agents import DemoAgent
from wake_gateway.demo.serving import serving

CALLERS = 200
RULES = """
[[rules]]
id = "big-refunds"
tools = ["refund"]
when = "args.amount > 500"
action = "ask"

[[rules]]
id = "careful"
routes = ["orders", "clerk"]
action = "ask"

[approvals]
hold = "1h"
"""


async def reply(text):
    return f"re: {text}"


@pytest.fixture(scope="module", params=[1, 2], ids=["sqlite", "two-replicas"])
def stacks(request, tmp_path_factory, shared_upstream):
    """Agents call the last, and operators the first."""
    folder = tmp_path_factory.mktemp("approvals")
    with ExitStack() as running:
        toml = RULES + route("crm", "mcp", f"{shared_upstream.url}/mcp")
        toml += route("orders", "mcp", running.enter_context(serving(lambda _: tools.crm())) + "/mcp")
        toml += route("clerk", "a2a", running.enter_context(peer(reply)) + "/")
        yield running.enter_context(
            replicas(folder, toml, request.getfixturevalue("postgres").database() if request.param > 1 else None)
        )


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.script, shared_upstream.received = echo, []
    return shared_upstream


def requests_of(stack, agent, count=1):
    def listed():
        return [each for each in stack.control("approvals") if each["caller"] == agent]

    wait_for(lambda: len(listed()) == count)
    return listed()


def send(stack, headers, amount=900, **more):
    connection = http.client.HTTPConnection("127.0.0.1", stack.ports["listen"], timeout=PATIENCE)
    body = json.dumps(tool_call("refund", {"amount": amount, **more}), ensure_ascii=False).encode()
    connection.request("POST", "/mcp/crm", body, headers | {"content-type": "application/json"})
    return connection


def cause_of(connection):
    with closing(connection):
        try:
            return connection.getresponse().getheader("wake-halt")
        except OSError:
            return "broken"


def test_the_official_clients_wait_through_a_hold_and_the_audit_agrees(stacks):
    agent = DemoAgent("patient", stacks[-1].base_url, {"patient": stacks[-1].token("patient")})

    async def message():
        return [said async for said in agent.send_message("clerk", "hello")]

    with ThreadPoolExecutor() as pool:
        called = pool.submit(asyncio.run, agent.call_tool("orders", "lookup_order", order="A-1"))
        messaged = pool.submit(asyncio.run, message())
        first, second = requests_of(stacks[0], "patient", 2)
        assert (called.done(), messaged.done()) == (False, False)
        assert f"Approved {first['id']}" in stacks[0].wake("approve", first["id"]).stdout
        stacks[0].control("approve", id=second["id"])

        assert (called.result(), messaged.result()) == ((True, "Order A-1 has shipped."), ["re: hello"])
    stacks[0].events(where=lambda each: "wake.brake.approval" in each, count=2)
    stacks[0].events("brake", where=lambda each: each["wake.brake.action"] == "approve", count=2)
    assert stacks[0].wake_json("audit")["findings"] == []


def test_an_approver_sees_hidden_characters_and_the_model_is_told_of_a_denial(stacks, upstream):
    held = send(stacks[-1], stacks[-1].headers("sly"), to="a\u202eb\u200b\ufe0f\x9b[bold]")
    [request] = requests_of(stacks[0], "sly")

    assert r'"to": "a\u202eb\u200b\ufe0f\x9b[bold]"' in stacks[0].wake("approvals").stdout
    approve = {"jsonrpc": "2.0", "id": 1, "method": "approve", "params": {"id": request["id"]}}
    url = f"https://127.0.0.1:{stacks[0].ports['control']}/"
    with pytest.raises(httpx.TransportError):
        httpx.post(url, json=approve, headers=stacks[0].headers("sly"), verify=False, trust_env=False)
    stacks[0].wake("deny", request["id"], "--reason", "Not our customer")
    with closing(held):
        assert b"Not our customer" in held.getresponse().read()
    assert not upstream.received


def test_a_halt_cuts_a_held_call(stacks, upstream):
    held = send(stacks[-1], stacks[-1].headers("rogue"))
    [request] = requests_of(stacks[0], "rogue")

    halt = stacks[0].control("halt", agents=["rogue"], force=True)
    assert (halt["cut"], cause_of(held)) == (1, halt["id"])
    stacks[0].control("approve", id=request["id"])
    assert cause_of(send(stacks[-1], stacks[-1].headers("rogue"))) == halt["id"]
    assert not upstream.received


def test_the_call_of_a_caller_that_left_is_not_sent(stacks, upstream):
    headers = stacks[-1].headers("hasty")
    with closing(send(stacks[-1], headers)):
        [request] = requests_of(stacks[0], "hasty")
    stacks[0].events("denied", agent="hasty")
    stacks[0].control("approve", id=request["id"])

    # This would be held if the first call had used the approval.
    assert cause_of(send(stacks[0], headers)) is None
    assert len(upstream.received) == 1


def test_racing_callers_and_a_kill_get_one_call_through(stacks, upstream):
    headers, doomed = stacks[0].headers("racer"), stacks[-1]
    racers = [send(stacks[number % len(stacks)], headers) for number in range(CALLERS)]
    changed = send(stacks[0], headers, 901)
    [request] = [each for each in requests_of(stacks[0], "racer", 2) if "900" in each["arguments"]]
    stacks[0].control("approve", id=request["id"])
    wait_for(lambda: upstream.received)
    doomed.kill_gateway()
    doomed.start_gateway()

    racers += [send(stack, headers) for stack in stacks]
    assert request["id"] not in [each["id"] for each in requests_of(stacks[0], "racer", 2)]
    for each in requests_of(stacks[0], "racer", 2):
        stacks[0].control("deny", id=each["id"])
    assert [cause_of(each) for each in racers].count(None) <= 1
    assert cause_of(changed) is not None
    assert [each.json["params"]["arguments"] for each in upstream.received] == [{"amount": 900}]
