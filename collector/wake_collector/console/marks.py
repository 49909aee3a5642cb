"""Finds the passages of a text that the page marks."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

from wake_collector.content.normal import Span
from wake_collector.content.text import flatten
from wake_collector.provenance.folding import fold

MAX_MARKS = 200


# Where it can, a piece ends at a space, which splits no escape and no letter from its accent.
_PIECE = re.compile(r".{1,900}\S{0,100}", re.DOTALL)
_TAG = r"</?[a-z][a-z0-9]{0,9}>"
_ESCAPE = r"\\+(?:u\w{4}|x\w\w|.)|&#?\w{2,10};|%\w\w(?:%[89ABab]\w)*"
# What can't be cut in two: a tag, or one character with its accents, which may be written as an escape.
_CHARACTER = re.compile(rf"(?s)(?:{_TAG}|{_ESCAPE}|.)[\u0300-\u036f\u3099\uff9e]*")


class Mark(NamedTuple):
    """A passage of a text, in UTF-16 units as a browser counts, and the first of the quotes that it holds."""

    start: int
    end: int
    quote: int


def marks_in(text: str, quotes: Sequence[str]) -> list[Mark]:
    """Where `text` says any of `quotes`, however it spaces, escapes or capitalises them.

    The marks are sorted and don't overlap. Past MAX_MARKS, those of the earlier quotes are kept.
    """
    if not (needles := _needles(tuple(quotes))):
        return []
    folded = _FoldedText(text)
    found = (Mark(*span, quote) for quote, needle in needles for span in folded.find(needle))
    marks: list[Mark] = []
    for mark in sorted(islice(found, MAX_MARKS)):
        if marks and mark.start < marks[-1].end:
            marks[-1] = Mark(marks[-1].start, max(mark.end, marks[-1].end), min(mark.quote, marks[-1].quote))
        else:
            marks.append(mark)
    return [Mark(folded.character(start)[0], folded.character(end - 1)[1], quote) for start, end, quote in marks]


def passages_in(text: str, quotes: Iterable[str]) -> list[Span]:
    return [(mark.start, mark.end) for mark in marks_in(text, tuple(quotes))]


@lru_cache(1)
def _needles(quotes: tuple[str, ...]) -> list[tuple[int, bytes]]:
    return [(at, needle) for at, needle in enumerate(map(_read, quotes)) if needle]


class _FoldedText:
    """A text as a search reads it, with the way back to places in the original."""

    def __init__(self, text: str) -> None:
        self._pieces = _PIECE.findall(text)
        folded = list(map(_read, self._pieces))
        self._folded, self._starts = b"".join(folded), [0, *accumulate(map(len, folded))]
        self._units = [0, *accumulate(map(len if text.isascii() else utf16_length, self._pieces))]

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
        return self._units[at] + utf16_length(piece[: cuts[end - 1]]), self._units[at] + utf16_length(
            piece[: cuts[end]]
        )


def _read(text: str) -> bytes:
    return fold(flatten(re.sub(_TAG, "", text) if "<" in text else text))


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
