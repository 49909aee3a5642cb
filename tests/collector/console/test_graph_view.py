import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.history import History, id_of
from wake.schema import events
from wake_collector.console.graph_view import MAX_NODES, blast_view, why_view
from wake_collector.console.rows import row_of
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.query.graph import Edge
from wake_collector.provenance.query.why import Why


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


def assert_whole(picture):
    """Every event is drawn or counted once, and every node hangs on the root."""
    assert sum(1 if node.shape == "event" else node.count * (node.shape == "fold") for node in picture.nodes) == (
        picture.total
    )
    reached = {picture.root}
    for _ in picture.nodes:
        reached |= {end for e in picture.links if {e.source, e.target} & reached for end in (e.source, e.target)}
    assert sorted(reached) == sorted(node.id for node in picture.nodes)


def path_of(picture):
    """From the source to the root, by the links that are picked out."""
    behind = {link.target: link.source for link in picture.links if link.on_path}
    path = [picture.root]
    while path[0] in behind:
        path.insert(0, behind.pop(path[0]))
    assert not behind
    return path


def why_of(count, pairs, path=(0,)):
    logged = [
        IndexedEvent(
            at, str(at), "tool_call", "proxy", "a", "a", f"t{at % 3}", "", 0, 0, None, None, "", True, str(at), {}
        )
        for at in range(count)
    ]
    edges = [Edge(child, parent, "declared", False, True, "", "") for child, parent in pairs if child != parent]
    return Why(logged[0], [], logged, [], edges, [], [], [], list(path), [], [], False)


@given(st.lists(st.integers(0, 999), max_size=80), st.sets(st.tuples(st.integers(0, 80), st.integers(0, 80))))
def test_any_graph_gives_a_connected_picture_that_accounts_for_every_event(picks, more):
    count = len(picks) + 1
    pairs = {(pick % at, at) for at, pick in enumerate(picks, 1)} | {(a % count, b % count) for a, b in more}
    assert_whole(why_view(why_of(count, pairs), 1).picture)


def test_a_long_path_keeps_both_ends_and_folds_its_middle():
    why = why_of(10_000, [(at, at + 1) for at in range(9_999)], range(9_999, -1, -1))
    cause = why_view(why, 1)
    assert_whole(cause.picture)
    path = path_of(cause.picture)
    assert (path[0], path[-1], cause.steps, cause.source) == ("9999", "0", 9_999, row_of(why.events[-1]))
    assert [step.startswith("fold") for step in path].count(True) == 1
    assert len(path) <= MAX_NODES + 1


def test_a_dense_graph_says_how_many_links_it_leaves_out():
    pairs = [(child, parent) for child in range(20) for parent in range(child + 1, 20)]
    picture = why_view(why_of(20, pairs), 5).picture
    assert picture.folded == 0
    assert len(picture.links) + picture.links_left_out == len(pairs)
    assert len(picture.links) < len(pairs) / 2


def test_a_cycle_and_a_missing_parent_are_drawn(history):
    first = history.tool("a", "one", parents=["second", "never-logged"])
    history.tool("a", "two", attributes={events.EVENT_ID: "second"}, parents=[first])
    picture = why_view(history.flush().why(id_of(first)), 1).picture
    assert_whole(picture)
    assert {(link.source, link.target) for link in picture.links} == {("1", "0"), ("0", "1"), ("missing-0", "0")}
    assert picture.nodes[-1].notes == ["Parent never-logged is not in the log"]


def test_a_fan_out_shows_the_odd_one_among_many_alike(history):
    page = history.tool("a", "fetch_page")
    for name in ["ping"] * 200 + ["pay"]:
        history.tool("b", name, parents=[page])
    index = history.flush()
    reach = blast_view(index.blast("tool:fetch_page"), 1, is_origin=True)
    assert_whole(reach.picture)
    drawn = [node.row.deed[2][0] for node in reach.picture.nodes if node.row]
    assert drawn == ["fetch_page", "ping", "ping", "pay"]
    assert {link.source for link in reach.picture.links if link.edge} == {"0"}
    assert blast_view(index.blast(id_of(page)), 3, is_origin=False).picture.folded < reach.picture.folded


def test_an_event_that_takes_the_start_of_anothers_id_still_links_to_itself(history):
    payment = history.tool("billing", "pay")
    history.tool("rogue", "hide", attributes={events.EVENT_ID: id_of(payment)[:12]}, by="sdk")
    index = history.flush()
    assert [index.event(row_of(each).ref).index for each in index.events()] == [0, 1]
