"""Which hosts the forward proxy may reach besides routes' upstreams."""

import ipaddress
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address

from wake_gateway.core.routes import Site

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_THIS_NETWORK = ipaddress.ip_network("0.0.0.0/8")
# Clouds' metadata services that lie outside the link-local ranges.
_METADATA = frozenset(map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16")))


def is_listed(patterns: Iterable[str], site: Site) -> bool:
    """A pattern without a port stands for ports 80 and 443."""
    for pattern in patterns:
        host, port = pattern.lower(), None
        if not host.endswith("]") and ":" in host:
            host, _, port = host.rpartition(":")
        if site.port == int(port) if port else site.port in (80, 443):
            host = host.strip("[]")
            if host == site.host or (host.startswith("*") and site.host.endswith(host[1:])):
                return True
    return False


def why_out_of_reach(address: str, port: int, ours: Iterable[tuple[str, int]]) -> str | None:
    """`ours` holds the addresses and ports at which Wake itself can be reached."""
    judged = _innermost(address)
    if judged.is_loopback or judged.is_unspecified or judged in _THIS_NETWORK:
        return "a loopback address"
    if judged.is_link_local or judged in _METADATA:
        return "a link-local or metadata address"
    if judged.is_multicast:
        return "a multicast address"
    if any(port == our_port and judged == _innermost(our_address) for our_address, our_port in ours):
        return "one of Wake's own ports"
    return None


def _innermost(address: str) -> IPv4Address | IPv6Address:
    """IPv6 has several ways to spell an IPv4 address."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64 or 1 < int(parsed) < 1 << 32:
        return IPv4Address(int(parsed) & 0xFFFFFFFF)
    return parsed.ipv4_mapped or parsed.sixtofour or parsed
