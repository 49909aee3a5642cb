"""What reaches the agent of a reply that calls local tools, on every API."""

import gzip
import json
import random
import re

import pytest

from tests.support.local_tools import (
    APIS,
    LIST,
    NO_RM,
    READ,
    SECRET,
    WIPE,
    begun,
    fed,
    plain,
    read,
    stream_of,
    verdicts,
)
from tests.support.model_calls import ask, last_call
from tests.support.providers import DIALECTS, aws_chunk, read_output
from tests.support.rig import ROUTES, Rig
from wake_collector.content.models.reader import model_speech
from wake_gateway.core.handlers import local_calls
from wake_gateway.protocols.frames import AwsSplitter
from wake_gateway.protocols.tool_calls import reply as gated

ROUNDS = 100
every_api = pytest.mark.parametrize("api", APIS)
REASON = "The call to Bash did not run. Wake refused this call under the rule no-rm."


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("local"), ROUTES + NO_RM) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig, monkeypatch):
    monkeypatch.setattr(type(shared_rig.gateway.shares.of("support")), "may_log_refusal", lambda _: True)
    shared_rig.around.clear()
    yield shared_rig
    assert not shared_rig.around.faults


def answer_of(api, call):
    """One call's whole reply and its events."""
    text = json.dumps(DIALECTS[api].answer("Let me look.", call[1]))
    return json.loads(text.replace('"lookup"', json.dumps(call[0])))


@every_api
def test_however_a_reply_is_written_and_split_the_client_gets_just_the_allowed_calls(rig, api):
    for seed in range(40):
        chance = random.Random(seed)
        calls = chance.choices([WIPE, LIST, READ], k=chance.randint(0, 4))
        allowed, stream, talk = [each for each in calls if each != WIPE], stream_of(api, calls, seed), begun(rig, api)
        rig.around.clear()
        cuts = sorted(chance.sample(range(len(stream)), chance.choice([0, 5, 60])))
        for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
            talk.chunk(stream[start:end])
        assert not re.search('"(Bash|Read)"', plain(api, talk.body)), seed
        got = read(api, talk.finish().body)

        assert (got.calls, got.tokens) == (allowed, (300, 40)), seed
        assert got.text.startswith("Let me look."), seed
        assert got.text.count(REASON) == calls.count(WIPE), seed
        assert SECRET not in plain(api, talk.body), seed
        assert sorted(cause or "" for _, cause in verdicts(rig)) == sorted("policy:no-rm" * (c == WIPE) for c in calls)
        whole = last_call(rig).payload["output"]
        assert read_output(DIALECTS[api].api, whole)[1] == calls

        talk = ask(rig, "support", api).reply(whole)
        text, passed = read_output(DIALECTS[api].api, talk.json)
        assert (passed, text.count(REASON), SECRET in talk.text) == (allowed, calls.count(WIPE), False), seed
        assert WIPE in calls or talk.body == json.dumps(whole).encode()


@every_api
@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_whose_only_call_is_refused_ends_its_turn(rig, api, stream):
    for call, is_open in ((LIST, True), (WIPE, False)):
        whole, events = answer_of(api, call)
        talk = fed(rig, api, events).finish() if stream else ask(rig, "support", api).reply(whole)

        asks_for_more = re.search(r'[rR]eason": ?"tool_(use|calls)"', plain(api, talk.body))
        assert bool(asks_for_more) == (is_open and api not in ("responses", "gemini", "ollama"))
        assert ("call_1" in plain(api, talk.body)) == (is_open and api not in ("gemini", "ollama"))


@every_api
def test_text_goes_on_while_a_call_is_held(rig, api):
    for seed in range(20):
        talk = begun(rig, api).chunk(stream_of(api, [WIPE, LIST], seed, text="¤" * 9) + b"\n" * (api == "ollama"))
        so_far = plain(api, talk.body)
        assert so_far.count("¤") + so_far.count("\\u00a4") >= 9, seed
        talk.hang_up()
    assert not verdicts(rig)


@every_api
def test_a_stream_that_stops_anywhere_gives_no_part_of_a_refused_call(rig, api):
    events = answer_of(api, WIPE)[1]
    for count in range(len(events)):
        body = plain(api, fed(rig, api, events[:count]).finish().body)

        assert not re.search(r'zq|qz|"Bash"|call_1', body), count
    assert api in ("gemini", "ollama") or ("local:Bash", "unreadable-call") in verdicts(rig)


@every_api
def test_a_stream_is_kept_alive_in_a_way_that_its_client_skips(rig, api, monkeypatch):
    stream = stream_of(api, [LIST, WIPE], 3)
    quiet = begun(rig, api).chunk(stream).finish().body
    monkeypatch.setattr(local_calls, "KEEP_ALIVE_SECONDS", 0)
    lively = begun(rig, api).chunk(stream).finish().body

    assert len(lively) > len(quiet) or api == "ollama"
    assert read(api, lively) == read(api, quiet)


