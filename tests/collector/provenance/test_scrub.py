"""What an erasure does to the index and to its answers."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.conversations import Conversation
from tests.support.history import History, id_of
from tests.support.split_history import SplitHistory
from wake.schema import events
from wake_collector.console.details import detail_of
from wake_collector.content.fingerprints import Fingerprints
from wake_collector.errors import WakeError
from wake_collector.provenance import index as index_module
from wake_collector.provenance import scrub
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter

PRIVATE = "zqxjkvw Quillfeather lives at wibblesworth lane and owes on account XQ4419827731"
TRACES = [b"zqxjkvw", b"quillfeather", b"wibblesworth", b"xq4419827731"]
NOTE = "by dana: asked to be forgotten"


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    return SplitHistory(tmp_path)


def incident(history, others=0):
    """A model asks for a lookup, reads its result, and has it mailed. Returns the four events."""
    talk = Conversation("anthropic.messages", "Be careful. " * 200).user("Find the customer, zqxjkvw")
    first = history.model("a", *talk.turn("", [("toolu_1", "lookup", {"who": "Quillfeather"})]))
    lookup = history.tool("a", "lookup", {"who": "Quillfeather"}, PRIVATE, {events.TOOL_CALL_ID: "toolu_1"})
    for number in range(others):
        history.tool("b", "idle", result=f"Line {number} of something that is nobody's secret " * 9)
    second = history.model("a", *talk.result("toolu_1", PRIVATE).turn(PRIVATE, [("toolu_2", "mail", {"x": PRIVATE})]))
    return first, lookup, second, history.tool("a", "mail", {"x": PRIVATE})


def traces_in(history):
    stored = history.index_bytes().lower()
    found = [each for each in TRACES if each in stored]
    # Fingerprints are stored mixed with the agent's scope, so the tables are asked for them.
    with closing(sqlite3.connect(history.home / "index/index.db")) as database:
        scopes = [scope for (scope,) in database.execute("SELECT DISTINCT scope FROM steps")]
        marks = {mark for (mark,) in database.execute("SELECT mark FROM marks UNION SELECT mark FROM own")}
    return found + [each for each in Fingerprints(PRIVATE).every for scope in scopes if each ^ scope in marks]


def shape(why):
    return {(edge.child, edge.parent, edge.how) for edge in why.edges}, why.origins


def test_the_text_goes_and_the_edges_stay_while_another_program_has_the_index_open(history):
    erased = incident(history, others=300)
    history.flush().checkpoint()
    with closing(sqlite3.connect(history.home / "index/index.db")) as console:
        console.execute("SELECT count(*) FROM events").fetchall()
        before = shape(history.index.why(id_of(erased[-1])))
        assert len(traces_in(history)) > len(TRACES)
        history.erase(*erased)
        history.index.scrub()
        assert traces_in(history) == []
    assert shape(history.index.why(id_of(erased[-1]))) == before
    assert history.index.events(Filter(search="wibblesworth")) == []
    assert len(history.index.events(Filter(search="nobody's secret"), 1000)) == 300

    history.tool("a", "late", at=0)
    assert shape(history.flush().why(id_of(erased[-1]))) == before


def test_edges_that_were_still_to_be_found_are_found_first(history):
    erased = incident(history)
    history.flush().checkpoint()
    history.erase(*erased)
    assert history.index.why(id_of(erased[-1])).origins == ["tool:lookup", "user"]
    assert traces_in(history) == []


def test_text_stays_for_as_long_as_another_event_holds_it(history):
    first, lookup, second, mail = incident(history)
    history.flush().checkpoint()
    history.erase(first, lookup, mail)
    assert [each.id for each in history.index.events(Filter(search="find the customer"))] == [id_of(second)]
    history.erase(second)
    history.index.scrub()
    assert traces_in(history) == []

    again = incident(history)
    assert [each.id for each in history.flush().events(Filter(search="be careful"))] == list(map(id_of, again[::2]))


@pytest.mark.parametrize("from_scratch", [False, True])
def test_every_command_says_erased(history, from_scratch):
    first, lookup, _, mail = incident(history)
    history.flush().checkpoint()
    history.erase(lookup)
    if from_scratch:
        shutil.rmtree(history.home / "index")
    for command in (["why", id_of(mail)], ["blast", id_of(lookup)], ["log", "show", id_of(lookup)], ["log", "tail"]):
        assert NOTE in history.wake(*command), command
    assert "dana erased the payloads of 1 event  asked to be forgotten" in history.wake("log", "tail", "--kind=erasure")
    shown = json.loads(history.wake("log", "tail", "--json", "--tool", "lookup"))
    assert (shown["payload"], shown["payload_problem"], shown["gist"], shown["erased"]["by"]) == (
        None,
        None,
        "",
        "dana",
    )
    assert detail_of(history.index.record(id_of(lookup)), None).erased.endswith(NOTE)
    assert {id_of(first), id_of(lookup)} < {each.id for each in history.index.why(id_of(mail)).events}
    assert history.json("audit")["findings"] == []


def test_a_payload_that_vanished_without_a_valid_erasure_is_damage(history, tmp_path):
    _, lookup, _, mail = incident(history)
    history.erase(lookup, key=History(tmp_path / "other").collector)
    history.file(mail.attributes[events.PAYLOAD_SHA256]).unlink()
    assert sorted(each["check"] for each in history.json("audit", code=1)["findings"]) == ["gap", "gap", "invalid"]
    assert history.index.record(id_of(lookup)).erased is None


def test_an_erasure_just_after_the_index_caught_up_is_not_damage(history):
    lookup = incident(history)[1]
    found = [history.flush().event(id_of(lookup))]
    history.erase(lookup)
    assert history.index.damage(found) == []
    assert next(history.index.records(found)).erased.by == "dana"


class Crash(Exception):
    pass


def test_a_crash_at_any_step_is_finished_by_the_next_command(history, monkeypatch):
    erased = incident(history)
    history.flush().checkpoint()
    history.erase(*erased)
    shutil.copytree(history.home / "index", history.home / "saved")
    remaining = scrub.remaining
    for step in range(3):
        shutil.rmtree(history.home / "index")
        shutil.copytree(history.home / "saved", history.home / "index")
        asked = iter(range(9))

        def crashing(database, step=step, asked=asked):
            if next(asked) == step:
                raise Crash
            return remaining(database)

        with monkeypatch.context() as patch:
            patch.setattr(scrub, "remaining", crashing)
            with pytest.raises(Crash):
                history.index.scrub()
        assert history.index.event(id_of(erased[0])).erased
        assert traces_in(history) == []


def test_a_reader_that_keeps_an_old_view_is_reported_and_the_work_is_finished_later(history, monkeypatch):
    erased = incident(history)
    history.flush().checkpoint()
    history.erase(*erased)
    monkeypatch.setattr(index_module, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(history.home / "index/index.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM events").fetchall()
        with pytest.raises(WakeError, match="still reading"):
            history.index.scrub()
        reader.execute("COMMIT")
        history.index.events()
        assert traces_in(history) == []


def test_without_an_index_none_is_built(history):
    history.erase(*incident(history))
    Index(history.home).scrub()
    assert not (history.home / "index").exists()


@pytest.mark.parametrize("from_scratch", [False, True])
def test_an_audit_finds_nothing_in_what_an_erasure_leaves(history, from_scratch):
    secret, redacted = "[redacted github_token sha256:0123456789ab]", {events.PAYLOAD_REDACTED: ["github_token"]}
    erased = [history.tool("a", "vault", result=f"Yours: {secret}", attributes=redacted)]
    history.tool("a", "push", {"token": secret}, attributes=redacted)
    history.tool("b", "vault", result=secret, attributes=redacted)
    erased.append(
        history.event(events.BRAKE, "", {"agents": ["x"]}, {events.BRAKE_ACTION: "halt", events.BRAKE_ID: "h"})
    )
    # Two calls at once, of which one lost its record and the other its report.
    erased.append(history.tool("c", "get", {"n": 1}, at=50))
    history.tool("c", "get", {"n": 2}, at=50.01)
    history.tool("c", "get", {"n": 1}, at=49.9, took=0.3, by="sdk")
    erased.append(history.tool("c", "get", {"n": 2}, at=49.9, took=0.2, by="sdk"))
    erased.append(resent := history.tool("d", "once", {"n": 3}))
    history.tool("d", "once", {"n": 3}, "again", {events.EVENT_ID: id_of(resent)})
    assert history.json("audit")["findings"] == []
    history.erase(*erased)
    if from_scratch:
        shutil.rmtree(history.home / "index")
    assert history.json("audit")["findings"] == []


def test_an_index_of_the_first_format_is_replaced_and_still_knows_its_log(history):
    incident(history)
    history.flush().checkpoint()
    with closing(sqlite3.connect(history.home / "index/index.db")) as database:
        database.executescript("PRAGMA user_version = 1; UPDATE progress SET root = zeroblob(32)")
    with pytest.raises(WakeError, match="replaced or rewritten"):
        history.index.events()
