"""The guard is a function of addresses, so nothing here opens a socket."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake_gateway.core.egress import is_listed, why_out_of_reach
from wake_gateway.core.routes import Site


@given(
    st.one_of(*(st.ip_addresses(network=net) for net in ("127.0.0.0/8", "169.254.0.0/16", "0.0.0.0/8", "224.0.0.0/4")))
)
def test_no_spelling_of_a_local_ipv4_address_is_in_reach(address):
    six_to_four = ipaddress.IPv6Address((0x2002 << 112) | int(address) << 80)
    for spelling in (address, f"::ffff:{address}", f"::{address}", f"64:ff9b::{address}", six_to_four):
        assert why_out_of_reach(str(spelling), 80, [])


@pytest.mark.parametrize("address", ["::1", "::", "fe80::1%eth0", "fd00:ec2::254", "100.100.100.200", "ff02::1"])
def test_other_local_addresses_are_out_of_reach(address):
    assert why_out_of_reach(address, 443, [])


def test_wakes_own_port_is_out_of_reach_and_its_neighbours_are_not():
    ours = [("192.0.2.7", 9002)]

    assert why_out_of_reach("::ffff:192.0.2.7", 9002, ours) == "one of Wake's own ports"
    assert why_out_of_reach("192.0.2.7", 443, ours) is None
    assert why_out_of_reach("192.0.2.8", 9002, ours) is None


@pytest.mark.parametrize(
    ("pattern", "host", "port", "expected"),
    [
        ("Example.org", "example.org", 443, True),
        ("example.org", "example.org", 8443, False),
        ("example.org:8443", "example.org", 8443, True),
        ("example.org:8443", "example.org", 443, False),
        ("example.org", "www.example.org", 443, False),
        ("*.example.org", "a.b.example.org", 80, True),
        ("*.example.org", "example.org", 80, False),
        ("*.example.org", "badexample.org", 80, False),
        ("*", "example.org", 443, True),
        ("*", "example.org", 22, False),
        ("[2001:db8::1]", "2001:db8::1", 443, True),
    ],
)
def test_allow_list(pattern, host, port, expected):
    assert is_listed([pattern], Site("https", host, port)) is expected
