"""Everything behind an event, back to where each piece of content entered the fleet."""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from wake.schema import events
from wake_collector.content.fingerprints import ENOUGH, QUOTE_LENGTH
from wake_collector.content.segments import REQUEST, Segment
from wake_collector.content.text import shorten
from wake_collector.provenance.derive.fragments import recent_inputs
from wake_collector.provenance.derive.steps import StepStore
from wake_collector.provenance.derive.tiebreak import IDENTICAL, MAX_LEADS
from wake_collector.provenance.ingest.database import CARRIED, CONTINUES, FORBIDDEN
from wake_collector.provenance.ingest.indexed_events import TOOL_CALLS, IndexedEvent, as_list, load
from wake_collector.provenance.ingest.segment_store import SegmentStore
from wake_collector.provenance.query.forbidden import forbidden_edges, forbidden_origins
from wake_collector.provenance.query.graph import Edge, Walk, walk
from wake_collector.provenance.query.inputs import Input, InputReader
from wake_collector.provenance.query.sources import MAX_SEARCHED, Source, rank_sources, sentence_asking_for

# This many of the nearest declared edges get a quotation. A derived edge always has its own.
MAX_QUOTED = 500
# Sources are sought in this many of the nearest events that only leads reach.
MAX_POSSIBLE_SOURCES = 200
# How much of an event's own text is ranked against its inputs, if it has more than MAX_SEARCHED.
HUGE_TEXT_START = 256 << 10

_OUTSIDE = ("tool:", "memory:")


class Entrance(msgspec.Struct, frozen=True):
    """The event at which content from `origin` entered. A derived one was found, and quoted, in a model's context."""

    origin: str
    event: int
    derived: bool = False
    quote: str = ""
    arguments: str = ""
    """For a local tool's result, what the tool was called with."""


class BrokenLink(msgspec.Struct, frozen=True):
    """A parent that `child` names and that can't be followed."""

    child: int
    id: str
    why: str


class Why(msgspec.Struct, frozen=True):
    """The result of `wake why`."""

    event: IndexedEvent
    origins: list[str]
    events: list[IndexedEvent]
    """The event and its ancestors, nearest first."""
    possible: list[IndexedEvent]
    """Events that are reached only through a lead."""
    edges: list[Edge]
    leads: list[Edge]
    entrances: list[Entrance]
    sources: list[Source]
    """The likeliest first."""
    path: list[int]
    """From the likeliest source to the event."""
    forbidden: list[Entrance]
    """For a call that a flow rule refused, where each origin that the rule forbids had entered."""
    breaks: list[BrokenLink]
    truncated: bool


def why(database: sqlite3.Connection, event: IndexedEvent) -> Why:
    steps = StepStore(database)
    found = walk(database, [event.index], back=True)
    if added := [*forbidden_edges(database, event, found.sure[1:]), *_request_leads(steps, event, found)]:
        found = walk(database, [event.index], back=True, added=added)
    known, sure = load(database, [*found.sure, *found.possible]), set(found.sure)
    edges = [_quoted(steps.segments, edge) if rank < MAX_QUOTED else edge for rank, edge in enumerate(found.edges)]
    edges = [_as_continuation(edge, known[edge.child], known[edge.parent]) for edge in edges]
    # A call's own result came after it, so it is no part of why it was made.
    own_result = event.index if event.kind == events.TOOL_CALL else None
    entrances = [each for each in _entrances(database, list(known)) if each.event != own_result]
    inputs = _inputs(steps, found, known, entrances)
    sources = _sources(steps, event, inputs, edges)
    entrances = _with_local_calls(entrances, inputs, sources)
    forbidden = list(_forbidden(event, [each for each in entrances if each.event in sure], sources))
    origins = {each.origin for each in entrances if each.event in sure} | _shared_origins(edges, entrances, sure)
    outside = {each.event for each in entrances if each.origin.startswith(_OUTSIDE)}
    starts = [each.event for each in sources] + [each.event for each in forbidden]
    starts += [at for at in reversed(found.sure) if at in outside]
    return Why(
        event=event,
        origins=sorted(origins),
        events=[known[at] for at in found.sure],
        possible=[known[at] for at in found.possible],
        edges=[edge for edge in edges if edge.sure],
        leads=[edge for edge in edges if not edge.sure],
        entrances=entrances,
        sources=sources,
        path=_path(spanning_tree(event.index, edges), starts[0] if starts else found.sure[-1]),
        forbidden=forbidden,
        breaks=list(_breaks(database, list(known))),
        truncated=found.truncated,
    )


