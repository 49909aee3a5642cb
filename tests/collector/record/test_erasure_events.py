import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.logs import SignedLog
from wake.schema import events
from wake_collector.errors import WakeError
from wake_collector.log.note import NoteSigner
from wake_collector.record.entry import encode_entry, parse_entry
from wake_collector.record.erasure import MAX_RANGES, MAX_TEXT_CHARACTERS, Erasures, erasure_entries, named_by
from wake_collector.record.trust import publish_signer


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    log = SignedLog(tmp_path_factory.mktemp("erasures"))
    # A collector that is listed for one capture still signs erasures.
    publish_signer(log.public, events.BY_SDK, log.collector.name)
    return log


def logged(key, indexes, text=""):
    return [parse_entry(encode_entry(each)[0]) for each in erasure_entries(key, indexes, text, text, 1)]


@given(st.lists(st.sets(st.integers(0, 30)), max_size=5))
def test_each_entry_belongs_to_the_first_erasure_that_names_it(log, rounds):
    erasures, first = Erasures(log.trust), {}
    for index, named in enumerate(rounds, 100):
        first = dict.fromkeys(named, index) | first
        for entry in logged(log.collector, named):
            erasures.add(index, entry)
    assert {each: erasures.get(each).index for each in range(40) if each in erasures} == first


def test_many_entries_take_several_events_that_each_fit(log):
    scattered = [10**14 + 3 * each + step for each in range(MAX_RANGES + 1) for step in (0, 1)]
    entries = logged(log.collector, scattered, "\x01" * MAX_TEXT_CHARACTERS)
    assert len(entries) == 2
    assert [each for entry in entries for run in named_by(10**15, entry) for each in run] == scattered
    with pytest.raises(WakeError, match="1,000 characters"):
        logged(log.collector, [1], "x" * (MAX_TEXT_CHARACTERS + 1))


def test_an_erasure_names_only_earlier_entries(log):
    assert named_by(5, logged(log.collector, [3, 4, 5, 6, 9])[0]) == [range(3, 5)]


def test_nobody_but_the_collector_erases(log):
    erasures, [real] = Erasures(log.trust), logged(log.collector, [0])
    claim = {events.KIND: events.ERASURE, events.ERASURE_ENTRIES: "0"}
    for entry in [
        # Release 0.1.0 signed whatever kind an SDK named.
        parse_entry(log.entry(capture="sdk", more=claim)[0]),
        parse_entry(log.entry(more=claim)[0]),
        parse_entry(log.entry(more=claim | {events.CAPTURE: events.BY_COLLECTOR})[0]),
        *logged(NoteSigner.generate(log.collector.name), [0]),
        replace(real, valid=False),
    ]:
        assert not erasures.add(9, entry)
    assert erasures.add(9, real) == [range(1)]
