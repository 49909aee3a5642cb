"""Finds the earlier events that a step's text came from, using the index to choose among those that match."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

import msgspec

from wake.schema import events
from wake_collector.content.fingerprints import ENOUGH
from wake_collector.content.matching import TextMatcher
from wake_collector.provenance.derive.steps import MAX_HOLDERS, SKEW_NS, GatewayStep, StepStore, scope_of
from wake_collector.provenance.derive.tiebreak import MAX_LEADS, Choice, choose
from wake_collector.provenance.ingest.database import CARRIED, READ, STORED
from wake_collector.provenance.ingest.indexed_events import as_list

# One identifier is all that links unrelated runs about the same customer, so after this long it is a mere lead.
LONE_TOKEN_NS = 24 * 3600 * 1_000_000_000
# Code that builds a prompt, or acts on a model's words, does so at once.
LONE_TOKEN_IN_MODEL_NS = 20 * 1_000_000_000
REMOTE = "one identifier, perhaps from another run"
# How many of a source's ancestors are searched for a sign of its run.
LINEAGE = 12


class TextMatch(msgspec.Struct, frozen=True):
    """A source of a text, with a quotation of what they share."""

    choice: Choice
    quote: str


class SourceFinder:
    """Finds the sources of one text that a step sent."""

    def __init__(self, steps: StepStore, step: GatewayStep, text: str, after_ns: int = 0) -> None:
        self._steps = steps
        self._step = step
        self._text = steps.segments.fingerprints(text)
        self._matcher = TextMatcher(self._text, steps.given, lambda at: steps.echoed(steps.get(at)))
        together: dict[str, list[int]] = defaultdict(list)
        for key, positions in steps.holders(step, self._matcher.sought).items():
            together[positions].append(key)
        for positions, group in together.items():
            sources = map(int, positions.split(","))
            self._matcher.add(group, [at for at in sources if self._may_feed(steps.get(at), after_ns)])
        self._inputs = [each for each in map(steps.get, self._matcher.holdings) if each.kind != events.MODEL_CALL]

    def matches(self, writer: GatewayStep | None = None) -> list[TextMatch]:
        """`writer` is the model call that is known to have written the text."""
        left = set(self._text.every)
        matches: list[TextMatch] = []
        if writer:
            matches += self._read_by(writer)
            left -= self._matcher.shared(writer.position)
        if left:
            matches += self._open_matches(left)
            self._note_unsourced(left)
        return matches

    def _may_feed(self, source: GatewayStep, after_ns: int) -> bool:
        step = self._step
        if source.position == step.position or source.given_ns < after_ns:
            return False
        if source.kind == events.AGENT_MESSAGE and source.trace == step.trace and source.acted_ns >= step.acted_ns:
            return step.kind != events.AGENT_MESSAGE and source.start_ns < step.acted_ns
        return source.streams or source.age_ns(step) >= -SKEW_NS

    def _read_by(self, writer: GatewayStep) -> Iterator[TextMatch]:
        """What a model wrote came from its own conversation, or from nothing that the gateway saw.

        The descriptions of an agent's tools are part of every conversation.
        """
        thread = self._steps.thread(writer)
        for source in self._inputs:
            if source.kind == events.TOOL_LISTING or self._was_read(source, thread):
                shared = self._matcher.shared(writer.position) & self._matcher.shared(source.position)
                if self._matcher.is_enough(shared, source.position):
                    yield TextMatch(Choice([source]), self._text.quote(shared))

    def _open_matches(self, left: set[int]) -> Iterator[TextMatch]:
        groups = list(self._matcher.cover(left, self._finished))
        anchors = {candidates[0] for candidates, _ in groups if len(candidates) == 1}
        if self._step.message is not None:
            anchors.add(self._step.message)
        for candidates, shared in groups:
            choice = self._choose([self._steps.get(at) for at in candidates], shared, anchors)
            for source in choice.sources:
                quote = self._text.quote(self._matcher.shared(source.position))
                yield TextMatch(Choice([source], choice.sure, choice.reason), quote)
                if source.kind == events.MODEL_CALL and choice.sure:
                    yield from self._read_by(source)

    def _finished(self, positions: list[int]) -> list[int]:
        """Prefers the sources that had ended when the step began."""
        ended = [at for at in positions if self._steps.get(at).age_ns(self._step) >= -SKEW_NS]
        return (ended or positions)[: 2 * MAX_HOLDERS]

    def _choose(self, candidates: Sequence[GatewayStep], shared: Set[int], anchors: Set[int]) -> Choice:
        step, crowded = self._step, len(candidates) >= MAX_HOLDERS - 1
        tokens = self._text.tokens.keys() & shared
        if self._was_own_text(shared):
            is_lead = tokens and len(candidates) == 1 and events.MODEL_CALL not in (step.kind, candidates[0].kind)
            return Choice(candidates if is_lead else (), False, "the agent used this before any event gave it")
        if len(candidates) > 1:
            candidates = self._without_subsumed(candidates)
        if len(candidates) > 1 and anchors:
            candidates = [each for each in candidates if not anchors.isdisjoint(self._lineage(each))] or candidates
        alike = len({(each.target, each.actor, *each.received) for each in candidates}) == 1
        if len(candidates) > 1 and len({(each.target, each.actor) for each in candidates}) == 1:
            candidates = [each for each in candidates if not self._is_already_used(each)] or candidates
        choice = choose(step, candidates, alike=alike)
        if not choice.sure:
            is_boilerplate = crowded and not alike and not tokens
            return Choice(() if is_boilerplate else choice.sources[:MAX_LEADS], False, choice.reason)
        if len(tokens) == 1 and len(shared) <= ENOUGH and self._is_remote(choice.sources[0], shared):
            return Choice(choice.sources, False, REMOTE)
        return choice

    def _is_remote(self, source: GatewayStep, shared: Set[int]) -> bool:
        if shared >= self._steps.given(source.position).every and source.kind != events.MODEL_CALL:
            return source.age_ns(self._step) > LONE_TOKEN_NS
        if source.kind == events.MODEL_CALL:
            # A model that asked for a tool wrote its text for that tool, and not for this step.
            asked = "SELECT 1 FROM edges WHERE parent = ? AND how = 'asked'"
            if self._steps.database.execute(asked, (source.position,)).fetchone():
                return True
        with_model = events.MODEL_CALL in (source.kind, self._step.kind)
        return source.age_ns(self._step) > (LONE_TOKEN_IN_MODEL_NS if with_model else LONE_TOKEN_NS)

    def _lineage(self, source: GatewayStep) -> set[int]:
        """The source and its nearest ancestors, which tell the run that it belongs to."""
        found, frontier = {source.position}, [source]
        while frontier and len(found) < LINEAGE:
            each = frontier.pop(0)
            parents = self._steps.database.execute(
                "SELECT parent FROM edges WHERE child = ? AND sure AND how != ?", (each.position, STORED)
            )
            above = {parent for (parent,) in parents} if each.message is None else {each.message}
            # The limit would hide the start of a long conversation.
            above.add(self._steps.thread(each))
            frontier += map(self._steps.get, above - found)
            found |= above
        return found

    def _without_subsumed(self, candidates: Sequence[GatewayStep]) -> list[GatewayStep]:
        """Keeps only a conversation's latest model call, which stands for all that it read and said before."""
        latest: dict[int, GatewayStep] = {}
        for each in sorted(candidates, key=lambda each: each.given_ns):
            if each.kind == events.MODEL_CALL:
                latest[self._steps.thread(each)] = each
        others = [each for each in candidates if each.kind != events.MODEL_CALL]
        return [*latest.values(), *(each for each in others if not any(self._was_read(each, at) for at in latest))]

    def _was_read(self, source: GatewayStep, thread: int) -> bool:
        read = """SELECT 1 FROM edges JOIN steps ON position = child
            WHERE parent = ? AND how = 'read' AND sure AND thread = ? AND acted_ns <= ?"""
        return bool(self._steps.database.execute(read, (source.position, thread, self._step.acted_ns)).fetchone())

    def _is_already_used(self, source: GatewayStep) -> bool:
        """Whether the source already fed a step like this one, and so probably belongs to another run."""
        fed = self._steps.database.execute(
            "SELECT child FROM edges WHERE parent = ? AND how = ? AND sure ORDER BY child DESC LIMIT ?",
            (source.position, READ if self._step.kind == events.MODEL_CALL else CARRIED, MAX_HOLDERS),
        )
        children = [self._steps.get(child) for (child,) in fed.fetchall()]
        return any((each.kind, each.target) == (self._step.kind, self._step.target) for each in children)

    def _was_own_text(self, shared: Set[int]) -> bool:
        """Whether this is the agent's own template or setting, which a result merely repeated."""
        held = self._matcher.holders.keys() & shared
        known = self._steps.used_first(self._step, held)
        return bool(known) and self._text.weight(held - known) < ENOUGH

    def _note_unsourced(self, left: Set[int]) -> None:
        scope = scope_of(self._step.actor)
        if unsourced := (self._matcher.sought & left) - self._matcher.holders.keys():
            self._steps.database.execute(
                """INSERT INTO own SELECT value, ?1, ?3 FROM json_each(?2) WHERE 1
                ON CONFLICT DO UPDATE SET first_ns = ?1, event = ?3 WHERE first_ns > ?1""",
                (
                    self._step.acted_ns,
                    as_list(key ^ scope for key in unsourced & self._text.winnow()),
                    self._step.position,
                ),
            )