def spanning_tree(root: int, edges: Sequence[Edge]) -> dict[int, Edge]:
    """For each ancestor, the edge by which it is best reached: one that carried text, and a lead only if need be."""
    parents = defaultdict(list)
    for edge in edges:
        parents[edge.child].append(edge)
    tree: dict[int, Edge] = {}
    queue: list[tuple[int, int, int, Edge | None]] = [(0, 0, 0, None)]
    pushed = 0
    while queue:
        leads, cost, _, via = heapq.heappop(queue)
        at = via.parent if via else root
        if via and (at in tree or at == root):
            continue
        if via:
            tree[at] = via
        for edge in parents[at]:
            pushed += 1
            step = 0 if edge.how == CONTINUES else 2 if edge.quote else 1000 if edge.how == FORBIDDEN else 5
            heapq.heappush(queue, (leads + (not edge.sure), cost + step, pushed, edge))
    return tree


def _quoted(segments: SegmentStore, edge: Edge) -> Edge:
    if edge.derived or edge.quote:
        return edge
    said = segments.fingerprints(segments.sent(edge.child) or segments.received(edge.child))
    shared = said.every & segments.fingerprints(segments.received(edge.parent)).every
    return msgspec.structs.replace(edge, quote=said.quote(shared)) if said.weight(shared) >= ENOUGH else edge


def _as_continuation(edge: Edge, child: IndexedEvent, parent: IndexedEvent) -> Edge:
    """An SDK's conversation is a chain of model calls, and is folded as the gateway's are."""
    is_turn = {(each.kind, each.capture, each.agent) for each in (child, parent)} == {
        (events.MODEL_CALL, events.BY_SDK, child.agent)
    }
    return msgspec.structs.replace(edge, how=CONTINUES, quote="") if is_turn else edge


def _entrances(database: sqlite3.Connection, positions: list[int]) -> list[Entrance]:
    rows = database.execute(
        "SELECT name, event, derived, quote FROM json_each(?) JOIN origins ON event = value", (as_list(positions),)
    )
    return [Entrance(name, event, bool(derived), quote) for name, event, derived, quote in rows]


def _shared_origins(edges: Sequence[Edge], entrances: Sequence[Entrance], sure: set[int]) -> set[str]:
    """The origins that all of several identical calls have. Which call it was is in doubt, but these are not."""
    entered = defaultdict(set)
    for each in entrances:
        entered[each.event].add(each.origin)
    candidates = defaultdict(list)
    for edge in edges:
        if not edge.sure and edge.child in sure and edge.evidence.endswith(IDENTICAL):
            candidates[edge.child, edge.quote].append(entered[edge.parent])
    return {origin for each in candidates.values() for origin in set.intersection(*each)}


def _request_leads(steps: StepStore, event: IndexedEvent, found: Walk) -> list[Edge]:
    """For a call that no logged model asked for: its agent's latest inputs that name its action and a value."""
    is_asked = any(edge.child == event.index and edge.how != CARRIED for edge in found.edges)
    if is_asked or event.kind not in TOOL_CALLS or not event.from_gateway:
        return []
    call = Segment(REQUEST, steps.segments.sent(event.index), name=event.name)
    reached = {*found.sure, *found.possible}
    recent = [each.position for each in recent_inputs(steps, steps.get(event.index)) if each.position not in reached]
    asking = [(at, quote) for at in recent if (quote := sentence_asking_for(call, steps.received(at)))]
    return [Edge(event.index, at, CARRIED, True, False, "names the action", quote) for at, quote in asking[:MAX_LEADS]]


