import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.support.brakes import OPERATOR, Gateway, configure, eventually, lose_state
from wake.rules import HaltRule, QuarantineRule, Rules
from wake_gateway.brake.rules_port import rules_app

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def port(gateway):
    async with TestClient(TestServer(rules_app(gateway.brake))) as client:
        yield client


async def poll(client, process, agent, **query):
    reply = await client.get("/v1/rules", params={"process": process, "agent": agent, **query})
    return msgspec.json.decode(await reply.read(), type=Rules)


@asynccontextmanager
async def following(clients, process, agent):
    """An SDK process behind a load balancer. Gives every set of rules that it has had."""
    had = [await poll(clients[0], process, agent)]

    async def follow():
        while True:
            had.append(await poll(clients[len(had) % len(clients)], process, agent, have=had[-1].version))

    task = asyncio.create_task(follow())
    try:
        yield had
    finally:
        task.cancel()


async def test_rules_hold_halts_and_quarantines_and_no_token(start):
    async with start() as gateway, port(gateway) as client:
        await gateway.halt(tokens=("secret-id",))
        halt = await gateway.halt("support", tokens=("secret-id",), reason="why")
        quarantine = await gateway.desk.quarantine(OPERATOR, {"keys": ["notes/*"], "lock": ["a"]}, force=True)
        rules = await poll(client, "p", "billing")
        assert rules.halts == (HaltRule(halt.id, agents=("support",), reason="why"),)
        assert rules.quarantines == (QuarantineRule(quarantine.id, lock=("a",), keys=("notes/*",)),)
        await gateway.charter('id = "c"\nagents = ["a"]\nexpires_in = "1h"')
        assert await poll(client, "p", "billing", have=rules.version, wait="0.01") == rules
        await gateway.desk.lift(OPERATOR, quarantine.id)
        assert (await poll(client, "p", "billing", have=rules.version)).quarantines == ()


async def test_a_halt_on_an_instance_waits_for_the_processes_of_its_parent(start):
    async with start() as gateway, port(gateway) as client, following([client], "p1", "support") as had:
        await poll(client, "unconcerned", "billing")
        halt = await gateway.halt("support/researcher#7", force=False, wait=60)
        assert [rule.id for rule in had[-1].halts] == [halt.id]
        assert (halt.confirmed, [each.process for each in halt.processes]) == (True, ["p1"])
        assert "The SDK stops it from inside" in halt.notes[0]


async def test_a_silent_process_is_named_even_after_a_restart_unless_it_left(start):
    async with start() as gateway:
        async with port(gateway) as client:
            for process in ("silent", "gone"):
                await poll(client, process, "support/writer")
            await poll(client, "gone", "support/writer", leaving="1")
            await poll(client, "silent", "support/writer", have=f"{gateway.brake.replica.head.epoch}.999")
        await gateway.restart()
        for outcome in (
            await gateway.halt("support", wait=0.05),
            await gateway.halt(fleet=True, wait=0),
            await gateway.desk.quarantine(OPERATOR, {"unlabeled": True}, wait=0),
        ):
            assert not outcome.confirmed
            assert [(each.process, each.confirmed) for each in outcome.processes] == [("silent", False)]
        assert (await gateway.halt(tokens=("t",))).confirmed


async def test_a_process_confirms_through_any_replica(tmp_path, postgres):
    url = postgres.database()
    first, second, third = (Gateway(configure(tmp_path / name, url=url)) for name in "abc")
    async with first, second, third, port(second) as one, port(third) as two, following([one, two], "p", "a") as had:
        for count in range(1, 4):
            halt = await first.halt("a", force=False, wait=60)
            assert (halt.confirmed, len(halt.processes), len(had[-1].halts)) == (True, 1, count)


async def test_a_lost_state_hides_everything(tmp_path):
    async with Gateway(configure(tmp_path)) as gateway, port(gateway) as client, following([client], "p", "a") as had:
        lose_state(tmp_path / ".wake")
        await eventually(lambda: had[-1].hidden_by == "uninitialized-state")
        await gateway.desk.reset(OPERATOR)
        await eventually(lambda: had[-1].hidden_by is None)
        assert len(had) < 10


@pytest.mark.parametrize(
    "query", ["", "process=p", "process=p&agent=", "process=p&agent=a&wait=soon", f"process=p&agent={'a' * 2000}"]
)
async def test_a_bad_poll_is_told_why_and_nothing_can_be_posted(tmp_path, query):
    async with Gateway(configure(tmp_path)) as gateway, port(gateway) as client:
        assert (await client.get(f"/v1/rules?{query}")).status == 400
        assert (await client.post("/v1/rules")).status == 405
