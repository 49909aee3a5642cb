"""Limits and budgets of tokens and dollars, as a caller meets them."""

import asyncio
import json
import re
import time
from datetime import datetime

import pytest

from tests.support import brakes
from tests.support.rig import ROUTES, Rig, on_loop
from tests.support.spending import CHAT, chunk, examples, limit, reply, request
from tests.support.upstream import a2a_message, tool_call
from tests.support.webhooks import Webhook
from wake_gateway.brake.control.tool_checks import unlisted_in_rules
from wake_gateway.brake.spend import meter
from wake_gateway.config.changes import describe_changes, policy_of
from wake_gateway.config.toml import ConfigError
from wake_gateway.protocols.http import Problem


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(meter, "WAIT_SECONDS", 0)


def used(rig, agent="support"):
    """As the refusal of a call that can never fit tells it."""
    refused = rig.post(agent, CHAT, request(10**13, "gpt-4o"))
    return re.search(r"it has used ([\d.,]+)", refused.text)[1]


def test_the_example_refuses_at_20_usd_and_says_when_there_is_room(tmp_path, url):
    with Rig(tmp_path, ROUTES + examples("toml")[0], url) as rig:
        big = request(6_000_000, "my-model")
        for agent in ("support", "support/helper"):
            assert rig.post(agent, CHAT, big).reply(reply(100, 6_000_000)).status == 200
        rig.restart()

        refused = rig.post("support", CHAT, big)

        assert (refused.sent, refused.status, refused.cause) == (None, 403, "limit:daily")
        assert "allows support 20 USD in 24h: it has used 18.0001 USD" in refused.text
        room_at = datetime.fromisoformat(rig.events("denied")[0].payload["room_at"])
        assert 86300 < room_at.timestamp() - time.time() <= 86400 * 61 / 60 + 1
        assert f"{room_at:%F %T}" in refused.text
        assert rig.post("support", CHAT, request(100, "my-model")).sent
        assert rig.post("billing", CHAT, request(10**9, "my-model")).sent


def test_a_call_holds_its_worst_case_until_it_ends(tmp_path):
    with Rig(tmp_path, ROUTES + limit("tokens = 1500")) as rig:
        first = rig.post("support", CHAT, request())
        assert "try again when they have ended" in rig.post("support/helper", CHAT, request()).text
        assert rig.post("billing", CHAT, request()).sent

        first.reply(reply(10, 20))

        assert used(rig) == "30"
        assert rig.post("support", CHAT, request()).sent


def test_a_call_waits_for_room_and_uses_nothing_if_its_caller_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(meter, "WAIT_SECONDS", 60)
    with Rig(tmp_path, ROUTES + limit("tokens = 1500")) as rig:
        first = rig.post("support", CHAT, request())
        talks = [rig.talk("support", "POST", CHAT) for _ in range(2)]

        async def wait(talk):
            await talk.exchange.open()
            talk.exchange.request_data(json.dumps(request()).encode())
            return await talk.exchange.decide()

        async def race():
            waiting = asyncio.gather(*map(wait, talks))
            await asyncio.sleep(0.06)
            assert not waiting.done()
            talks[0].exchange.end()
            first.exchange.end(Problem(502, "No connection."))
            return await waiting

        left, stayed = rig.run(race())

        assert left is None
        assert int(used(rig).replace(",", "")) == 1000 + len(stayed.body)


def test_what_a_call_counts_as_when_its_usage_never_comes(tmp_path):
    with Rig(tmp_path, ROUTES + limit("tokens = 9000")) as rig:
        worst = f"{1000 + len(json.dumps(request())):,}"
        rig.post("refused", CHAT, request()).reply({"error": {}}, 429)
        rig.post("unreached", CHAT, request()).exchange.end(Problem(502, "No connection."))
        rig.post("impatient", CHAT, request()).hang_up()
        rig.post("cut", CHAT, request(stream=True)).begin().event(chunk("word " * 80)).hang_up()

        [event] = rig.events("model_call", "cut")
        assert event["wake.usage.estimated"]
        assert used(rig, "cut") == str(event["gen_ai.usage.input_tokens"] + 100)
        assert [used(rig, each) for each in ("refused", "unreached", "impatient")] == ["0", "0", worst]


def test_a_model_with_no_price_is_refused_by_name_only_under_usd(tmp_path):
    with Rig(tmp_path, ROUTES + limit("usd = 1", 'callers = ["support"]') + limit("tokens = 9000", id="all")) as rig:
        refused = rig.post("support", CHAT, request(model="home-made"))

        assert (refused.cause, "'home-made' has no price" in refused.text) == ("limit:cap", True)
        assert rig.post("billing", CHAT, request(model="home-made")).sent
        assert rig.get("support", "/model/llm/models").sent


def test_input_that_the_request_does_not_show_takes_the_room_that_is_left(tmp_path):
    with Rig(tmp_path, ROUTES + limit("tokens = 50000")) as rig:
        searching = {"model": "gpt-4o", "input": "hi", "max_output_tokens": 50, "tools": [{"type": "web_search"}]}

        assert rig.post("support", "/model/llm/responses", searching).sent
        assert used(rig) == "50,000"


def test_calls_are_counted_on_every_protocol_and_a_refused_one_uses_nothing(tmp_path, url):
    with Rig(tmp_path, ROUTES + limit("calls = 1", 'tools = ["pay"]', id="pay") + limit("calls = 4"), url) as rig:
        rig.charter('id = "run"\nagents = ["support"]\n[[budget]]\ncalls = 0\ntools = ["wipe"]')
        causes = [rig.post("support", "/mcp/crm", tool_call(name)).cause for name in ("pay", "pay", "wipe")]
        assert causes == [None, "limit:pay", "charter:run"]
        rig.restart()

        assert rig.post("support", "/mcp/crm", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).sent
        assert rig.post("support", "/a2a/billing", a2a_message()).sent
        assert rig.post("support", CHAT, request()).sent
        assert rig.post("support", "/mcp/crm", [tool_call(id=1), tool_call(id=2)]).cause == "limit:cap"
        assert [rig.post("support", "/mcp/crm", tool_call()).cause for _ in range(2)] == [None, "limit:cap"]


