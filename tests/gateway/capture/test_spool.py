import asyncio
import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.collector import id_of, make_event
from wake.schema import events
from wake_gateway.capture.spool.records import FINISHED, SpoolError, decode_event, pack
from wake_gateway.capture.spool.spool import MAX_EVENT_BYTES, Spool

pytestmark = pytest.mark.anyio


def event(name, size=20):
    return make_event("proxy", b"x" * size, {events.EVENT_ID: name})


def take(spool):
    """What an exporter would send now, confirmed."""
    taken = []
    for shard in [*spool.adopted, spool.own]:
        while (position := shard.cursor.confirmed) < shard.end:
            batch = shard.read(position, 16)
            batch = batch if batch.end > position else shard.read(position, 1, large=True)
            spool.confirm(shard, batch.end, len(batch.bodies))
            taken += map(decode_event, batch.bodies)
    return taken


async def drain(spool):
    await spool.adopt()
    taken = take(spool)
    await spool.tidy()
    return taken + take(spool)


def kill(spool):
    """Lets go of the locks and writes nothing, as a process that dies does."""
    for shard in (spool.own, *spool.adopted):
        shard.close()


def told(taken):
    def word(each):
        if each.attributes[events.KIND] == events.GAP:
            return f"gap {each.attributes[events.GAP_REASON]} {each.attributes[events.GAP_EVENTS]}"
        return id_of(each) + "!" * each.attributes.get(events.CALL_INTERRUPTED, False)

    return [word(each) for each in taken]


async def after_a_kill(spool):
    kill(spool)
    return told(await drain(Spool(spool.folder, 1 << 20)))


def segment(spool):
    return max(spool.own.folder.glob("*.segment"))


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path / "spool", 1 << 20)


@pytest.mark.parametrize("ends", [False, True])
async def test_a_begun_event_outlives_its_segment_and_holds_no_space_but_its_own(spool, ends):
    spool.begin(event("stream", 1000))
    for _ in range(30):
        spool.put(event("short", 100_000))
        assert told(await drain(spool)) == ["short"]
    assert spool.size == sum(path.stat().st_size for path in spool.own.folder.glob("*.*")) < 1500
    assert {path.stat().st_mode & 0o077 for path in [spool.folder, *spool.folder.rglob("*")]} == {0}
    if ends:
        spool.put(event("stream"))
    assert await after_a_kill(spool) == ["stream" if ends else "stream!"]


async def test_routine_tidying_leaves_a_young_call_in_its_segment(spool):
    spool.begin(event("stream"))
    spool.put(event("done"))
    assert told(take(spool)) == ["done"]
    await spool.tidy(is_routine=True)
    assert not list(spool.own.folder.glob("*.begun"))
    spool.put(event("later"))
    assert sorted(await after_a_kill(spool)) == ["later", "stream!"]


async def test_a_tail_torn_at_any_byte_costs_at_most_the_call_s_result(spool, tmp_path):
    spool.put(event("whole"))
    spool.begin(event("torn"))
    start = spool.own.end
    spool.put(event("torn"))
    kill(spool)
    for size in range(start, spool.own.end, 9):
        copy = shutil.copytree(spool.folder, tmp_path / str(size))
        os.truncate(copy / segment(spool).relative_to(spool.folder), size)
        assert told(await drain(Spool(copy, 1 << 20)))[:2] == ["whole", "torn!"]


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("at", [0, 8, 9, 12, 14, 20, 100, 150_000])
async def test_a_damaged_record_is_counted_and_costs_no_other(spool, at, is_killed):
    spool.put(event("before"))
    start = spool.own.end
    # Nothing in a payload can pass for a record, even once the reader has lost its place.
    forged = pack(bytes(8), FINISHED, b"forged", b"body")
    spool._segment_bytes = 1 << 20
    spool.put(make_event("proxy", forged * 6000))
    spool.put(event("after"))
    data = bytearray(segment(spool).read_bytes())
    data[start + at] ^= 0x10
    segment(spool).write_bytes(data)
    taken = await after_a_kill(spool) if is_killed else told(await drain(spool))
    assert taken == ["before", "after", "gap damaged 1"]


async def test_a_full_spool_finishes_begun_calls_and_counts_all_else_even_across_a_kill(spool):
    spool.begin(event("early", 5000))
    for _ in range(200):
        spool.put(event("filler", 5000))
    spool.put(event("early", 5000))
    spool.begin(event("unsaved", 5000))
    assert spool.size <= 1 << 20
    lost = spool.lost
    expected = ["filler"] * (200 - lost) + ["early", f"gap spool_full {lost}", "gap gateway_died 1"]
    assert await after_a_kill(spool) == expected


