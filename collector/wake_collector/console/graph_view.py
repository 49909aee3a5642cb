"""Chooses the part of a provenance graph that fits on a screen, and folds the rest into counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from wake.schema import events
from wake_collector.console.rows import EventRow, row_of
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.query.blast import Blast
from wake_collector.provenance.query.graph import Edge
from wake_collector.provenance.query.why import Why, spanning_tree

# These limits hold at detail 1, and are multiplied by the detail that is asked for.
MAX_NODES = 24
WIDEST = 4
ALIKE = 2
PATH_END = 6
# Edges outside the spanning tree. The time to lay out the graph grows quickly with them.
MAX_CROSSING = 12

MAX_DETAIL = 5
MAX_ORIGINS = 50
# The id of the node for an origin, which is the common root of the events at which it entered.
ORIGIN = -1


class GraphNode(msgspec.Struct, frozen=True, kw_only=True):
    """One box in the graph."""

    id: str
    shape: str
    """event, origin, fold or missing."""
    row: EventRow | None = None
    origins: list[str] = []
    is_possible: bool = False
    count: int = 0
    inside: list[int] = []
    """The indexes of the events in a fold."""
    notes: list[str] = []


class GraphLink(msgspec.Struct, frozen=True):
    """One arrow in the graph: `source` fed `target`. It has an `edge` only when both ends are events."""

    source: str
    target: str
    edge: Edge | None = None
    on_path: bool = False


class GraphView(msgspec.Struct, frozen=True, kw_only=True):
    """The boxes and arrows to draw, with counts of what was left out."""

    root: str
    nodes: list[GraphNode]
    links: list[GraphLink]
    total: int
    folded: int
    links_left_out: int
    truncated: bool


class WhyView(msgspec.Struct, frozen=True):
    """The answer to `wake why`, as the page shows it."""

    picture: GraphView
    event: EventRow
    origins: list[str]
    source: EventRow | None
    """Where the path starts."""
    quote: str
    """The event's text that first came in at `source`."""
    steps: int
    log_size: int = 0


class BlastView(msgspec.Struct, frozen=True):
    """The answer to `wake blast`, as the page shows it."""

    picture: GraphView
    event: EventRow | None
    events: int
    calls: list[int]
    memory: int
    agents: list[str]
    possible_agents: list[str]
    commands: list[str]
    log_size: int = 0


def why_view(why: Why, detail: int) -> WhyView:
    known = {each.index: each for each in (*why.events, *why.possible)}
    layout = _Layout(why.event.index, known, [*why.edges, *why.leads], why.path, detail)
    entered, broken = defaultdict(list), defaultdict(list)
    for entrance in why.entrances:
        entered[entrance.event].append(entrance.origin)
    for each in why.breaks:
        broken[each.child].append(f"Parent {each.id} {each.why}")
    view = layout.view(entered, why.possible, why.truncated)
    for at in filter(broken.__contains__, layout.drawn):
        name = f"missing-{at}"
        view.nodes.append(GraphNode(id=name, shape="missing", count=len(broken[at]), notes=broken[at]))
        view.links.append(GraphLink(name, str(at)))
    start = why.path[0]
    return WhyView(
        picture=view,
        event=row_of(why.event),
        origins=why.origins,
        source=None if start == why.event.index else row_of(known[start]),
        quote=next((each.quote for each in why.sources if each.event == start), ""),
        steps=len(why.path) - 1,
    )


def blast_view(blast: Blast, detail: int, *, is_origin: bool) -> BlastView:
    known = {each.index: each for each in (*blast.starts, *blast.events, *blast.possible)}
    # Turned round, the edges lead away from the root, as those of `why` do.
    edges = [Edge(e.parent, e.child, e.how, e.derived, e.sure, e.evidence, e.quote) for e in blast.edges]
    if is_origin:
        edges += [Edge(ORIGIN, each.index, "", False, True, "", "") for each in reversed(blast.starts)]
    layout = _Layout(ORIGIN if is_origin else blast.starts[0].index, known, edges, [], detail)
    entered = {each.index: [blast.subject] if is_origin else each.texts(events.ORIGINS) for each in blast.starts}
    view = layout.view(entered, blast.possible, blast.truncated)
    if is_origin:
        view.nodes.insert(0, GraphNode(id=str(ORIGIN), shape="origin", origins=[blast.subject]))
    return BlastView(
        picture=replace(view, links=[replace(e, source=e.target, target=e.source) for e in view.links]),
        event=None if is_origin else row_of(blast.starts[0]),
        events=len(blast.events),
        calls=blast.calls,
        memory=len(blast.memory),
        agents=blast.agents,
        possible_agents=blast.possible_agents,
        commands=blast.commands,
    )


