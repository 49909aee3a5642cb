"""Parts on their way from the recorder, through the spool, to a real collector."""

import asyncio
import contextlib
import json
import shutil

import pytest
from prometheus_client import REGISTRY

from tests.gateway.capture.test_export import until
from tests.support.coding_sessions import Conversation
from tests.support.collector import Site, make_event
from wake.schema import events
from wake_gateway.capture import recorder as recording
from wake_gateway.capture.export.exporter import Exporter
from wake_gateway.capture.payloads import context_payload, object_payload
from wake_gateway.capture.spool.spool import Spool
from wake_gateway.identity.service import Identity
from wake_gateway.protocols.contexts import ModelContext

pytestmark = pytest.mark.anyio


class Gateway:
    def __init__(self, site, max_bytes=1 << 30):
        self.site, self.spool = site, Spool(site.home / "spool", max_bytes)
        self.recorder = recording.Recorder(self.spool)

    async def record(self, context, agent="coder", is_finished=True):
        payload = object_payload({"input": context_payload(ModelContext.read(context, frozenset()).divide())})
        self.recorder.record(make_event("proxy", None, {events.AGENT: agent}), payload, is_finished=is_finished)
        await asyncio.gather(*self.recorder.splitting)
        return json.loads(context)

    @contextlib.asynccontextmanager
    async def sending(self):
        identity = Identity(self.site.config)
        await identity.start()
        exporter = Exporter(self.spool, self.site.config, identity, self.recorder)
        await exporter.start()
        try:
            yield self
        finally:
            await exporter.stop()
            await identity.stop()

    async def sent(self):
        await until(lambda: not self.spool.waiting)


def logged(site):
    """Each event's input, or what stands in its place, and the gaps."""
    entries = site.entries()
    assert all(entry.valid for entry in entries)
    gaps = [each.attributes for each in entries if each.attributes[events.KIND] == events.GAP]
    payloads = [json.loads(each.payload) for each in entries if each.payload]
    return [each.get("input", each) for each in payloads], [(g[events.GAP_REASON], g[events.GAP_EVENTS]) for g in gaps]


def sent_bytes():
    return REGISTRY.get_sample_value("wake_export_sent_bytes_total")


def lose_payloads(site):
    """As when a log is begun afresh behind a running gateway."""
    site.stop()
    for name in ("log", "collector"):
        shutil.rmtree(site.home / name)
    site.start()


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


async def test_a_session_is_exported_once_even_by_a_second_gateway(site):
    conversation, before = Conversation(1), sent_bytes()
    async with Gateway(site).sending() as first:
        contexts = [await first.record(conversation.turn()) for _ in range(100)]
    between = sent_bytes()
    async with Gateway(site).sending() as second:
        contexts.append(await second.record(conversation.turn()))

    assert logged(site) == (contexts, [])
    assert between - before < 3 * len(conversation.context())
    assert sent_bytes() - between < 30_000


async def test_parts_that_the_collector_has_lost_are_sent_again(site):
    conversation = Conversation(2)
    async with Gateway(site).sending() as gateway:
        for _ in range(30):
            await gateway.record(conversation.turn())
        await gateway.sent()
        lose_payloads(site)
        context = await gateway.record(conversation.turn())

    assert logged(site) == ([context], [])


async def test_parts_that_nobody_has_are_counted_as_lost_and_the_next_turn_is_whole(site, monkeypatch):
    monkeypatch.setattr(recording, "MAX_RECENT_BYTES", 0)
    conversation = Conversation(3)
    async with Gateway(site).sending() as gateway:
        await gateway.record(conversation.turn())
        await gateway.sent()
        lose_payloads(site)
        await gateway.record(conversation.turn())
        other = await gateway.record(Conversation(4).turn(), "other")
        await gateway.sent()
        context = await gateway.record(conversation.turn())

    assert logged(site) == ([{"lost": True, "truncated": True}, other, context], [("parts_lost", 1)])


async def test_a_call_under_way_when_its_gateway_died_is_logged_whole(site):
    dead, conversation = Gateway(site), Conversation(5)
    contexts = [await dead.record(conversation.turn(), is_finished=is_finished) for is_finished in (True, False)]
    dead.spool.own.close()

    async with Gateway(site).sending() as gateway:
        await gateway.sent()

    assert logged(site) == (contexts, [])


async def test_a_flooder_whose_parts_are_dropped_leaves_no_dangling_name_and_no_silent_loss(site):
    site.stop()
    calls = []
    async with Gateway(site, 4 << 20).sending() as gateway:
        for agent, turns in (("flooder", 90), ("modest", 25)):
            conversation = Conversation(agent, result_bytes=40_000)
            for _ in range(turns):
                del conversation.messages[:-4]
                calls.append(await gateway.record(conversation.turn(), agent))
                await asyncio.sleep(0.002)
        site.start()
        await gateway.sent()

    inputs, gaps = logged(site)
    whole = [each for each in inputs if "lost" not in each]
    assert all(each in calls for each in whole)
    assert calls[-25:-15] == [each for each in whole if each in calls[-25:-15]]
    assert 0 < len(calls) - len(whole) <= sum(count for _, count in gaps)
