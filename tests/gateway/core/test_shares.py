"""One agent can't use up what all share, and a caller that is refused anyway costs next to nothing."""

import asyncio
import gc
import gzip
import json
import tracemalloc
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rig import ROUTES, Rig, result, rpc
from tests.support.upstream import a2a_message, tool_call
from wake_gateway.capture.fair_cache import FairCache
from wake_gateway.config.gateway import GatewaySettings
from wake_gateway.core.limits import shares
from wake_gateway.core.routes import Site

MIB = 1 << 20
ZEROS = b"[" + b"0," * (2 * MIB) + b"0]"
OBJECTS = b"[" + b"{}," * MIB + b"{}]"
KEYS = b"{" + b'"k":0,' * MIB + b'"k":0}'


def limited(tmp_path, settings):
    return Rig(tmp_path, f"[gateway]\n{settings}\n{ROUTES}")


@contextmanager
def memory():
    """On exit, the list holds the peak and what is still kept."""
    tracemalloc.start()
    try:
        yield (used := [])
        gc.collect()
        used += reversed(tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()


def filled(message, value):
    return json.dumps(message).encode().replace(b'"VALUE"', value)


@pytest.fixture(autouse=True)
def _refusals_are_prompt(monkeypatch):
    monkeypatch.setattr(shares, "MAX_REFUSAL_DELAY_SECONDS", 0)


@pytest.mark.parametrize("target", ["/model/llm/messages", "/mcp/crm", "/a2a/billing"])
@pytest.mark.parametrize("why", ["halted", "unknown"])
def test_the_body_of_a_caller_that_is_refused_anyway_is_not_inflated(tmp_path, target, why):
    bomb = gzip.compress(b'{"messages":%b}' % (ZEROS * 4))
    with Rig(tmp_path, "[agents.halted]\n" + ROUTES) as rig:
        cause = rig.halt("halted").id if why == "halted" else "unknown-caller"
        rig.post(why, target, {})

        with memory() as used:
            talk = rig.post(why, target, bomb, content_encoding="gzip")

    assert (talk.sent, talk.cause) == (None, cause)
    assert used[0] < MIB
    assert len(rig.events("denied")[-1].raw) < 40_000


@pytest.mark.parametrize("order", [("jsonrpc", "id", "method", "params"), ("method", "params", "jsonrpc", "id")])
def test_a_large_call_that_is_not_read_is_still_refused_in_its_own_protocol(rig, order):
    call = tool_call(arguments={"id": 99, "text": "x" * 200_000}, id="mine")
    rig.halt("support")

    talk = rig.post("support", "/mcp/crm", {key: call[key] for key in order})

    assert (talk.status, talk.json["id"], talk.json["result"]["isError"]) == (200, "mine", True)
    assert rig.events("denied")[0].payload["truncated"] is True


@pytest.mark.parametrize("value", [ZEROS, OBJECTS, KEYS], ids=["zeros", "objects", "keys"])
@pytest.mark.parametrize(
    ("target", "message", "answer"),
    [
        ("/model/llm/messages", {"messages": "VALUE"}, {}),
        ("/model/llm/messages", {"model": "VALUE"}, {}),
        ("/model/llm/embeddings", {}, {"data": "VALUE"}),
        ("/mcp/crm", "VALUE", {}),
        ("/mcp/crm", tool_call(id="VALUE"), {}),
        ("/mcp/crm", tool_call(_meta="VALUE"), {}),
        ("/mcp/crm", tool_call(arguments="VALUE", requestState="VALUE"), {}),
        ("/mcp/crm", rpc("vendor/act", note="VALUE"), {}),
        ("/mcp/crm", rpc("subscriptions/listen", notifications={"taskIds": "VALUE"}), {}),
        ("/mcp/crm", tool_call(), "VALUE"),
        ("/mcp/crm", tool_call(), result(task="VALUE")),
        ("/mcp/crm", rpc("tools/list"), result(tools="VALUE")),
        ("/a2a/billing", a2a_message(metadata="VALUE"), result(artifacts="VALUE")),
        ("/page", "VALUE", {}),
    ],
)
def test_memory_follows_the_size_of_a_body_and_not_the_count_of_its_values(
    rig_with_hosts, target, message, answer, value
):
    rig, body, reply = rig_with_hosts, filled(message, value), filled(answer, value)
    site = Site("http", "web.test", 80) if target == "/page" else None

    with memory() as used:
        talk = rig.post("support", target, body, site=site)
        talk.sent and talk.reply(reply)

    assert used[0] < 6 * (len(body) + len(reply))


@pytest.fixture(scope="module")
def rig_with_hosts(tmp_path_factory):
    with limited(tmp_path_factory.mktemp("hosts"), 'allow_hosts = ["web.test"]') as rig:
        yield rig


def test_a_reply_with_very_many_values_still_gives_its_usage(rig):
    rig.post("support", "/model/llm/embeddings", {}).reply(b'{"data": %b, "usage": {"prompt_tokens": 7}}' % ZEROS)

    assert rig.events()[0]["gen_ai.usage.input_tokens"] == 7


def test_a_flood_of_refusals_is_counted(rig):
    halt = rig.halt("rogue")

    for _ in range(3000):
        rig.post("rogue/worker", "/mcp/crm", tool_call())
    rig.post("support", "/mcp/crm", b"not JSON")
    assert [event["wake.denied.count"] for event in rig.around.begun] == [1]
    rig.tick()

    flood = [event for event in rig.events("denied") if event["wake.brake.halt_id"] == halt.id]
    assert sum(event.get("wake.denied.count", 1) for event in flood) == 3000
    assert shares.LOGGED_REFUSALS_BURST < len(flood) < 2000
    assert [event.agent for event in rig.events("denied") if event not in flood] == ["support"]


def test_unread_replies_use_up_only_their_agents_share(tmp_path):
    big = result(content=["x" * 2 * MIB])
    with limited(tmp_path, f"max_buffer_bytes = {16 * MIB}") as rig:
        talks = [rig.post("rogue", "/mcp/crm", tool_call()).reply(big, is_read=False) for _ in range(5)]

        assert [talk.status for talk in talks] == [200, 200, 200, 503, 503]
        assert "did reach its upstream" in talks[-1].text
        assert rig.post("support", "/mcp/crm", tool_call()).reply(big).status == 200
        talks[0].hang_up()
        assert rig.post("rogue", "/mcp/crm", tool_call()).reply(big).status == 200
        for talk in talks:
            talk.hang_up()
        assert (rig.gateway.shares.bytes, rig.gateway.shares.open) == (0, 0)


@pytest.mark.parametrize("encoding", [None, "gzip"])
def test_uploads_to_a_busy_upstream_use_up_only_their_agents_share(tmp_path, encoding):
    body = json.dumps(tool_call(arguments={"text": "x" * 2 * MIB})).encode()
    body = gzip.compress(body) if encoding else body
    with limited(tmp_path, f"max_buffer_bytes = {16 * MIB}") as rig:
        talks = [rig.post("rogue", "/mcp/crm", body, content_encoding=encoding) for _ in range(4)]

        assert [(talk.status, talk.cause) for talk in talks] == [(None, None)] * 2 + [(503, "overloaded")] * 2
        assert (talks[-1].headers["retry-after"], talks[-1].json["id"]) == ("1", 1)
        assert rig.post("support", "/mcp/crm", body, content_encoding=encoding).sent


def test_an_event_that_never_ends_uses_up_only_its_agents_share(tmp_path):
    with limited(tmp_path, f"max_buffer_bytes = {4 * MIB}") as rig:
        talk = rig.post("rogue", "/mcp/crm", tool_call()).begin().chunk(b"data: " + b"x" * 3 * MIB)

    assert "max_buffer_bytes" in talk.data[-1]["error"]["message"]


def test_a_finished_call_keeps_no_payload(rig):
    def call(number):
        talk = rig.post("support", "/mcp/crm", tool_call(arguments={"a": "x" * 250_000}, id=number), mcp_session_id="s")
        talk.begin().event(result(number, content=["x" * 250_000]), id=number).finish()
        rig.around.clear()

    call(1)
    with memory() as used:
        for number in range(2, 42):
            call(number)

    assert used[1] < MIB


def test_an_agent_past_its_rate_gets_429_and_others_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "monotonic", lambda: now)
    now = 1000.0
    with limited(tmp_path, "agent_calls_per_second = 2") as rig:
        talks = [rig.post(f"rogue/worker#{number}", "/mcp/crm", tool_call()).hang_up() for number in range(21)]

        assert [talk.status for talk in talks] == [None] * 20 + [429]
        assert (talks[-1].cause, talks[-1].headers["retry-after"]) == ("rate-limited", "1")
        assert "x-should-retry" not in talks[-1].headers
        now += 0.5
        assert [rig.post("rogue", "/mcp/crm", tool_call()).status for _ in range(2)] == [None, 429]
        now += 60
        assert rig.post("support", "/mcp/crm", tool_call()).sent
        assert [rig.post("rogue", "/mcp/crm", tool_call()).status for _ in range(3)] == [None, None, 429]


