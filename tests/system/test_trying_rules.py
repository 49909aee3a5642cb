"""`wake rules test` against the verdicts of a real gateway, and `wake rules suggest`."""

import random
import re
import shlex
import tomllib

import pytest

from tests.support.history import History
from tests.support.spending import CHAT, reply, request
from tests.support.stack import ROOT, replicas, route
from tests.support.upstream import Upstream, a2a_message, echo, tool_call
from wake_gateway.config.file import load_config
from wake_gateway.config.toml import ConfigError

PAGE = (ROOT / "docs" / "trying-rules.md").read_text()
[DRAFT] = re.findall(r"(?s)```toml\n(.*?)```", PAGE)
TEST, SUGGEST = (shlex.split(each)[1:] for each in re.findall(r"```sh\n(.*)", PAGE))
CRM = route("crm", "mcp", "http://127.0.0.1:1/mcp")
ON_CRM = {"wake.route": "crm"}
RULES = """
[[rules]]
id = "big"
tools = ["refund"]
when = "args.amount > 500"
[[rules]]
id = "for-ada"
tools = ["lookup"]
when = "'ada' in under && caller != 'billing'"
[[rules]]
id = "model"
routes = ["llm"]
when = "tool == '' && has(args.model) && (model == 'o3' || args.max_tokens > 5000)"
[[rules]]
id = "rude"
receivers = ["billing"]
when = "args.message.parts.exists(part, part.text == 'rude')"
[[rules]]
id = "admin"
path_prefixes = ["/mcp/crm/rest/admin"]
[[rules]]
id = "plain"
tools = ["http:crm", "http:llm"]
when = "args.amount < 0"
[[rules]]
id = "noted"
tools = ["note"]
when = "'tool:lookup' in origins"
report_only = true
[[rules]]
id = "small"
tools = ["refund", "note"]
when = "args.amount == 5"
action = "ask"
[approvals]
hold = "1ms"
[[flow.rules]]
id = "after-web"
tools = ["pay", "code_interpreter"]
forbid_origins = ["tool:fetch"]
"""


def answer(received):
    if "/v1/" in received.target:
        return received.reply(reply(5, 5))
    if "/rest/" in received.target:
        return received.reply({})
    if received.json.get("method") == "SendMessage":
        return received.result({"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": [{"text": "ok"}]}})
    return echo(received)


def some_request(pick):
    amount = pick([{"amount": 5}, {"amount": 500.5}, {"amount": "9"}, {}, {"amount": 1, "Amount": 900}])
    provided = {"model": "gpt-4o", "input": "hi", "max_tokens": 1, "tools": [{"type": "code_interpreter"}]}
    return pick(
        [
            *(("/mcp/crm", tool_call(name, amount)) for name in ("refund", "lookup", "pay", "pay", "note")),
            ("/mcp/crm", tool_call(pick(["fetch", "pay"]))),
            ("/a2a/billing", a2a_message(pick(["hello", "rude"]))),
            (CHAT, request(pick([9, 9000]), pick(["gpt-4o", "o3"]))),
            ("/model/llm/responses", provided),
            (pick(["/mcp/crm/rest/admin", "/mcp/crm/rest/open", "/model/llm/files"]), amount),
        ]
    )


@pytest.mark.parametrize("count", [1, 2], ids=["sqlite", "two-replicas"])
def test_it_gives_the_gateways_verdict_on_every_call(tmp_path, request, count):
    url = request.getfixturevalue("postgres").database() if count > 1 else None
    pick, causes = random.Random(17).choice, []
    with Upstream(answer) as upstream:
        routes = route("crm", "mcp", f"{upstream.url}/mcp", 'paths = ["/rest/*"]')
        routes += route("billing", "a2a", f"{upstream.url}/") + route(
            "llm", "model", f"{upstream.url}/v1", 'paths = ["/files"]'
        )
        with replicas(tmp_path, routes + RULES, url) as stacks, (stack := stacks[0]).client(None) as client:
            listeners = [each.base_url for each in stacks]
            callers = [stack.headers(name) for name in ("support", "support/helper", "billing", "clerk")]
            callers += [stack.headers("billing", subject="ada"), stack.headers("clerk", subject="ada", via=["support"])]
            for number in range(300):
                path, body = some_request(pick)
                answered = client.post(listeners[number % count] + path, json=body, headers=pick(callers))
                causes.append(answered.headers.get("wake-halt"))
                if number % 25 == 0:
                    stack.control("clear_origins", agent=pick(["support", "billing"]) if number else "billing")
            for each in stacks:
                each.flush()
            logged = stack.logged()
        trial = stack.wake_json("rules", "test")

    refused = {each.id: each["wake.brake.halt_id"] for each in logged if each.kind == "denied"}
    asked = {name for name in list(refused) if refused[name].startswith("approval:") and refused.pop(name)}
    reported = {each.id for each in logged if "wake.brake.would_deny" in each}
    assert len(set(refused.values())) == 8
    assert asked
    assert reported
    assert {each["id"]: each["causes"][0] for each in trial["events"] if each["verdict"] == "refused"} == refused
    assert {each["id"] for each in trial["events"] if each["verdict"] == "reported"} == reported
    assert {each["id"] for each in trial["events"] if each["verdict"] == "asked"} == asked
    assert (trial["calls"], trial["refused"], trial["unjudged"]) == (300, 300 - causes.count(None) - len(asked), 0)


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = History(tmp_path)
    history.config.write_text(CRM)
    return history


