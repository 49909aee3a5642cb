"""What the console asks of the brake, and the links that lead to it."""

import asyncio

import pytest

from tests.support.brakes import OPERATOR, Gateway, caller, configure, tool
from tests.support.rig import ROUTES, Rig, rpc
from tests.support.spending import CHAT, chunk, request
from tests.support.webhooks import Webhook
from wake_collector.errors import WakeError
from wake_gateway.brake.breakers.breakers import Breakers
from wake_gateway.brake.policy.verdict import Ask
from wake_gateway.config.toml import ConfigError


def open_calls(rig):
    found = rig.run(rig.operator.queries.open_calls(OPERATOR))
    return {agent: [(call.route, call.name, call.stage) for call in each.oldest] for agent, each in found.items()}


def test_open_calls_are_listed_by_every_replica_until_they_end(tmp_path, url):
    with Rig(tmp_path, url=url) as rig:
        waiting = rig.post("support", "/mcp/crm", rpc("tools/call", name="refund"))
        streaming = rig.post("writer", CHAT, request(stream=True)).begin().event(chunk("Once"))
        rig.get("listener", "/mcp/crm", accept="text/event-stream").begin()
        expected = {"support": [("crm", "refund", "waiting")], "writer": [("llm", "gpt-4o", "streaming")]}
        assert open_calls(rig) == expected
        if url:
            with Rig(tmp_path, url=url) as other:
                rig.run(rig.brake.open_calls.share())
                assert open_calls(other) == open_calls(rig) == expected
                waiting.hang_up()
                rig.run(rig.brake.open_calls.share())
                assert list(open_calls(other)) == ["writer"]
        waiting.hang_up()
        streaming.hang_up()
        assert open_calls(rig) == {}


@pytest.mark.anyio
async def test_a_caller_is_halted_by_the_token_that_it_last_used(start):
    async with start() as gateway:
        await gateway.cause(tool(caller("billing", token="old")))
        halt = await gateway.halt(tokens=("old",))
        assert [each.halts for each in await gateway.queries.agents(OPERATOR)] == [(halt.id,)]
        await gateway.cause(tool(caller("billing", token="new")))
        assert [(each.token, each.halts) for each in await gateway.queries.agents(OPERATOR)] == [("new", ())]


@pytest.mark.anyio
async def test_of_two_answers_to_one_open_request_just_one_counts(start):
    async with start() as gateway:
        approvals = gateway.brake.approvals
        first, second = [await approvals.ask(tool(who), "POST /", [Ask(0, "policy:p", "why")]) for who in "ab"]
        await approvals.approve("ann", first.id)
        with pytest.raises(WakeError, match="already been approved"):
            await approvals.deny("bob", first.id, withdraw=False)
        racing = approvals.approve("ann", second.id), approvals.deny("bob", second.id, withdraw=False)
        [winner] = [each for each in await asyncio.gather(*racing, return_exceptions=True) if hasattr(each, "state")]
        assert [each.state for each in await gateway.queries.requests(OPERATOR)] == ["approved", winner.state]


@pytest.mark.anyio
async def test_the_policies_are_those_of_the_last_reload(tmp_path):
    async with Gateway(configure(tmp_path, ROUTES)) as gateway:
        gateway.brake.reload(configure(tmp_path, f'{ROUTES}[[limits]]\nid = "cap"\nusd = 0\nper = "1h"\n'))
        [cap] = await gateway.queries.policies(OPERATOR)
    assert (cap.cause, cap.terms) == ("limit:cap", {"usd": "0.0", "per": "1h"})


@pytest.mark.anyio
async def test_a_breaker_that_only_notifies_is_logged_once_in_its_period(tmp_path):
    config = configure(tmp_path, f'{ROUTES}[[breakers]]\nid = "probing"\nrefusals = 1\naction = "notify"\nper = "1h"')
    async with Gateway(config) as gateway:
        breakers = Breakers(gateway.brake, config)
        for _ in range(5):
            breakers.refused([tool("support")], "policy:p")
    assert [(action, details["agent"]) for action, details in gateway.changes()] == [("trip", "support")]


@pytest.mark.anyio
async def test_a_notice_links_to_its_request_in_every_format(tmp_path):
    with Webhook() as hook:
        styles = ("", 'routing_key = "key"', 'format = "slack"')
        toml = "".join(f'[[notify]]\nurl = "{hook.url}/{at}"\n{more}\n' for at, more in enumerate(styles))
        async with Gateway(configure(tmp_path, f'{toml}[console]\nlisten = "127.0.0.1:8900"\n')) as gateway:
            asked = await gateway.brake.approvals.ask(tool("support"), "POST /", [Ask(0, "policy:p", "why")])
    plain, pagerduty, slack = (each.json for each in sorted(hook.got, key=lambda each: each.path))
    link = f"http://127.0.0.1:8900/#/approvals?id={asked.id}"
    assert plain["data"]["link"] == pagerduty["links"][0]["href"] == link
    assert slack["blocks"][1]["text"]["text"].startswith(f"<{link}|")


def test_the_console_takes_no_address_but_loopback(tmp_path):
    with pytest.raises(ConfigError, match="listens on 127"):
        configure(tmp_path, '[console]\nlisten = "0.0.0.0:8900"\n')
