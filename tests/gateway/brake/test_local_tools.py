"""What the brake keeps for local tools is in the store, where a restarted gateway or a replica finds it."""

from tests.support.local_tools import ASK_PUSH, LIST, PUSH, answer, begun, held, read, rule, run, stream_of, verdicts
from tests.support.model_calls import ask
from tests.support.providers import responses
from tests.support.rig import ROUTES, Rig, rpc
from tests.support.spending import limit


def test_listings_approvals_and_stored_refusals_outlast_the_gateway(tmp_path, url):
    with Rig(tmp_path, ROUTES + '[approvals]\nhold = "1ms"' + rule("all", 'action = "ask"', "local:*"), url) as rig:
        rig.post("support", "/mcp/crm", rpc("tools/list")).result({"tools": [{"name": "find"}]})
        run(rig, "chat", PUSH)
        answer(rig, verdicts(rig)[0][1])
        ask(rig, "support", "responses").reply(responses("", {})[0])
        rig.restart()

        assert run(rig, "chat", routed := ("mcp__crm__find", {}), PUSH).calls == [routed, PUSH]
        assert ask(rig, "support", "responses", previous_response_id="r-1").sent.json["input"][0]["call_id"] == "call_1"


def test_replicas_share_listings_approvals_and_limits(tmp_path, postgres):
    toml = ROUTES + '[approvals]\nhold = "1h"' + ASK_PUSH + limit("calls = 2", 'tools = ["local:*"]')
    with Rig(tmp_path, toml, url := postgres.database()) as one, Rig(tmp_path, toml, url) as other:
        other.post("support", "/mcp/crm", rpc("tools/list")).result({"tools": [{"name": "find"}]})
        calls = [routed := ("mcp__crm__find", {}), PUSH]
        requests, finish = held(one, begun(one, "chat").chunk(stream_of("chat", calls)))
        answer(other, requests["git push"])

        assert read("chat", finish().body).calls == calls
        assert run(other, "gemini", LIST, LIST, routed).calls == [LIST, routed]
