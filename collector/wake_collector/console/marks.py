"""Finds the passages of a text that the page marks."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

from wake_collector.content.text import flatten
from wake_collector.provenance.folding import fold

MAX_MARKS = 200

type Span = tuple[int, int]

# Where it can, a piece ends at a space, which splits no escape and no letter from its accent.
_PIECE = re.compile(r".{1,900}\S{0,100}", re.DOTALL)
# One character as it may be written: as an escape, or with accents after it.
_CHARACTER = re.compile(
    r"(?s)(?:\\+(?:u\w{4}|x\w\w|.)|&#?\w{2,10};|%\w\w(?:%[89ABab]\w)*|.)[\u0300-\u036f\u3099\uff9e]*"
)


def passages_in(text: str, quotes: Iterable[str]) -> list[Span]:
    """Where `text` says any of `quotes`, however it spaces, escapes or capitalises them. It is what `textView` takes.

    The spans are sorted, don't overlap, and count UTF-16 units, as a browser does. Each quote gives at most MAX_MARKS.
    """
    if not (needles := set(filter(None, map(fold, quotes)))):
        return []
    folded = _FoldedText(text)
    spans: list[Span] = []
    for start, end in sorted(span for needle in needles for span in islice(folded.find(needle), MAX_MARKS)):
        if spans and start < spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return [(folded.character(start)[0], folded.character(end - 1)[1]) for start, end in spans[:MAX_MARKS]]


class _FoldedText:
    """A text as a search reads it, with the way back to places in the original."""

    def __init__(self, text: str) -> None:
        self._pieces = _PIECE.findall(text)
        folded = list(map(_read, self._pieces))
        self._folded, self._starts = b"".join(folded), [0, *accumulate(map(len, folded))]
        self._units = [0, *accumulate(map(len if text.isascii() else _units, self._pieces))]

    def find(self, needle: bytes) -> Iterator[Span]:
        end = 0
        while (start := self._folded.find(needle, end)) >= 0:
            yield start, (end := start + len(needle))

    def character(self, offset: int) -> Span:
        """Where the original has the character that gave this byte of the folded text."""
        at = bisect_right(self._starts, offset) - 1
        piece = self._pieces[at]
        cuts = [0, *accumulate(map(len, _CHARACTER.findall(piece)))]
        end = bisect_right(cuts, offset - self._starts[at], key=lambda cut: len(_read(piece[:cut])))
        return self._units[at] + _units(piece[: cuts[end - 1]]), self._units[at] + _units(piece[: cuts[end]])


def _read(text: str) -> bytes:
    return fold(flatten(text))


def _units(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
