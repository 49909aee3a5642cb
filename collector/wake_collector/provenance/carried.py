"""Finds the earlier events whose text a step carries."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

import msgspec

from wake import events
from wake_collector.provenance.choice import Choice, choose
from wake_collector.provenance.logged import as_list
from wake_collector.provenance.marks import ENOUGH, Marks
from wake_collector.provenance.steps import MOST_HOLDERS, SKEW_NS, Step, Steps, scope_of

# A text with more marks than this is looked up by its sample.
ALL_MARKS_UP_TO = 64
# How many sources are compared in full for one text, the likeliest first.
MOST_COMPARED = 1024
# One identifier is all that links unrelated runs about the same customer, so after this long it is only a lead.
LONE_TOKEN_NS = 3600 * 1_000_000_000


class Match(msgspec.Struct, frozen=True):
    choice: Choice
    quote: str


class Carried:
    """The sources of one text that a step sent."""

    def __init__(self, steps: Steps, step: Step, text: str, after_ns: int = 0) -> None:
        self._steps = steps
        self._step = step
        self._marks = marks = steps.passages.marks(text)
        self._sought = marks.every if len(marks.every) <= ALL_MARKS_UP_TO else marks.kept()
        self._shares: dict[int, frozenset[int]] = {}
        self._found = steps.holders(step, self._sought)
        together: dict[str, list[int]] = defaultdict(list)
        for mark, positions in self._found.items():
            together[positions].append(mark)
        held: dict[int, set[int]] = defaultdict(set)
        for positions, group in together.items():
            for position in positions.split(","):
                held[int(position)].update(group)
        self._holdings = {
            position: marks for position, marks in held.items() if self._may_feed(steps.get(position), after_ns)
        }

    def matches(self, writer: Step | None = None) -> list[Match]:
        """`writer` is the model call that is known to have written the text."""
        left = set(self._marks.every)
        matches = list(self._written_by(writer, left)) if writer else []
        matches += self._open_matches(left)
        self._note_own(left)
        return matches

    def _may_feed(self, source: Step, after_ns: int) -> bool:
        step = self._step
        if source.position == step.position or source.given_ns < after_ns:
            return False
        if source.kind == events.AGENT_MESSAGE and source.trace == step.trace and source.acted_ns >= step.acted_ns:
            return step.kind != events.AGENT_MESSAGE and source.start_ns < step.acted_ns
        return source.streams or source.age_ns(step) >= -SKEW_NS

    def _written_by(self, writer: Step, left: set[int]) -> Iterator[Match]:
        """What a model wrote came from its own conversation, or from nothing that the gateway saw."""
        written = left & self._shared(writer)
        thread = self._steps.thread(writer)
        for source in map(self._steps.get, self._holdings):
            if source.kind != events.MODEL_CALL and self._was_read(source, thread):
                shared = written & self._shared(source)
                if self._is_enough(shared, source):
                    yield Match(Choice([source]), self._marks.quote(shared))
        left -= written

    def _open_matches(self, left: set[int]) -> Iterator[Match]:
        """Takes the source that explains most, then the one that explains most of the rest, and so on."""
        while len(self._shares) < MOST_COMPARED and (likeliest := self._likeliest(left)):
            shares = {each.position: left & self._shared(each) for each in likeliest}
            best = max(likeliest, key=lambda each: self._marks.weight(shares[each.position]))
            shared = shares[best.position]
            if self._is_enough(shared, best):
                rivals = [each for each in likeliest if self._marks.weight(shared - shares[each.position]) < ENOUGH]
                choice = self._choose([each for each in rivals if shares[each.position]], shared)
                for source in choice.sources:
                    quote = self._marks.quote(self._shared(source))
                    yield Match(Choice([source], choice.sure, choice.reason), quote)
                    if source.kind == events.MODEL_CALL and choice.sure:
                        yield from self._written_by(source, left)
            left -= shared

    def _likeliest(self, left: set[int]) -> list[Step]:
        weights = Counter({position: self._marks.weight(held & left) for position, held in self._holdings.items()})
        ranked = weights.most_common(2 * MOST_HOLDERS)
        # Two quotations of one text can differ in their samples, at the ends.
        close = [self._steps.get(at) for at, weight in ranked if weight and weight >= ranked[0][1] - ENOUGH + 1]
        return [each for each in close if each.age_ns(self._step) >= -SKEW_NS] or close

    def _choose(self, rivals: Sequence[Step], shared: Set[int]) -> Choice:
        step = self._step
        crowded = len(rivals) >= MOST_HOLDERS - 1
        rivals = self._undominated(rivals)
        alike = all(
            (each.target, each.actor, each.received) == (rivals[0].target, rivals[0].actor, rivals[0].received)
            for each in rivals
        )
        if alike and len(rivals) > 1:
            rivals = [each for each in rivals if not self._is_spent(each)] or rivals
        choice = choose(step, rivals, alike=alike)
        tokens = self._marks.tokens.keys() & shared
        if not choice.sure:
            return (
                Choice() if crowded and not alike and not tokens else Choice(choice.sources[:3], False, choice.reason)
            )
        if self._was_known(shared):
            return Choice(choice.sources if tokens else (), False, "the agent used this before any event gave it")
        if choice.sources[0].age_ns(step) > LONE_TOKEN_NS and len(tokens) == 1 and len(shared) <= ENOUGH:
            return Choice(choice.sources, False, "one identifier, over an hour earlier")
        return choice

    def _undominated(self, rivals: Sequence[Step]) -> list[Step]:
        """A model call speaks for all that its conversation read and said before it."""
        latest: dict[int | None, Step] = {}
        for each in sorted(rivals, key=lambda each: each.given_ns):
            if each.kind == events.MODEL_CALL:
                latest[self._steps.thread(each) or each.position] = each
        others = [each for each in rivals if each.kind != events.MODEL_CALL]
        return [*latest.values(), *(each for each in others if not any(self._was_read(each, at) for at in latest))]

    def _shared(self, source: Step) -> frozenset[int]:
        if source.position not in self._shares:
            self._shares[source.position] = self._given(source).every & self._marks.every
        return self._shares[source.position]

    def _given(self, source: Step) -> Marks:
        return self._steps.passages.marks(self._steps.text_given(source.position))

    def _is_enough(self, shared: Set[int], source: Step) -> bool:
        if self._marks.weight(shared) >= ENOUGH:
            return True
        return bool(shared) and shared >= set(self._given(source).phrases) > set()

    def _was_read(self, source: Step, thread: int | None) -> bool:
        read = """SELECT 1 FROM edges JOIN steps ON position = child
            WHERE parent = ? AND sure AND thread = ? AND acted_ns <= ?"""
        return bool(self._steps.database.execute(read, (source.position, thread, self._step.acted_ns)).fetchone())

    def _is_spent(self, source: Step) -> bool:
        """Of repeated calls, one that already fed a step like this one belongs to another run."""
        fed = self._steps.database.execute(
            "SELECT child FROM edges WHERE parent = ? AND sure ORDER BY child DESC LIMIT ?",
            (source.position, MOST_HOLDERS),
        )
        children = [self._steps.get(child) for (child,) in fed.fetchall()]
        return any((each.kind, each.target) == (self._step.kind, self._step.target) for each in children)

    def _was_known(self, shared: Set[int]) -> bool:
        """Whether this is the agent's own template or setting, which a result merely repeated."""
        scope = scope_of(self._step.actor)
        held = self._found.keys() & shared
        own = self._steps.database.execute(
            """SELECT mark FROM own WHERE mark IN (SELECT value FROM json_each(?))
            AND first_ns < (SELECT min(at_ns) FROM marks WHERE marks.mark = own.mark) - ?""",
            (as_list(mark ^ scope for mark in held), SKEW_NS),
        )
        known = {mark ^ scope for (mark,) in own}
        return bool(known) and self._marks.weight(held - known) < ENOUGH

    def _note_own(self, left: Set[int]) -> None:
        scope = scope_of(self._step.actor)
        if unsourced := (self._sought & left) - self._found.keys():
            self._steps.database.execute(
                """INSERT INTO own SELECT value, ?1 FROM json_each(?2) WHERE 1
                ON CONFLICT DO UPDATE SET first_ns = ?1 WHERE first_ns > ?1""",
                (self._step.acted_ns, as_list(mark ^ scope for mark in unsourced & self._marks.kept())),
            )
