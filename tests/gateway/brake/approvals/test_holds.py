"""Calls that wait for a person, through the gateway's core."""

import asyncio
import json
import time

import pytest

from tests.support.brakes import OPERATOR, configure, eventually
from tests.support.rig import ROUTES, Rig, Sent, rpc
from wake_collector.errors import WakeError
from wake_gateway.brake.approvals import service
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.config.brake import Rule
from wake_gateway.config.policies.approvals import ApprovalSettings
from wake_gateway.config.values import Duration
from wake_gateway.core.routes import Site

TOML = f"""[gateway]
allow_hosts = ["shop.test"]
{ROUTES}
[approvals]
hold = "1ms"
[[rules]]
id = "careful"
action = "ask"
message = "Somebody must look."
"""


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.005)
    with Rig(tmp_path, TOML) as running:
        yield running


def refund(rig, agent="support", tool="refund", **arguments):
    return rig.post(agent, "/mcp/crm", rpc("tools/call", name=tool, arguments=arguments))


def listed(rig):
    return rig.run(rig.brake.approvals.approvals(OPERATOR))


def approve(rig, name):
    return rig.run(rig.brake.approvals.approve(OPERATOR, name))


def hold(rig):
    """A call that is being held, a function that waits for its end, and its request's id."""
    rig.brake.approvals.settings = ApprovalSettings(hold=Duration("1h"))
    talk = rig.talk("support", "POST", "/mcp/crm")

    async def start():
        await talk.exchange.open()
        talk.exchange.request_data(json.dumps(rpc("tools/call", id=7, name="refund")).encode())
        deciding = asyncio.ensure_future(talk.exchange.decide())
        requests = await eventually(lambda: rig.brake.approvals.approvals(OPERATOR))
        await asyncio.sleep(0.01)
        return deciding, requests[0].id

    deciding, name = rig.run(start())
    return talk, lambda: (outgoing := rig.run(deciding)) and Sent(outgoing), name


def test_an_approval_is_for_one_call_with_exactly_those_arguments(rig):
    first = refund(rig, amount=900, order="A")
    assert "rule careful: Somebody must look. A person has been asked" in first.text
    assert refund(rig, order="A", amount=900).cause == first.cause == f"approval:{listed(rig)[0].id}"
    approve(rig, first.cause)
    rig.restart()

    assert not refund(rig, amount=901, order="A").sent
    assert not refund(rig, "support/helper", amount=900, order="A").sent
    prompt = rpc("prompts/get", name="refund", arguments={"amount": 900, "order": "A"})
    assert not rig.post("support", "/mcp/crm", prompt).sent
    assert not refund(rig, tool="pay", amount=900, order="A").sent
    assert refund(rig, amount=900, order="A").result({"content": []})
    assert rig.events("tool_call")[0]["wake.brake.approval"] == first.cause
    assert (
        rig.events("tool_call")[0]["wake.brake.rules"]
        == rig.events("denied")[0]["wake.brake.rules"]
        == ["policy:careful"]
    )
    assert refund(rig, amount=900, order="A").cause not in (None, first.cause)


def test_numbers_that_one_float_stands_for_are_different_calls(rig):
    body = json.dumps(rpc("tools/call", name="refund", arguments={"a": 0.5})).encode()

    assert len({rig.post("support", "/mcp/crm", body.replace(b"0.5", n)).cause for n in (b"1e400", b"2e400")}) == 2


def test_messages_models_and_web_requests_are_approved_too(rig):
    def calls(number, text="hello"):
        message = {"messageId": f"m{number}", "role": "ROLE_USER", "parts": [{"text": text}]}
        return [
            rig.post("support", "/a2a/billing", rpc("SendMessage", id=number, message=message)),
            rig.post("support", "/model/llm/chat/completions", {"model": text, "messages": []}),
            rig.post("support", f"/pay?to={text}", b"\xff", site=Site.of("http://shop.test")),
        ]

    for talk in calls(1):
        approve(rig, talk.cause)

    assert not any(talk.sent for talk in calls(2, "other"))
    assert all(talk.sent for talk in calls(3))
    assert len({each["wake.brake.approval"] for each in rig.around.begun + rig.events("agent_message")}) == 3


def test_a_denial_is_told_with_its_reason_and_stands(rig):
    name = refund(rig).cause
    approve(rig, name)
    rig.run(rig.brake.approvals.deny(OPERATOR, name, "Wrong customer."))

    assert "Wrong customer. Do not retry" in refund(rig).text
    assert [(action, said["applied"]) for action, said in rig.operator.changes()] == [("approve", True), ("deny", True)]
    with pytest.raises(WakeError, match="already been denied"):
        approve(rig, name)


def test_what_a_person_could_not_judge_is_refused(rig):
    call = rpc("tools/call", name="refund")
    assert "on its own" in rig.post("support", "/mcp/crm", [call, call | {"id": 2}]).text
    assert "ambiguous" in refund(rig, amount=1, Amount=900).text
    assert "over 1 MiB" in refund(rig, note="x" * (1 << 20)).text
    causes = [refund(rig, f"support/{number}").cause for number in range(21)]
    assert (len(listed(rig)), causes[-1]) == (20, "policy:careful")
    assert refund(rig, "billing").cause.startswith("approval:")


def test_arguments_are_kept_redacted_and_only_while_the_request_is_open(rig, monkeypatch):
    def stored():
        return repr(rig.brake.store.databases["wake_marks"].read("SELECT value FROM wake_marks"))

    answered = refund(rig, name="Answered", password="correct-horse-9-battery").cause
    expiring = refund(rig, name="Expiring").cause
    assert "Answered" in listed(rig)[0].arguments
    assert "correct-horse" not in stored()
    approve(rig, answered)
    assert "Answered" not in stored() + repr(rig.operator.changes())

    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    rig.run(rig.brake.approvals.drop_expired())
    assert "Expiring" not in stored()
    with pytest.raises(WakeError, match="may have expired"):
        approve(rig, expiring)


def test_a_waiting_or_refused_call_uses_neither_budget_nor_approval(rig):
    rig.limit_calls("support", 1)
    for amount in (1, 2):
        approve(rig, refund(rig, amount=amount).cause)

    assert refund(rig, amount=1).sent
    assert refund(rig, amount=2).cause == "charter:budget"
    rig.run(rig.operator.control.end_charter(OPERATOR, "budget"))
    assert refund(rig, amount=2).sent


def test_rules_are_checked_again_before_a_held_call_goes(rig):
    talk, sent, name = hold(rig)
    rig.brake.replica.rebuild(RuleSet([Rule(id="new")]))
    approve(rig, name)

    assert (sent(), talk.cause) == (None, "policy:new")


def test_tool_lists_are_checked_again_too(rig, tmp_path):
    talk, sent, name = hold(rig)
    rig.brake.tool_access.configure(configure(tmp_path, TOML + '[agents.support]\ntools = ["lookup"]'))
    approve(rig, name)

    assert (sent(), talk.cause) == (None, "tool-not-allowed")


def test_a_cancelled_call_is_not_sent(rig):
    talk, sent, name = hold(rig)
    rig.post("support", "/mcp/crm", rpc("notifications/cancelled", id=None, requestId=7))
    approve(rig, name)

    assert (sent(), talk.cause) == (None, "cancelled")


def test_a_call_whose_caller_left_is_recorded_and_leaves_the_approval_for_its_repeat(rig):
    talk, sent, name = hold(rig)
    talk.hang_up()
    approve(rig, name)

    assert sent() is None
    assert rig.events("denied")[0].payload["halt"] == f"approval:{name}"
    assert refund(rig).sent
