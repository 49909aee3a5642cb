"""The gateway's counts of traffic."""

from functools import cache

from prometheus_client import Counter, Gauge

from wake_gateway.core.routes import Route

_REQUESTS = Counter("wake_gateway_requests", "Requests from identified callers.", ("route", "outcome"))
_REFUSALS = Counter("wake_gateway_refusals", "Requests refused, by the kind of their first cause.", ("cause",))
_CUTS = Counter("wake_gateway_cuts", "Exchanges cut under way, by the kind of their first cause.", ("cause",))
UNIDENTIFIED = Counter("wake_gateway_unidentified", "Requests without a valid credential.", ("reason",))
FAULTS = Counter("wake_gateway_faults", "Exchanges ended by an error in Wake itself.")
OPEN = Gauge("wake_gateway_open_exchanges", "Exchanges under way.")


def count_request(route: Route, outcome: str) -> None:
    # Agents choose the hosts, so each can't have a series of its own.
    _series(route.name if route.settings else "(forward proxy)", outcome).inc()


def count_denial(cause: str, *, is_cut: bool) -> None:
    kind = cause.partition(":")[0]
    (_CUTS if is_cut else _REFUSALS).labels("halt" if kind.startswith("halt") else kind).inc()


@cache
def _series(route: str, outcome: str) -> Counter:
    return _REQUESTS.labels(route, outcome)
