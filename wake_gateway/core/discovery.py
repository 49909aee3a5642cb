"""Keeps a client that follows an upstream's directions behind the gateway: redirects, and OAuth discovery."""

import re
import time
from contextlib import suppress
from urllib.parse import urlsplit

from wake_gateway.core import requests
from wake_gateway.core.ports import Network
from wake_gateway.core.routes import Outgoing, Route, Routes, Site
from wake_gateway.core.visit import Visit
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Fields, Head, Refused, Reply, json_reply, without

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
# Anyone may ask for the metadata, so the upstream is asked no more often than this.
METADATA_SECONDS = 30

_METADATA_URL = re.compile(rb'resource_metadata=(?:"([^"]*)"|([^\s,]+))')


class Discovery:
    def __init__(self, routes: Routes, network: Network) -> None:
        self._routes = routes
        self._network = network
        self._named: dict[Route, str] = {}
        self._fetched: dict[Route, tuple[float, dict[str, object]]] = {}

    def lead_back(self, visit: Visit, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        """The reply's fields, with the upstream's URLs as the gateway's. A proxy's client needs no such help."""
        if status == 200 or visit.is_proxied:
            return fields
        if (location := headers.get(b"location")) is not None:
            moved = visit.through_gateway(location.decode("latin-1"))
            if moved is None and 300 <= status < 400:
                raise Refused(
                    502,
                    f"Wake won't pass on a redirect that leads around it: the upstream of {visit.route.name} points to "
                    f"{location.decode('latin-1').partition('?')[0][:200]}. Make that the route's upstream.",
                )
            fields = without(fields, frozenset((b"location",))) + ([(b"location", moved.encode())] if moved else [])
        if visit.route.kind == "mcp" and b"www-authenticate" in headers:
            fields = [
                (name, self._challenge(visit, value) if name.lower() == b"www-authenticate" else value)
                for name, value in fields
            ]
        return fields

    async def resource_metadata(self, head: Head, path: str, base: str) -> Reply | None:
        """An OAuth client asks for this before it has any token, and checks that it names the URL which it dialled."""
        route = self._routes.by_prefix.get(path.removeprefix(RESOURCE_METADATA).rstrip("/"))
        if not path.startswith("/.well-known/"):
            return None
        requests.check_head(head)
        document = await self._document(route) if route and route.kind == "mcp" else None
        if not route or not document:
            raise Refused(404, f"Wake has no document at {path[:200]}.")
        kept = {key: value for key, value in document.items() if key != "signed_metadata"}
        return json_reply(200, kept | {"resource": base + route.prefix})

    def _challenge(self, visit: Visit, challenge: bytes) -> bytes:
        if (match := _METADATA_URL.search(challenge)) is None:
            return challenge
        route = visit.route
        with suppress(ValueError):
            url = (match[1] or match[2] or b"").decode("ascii")
            if Site.of(url) == route.site and self._named.get(route) != urlsplit(url).path:
                self._named[route] = urlsplit(url).path
                self._fetched.pop(route, None)
        ours = visit.public.removesuffix(route.prefix) + RESOURCE_METADATA + route.prefix
        return b'%bresource_metadata="%b"%b' % (challenge[: match.start()], ours.encode(), challenge[match.end() :])

    async def _document(self, route: Route) -> dict[str, object]:
        expires, document = self._fetched.get(route, (0, {}))
        if expires > time.monotonic():
            return document
        fields = [route.fields[0], (b"accept", b"application/json")]
        usual = RESOURCE_METADATA + route.path.rstrip("/")
        for target in dict.fromkeys((self._named.get(route) or usual, usual, RESOURCE_METADATA)):
            try:
                reply = await self._network.fetch(Outgoing(route, "GET", target.replace(" ", "%20"), fields, b""))
            except OSError as error:
                raise Refused(502, f"Wake can't reach the upstream of {route.name}: {error}.") from None
            if document := jsontext.object_at(jsontext.value_of(reply.body) if reply.status == 200 else None):
                break
        self._fetched[route] = (time.monotonic() + METADATA_SECONDS, document)
        return document