class _Layout:
    """Chooses the events to draw: both ends of the path, and then those nearest to it."""

    def __init__(
        self, root: int, known: Mapping[int, IndexedEvent], edges: Sequence[Edge], path: Sequence[int], detail: int
    ) -> None:
        self._root, self._known = root, known
        self._tree = spanning_tree(root, edges)
        self._path = set(pairwise(path))
        self.drawn = dict.fromkeys([root, *path[: PATH_END * detail], *path[-PATH_END * detail :]])
        self._draw_nearest(detail)
        self._holder = self._holders()
        # A fold of one event would take as much room as the event.
        sizes = Counter(self._holder.values())
        self.drawn |= {at: None for at, holder in self._holder.items() if sizes[holder] == 1}
        self._holder = self._holders()
        among = (edge for edge in edges if edge.child in self.drawn and edge.parent in self.drawn)
        self._crossing = [edge for edge in among if self._tree.get(edge.parent) is not edge]
        self._most_crossing = MAX_CROSSING * detail

    def view(
        self, entered: Mapping[int, Sequence[str]], possible: Sequence[IndexedEvent], truncated: bool
    ) -> GraphView:
        doubted = {each.index for each in possible}
        nodes = [
            GraphNode(
                id=str(at),
                shape="event",
                row=row_of(self._known[at]),
                origins=list(entered.get(at, ()))[:MAX_ORIGINS],
                is_possible=at in doubted,
            )
            for at in self.drawn
            if at != ORIGIN
        ]
        links = list(self._links())
        folds = defaultdict(list)
        for at, holder in self._holder.items():
            folds[holder].append(at)
        crossed = {link.target for link in links if link.on_path}
        for holder, inside in folds.items():
            name = f"fold-{holder}"
            nodes.append(GraphNode(id=name, shape="fold", count=len(inside), inside=inside))
            links.append(GraphLink(name, str(holder), on_path=name in crossed))
        return GraphView(
            root=str(self._root),
            nodes=nodes,
            links=links,
            total=len(self._known),
            folded=len(self._holder),
            links_left_out=max(len(self._crossing) - self._most_crossing, 0),
            truncated=truncated,
        )

    def _holders(self) -> dict[int, int]:
        """For each event that isn't drawn, the drawn one under which it is folded."""
        holders: dict[int, int] = {}
        for at, edge in self._tree.items():
            if at not in self.drawn:
                holders[at] = holders.get(edge.child, edge.child)
        return holders

    def _draw_nearest(self, detail: int) -> None:
        distance = dict.fromkeys(self.drawn, 0)
        for at, edge in self._tree.items():
            distance.setdefault(at, distance.get(edge.child, 0) + 1)
        width: Counter[object] = Counter()
        for at in sorted(self._tree, key=distance.__getitem__):
            if len(self.drawn) >= MAX_NODES * detail:
                return
            child, event = self._tree[at].child, self._known[at]
            if at not in self.drawn and child in self.drawn:
                alike = (child, event.kind, event.actor, event.name)
                if width[child] < WIDEST * detail and width[alike] < ALIKE * detail:
                    width.update((child, alike))
                    self.drawn[at] = None

    def _links(self) -> Iterator[GraphLink]:
        for at in self.drawn:
            if edge := self._tree.get(at):
                if edge.child in self.drawn:
                    yield self._link(edge)
                else:
                    yield GraphLink(str(at), f"fold-{self._holder[edge.child]}", on_path=True)
        yield from map(self._link, sorted(self._crossing, key=lambda edge: not edge.sure)[: self._most_crossing])

    def _link(self, edge: Edge) -> GraphLink:
        shown = None if edge.child == ORIGIN else edge
        return GraphLink(str(edge.parent), str(edge.child), shown, (edge.parent, edge.child) in self._path)
