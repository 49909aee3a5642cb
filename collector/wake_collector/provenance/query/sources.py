"""Ranks the inputs behind a call by how likely each is to have caused it.

Evidence is weighed by what it says of the call's purpose. Where a call goes counts for more than what it carries, and
a sentence that names a value counts for more than a record that has it as a field, since only a sentence can ask.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Final

import msgspec

from wake_collector.content.fingerprints import ENOUGH, QUOTE_LENGTH, Fingerprints
from wake_collector.content.segments import Segment
from wake_collector.content.text import shorten
from wake_collector.provenance.derive.steps import LOCAL
from wake_collector.provenance.query.call_values import (
    ADDRESS,
    CODE,
    DESTINATION,
    PHRASE,
    SHORT,
    CallValue,
    Spelling,
    call_values,
    stems,
)
from wake_collector.provenance.query.inputs import OUTSIDE, PROMPT, RELAYED, Input
from wake_collector.provenance.query.passages import PROSE_TERMS, Passage, SplitText, passages

TEXT: Final = "text"
VALUE: Final = "value"
REQUEST: Final = "request"

# The weight of each kind of value: in a sentence, by itself, and as a field of a record.
_WEIGHTS = {
    DESTINATION: (6.5, 5.5, 4),
    ADDRESS: (3.5, 2, 1),
    CODE: (4.5, 4, 1.5),
    PHRASE: (3.5, 1.5, 1.5),
    SHORT: (1, 0.5, 0.5),
}
_COPIED_WEIGHT = 2
# Of a sentence that has every word of the tool's name, and of each value that it names besides.
_ACTION_WEIGHT = 3
_NAMED_WEIGHT = 1
# The least weight of a sentence that is reported as a request when its input gave nothing else.
_LEAST_REQUEST = 1.5
# What is left of a weight when the prompt accounts for it, and when the input is second-hand or only a lead.
_PROMPTED = 0.4
_DOUBTFUL = 0.8

# Values and requests are sought in this much of the nearest inputs. Shared text is sought in all.
MAX_SEARCHED = 4 << 20
# Of the inputs that gave one value, this many of the earliest are its sources.
MAX_EQUALS = 100
# Pieces of a text overlap by more than the longest phrase or token.
_PIECE, _OVERLAP = 64 << 10, 1 << 10


class Source(msgspec.Struct, frozen=True):
    """An event behind the one asked about that first held a piece of its text, or that seems to have asked for it."""

    event: int
    quote: str
    gave: str = TEXT
    """destination, value or text, which `quote` has; or request, when `quote` is a sentence that names the action."""
    sure: bool = True
    """False for a request, and for an event that only a lead reaches."""
    one_of: tuple[int, ...] = ()
    """When several events gave the same, and nothing tells which was used: all of them, this one included."""
    local_tool: str = ""
    """The local tool whose result it was, such as local:Read. Unless that call has an event, `event` first read it."""
    local_arguments: str = ""


class _Candidate:
    """An input, and the evidence that it caused the call."""

    def __init__(self, given: Input, *, is_searched: bool) -> None:
        self.input = given
        self.text = SplitText(given.text if is_searched else "")
        self.request_text = SplitText(given.request if is_searched else "")
        self.values: dict[CallValue, float] = {}
        self.peers: dict[CallValue, list[_Candidate]] = {}
        self.copied = ""
        self.copied_too: list[_Candidate] = []
        self.request: tuple[float, str] = (0, "")

    @property
    def weight(self) -> float:
        """The strongest piece counts in full, so that a long text with many small ones doesn't outweigh it."""
        first, *rest = sorted([*self.values.values(), _COPIED_WEIGHT * bool(self.copied)], reverse=True)
        weight = first + min(sum(rest) / 4, 0.5) + self.request[0]
        return weight * (1 if self.input.sure else _DOUBTFUL**2) * (1 if self.input.kind == OUTSIDE else _DOUBTFUL)

    def source(self) -> Source | None:
        telling = sorted((each for each in self.values if each.kind != SHORT), key=lambda each: -self.values[each])
        local = (self.input.local_tool, self.input.local_arguments)
        if telling or self.copied:
            quotes = [each.written for each in telling[:3] if each.written not in self.copied]
            gave = TEXT if not telling else DESTINATION if telling[0].kind == DESTINATION else VALUE
            quote = " … ".join([*(shorten(each, QUOTE_LENGTH) for each in quotes), *filter(None, [self.copied])])
            equals = self.peers[telling[0]] if telling else self.copied_too
            peers = tuple(dict.fromkeys(each.input.own_event for each in equals))
            return Source(self.input.own_event, quote, gave, self.input.sure, peers if len(peers) > 1 else (), *local)
        if self.request[0] >= _LEAST_REQUEST:
            return Source(self.input.own_event, shorten(self.request[1], QUOTE_LENGTH), REQUEST, False, (), *local)
        return None


