import asyncio
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.brakes import OPERATOR, Gateway, caller, configure, eventually, tool
from tests.support.ports import PATIENCE
from wake_gateway.brake import precedence
from wake_gateway.brake.precedence import CALLS_PER_TURN, Precedence
from wake_gateway.brake.state.store import BACKGROUND_THREADS

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(precedence, "MAX_HOLD_SECONDS", 600)
    monkeypatch.setattr(precedence, "SHORT_TURNS_SECONDS", 600)


@pytest.fixture
def may_query():
    (event := threading.Event()).set()
    return event


def calls(gate, count, started):
    async def call(number):
        await gate.turn()
        started.append(number)

    return [asyncio.create_task(call(number)) for number in range(count)]


async def test_calls_wait_for_control_work_and_then_start_in_order_a_few_a_turn(may_query):
    gate, started = Precedence(may_query), []
    with gate.hold_calls():
        waiting = calls(gate, 20, started)
        with gate.hold_calls():
            await asyncio.sleep(0)
        for _ in range(50):
            await asyncio.sleep(0)
        assert (started, may_query.is_set()) == ([], False)
    while len(started) < 20:
        before = len(started)
        await asyncio.sleep(0)
        assert len(started) - before <= CALLS_PER_TURN
    await asyncio.gather(*waiting)
    assert (started, may_query.is_set()) == (list(range(20)), True)


async def test_a_slow_store_holds_calls_only_so_long(monkeypatch, may_query):
    monkeypatch.setattr(precedence, "MAX_HOLD_SECONDS", 0.01)
    gate, started = Precedence(may_query), []
    with gate.hold_calls():
        await asyncio.wait_for(asyncio.gather(*calls(gate, 5, started)), 30)
    assert len(started) == 5


async def test_a_cancelled_call_holds_no_other(may_query):
    gate, started = Precedence(may_query), []
    gate.note_connection()
    first, *others = calls(gate, 5, started)
    await asyncio.sleep(0)
    first.cancel()
    await asyncio.wait_for(asyncio.gather(*others), 30)
    assert started == [1, 2, 3, 4]


async def test_each_operators_handshake_holds_calls_but_strangers_get_one_hold_between_them(monkeypatch, may_query):
    monkeypatch.setattr(precedence, "STRANGERS_EVERY_SECONDS", 600)
    gate = Precedence(may_query)
    for _ in range(3):
        gate.note_connection()
        assert not may_query.is_set()
        gate.note_operator()
        await asyncio.sleep(0)
        assert may_query.is_set()

    gate.note_connection()
    await gate.turn()
    gate.note_connection()
    assert may_query.is_set()


@pytest.mark.parametrize(("cpu_seconds", "load", "holds"), [(0.4, 1.5, False), (0.6, 1.5, True), (0.1, 2, True)])
async def test_calls_are_held_only_when_the_gateway_or_its_machine_is_busy(
    monkeypatch, may_query, cpu_seconds, load, holds
):
    monkeypatch.setattr(precedence, "os", SimpleNamespace(getloadavg=lambda: (load, 0, 0), cpu_count=lambda: 2))
    monkeypatch.setattr(precedence, "monotonic", lambda: 0)
    monkeypatch.setattr(precedence, "process_time", lambda: 0)
    gate, started = Precedence(may_query), []
    monkeypatch.setattr(precedence, "monotonic", lambda: 1)
    monkeypatch.setattr(precedence, "process_time", lambda: cpu_seconds)

    gate.measure_load()
    gate.note_connection()
    with gate.hold_calls():
        waiting = calls(gate, 1, started)
        for _ in range(10):
            await asyncio.sleep(0)
        assert (started, may_query.is_set()) == (([], False) if holds else ([0], True))
    await asyncio.gather(*waiting)


async def test_a_replica_follows_the_store_though_the_machines_load_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(precedence, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(precedence.os, "getloadavg", failing := mock.Mock(side_effect=OSError))
    async with Gateway(configure(tmp_path)):
        await eventually(lambda: failing.call_count > 1)


async def test_it_turns_itself_off(monkeypatch, may_query):
    monkeypatch.setattr(precedence, "SHORT_TURNS_SECONDS", 0)
    gate = Precedence(may_query)
    gate.note_connection()
    await gate.turn()
    await gate.turn()
    assert not gate.is_on


async def test_a_halt_and_its_lift_wait_behind_no_calls_queries(tmp_path, postgres):
    async with Gateway(configure(tmp_path, url=postgres.database())) as gateway:
        assert await gateway.cause(tool("support")) is None
        gateway.brake.screen(caller("support/helper"), None)
        release, store = threading.Event(), gateway.brake.store
        queries = [store.run_background(release.wait) for _ in range(BACKGROUND_THREADS)]
        try:
            async with asyncio.timeout(PATIENCE):
                halt = await gateway.halt("support/helpr", "stranger")
                assert halt.confirmed
                assert (await gateway.control.lift(OPERATOR, halt.id)).confirmed
        finally:
            release.set()
        await asyncio.gather(*queries)
