"""Divides a system or user message into what the user said, and what code copied into it from elsewhere."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from itertools import compress

from wake_collector.content import normal, prints
from wake_collector.content.prints import BREAK, IDENTIFIER, SIZE
from wake_gateway.brake.policy.flow import FlowRules
from wake_gateway.brake.values.judge import QUOTES, Judge, Vouchers
from wake_gateway.brake.values.memory import Memory, Turn
from wake_gateway.brake.values.passages import USER, Passage, Piece, Role, Source, divided, passage

HANDED_DOWN_BYTES = 32 * SIZE
RELAYING_REPLIES = 32
"""So many of an agent's latest replies are searched for a value that code put in a prompt."""

UNCLEARED = Source(Role.MODEL)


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
        if author := self._author(pieces, len(given)):
            pieces = list(map(self._as_quoted, pieces))
        own = divided(passage(UNCLEARED if self._now < self._memory.cut_until else USER, given), pieces)
        return [*self._in_order(own, pieces), *(self._handed_down(author, given) if author else ())]

    def _pieces(self, given: bytes, telling: Set[int]) -> list[Piece]:
        pieces = self._memory.copies.pieces(given, telling)
        return [each for each in pieces if each.end - each.start > SIZE or self._is_foreign(each.source)]

    def _relayed(self, given: bytes, base: Turn | None) -> Iterator[int]:
        """Forbidden values that another conversation's model has just given as its whole answer, or a field of it."""
        for turn in self._memory.awaiting_code(RELAYING_REPLIES, self._now):
            for said in self._memory.among_passages([turn.reply.said or b""] if turn.reply else []):
                if turn is base or not said.source.carried:
                    continue
                for word in _identifiers(said.prints).intersection(prints.numbers(given)):
                    sought = prints.of_number(word)
                    is_alone = any(mark + sought + mark in said.prints for mark in QUOTES)
                    if is_alone and self._judge(turn).is_only_forbidden(sought):
                        yield word

    def _in_order(self, own: list[Passage], pieces: Sequence[Piece]) -> Iterator[Passage]:
        """Each result follows what its call sent, which it may only be giving back."""
        starts = {each.event: each.start for each in reversed(pieces)}
        yield own[0]
        for each in sorted(own[1:], key=lambda each: starts[each.event]):
            yield from self._memory.among_passages([self._memory.sent_for.get(each.event or "", b"")])
            yield each

    def _author(self, pieces: Sequence[Piece], size: int) -> Turn | None:
        """The turn whose model wrote this message, as a sub-agent's task or a summary."""
        written = Counter[str | None]()
        for piece in pieces:
            written[piece.event] += (piece.end - piece.start) * (piece.source.role is Role.MODEL)
        authors = {event for event, length in written.items() if length >= min(size / 4, HANDED_DOWN_BYTES)}
        replied = reversed(self._memory.replied.values()) if authors else ()
        return next((each for each in replied if each.reply and each.reply.event in authors), None)

    def _as_quoted(self, piece: Piece) -> Piece:
        """An unforbidden result that a model's text repeats may be another conversation's, so it doesn't vouch."""
        if piece.source.role is not Role.RESULT or piece.end - piece.start > SIZE or self._matters(piece.source):
            return piece
        return piece._replace(source=piece.source._replace(role=Role.DISGUISED), whole=None)

    def _handed_down(self, turn: Turn, given: bytes) -> list[Passage]:
        """The author's user, and the unforbidden results that gave the message's identifiers in that conversation."""
        found, judge = [each for each in turn.passages if each.source.role is Role.USER], self._judge(turn)
        for sought in map(prints.of_number, sorted(_identifiers(given))):
            if (hit := judge.clean_result(sought)) and not hit.passage.source.is_message:
                found.append(passage(hit.passage.source, BREAK + sought + BREAK, hit.passage.event))
        return found

    def _judge(self, turn: Turn) -> Judge:
        return Judge(Vouchers(self._flow), turn.evidence)

    def _matters(self, source: Source) -> bool:
        return any(map(self._flow.matters, source.origins))

    def _is_foreign(self, source: Source) -> bool:
        return self._is_delegate or source.is_message or self._matters(source)


def _identifiers(given: bytes) -> set[int]:
    return set(compress(prints.numbers(given), map(IDENTIFIER.__eq__, prints.kinds(given))))
