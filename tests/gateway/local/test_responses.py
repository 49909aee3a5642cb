"""OpenAI's Responses: its kinds of call, and the refused ones that the provider has stored."""

import json
import secrets

import pytest
from openai.types.responses import Response, ResponseInputItem
from pydantic import TypeAdapter

from tests.support.local_tools import LIST, SECRET, WIPE, fed, read, rule, verdicts
from tests.support.model_calls import ask
from tests.support.rig import ROUTES, Rig
from wake_gateway.brake.policy.rules import RuleSet

CONDITIONS = {
    "Bash": "args.command",
    "patch": "args.input",
    "shell": "args.commands[0]",
    "local_shell": "args.command[0]",
    "apply_patch": "args.path",
    "computer": "args.actions[0].text",
    "tool_search": "args.query",
}
TOML = ROUTES + "".join(
    rule(name, f"when = '{each}.contains(\"zq\")'", f"local:{name}") for name, each in CONDITIONS.items()
)
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}


def item(kind, text, call_id="c1"):
    members = {
        "function": {"name": "Bash", "arguments": json.dumps({"command": text})},
        "custom_tool": {"name": "patch", "input": text},
        "shell": {"action": {"commands": [text]}},
        "local_shell": {"action": {"type": "exec", "command": [text], "env": {}}},
        "apply_patch": {"operation": {"type": "delete_file", "path": text}},
        "computer": {"action": {"type": "type", "text": text}, "pending_safety_checks": []},
        "tool_search": {"arguments": {"query": text}, "execution": "client"},
    }[kind]
    return {"type": f"{kind}_call", "id": f"i-{call_id}", "call_id": call_id, "status": "completed"} | members


def response(*output, **more):
    head = {"id": f"resp_{secrets.token_hex(4)}", "object": "response", "created_at": 1, "model": "m-1", "tools": []}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return (
        head
        | {
            "status": "completed",
            "output": list(output),
            "usage": usage,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
        }
        | more
    )


def events_of(whole):
    found = [{"type": "response.created", "response": whole | {"output": [], "status": "in_progress"}}]
    for index, each in enumerate(whole["output"]):
        found.append({"type": "response.output_item.added", "output_index": index, "item": each})
        if each["type"] == "shell_call":
            found.append(
                {
                    "type": "response.shell_call_command.delta",
                    "output_index": index,
                    "delta": each["action"]["commands"][0],
                }
            )
        found.append({"type": "response.output_item.done", "output_index": index, "item": each})
    found.append({"type": "response.completed", "response": whole})
    return [each | {"sequence_number": number} for number, each in enumerate(found)]


def sent_after(rig, **members):
    talk = ask(rig, "support", "responses", **members)
    talk.reply(response())
    return talk.sent.json.get("input")


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("responses"), TOML) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.around.clear()
    return shared_rig


@pytest.mark.parametrize(
    "kind", ["function", "custom_tool", "shell", "local_shell", "apply_patch", "computer", "tool_search"]
)
def test_each_kind_of_call_is_judged_and_the_provider_gets_its_output(rig, kind):
    whole = response(REASONING, item(kind, SECRET), allowed := item(kind, "fine", "c2"))
    talk = fed(rig, "responses", events_of(whole)).finish()

    reasoning, reason, call = talk.data[-1]["response"]["output"]
    assert (reasoning, call, SECRET in talk.text) == (REASONING, allowed, False)
    assert read("responses", talk.body).text == reason["content"][0]["text"]
    assert [each["sequence_number"] for each in talk.data] == list(range(len(talk.data)))
    Response.model_validate(talk.data[-1]["response"] | {"usage": None})

    rig.restart()
    owed, said = sent_after(rig, previous_response_id=whole["id"], input="Go on")
    assert (owed["call_id"], said) == ("c1", {"role": "user", "content": "Go on"})
    # The library's type for this one lacks the `call_id` that the API reads.
    valid = TypeAdapter(ResponseInputItem).validate_python(owed | ({"id": "x"} if kind == "local_shell" else {}))
    assert valid.type == ("tool_search_output" if kind == "tool_search" else f"{kind}_call_output")


