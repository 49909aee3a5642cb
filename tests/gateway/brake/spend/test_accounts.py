"""Busy accounts, which are drawn on in blocks, and long prompts, which are bounded by earlier turns."""

import asyncio
import json
import random
import re

import pytest

from tests.support import brakes
from tests.support.rig import ROUTES, Rig
from tests.support.spending import CHAT, limit, reply, request
from wake_collector.content.models.usage import Usage
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.brake.spend import ledger, meter
from wake_gateway.brake.spend.demands import Demand

CALL = [brakes.tool("support")]


def stored(gateway, kind="used"):
    rows = gateway.brake.store.databases["wake_counts"].read("SELECT key, used FROM wake_counts")
    return sum(used for key, used in rows if key.endswith(kind))


async def admitted(gateway, most):
    for count in range(most):
        if await gateway.denial(*CALL):
            return count
    return most


@pytest.mark.anyio
async def test_few_calls_of_a_busy_account_need_the_store_and_the_rest_is_given_back(tmp_path, url, monkeypatch):
    trips, reserve = [], ledger.Ledger.reserve
    monkeypatch.setattr(ledger.Ledger, "reserve", lambda *given: trips.append(1) or reserve(*given))
    async with brakes.Gateway(brakes.configure(tmp_path, limit("calls = 1_000_000"), url)) as gateway:
        assert await admitted(gateway, 1500) == 1500
        assert len(trips) < 50
        assert 1500 <= stored(gateway) <= 3500

        await gateway.restart()

        await brakes.eventually(lambda: (stored(gateway), stored(gateway, "open")) == (1500, 0))


@pytest.mark.anyio
@pytest.mark.parametrize(("allowed", "forfeited"), [(1000, 0), (5000, 5)])
async def test_a_crash_forfeits_at_most_a_thousandth_and_passes_nothing(tmp_path, monkeypatch, allowed, forfeited):
    monkeypatch.setattr(meter, "WAIT_SECONDS", 0)
    async with brakes.Gateway(brakes.configure(tmp_path, limit(f"calls = {allowed}"))) as gateway:
        await admitted(gateway, 23)
        gateway.brake.meter.accounts.forget()

        assert allowed - forfeited <= 23 + await admitted(gateway, allowed) <= allowed


@pytest.mark.anyio
async def test_a_replica_waits_for_the_block_that_an_idle_one_holds(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(ledger, "BLOCK_SHARE", 2)
    config = brakes.configure(tmp_path, limit("calls = 40"), postgres.database())
    async with brakes.Gateway(config) as idle, brakes.Gateway(config, create=False) as busy:
        await admitted(idle, 3)

        causes = await asyncio.gather(*(busy.cause(*CALL) for _ in range(50)))

        assert (causes.count(None), causes.count("limit:cap")) == (37, 13)


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(3))
async def test_the_store_ends_with_exactly_what_was_used(tmp_path, monkeypatch, seed):
    chance, clock, total, under_way = random.Random(seed), [1_800_000_000.0], 0, []
    monkeypatch.setattr(meter, "time", lambda: clock[0])
    toml = limit("tokens = 2_000_000", per="10m") + limit("calls = 50_000", per="10m", id="calls")
    async with brakes.Gateway(brakes.configure(tmp_path, toml)) as gateway:
        for step in range(700):
            clock[0] += chance.random() / 10
            if step < 600:
                demand = Demand("", "m", chance.randrange(500), 100)
                reserved = await gateway.brake.meter.reserve(CALL, (), lambda demand=demand: demand)
                under_way.insert(chance.randrange(len(under_way) + 1), reserved)
            while len(under_way) > (chance.randrange(5) if step < 600 else 0):
                if tokens := chance.choice([0, 5, 50, 90, 700]):
                    under_way.pop().settle(Usage(tokens))
                    total += tokens + 1
                else:
                    under_way.pop().release()
            assert stored(gateway) >= total
        await gateway.brake.meter.accounts.give_back()

        assert (stored(gateway), stored(gateway, "open")) == (total, 0)


@pytest.mark.anyio
async def test_calls_keep_waiting_while_others_end(tmp_path, monkeypatch):
    """Each round of calls ends 4 seconds after it began, and uses a quarter of the input that it reserved."""
    clock, under_way = [0], []
    monkeypatch.setattr(meter, "monotonic", lambda: clock[0])
    monkeypatch.setattr(meter, "RETRY_SECONDS", 0)
    async with brakes.Gateway(brakes.configure(tmp_path, limit("tokens = 1_000_000"))) as gateway:

        async def call():
            found = await gateway.brake.meter.reserve(CALL, (), lambda: Demand("", "m", 40_000, 100))
            under_way.extend([] if isinstance(found, Denial) else [found])

        calls = asyncio.gather(*(call() for _ in range(200)))
        while not calls.done() or under_way:
            for _ in range(300):
                await asyncio.sleep(0)
            while under_way:
                under_way.pop().settle(Usage(10_000, 100))
            clock[0] += 4

        assert 850_000 < stored(gateway) <= 1_000_000


def tokens_of(body):
    return len(json.dumps(body)) // 4


@pytest.mark.parametrize("marks", [False, True])
def test_a_long_conversation_uses_nearly_all_of_its_limit(tmp_path, marks):
    history, spent = [{"role": "user", "content": "word " * 40_000}], 0
    with Rig(tmp_path, ROUTES + limit("tokens = 600_000")) as rig:
        while True:
            last = history[-1] | ({"cache_control": {"type": "ephemeral"}} if marks else {})
            body = request(100, messages=[*history[:-1], last])
            if not (talk := rig.post("support", CHAT, body)).sent:
                break
            talk.reply(reply(tokens_of(body), 50))
            spent += tokens_of(body) + 50
            history += [{"role": "assistant", "content": "hi"}, {"role": "user", "content": "more " * 100}]

    assert 0.85 * 600_000 < spent <= 600_000


def test_only_a_request_that_adds_to_a_counted_one_reserves_less(tmp_path):
    first = {"role": "user", "content": "word " * 4000}
    tools = [{"type": "function", "defer_loading": True, "description": "word " * 4000}]

    def wanted(rig, agent="support", **more):
        refused = rig.post(agent, CHAT, request(90_000, **{"messages": [first]} | more))
        return int(re.search(r"could use ([\d,]+)", refused.text)[1].replace(",", "")) - 90_000

    with Rig(tmp_path, ROUTES + limit("tokens = 140_000", 'callers = ["*"]')) as rig:
        rig.post("support", CHAT, request(90_000, messages=[first], tools=tools)).reply(reply(5000, 0))
        rig.post("estimated", CHAT, request(90_000, messages=[first])).reply({"choices": []})
        rig.post("support", CHAT, request(90_000, messages=[first])).reply(reply(5000, 90_000))

        assert 5000 < wanted(rig) < 5200
        assert 25_000 < wanted(rig, messages=[first, first]) < 25_200
        for changed in ({"model": "gpt-4.1"}, {"messages": [first | {"role": "system"}]}, {"tools": tools}):
            assert wanted(rig, **changed) > 20_000
        assert min(wanted(rig, "other"), wanted(rig, "estimated")) > 20_000
