"""Makes text fit for a person to read: with nothing that could drive a terminal, and with long lists cut short."""

from collections.abc import Collection
from itertools import islice


def plain(text: str, *, lines: bool = False) -> str:
    """`text` with control and invisible characters written as escapes. `lines` keeps its line breaks."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or (lines and each == "\n") else ascii(each)[1:-1] for each in text)


def first_few(names: Collection[str], limit: int = 5, *, rest: str = "more") -> str:
    """As in "a, b and 7 more"."""
    left_out = len(names) - limit
    return ", ".join(islice(names, limit)) + f" and {left_out:,} {rest}" * (left_out > 0)