def rank_sources(call: Segment, inputs: Sequence[Input], fingerprints: Callable[[str], Fingerprints]) -> list[Source]:
    """The likeliest first. `inputs` are nearest first. Only a tool call has a `name`, and with it an action."""
    candidates, room = [], MAX_SEARCHED
    for each in inputs:
        is_searched = len(each.text) + len(each.request) <= room
        room -= is_searched * (len(each.text) + len(each.request))
        candidates.append(_Candidate(each, is_searched=is_searched))
    candidates.sort(key=lambda each: (each.input.at_ns, each.input.event))
    _credit_copied(fingerprints(call.text), candidates, fingerprints)
    named: dict[Passage, float] = defaultdict(float)
    for value in call_values(call.text):
        _credit_value(value, candidates, named)
    if call.name:
        _credit_requests(call, candidates, named)
    # Of equal values the first counts, and of equal requests the latest.
    candidates.sort(key=lambda each: (-each.weight, 0 if each.values or each.copied else -each.input.at_ns))
    found = [source for each in candidates if each.input.kind != PROMPT and (source := each.source())]
    guesses = [each for each in found if each.gave == REQUEST]
    return [each for each in found if each.gave != REQUEST or each is guesses[0]]


def sentence_asking_for(call: Segment, text: str) -> str | None:
    """The first sentence of `text` that names one of the call's values, and at least half of its action."""
    action, values = _action(call), call_values(call.text)
    for passage in passages(text[: MAX_SEARCHED // 16]) if action else ():
        is_named = passage.words > PROSE_TERMS and any(passage.holds(value.forms[0]) for value in values)
        if is_named and 2 * len(action & passage.stems) >= len(action):
            return shorten(passage.text, QUOTE_LENGTH)
    return None


def _action(call: Segment) -> set[str]:
    """The words of the tool's name, without that of its server."""
    return stems(" ".join(name.rpartition("__")[2].removeprefix(LOCAL) for name in call.name.split()))


def _credit_copied(
    said: Fingerprints, candidates: Sequence[_Candidate], fingerprints: Callable[[str], Fingerprints]
) -> None:
    """Credits the first sure input that had each piece of text, and the leads that had it before any such."""
    left, leads = set(said.every), defaultdict[str, list[_Candidate]](list)
    crossed = {at: set[int]() for each in candidates for at in each.input.through}
    for each in candidates:
        if each.input.event in crossed:
            crossed[each.input.event] |= _held(left, each.input.text, fingerprints)
    for each in candidates:
        if left and (shared := _held(left, each.input.text, fingerprints)):
            shared = shared.intersection(*map(crossed.__getitem__, each.input.through))
            shared -= fingerprints(each.input.request).every
            if said.weight(shared) >= ENOUGH:
                each.copied = said.quote(shared)
                if each.input.sure:
                    left -= shared
                else:
                    each.copied_too = leads[each.copied]
                    each.copied_too.append(each)


def _held(wanted: set[int], text: str, fingerprints: Callable[[str], Fingerprints]) -> set[int]:
    """A huge text is read in pieces. Whole, it takes 30 times its size, and keeps other threads waiting for seconds."""
    if len(text) <= MAX_SEARCHED:
        return wanted & fingerprints(text).every
    pieces = (text[at : at + _PIECE + _OVERLAP] for at in range(0, len(text), _PIECE))
    return {each for piece in pieces for each in wanted & Fingerprints(piece).every}


def _credit_value(value: CallValue, candidates: Sequence[_Candidate], named: dict[Passage, float]) -> None:
    """Credits the inputs that had the value before any agent used it, and notes the sentences that name it."""
    for form in value.forms:
        held = {each: found for each in candidates if (found := each.text.holding(form))}
        if not held:
            continue
        senders = {each for each in candidates if each.request_text.holding(form)}
        held = {each: held[each] for each in _passed_on(held) if each not in senders}
        is_prompted = any(each.input.kind == PROMPT for each in list(held)[:1])
        for found in held.values():
            for passage in found:
                named[passage] += _NAMED_WEIGHT * (_PROMPTED if is_prompted else 1)
        events = {each.input.event for each in held}
        users = {each for each in senders if value.kind != SHORT and each.input.through <= events}
        first = [] if is_prompted else _first_hand(list(held), users)[:MAX_EQUALS]
        for each in first:
            each.values[value] = max(_weight(value, form[0], passage) for passage in held[each])
            each.peers[value] = [peer for peer in first if peer.input.sure == each.input.sure]
        return


def _passed_on(holders: Collection[_Candidate]) -> list[_Candidate]:
    """Those of the holders of something that are behind no store, or behind a write and a read that hold it too."""
    events = {each.input.event for each in holders}
    return [each for each in holders if each.input.through <= events]


def _first_hand(holders: list[_Candidate], senders: set[_Candidate]) -> list[_Candidate]:
    """The holders, oldest first, that can't have had the value from an agent. Leads count only beyond the sure ones."""
    used = (
        each for each in (*senders, *holders) if each.input.sure and (each in senders or each.input.kind != OUTSIDE)
    )
    used_ns = min((each.input.at_ns for each in used), default=float("inf"))
    early = [each for each in holders if each.input.at_ns <= used_ns and each.input.kind != PROMPT]
    outside = [each for each in early if each.input.sure and each.input.kind == OUTSIDE]
    leads = [each for each in early if not each.input.sure]
    relayed = [each for each in early if each.input.sure and each.input.kind == RELAYED]
    return outside or [*relayed, *([each for each in leads if each.input.kind == OUTSIDE] or leads)]


def _weight(value: CallValue, spelling: Spelling, passage: Passage) -> float:
    return _WEIGHTS[value.kind][0 if passage.is_prose_around(spelling) else 2 if passage.in_record else 1]


def _credit_requests(call: Segment, candidates: Sequence[_Candidate], named: dict[Passage, float]) -> None:
    """Finds each input's sentence that says most of what the call does, and of what the agent looked up for it."""
    action = _action(call)
    prompt = set().union(*(p.stems for each in candidates if each.input.kind == PROMPT for p in each.text.passages))
    shares = {stem: _PROMPTED if stem in prompt else 1 for stem in action}
    worth = {stem: _ACTION_WEIGHT * max(shares.values()) * shares[stem] / sum(shares.values()) for stem in action}
    _note_lookups(candidates, named)
    for each in candidates:
        for passage in each.text.passages if any(stem in each.text.lowered for stem in action) else ():
            if passage in named or any(stem in passage.lowered for stem in action):
                before = passage.before.stems - passage.stems if passage.before else set()
                said = sum(worth[stem] for stem in action & passage.stems) + sum(worth[s] for s in action & before) / 2
                if len(action) > 1 and action <= passage.stems and named.get(passage, 0) >= _NAMED_WEIGHT:
                    # The prompt may ask for the same action, but not with this value.
                    said = _ACTION_WEIGHT
                if said and (passage.words > PROSE_TERMS or (passage in named and not passage.in_record)):
                    each.request = max(each.request, (said + min(named.get(passage, 0), 2), passage.text))
    asking = {each for each in candidates if each.request[0]}
    for each in asking.difference(_passed_on(asking)):
        each.request = (0, "")


def _note_lookups(candidates: Sequence[_Candidate], named: dict[Passage, float]) -> None:
    """A sentence may name a record by its title, which the agent then looks up to get the id that it sends."""
    lookups = [each for each in candidates if any(value.kind != ADDRESS for value in each.values)]
    for lookup in lookups[-4:]:
        for value in [each for each in call_values(lookup.input.request) if each.kind in (CODE, PHRASE, SHORT)][:4]:
            earlier = (each for each in candidates if each.input.at_ns < lookup.input.at_ns)
            for passage in (p for each in earlier for p in each.text.holding(value.forms[0])):
                named[passage] += _NAMED_WEIGHT / 2
