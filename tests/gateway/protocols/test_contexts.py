"""Reading a context after an earlier turn gives what reading it alone does, whatever was changed between them."""

import json
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.coding_sessions import Conversation
from wake_collector.content.models.anthropic import AnthropicMessages
from wake_gateway.capture.recent_contexts import IDLE_SECONDS, RecentContexts
from wake_gateway.protocols import jsontext, models
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.http import Unreadable

API = AnthropicMessages()
KEYS = models.significant_keys(API)
FETCHED = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
INSERTS = [
    *(b'"', b",", b"]", b"[", b"{", b"}", b"\\", b" \n", b"\xff", b"\\ud83d", b"{},", b",1", b'],"x":['),
    *(b'"messages":[],', b'"Tools":[],', b'"stream":true,', b'"input":[{}],', b'{"type":"web_search_20250305"},'),
    json.dumps({"role": "user", "content": [FETCHED]}).encode() + b",",
]


def two_turns():
    conversation = Conversation(1, tools=10, result_bytes=100)
    return [conversation.turn() for _ in range(5)][-2:]


EARLIER, LATER = two_turns()
EDGES = [at + step for at, byte in enumerate(LATER) if byte in b"{}[]" for step in (0, 1)]


def seen(contexts, body):
    try:
        context = contexts.read("coder", body, KEYS)
        asked = models.read_context(API, context)[1]
    except Unreadable as error:
        return error.problem.message
    messages = context.fold("test", None, (), lambda known, place: (*known, bytes(context.message(place))))
    assert not messages or list(messages) == [*map(bytes, jsontext.all_items(context.members[context.history_key]))]
    return {key: bytes(text) for key, text in context.members.items()}, asked


def alone(body):
    try:
        members = ModelContext.read(body, KEYS).members
        return {key: bytes(text) for key, text in members.items()}, models.read_request(API, members)[1]
    except Unreadable as error:
        return error.problem.message


@given(
    st.lists(st.tuples(st.sampled_from(EDGES), st.sampled_from((0, 0, 1, 500)), st.sampled_from(INSERTS)), max_size=2)
)
@example([(0, 0, b"\xef\xbb\xbf")])
@example([(0, 0, b'{"wrapped":'), (len(LATER) + 11, 0, b"}")])
def test_an_edited_turn_reads_as_it_would_alone(edits):
    contexts, body = RecentContexts(), LATER
    for at, dropped, added in edits:
        body = body[:at] + added + body[at + dropped :]

    for each in (EARLIER, body, body, LATER):
        assert seen(contexts, each) == alone(each)


@pytest.fixture
def parsed(monkeypatch):
    """The size of each text that was parsed as a request."""
    sizes, members = [], jsontext.members
    monkeypatch.setattr(jsontext, "members", lambda text, *rest: sizes.append(len(text)) or members(text, *rest))
    return sizes


def test_each_of_many_conversations_has_only_its_new_messages_parsed(parsed):
    contexts, conversations = RecentContexts(), [Conversation(seed, tools=15, result_bytes=500) for seed in range(30)]
    for turn in range(30):
        parsed.clear()
        for conversation in conversations:
            # What stands before the history changes its length.
            body = conversation.turn().replace(b"4096", b"%d" % 3**turn, 1)
            assert contexts.read("coder", body, KEYS).count == len(conversation.messages)

    assert len(parsed) == len(conversations)
    assert max(parsed) < 4000


def test_a_turn_is_forgotten_when_idle_and_never_used_for_another_agent(parsed):
    contexts = RecentContexts()
    contexts.read("coder", EARLIER, KEYS)
    contexts.read("coder/helper", LATER, KEYS)
    contexts.forget_idle(time.monotonic() + IDLE_SECONDS + 1)
    contexts.read("coder", LATER, KEYS)

    assert parsed == [len(EARLIER), len(LATER), len(LATER)]


def test_what_a_draft_worked_out_reaches_the_next_turn_only_once_it_is_kept():
    def steps_after(is_kept):
        earlier, steps = ModelContext.read(EARLIER, KEYS).divide(), []
        (draft := earlier.draft()).fold("test", None, 0, lambda count, _: count + 1)
        if is_kept:
            earlier.keep(draft)
        assert (
            earlier.continued(LATER, 0, KEYS).fold("test", None, 0, lambda count, at: steps.append(at) or count + 1)
            == 11
        )
        return steps

    assert steps_after(is_kept=False) == [*range(11)]
    assert steps_after(is_kept=True) == [8, 9, 10]
