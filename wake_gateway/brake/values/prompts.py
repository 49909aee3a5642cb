"""Divides a system or user message into what the user said, and what code copied into it from elsewhere."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from itertools import compress, islice

from wake_collector.content import normal, prints
from wake_collector.content.prints import BREAK, IDENTIFIER, SIGN, SIZE
from wake_gateway.brake.policy.flow import FlowRules
from wake_gateway.brake.values.copies import COPIED_WORDS
from wake_gateway.brake.values.judge import MAX_HITS_READ, QUOTES, Judge, Vouchers
from wake_gateway.brake.values.memory import Memory, Turn
from wake_gateway.brake.values.passages import USER, Passage, Piece, Role, Source, divided, passage

HANDED_DOWN_BYTES = 32 * SIZE
RELAYING_REPLIES = 32
"""So many of an agent's latest replies are searched for a value that code put in a prompt."""

UNCLEARED = Source(Role.MODEL)
# No text has this term, so no other conversation's prompt is taken for a copy of a passage that ends in it.
_HANDED_DOWN = BREAK + prints.print_of("handed down") + BREAK


class PromptReader:
    """Reads the prompts of one model call. A delegate's prompt was written by another agent."""

    def __init__(self, memory: Memory, flow: FlowRules, now: float, *, is_delegate: bool) -> None:
        self._memory, self._flow, self._now, self._is_delegate = memory, flow, now, is_delegate

    def read(self, text: str, base: Turn | None) -> list[Passage]:
        """`base` is the turn that this message follows."""
        given, copies = prints.prose(text), self._memory.copies
        named = [text[slice(*span)] for _, span in normal.addresses(text)] if self._is_delegate else []
        telling = set(prints.words(prints.prints_of(" ".join(named)))).union(self._relayed(given, base))
        pieces = self._pieces(given, telling)
        # Code may cut, number or reorder a result, so that a value in it no longer has its neighbours.
        events = {each.event for each in pieces if each.source.origin and not each.whole and self._matters(each.source)}
        if events and (strays := copies.held_by(_identifiers(given), events) - telling):
            pieces = self._pieces(given, telling | strays)
        if authors := self._authors(pieces):
            pieces = list(map(self._as_quoted, pieces))
        own = divided(passage(UNCLEARED if self._now < self._memory.cut_until else USER, given), pieces)
        return [*self._in_order(own, pieces), *self._handed_down(authors, given)]

    def _pieces(self, given: bytes, telling: Set[int]) -> list[Piece]:
        found = []
        for piece in self._memory.copies.pieces(given, telling):
            if piece.end - piece.start > SIZE or self._is_foreign(piece.source):
                found.append(piece)
            elif prints.numbers(given[piece.start : piece.end])[0] in telling:
                found.append(self._as_quoted(piece))
        return found

    def _relayed(self, given: bytes, base: Turn | None) -> Iterator[int]:
        """A word of each short, forbidden text that another conversation's model has just given, for code to act on."""
        turns = [each for each in self._memory.awaiting_code(RELAYING_REPLIES, self._now) if each is not base]
        terms = set(prints.numbers(given) if turns else ())
        for turn in turns:
            said = self._memory.passages.get(turn.reply.said or b"") if turn.reply else None
            if said is None or not said.source.carried:
                continue
            is_forbidden = self._judge(turn).is_only_forbidden
            for word in _identifiers(said.prints) & terms:
                if _is_taken_whole(sought := prints.of_number(word), said.prints, given) and is_forbidden(sought):
                    yield word
            for line in said.prints.split(BREAK):
                is_repeated = 1 < len(words := prints.words(line)) < COPIED_WORDS and terms.issuperset(words)
                if is_repeated and line in given and any(map(is_forbidden, map(prints.of_number, words))):
                    yield words[0]

    def _in_order(self, own: list[Passage], pieces: Sequence[Piece]) -> Iterator[Passage]:
        """Each result follows what its call sent, which it may only be giving back."""
        starts = {each.event: each.start for each in reversed(pieces)}
        yield own[0]
        for each in sorted(own[1:], key=lambda each: starts[each.event]):
            yield from self._memory.among_passages([self._memory.sent_for.get(each.event or "", b"")])
            yield each

    def _authors(self, pieces: Sequence[Piece]) -> dict[Turn, list[Piece]]:
        """The turns whose models wrote parts of this message, as a sub-agent's task or a summary, oldest first."""
        written = defaultdict[str | None, list[Piece]](list)
        for piece in pieces:
            if piece.source.role is Role.MODEL:
                written[piece.event].append(piece)
        replied = self._memory.replied.values() if written else ()
        return {each: written[each.reply.event] for each in replied if each.reply and each.reply.event in written}

    def _as_quoted(self, piece: Piece) -> Piece:
        """An unforbidden result that a model's text repeats may be another conversation's, so it doesn't vouch."""
        if piece.source.role is not Role.RESULT or piece.end - piece.start > SIZE or self._matters(piece.source):
            return piece
        return piece._replace(source=piece.source._replace(role=Role.DISGUISED), whole=None)

    def _handed_down(self, authors: Mapping[Turn, Sequence[Piece]], given: bytes) -> Iterator[Passage]:
        """The main author's user, and whoever gave the identifiers in each author's text in its conversation."""
        enough = min(len(given) / 4, HANDED_DOWN_BYTES)
        main = [turn for turn, own in authors.items() if sum(each.end - each.start for each in own) >= enough]
        yield from (each for turn in main[-1:] for each in turn.passages if each.source.role is Role.USER)
        for turn, own in authors.items():
            text, judge = given if turn in main[-1:] else _covered(own, given), self._judge(turn)
            for sought in map(prints.of_number, sorted(_identifiers(text))):
                if (hit := judge.clean_source(sought)) and not hit.passage.source.is_message:
                    yield passage(hit.passage.source, BREAK + sought + _HANDED_DOWN, hit.passage.event)

    @cached_property
    def _anyone(self) -> Vouchers:
        return Vouchers(self._flow)

    def _judge(self, turn: Turn) -> Judge:
        return Judge(self._anyone, turn.evidence)

    def _matters(self, source: Source) -> bool:
        return any(map(self._flow.matters, source.origins))

    def _is_foreign(self, source: Source) -> bool:
        return self._is_delegate or source.is_message or self._matters(source)


def _is_taken_whole(sought: bytes, said: bytes, given: bytes) -> bool:
    """Whether a reply has this identifier alone, or `given` repeats the clause that leads up to it."""
    if any(mark + sought + mark in said for mark in QUOTES):
        return True
    kinds = prints.kinds(said)
    clauses = ((kinds.rfind(SIGN, 0, at // SIZE) * SIZE + SIZE, at) for at in prints.offsets(sought, said))
    return any(start < at and said[start : at + SIZE] in given for start, at in islice(clauses, MAX_HITS_READ))


def _covered(pieces: Sequence[Piece], given: bytes) -> bytes:
    return b"".join(given[each.start : each.end] for each in pieces)


def _identifiers(given: bytes) -> set[int]:
    return set(compress(prints.numbers(given), map(IDENTIFIER.__eq__, prints.kinds(given))))
