"""The answer to `wake why`, as a tree with its conclusion under it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from wake.schema import events
from wake_collector.provenance.ingest.database import ASKED, CARRIED, CONTINUES, DECLARED, FORBIDDEN, READ, STORED
from wake_collector.provenance.ingest.entries import PAYLOAD_LOST
from wake_collector.provenance.query.graph import Edge
from wake_collector.provenance.query.why import BrokenLink, Entrance, Why, spanning_tree
from wake_collector.provenance.render.lines import Line, Refs, counted, gist_of, stamp, summary
from wake_collector.provenance.render.sources import named_events, source_lines

# Without --all: how many events are shown besides the paths to origins, and how many origins get a path.
NEAREST_SHOWN = 12
ORIGINS_SHOWN = 24
# How many calls to one tool are shown under one event.
ALIKE_SHOWN = 3
# Below this depth the tree stops indenting, and shows only the events where an origin entered.
DEEPEST = 20

_RELATIONS = {
    ASKED: "asked for it",
    READ: "went into the context",
    CONTINUES: "earlier turn",
    CARRIED: "passed on",
    DECLARED: "passed on",
    STORED: "stored",
    FORBIDDEN: "brought in the origin",
}


class WhyTree:
    """Chooses which ancestors of an event to show, and draws them as lines."""

    def __init__(self, why: Why, *, whole: bool = False) -> None:
        self._why = why
        self._whole = whole
        self._root = why.event.index
        self._events = {each.index: each for each in (*why.events, *why.possible)}
        self._sure = {each.index for each in why.events}
        self._via = spanning_tree(self._root, [*why.edges, *why.leads])
        # A conversation is shown as its latest call, with all that its earlier turns took in.
        self._head = {self._root: self._root}
        self._turns: dict[int, int] = defaultdict(int)
        self._erased_turns: dict[int, int] = defaultdict(int)
        self._above: dict[int, list[int]] = defaultdict(list)
        for at, edge in self._via.items():
            folded = edge.how == CONTINUES and edge.sure and not whole
            self._head[at] = self._head[edge.child] if folded else at
            if folded:
                self._turns[self._head[at]] += 1
                self._erased_turns[self._head[at]] += self._events[at].erased is not None
            else:
                self._above[self._head[edge.child]].append(at)
        self._entrances: dict[int, list[Entrance]] = defaultdict(list)
        for entrance in why.entrances:
            self._entrances[self._head[entrance.event]].append(entrance)
        self._breaks: dict[int, list[BrokenLink]] = defaultdict(list)
        for each in why.breaks:
            self._breaks[self._head[each.child]].append(each)
        self._path = {self._head[at] for at in why.path}
        self._ends = self._origin_ends()
        self._shown = set(self._head.values()) if whole else self._chosen()

    def shown(self) -> list[int]:
        """The events whose ids it prints."""
        return [*self._shown, *named_events(self._why)]

    def lines(self, refs: Refs) -> Iterator[Line]:
        root = self._why.event
        yield [*summary(root), stamp(root, refs)]
        if not root.valid:
            yield [(f"This event is invalid, so nothing that it claims is followed: {root.problem}", "alarm")]
            return
        stack = [(self._root, "", "", 0)]
        while stack:
            at, first, rest, depth = stack.pop()
            above = self._branches(at, depth)
            notes = list(self._notes(at))
            if depth >= DEEPEST and not set(above) <= set(self._above[at]):
                notes.append([("through more steps, which --all shows, to", "faint")])
            bar = "│  " if above or notes else "   "
            if at != self._root:
                event = self._events[at]
                yield [(first, "faint"), *summary(event), stamp(event, refs, root), *self._tags(at)]
            for detail in self._details(at):
                yield [(rest + bar, "faint"), *detail]
            for number, note in enumerate(notes, 1):
                yield [(rest + ("├─ " if above or number < len(notes) else "└─ "), "faint"), *note]
            for number, parent in enumerate(reversed(above)):
                indent = "" if depth >= DEEPEST else "│  " if number else "   "
                stack.append((parent, rest + ("├─ " if number else "└─ "), rest + indent, depth + 1))
        yield from self._conclusion(refs)

    def _origin_ends(self) -> set[int]:
        nearest: dict[str, int] = {}
        for entrance in self._why.entrances:
            # What lies behind a lead is shown only when nothing sure leads outside.
            if entrance.event in self._sure or not any(each.sure for each in self._why.sources):
                nearest.setdefault(entrance.origin, entrance.event)
        ends = [*self._why.path[:1], *named_events(self._why), *nearest.values()]
        return {self._head[at] for at in ends[:ORIGINS_SHOWN]}

    def _chosen(self) -> set[int]:
        shown = {self._root}
        for at in self._ends:
            while at not in shown:
                shown.add(at)
                at = self._head[self._via[at].child]
        room = len(shown) + NEAREST_SHOWN
        alike: Counter[tuple[int, str, str]] = Counter()
        for at, edge in self._via.items():
            below, event = self._head[edge.child], self._events[at]
            alike[group := (below, event.kind, event.name)] += 1
            is_next = self._head[at] == at and below in shown and below in self._sure
            if is_next and len(shown) < room and alike[group] <= ALIKE_SHOWN:
                shown.add(at)
        return shown

    def _branches(self, at: int, depth: int) -> list[int]:
        """The path to the likeliest source comes first, and leads come last."""
        above = [each for each in self._above[at] if each in self._shown]
        if depth >= DEEPEST and not self._whole:
            waiting, above = above, []
            while waiting:
                each = waiting.pop()
                if each in self._ends:
                    above.append(each)
                else:
                    waiting += [parent for parent in self._above[each] if parent in self._shown]
        return sorted(
            above, key=lambda each: (each not in self._path, not self._via[each].sure, not self._via[each].quote)
        )

    def _tags(self, at: int) -> Line:
        names = [
            each.origin for each in self._entrances[at] if not each.derived and not each.origin.startswith("agent:")
        ]
        return [(f"  ◀ {', '.join(names)}", "origin")] if names else []

    def _details(self, at: int) -> Iterator[Line]:
        event, edge = self._events[at], self._via.get(at)
        if edge and (edge.derived or edge.quote):
            yield _evidence(edge)
        adds_detail = not edge or event.kind == events.TOOL_CALL or (event.kind != events.MODEL_CALL and not edge.quote)
        if event.erased or (event.gist and adds_detail):
            yield [(gist_of(event), "faint" if edge else "")]
        if self._turns[at]:
            erased = f" ({self._erased_turns[at]:,} erased)" if self._erased_turns[at] else ""
            yield [(f"with {counted(self._turns[at], 'earlier turn')} of this conversation{erased}", "faint")]
        if hidden := sum(each not in self._shown for each in self._above[at]):
            yield [(f"fed by {counted(hidden, 'more event')}, which --all shows", "faint")]

    def _notes(self, at: int) -> Iterator[Line]:
        most = None if self._whole else NEAREST_SHOWN
        for entrance in [each for each in self._entrances[at] if each.derived][:most]:
            yield [
                (entrance.arguments and f"{entrance.arguments} gave ", ""),
                ("[erased]", "faint") if self._events[entrance.event].erased else (f'"{entrance.quote}"', "quote"),
                (f"  ◀ {entrance.origin}", "origin"),
                (" (derived: in its context)", "faint"),
            ]
        for each in self._breaks[at][:most]:
            yield [(f"its parent {each.id} {each.why}", "alarm")]

    def _conclusion(self, refs: Refs) -> Iterator[Line]:
        why = self._why
        yield []
        yield from source_lines(why, self._events, refs)
        shown = why.origins if self._whole else why.origins[:ORIGINS_SHOWN]
        more = f" and {len(why.origins) - len(shown):,} more" if len(shown) < len(why.origins) else ""
        lost = sum(PAYLOAD_LOST in each.attributes for each in why.events)
        if shown:
            yield [("Origins: ", "strong"), (", ".join(shown), "origin"), (more, "")]
        elif any(each.erased for each in why.events):
            yield [("No origin found. Erased text can't be traced, so there may have been one.", "")]
        elif not why.possible and not why.sources and not lost:
            yield [("No origin found: nothing earlier in the log is known to have fed this event.", "")]
        perhaps = sorted({each.origin for each in why.entrances}.difference(why.origins))[:ORIGINS_SHOWN]
        if not shown and why.possible:
            yield [("Nothing is sure. Perhaps: ", "strong"), (", ".join(perhaps) or "the events above", "origin")]
        if lost:
            what = f"{counted(lost, 'payload')} could not be read when indexed, so origins may be missing."
            yield [(f"{what} Once `wake log verify` passes, delete .wake/index and ask again.", "alarm")]
        if why.truncated:
            yield [(f"The search stopped at {len(self._events):,} events. There are more.", "alarm")]


def _evidence(edge: Edge) -> Line:
    relation = _RELATIONS[edge.how]
    line: Line = [(relation, "")] if edge.sure else [("perhaps ", "alarm"), (relation, "")]
    if edge.quote:
        line.append((f' "{edge.quote}"', "quote"))
    return [*line, (f" (derived: {edge.evidence})", "faint")] if edge.derived else line
