"""Marks: fingerprints of what an agent sent while it had forbidden origins, by which that text is known again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import msgspec
from msgspec.structs import replace

from wake_collector.content import normal, prints
from wake_collector.content.fingerprints import identifiers
from wake_collector.content.prints import BREAK, FIELD, IDENTIFIER, SIZE
from wake_gateway.brake.policy.flow import EVERY, Origin
from wake_gateway.brake.values.arguments import Value
from wake_gateway.brake.values.copies import COPIED_WORDS, CopyIndex
from wake_gateway.brake.values.judge import Judge, Vouchers
from wake_gateway.brake.values.passages import Passage, Piece, Role, Source

PHRASE_WORDS = COPIED_WORDS
SHORTEST_PHRASE = 3
"""A value of fewer than `PHRASE_WORDS` is marked only if it has this many, and is known by them."""

UNFOLLOWED: Origin = ("it called a replica that lacks the key to the brake's fingerprints", EVERY)
"""What passed that replica is missing from the others' evidence too, so none of them judges this caller's values."""


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """What is stored under one fingerprint. A field can't be renamed or moved."""

    route: str
    origins: tuple[Origin, ...]
    is_field: bool = False
    """The agent had it from a whole field of a result, and not from prose or nowhere."""
    call: str = ""
    """For a phrase that could recur by chance, and so counts only with another of the same call's."""
    found_in: tuple[Origin, ...] = ()
    """The tools from which the agent had it. It was there before it was sent, so there it has not come back."""
    is_talk: bool = False
    """It was said to an agent and not sent to a tool, so a tool's result that holds it has it from elsewhere."""
    is_common: bool = False
    """A bare host, or a short sentence of the model's own. Any text may hold it, so it counts only on its own route."""

    def has_come_back_from(self, source: Source) -> bool:
        if self.is_talk or source.is_message:
            return source.is_message and source.origin not in self.found_in
        is_elsewhere = self.is_common and source.origin is not None and source.origin[0] != self.route
        return not is_elsewhere and source.origin not in self.found_in


type FindMarks = Callable[[Iterable[int]], Mapping[int, Sequence[Mark]]]


def marks_for(
    values: Sequence[Value], judges: Sequence[Judge], copies: CopyIndex, plain: Mark, call: str
) -> dict[int, Mark]:
    """Leaves out what the user or an unforbidden result gave, since that is not the agent's own text."""
    found: dict[int, Mark] = {}
    for value in values:
        for each in _identifiers(value):
            if len(each.prints) == SIZE and not all(
                judge.is_known(each, in_fields=False) or judge.is_worked_out(each) for judge in judges
            ):
                is_field = all(judge.is_known(each) for judge in judges)
                found[prints.numbers(each.prints)[0]] = replace(
                    plain, is_field=is_field, found_in=judges[0].givers(each.prints), is_common=each.host == each.prints
                )
        own = prints.words(value.prints)
        if len(own) >= PHRASE_WORDS:
            found |= _phrase_marks(own, copies, judges[0].vouchers, plain, call)
        elif len(own) >= SHORTEST_PHRASE and any(judge.is_planted(value.prints) for judge in judges):
            places = {*range(0, len(own) - SHORTEST_PHRASE, SHORTEST_PHRASE), len(own) - SHORTEST_PHRASE}
            mark = replace(plain, call=call * (len(places) > 1), found_in=judges[0].givers(value.prints))
            if not all(judge.is_clean(value.prints) for judge in judges):
                found |= {hash(tuple(own[at : at + SHORTEST_PHRASE])): mark for at in places}
    return found


def _phrase_marks(
    own: list[int], copies: CopyIndex, vouchers: Vouchers, plain: Mark, call: str
) -> Iterator[tuple[int, Mark]]:
    places = {*range(0, len(own) - PHRASE_WORDS, PHRASE_WORDS), len(own) - PHRASE_WORDS}
    unsure = replace(plain, call=call * (len(places) > 1), is_common=len(places) <= 2)
    sources = copies.phrase_sources(own, places)
    for at in places:
        mark = unsure
        if (source := sources.get(at)) and source.role is not Role.MODEL:
            if not vouchers.of(source).is_forbidden:
                continue
            mark = replace(plain, found_in=(source.origin,) if source.origin and not source.carried else ())
        yield hash(tuple(own[at : at + PHRASE_WORDS])), mark


def marked_pieces(passage: Passage, echoed: bytes, find: FindMarks) -> list[Piece]:
    """The stretches of a result that some agent had sent. `echoed` is what the result's own call sent."""
    own = prints.words(passage.prints)
    sought = _fingerprints(own)
    if not (found := find(chain.from_iterable(sought.values()))):
        return []
    repeated = set[int]().union(*_fingerprints(prints.words(echoed)).values())
    starts, pieces = prints.word_offsets(passage.prints), []
    by_call = defaultdict[str, dict[int, Piece]](dict)
    for length, fingerprints in sought.items():
        for at, fingerprint in enumerate(fingerprints):
            for mark in () if fingerprint not in found or fingerprint in repeated else found[fingerprint]:
                if not mark.has_come_back_from(passage.source):
                    continue
                start, end = starts[at], starts[at + length - 1] + SIZE
                source = passage.source._replace(role=Role.RESULT, carried=mark.origins, is_inherited=False)
                piece = Piece(start, end, source, passage.event, mark.is_field)
                if mark.call:
                    by_call[mark.call][fingerprint] = piece
                else:
                    pieces.append(piece)
    pieces += [piece for each in by_call.values() if len(each) > 1 for piece in each.values()]
    return _joined(pieces, passage.prints)


def _fingerprints(own: list[int]) -> dict[int, list[int]]:
    return {1: own} | {length: list(prints.runs(own, length)) for length in (SHORTEST_PHRASE, PHRASE_WORDS)}


def _joined(pieces: list[Piece], given: bytes) -> list[Piece]:
    """Neighbouring phrases become one piece, so that it can be searched as it was written."""
    found: list[Piece] = []
    for piece in sorted(pieces, key=lambda each: (each.source, each.is_field, each.start)):
        last = found[-1] if found else None
        gap = given[last.end : piece.start] if last else b""
        is_near = len(gap) <= 4 * SIZE and not prints.words(gap) and FIELD not in gap and BREAK not in gap
        if last and is_near and last.source == piece.source and not (last.is_field or piece.is_field):
            found[-1] = last._replace(end=max(last.end, piece.end))
        else:
            found.append(piece)
    return found


def _identifiers(value: Value) -> list[Value]:
    if IDENTIFIER not in prints.kinds(value.prints):
        return value.addresses
    found = list(identifiers(value.unusual).values())
    if any(map(normal.is_address, found)):
        # An address may stand inside a longer term, such as a path, and then that is what comes back.
        terms = normal.terms(value.unusual)
        found += [each for each in terms if not each.isalnum() and any(map(normal.is_address, identifiers(each)))]
    return [*value.addresses, *(Value(value.path, each) for each in dict.fromkeys(found))]
