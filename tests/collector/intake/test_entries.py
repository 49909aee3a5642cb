import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.collector import Site, make_event, request_of
from wake.schema import events
from wake_collector import keys
from wake_collector.intake.entries import EntryBuilder
from wake_collector.intake.live_trust import LiveTrust
from wake_collector.intake.otlp_json import read_json
from wake_collector.intake.otlp_protobuf import write_request
from wake_collector.intake.seen import dedup_key
from wake_collector.record.entry import parse_entry
from wake_collector.record.trust import publish_signer

SECRET = "ghp_" + "Q" * 36
NAMES = [events.EVENT_ID, events.KIND, events.CAPTURE, events.SIGNER, events.SIGNATURE, events.CERTIFICATE, events.LATE]
NAMES += [events.PAYLOAD, events.PAYLOAD_SHA256, events.SENDER, events.INVALID_REASON, f"wake.{SECRET}", "other"]
scalars = st.sampled_from([None, True, "", "sdk", SECRET]) | st.integers() | st.floats() | st.text() | st.binary()
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just(SECRET), scalars)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("notary"))


@settings(max_examples=400)
@given(st.booleans(), st.sampled_from([None, "support"]), st.dictionaries(st.sampled_from(NAMES), values, max_size=3))
def test_whatever_a_span_holds_the_log_can_tell_the_same_of_it_later(site, is_signed, sender, changes):
    event, trust = make_event("proxy" if is_signed else "sdk"), LiveTrust(site.public)
    if is_signed:
        site.signer().sign(event, time.time_ns())
    event.attributes |= changes
    batch = EntryBuilder(keys.collector_signer(site.home), trust, sender, time.time_ns()).build(
        read_json(request_of(event))
    )
    assert len(batch.events) + len(batch.dropped) == 1
    for judged in batch.events:
        entry = parse_entry(judged.entry)
        assert (trust.current.check(entry), dedup_key(entry)) == (judged.invalid, judged.dedup_key)
        assert SECRET.encode() not in judged.entry
        assert write_request([judged.event])


def test_a_bad_file_in_the_public_folder_leaves_the_trust_as_it_was(site, caplog):
    trust = LiveTrust(site.public)
    before = trust.current
    (bad := site.public / "signers" / "bad.json").write_text("{")
    trust.refresh()
    bad.unlink()
    assert (trust.current, "bad.json" in caplog.text) == (before, True)


def test_a_file_that_could_not_be_read_at_first_is_read_later_and_reported_once(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("Too many open files")

    trust = LiveTrust(public := Site(tmp_path).public)
    publish_signer(public, "proxy", gateway := "spiffe://example.org/second")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", refuse)
        trust.refresh()
        trust.refresh()
    assert len(caplog.records) == 1
    trust.refresh()
    assert trust.current.may_sign("proxy", gateway, has_svid=True)