def _inputs(
    steps: StepStore, found: Walk, known: Mapping[int, IndexedEvent], entrances: Sequence[Entrance]
) -> list[Input]:
    derived = defaultdict(set)
    for each in entrances:
        if each.derived:
            derived[each.event].add(each.origin)
    root = found.sure[0]
    reader = InputReader(steps, root, found.edges, derived)
    # What is new in a model call's own context came before its reply.
    sure = found.sure[root not in derived :]
    inputs = [each for at in sure for each in reader.inputs(known[at], sure=True)]
    possible = found.possible[:MAX_POSSIBLE_SOURCES]
    return inputs + [each for at in possible for each in reader.inputs(known[at], sure=False)]


def _sources(steps: StepStore, event: IndexedEvent, inputs: Sequence[Input], edges: Sequence[Edge]) -> list[Source]:
    """For a model call, those of the tool calls that it asked for, and then those of its context."""
    segments, at = steps.segments, event.index
    tool = event.name if event.kind in TOOL_CALLS else ""
    text = segments.whole(at) or segments.received(at)
    if len(text) > MAX_SEARCHED:
        # The edges already quote what was carried into the rest of it.
        text = "\n".join([text[:HUGE_TEXT_START], *(edge.quote for edge in edges if edge.child == at)])
    said = Segment(REQUEST, text, name=tool)
    sources = rank_sources(said, [each for each in inputs if each.event != at], segments.fingerprints)
    if event.kind == events.MODEL_CALL and event.from_gateway and (asked := steps.requests(at)):
        calls = Segment(REQUEST, "\n".join(each.text for each in asked), name=" ".join(each.name for each in asked))
        first = rank_sources(calls, inputs, segments.fingerprints)
        named = {(each.event, each.local_arguments) for each in first}
        return first + [each for each in sources if (each.event, each.local_arguments) not in named]
    return sources


def _with_local_calls(
    entrances: Sequence[Entrance], inputs: Sequence[Input], sources: Sequence[Source]
) -> list[Entrance]:
    """Gives each local result an entrance of its own, with its call's arguments. Those that are sources go first."""
    results = defaultdict(list)
    for each in inputs:
        if each.local_tool:
            origin, quote = f"tool:{each.local_tool}", shorten(each.text, QUOTE_LENGTH)
            results[each.event, origin].append(Entrance(origin, each.event, True, quote, each.local_arguments))
    ranks = {(f"tool:{each.local_tool}", each.local_arguments): -rank for rank, each in enumerate(sources[::-1], 1)}
    found = [result for each in entrances for result in results.get((each.event, each.origin), [each])]
    return sorted(found, key=lambda each: ranks.get((each.origin, each.arguments), 0))


def _forbidden(event: IndexedEvent, entrances: Sequence[Entrance], sources: Sequence[Source]) -> Iterator[Entrance]:
    """Of an origin's entrances, the likeliest source is taken, and failing that the nearest."""
    ranks = {each.event: -rank for rank, each in enumerate(sources[::-1], 1)}
    for origin in forbidden_origins(event):
        if entered := [each for each in entrances if each.origin == origin]:
            yield min(entered, key=lambda each: ranks.get(each.event, 0))


def _path(tree: Mapping[int, Edge], start: int) -> list[int]:
    path = [start]
    while path[-1] in tree:
        path.append(tree[path[-1]].child)
    return path


def _breaks(database: sqlite3.Connection, positions: list[int]) -> Iterator[BrokenLink]:
    rows = database.execute(
        """SELECT child, declared.id, parent, problem FROM declared LEFT JOIN events ON position = parent
        WHERE child IN (SELECT value FROM json_each(?)) AND NOT sound""",
        (as_list(positions),),
    )
    for child, name, parent, problem in rows:
        if parent is None:
            yield BrokenLink(child, name, "is not in the log")
        else:
            yield BrokenLink(child, name, f"is invalid: {problem}" if problem else "did not write what was read")
