"""A call's arguments, as the inbox and a conversation show them."""

import pytest

from wake_collector.console.views.arguments import named_arguments


@pytest.mark.parametrize("written", ["false", '"false"', "null", '"null"', "9e3", '"9e3"', '"-0.10"', "[]", '"[]"'])
def test_a_string_is_not_mistaken_for_another_value(written):
    assert named_arguments(f'{{"dry_run": {written}}}') == [("dry_run", written)]


def test_other_strings_need_no_quotes():
    assert named_arguments({"a": "false start", "b": "", "c": '"1"'}) == [
        ("a", "false start"),
        ("b", ""),
        ("c", '""1""'),
    ]