@every_api
@pytest.mark.parametrize("arguments", ['{"command": "rm zq", "command": "ls"}', '["rm zq"]', '{"command": "ls"} zq'])
def test_arguments_that_clients_would_read_differently_are_refused(rig, api, arguments):
    whole = answer_of(api, ("Bash", {"x": 1}))[0]
    is_text = api in ("chat", "responses")
    body = json.dumps(whole).replace(
        *((json.dumps('{"x": 1}'), json.dumps(arguments)) if is_text else ('{"x": 1}', arguments))
    )
    talk = ask(rig, "support", api).reply(body.encode())

    assert talk.status == 502 or verdicts(rig) == [("local:Bash", "unreadable-call")]
    assert SECRET not in talk.text


@every_api
@pytest.mark.parametrize("name", ["", " Bash", "Bash\0", 7, "B" * 300, "bash", "BASH"])
def test_a_name_that_a_client_might_take_for_another_is_no_way_round(rig, api, name):
    talk = ask(rig, "support", api).reply(answer_of(api, (name, WIPE[1]))[0])

    assert (talk.status, SECRET in talk.text, "did not run" in talk.text) == (200, False, True)


def test_a_broken_call_to_a_tool_that_no_rule_names_is_the_clients_to_deal_with(rig):
    events = answer_of("messages", ("Write", {"text": "a long file"}))[1]
    del events[-5:-3]

    assert '{\\"text\\": \\"a lon' in fed(rig, "messages", events).finish().text
    assert verdicts(rig) == [("local:Write", None)]


@every_api
def test_calls_past_the_limits_end_the_reply(rig, api, monkeypatch):
    monkeypatch.setattr(gated, "MAX_CALLS", 3)
    many = begun(rig, api).chunk(stream_of(api, [LIST] * 4)).finish()
    monkeypatch.setattr(gated, "MAX_BODY_BYTES", 5000)
    large = (
        begun(rig, api).chunk(stream_of(api, [("Bash", {"command": "x" * 6000})]) + b"\n" * (api == "ollama")).finish()
    )

    assert "more than 3 calls" in plain(api, many.body)
    assert "its calls are larger than" in plain(api, large.body)
    assert "Bash" not in plain(api, many.body + large.body)


@every_api
def test_a_reply_in_a_form_that_was_not_asked_for_is_judged_too(rig, api):
    whole, events = answer_of(api, WIPE)
    frames = b"".join(map(DIALECTS[api].frame, events))
    talks = [
        ask(rig, "support", api).reply(frames),
        ask(rig, "support", api).reply(b"\xef\xbb\xbf" + json.dumps(whole).encode()),
        ask(rig, "support", api).reply(json.dumps(whole).encode("utf-16")),
        ask(rig, "support", api).reply(events if api == "gemini" else whole),
        ask(rig, "support", "responses" if api == "chat" else "chat").reply(whole),
        fed(rig, api, [json.dumps(whole).encode()]).finish(),
        fed(rig, api, [json.dumps(whole, indent=1).encode()]).finish(),
        fed(rig, api, [aws_chunk(whole) if api in ("invoke", "converse") else whole]).finish(),
    ]

    for place, talk in enumerate(talks):
        text = plain(api, talk.body)
        assert not re.search("zq|qz", text), place
        assert REASON in text or "Wake can't pass" in text or "Wake ended" in text, place


@pytest.mark.parametrize("shape", ["converse", "chat"])
def test_other_makers_models_are_judged_through_invoke(rig, shape):
    for call in (WIPE, LIST):
        talk = fed(rig, "invoke", answer_of(shape, call)[1]).finish()
        events = [json.loads(each.data) for each in AwsSplitter().feed(talk.body)]
        fed(rig, "invoke", events).finish()

        text, calls = read_output(DIALECTS[shape].api, last_call(rig).payload["output"])
        assert (calls, REASON in text) == ([LIST] * (call == LIST), call == WIPE)


def use(name, arguments, id):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def test_thinking_keeps_its_place_and_no_text_follows_a_call(rig):
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "c2ln"}
    blocks = [thinking, use(*LIST, "a"), use(*WIPE, "b"), thinking | {"signature": "b3RoZXI="}, use(*LIST, "c")]
    message = {"type": "message", "content": blocks, "stop_reason": "tool_use", "usage": {"output_tokens": 1}}
    talk = fed(rig, "messages", [{"type": "message_start", "message": message}, {"type": "message_stop"}]).finish()
    fed(rig, "messages", talk.data).finish()

    for got in (last_call(rig).payload["output"], ask(rig, "support", "messages").reply(message).json):
        assert REASON in got["content"].pop(1)["text"]
        assert (got["content"], got["stop_reason"]) == (blocks[:2] + blocks[3:], "tool_use")
    assert [each["index"] for each in talk.data if each["type"] == "content_block_start"] == [1, 2, 3, 4]


