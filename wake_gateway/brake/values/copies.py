"""Finds the stretches of a text that reached its agent earlier, and says from whom they first came."""

from array import array
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import compress, groupby
from typing import NamedTuple

from wake_collector.content import prints
from wake_collector.content.prints import BREAK, FIELD, IDENTIFIER, SIZE
from wake_gateway.brake.values.passages import Passage, Piece, Role, Source

COPIED_WORDS = 8
"""So many words in a row are a copy. Fewer are one if they are the whole of a message, a result or a field."""
RUN_WORDS, RUN_STEP = 5, 4
"""The index has every fourth run of five words, and any eight words hold one of those."""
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
        self._by_run: dict[int, int] = {}
        self._by_word: dict[int, list[int]] = {}
        self._words: list[Sequence[int]] = []
        self._offsets: dict[int, Sequence[int]] = {}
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
        anchors = self._by_word.keys() & own
        places = (
            [(at, place) for at, word in enumerate(own) if word in anchors for place in self._by_word[word]]
            if anchors
            else []
        )
        runs = [
            run
            for run in self._runs(own, places)
            if self._is_copy(run, len(own))
            or (
                self._passages[run.source].source.role is not Role.USER
                and not telling.isdisjoint(own[run.start : run.end])
            )
        ]
        if not runs:
            return []
        found, start, offsets = [], 0, prints.word_offsets(given)
        for number, group in groupby(_earliest(runs, len(own))):
            end = start + len(list(group))
            if number >= 0 and (source := self._passages[number]).source.role is not Role.USER:
                is_all = source.source.role is Role.RESULT and end - start >= 0.9 * len(self._words[number])
                span = offsets[start], offsets[end - 1] + SIZE
                found.append(Piece(*span, source.source, source.event, whole=source if is_all else None))
            start = end
        return found

    def held_by(self, words: Set[int], events: Set[str | None]) -> set[int]:
        """Those of these identifiers that came with one of these events, unless a user had given them first."""
        found = set()
        for word in self._by_word.keys() & words:
            holders = [self._passages[place >> _PLACE_BITS] for place in self._by_word[word]]
            if holders[0].source.role is not Role.USER and any(each.event in events for each in holders):
                found.add(word)
        return found

    def phrase_sources(self, own: list[int], starts: Iterable[int]) -> dict[int, Source]:
        """Where the `COPIED_WORDS` from each of these places first came from, if they are all from one passage."""
        self.index()
        runs = [run for run in self._runs(own, []) if run.end - run.start >= COPIED_WORDS]
        first = _earliest(runs, len(own))
        return {
            at: self._passages[first[at]].source
            for at in (starts if runs else ())
            if first[at] >= 0 and len(set(first[at : at + COPIED_WORDS])) == 1
        }

    def _runs(self, own: list[int], places: list[tuple[int, int]]) -> Iterator[_Run]:
        """Each shared stretch once. It is sought at these places too, besides where a run of words is known."""
        if known := self._by_run.keys() & (hashes := list(prints.runs(own, RUN_WORDS))):
            places += [(at, self._by_run[run]) for at, run in enumerate(hashes) if run in known]
        reached: dict[int, int] = {}
        for at, place in sorted(places):
            source, there = divmod(place, 1 << _PLACE_BITS)
            if at < reached.get(source, 0):
                continue
            other, shift, start, end = self._words[source], there - at, at, at
            while start and start + shift and own[start - 1] == other[start + shift - 1]:
                start -= 1
            while end < len(own) and end + shift < len(other) and own[end] == other[end + shift]:
                end += 1
            if end - start >= COPIED_WORDS:
                reached[source] = end
            yield _Run(source, start, end, start + shift)

    def _is_copy(self, run: _Run, own_words: int) -> bool:
        count, source_words = run.end - run.start, len(self._words[run.source])
        if count >= COPIED_WORDS or not count or (count < 3 and count not in (own_words, source_words)):
            return count >= COPIED_WORDS
        passage = self._passages[run.source]
        source, given, last = passage.source, passage.prints, run.source_start + count
        if (offsets := self._offsets.get(run.source)) is None:
            offsets = self._offsets[run.source] = array("I", prints.word_offsets(given))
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
        for number in range(len(self._words), len(self._passages)):
            passage, base = self._passages[number], number << _PLACE_BITS
            own = prints.words(given := passage.prints)
            self._words.append(array("q", own))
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
        self.unindexed_bytes = 0


def _earliest(runs: Iterable[_Run], words: int) -> list[int]:
    """For each word, the number of the first passage that it is copied from, or -1."""
    found = [-1] * words
    for run in sorted(runs, reverse=True):
        found[run.start : run.end] = [run.source] * (run.end - run.start)
    return found


def _short_starts(given: bytes) -> Iterator[int]:
    """The first word of each piece of text that is too short to be found by a run."""
    at = 0
    for piece in given.split(BREAK):
        count = len(piece) // SIZE - prints.kinds(piece).count(0)
        if 0 < count < COPIED_WORDS:
            yield at
        at += count
