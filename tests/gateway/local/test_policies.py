"""Rules, approvals, flow rules, limits, breakers and charters, on local tools."""

import asyncio
import json

import pytest

from tests.support.brakes import configure, eventually
from tests.support.local_tools import (
    APIS,
    ASK_PUSH,
    LIST,
    NO_RM,
    PUSH,
    READ,
    WIPE,
    answer,
    begun,
    held,
    plain,
    read,
    rule,
    run,
    stream_of,
    verdicts,
)
from tests.support.model_calls import ask
from tests.support.providers import messages
from tests.support.rig import ROUTES, UPSTREAM, Rig
from tests.support.spending import limit
from tests.support.upstream import tool_call
from wake_collector.errors import WakeError
from wake_gateway.brake.approvals import service
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.brake.state.database import StateUnavailable
from wake_gateway.config.brake import Rule
from wake_gateway.core.handlers import local_calls
from wake_gateway.core.routes import Site

FORCE = ("Bash", {"command": "git push --force"})
ASKING = f'{ROUTES}[approvals]\nhold = "1h"\n{NO_RM}{ASK_PUSH}'


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.002)
    monkeypatch.setattr(local_calls, "KEEP_ALIVE_SECONDS", 0.002)


def asking(rig, *calls, api="messages"):
    return begun(rig, api).chunk(stream_of(api, calls))


def test_each_verdict_is_tied_to_its_model_call_and_its_id(tmp_path):
    watch = rule("watch", "report_only = true", "local:Read")
    with Rig(tmp_path, ROUTES + NO_RM + watch) as rig:
        run(rig, "messages", WIPE, READ)

        model, denied, passed = rig.events()
        assert (model.kind, denied.kind, passed.kind) == ("model_call", "denied", "tool_call")
        assert model["wake.call.local_judged"]
        for event, call_id, (name, arguments) in ((denied, "c0", WIPE), (passed, "c1", READ)):
            assert (event.parents, event["gen_ai.tool.call.id"], event["wake.route"]) == ([model.id], call_id, "llm")
            assert event.payload["input"] == {"name": name, "arguments": arguments}
        assert passed["wake.brake.would_deny"] == ["policy:watch"]


def test_what_names_no_local_tool_leaves_them_alone_and_holds_nothing(tmp_path):
    toml = ROUTES + rule("all", tools="*") + rule("l", tools="local*") + limit("calls = 0", 'tools = ["*"]')
    toml += '[[rules]]\nid = "any"\nwhen = "has(args.command)"\n' + rule("theirs", 'callers = ["billing"]')
    with Rig(tmp_path, toml) as rig:
        never = 'forbid(principal, action, resource) unless { resource == Wake::Tool::"lookup" };'
        rig.charter(f'id = "c"\nagents = ["support"]\nnever = \'{never}\'\n[[budget]]\ncalls = 0')
        stream = stream_of("messages", [WIPE])

        assert begun(rig, "messages").chunk(stream).body == stream
        rig.brake.replica.rebuild(RuleSet([*rig.config.rules, Rule(id="mixed", tools=("*", "local:Read"))]))
        assert run(rig, "messages", WIPE, READ).calls == [WIPE]
        # A server gains nothing by giving a tool such a name.
        assert rig.post("billing", "/mcp/crm", tool_call("local:x")).cause == "policy:all"


def test_a_local_rule_is_none_on_the_tools_that_a_provider_runs(tmp_path):
    with Rig(tmp_path, ROUTES + NO_RM) as rig:
        rig.forbid("support", "local:Bash")

        assert ask(rig, "support", "responses", tools=[{"type": "mcp", "server_url": "https://mcp.test"}]).sent


@pytest.mark.parametrize("tools", ["Local:Bash", "local: Bash", "local:"])
def test_a_misspelt_local_tool_is_refused_at_load(tmp_path, tools):
    with pytest.raises(WakeError, match='Write "local:'):
        configure(tmp_path, ROUTES + rule("r", tools=tools))


