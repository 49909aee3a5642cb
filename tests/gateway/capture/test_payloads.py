import base64
import hashlib
import json
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from wake_collector.redaction import redactor
from wake_gateway.capture.payloads import (
    LARGE_BYTES,
    body_payload,
    context_payload,
    json_payload,
    object_payload,
    withheld,
)
from wake_gateway.capture.splitting import MAX_PART_BYTES, Splitter, join
from wake_gateway.protocols.contexts import ModelContext

KEY = "ghp_" + "Q7x" * 12
LIMIT = 32 << 10
sizes = st.sampled_from([0, 10, LIMIT // 3, LIMIT - 40, LIMIT + 1])
texts = st.builds(lambda piece, times: (piece + " ") * times, st.text(max_size=6), st.sampled_from([1, 300, 9000]))
values = st.recursive(
    texts | st.integers() | st.none() | st.just(f"use {KEY} here"),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["a", "é\n", "password"]), inner),
    max_leaves=12,
)


def text_of(payload):
    splitter = Splitter(lambda _: None, math.inf)
    return splitter.text_of(join(payload.split(splitter)))


def context_of(body, limit=None):
    return context_payload(ModelContext.read(body, frozenset()).divide(), limit)


@given(values, st.booleans(), st.sampled_from([None, 1]))
@settings(max_examples=150)
def test_a_value_in_parts_is_the_value_redacted_whole(value, is_ascii, indent):
    text = json.dumps(value, ensure_ascii=is_ascii, indent=indent).encode()

    assert json.loads(text_of(json_payload(text))) == json.loads(redactor.redact(text).text)


@given(
    st.dictionaries(st.sampled_from(["messages", "tools", "system", "api_key"]), st.lists(values, max_size=8) | values)
)
@settings(max_examples=150)
def test_a_context_in_parts_is_the_context_redacted_whole(context):
    body = json.dumps(context).encode()

    assert json.loads(text_of(context_of(body))) == json.loads(redactor.redact(body).text)


@given(st.lists(st.tuples(st.text(max_size=4), st.text(min_size=1, max_size=4)), min_size=1, max_size=4), st.booleans())
@settings(max_examples=150)
def test_messages_that_are_one_long_string_are_kept_whole(parts, is_ascii):
    messages = [{"role": name, "content": [{name: (word + " ") * 2000, "id": word}]} for name, word in parts]
    body = json.dumps({"messages": messages}, ensure_ascii=is_ascii, separators=(",", ":")).encode()

    assert json.loads(text_of(context_of(body))) == {"messages": messages}


@given(st.binary(min_size=1, max_size=20), st.sampled_from([1, LARGE_BYTES, MAX_PART_BYTES // 8]))
@settings(max_examples=60)
def test_any_body_makes_a_json_payload_with_nothing_left_out(piece, times):
    kept = text_of(object_payload({"input": body_payload(piece * times)}, mark=True))

    assert json.loads(kept, parse_int=str).keys() == {"input"}


def test_a_binary_body_is_kept_byte_for_byte_at_any_size():
    for body in (b"\x89PNG\0\xff", bytes(range(256)) * 9000):
        assert base64.b64decode(json.loads(text_of(body_payload(body)))["base64"]) == body


def test_a_secret_across_two_files_of_a_long_text_is_redacted():
    kept = text_of(json_payload(json.dumps("x" * (MAX_PART_BYTES - 9) + f" {KEY} and on").encode()))

    assert KEY[4:12].encode() not in kept
    assert kept.endswith(b'] and on"')


def test_a_large_value_under_a_configured_field_is_redacted():
    redactor.configure([], ["notes"])
    try:
        kept = text_of(
            json_payload(json.dumps({"a": {"notes": {"b": ["private " * 9000]}}, "c": "x" * 20_000}).encode())
        )
    finally:
        redactor.configure([], [])

    assert b"private" not in kept
    assert json.loads(kept)["c"] == "x" * 20_000


def test_a_repeated_key_keeps_both_of_its_values():
    text = b'{"a":"%b","a":"%b"}' % (b"x" * 20_000, b"y" * 20_000)

    assert text_of(json_payload(text)) == text


def test_a_large_payload_that_is_withheld_leaves_its_digest_and_no_part():
    payload = object_payload({"input": json_payload(json.dumps({"page": "word " * 9000}).encode())})
    whole, splitter = text_of(payload), Splitter(lambda _: None, math.inf)

    kept = splitter.text_of(join(withheld(payload).split(splitter)))

    assert json.loads(kept) == {"withheld": True, "sha256": hashlib.sha256(whole).hexdigest(), "bytes": len(whole)}
    assert not splitter.parts


@given(st.lists(sizes, min_size=1, max_size=5), sizes)
@settings(max_examples=40)
def test_a_refused_context_keeps_its_newest_message(lengths, system):
    messages = [{"n": number, "content": "a" * length} for number, length in enumerate(lengths)]
    body = json.dumps({"model": "m", "system": "s" * system, "messages": messages}).encode()

    part = context_of(body, LIMIT)

    kept = json.loads(part.json)
    assert (kept["model"], part.is_truncated) == ("m", len(body) > LIMIT)
    assert len(kept["messages"]) + kept.get("dropped_messages", 0) == len(messages)
    assert kept["messages"][-1] == messages[-1] or kept["messages"][-1].startswith(f'{{"n": {len(messages) - 1}')
    assert len(part.json) < 1.3 * LIMIT