def test_the_period_slides_and_old_rows_are_swept(tmp_path, url, monkeypatch):
    clock = [1_800_000_000.5]
    monkeypatch.setattr(meter, "time", lambda: clock[0])
    with Rig(tmp_path, ROUTES + limit("calls = 2", per="1m"), url) as rig:

        def passes_after(seconds):
            clock[0] += seconds
            rig.run(rig.brake.meter.sweep())
            return rig.post("support", "/mcp/crm", tool_call()).sent is not None

        assert [passes_after(each) for each in (0, 30, 29.9, 1, 1, 30)] == [True, True, False, True, False, True]
        clock[0] += 62
        rig.run(rig.brake.meter.sweep())
        assert rig.brake.store.databases["wake_counts"].read("SELECT * FROM wake_counts") == []


def test_a_refusal_is_told_once_and_a_misspelt_tool_is_warned_of(tmp_path):
    toml = ROUTES + limit("calls = 0", 'tools = ["refund", "refnud"]\nroutes = ["crm"]')
    with Webhook() as hook, Rig(tmp_path, f'{toml}[[notify]]\nurl = "{hook.url}"') as rig:
        listing = rig.post("support", "/mcp/crm", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        listing.result({"tools": [{"name": "refund"}]})
        for _ in range(3):
            rig.post("support", "/mcp/crm", tool_call("refund"))
        [warning] = rig.run(unlisted_in_rules(rig.brake))
        rig.run(brakes.eventually(lambda: hook.got))

    [text] = hook.texts("limit")
    assert "under the limit cap, which allows support 0 calls" in text
    assert re.search("limit cap.*refnud", warning)


def test_a_call_that_waits_for_approval_uses_nothing_until_it_is_approved(tmp_path):
    asking = '[[rules]]\nid = "ask"\nwhen = "args.max_tokens == 1000"\naction = "ask"\n[approvals]\nhold = "1ms"\n'
    with Rig(tmp_path, ROUTES + asking + limit("tokens = 1500")) as rig:
        held = rig.post("support", CHAT, request())
        assert (held.cause.partition(":")[0], used(rig)) == ("approval", "0")

        rig.run(rig.brake.approvals.approve(brakes.OPERATOR, held.cause))

        assert rig.post("support", CHAT, request()).sent
        assert used(rig) == f"{1000 + len(json.dumps(request())):,}"


def test_a_reload_changes_the_amount_and_keeps_the_count(tmp_path):
    with Rig(tmp_path, ROUTES + limit("calls = 1")) as rig:
        assert rig.post("support", CHAT, request()).sent
        edited = brakes.configure(tmp_path, ROUTES + limit("calls = 2"))
        rig.run(on_loop(rig.brake.reload, edited))

        assert [rig.post("support", CHAT, request()).cause for _ in range(2)] == [None, "limit:cap"]
        assert describe_changes(rig.config, edited) == ["limits.cap"]
        assert policy_of(rig.config) != policy_of(edited)


def test_a_charter_budgets_dollars_and_tokens(tmp_path, url):
    with Rig(tmp_path, ROUTES, url) as rig:
        rig.charter(examples("toml")[1] + "[[budget]]\ntokens = 10_000_000\n[[budget]]\ncalls = 1")
        rig.post("research", CHAT, request(400_000)).reply(reply(2000, 300_000, cached=1000))
        assert rig.post("research", "/mcp/crm", tool_call()).sent
        rig.restart()

        refused = rig.post("research/helper", CHAT, request(400_000))

        assert (refused.cause, rig.events("denied")[0].payload["why"]) == ("charter:nightly", "budget")
        assert rig.run(rig.operator.queries.charters(brakes.OPERATOR))[0].used == [3.00375, 302_000, 1]
        assert rig.post("support", CHAT, request(400_000)).sent


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        (limit(""), "one of calls, tokens and usd"),
        (limit("usd = 1\ncalls = 1"), "one of calls, tokens and usd"),
        (limit("usd = -1"), "usd"),
        (limit("usd = nan"), "usd"),
        (limit("tokens = 1", 'tools = ["pay"]'), "only model calls use tokens"),
        (limit("usd = 1", 'routes = ["crm"]'), "no model route is 'crm'"),
        (limit("calls = 1", per="2ms"), "per must be from 1s"),
        (limit('calls = 1\ntools = ["crm/refund"]'), "takes no ROUTE/TOOL"),
        (limit("calls = 1") * 2, "2 limits have the id"),
        ("[prices.mine]\ninput = 1", "output"),
        ('[prices."gpt-5*"]\ninput = 1\noutput = 1', "is a pattern"),
        ("[limits]\nusd = 1", r"Write \[\[limits\]\], with two brackets"),
        ("[prices.gpt-4.1-mini]\ninput = 1\noutput = 1", r'needs quotes: \[prices."gpt-4.1-mini"\]'),
        ("[prices.v1.2.3]\ninput = 1\noutput = 1", r'needs quotes: \[prices."v1.2.3"\]'),
        ("[prices.meta/llama:8b]\ninput = 1\noutput = 1", r'needs quotes: \[prices."meta/llama:8b"\]'),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, toml, cause):
    with pytest.raises(ConfigError, match=cause):
        brakes.configure(tmp_path, ROUTES + toml)
