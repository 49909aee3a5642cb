"""What the brake knows of one agent's content, and the journal entries from which any gateway can rebuild that.

Entries are stored, so a field can't be renamed or moved.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import msgspec

from wake_collector.content.segments import same_tool
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.verdict import Judgement
from wake_gateway.brake.values.copies import CopyIndex
from wake_gateway.brake.values.passages import KEY_BYTES, Passage, Role, Source
from wake_gateway.brake.values.transcript import Evidence, Transcript

ASKED_SECONDS = 3600
"""How long after a model asked for a call it is still expected."""
MAX_ALIKE = 16
RECENT_REPLIES = 256
CACHED_MESSAGES, CACHED_CALLS = 1 << 15, 256
CACHED_JUDGEMENTS = 8
INDEXED_AHEAD_BYTES = 64 << 10
ENTRY_BYTES = 400
"""About what an entry takes in memory, besides its prints."""


class Request(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A call that a model asked for. `arguments` is their digest."""

    id: str
    tool: str
    arguments: int


class _Entry(msgspec.Struct, frozen=True, array_like=True):
    pass


class Called(_Entry, frozen=True, tag="called"):
    """A call has passed the gateway. `result` and `sent` are keys of passages."""

    tool: str
    arguments: int
    result: tuple[bytes, ...]
    text: bytes
    """A digest of the result's text."""
    turns: tuple[bytes, ...]
    """Those that asked for it."""
    sent: bytes | None = None


class Began(_Entry, frozen=True, tag="began"):
    """A model call. Its conversation is that of the turn `base`, and then `added`."""

    turn: bytes
    base: bytes | None
    history: bytes
    """A digest of all the messages that it sent."""
    added: tuple[bytes, ...]
    system: tuple[bytes, ...]
    requests: tuple[Request, ...]
    """Those that its messages have not answered."""
    is_whole: bool


class Replied(_Entry, frozen=True, tag="replied"):
    """The model has answered a turn. `handles` are the ids under which its provider keeps the conversation."""

    turn: bytes
    at: float
    event: str | None
    said: bytes | None
    read: tuple[bytes, ...]
    """The same text again, for each tool that the provider ran."""
    requests: tuple[Request, ...]
    handles: tuple[str, ...]


class Tied(_Entry, frozen=True, tag="tied"):
    """The call that these turns asked for has come."""

    arguments: int
    turns: tuple[bytes, ...]


class Approved(_Entry, frozen=True, tag="approved"):
    """A person approved the values in this passage, for a call that `turns` asked for."""

    values: bytes
    turns: tuple[bytes, ...]


class Cut(_Entry, frozen=True, tag="cut"):
    """The start of the journal was dropped for lack of room. Its text may steer the agent `until` this time."""

    until: float


type Entry = Passage | Called | Began | Replied | Tied | Approved | Cut


@dataclass(slots=True, eq=False)
class Turn:
    """One model call, and its conversation up to then."""

    id: bytes
    base: "Turn | None"
    transcript: Transcript
    length: int
    system: Sequence[Passage]
    requests: tuple[Request, ...]
    sources: frozenset[Source]
    """Of all the passages in its context that have an origin."""
    is_whole: bool
    number: int
    approved: tuple[Passage, ...] = ()
    reply: Replied | None = None
    is_continued: bool = False

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.transcript, self.length, (*self.system, *self.approved), self.is_whole)

    @property
    def passages(self) -> list[Passage]:
        return [*self.system, *self.approved, *self.transcript.passages[: self.length]]

    def event_at(self, position: int) -> str | None:
        """The model call that first sent the passage at this position."""
        turn = self
        while turn.base is not None and turn.base.length > position:
            turn = turn.base
        return turn.reply.event if turn.reply else None


