"""Prints text, tables and JSON. Control characters are escaped, so that an agent's text can't drive the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec

from wake_gateway.display import plain

MAX_FOLDED_ROWS = 200
"""rich fits a table to the terminal, at about half a millisecond a row."""
MAX_PADDED_WIDTH = 200

type Row = Sequence[object]


def say(text: str, *, error: bool = False) -> None:
    click.echo(plain(text, lines=True), err=error)


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value)))


def print_listing(items: object, as_json: bool, columns: Sequence[str], rows: Iterable[Row], if_empty: str) -> None:
    if as_json:
        print_json(items)
    elif items:
        print_table(columns, rows)
    else:
        say(if_empty)


def print_table(columns: Sequence[str], rows: Iterable[Row]) -> None:
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    # A pipe has no width, and folding would break the lines that grep looks for.
    if sys.stdout.isatty() and len(cells) <= MAX_FOLDED_ROWS:
        _print_folded(columns, cells)
    else:
        padded = [_padded(column) for column in zip(columns, *cells, strict=True)]
        click.echo("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


def _padded(column: Sequence[str]) -> list[str]:
    if all(map(str.isascii, column)):
        widths = list(map(len, column))
    else:
        from rich.cells import cell_len

        widths = list(map(cell_len, column))
    # One long name must not pad every other row.
    widest = min(max(widths), MAX_PADDED_WIDTH)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


def _print_folded(columns: Sequence[str], cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)