@pytest.mark.anyio
async def test_a_heavy_callers_calls_queue_only_while_another_agent_is_calling(monkeypatch):
    monkeypatch.setattr(shares, "monotonic", lambda: 1000.0)
    fleet, started = shares.Shares(GatewaySettings(agent_calls_per_second=64)), []

    async def call(agent):
        share = fleet.of(agent)
        assert fleet.open_call(share) is None
        if share.must_queue:
            await share.take_turn()
        started.append(agent)

    await asyncio.gather(*map(call, ["rogue"] * 20 + ["support"]))
    assert started.index("support") == 20
    started.clear()
    await asyncio.gather(*map(call, ["rogue"] * 40 + ["support"]))
    assert (started.index("support"), len(started)) == (16, 41)


def test_an_exchange_takes_its_turn_once_its_agent_is_a_heavy_caller(tmp_path, monkeypatch):
    async def take_turn(share):
        queued.append(share.agent)

    queued = []
    monkeypatch.setattr(shares, "monotonic", lambda: 1000.0)
    monkeypatch.setattr(shares.Share, "take_turn", take_turn)
    with limited(tmp_path, "agent_calls_per_second = 8") as rig:
        assert all(rig.post(agent, "/mcp/crm", tool_call()).sent for agent in ["support", *["rogue"] * 4, "support"])

    assert queued == ["rogue"] * 2


