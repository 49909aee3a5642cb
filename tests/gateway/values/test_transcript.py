"""Prints and the search of a transcript agree with a plain search of the terms."""

import random

import pytest

from wake_collector.content import normal, prints
from wake_gateway.brake.values import transcript
from wake_gateway.brake.values.passages import SENT, USER, passage
from wake_gateway.brake.values.transcript import Evidence, Shape, Transcript


def test_a_text_has_one_print_for_each_of_its_terms():
    rng = random.Random(1)
    for _ in range(1000):
        text = "".join(rng.choices("aB1 \n.@/:-'?=é字", k=rng.randint(0, 30)))
        assert prints.prints_of(text) == prints.prints_of_terms(normal.terms(text)), text


@pytest.mark.parametrize("block", [3, 16, 4096])
def test_a_search_finds_every_place_and_no_other(monkeypatch, block):
    monkeypatch.setattr(transcript, "BLOCK_BYTES", block * prints.SIZE)
    rng = random.Random(block)
    for _ in range(60):
        texts = [["|", *rng.choices("aaabc|", k=rng.randint(0, 40)), "|"] for _ in range(6)]
        sources, growing = rng.choices([USER, SENT], k=6), Transcript()
        for count, (text, source) in enumerate(zip(texts, sources, strict=True), 1):
            growing.append(passage(source, prints.whole_fields(" ".join(text[1:-1]).split("|"))))
            start, length = rng.randrange(len(text)), rng.randint(0, count)
            sought = [each for each in text[start : start + rng.choice([1, 2, 5, 20])] if each != "|"] or ["b"]
            size, given = len(sought), prints.prints_of_terms(sought)
            places = {
                (position, at): each[at - 1] == each[at + size] == "|"
                for position, each in enumerate(texts[:length])
                for at in range(len(each))
                if sources[position] == USER and each[at : at + size] == sought
            }
            search = Evidence(growing, length).among(USER.__eq__)
            for shape, wanted in (
                (Shape.ANYWHERE, {True, False}),
                (Shape.WHOLE_FIELD, {True}),
                (Shape.IN_PROSE, {False}),
            ):
                expected = sorted(place for place, is_field in places.items() if is_field in wanted)
                assert (
                    sorted({(hit.position, hit.offset // prints.SIZE) for hit in search.hits(given, shape)}) == expected
                )
                first = search.first([given], shape)
                assert (first and first.position) == (expected[0][0] if expected else None)
