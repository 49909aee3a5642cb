import asyncio
import itertools
import time
from contextlib import AsyncExitStack

import pytest

from tests.support import brakes
from tests.support.brakes import OPERATOR, Gateway, caller, configure, eventually, settled, tool
from tests.support.postgres import Link, run_sql
from wake_gateway.brake.state import setup
from wake_gateway.brake.state.store import Store

pytestmark = pytest.mark.anyio

NO_PAY = '[[flow.rules]]\nid = "no-pay"\ntools = ["pay"]\nforbid_origins = ["tool:fetch"]\n'


@pytest.fixture
def url(postgres):
    return postgres.database()


@pytest.fixture
async def replicas(tmp_path, url):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Gateway(configure(tmp_path / name, NO_PAY, url))) for name in "abc"]


async def test_a_halt_returns_once_every_replica_has_cut(replicas):
    streams = [gateway.open("rogue") for gateway in replicas for _ in range(2)]
    halt = await replicas[0].halt("rogue")
    assert all(stream.denials for stream in streams)
    assert [gateway.brake.stopped(caller("rogue"), None).causes for gateway in replicas] == [(halt.id,)] * 3
    assert (halt.confirmed, halt.cut) == (True, 6)
    assert [(each.state, each.cut) for each in halt.replicas] == [("confirmed", 2)] * 3
    lift = await replicas[1].control.lift(OPERATOR, halt.id)
    assert (lift.cut, lift.cuts, [each.cut for each in lift.replicas]) == (0, [], [0] * 3)
    assert [await gateway.cause(tool("rogue")) for gateway in replicas] == [None] * 3


async def test_a_halt_waits_for_no_renewal_and_extends_no_lease(replicas, url):
    async def hold_renewals(replica):
        async with replica._polling:
            replica._renewal_due = time.monotonic() + 600
        return replica.trusted_until

    trusted = [await hold_renewals(each.brake.replica) for each in replicas]
    leases = run_sql(url, sql := "SELECT id, until FROM wake_replicas ORDER BY id")
    await eventually(
        lambda: len(run_sql(url, "SELECT pid FROM pg_stat_activity WHERE state = 'idle' AND query ~ '^LISTEN'")) >= 3
    )
    assert [each.state for each in (await replicas[0].halt("rogue")).replicas] == ["confirmed"] * 3
    assert (run_sql(url, sql), [each.brake.replica.trusted_until for each in replicas]) == (leases, trusted)


async def test_polling_carries_a_halt_that_no_notify_does(replicas, monkeypatch):
    monkeypatch.setattr(replicas[0].brake.store, "change_notification", ())
    assert [each.state for each in (await replicas[0].halt("rogue")).replicas] == ["confirmed"] * 3


async def test_a_budget_and_done_are_exact_across_replicas(replicas):
    budgets = '[[budget]]\ncalls = 10\n[[budget]]\ntools = ["refund"]\ncalls = 50\n[[done]]\ntools = ["close"]'
    await replicas[0].charter('id = "run"\nagents = ["billing"]\n' + budgets)
    whys = await asyncio.gather(*(replicas[number % 3].why(tool("billing", "refund")) for number in range(200)))
    assert (whys.count(None), whys.count("budget")) == (10, 190)
    await replicas[1].record_success(tool("billing", "close"))
    assert await replicas[2].why(tool("billing")) == "done"


async def test_a_halt_that_lands_while_the_budget_is_asked_refuses_and_refunds(replicas, monkeypatch):
    first, second, _ = replicas
    await first.charter('id = "run"\nagents = ["billing"]\n[[budget]]\ncalls = 1')
    spend, loop = first.brake.store.runtime.spend, asyncio.get_running_loop()

    def slowly(amounts):
        asyncio.run_coroutine_threadsafe(second.halt("billing"), loop).result()
        return spend(amounts)

    monkeypatch.setattr(first.brake.store.runtime, "spend", slowly)
    assert (await first.cause(tool("billing"))).startswith("halt-")
    assert (await first.queries.charters(OPERATOR))[0].used == [0]


async def test_an_origin_counts_on_the_next_call_through_another_replica(replicas):
    first, second, third = replicas
    assert await third.cause(tool("billing", "pay")) is None
    await first.read("reader", "fetch")
    await second.send("reader", "billing")
    assert await third.cause(tool("billing", "pay")) == "policy:no-pay"
    await third.control.clear_origins(OPERATOR, "reader")
    assert await second.cause(tool("reader", "pay")) is None
    await first.read("reader", "fetch")
    assert await second.cause(tool("reader", "pay")) == "policy:no-pay"


