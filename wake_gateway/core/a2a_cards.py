"""Serves an agent's card through its route."""

from contextlib import suppress
from typing import Any

import msgspec

from wake_gateway.core.routes import Site
from wake_gateway.core.visit import Visit
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.cards import rewrite_card
from wake_gateway.protocols.http import Refused, Reply, json_reply, without

_WANTED = [(b"accept-encoding", b"identity"), (b"if-none-match", b""), (b"if-modified-since", b""), (b"range", b"")]
_PASSED_WITH_AN_ERROR = (b"content-type", b"www-authenticate", b"retry-after")


async def fetch_card(visit: Visit) -> Reply:
    """Some agents keep their card beneath their endpoint, and others at the root of their host."""
    at_root = "/.well-known/" + visit.rest.rstrip("/").rpartition("/")[2]
    for target in dict.fromkeys((visit.target, at_root)):
        try:
            reply = await visit.network.fetch(visit.outgoing(b"", _WANTED, "GET", target))
        except OSError as error:
            raise Refused(502, f"Wake can't reach the upstream of {visit.route.title}: {error}.") from None
        if reply.status == 200:
            return json_reply(200, _rewritten(visit, jsontext.value_of(reply.body)))
        if reply.status not in (404, 405):
            break
    if reply.status < 400:
        raise Refused(502, f"Wake got no card from the upstream of {visit.route.title}, but status {reply.status}.")
    others = frozenset(name.lower() for name, _ in reply.fields).difference(_PASSED_WITH_AN_ERROR)
    return Reply(reply.status, without(reply.fields, others), reply.body)


def rewritten_reply(visit: Visit, body: bytes) -> bytes | None:
    """The reply to a request for the extended card, on either binding."""
    reply = jsontext.object_at(jsontext.value_of(body))
    if "jsonrpc" not in reply:
        return msgspec.json.encode(_rewritten(visit, reply))
    return msgspec.json.encode(reply | {"result": _rewritten(visit, reply["result"])}) if reply.get("result") else None


def _rewritten(visit: Visit, card: Any) -> dict[str, Any]:
    def through_gateway(url: str, main: str) -> str | None:
        # A card often names its server otherwise than the route does: as localhost, say, or by a public name.
        with suppress(ValueError):
            return visit.through_gateway(url, Site.of(main))
        return None

    return rewrite_card(jsontext.object_at(card), through_gateway)
