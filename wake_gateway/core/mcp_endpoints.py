"""HTTP+SSE, where a stream names an endpoint for POSTs and then carries the answers to all of them."""

import json
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

import msgspec

from wake_gateway.core import requests
from wake_gateway.core.visit import Visit
from wake_gateway.protocols import jsonrpc, mcp, sse
from wake_gateway.protocols.http import Problem, Refused, Unreadable

if TYPE_CHECKING:
    from wake_gateway.core.mcp import McpConversation

# The upstream may name any path. The client is given one beneath this instead.
ENDPOINT = "/.wake/sse/"
STRAYED = Problem(
    404,
    "Wake didn't pass this request on: it came to another gateway than the one with its stream. HTTP+SSE needs a load "
    "balancer that keeps each client on one gateway.",
)


class Endpoint(msgspec.Struct, frozen=True):
    """`token` ends the path that the client is given, and serves as the session's id."""

    token: str
    target: str
    stream: "McpConversation"

    def announcement(self) -> bytes:
        """The event that the client gets in place of the upstream's."""
        path = urlsplit(self.stream.visit.public).path.rstrip("/") + ENDPOINT + self.token
        _, mark, query = self.target.partition("?")
        return sse.frame(f"{path}{mark}{query}".encode(), b"endpoint")


def open_endpoint(stream: "McpConversation", named: bytes, earlier: Endpoint | None) -> Endpoint:
    try:
        url = urlsplit(urljoin(stream.visit.target, named.decode().strip()))
        target = f"{url.path}?{url.query}" if url.query else url.path
    except ValueError:
        target = ""
    if not requests.is_plain_target(target):
        raise Refused(502, "Wake ended this stream: the upstream named an endpoint that is not a URL.")
    return Endpoint(earlier.token if earlier else secrets.token_hex(16), target, stream)


def join_endpoint(visit: Visit, endpoints: dict[str, Endpoint], sent: Sequence[jsonrpc.Sent]) -> Endpoint:
    """Points a POST to Wake's endpoint at the upstream's."""
    endpoint = endpoints.get(token := visit.rest.removeprefix(ENDPOINT))
    if endpoint is None or endpoint.stream.visit.route.name != visit.route.name:
        # A halt closes the stream, and is then the reason to give.
        if (denial := visit.brake.stopped(visit.caller, None)) is not None:
            raise Refused(403, denial.message, denial.causes[0])
        if endpoint is None and (ids := [each.id for each in sent if each.awaits_answer]):
            visit.brake.strays.report(json.dumps([token, *ids]))
        raise Refused(404, "Wake has no such HTTP+SSE session: its stream has closed, or is on another gateway.")
    if visit.head.method != "POST":
        raise Unreadable("an HTTP+SSE endpoint takes only POST", 405)
    visit.target, visit.rest = endpoint.target, endpoint.stream.visit.rest
    return endpoint


def answer_stray(endpoints: dict[str, Endpoint], report: str) -> None:
    """Clients only log the status of a POST, and go on waiting for its answer on the stream."""
    token, *ids = json.loads(report)
    if endpoint := endpoints.get(token):
        endpoint.stream.visit.wire.inject(b"".join(mcp.frame_for(jsonrpc.error_for(each, STRAYED)) for each in ids))
