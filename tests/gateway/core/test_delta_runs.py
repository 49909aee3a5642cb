"""Joining a stream's deltas before they are parsed changes nothing that the caller gets, or that the log holds."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.model_calls import ask, last_call, may_pay, usage_of
from tests.support.model_streams import Maker
from tests.support.rig import ROUTES, Rig
from wake_gateway.protocols.deltas import DeltaRun

RULE = '[[flow.rules]]\nid = "no-pay"\ntools = ["pay"]\nforbid_origins = ["tool:*"]\n'


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), ROUTES + RULE) as rig:
        yield rig


class TidyMaker(Maker):
    """Its events are laid out alike, as a provider's are, and so are many of them."""

    def maybe(self, members):
        return members

    def split(self, whole, most=40):
        return super().split(whole, most)

    def sse(self, events):
        ascii_only = self.chance.random() < 0.5
        return [b"data: %b\n\n" % json.dumps(event, ensure_ascii=ascii_only).encode() for event in events]

    def chat(self):
        return [
            chunk({"content": piece}, usage=None, obfuscation=piece.encode().hex()) for piece in self.split(self.text)
        ]


def chunk(delta, **members):
    event = {"id": "c", "choices": [{"index": 0, "delta": delta}], **members}
    return b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()


def outcome(rig, dialect, chunks, *, finishes=True):
    talk = ask(rig, "writer", dialect, stream=True).begin()
    for each in chunks:
        talk.chunk(each)
    talk.finish() if finishes else talk.hang_up()
    call = last_call(rig)
    return talk.body, call.payload.get("output"), usage_of(call)


def without_runs(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeltaRun, "after", lambda *_: None)
        return outcome(*arguments, **options)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages", "gemini"])
@settings(max_examples=25)
@given(
    text=st.text(st.sampled_from('ab "\\\n:,{}é😀'), min_size=60) | st.just('"text":"x","usage":null' * 9),
    seed=st.integers(),
)
def test_any_stream_gives_the_same_whole_or_cut_wherever_its_chunks_end(rig, dialect, text, seed):
    chance = random.Random(seed)
    events = getattr(TidyMaker(chance, text, [("note", {"text": text})]), dialect)()
    chunks = chance.choice([events, Maker(chance, "", []).split(b"".join(events), 20)])
    finishes = chance.random() < 0.5
    chunks = chunks if finishes else chunks[: chance.randint(1, len(chunks))]
    assert outcome(rig, dialect, chunks, finishes=finishes) == without_runs(rig, dialect, chunks, finishes=finishes)


def test_most_deltas_are_never_parsed_alone(rig, monkeypatch):
    added, add = [], DeltaRun.add
    monkeypatch.setattr(DeltaRun, "add", lambda run, raw: added.append(passed := add(run, raw)) or passed)
    words = [f" word{number}" for number in range(2000)]
    body, output, _ = outcome(rig, "chat", [chunk({"content": word}, usage=None) for word in words])
    assert output["choices"][0]["message"]["content"] == "".join(words)
    assert b"usage" not in body
    assert sum(map(bool, added)) > 1980


def test_a_citation_amid_deltas_is_an_origin_before_it_passes(rig, agent):
    talk = ask(rig, agent, "chat", stream=True).begin()
    for word in "abcd":
        talk.chunk(chunk({"content": word}))
    assert may_pay(rig, agent)
    talk.chunk(chunk({"content": "e", "annotations": [{"type": "url_citation"}]}))
    assert not may_pay(rig, agent)


def test_calls_that_repeat_their_name_with_no_id_stay_apart(rig):
    pieces = ['{"a"', ":", "1", "}", '{"b":2}']
    chunks = [chunk({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": each}}]}) for each in pieces]
    calls = outcome(rig, "chat", chunks)[1]["choices"][0]["message"]["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == ['{"a":1}', '{"b":2}']
