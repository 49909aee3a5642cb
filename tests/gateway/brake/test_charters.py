import asyncio
import time

import pytest

from tests.support import brakes
from tests.support.brakes import OPERATOR, caller, eventually, message, other, tool
from wake_collector.errors import WakeError
from wake_gateway.brake.policy.directives import Charter
from wake_gateway.brake.state.store import StateChange
from wake_gateway.brake.tracking import budgets

pytestmark = pytest.mark.anyio

BILLING = 'id = "run"\nagents = ["billing"]\n'


def never(scope):
    return f"{BILLING}never = '''{scope}'''\n"


async def test_never_forbids_a_tool_to_everyone_under_the_agent(start):
    async with start() as gateway:
        await gateway.charter(never('@id("no-wipe") forbid(principal, action, resource == Wake::Tool::"wipe");'))
        for who in ("billing", "billing/x#1", caller("x", "billing", subject="user-1"), caller("x", cut=True)):
            denial = await gateway.denial(tool(who, "wipe"))
            assert denial.causes == ("charter:run",)
            assert denial.details == {"charter": "run", "why": "never", "detail": "forbidden by no-wipe"}
        for call in (tool("billing", 'wipe" || true'), tool("support", "wipe"), other("billing")):
            assert await gateway.why(call) is None


async def test_the_principal_is_in_each_agent_that_the_call_is_under(start):
    async with start() as gateway:
        await gateway.charter(
            never('forbid(principal in Wake::Agent::"web", action, resource in Wake::Agent::"bank");')
        )
        assert await gateway.why(message(caller("billing", "web/x", subject="user-1"), "bank/eu")) == "never"
        assert await gateway.why(message(caller("billing", cut=True), "bank")) == "never"
        assert await gateway.why(message("billing", "bank")) is None
        assert await gateway.why(message(caller("billing", "billing/x", subject="user-1"), "billing/x")) is None


async def test_a_policy_that_errors_or_cannot_be_read_refuses(start):
    async with start() as gateway:
        await gateway.charter(never("forbid(principal, action, resource) when { 9223372036854775807 + 1 < 0 };"))
        assert "overflow" in (await gateway.denial(tool("billing"))).details["detail"]
        gateway.brake.store.change(
            StateChange("e", b"", put=Charter(id="charter:old", agents=("support",), never="??"))
        )
        await gateway.brake.replica.catch_up()
        assert await gateway.why(tool("support")) == "unreadable"


async def test_a_budget_is_exact_in_a_race_and_across_a_restart(start):
    async with start() as gateway:
        await gateway.charter(BILLING + '[[budget]]\ntools = ["refund*"]\ncalls = 10')
        assert [await gateway.why(tool("billing", "refund")) for _ in range(3)] == [None] * 3
        await gateway.restart()
        whys = await asyncio.gather(*(gateway.why(tool(f"billing#{number}", "refund")) for number in range(200)))
        assert (whys.count(None), whys.count("budget")) == (7, 193)
        assert await gateway.why(tool("billing", "lookup")) is None
        assert (await gateway.queries.charters(OPERATOR))[0].used == [10]


async def test_a_refused_call_or_batch_uses_no_budget(start):
    async with start() as gateway:
        text = never('forbid(principal, action, resource == Wake::Tool::"wipe");')
        await gateway.charter(text + '[[budget]]\ncalls = 3\n[[budget]]\ntools = ["refund"]\ncalls = 1')
        refund, lookup = tool("billing", "refund"), tool("billing")
        assert await gateway.why(lookup, tool("billing", "wipe")) == "never"
        verdict = await brakes.admit(gateway.brake, [lookup, refund, refund])
        assert (verdict.denial.details["why"], verdict.refused) == ("budget", 1)
        assert await gateway.why(*[lookup] * 4) == "budget"
        assert await gateway.why(refund, tool("billing", "http:x", incidental=True)) is None
        assert await gateway.why(tool("billing", "refund", continues=True), other("billing", "support")) is None
        assert [await gateway.why(message("billing", "support")) for _ in range(3)] == [None, None, "budget"]


async def test_a_charter_covers_tokens_and_calls_sent_to_its_agent(start):
    async with start() as gateway:
        await gateway.charter(BILLING + 'tokens = ["t1"]\n[[budget]]\ncalls = 0')
        assert await gateway.why(tool(caller("x", token="t1"))) == "budget"
        assert await gateway.why(message("support", "billing")) == "budget"
        assert await gateway.why(tool(caller("x", token="t2"))) is None


async def test_done_needs_every_goal_and_counts_a_task_once(start):
    async with start() as gateway:
        await gateway.charter(BILLING + '[[done]]\ntools = ["refund"]\n[[done]]\nreceivers = ["mailer"]\ncalls = 2')
        poll = other("billing", "mailer")
        await gateway.record_success(tool("billing", "refund"))
        await gateway.record_success(message("billing", "mailer"))
        await gateway.record_success(poll, "task-1")
        await gateway.restart()
        await gateway.record_success(poll, "task-1")
        assert await gateway.why(tool("billing")) is None
        await gateway.record_success(poll, "task-2")
        assert [await gateway.why(call) for call in (tool("billing"), message("billing", "x"))] == ["done", "done"]
        assert await gateway.why(poll) is None
        [listed] = await gateway.queries.charters(OPERATOR)
        assert (listed.state, listed.progress) == ("done", [1, 2])


async def test_expiry_cuts_what_is_under_way_and_refuses_until_the_charter_ends(start):
    async with start() as gateway:
        idle, bystander = gateway.open("billing"), gateway.open("support")
        await gateway.charter(BILLING + 'expires_in = "200ms"')
        [denial] = await eventually(lambda: idle.denials)
        assert (denial.details["why"], bystander.denials) == ("expired", [])
        assert time.time() >= (await gateway.queries.charters(OPERATOR))[0].charter.expires
        await gateway.restart()
        assert await gateway.why(other("billing")) == "expired"
        await gateway.control.end_charter(OPERATOR, "run")
        assert await gateway.why(other("billing")) is None


async def test_putting_a_charter_again_refills_nothing_unless_asked(start):
    async with start() as gateway:
        text = BILLING + "[[budget]]\ncalls = 1"
        assert "no agent named billing" in (await gateway.charter(text)).notes[0]
        assert await gateway.why(tool("billing")) is None
        await gateway.charter(text)
        with pytest.raises(WakeError, match="--replace"):
            await gateway.charter(text + "0")
        assert await gateway.why(tool("billing")) == "budget"
        await gateway.charter(text, replace=True)
        assert [await gateway.why(tool("billing")) for _ in range(2)] == [None, "budget"]


async def test_a_large_budget_is_charged_in_blocks_and_stays_exact(start, monkeypatch):
    monkeypatch.setattr(budgets, "LEAST_ROOM", 50)
    monkeypatch.setattr(budgets, "BUSY_SECONDS", 1e9)
    async with start() as gateway:
        await gateway.charter(BILLING + "[[budget]]\ncalls = 200")
        for used in (10, 20):
            assert [await gateway.why(tool("billing")) for _ in range(10)] == [None] * 10
            if used == 20:
                await gateway.restart()
            assert (await gateway.queries.charters(OPERATOR))[0].used == [used]
        assert [await gateway.why(tool("billing")) for _ in range(190)] == [None] * 180 + ["budget"] * 10
