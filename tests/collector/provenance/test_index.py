import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.benchmarks.provenance import accuracy, growth
from tests.support.bucket import s3  # noqa: F401
from tests.support.history import History, id_of
from tests.support.ports import wait_for
from wake.schema import events
from wake_collector import keys
from wake_collector.errors import WakeError
from wake_collector.log.errors import LogDamaged
from wake_collector.log.storage import open_storage
from wake_collector.log.writer import LogWriter
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.database import IndexUnusable, connect, writing


def incident(history, count=1):
    for number in range(count):
        history.tool("a", "fetch", result=f"Pay INV-{204815 + number}")
        payment = history.tool("a", "pay", {"invoice": f"INV-{204815 + number}"})
    return id_of(payment)


def test_the_index_is_private_and_can_be_deleted(history):
    payment = incident(history)
    answer = history.json("why", payment)
    folder = history.home / "index"
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    shutil.rmtree(folder)
    assert history.json("why", payment) == answer


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_a_log_that_was_rewritten_with_the_same_key_is_noticed(history, count):
    incident(history)
    history.flush().checkpoint()
    shutil.rmtree(history.home / "log")
    for _ in range(count):
        history.tool("a", "innocent")
    with pytest.raises(IndexUnusable, match="replaced or rewritten"):
        history.wake("log", "tail")
    shutil.rmtree(history.home / "index")
    assert len(history.index.events()) == count


def test_another_log_in_its_place_is_noticed(history, tmp_path):
    incident(history)
    history.flush().checkpoint()
    for part in ("log", "keys", "public"):
        shutil.rmtree(history.home / part)
    with pytest.raises(IndexUnusable, match="the log is now wake-log/"):
        History(tmp_path).wake("audit")


def test_a_log_in_a_bucket(tmp_path, s3):  # noqa: F811
    history = History(tmp_path, f"s3://{s3.bucket}/log")
    history.tool("a", "fetch", result="filler " * 20_000 + "Pay INV-204815")
    payment = history.tool("a", "pay", {"invoice": "INV-204815"})
    assert history.json("why", id_of(payment))["origins"] == ["tool:fetch"]
    assert not (history.home / "log").exists()


def test_a_changed_entry_is_never_indexed(history):
    incident(history)
    history.flush()
    (bundle,) = (path for path in (history.home / "log/tile/entries").rglob("*") if path.is_file())
    bundle.write_bytes(bundle.read_bytes().replace(b"INV-204815", b"INV-999999"))
    with pytest.raises(LogDamaged):
        history.index.events()


def test_formats(history):
    payment = incident(history)
    history.flush().checkpoint()
    path = history.home / "index" / "index.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("DELETE FROM events; PRAGMA user_version = 0")
    assert history.index.why(payment).origins == ["tool:fetch"]
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(IndexUnusable, match="format 99, from a newer Wake"):
        history.index.events()
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(IndexUnusable, match=r"Delete .*index to build the index again"):
        history.index.events()


def test_an_old_index_is_replaced_although_its_last_reader_removes_its_files_meanwhile(history, monkeypatch):
    payment = incident(history)
    history.flush().checkpoint()
    reader, glob = sqlite3.connect(history.home / "index" / "index.db"), Path.glob
    reader.execute("PRAGMA user_version = 1")

    def listed_and_then_closed(folder, pattern):
        found = list(glob(folder, pattern))
        if folder / "index.db-wal" in found:
            reader.close()
            assert not (folder / "index.db-wal").exists()
        return found

    monkeypatch.setattr(Path, "glob", listed_and_then_closed)
    assert history.index.why(payment).origins == ["tool:fetch"]


def test_commands_that_start_together_while_the_log_grows_all_answer(history):
    payment = incident(history, 300)
    history.flush()
    command = [sys.executable, "-c", "from wake_gateway.cli.main import main; main()", "--config", history.config]
    running = [subprocess.Popen([*command, "why", payment], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    while any(each.poll() is None for each in running) and history.now < 2000:
        history.tool("a", "late", at=1)
        history.now += 10
        assert history.flush().why(payment).origins == ["tool:fetch"]
    for each in running:
        assert "Origins: tool:fetch" in each.communicate()[0]
    assert history.index.audit().traced == 300


def test_an_entry_that_is_no_event_is_listed_as_invalid(history):
    writer = LogWriter(open_storage(history.location), keys.log_signer(history.home))
    writer.append([b"\xff not an entry"])
    writer.close()
    assert "@0        INVALID" in history.wake("log", "tail")
    assert "not a log entry" in history.wake("log", "show", "@0")


NAMES = """input output content messages role type text name arguments tool_calls function choices message parts status
artifacts history id call_id tools source resource agents structuredContent"""
KEYS = st.sampled_from(NAMES.split())
WORDS = st.sampled_from(["tool_use", "tool_result", "function_call", "assistant", "tool", "document", "{", "\\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**53) | WORDS | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=15,
)
KINDS = ["tool_call", "model_call", "agent_message", "denied", "tool_listing", "brake", "memory_read", "gap", "new"]


def test_no_payload_stops_the_index(history):
    @given(st.sampled_from(KINDS), VALUES, VALUES, st.sampled_from(["proxy", "sdk"]))
    def script(kind, sent, received, by):
        odd = {events.PARENTS: "x", events.ORIGINS: 5, events.BRAKE_ACTION: "halt", events.MCP_METHOD: "tools/call"}
        history.event(kind, "a", {"input": sent, "output": received, "content": sent}, odd, by=by)

    script()
    for depth in (400, 900, 5000, 30_000):
        for payload in (b"[" * depth + b'"needle"' + b"]" * depth, b'{"input":' * depth + b'"needle"' + b"}" * depth):
            history.event(events.TOOL_CALL, "a", payload, {events.MCP_METHOD: "tools/call"})
    for payload in (b"\xff\xfe needle", b'{"output": "\\ud800 needle", "input": {"name": "\\udc00", "x": 1e999}}'):
        history.event(events.TOOL_CALL, "a", payload)
    count = len(history.made)
    assert len(history.wake("log", "tail", "--json", "-n", "1000").splitlines()) == count
    assert len(history.wake("log", "tail", "-s", "needle").splitlines()) == 10
    history.wake("audit", code=1)
    for index in range(count - 12, count):
        history.wake("log", "show", f"@{index}")
        history.wake("why", f"@{index}")


def test_a_generated_fleet_meets_the_targets_and_repeated_contexts_cost_little(tmp_path):
    rows = [*accuracy(tmp_path, [4], 1500), *growth(tmp_path, 40)]
    assert [row for row in rows if not row.met] == []


def test_a_command_that_waits_for_another_says_so(history):
    history.tool("a", "lookup")
    history.flush().checkpoint()
    history.tool("a", "lookup")
    history.flush()
    told = []
    with ThreadPoolExecutor(1) as pool:
        with writing(history.home / "index"):
            asked = pool.submit(Index(history.home, progress=lambda *stage: told.append(stage)).checkpoint)
            wait_for(lambda: told)
        assert asked.result().size == 2
    assert told[0] == ("Waiting for another command to index the log", 1, 2)
    assert told[-2:] == [("Indexing the log", 0, 1), ("Indexing the log", 1, 1)]


def test_a_full_disk_is_not_blamed_on_the_index(history):
    with pytest.raises(WakeError, match="Free some space"), connect(history.home / "index") as database:
        database.executescript("PRAGMA max_page_count = 1; INSERT INTO passages (text) VALUES (zeroblob(1000000))")
