import itertools

from hypothesis import given
from hypothesis import strategies as st

from tests.support.wire import request
from wake_gateway.proxy import incoming
from wake_gateway.proxy.incoming import RequestReader

MIB = 1 << 20


@given(st.lists(st.binary(max_size=60), min_size=1, max_size=4), st.lists(st.integers(0)))
def test_pipelined_bodies_come_apart_wherever_the_bytes_are_split(bodies, cuts):
    data, reader = b"".join(request("/", body) for body in bodies), RequestReader()

    for start, end in itertools.pairwise(sorted({0, len(data), *(cut % len(data) for cut in cuts)})):
        reader.feed(data[start:end])

    assert [(each.is_complete, each.take_body()) for each in reader.queue] == [(True, body) for body in bodies]


def test_large_bodies_share_one_allowance_and_small_ones_need_none(monkeypatch):
    def arrive(size):
        reader = RequestReader()
        reader.feed(request("/", b" " * size)[:-1])
        return reader.queue[0]

    monkeypatch.setattr(incoming, "MAX_ARRIVING_BYTES", 5 * MIB)
    first, second, third, small = arrive(2 * MIB), arrive(2 * MIB), arrive(2 * MIB), arrive(1000)

    assert (first.fault, second.fault, third.fault.problem.status, small.fault) == (None, None, 503, None)
    first.take_body()
    assert arrive(2 * MIB).fault is None
