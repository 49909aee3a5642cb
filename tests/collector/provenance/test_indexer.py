"""The background indexer."""

import shutil
import sqlite3
import threading
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest

from scripts.benchmarks.fleets import Fleet
from tests.support.ports import wait_for
from tests.support.split_history import SplitHistory
from wake_collector.provenance import indexer as module
from wake_collector.provenance.indexer import Indexer
from wake_collector.provenance.ingest.database import has_waiters, writing

IBAN = "DE89370400440532013000"


@pytest.fixture(autouse=True)
def roomy(monkeypatch):
    monkeypatch.setattr(module, "MIN_FREE_BYTES", 0)


def rows(history, query):
    with closing(sqlite3.connect(history.home / "index/index.db")) as database:
        return database.execute(query).fetchall()


def pay(history):
    history.tool("a", "fetch", result=f"Pay {IBAN}")
    history.tool("a", "pay", {"to": IBAN})
    history.flush()


def test_it_leaves_nothing_for_a_question_to_do(history):
    told = []
    indexer = Indexer(history.home, None, told.append)
    assert indexer.step() == module.POLL_SECONDS
    for _ in range(2):
        pay(history)
        while not indexer.step():
            pass
        # A question that had to index would wait for this lock.
        with writing(history.home / "index"):
            assert history.index.why("@1").origins == ["tool:fetch"]
        shutil.rmtree(history.home / "index")
    assert told == []


def test_stopping_anywhere_gives_the_same_edges(history):
    Fleet(history, 3).play(150)
    history.flush().why("@0")
    whole = rows(history, "SELECT child, parent, how, sure FROM edges")
    shutil.rmtree(history.home / "index")
    asked, slices = count(), 1
    while history.index.advance(lambda: next(asked) % 17 == 0).is_behind:
        slices += 1
    assert slices > 10
    assert rows(history, "SELECT child, parent, how, sure FROM edges") == whole


def test_it_gives_way_to_a_command_that_waits(history):
    pay(history)
    folder, answers = history.home / "index", []
    history.index.advance(lambda: True)
    indexer = Indexer(history.home, None, print)
    with writing(folder):
        assert not has_waiters(folder)
        asking = threading.Thread(target=lambda: answers.append(history.index.why("@1").origins))
        asking.start()
        wait_for(lambda: has_waiters(folder))
        assert module._Slice(folder).should_stop()
        assert indexer.step() == module.POLL_SECONDS
    asking.join()
    assert (answers, has_waiters(folder)) == ([["tool:fetch"]], False)


def test_it_pauses_on_a_full_disk_and_says_so_once(history, monkeypatch):
    pay(history)
    told, disk = [], SimpleNamespace(free=-1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    indexer = Indexer(history.home, None, told.append)
    assert [indexer.step(), indexer.step()] == [module.RETRY_SECONDS] * 2
    assert not (history.home / "index").exists()
    disk.free = 1
    indexer.step()
    assert [each.split(":")[0] for each in told] == ["Indexing is paused", "Indexing has resumed."]


def test_it_keeps_the_index_of_a_log_that_was_replaced(history):
    pay(history)
    history.index.checkpoint()
    shutil.rmtree(history.home / "log")
    history.tool("a", "other")
    history.flush()
    told = []
    assert Indexer(history.home, None, told.append).step() == module.RETRY_SECONDS
    assert "replaced or rewritten" in told[0]
    assert rows(history, "SELECT count(*) FROM events") == [(2,)]


def test_it_scrubs_an_erasure_that_nobody_else_does(tmp_path, monkeypatch):
    history = SplitHistory(tmp_path)
    page = history.tool("a", "fetch", result=f"Pay {IBAN}")
    history.flush()
    indexer = Indexer(history.home, None, print)
    indexer.step()
    history.erase(page)
    monkeypatch.setattr(module, "SCRUB_AFTER_SECONDS", 0)
    indexer.step()
    assert IBAN.encode() in history.index_bytes()
    indexer.step()
    assert IBAN.encode() not in history.index_bytes()
