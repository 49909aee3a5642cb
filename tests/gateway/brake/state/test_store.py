import asyncio
import os
import shutil
import sqlite3
import stat
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict

from tests.support import brakes
from tests.support.brakes import OPERATOR, Gateway, caller, configure, eventually, lose_state, settled, tool
from tests.support.ports import wait_for
from tests.support.postgres import run_sql
from wake_collector.errors import WakeError
from wake_gateway.brake import brake
from wake_gateway.brake.control import commands
from wake_gateway.brake.state import journal, runtime, setup, sqlite
from wake_gateway.brake.state.database import StateError, StateUnavailable
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace

pytestmark = pytest.mark.anyio

BUDGET = 'id = "run"\nagents = ["billing"]\n[[budget]]\ncalls = 2'
NO_PAY = '[[flow.rules]]\nid = "no-pay"\ntools = ["pay"]\nforbid_origins = ["tool:fetch"]\n'


def lose(gateway):
    if gateway.config.state.url:
        run_sql(gateway.config.state.url, "DROP TABLE wake_orders")
    else:
        lose_state(gateway.config.home)


async def test_a_state_that_was_never_made_refuses_everything(tmp_path, url):
    (tmp_path / ".wake").mkdir()
    async with Gateway(configure(tmp_path, url=url), create=False) as gateway:
        assert await gateway.cause(tool("support")) == "uninitialized-state"
        assert "wake state reset" in gateway.brake.problems()[0]
        with pytest.raises(WakeError, match="uninitialized-state"):
            await gateway.queries.halts(OPERATOR)


async def test_a_state_lost_while_running_cuts_and_refuses_until_a_reset(start, no_old_leases):
    async with start() as gateway:
        old, stream = await gateway.halt("rogue"), gateway.open("support")
        lose(gateway)
        assert (await eventually(lambda: stream.denials))[0].causes == ("uninitialized-state",)
        with pytest.raises(StateError):
            gateway.brake.add_origin(caller("support"), "web", "tool:fetch")
        with pytest.raises(WakeError, match="never remakes"):
            setup.create(gateway.config)
        assert gateway.brake.stopped(caller("support"), None).causes == ("uninitialized-state",)

        again = await gateway.halt("rogue")
        assert not again.confirmed
        reset = await gateway.control.reset(OPERATOR, "disk replaced")
        assert f"{old.id} is gone: rogue" in reset.notes
        assert gateway.brake.problems() == []
        await gateway.restart()
        assert [await gateway.cause(tool(name)) for name in ("support", "rogue")] == [None, again.id]
        assert dict(gateway.changes())["reset"]["lost"] == [old.id]


async def test_a_sound_state_is_reset_only_by_force(start, no_old_leases):
    async with start() as gateway:
        await gateway.halt("rogue")
        setup.create(gateway.config)
        with pytest.raises(WakeError, match="sound"):
            await gateway.control.reset(OPERATOR)
        assert await gateway.cause(tool("rogue"))
        await gateway.control.reset(OPERATOR, force=True)
        await gateway.restart()
        assert await gateway.cause(tool("rogue")) is None


