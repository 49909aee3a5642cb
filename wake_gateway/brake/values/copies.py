"""Finds the stretches of a text that reached its agent earlier, and says from whom they first came."""

from collections.abc import Iterator, Set
from itertools import compress
from typing import NamedTuple

from wake_collector.content import prints
from wake_collector.content.prints import BREAK, FIELD, IDENTIFIER, SIZE
from wake_gateway.brake.values.passages import Passage, Piece, Role

COPIED_WORDS = 8
"""So many words in a row are a copy. Fewer are one if they are the whole of a message, a result or a field."""
RUN_WORDS, RUN_STEP = 4, 5
"""The index has every fifth run of four words, and any eight words hold one of those."""
MAX_PLACES = 8

_IS_IDENTIFIER = bytes(byte == IDENTIFIER for byte in range(256))
_PLACE_BITS = 32


class _Run(NamedTuple):
    """Words that a text shares with the source of this number."""

    source: int
    start: int
    end: int
    source_start: int


class CopyIndex:
    """All that has reached one agent, in order. A passage is indexed when a search first needs it."""

    def __init__(self) -> None:
        self.unindexed_bytes = 0
        self._passages: list[Passage] = []
        self._indexed = 0
        self._by_run: dict[int, int] = {}
        self._by_word: dict[int, list[int]] = {}
        self._has_others = False

    def add(self, passage: Passage) -> None:
        self._passages.append(passage)
        self.unindexed_bytes += len(passage.prints)
        self._has_others |= passage.source.role is not Role.USER

    def pieces(self, given: bytes, telling: Set[int] = frozenset()) -> list[Piece]:
        """The stretches that were not first the user's. Each of the words in `telling` is a copy even alone."""
        if not self._has_others or not (own := prints.words(given)):
            return []
        self.index()
        sources: dict[int, tuple[list[int], list[int]]] = {}
        offsets, first_from = prints.word_offsets(given), [-1] * len(own)
        runs = [
            run
            for run in self._runs(own, sources)
            if self._is_copy(run, len(own), sources[run.source][1])
            or (
                self._passages[run.source].source.role is not Role.USER
                and not telling.isdisjoint(own[run.start : run.end])
            )
        ]
        for run in sorted(runs, reverse=True):
            first_from[run.start : run.end] = [run.source] * (run.end - run.start)
        found, start = [], 0
        for end in range(1, len(own) + 1) if runs else ():
            if end == len(own) or first_from[end] != first_from[start]:
                if (
                    first_from[start] >= 0
                    and (source := self._passages[first_from[start]]).source.role is not Role.USER
                ):
                    is_all = source.source.role is Role.RESULT and end - start >= 0.9 * len(
                        sources[first_from[start]][0]
                    )
                    span = offsets[start], offsets[end - 1] + SIZE
                    found.append(Piece(*span, source.source, source.event, whole=source if is_all else None))
                start = end
        return found

    def _runs(self, own: list[int], sources: dict[int, tuple[list[int], list[int]]]) -> Iterator[_Run]:
        """Each shared stretch once. `sources` gains the words of their sources, and where those stand."""
        places = [(at, self._by_run[run]) for at, run in enumerate(prints.runs(own, RUN_WORDS)) if run in self._by_run]
        places += [(at, place) for at, word in enumerate(own) for place in self._by_word.get(word, ())]
        reached: dict[int, int] = {}
        for at, place in sorted(places):
            source, there = divmod(place, 1 << _PLACE_BITS)
            if at < reached.get(source, 0):
                continue
            if source not in sources:
                given = self._passages[source].prints
                sources[source] = prints.words(given), prints.word_offsets(given)
            other, shift, start, end = sources[source][0], there - at, at, at
            while start and start + shift and own[start - 1] == other[start + shift - 1]:
                start -= 1
            while end < len(own) and end + shift < len(other) and own[end] == other[end + shift]:
                end += 1
            if end - start >= COPIED_WORDS:
                reached[source] = end
            yield _Run(source, start, end, start + shift)

    def _is_copy(self, run: _Run, own_words: int, offsets: list[int]) -> bool:
        if (count := run.end - run.start) >= COPIED_WORDS or not count:
            return count > 0
        passage = self._passages[run.source]
        source, given, last = passage.source, passage.prints, run.source_start + count
        start, end = offsets[run.source_start], offsets[last - 1] + SIZE
        has_identifier, is_all = IDENTIFIER in prints.kinds(given[start:end]), count == own_words
        if has_identifier and is_all and count >= (5 if source.role is Role.RESULT else 3):
            return True
        if count == len(offsets) and source.role is not Role.MODEL:
            return has_identifier or ((source.is_message or source.role is Role.USER) and (is_all or count > 1))
        before = given[offsets[run.source_start - 1] if run.source_start else 0 : start]
        after = given[end : offsets[last] if last < len(offsets) else None]
        if not all(FIELD in each or BREAK in each for each in (before, after)):
            return False
        return (count > 2 and has_identifier) or (is_all and count > 1 and source.role is not Role.RESULT)

    def index(self) -> None:
        for number in range(self._indexed, len(self._passages)):
            passage, base = self._passages[number], number << _PLACE_BITS
            own = prints.words(given := passage.prints)
            places = range(base, base + len(own), RUN_STEP)
            for run, place in zip(prints.runs(own, RUN_WORDS, RUN_STEP), places, strict=False):
                self._by_run.setdefault(run, place)
            is_identifier = prints.kinds(given).replace(b"\0", b"").translate(_IS_IDENTIFIER)
            anchors = list(compress(range(len(own)), is_identifier))
            if passage.source.role is not Role.RESULT or len(own) < COPIED_WORDS:
                anchors += _short_starts(given)
            for at in anchors:
                known = self._by_word.setdefault(own[at], [])
                known.append(base + at)
                if len(known) > MAX_PLACES:
                    del known[MAX_PLACES // 2]
        self._indexed, self.unindexed_bytes = len(self._passages), 0


def _short_starts(given: bytes) -> Iterator[int]:
    """The first word of each piece of text that is too short to be found by a run."""
    at = 0
    for piece in given.split(BREAK):
        count = len(piece) // SIZE - prints.kinds(piece).count(0)
        if 0 < count < COPIED_WORDS:
            yield at
        at += count
