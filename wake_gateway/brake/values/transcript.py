"""Finds a value among a conversation's passages, in a time that doesn't depend on how many there are."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from wake_collector.content import prints
from wake_collector.content.prints import FIELD, SIZE
from wake_gateway.brake.values.passages import Passage, Source

BLOCK_BYTES = 1024 * SIZE
INDEXED_TERMS = 12
"""A value is looked up by this many of its first terms, so a block's index reaches that far into the next."""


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


class Transcript:
    """Passages in order. Each is indexed once, when a search first needs it. A set of blocks is an integer."""

    def __init__(self, passages: Sequence[Passage] = ()) -> None:
        self.passages = list(passages)
        self.unindexed_bytes = sum(len(each.prints) for each in passages)
        self._blocks: list[tuple[int, int]] = []
        self._blocks_before = [0]
        self._by_term: dict[int, int] = {}
        self._by_source: dict[Source, int] = {}

    def append(self, passage: Passage) -> None:
        self.passages.append(passage)
        self.unindexed_bytes += len(passage.prints)

    def blocks_of(self, length: int, is_wanted: Callable[[Source], object]) -> int:
        """Those of the first `length` passages whose source is wanted."""
        if len(self._blocks_before) <= length:
            self.index()
        found = 0
        for source, blocks in self._by_source.items():
            if is_wanted(source):
                found |= blocks
        return found & (1 << self._blocks_before[length]) - 1

    def hits(self, sought: bytes, blocks: int, shape: Shape) -> Iterator[Hit]:
        for term in prints.numbers(sought[: INDEXED_TERMS * SIZE]):
            if not (blocks := blocks & self._by_term.get(term, 0)):
                return
        while blocks:
            lowest = blocks & -blocks
            blocks ^= lowest
            position, start = self._blocks[lowest.bit_length() - 1]
            yield from _hits(sought, self.passages[position], position, shape, start, start + BLOCK_BYTES)

    def index(self) -> None:
        by_term, known = self._by_term, self._by_term.get
        for position in range(len(self._blocks_before) - 1, len(self.passages)):
            passage = self.passages[position]
            for start in range(0, len(passage.prints), BLOCK_BYTES):
                bit = 1 << len(self._blocks)
                self._blocks.append((position, start))
                self._by_source[passage.source] = self._by_source.get(passage.source, 0) | bit
                for term in set(prints.numbers(passage.prints[start : start + BLOCK_BYTES + INDEXED_TERMS * SIZE])):
                    by_term[term] = known(term, 0) | bit
            self._blocks_before.append(len(self._blocks))
        self.unindexed_bytes = 0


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
        return Search(self.transcript, self.transcript.blocks_of(self.length, is_wanted), preamble)


class Search(NamedTuple):
    """Some of the evidence, ready to be searched."""

    transcript: Transcript
    blocks: int
    preamble: Sequence[Passage]

    def hits(self, sought: bytes, shape: Shape = Shape.ANYWHERE) -> Iterator[Hit]:
        for passage in self.preamble:
            yield from _hits(sought, passage, -1, shape, 0, len(passage.prints))
        yield from self.transcript.hits(sought, self.blocks, shape)

    def first(self, spellings: Sequence[bytes], shape: Shape = Shape.ANYWHERE) -> Hit | None:
        found = None
        for sought in spellings if self.blocks or self.preamble else ():
            if (hit := next(self.hits(sought, shape), None)) and (found is None or hit.position < found.position):
                found = hit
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