def test_the_example_counts_only_the_gateways_calls_and_says_what_it_cannot_judge(history, tmp_path):
    (tmp_path / "draft.toml").write_text(DRAFT)
    for amount in (20, 900):
        asked = history.tool("support\x1b[2J", "refund", {"amount": amount}, attributes=ON_CRM)
    history.tool("support", "refund", {"amount": 900}, by="sdk")
    history.forge(history.tool("support", "refund", {"amount": 900}, attributes=ON_CRM))
    history.event("tool_call", "support", {"withheld": True}, ON_CRM | {"gen_ai.tool.name": "refund"})

    trial = history.json(*TEST)

    assert [trial[key] for key in ("calls", "refused", "asked", "unjudged")] == [3, 0, 1, 1]
    assert [each["id"] for each in trial["events"]] == [asked.attributes["wake.event.id"]]
    assert r"support\x1b[2J" in history.wake(*TEST)
    assert history.json("rules", "test", "draft.toml", "--since", "1m")["calls"] == 0
    (tmp_path / "draft.toml").write_text(DRAFT + 'routes = ["new"]' + route("new", "mcp", "${UNSET}"))
    assert history.json(*TEST)["asked"] == 0
    (tmp_path / "draft.toml").write_text("")
    assert "has no [[rules]]" in history.wake(*TEST)
    (tmp_path / "draft.toml").write_text(DRAFT.replace("[[rules]]", "[[rule]]"))
    with pytest.raises(ConfigError, match="rule"):
        history.wake(*TEST)


def test_an_origin_counts_from_the_end_of_its_reply_until_its_window_ends(history):
    history.config.write_text(CRM + '[[flow.rules]]\nid = "no"\ntools = ["pay"]\nforbid_origins = ["tool:fetch"]')
    paid = [history.tool("support", "pay", at=at, took=2000 - at, attributes=ON_CRM) for at in (5, 11, 909, 911)]
    history.tool("support", "fetch", at=1, took=9, attributes=ON_CRM)

    fired = [each["id"] for each in history.json("rules", "test")["events"]]

    assert fired == [each.attributes["wake.event.id"] for each in paid[1:3]]


def test_a_draft_loads_as_it_is_and_keeps_what_others_wrote_as_text(history, tmp_path):
    odd = ['delete"\n[[rules]]\nid = "x', "delete_${HOME}", "delete*", "drop\u202e\x1b"]
    tools = [{"name": name} for name in (*odd, "fetch_page", "lookup", 7)]
    tools += [{"name": name, "annotations": {"destructiveHint": True}} for name in ("reset", "a.b", "a-b")]
    history.event("tool_listing", "support", {"output": {"tools": tools}}, ON_CRM)
    history.tool("support", "delete_all", attributes={"wake.route": "gone"})
    for number in range(5):
        history.tool("support", "refund", {"amount": 10.5 * number, "amount'] || x": 1}, attributes=ON_CRM)
        history.tool("support", "send_mail", {"to": [f"{number}@example.org"], "in": "a@b.c"}, attributes=ON_CRM)

    draft = history.wake(*SUGGEST)

    assert re.fullmatch(r"[ -~\n]*", draft)
    assert "unusual names (4)" in draft
    assert tomllib.loads(draft)["rules"][0]["tools"] == ["a-b", "a.b", "reset"]
    history.config.write_text(CRM + draft)
    assert history.json("rules", "test")["events"] == []
    history.tool("support", "refund", {"amount": 43}, attributes=ON_CRM)
    history.tool("support", "send_mail", {"to": ["a@evil.test,b@example.org"], "in": "a@b.c"}, attributes=ON_CRM)
    history.tool("support", "fetch_page", attributes=ON_CRM)
    history.tool("support", "refund", {"amount": 1}, attributes=ON_CRM)
    causes = [each["causes"] for each in history.json("rules", "test")["events"]]
    assert causes == [[f"policy:crm-{each}"] for each in ("refund-amount", "send-mail-to", "after-outside-text")]
    history.config.write_text(CRM + draft + history.wake(*SUGGEST))
    assert [each.arguments for each in load_config(history.config).flow.rules] == [None, ("in", "to")] * 2
