"""Finds a value among a conversation's passages, reading only the blocks that have all its terms."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from wake_collector.content import prints
from wake_collector.content.prints import FIELD, SIZE
from wake_gateway.brake.values.passages import Passage, Source

BLOCK_BYTES = 4096 * SIZE
INDEXED_TERMS = 12
"""A value is looked up by this many of its first terms, so a block's terms reach that far into the next."""


class Shape(Enum):
    """How a value must stand in a passage."""

    ANYWHERE = auto()
    WHOLE_FIELD = auto()
    IN_PROSE = auto()


class Hit(NamedTuple):
    """One place where a value stands. `position` is that of the passage in its conversation."""

    position: int
    passage: Passage
    offset: int


class _Block(NamedTuple):
    """Some stretches of one source's passages, each as its position and start, and all the terms in them."""

    stretches: list[tuple[int, int]]
    terms: set[int]


class _Shelf:
    """The passages of one source. They are indexed when a search first needs them."""

    def __init__(self, passages: list[Passage]) -> None:
        self.waiting: list[int] = []
        self._passages, self._blocks, self._room = passages, list[_Block](), 0

    def hits(self, sought: bytes, length: int, shape: Shape) -> Iterator[Hit]:
        terms = set(prints.numbers(sought[: INDEXED_TERMS * SIZE]))
        for stretches, known in self._blocks:
            for position, start in stretches if terms <= known else ():
                if position >= length:
                    return
                if (passage := self._passages[position]).prints.find(
                    sought, start, start + BLOCK_BYTES + len(sought)
                ) >= 0:
                    yield from _hits(sought, passage, position, shape, start, start + BLOCK_BYTES)

    def index(self) -> int:
        """Gives the number of bytes that it read."""
        read = 0
        for position in self.waiting:
            read += len(given := self._passages[position].prints)
            for start in range(0, len(given), BLOCK_BYTES):
                stretch = given[start : start + BLOCK_BYTES + INDEXED_TERMS * SIZE]
                if len(stretch) > self._room:
                    self._blocks.append(_Block([], set()))
                    self._room = BLOCK_BYTES
                self._room -= len(stretch)
                self._blocks[-1].stretches.append((position, start))
                self._blocks[-1].terms.update(prints.numbers(stretch))
        self.waiting.clear()
        return read


class Transcript:
    """Passages in order, on a shelf for each source."""

    def __init__(self, passages: Sequence[Passage] = ()) -> None:
        self.passages: list[Passage] = []
        self.unindexed_bytes = 0
        self._shelves: dict[Source, _Shelf] = {}
        for each in passages:
            self.append(each)

    def append(self, passage: Passage) -> None:
        if (shelf := self._shelves.get(passage.source)) is None:
            shelf = self._shelves[passage.source] = _Shelf(self.passages)
        shelf.waiting.append(len(self.passages))
        self.passages.append(passage)
        self.unindexed_bytes += len(passage.prints)

    def shelves(self, is_wanted: Callable[[Source], object]) -> list[_Shelf]:
        found = [shelf for source, shelf in self._shelves.items() if is_wanted(source)]
        for shelf in found:
            if shelf.waiting:
                self.unindexed_bytes -= shelf.index()
        return found

    def index(self) -> None:
        self.shelves(lambda _: True)


class Evidence(NamedTuple):
    """What a call is judged against: the first `length` passages of a transcript, and a few that precede them."""

    transcript: Transcript
    length: int
    preamble: Sequence[Passage] = ()
    """The system prompt, which may change on every turn, and the values that a person approved."""
    is_whole: bool = True
    """False if some of the conversation has been forgotten."""

    def among(self, is_wanted: Callable[[Source], object]) -> "Search":
        preamble = [each for each in self.preamble if is_wanted(each.source)]
        return Search(self.transcript.shelves(is_wanted), self.length, preamble)


class Search(NamedTuple):
    """Some of the evidence, ready to be searched."""

    shelves: Sequence[_Shelf]
    length: int
    preamble: Sequence[Passage]

    def hits(self, sought: bytes, shape: Shape = Shape.ANYWHERE) -> Iterator[Hit]:
        for passage in self.preamble:
            yield from _hits(sought, passage, -1, shape, 0, len(passage.prints))
        for shelf in self.shelves:
            yield from shelf.hits(sought, self.length, shape)

    def first(self, spellings: Sequence[bytes], shape: Shape = Shape.ANYWHERE) -> Hit | None:
        found = None
        for sought in spellings:
            for passage in self.preamble:
                if sought in passage.prints and (
                    hit := next(_hits(sought, passage, -1, shape, 0, len(passage.prints)), None)
                ):
                    return hit
            for shelf in self.shelves:
                found = next(shelf.hits(sought, found.position if found else self.length, shape), found)
        return found


def _hits(sought: bytes, passage: Passage, position: int, shape: Shape, start: int, end: int) -> Iterator[Hit]:
    given, size = passage.prints, len(sought)
    if shape is Shape.WHOLE_FIELD:
        for at in prints.offsets(FIELD + sought + FIELD, given, max(start - SIZE, 0), end + size + SIZE):
            yield Hit(position, passage, at + SIZE)
        return
    for at in prints.offsets(sought, given, start, end + size):
        if shape is Shape.ANYWHERE or not prints.is_whole(given, at, at + size):
            yield Hit(position, passage, at)