def test_geminis_signature_stays_on_the_first_call(rig):
    def parts_after(*parts):
        reply = {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}
        [streamed] = fed(rig, "gemini", [reply]).finish().data
        [found] = {
            json.dumps(each["candidates"][0]["content"])
            for each in (streamed, ask(rig, "support", "gemini").reply(reply).json)
        }
        return json.loads(found)["parts"]

    wipe, listing = ({"functionCall": {"name": name, "args": given}} for name, given in (WIPE, LIST))
    signed = {"thoughtSignature": "c2ln"}

    reason, call = parts_after(wipe | signed, listing)
    assert (reason.keys(), call) == ({"text"}, listing | signed)
    assert parts_after(wipe | signed) == [reason | signed]


def test_arguments_that_vertex_streams_are_joined_before_they_are_judged(rig):
    def events(*pieces):
        calls = [{"name": "Bash", "willContinue": True}]
        calls += [
            {"partialArgs": [{"jsonPath": "$.command", "stringValue": each}], "willContinue": True} for each in pieces
        ]
        return [{"candidates": [{"content": {"parts": [{"functionCall": each}]}}]} for each in (*calls, {})]

    for given in (events("r", "m x"), events("l", "s")[:-1], events("l", "s")):
        talk = fed(rig, "gemini", given).finish()

    assert [cause for _, cause in verdicts(rig)] == ["policy:no-rm", "unreadable-call", None]
    assert talk.data[0]["candidates"][0]["content"]["parts"] == [{"functionCall": {"name": "Bash", "args": LIST[1]}}]


def test_each_choice_is_judged_with_the_older_function_call_and_no_token_spells_it(rig):
    def choice(index, call, key):
        function, tokens = (
            {"name": call[0], "arguments": json.dumps(call[1])},
            {"content": [{"token": call[1]["command"]}]},
        )
        return {"index": index, key: {"function_call": function}, "logprobs": tokens, "finish_reason": "function_call"}

    talk = fed(
        rig, "chat", [{"choices": [choice(0, WIPE, "delta"), choice(1, LIST, "delta")]}, b"data: [DONE]\n\n"]
    ).finish()
    whole = ask(rig, "support", "chat").reply({"choices": [choice(0, WIPE, "message"), choice(1, LIST, "message")]})
    assert talk.text.endswith("data: [DONE]\n\n")
    fed(rig, "chat", [talk.body]).finish()

    for refused, allowed in (whole.json["choices"], last_call(rig).payload["output"]["choices"]):
        assert (refused["finish_reason"], list(refused["message"])) == ("stop", ["content"])
        assert (allowed["finish_reason"], allowed["message"]) == ("function_call", choice(1, LIST, "m")["m"])
    assert SECRET not in talk.text + whole.text


def test_the_agent_gets_what_was_judged_when_events_disagree(rig):
    events, wiping = answer_of("responses", LIST)[1], answer_of("responses", WIPE)[1]
    talk = fed(rig, "responses", [*wiping[:-2], events[-2], wiping[-1]]).finish()

    assert (read("responses", talk.body).calls, SECRET in talk.text) == ([LIST], False)


def test_a_compressed_reply_is_judged_too(rig):
    body = gzip.compress(json.dumps(answer_of("chat", WIPE)[0]).encode())
    talk = ask(rig, "support", "chat").reply(body, content_encoding="gzip", etag="1")

    assert (REASON in talk.text, talk.headers.keys() & {"content-encoding", "etag"}) == (True, set())


def mutated(chance, value):
    """A copy with one member, at any depth, dropped, doubled or given another type."""
    value = holder = json.loads(json.dumps(value))
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.8):
            break
        holder = holder[key]
    given = holder.pop(key)
    if chance.random() < 0.8:
        new = chance.choice([None, -1, 0, 7, 1.5, True, "", "x", [], {}, [given], {"a": given}, [None], given])
        holder.update({key: new}) if isinstance(holder, dict) else holder.__setitem__(slice(key, key), [new, given])
    return value


@every_api
def test_no_malformed_reply_is_a_fault_or_lets_a_refused_call_through(rig, api):
    whole, events = answer_of(api, WIPE)
    for seed in range(ROUNDS):
        chance, changed = random.Random(seed), [[each] for each in events]
        for _ in range(chance.randint(1, 3)):
            places = changed[chance.randrange(len(events))]
            event = chance.choice([*places, *events])
            if api == "converse":
                event = {name: mutated(chance, body) if body else body for name, body in event.items()}
            places[:] = chance.choice(
                [[], places * 2, *[[event if api == "converse" or not event else mutated(chance, event)]] * 5]
            )
        streamed = fed(rig, api, [each for places in changed for each in places]).finish()
        plainly = ask(rig, "support", api).reply(mutated(chance, whole))
        assert not rig.around.faults, seed

        # The record's reader is written apart from the gates, and takes more shapes than any client.
        fed(rig, api, [streamed.body]).finish()
        for reply in (last_call(rig).payload.get("output"), plainly.json):
            said = [each for each in model_speech(None, reply).received if each.name == "Bash"]
            assert not [each for each in said if each.text.startswith("command: rm zq")], seed