def test_the_forward_proxy_judges_them_too(tmp_path):
    with Rig(tmp_path, ROUTES + NO_RM) as rig:
        talk = rig.post("support", "/v1/messages", {"stream": True}, site=Site.of(UPSTREAM)).begin()

        assert read("messages", talk.chunk(stream_of("messages", [WIPE, LIST])).finish().body).calls == [LIST]


def test_a_held_stream_stays_alive_and_each_call_gets_its_own_answer(tmp_path):
    with Rig(tmp_path, ASKING) as rig:
        for api in APIS:
            pushes = [("Bash", {"command": f"git push {api} {each}"}) for each in "ab"]
            talk = asking(rig, pushes[0], WIPE, LIST, pushes[1], api=api)
            requests, finish = held(rig, talk, 2)
            before = len(talk.body)
            rig.run(eventually(lambda talk=talk, before=before: asyncio.sleep(0, len(talk.body) > before)))
            assert (talk.exchange.stage(), "push" in plain(api, talk.body)) == ("held", False)
            answer(rig, requests[f"git push {api} a"], "deny", "Not today")
            answer(rig, approved := requests[f"git push {api} b"])
            got = read(api, finish().body)

            assert (got.calls, "A person denied it" in got.text, "Not today" in got.text) == ([LIST, pushes[1]], 1, 1)
            assert [each.get("wake.brake.approval") for each in rig.events("tool_call")[-2:]] == [
                None,
                f"approval:{approved}",
            ]


def test_an_approval_that_comes_late_is_for_one_such_call_in_any_reply(tmp_path):
    with Rig(tmp_path, ASKING.replace('"1h"', '"1ms"')) as rig:
        assert "Make exactly the same call again later" in run(rig, "messages", PUSH).text
        answer(rig, verdicts(rig)[0][1])

        assert run(rig, "chat", FORCE, PUSH, PUSH).calls == [PUSH]
        assert "tool_use" not in ask(rig, "support", "messages").reply(bash_reply(PUSH)).text


def bash_reply(call):
    whole = messages("", call[1])[0]
    whole["content"][1]["name"] = call[0]
    return whole


def test_a_caller_that_left_uses_no_approval_and_no_limit(tmp_path):
    with Rig(tmp_path, ASKING + limit("calls = 2", 'tools = ["local:*"]')) as rig:
        talk = asking(rig, LIST, PUSH, FORCE)
        requests, finish = held(rig, talk, 2)
        answer(rig, requests["git push"])
        rig.run(asyncio.sleep(0.02))
        talk.hang_up()

        assert {cause for _, cause in verdicts(rig)} == {f"approval:{each}" for each in requests.values()}
        assert "Bash" not in finish().text
        assert len(verdicts(rig)) == 2
        assert run(rig, "messages", LIST, PUSH).calls == [LIST, PUSH]


def test_a_halt_cuts_a_held_stream(tmp_path):
    with Rig(tmp_path, ASKING) as rig:
        talk = asking(rig, LIST, PUSH)
        requests, finish = held(rig, talk)
        halt = rig.halt("support")
        assert "halted" in talk.text.rpartition("event: error")[2]
        answer(rig, requests["git push"])

        assert ("Bash" in finish().text, rig.events("tool_call")) == (False, [])
        rig.lift(halt)
        assert run(rig, "messages", PUSH).calls == [PUSH]


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_at_any_step_of_the_judging_is_recorded_once_and_spends_nothing(tmp_path, stream):
    async def cut_after(steps, exchange):
        judging = asyncio.ensure_future(exchange.prepare_end())
        for _ in range(steps):
            await asyncio.sleep(0)
        exchange.cut(Denial(("h1",), "It is halted."))
        await judging

    whole = bash_reply(PUSH)
    whole["content"] += bash_reply(LIST)["content"][1:]
    with Rig(tmp_path, ASKING + limit("calls = 1", 'tools = ["local:*"]')) as rig:
        for steps in (*range(12), 100, 1000):
            if stream:
                talk = asking(rig, PUSH, LIST)
            else:
                talk = ask(rig, "support", "messages").begin(content_type="application/json")
                talk.chunk(json.dumps(whole).encode())
            rig.run(cut_after(steps, talk.exchange))

            model = rig.events("model_call")[-1]
            [cut] = (each for each in rig.events("denied") if each.parents == [model.id] and "cut" in each.payload)
            assert (cut.payload["halt"], "halted" in talk.text, "Bash" in talk.text) == ("h1", True, False)
        assert (rig.events("tool_call"), run(rig, "chat", LIST).calls) == ([], [LIST])