def test_an_agent_with_too_many_open_calls_gets_429_and_others_do_not(tmp_path):
    with limited(tmp_path, "agent_open_calls = 3") as rig:
        talks = [rig.post("rogue", "/model/llm/messages", {}) for _ in range(4)]

        assert [talk.status for talk in talks] == [None, None, None, 429]
        assert talks[-1].json["error"]["type"] == "rate_limit_error"
        assert rig.post("support", "/mcp/crm", tool_call()).sent
        talks[0].hang_up()
        assert rig.post("rogue", "/mcp/crm", tool_call()).sent


def test_greedy_agents_together_leave_room_for_another(rig):
    rig.gateway.shares.max_connections = 64

    admitted = [sum(bool(rig.get(f"rogue{n}", "/mcp/crm").sent) for _ in range(40)) for n in range(4)]

    assert admitted == [32, 16, 8, 4]
    assert rig.post("support", "/mcp/crm", tool_call()).sent


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.integers(1, 20)), max_size=200))
def test_a_cache_stays_within_its_bound_and_keeps_a_modest_agents_entries(puts):
    cache = FairCache(100)
    cache.put("modest", "kept", 5, 5)

    for agent, key, size in puts:
        cache.put(agent, key, size, size)

        assert sum(cache.values()) <= 100
        assert cache.get("kept") == 5
