"""`wake rules test` on limits and tool lists, against the verdicts of a real gateway."""

import random
from datetime import UTC, datetime

from tests.support.history import History
from tests.support.spending import CHAT, limit, reply, request
from tests.support.stack import Stack, route
from tests.support.upstream import Upstream, echo, tool_call

TRIED = (
    '[agents.support]\ntools = ["lookup", "pay"]\n[agents.billing]\n[prices.mine]\ninput = 100\noutput = 100\n'
    + limit("calls = 7", 'tools = ["pay"]', id="pay")
    + limit("tokens = 4000", 'callers = ["support"]\nroutes = ["llm"]', id="tokens")
    + limit("usd = 0.3", 'callers = ["billing"]', id="usd")
)


def answer(received):
    return received.reply(reply(30, 200)) if "/v1/" in received.target else echo(received)


def test_a_files_limits_and_lists_refuse_what_the_gateway_would_have(tmp_path):
    """The first gateway enforces nothing. The second enforces the file, on the same calls."""
    pick = random.Random(3).choice
    kinds = [("/mcp/crm", tool_call(name)) for name in ("lookup", "pay", "wipe")]
    kinds += [(CHAT, request(cap, model)) for cap in (200, 1500) for model in ("mine", "mine", "unpriced")]
    calls = [(pick(["support", "support/helper", "billing"]), *pick(kinds)) for _ in range(150)]
    (tmp_path / "draft.toml").write_text(TRIED)
    with Upstream(answer) as upstream:
        routes = route("crm", "mcp", f"{upstream.url}/mcp") + route("llm", "model", f"{upstream.url}/v1")
        with Stack(tmp_path, routes) as stack, stack.client(None) as client:
            headers = {name: stack.headers(name) for name, *_ in calls}

            def play():
                return [
                    client.post(to, json=body, headers=headers[name]).headers.get("wake-halt")
                    for name, to, body in calls
                ]

            assert not any(play())
            stack.flush()
            logged = [each.id for each in stack.logged() if each.kind in ("tool_call", "model_call")]
            trial, shown = stack.wake_json("rules", "test", "draft.toml"), stack.wake("rules", "test", "draft.toml")
            stack.configure(routes + TRIED)
            stack.control("reload")
            causes = play()

    tried = {each["id"]: each["causes"][0] for each in trial["events"]}
    assert [tried.get(each) for each in logged] == causes
    assert set(causes) == {None, "tool-not-allowed", "limit:pay", "limit:tokens", "limit:usd"}
    assert f"limit usd: {causes.count('limit:usd')}\n" in shown.stdout
    assert f"tool lists: {causes.count('tool-not-allowed')}\n" in shown.stdout


def test_the_period_slides_and_calls_before_since_count_unreported(tmp_path):
    history = History(tmp_path)
    history.config.write_text(route("crm", "mcp", "http://127.0.0.1:1/mcp") + limit("calls = 2", per="1m"))
    made = [history.tool("support", "pay", at=at, attributes={"wake.route": "crm"}) for at in (1, 30, 50, 63, 70, 92)]
    ids = [each.attributes["wake.event.id"] for each in made]
    since = datetime.fromtimestamp(history.epoch_ns / 1e9 + 65, UTC).isoformat()

    whole, late = history.json("rules", "test"), history.json("rules", "test", "--since", since)

    assert [each["id"] for each in whole["events"]] == [ids[2], ids[4]]
    assert (late["calls"], [each["id"] for each in late["events"]]) == (2, [ids[4]])