@pytest.mark.parametrize(("peers", "entered"), [(20, 22), (254, 256), (300, 256)])
async def test_a_reply_passes_on_origins_up_to_their_limit_and_forbidden_ones_past_it(replicas, peers, entered):
    first, second, _ = replicas
    asker = caller("asker", 'the "planner"\n', subject="user-1")
    await first.read(asker, "own")
    for number in range(peers):
        await first.read("service", f"doc\n{number}")
    await first.brake.origins.flush()
    await second.hear(asker, "service")
    for holder in ("asker", 'the "planner"\n'):
        origins = [each.origin for each in await first.queries.origins(OPERATOR, holder)]
        assert (len(origins), "*" in origins) == (entered, False)
    assert await first.cause(tool("asker", "pay")) is None
    await first.read("service", "fetch")
    await second.hear(asker, "service")
    assert await first.cause(tool("asker", "pay")) == "policy:no-pay"


async def test_a_message_that_brings_nothing_new_writes_nothing(replicas, url):
    first, second, _ = replicas
    await first.read("service", "fetch")
    await first.hear("asker", "service")
    written = run_sql(url, sql := "SELECT xmin::text, xmax::text FROM wake_marks WHERE space = 'origins' ORDER BY ctid")
    await second.hear("asker", "service")
    assert (len(written), run_sql(url, sql)) == (3, written)


async def test_messages_that_cross_on_many_replicas_all_pass_on_their_origins(replicas):
    names = [f"agent-{number}" for number in range(6)]
    for name in names:
        for number in range(30):
            await replicas[0].read(name, f"{name}-{number}")
    await replicas[0].brake.origins.flush()
    pairs = enumerate(itertools.permutations(names, 2))
    await asyncio.gather(*(replicas[turn % 3].hear(caller(*pair), names[turn % 6]) for turn, pair in pairs))
    await asyncio.gather(*(replicas[turn % 3].send(name, names[0]) for turn, name in enumerate(names)))
    assert len(await replicas[1].queries.origins(OPERATOR, names[0])) >= 6 * 30 + 6


async def test_a_halts_text_stays_text(tmp_path, url):
    reason = "it's 100% wrong? \\'; DROP TABLE wake_orders; --"
    async with Gateway(configure(tmp_path, url=url)) as gateway:
        await gateway.halt("o'neil?%s", reason=reason)
        await gateway.restart()
        [halt] = await gateway.queries.halts(OPERATOR)
        assert (halt.agents, halt.reason) == (("o'neil?%s",), reason)


async def test_a_subject_that_called_one_replica_is_an_agent_on_all(replicas):
    first, second, _ = replicas
    await first.cause(tool("planner"))
    await eventually(lambda: second.brake.agents.knows("planner"))
    await second.read(caller("scout", subject="planner"), "fetch")
    assert await first.cause(tool("planner", "pay")) == "policy:no-pay"


async def test_newcomers_are_announced_by_name_and_to_their_own_fleet_alone(replicas, tmp_path, postgres, monkeypatch):
    first, second, _ = replicas
    monkeypatch.setattr(second.brake.agents, "stored", lambda *_: [])
    async with Gateway(configure(tmp_path / "other", url=postgres.database())) as other:
        turns = itertools.count()

        async def is_heard():
            for gateway, name in ((other, "stranger"), (first, "ours")):
                await gateway.cause(tool(f"{name}-{next(turns)}"))
                await gateway.brake.agents.save_new()
            return len(second.brake.agents.names()) > 3

        await eventually(is_heard)
    assert {name.partition("-")[0] for name in second.brake.agents.names()} == {"ours"}


async def test_proofs_and_links_are_shared(replicas):
    claims = await asyncio.gather(*(each.brake.claim_proof("p", time.time() + 600) for each in replicas * 5))
    assert claims.count(True) == 1
    await settled(replicas[0].brake.remember(caller("support"), [], [("task", b"link")]))
    assert await replicas[1].brake.recall(["task", "other"]) == {"task": b"link"}


async def test_what_an_outage_kept_from_the_store_is_written_after_it(replicas, postgres):
    first, second, _ = replicas
    await asyncio.to_thread(postgres.stop)
    try:
        await settled(first.brake.remember(caller("support"), ["task 1"], [("early", b"1")]))
    finally:
        await asyncio.to_thread(postgres.start)

    assert await eventually(lambda: second.brake.recall(["early"])) == {"early": b"1"}
    assert await second.brake.first_foreign(caller("research"), ["task 1"]) == "task 1"


