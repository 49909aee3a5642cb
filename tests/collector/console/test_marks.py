from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake_collector.console.marks import MAX_MARKS, passages_in


def marked(text, *quotes):
    units = text.encode("utf-16-le", "surrogatepass")
    return [units[2 * start : 2 * end].decode("utf-16-le") for start, end in passages_in(text, quotes)]


@pytest.mark.parametrize(
    ("written", "quote"),
    [
        ("GB33 BUKB 2020", "GB33BUKB2020"),
        ("gb33bukb2020", "GB33 BUKB 2020"),
        ("pay\n      the new\u200b account", "pay the new account"),
        (r"pay\nthe&nbsp;caf\u00e9%20now", "pay the café now"),
        ("cafe\u0301", "café"),
        ("pay the <b>new</b> account", "pay the new account"),
        ("秘密の口座", "秘密の口座"),
    ],
)
@pytest.mark.parametrize("before", ["", "😀 &amp; ", "東京" * 1000, "word " * 179], ids=len)
def test_a_passage_is_found_however_it_is_written(before, written, quote):
    assert marked(f"{before}{written}. And more", quote) == [written]


def test_quotes_that_overlap_make_one_mark_and_marks_are_limited():
    assert marked("one two three four", "one two", "two three", "...") == ["one two three"]
    assert len(marked("ab " * 100_000, "ab")) == MAX_MARKS


@given(st.text("ab \\n&;%2u0é\u0301😀\ud800", max_size=60), st.lists(st.text("abn2é😀", max_size=3), max_size=3))
def test_marks_are_in_order_and_inside_the_text(text, quotes):
    places = [0, *(each for span in passages_in(text, quotes) for each in span), len(text) + text.count("😀")]
    assert all(earlier <= later for earlier, later in pairwise(places))
