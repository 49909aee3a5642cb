"""Finds the calls that wrote what a result gives back: text that passed through a file, a ticket or a database.

Nothing says which tools write. So any call's arguments may have been stored, unless the tool had that text already.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Set

from wake.schema import events
from wake_collector.content.fingerprints import ENOUGH, Fingerprints, words_of
from wake_collector.content.matching import TextMatcher
from wake_collector.content.segments import Segment, same_tool
from wake_collector.content.text import values_by_line
from wake_collector.provenance.derive.steps import MAX_HOLDERS, GatewayStep, StepStore
from wake_collector.provenance.derive.text_match import TextMatch
from wake_collector.provenance.derive.tiebreak import MAX_LEADS, Choice, one_of
from wake_collector.provenance.ingest.database import STORED

# A call whose result has more new words than this looked something up, and a bare identifier was its key.
MAX_RECEIPT_WORDS = 12
# What stands this near an identifier tells how it was used.
NEARBY = 48
MAX_FIELDS = 64
# How many of the events that passed text on to a write are asked whether they had it from the same tool.
MAX_UPSTREAM = 12

_FIELD_END = re.compile(r"""\n|: |["'][,:\]}]|[\[{,] ?["']""")


class WriteFinder:
    """Finds the writes behind one result. `step` is the call that got it, or the model call that first read it."""

    def __init__(self, steps: StepStore, step: GatewayStep, request: Segment, result: str) -> None:
        self._steps, self._step, self._request = steps, step, request
        self._text = steps.segments.fingerprints(result)

    def matches(self) -> Iterator[TextMatch]:
        steps, text = self._steps, self._text
        echo = steps.segments.fingerprints(self._request.text).every
        together = defaultdict(list)
        for key, positions in steps.writers(self._step, text.winnow() - echo).items():
            together[positions].append(key)
        if not together:
            return
        matcher = TextMatcher(text, steps.written, lambda _: echo)
        for positions, group in together.items():
            matcher.add(group, [at for at in map(int, positions.split(",")) if at != self._step.position])
        for fitting, shared in matcher.cover(set(text.every - echo), list):
            writes = [steps.get(at) for at in fitting]
            # What very many different calls send is a template.
            if len(writes) < MAX_HOLDERS - 1 or len(set(map(self._identity, writes))) == 1:
                yield from self._chosen(writes, shared)

    def _chosen(self, writes: list[GatewayStep], shared: Set[int]) -> Iterator[TextMatch]:
        writes = sorted((each for each in writes if self._stores(each, shared)), key=lambda each: each.start_ns)
        # What the tool had before the first of them, it had before them all.
        if not writes or self._had_before(writes[0], shared):
            return
        writes = [each for each in writes if each.route == self._step.route] or writes
        writes = [each for each in writes if self._names_the_same(each)] or writes
        latest = list({self._identity(each): each for each in writes}.values())[::-1]
        for write in latest[:MAX_LEADS]:
            choice = Choice([write]) if len(latest) == 1 else Choice([write], False, one_of(len(latest)))
            yield TextMatch(choice, self._text.quote(shared))

    def _identity(self, write: GatewayStep) -> tuple[str, str, str]:
        """The same for repeats of one write, of which the last is the one that stands."""
        return write.actor, write.target, self._steps.question(write)

    def _stores(self, write: GatewayStep, shared: Set[int]) -> bool:
        """Whether the text came back as the call had left it. An identifier may only have been its subject."""
        text, steps = self._text, self._steps
        # The names of fields recur wherever the same kind of record does.
        sent = steps.segments.fingerprints("\n".join(values_by_line(steps.question(write))))
        if text.weight((shared & sent.every) - text.tokens.keys()) >= ENOUGH:
            return True
        bare = set()
        for key in sent.tokens.keys() & shared:
            (before, after), (got_before, got_after) = _around(sent, key), _around(text, key)
            if not before and not after:
                bare.add(sent.text[slice(*sent.tokens[key])])
            elif got_before[: len(before[:2])] == before[:2] and got_after[: len(after[:2])] == after[:2]:
                return True
        return bool(bare) and self._is_same_record(write, set(sent.text.split("\n", MAX_FIELDS)[:MAX_FIELDS]) - bare)

    def _is_same_record(self, write: GatewayStep, others: Set[str]) -> bool:
        """For a write that gave an identifier as a field. `others` are the values of its other fields."""
        if others:
            return self._names_the_same(write) or 3 * sum(each in self._text.text for each in others) > 2 * len(others)
        answer = set(words_of(self._steps.received(write.position)[: 64 * MAX_RECEIPT_WORDS]))
        new = answer.difference(words_of(self._steps.question(write)))
        return len(new) <= MAX_RECEIPT_WORDS and write.route == self._step.route

    def _names_the_same(self, write: GatewayStep) -> bool:
        """Whether the read asks for something that the write named, such as a path."""
        asked = {each for each in values_by_line(self._request.text) if each}
        return not asked.isdisjoint(values_by_line(self._steps.question(write)))

    def _had_before(self, write: GatewayStep, shared: Set[int]) -> bool:
        """Whether the result has the text from elsewhere, as do two readers of one page when the first quotes it."""
        steps, is_named = self._steps, self._names_the_same(write)
        upstream = self._upstream(write)
        given = {int(at) for each in steps.holders(self._step, shared).values() for at in each.split(",")}
        for source in map(steps.get, {*given, *upstream, *steps.first_to_get(self._step)}):
            if same_tool(self._request.name, source.target) and self._owes_nothing_to(source, write):
                is_same_place = not is_named or steps.question(source) == self._request.text
                if is_same_place and self._text.weight(shared - steps.given(source.position).every) < ENOUGH:
                    return True
        unwritten = self._beside(shared) - steps.written(write.position).every
        return any(len(unwritten & steps.given(at).every) > 1 for at in upstream)

    def _owes_nothing_to(self, read: GatewayStep, write: GatewayStep) -> bool:
        if read.given_ns <= write.start_ns:
            return True
        stored = self._steps.database.execute(
            "SELECT 1 FROM edges WHERE child = ? AND how = ?", (read.position, STORED)
        )
        return read.given_ns < self._step.start_ns and not stored.fetchone()

    def _beside(self, shared: Set[int]) -> set[int]:
        """The phrases that run on from the shared text."""
        text, phrases = self._text, self._text.phrases
        found = {near for at, each in enumerate(phrases) if each in shared for near in phrases[max(at - 2, 0) : at + 3]}
        for start, end in (text.tokens[each] for each in text.tokens.keys() & shared):
            found.update(Fingerprints(text.text[max(start - NEARBY, 0) : end + NEARBY]).phrases)
        return found - shared

    def _upstream(self, write: GatewayStep) -> set[int]:
        found, frontier = set[int](), [write.position]
        quoted = "SELECT parent FROM edges WHERE child = ? AND quote != '' LIMIT ?"
        while frontier and len(found) < MAX_UPSTREAM:
            parents = {at for (at,) in self._steps.database.execute(quoted, (frontier.pop(0), MAX_UPSTREAM))}
            frontier += parents - found
            found |= parents
        return {at for at in found if self._steps.get(at).kind != events.MODEL_CALL}


def _around(text: Fingerprints, token: int) -> tuple[list[str], list[str]]:
    """The words before and after an identifier, in the same line or field, the nearest first."""
    start, end = text.tokens[token]
    before = _FIELD_END.split(text.text[max(start - NEARBY, 0) : start])[-1]
    after = _FIELD_END.split(text.text[end : end + NEARBY])[0]
    return words_of(before)[::-1], words_of(after)