async def test_of_agents_that_race_on_replicas_for_an_unseen_id_at_most_one_gets_it(replicas):
    for turn in range(10):
        asks = (
            each.brake.first_foreign(caller(f"agent{place}"), [f"id {turn}"]) for place, each in enumerate(replicas)
        )
        assert (await asyncio.gather(*asks)).count(None) <= 1


async def test_a_call_that_no_budget_or_rule_concerns_waits_for_no_round_trip(tmp_path, postgres, url):
    with Link(postgres, url) as link:
        async with Gateway(configure(tmp_path, NO_PAY, link.url)) as gateway:
            await gateway.halt("rogue")
            await gateway.charter('id = "run"\nagents = ["billing"]\n[[budget]]\ntools = ["refund"]\ncalls = 1')
            link.broken = True
            with pytest.raises(StopIteration) as answered:
                brakes.admit(gateway.brake, [tool("billing")]).send(None)
            assert answered.value.value.denial is None
            assert gateway.brake.add_origin(caller("billing"), "crm", "tool:lookup") is None
            link.broken = False
            assert [each.origin for each in await gateway.queries.origins(OPERATOR)] == ["tool:lookup"]


async def test_a_replica_cut_off_stops_before_a_halt_is_confirmed_without_it(tmp_path, postgres, url):
    setup.create(configure(tmp_path / "far", url=url))
    with Link(postgres, url) as link:
        far = Gateway(configure(tmp_path / "far", url=link.url, lease="1s"))
        async with Gateway(configure(tmp_path / "near", url=url)) as near, far:
            await eventually(far.brake.replica.is_trusted)
            stream, link.broken = far.open("support"), True
            halt = await near.halt("rogue")
            assert halt.confirmed
            assert sorted(each.state for each in halt.replicas) == ["confirmed", "lost its lease"]
            assert await far.cause(tool("support")) == "unreadable-state"
            assert stream.denials[0].causes == ("unreadable-state",)
            link.broken = False

            async def has_the_halt():
                cause = await far.cause(tool("rogue"))
                assert cause is not None
                return cause == halt.id

            await eventually(has_the_halt)


async def test_replicas_ride_out_a_database_restart(replicas, postgres):
    await replicas[0].charter('id = "run"\nagents = ["billing"]\n[[budget]]\ncalls = 1')
    stream = replicas[1].open("support")
    await asyncio.to_thread(postgres.stop)
    try:
        assert [await replicas[1].cause(tool(name)) for name in ("billing", "support")] == ["unreadable-state", None]
        held = await replicas[0].halt("rogue")
        assert (held.confirmed, await replicas[0].cause(tool("rogue"))) == (False, held.id)
    finally:
        await asyncio.to_thread(postgres.start)
    assert [await each.why(tool("billing")) for each in replicas] == [None, "budget", "budget"]
    await eventually(lambda: replicas[2].brake.stopped(caller("rogue"), None))
    assert stream.denials == []


async def test_a_state_remade_by_a_newcomer_is_refused_until_a_reset(replicas, url, tmp_path, no_old_leases):
    await replicas[0].halt("rogue")
    schema = url.rpartition("%3D")[2]
    await asyncio.to_thread(run_sql, url, f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
    setup.create(configure(tmp_path / "new", url=url))
    await eventually(lambda: all("replaced" in "".join(each.brake.problems()) for each in replicas))
    await replicas[0].control.reset(OPERATOR)
    await eventually(lambda: not any(each.brake.problems() for each in replicas[1:]))


async def test_a_state_that_takes_longer_than_a_lease_to_load_is_still_loaded(tmp_path, url, monkeypatch):
    async with Gateway(configure(tmp_path, url=url)) as first:
        halt = await first.halt("rogue")
        since = Store.since
        monkeypatch.setattr(Store, "since", lambda store, known: time.sleep(not known.epoch) or since(store, known))
        async with Gateway(configure(tmp_path, url=url, lease="1s")) as second:
            await eventually(lambda: second.brake.stopped(caller("rogue"), None).causes == (halt.id,))


async def test_a_stalled_replica_cuts_before_its_timers_have_run(tmp_path, url):
    async with Gateway(configure(tmp_path, url=url, lease="1s")) as gateway:
        await eventually(gateway.brake.replica.is_trusted)
        stream = gateway.open("support")
        time.sleep(1)
        gateway.brake.check_lease()
        assert stream.denials[0].causes == ("unreadable-state",)