class Memory:
    """One agent's passages, conversations and calls. `note` is the only way in for what other gateways must know."""

    def __init__(self) -> None:
        self.is_loaded = self.must_shrink = False
        self.used = time.monotonic()
        self.next_row = 0
        self.oldest = self.size = 0.0
        self.cut_until = 0.0
        self.unsaved: list[Entry] = []
        self.passages: dict[bytes, Passage] = {}
        self.copies = CopyIndex()
        self.loose = Transcript()
        """For calls that no conversation asked for: what they sent and got, and all that is another's prose."""
        self.turns: dict[bytes, Turn] = {}
        self.by_history: dict[bytes, list[Turn]] = {}
        self.by_handle: dict[str, Turn] = {}
        self.replied = BoundedDict[bytes, Turn](RECENT_REPLIES)
        self.calls: dict[int, list[Called]] = {}
        self.by_text: dict[bytes, Called] = {}
        self.sent_for: dict[str, bytes] = {}
        """By the event of a call that no model asked for exactly, the key of what it sent."""
        self._unasked = BoundedDict[str, tuple[Called, int]](CACHED_CALLS)
        self.sources: set[Source] = set()
        self.messages = BoundedDict[object, tuple[tuple[Passage, ...], tuple[Request, ...]]](CACHED_MESSAGES)
        """What each message of a context was read as, with the requests that were then unanswered."""
        self.results = BoundedDict[object, tuple[object, tuple[Source, ...]]](CACHED_CALLS)
        self.judged = BoundedDict[object, Judgement](CACHED_JUDGEMENTS)
        self.marked = BoundedDict[object, float](CACHED_CALLS)
        self._expected: dict[int, list[tuple[Turn, str]]] = {}
        self._tied: dict[int, tuple[bytes, ...]] = {}
        self._latest = self.loose
        self._loose_keys: set[bytes] = set()

    def reset(self) -> None:
        Memory.__init__(self)

    def note(self, entry: Entry) -> None:
        if not (isinstance(entry, Passage) and entry.key in self.passages):
            self.apply(entry)
            self.unsaved.append(entry)

    def keep(self, passages: Sequence[Passage]) -> tuple[bytes, ...]:
        for each in passages:
            self.note(each)
        return tuple(each.key for each in passages)

    def apply(self, entry: Entry) -> None:
        """An entry may name passages and turns that have been forgotten."""
        self.size += ENTRY_BYTES
        match entry:
            case Passage() if entry.key not in self.passages:
                self.passages[entry.key] = entry
                self.size += len(entry.prints)
                self.sources.add(entry.source)
                if entry.source.role is not Role.SENT:
                    self.copies.add(entry)
            case Called():
                self._apply_called(entry)
            case Began():
                self._apply_began(entry)
            case Replied() if turn := self.turns.get(entry.turn):
                turn.reply = entry
                self.replied.put(turn.id, turn)
                self.by_handle |= dict.fromkeys(entry.handles, turn)
                for request in entry.requests:
                    expected = [
                        each for each in self._expected.get(request.arguments, ()) if _is_due(each[0], entry.at)
                    ]
                    self._expected[request.arguments] = [*expected, (turn, request.tool)]
            case Tied():
                self._tied[entry.arguments] = entry.turns
                left = [each for each in self._expected.pop(entry.arguments, ()) if each[0].id not in entry.turns]
                self._expected |= {entry.arguments: left} if left else {}
            case Approved() if approved := self.passages.get(entry.values):
                for turn in self.among_turns(entry.turns):
                    turn.approved += (approved,)
            case Cut():
                self.cut_until = max(self.cut_until, entry.until)

    def among_turns(self, ids: Sequence[bytes]) -> list[Turn]:
        return [self.turns[each] for each in ids if each in self.turns]

    def among_passages(self, keys: Sequence[bytes]) -> list[Passage]:
        return [self.passages[each] for each in keys if each in self.passages]

    def tie(self, tool: str, arguments: int, now: float) -> list[Turn]:
        """The turns that asked for exactly this call and are waiting for it, or else those that last did."""
        due = [each for each in self._expected.get(arguments, ()) if _is_due(each[0], now)]
        # Frameworks rename tools, so a name only decides between requests.
        if waiting := [turn.id for turn, name in due if same_tool(name, tool)] or [turn.id for turn, _ in due]:
            self.note(Tied(arguments, tuple(dict.fromkeys(waiting))))
        return [turn for turn in self.among_turns(self._tied.get(arguments, ())) if _is_due(turn, now)]

    def replies_holding(self, values: Sequence[bytes], now: float) -> list[Turn]:
        """For a call that code built from what a model wrote."""
        return [
            turn
            for turn in self.replied.values()
            if turn.reply and _is_due(turn, now)
            for said in self.among_passages([turn.reply.said or b""])
            if all(each in said.prints for each in values)
        ]

    @property
    def unindexed_bytes(self) -> int:
        """How much a search may have to index first."""
        return max(self.copies.unindexed_bytes, self.loose.unindexed_bytes, self._latest.unindexed_bytes)

    def index(self) -> None:
        for each in (self.copies, self.loose, self._latest):
            if each.unindexed_bytes > INDEXED_AHEAD_BYTES:
                each.index()

    def was_tied(self, arguments: int) -> bool:
        return arguments in self._tied

    def unasked_since(self, turn: Turn, tool: str) -> list[Called]:
        """Calls to this tool, since this turn, with arguments that no model gave. Frameworks fill in defaults."""
        return [each for each, turns in self._unasked.values() if turns > turn.number and same_tool(tool, each.tool)]

    def awaiting_code(self, count: int, now: float) -> list[Turn]:
        """Among the latest replies, those whose conversation has not gone on, and which led to no call."""
        return [
            turn
            for turn in islice(reversed(self.replied.values()), count)
            if turn.reply and _is_due(turn, now)
            if not (turn.reply.requests and all(self.was_tied(each.arguments) for each in turn.reply.requests))
        ]

    def _apply_called(self, called: Called) -> None:
        if called.sent:
            self._unasked.put(called.tool, (called, len(self.turns)))
            self.sent_for |= {each.event: called.sent for each in self.among_passages(called.result[:1]) if each.event}
        alike = self.calls.setdefault(called.arguments, [])
        alike[:] = [*alike[1 - MAX_ALIKE * 4 :], called]
        self.by_text[called.text] = called
        for each in self.among_passages((called.sent or b"", *called.result)):
            # One conversation's results vouch in no other, but their prose may have steered any call.
            if each.key not in self._loose_keys:
                self._loose_keys.add(each.key)
                is_own = not called.turns or each.source.role is Role.SENT
                self.loose.append(each if is_own else _accusing_only(each))

    def _apply_began(self, began: Began) -> None:
        base = self.turns.get(began.base) if began.base else None
        added, system = self.among_passages(began.added), self.among_passages(began.system)
        is_whole = began.is_whole and len(added) + len(system) == len(began.added) + len(began.system)
        is_whole &= base.is_whole if base else began.base is None
        if base is None or base.is_continued:
            transcript = Transcript(base.transcript.passages[: base.length] if base else ())
            self.size += len(transcript.passages) * 8
        else:
            transcript = base.transcript
        if base is not None:
            base.is_continued = True
        for each in added:
            transcript.append(each)
        self.size += (len(added) + len(system)) * KEY_BYTES
        sources = base.sources if base else frozenset()
        if new := {each.source for each in added if each.source.origins} - sources:
            sources |= new
        length, approved = len(transcript.passages), base.approved if base else ()
        number = len(self.turns)
        turn = Turn(began.turn, base, transcript, length, system, began.requests, sources, is_whole, number, approved)
        self.turns[turn.id], self._latest = turn, transcript
        # A conversation that has lost its start is read afresh from its next context.
        if began.history and is_whole:
            alike = self.by_history.setdefault(began.history, [])
            alike[:] = [*alike[1 - MAX_ALIKE :], turn]


def _is_due(turn: Turn, now: float) -> bool:
    """A conversation that has gone on no longer waits for what it asked."""
    return turn.reply is not None and now - turn.reply.at < ASKED_SECONDS and not turn.is_continued


def _accusing_only(passage: Passage) -> Passage:
    return msgspec.structs.replace(passage, source=passage.source._replace(role=Role.DISGUISED))