@pytest.mark.parametrize("name", ["orders.db", "ledger.db"])
@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: b"", lambda data: data[: len(data) // 2]])
@pytest.mark.parametrize("running", [True, False])
async def test_a_damaged_file_refuses_everything_and_is_kept_aside(tmp_path, name, damage, running):
    config = configure(tmp_path)
    async with Gateway(config) as gateway:
        await gateway.halt("rogue")
        await gateway.brake.journal.settle()
        path = config.home / "state" / name
        if not running:
            await gateway.__aexit__()
        path.write_bytes(damaged := damage(path.read_bytes()))
        if not running:
            await gateway.__aenter__()
        await eventually(gateway.brake.problems)
        assert await gateway.cause(tool("support")) == "unreadable-state"
        kept = (await gateway.control.reset(OPERATOR)).notes[-1].rpartition(" ")[2]
        assert (Path(kept) / name).read_bytes() == damaged
        assert await gateway.cause(tool("support")) is None


async def test_an_older_copy_put_back_under_a_running_gateway_is_refused(tmp_path):
    async with Gateway(configure(tmp_path)) as gateway:
        path = gateway.config.home / "state" / "orders.db"
        older = path.read_bytes()
        await gateway.halt("rogue")
        await gateway.restart()
        path.with_name("copy").write_bytes(older)
        path.with_name("copy").replace(path)
        await eventually(lambda: "back in time" in "".join(gateway.brake.problems()))


@pytest.mark.parametrize("calls", [1, 200])
async def test_a_journal_removed_after_a_kill_refills_no_budget(tmp_path, monkeypatch, calls):
    monkeypatch.setattr(sqlite, "CHECKPOINT_BYTES", 100_000)
    async with Gateway(configure(tmp_path / "live")) as gateway:
        await gateway.charter(BUDGET + "000")
        for _ in range(calls):
            await gateway.cause(tool("billing"))
        await gateway.brake.journal.settle()
        for task in gateway.brake._background._tasks:
            task.cancel()
        gateway.brake.store.maintain()
        await gateway.cause(tool("billing"))
        for name in ("killed", "pruned", "inspected"):
            shutil.copytree(tmp_path / "live", tmp_path / name, ignore=shutil.ignore_patterns("*-shm"))
    (tmp_path / "pruned/.wake/state/ledger.db-wal").unlink()
    async with Gateway(configure(tmp_path / "pruned"), create=False) as gateway:
        assert await gateway.cause(tool("billing")) == "unreadable-state"
        assert "ledger.db-wal" in gateway.brake.problems()[0]

    # Any other SQLite client folds the journal in and removes it, which loses nothing.
    with closing(sqlite3.connect(tmp_path / "inspected/.wake/state/ledger.db")) as database:
        database.execute("SELECT * FROM wake_counts")
    assert not (tmp_path / "inspected/.wake/state/ledger.db-wal").exists()
    for name in ("killed", "inspected"):
        async with Gateway(configure(tmp_path / name)) as gateway:
            assert (await gateway.queries.charters(OPERATOR))[0].used == [calls + 1]


async def test_a_newer_format_is_refused(tmp_path):
    gateway = Gateway(configure(tmp_path))
    with closing(sqlite3.connect(tmp_path / ".wake/state/orders.db", autocommit=True)) as database:
        database.execute("UPDATE wake_state SET format = format + 1")
    async with gateway:
        assert "upgrade Wake" in gateway.brake.problems()[0]


async def test_sqlite_is_private_and_serves_one_gateway(tmp_path):
    async with Gateway(configure(tmp_path)) as gateway:
        await gateway.halt("rogue")
        assert {stat.S_IMODE(path.stat().st_mode) for path in gateway.config.home.rglob("*")} == {0o600, 0o700}
        with pytest.raises(WakeError, match="need PostgreSQL"):
            await Gateway(gateway.config).__aenter__()


async def test_on_sqlite_a_call_never_suspends_and_the_journal_stays_small(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "CHECKPOINT_BYTES", 100_000)
    async with Gateway(configure(tmp_path, NO_PAY)) as gateway:
        await gateway.charter(BUDGET + '000\n[[done]]\ntools = ["refund"]')
        for _ in range(1000):
            with pytest.raises(StopIteration):
                brakes.admit(gateway.brake, [tool("billing", "pay")]).send(None)
        await eventually(lambda: (tmp_path / ".wake/state/ledger.db-wal").stat().st_size < 100_000)
        await gateway.restart()
        assert (await gateway.queries.charters(OPERATOR))[0].used == [1000]


async def test_a_halt_that_cannot_be_stored_holds_and_is_stored_later(start, monkeypatch):
    def full(*_):
        raise StateUnavailable("the disk is full")

    async with start() as gateway:
        stream = gateway.open("rogue")
        monkeypatch.setattr(gateway.brake.store, "change", full)
        halt, mistake = await gateway.halt("rogue"), await gateway.halt("support")
        assert (halt.confirmed, halt.cut, len(stream.denials)) == (False, 1, 1)
        assert "the disk is full" in halt.unconfirmed[0]
        await gateway.control.lift(OPERATOR, mistake.id)
        monkeypatch.undo()
        await eventually(lambda: not gateway.brake.problems())
        await gateway.restart()
        assert [await gateway.cause(tool(name)) for name in ("rogue", "support")] == [halt.id, None]


@pytest.mark.parametrize("has_room", [True, False])
async def test_a_stopping_gateway_stores_the_halt_that_it_holds_or_says_so(start, monkeypatch, caplog, has_room):
    def full(*_):
        raise StateUnavailable("the disk is full")

    monkeypatch.setattr(brake, "SAVE_SECONDS", 600)
    async with start() as gateway:
        await asyncio.sleep(0)
        monkeypatch.setattr(gateway.brake.store, "change", full)
        halt = await gateway.halt("rogue")
        assert "the disk is full" in gateway.changes()[-1][1]["unconfirmed"][0]
        if has_room:
            monkeypatch.undo()
        await gateway.restart()
        assert await gateway.cause(tool("rogue")) == (halt.id if has_room else None)
        assert (f"{halt.id} on rogue was never stored" in caplog.text) != has_room


async def test_a_fault_in_confirming_leaves_the_halt_standing_told_of_and_logged(start, monkeypatch):
    monkeypatch.setattr(commands, "confirm_replicas", None)
    async with start() as gateway:
        halt = await gateway.halt("rogue")
        assert (halt.confirmed, await gateway.cause(tool("rogue"))) == (False, halt.id)
        assert [(action, told["unconfirmed"]) for action, told in gateway.changes()] == [("halt", halt.unconfirmed)]


async def test_a_budget_that_cannot_be_written_refuses_the_call(start, monkeypatch):
    def full(*_):
        raise StateUnavailable("the disk is full")

    async with start() as gateway:
        await gateway.charter(BUDGET)
        monkeypatch.setattr(gateway.brake.store.runtime, "spend", full)
        assert [await gateway.cause(tool(name)) for name in ("billing", "support")] == ["unreadable-state", None]


async def test_a_full_disk_stops_only_content_that_a_rule_forbids(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise StateUnavailable(f"the disk of {tmp_path} is full")

    async with Gateway(configure(tmp_path, NO_PAY)) as gateway:
        monkeypatch.setattr(gateway.brake.store.runtime, "put", full)
        await gateway.cause(tool("billing"))
        await gateway.read("billing", "lookup")
        for _ in range(3):
            with pytest.raises(StateError, match=r"^the brake's state can't be written$"):
                await gateway.read("billing", "fetch")
        assert 1 <= caplog.text.count(f"Wake stopped a call: the disk of {tmp_path} is full") < 3
        assert [each.agent for each in await gateway.queries.agents(OPERATOR)] == ["billing"]
        assert [each.origin for each in await gateway.queries.origins(OPERATOR, "billing")] == ["tool:lookup"]
        monkeypatch.undo()
        await gateway.restart()
        assert [each.origin for each in await gateway.queries.origins(OPERATOR)] == ["tool:lookup"]
        assert [each.agent for each in await gateway.queries.agents(OPERATOR)] == ["billing"]


async def test_a_new_rule_makes_content_wait_for_an_origin_that_is_still_unsaved(tmp_path, monkeypatch):
    async with Gateway(configure(tmp_path)) as gateway:
        monkeypatch.setattr(gateway.brake.store.runtime, "put", mock.Mock(side_effect=StateUnavailable("full")))
        await gateway.read("billing", "fetch")
        gateway.brake.reload(configure(tmp_path, NO_PAY))
        assert await gateway.cause(tool("billing", "pay")) == "policy:no-pay"
        with pytest.raises(StateError):
            await gateway.read("billing", "fetch")


async def test_a_change_whose_gateway_died_before_logging_it_is_logged_later(start, monkeypatch):
    async with start() as gateway:
        monkeypatch.setattr(gateway.brake.journal, "close", lambda *_: None)
        monkeypatch.setattr(journal, "ORPHANED_SECONDS", 0)
        halt = await gateway.halt("rogue")
        await gateway.restart()
        await gateway.restart()
        assert [event.attributes["wake.brake.id"] for event in gateway.events] == [halt.id]


async def test_a_proof_is_claimed_once_and_a_continuation_is_remembered(start):
    async with start() as gateway:
        claims = await asyncio.gather(*(gateway.brake.claim_proof("p", time.time() + 600) for _ in range(20)))
        assert claims.count(True) == 1
        await settled(gateway.brake.remember(caller("support"), [], [("task", b"\0link")]))
        await gateway.restart()
        assert not await gateway.brake.claim_proof("p", time.time() + 600)
        assert await gateway.brake.recall(["task", "other"]) == {"task": b"\0link"}


async def test_a_sweep_drops_the_expired_the_oldest_and_the_ended(start, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_STORED_ROWS", 2)
    async with start() as gateway:
        store, now = gateway.brake.store, time.time()
        for _ in range(2):
            await gateway.charter(BUDGET, replace=True)
            await gateway.cause(tool("billing"))
        for namespace in (Namespace.CONTINUATIONS, Namespace.PROOFS):
            store.runtime.put([ExpiringRow(namespace, str(age), b"", now + age) for age in (-100, 100, 200, 300)])
        await gateway.brake.replica.sweep_store()
        sql = "SELECT space, count(*) FROM wake_marks WHERE space IN ('links', 'proofs') GROUP BY space ORDER BY space"
        assert store.databases["wake_marks"].read(sql) == [("links", 2), ("proofs", 3)]
        assert list(store.runtime.counts([1, 2])) == [(2, "budget 0")]


@pytest.mark.parametrize("command", [setup.move, setup.create])
async def test_a_move_to_postgresql_keeps_everything(tmp_path, postgres, command):
    url = postgres.database()
    async with Gateway(configure(tmp_path, NO_PAY)) as gateway:
        halt = await gateway.halt("rogue")
        await gateway.charter(BUDGET)
        await gateway.cause(tool("billing"))
        await gateway.read("reader", "fetch")
        with pytest.raises(WakeError, match="Stop it first"):
            command(configure(tmp_path, NO_PAY, url))
    async with Gateway(configure(tmp_path, NO_PAY, url), create=False) as gateway:
        assert "wake state move" in gateway.brake.problems()[0]
        with pytest.raises(WakeError, match="still in SQLite"):
            await gateway.control.reset(OPERATOR)
        command(gateway.config)
        await gateway.brake.replica.catch_up()
        assert await gateway.cause(tool("rogue")) == halt.id
        assert await gateway.cause(tool("reader", "pay")) == "policy:no-pay"
        assert [await gateway.why(tool("billing")) for _ in range(2)] == [None, "budget"]
    async with Gateway(configure(tmp_path), create=False) as left_behind:
        assert await left_behind.cause(tool("rogue")) == "uninitialized-state"


async def test_a_move_never_writes_over_a_state(tmp_path, postgres):
    url = postgres.database()
    setup.create(configure(tmp_path / "first", url=url))
    async with Gateway(configure(tmp_path)) as gateway:
        await gateway.halt("rogue")
    for command in (setup.move, setup.create):
        with pytest.raises(WakeError, match="already holds a state"):
            command(configure(tmp_path, url=url))


async def test_a_replica_whose_file_lost_its_database_is_not_led_to_part_from_the_rest(tmp_path, postgres):
    setup.create(configure(tmp_path, url=postgres.database()))
    with pytest.raises(WakeError, match=r"put \[state\] url back"):
        setup.create(configure(tmp_path))
    async with Gateway(configure(tmp_path), create=False) as gateway:
        assert "It is in PostgreSQL" in gateway.brake.problems()[0]
        with pytest.raises(WakeError, match="not lost"):
            await gateway.control.reset(OPERATOR)
        assert await gateway.cause(tool("support")) == "uninitialized-state"


def test_a_second_move_says_that_there_is_nothing_to_move(tmp_path, postgres):
    setup.create(configure(tmp_path))
    setup.move(config := configure(tmp_path, url=postgres.database()))
    with pytest.raises(WakeError, match="in PostgreSQL already"):
        setup.move(config)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("@/%:?#$"), min_size=1))
def test_a_password_in_a_variable_may_hold_any_character(password):
    with mock.patch.dict(os.environ, PASSWORD=password, PLACE="db.invalid:5/brake"):
        parts = conninfo_to_dict(setup._expanded("postgresql://wake:${PASSWORD}@${PLACE}", Path()))
    assert parts == {"user": "wake", "password": password, "host": "db.invalid", "port": "5", "dbname": "brake"}


@pytest.mark.parametrize(("password", "advice"), [("hunter2%zz", "%25"), ("a@hunter2", "%40"), ("a/hunter2", "%2F")])
def test_a_bad_url_is_refused_without_its_password(tmp_path, password, advice):
    with pytest.raises(WakeError, match=advice) as refused:
        setup.open_store(configure(tmp_path, url=f"postgresql://wake:{password}@127.0.0.1:1/wake"))
    assert "hunter2" not in str(refused.value)


async def test_the_state_is_not_given_up_while_a_thread_still_writes_to_it(tmp_path):
    setup.create(config := configure(tmp_path))
    store, began, steps = setup.open_store(config), threading.Event(), []

    def write():
        began.set()
        wait_for(lambda: store._is_closed, "the state to begin closing")
        store.runtime.claim("late", time.time() + 60)
        steps.append("written")

    store.lock()
    writing = store.run_background(write)
    began.wait()
    store.close()
    steps.append("closed")
    await writing

    assert steps == ["written", "closed"]