def test_a_shell_in_the_providers_container_is_no_local_tool(rig):
    hosted = item("shell", SECRET) | {"environment": {"type": "container_reference", "container_id": "k"}}

    assert fed(rig, "responses", events := events_of(response(hosted))).finish().data == events


def test_a_conversation_is_given_the_output_once_even_if_the_rule_has_gone(tmp_path):
    with Rig(tmp_path, TOML) as rig:
        ask(rig, "support", "responses", conversation="conv_1").reply(response(item("function", SECRET)))
        rig.brake.replica.rebuild(RuleSet())

        ask(rig, "support", "responses", conversation="conv_1", input=[]).reply({"error": {}}, 500)
        [owed] = sent_after(rig, conversation="conv_1", input=[])
        assert "Wake refused this call" in owed["output"]
        assert sent_after(rig, conversation="conv_1", input=[]) == []

        listing = {"object": "list", "data": [item("function", SECRET), owed, item("function", "ls", "c0")]}
        shown = rig.get("support", "/model/llm/conversations/conv_1/items").reply(listing).json["data"]
        assert [each["type"] for each in shown] == ["message", "function_call"]


def test_a_stored_response_keeps_its_verdicts(rig):
    whole = response(item("function", SECRET), item("function", "ls", "c2"))
    first, path = ask(rig, "support", "responses").reply(whole).json, f"/model/llm/responses/{whole['id']}"
    resumed = rig.get("support", f"{path}?stream=true&starting_after=1").begin()
    for event in events_of(whole)[2:]:
        resumed.event(event)

    assert rig.get("support", path).reply(whole).json == first == resumed.finish().data[-1]["response"]
    assert (len(verdicts(rig)), SECRET in resumed.text) == (2, False)


def test_a_background_response_is_judged_when_it_is_seen_to_have_ended(rig):
    whole = response(item("function", SECRET))
    ask(rig, "support", "responses", background=True, conversation="conv_2").reply(
        whole | {"status": "queued", "output": []}
    )

    def look(status):
        return (
            rig.get("support", f"/model/llm/responses/{whole['id']}").reply(whole | {"status": status}).json["output"]
        )

    assert (look("in_progress"), verdicts(rig)) == ([], [])
    assert look("completed") == look("completed")
    assert verdicts(rig) == [("local:Bash", "policy:Bash")]
    assert [each["call_id"] for each in sent_after(rig, conversation="conv_2")] == ["c1"]


def test_items_that_are_sent_back_name_nothing_that_the_provider_lacks(rig):
    calls = item("function", WIPE[1]["command"]), item("function", LIST[1]["command"], "c2")
    output = ask(rig, "support", "responses").reply(response(REASONING, *calls)).json["output"]
    later = [
        {"type": "function_call_output", "call_id": "c2", "output": "a"},
        REASONING | {"id": "rs_2"},
        item("function", "pwd", "c3"),
    ]

    reason, call, *rest = sent_after(rig, input=[*output, *later])
    assert reason == {"role": "assistant", "content": output[1]["content"][0]["text"]}
    assert (call | {"id": "i-c2"}, "id" in call, rest) == (calls[1], False, later)
    [referred] = sent_after(rig, input=[{"type": "item_reference", "id": each["id"]} for each in output[:2]])
    assert "refused" in referred["content"]


def test_reasoning_stays_when_the_call_after_it_passes(rig):
    whole = response(REASONING, item("function", "ls"), item("function", SECRET, "c2"))
    streamed = fed(rig, "responses", events_of(whole)).finish().data[-1]["response"]["output"]

    assert streamed == ask(rig, "support", "responses").reply(whole).json["output"]
    assert sent_after(rig, input=streamed)[:2] == whole["output"][:2]
