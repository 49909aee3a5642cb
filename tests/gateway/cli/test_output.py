"""Tables, in a pipe and on a terminal."""

import sys

import pytest

from wake_gateway.cli.output import MAX_FOLDED_ROWS, print_table


def test_columns_line_up_and_cells_stay_text(capsys):
    print_table(("Agent", "Calls"), [("支援", 1), ("[bold]a\x1b[2J\n", 22), ("b", "")])

    assert capsys.readouterr().out.splitlines() == [
        "Agent             Calls",
        "支援              1",
        r"[bold]a\x1b[2J\n  22",
        "b",
    ]


@pytest.mark.parametrize(("rows", "is_folded"), [(2, True), (MAX_FOLDED_ROWS + 1, False)])
def test_only_a_short_table_is_folded_to_the_terminal(capsys, monkeypatch, rows, is_folded):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")

    print_table(("Agent", "For"), [("x" * 60, "ada")] * rows)

    assert (len(capsys.readouterr().out.splitlines()) > rows + 1) == is_folded