async def test_a_write_that_the_disk_cuts_short_is_counted_and_leaves_no_debris(spool):
    spool.put(event("before"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (spool.size + 100, limits[1]))
    try:
        spool.lost = 0
        spool.own.cursor.lost = {"disk_full": 0}  # Spares the warning, whose file is under the limit too.
        spool.put(event("lost", 5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    spool.put(event("after"))
    assert await after_a_kill(spool) == ["before", "after", "gap disk_full 1"]


async def test_a_full_spool_still_takes_a_change_to_the_brake(spool):
    while not spool.lost:
        spool.put(event("filler", 5000))
    spool.put(make_event("proxy", b"x" * 5000, {events.EVENT_ID: "lift", events.KIND: events.BRAKE}))
    assert (await after_a_kill(spool))[-2:] == ["lift", "gap spool_full 1"]


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_change_to_the_brake_waits_out_a_full_disk(spool, monkeypatch, is_killed):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(spool.own, "append", no_space)
        spool.put(make_event("proxy", b"{}", {events.EVENT_ID: "lift", events.KIND: events.BRAKE}))
        await spool.tidy()
    assert (spool.waiting, spool.lost) == (1, 0)
    if not is_killed:
        await spool.tidy()
    assert await after_a_kill(spool) == ["gap gateway_died 1" if is_killed else "lift"]


async def test_a_gateway_starts_on_a_full_disk_but_not_on_a_folder_that_it_cannot_use(tmp_path, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", no_space)
        spool = Spool(tmp_path / "spool", 1 << 20)
        spool.put(event("lost"))
    spool.put(event("kept"))
    assert await after_a_kill(spool) == ["kept", "gap disk_full 1"]
    (tmp_path / "file").touch()
    with pytest.raises(SpoolError, match="can't keep a spool in"):
        Spool(tmp_path / "file", 1 << 20)


async def test_a_spool_that_is_deleted_under_a_gateway_is_counted_and_made_again(spool):
    spool.put(event("lost"))
    shutil.rmtree(spool.folder)
    assert told(await drain(spool)) == ["gap damaged 1"]
    spool.put(event("kept"))
    assert told(await drain(spool)) == ["kept"]


async def test_what_cannot_be_spooled_is_counted_without_raising(tmp_path):
    spool = Spool(tmp_path, 1 << 30)
    spool.put(event("huge", MAX_EVENT_BYTES))
    spool.put(make_event(attributes={"wake.odd": object()}))
    assert told(await drain(spool)) == ["gap unloggable 2"]


async def test_a_newer_format_is_left_alone_with_a_clear_message(spool, caplog):
    spool.put(event("theirs"))
    (spool.own.folder / "tally").write_bytes((3).to_bytes(4, "little"))
    assert await after_a_kill(spool) == []
    assert "format 3, which only a newer Wake can send" in caplog.text
    assert segment(spool).exists()


STEPS = st.sampled_from(["begin", "begin", "finish", "put", "take", "tidy", "adopt", "kill"])


@settings(max_examples=150)
@given(st.lists(st.tuples(STEPS, st.sampled_from([20, 70_000, 300_000])), max_size=30))
def test_whenever_the_gateway_dies_each_call_is_told_of_in_exactly_one_way(steps):
    async def run(folder):
        spool, under_way, expected, taken = Spool(folder, 1 << 30), [], [], []
        for number, (step, size) in enumerate([*steps, ("kill", 0)]):
            spool._segment_bytes = 50_000
            if step == "begin":
                under_way.append(str(number))
                spool.begin(event(str(number), size))
            elif step == "put" or (step == "finish" and under_way):
                expected.append(under_way.pop(0) if step == "finish" else str(number))
                spool.put(event(expected[-1], size))
            elif step == "take":
                taken += take(spool)
            elif step == "tidy" and size == 20:
                await spool.tidy(is_routine=True)
            elif step in ("tidy", "adopt"):
                await getattr(spool, step)()
            elif step == "kill":
                kill(spool)
                expected += [f"{name}!" for name in under_way]
                spool, under_way = Spool(folder, 1 << 30), []
        taken += await drain(spool)
        spool.close()
        assert sorted(told(taken)) == sorted(expected)
        assert list(folder.iterdir()) == []

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder)))
