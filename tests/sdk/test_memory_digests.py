import dataclasses
import json
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake.memory.digests import digest, text_of

VECTORS = json.loads((Path(__file__).parents[2] / "testdata/memory_digests.json").read_bytes())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vectors(vector):
    assert text_of(vector["content"]) == vector["text"]
    assert digest(vector["text"]) == vector["sha256"]


@given(VALUES)
def test_a_value_has_the_same_text_after_a_trip_through_json(value):
    text = text_of({"value": value})
    assert text_of(json.loads(json.dumps({"value": value}))) == text
    assert text_of(json.loads(text)) == text


def test_values_that_a_database_turns_into_json_keep_their_text():
    @dataclasses.dataclass
    class Price:
        amount: float

    value = {"at": datetime(2027, 1, 2, tzinfo=UTC), "id": uuid.UUID(int=1), "price": Price(5.0), 9: (1, 2), 10: None}
    stored = {
        "at": "2027-01-02T00:00:00+00:00",
        "id": str(value["id"]),
        "price": {"amount": 5},
        "9": [1, 2],
        "10": None,
    }
    assert text_of(value) == text_of(stored)


def test_models_and_sets_have_a_stable_text():
    class Fact(pydantic.BaseModel):
        amount: float

    assert text_of({"fact": Fact(amount=5), "tags": {"b", "a"}}) == '{"fact": {"amount": 5}, "tags": ["a", "b"]}'


def test_half_a_surrogate_pair_has_a_digest_of_its_own():
    assert len({digest("\ud83d"), digest("\ud83e"), digest("?"), digest("\ufffd")}) == 4