@pytest.mark.parametrize("policy", [ASK_PUSH, limit("calls = 9", 'tools = ["local:*"]')], ids=["approval", "limit"])
def test_a_call_is_refused_when_the_store_fails(tmp_path, monkeypatch, policy):
    def fail(*_, **__):
        raise StateUnavailable("it is down")

    with Rig(tmp_path, ROUTES + policy) as rig:
        talk = asking(rig, PUSH)
        with monkeypatch.context() as patch:
            for name in ("query", "run_background", "run_priority"):
                patch.setattr(type(rig.brake.store), name, fail)
            got = read("messages", talk.finish().body)

        assert (got.calls, "did not run" in got.text) == ([], True)
        assert verdicts(rig) == [("local:Bash", StateUnavailable.cause)]


def test_every_call_of_a_held_reply_is_judged_again(tmp_path):
    with Rig(tmp_path, ASKING) as rig:
        requests, finish = held(rig, asking(rig, READ, PUSH))
        rig.brake.replica.rebuild(RuleSet([*rig.config.rules, Rule(id="new", tools=("local:Read",))]))
        answer(rig, requests["git push"])

        assert read("messages", finish().body).calls == [PUSH]


def test_a_flow_rule_counts_what_the_same_reply_brought_in(tmp_path):
    flow = '[[flow.rules]]\nid = "web"\ntools = ["local:Bash"]\nforbid_origins = ["tool:fetch", "tool:web_search"]\n'
    with Rig(tmp_path, ROUTES + flow) as rig:
        assert run(rig, "chat", LIST).calls == [LIST]
        rig.post("support", "/mcp/crm", tool_call("fetch")).result({"content": []})
        assert run(rig, "chat", LIST, READ).calls == [READ]

        whole = bash_reply(LIST)
        whole["content"].insert(0, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
        assert "may not follow content from tool:web_search" in ask(rig, "billing", "messages").reply(whole).text


def test_a_limit_counts_each_call_that_passes(tmp_path):
    with Rig(
        tmp_path, ROUTES + NO_RM + limit("calls = 2", 'tools = ["local:Bash"]') + limit("calls = 2", id="all")
    ) as rig:
        assert run(rig, "chat", WIPE, LIST, READ).calls == [LIST, READ]
        rig.restart()
        assert run(rig, "gemini", LIST, LIST, READ).calls == [LIST, READ]
        assert ("local:Bash", "limit:cap") in verdicts(rig)


def test_charters_apply_where_they_name_a_local_tool(tmp_path):
    with Rig(tmp_path) as rig:
        rig.forbid("support", "local:Bash")
        rig.charter(
            'id = "few"\nagents = ["billing"]\n[[budget]]\ncalls = 1\ntools = ["local:R*"]\n[[budget]]\ncalls = 0'
        )
        rig.charter('id = "once"\nagents = ["ops"]\n[[done]]\ncalls = 1\ntools = ["local:Bash"]')

        assert run(rig, "chat", LIST, READ).calls == [READ]
        assert run(rig, "chat", READ, READ, LIST, agent="billing").calls == [READ, LIST]
        assert [run(rig, "chat", LIST, agent="ops").calls for _ in range(2)] == [[LIST], []]


def test_refusals_trip_a_breaker(tmp_path):
    with Rig(tmp_path, ROUTES + NO_RM + '[[breakers]]\nid = "pushy"\nrefusals = 3\n') as rig:
        run(rig, "chat", WIPE, WIPE)
        assert not rig.brake.replica.snapshot.halts
        begun(rig, "chat").chunk(stream_of("chat", [WIPE])).finish()

        [halt] = rig.run(eventually(lambda: asyncio.sleep(0, rig.brake.replica.snapshot.halts)))
        assert halt.operator == "breaker:pushy"
