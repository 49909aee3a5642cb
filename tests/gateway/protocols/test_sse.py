import itertools

from hypothesis import given
from hypothesis import strategies as st

from wake_gateway.protocols.sse import SseSplitter

values = st.binary(max_size=12).map(lambda value: value.replace(b"\r", b"").replace(b"\n", b""))
events = st.lists(st.tuples(values, st.lists(values, min_size=1, max_size=3)), max_size=5)


def split(stream, cuts):
    splitter = SseSplitter()
    edges = sorted({0, len(stream), *(cut % (len(stream) + 1) for cut in cuts)})
    return [event for start, end in itertools.pairwise(edges) for event in splitter.feed(stream[start:end])], splitter


@given(events, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0)), st.booleans())
def test_events_come_whole_and_at_once_wherever_the_stream_is_split(given_events, end, cuts, has_mark):
    blocks = [[b"event: " + name, b": note", *(b"data: " + line for line in data), b""] for name, data in given_events]
    stream = b"\xef\xbb\xbf" * (has_mark and bool(blocks)) + b"".join(line + end for block in blocks for line in block)

    found, splitter = split(stream, cuts)

    assert [(each.name, each.data) for each in found if each.raw != b"\n"] == [
        (name, b"\n".join(data)) for name, data in given_events
    ]
    assert (b"".join(each.raw for each in found), splitter.rest()) == (stream, [])


@given(
    st.lists(st.sampled_from([b"\r", b"\n", b"data:", b" x", b":", b"id:1"])).map(b"".join), st.lists(st.integers(0))
)
def test_no_byte_is_lost_and_splitting_changes_no_data(stream, cuts):
    def all_of(found, splitter):
        return found + splitter.rest()

    found, whole = all_of(*split(stream, cuts)), all_of(*split(stream, []))

    assert b"".join(each.raw for each in found) == stream
    assert [(each.data, each.id) for each in found if each.data] == [
        (each.data, each.id) for each in whole if each.data
    ]
