"""The texts that the events behind a call gave to an agent: results, messages, and what entered a context unseen."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Final

import msgspec

from wake.schema import events
from wake_collector.content.fingerprints import QUOTE_LENGTH
from wake_collector.content.segments import SYSTEM, USER
from wake_collector.content.text import shorten
from wake_collector.provenance.derive.edges import local_origin
from wake_collector.provenance.derive.steps import StepStore
from wake_collector.provenance.ingest.database import CONTINUES, READ, STORED
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.query.graph import Edge

# A source is sought through at most this many stores in a row.
MAX_STORES = 16

OUTSIDE: Final = "outside"
"""Content that entered the fleet here."""
RELAYED: Final = "relayed"
"""What an agent wrote to another, in a message or through a store."""
PROMPT: Final = "prompt"
"""What a person, or the agent's own code, told its model."""


class Input(msgspec.Struct, frozen=True):
    """A text that an event gave to an agent. `request` is what the agent had sent to get it."""

    event: int
    at_ns: int
    kind: str
    text: str
    request: str = ""
    sure: bool = True
    local_tool: str = ""
    """For a local tool's result, which `event` has in its context: such as local:Read."""
    local_call: int | None = None
    """The event of that tool's call, if the brake judged it."""
    through: frozenset[int] = frozenset()
    """The writes and reads on its only way to the call. Nothing of it got there that one of them lacks."""

    @property
    def local_arguments(self) -> str:
        return shorten(self.request, QUOTE_LENGTH) if self.local_tool else ""

    @property
    def own_event(self) -> int:
        return self.event if self.local_call is None else self.local_call


class InputReader:
    """Reads the inputs behind the event `root`. `derived` has the derived origins of each model call."""

    def __init__(self, steps: StepStore, root: int, edges: Sequence[Edge], derived: Mapping[int, Set[str]]) -> None:
        self._steps, self.segments = steps, steps.segments
        self._derived = derived
        self._through = _store_crossings(root, edges)
        self._previous: dict[int, int] = {}
        self._writes: set[int] = set()
        for edge in edges:
            if edge.how == CONTINUES and edge.derived and edge.sure:
                self._previous[edge.child] = edge.parent
            elif edge.how == STORED:
                self._writes.add(edge.parent)

    def inputs(self, event: IndexedEvent, *, sure: bool) -> list[Input]:
        if (through := self._through.get(event.index)) is None:
            return []
        return [msgspec.structs.replace(each, through=through) for each in self._inputs(event, sure=sure)]

    def _inputs(self, event: IndexedEvent, *, sure: bool) -> Iterator[Input]:
        at = event.index
        if event.kind == events.MODEL_CALL:
            yield from self._unseen(event, sure=sure)
        elif event.kind == events.AGENT_MESSAGE:
            yield Input(at, event.happened_ns, RELAYED, self.segments.received(at), sure=sure)
        else:
            request = self.segments.sent(at)
            if at in self._writes:
                yield Input(at, event.start_ns, RELAYED, request, sure=sure)
            yield Input(at, event.end_ns, OUTSIDE, self.segments.received(at), request, sure)

    def _unseen(self, call: IndexedEvent, *, sure: bool) -> Iterator[Input]:
        if not (origins := self._derived.get(call.index)):
            return
        previous = self._steps.get(self._previous[call.index]) if call.index in self._previous else None
        for segment, request in self._steps.new_in(self._steps.get(call.index), previous):
            if request and (origin := local_origin(request.name)) in origins:
                tool, event = origin.removeprefix("tool:"), self._local_call(call.index, segment.call)
                yield Input(call.index, call.start_ns, OUTSIDE, segment.text, request.text, sure, tool, event)
            elif segment.role in (SYSTEM, USER) and "user" in origins:
                yield Input(call.index, call.start_ns - 1, PROMPT, segment.text, sure=sure)

    def _local_call(self, reader: int, call_id: str) -> int | None:
        read = "SELECT parent FROM edges WHERE child = ? AND how = ? AND call = ? AND sure"
        found = self._steps.database.execute(read, (reader, READ, call_id)).fetchone() if call_id else None
        return int(found[0]) if found else None


def _store_crossings(root: int, edges: Sequence[Edge]) -> dict[int, frozenset[int]]:
    """For each event that fed `root`, the writes and reads on the way that crosses fewest stores.

    What lies only behind the root's own result came after it, and is left out.
    """
    parents = defaultdict(list)
    for edge in edges:
        if edge.child != root or edge.how != STORED:
            parents[edge.child].append(edge)
    found: dict[int, frozenset[int]] = {}
    waiting = deque([(root, frozenset[int]())])
    while waiting:
        at, through = waiting.popleft()
        if at not in found:
            found[at] = through
            for edge in parents[at]:
                if edge.how != STORED:
                    waiting.appendleft((edge.parent, through))
                elif len(through) < 2 * MAX_STORES:
                    waiting.append((edge.parent, through | {at, edge.parent}))
    return found
