"""Local tools through a real gateway: each provider's official client, the operator's commands, and the log."""

import json
import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import model_clients, providers
from tests.support.local_tools import rule
from tests.support.ports import PATIENCE, wait_for
from tests.support.stack import ROOT, Stack, route
from tests.support.upstream import Upstream

[RULES] = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / "local-tools.md").read_text())
RULES = RULES.replace("Bash", "lookup").replace("tools =", 'callers = ["ruled*"]\ntools =')
LIST, WIPE, PUSH = ({"command": each} for each in ("ls", "rm -rf /srv", "git push"))


@pytest.fixture(scope="module")
def provider():
    with Upstream() as provider, model_clients.offline():
        yield provider


@pytest.fixture(scope="module")
def stack(provider, tmp_path_factory):
    routes = route("llm", "model", provider.url) + route("crm", "mcp", f"{provider.url}/mcp")
    with Stack(tmp_path_factory.mktemp("local"), f'[gateway]\nproxy_listen = "{{proxy}}"\n{routes}{RULES}') as stack:
        yield stack


@pytest.fixture
def agent():
    return f"ruled-{secrets.token_hex(4)}"


def client_of(stack, agent, name="messages"):
    return model_clients.CLIENTS[name](stack.url("model", "llm"), stack.token(agent))


def request_of(stack, agent):
    return wait_for(lambda: [each["id"] for each in stack.control("approvals") if each["caller"] == agent])[0]


@pytest.mark.parametrize("name", model_clients.CLIENTS)
def test_an_official_client_gets_an_allowed_call_and_the_reason_for_a_refused_one(stack, provider, agent, name):
    directly, ask = model_clients.CLIENTS[name](provider.url, "theirs"), client_of(stack, agent, name)

    for stream in (False, True):
        provider.script = providers.answering("Let me look.", LIST)
        assert ask(stream) == directly(stream)

        provider.script = providers.answering("Let me look.", WIPE)
        got = ask(stream)
        assert (got.calls, got.tokens) == ([], directly(stream).tokens)
        assert re.fullmatch(r"Let me look\.\s*The call to lookup did not run\. .* rule no-wipe\. .*", got.text)


@pytest.mark.parametrize(("name", "stream"), [("messages", True), ("converse", True), ("responses", False)])
def test_a_held_call_goes_on_when_it_is_approved(stack, provider, agent, name, stream):
    provider.script, has_begun = providers.answering("Pushing.", PUSH), threading.Event()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(client_of(stack, agent, name), stream, has_begun.set)
        request = request_of(stack, agent)
        assert (not stream or has_begun.wait(PATIENCE), asking.done()) == (True, False)
        stack.control("approve", id=request)

        assert asking.result(PATIENCE).calls == [("lookup", PUSH)]
    assert stack.events("tool_call", agent=agent)[0]["wake.brake.approval"] == f"approval:{request}"


def test_a_halt_cuts_a_held_stream_and_a_caller_that_left_keeps_its_approval(stack, provider, agent):
    provider.script = providers.answering("Pushing.", PUSH)
    with stack.client(agent) as client:
        with client.stream("POST", "/model/llm/messages", json={"stream": True}) as reply:
            request = request_of(stack, agent)
            halt = stack.control("halt", agents=[agent])
            assert "halted" in reply.read().decode().rpartition("event: error")[2]
        stack.control("lift", id=halt["id"])
        with client.stream("POST", "/model/llm/messages", json={"stream": True}):
            stack.events("model_call", agent=agent, count=2)
    denied = stack.events("denied", agent=agent, count=3)
    assert [each["wake.brake.halt_id"] for each in denied if each.payload.get("cut")] == [halt["id"]]
    stack.control("approve", id=request)

    assert client_of(stack, agent)(True).calls == [("lookup", PUSH)]


def test_a_call_held_when_the_gateway_is_killed_never_arrives_and_can_still_be_approved(stack, provider, agent):
    provider.script, received = providers.answering("Pushing.", PUSH), []
    with stack.client(agent) as client, client.stream("POST", "/model/llm/messages", json={"stream": True}) as reply:
        request = request_of(stack, agent)
        chunks = reply.iter_text()
        while "text_delta" not in "".join(received):
            received.append(next(chunks))
        stack.kill_gateway()
        with pytest.raises(model_clients.httpx.TransportError):
            received.extend(chunks)
    stack.start_gateway()
    stack.control("approve", id=request)

    assert "tool_use" not in "".join(received)
    assert client_of(stack, agent)(True).calls == [("lookup", PUSH)]
    assert stack.events("tool_call", agent=agent)[0]["wake.brake.approval"] == f"approval:{request}"
    assert all("git push" in json.dumps(each.payload) for each in stack.events("model_call", agent=agent, count=2))


def test_the_forward_proxy_refuses_a_call_too(stack, provider, agent):
    provider.script = providers.answering("Let me look.", WIPE)
    proxy = f"http://x:{stack.token(agent)}@127.0.0.1:{stack.ports['proxy']}"
    with model_clients.httpx.Client(proxy=proxy, trust_env=False) as client:
        reply = client.post(f"{provider.url}/v1/chat/completions", json={"stream": True})

    assert ("no-wipe" in reply.text, "tool_calls" in reply.text) == (True, False)


def test_the_log_bears_out_the_verdicts_and_new_rules_can_be_tried_on_it(stack, provider, agent, tmp_path):
    provider.script = providers.answering("Let me look.", WIPE)
    client_of(stack, agent)(True)
    for name in ("chat", "gemini"):
        assert client_of(stack, "free", name)(True).calls == [("lookup", WIPE)]
    with stack.client("free") as client:
        provider.script = lambda request: request.result({"tools": [{"name": "find"}]})
        client.post("/mcp/crm", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        routed = json.dumps(providers.messages("", WIPE)[0]).replace("lookup", "mcp__crm__find")
        provider.script = lambda request: request.reply(routed.encode())
        client.post("/model/llm/messages", json={})
    stack.flush()

    at_the_time = {each.id: each["wake.brake.halt_id"] for each in stack.logged() if "wake.brake.halt_id" in each}
    tried = [each for each in stack.wake_json("rules", "test")["events"] if each["verdict"] == "refused"]
    assert {each["id"] for each in tried} == {name for name, cause in at_the_time.items() if cause == "policy:no-wipe"}

    (draft := tmp_path / "draft.toml").write_text(rule("new", "when = 'args.command.startsWith(\"rm\")'", "local:*"))
    fired = stack.wake_json("rules", "test", draft)["events"]
    assert [each["tool"] for each in fired if each["agent"] == "free"] == ["local:lookup"] * 2
    assert len(fired) == len(tried) + 2
    assert stack.wake_json("audit")["findings"] == []
