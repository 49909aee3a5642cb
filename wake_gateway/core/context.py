"""Who sent a request and where it is bound. A plain value, with no way to the brake, the spool or a socket."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import msgspec
from msgspec import Raw

from wake.schema import events
from wake.schema.link import Link, read_link
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.capture.events import EventBuilder
from wake_gateway.capture.payloads import value_payload
from wake_gateway.core.routes import Outgoing, Route, Site
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.codings import readable_offers
from wake_gateway.protocols.http import Fields, Head, without
from wake_gateway.protocols.paths import beneath

MAX_REPORTED_RULES = 256
_UUID = re.compile(r"(?:urn:uuid:)?([0-9a-fA-F]{32})")

type Approval = dict[str, Any]
"""The attributes that name the approval that a call used, and the rules that asked for it."""


class RequestContext(msgspec.Struct, eq=False):
    """One identified request on its route."""

    caller: Caller
    route: Route
    head: Head
    """Without the caller's Wake credential."""
    rest: str
    """The path beneath the route, normalised."""
    query: str
    """The caller's own, without the route's."""
    target: str
    """The path and query that the upstream is sent."""
    public: str
    """The URL at which this caller reaches the route's upstream path."""
    is_proxied: bool
    receiver: str | None
    events: EventBuilder
    http_tool: str | None = None
    """`http:<host>` for a host with no route, and `http:<route>` for a path that only the route's `paths` lets by."""
    would_deny: tuple[str, ...] = ()
    approval: Approval | None = None

    def call(
        self,
        tool: str | None = None,
        arguments: bytes | Raw | None = None,
        *,
        is_message: bool = False,
        trace: Trace | None = None,
    ) -> Call:
        path = self.route.prefix + self.rest
        return Call(
            self.caller, self.route.name, path, tool, self.receiver, is_message, arguments=arguments, trace=trace
        )

    def link(self, metadata: object = None) -> Link:
        return read_link(self.head.text(b"traceparent"), self.head.text(b"wake-parents"), metadata)

    def verdict_attributes(self) -> dict[str, Any]:
        """What the verdict adds to an admitted call's event."""
        found: dict[str, Any] = (
            {events.WOULD_DENY: list(self.would_deny[:MAX_REPORTED_RULES])} if self.would_deny else {}
        )
        return found | self.approval if self.approval else found

    @property
    def url(self) -> str:
        """As the record shows it, which is without the route's own query."""
        if self.route.settings is None:
            return f"{self.route.site}{self.target}"
        return self.route.prefix + self.rest + (f"?{self.query}" if self.query else "")

    def record_url(self) -> None:
        """Adds the URL to this request's payloads, since it says more than the protocol does."""
        self.events.added["url"] = value_payload(self.url)

    def owned_id(self, kind: str, given: str) -> str:
        """The name under which the brake knows the owner of a session, task or context of this server."""
        # Servers read a UUID in any case and with any dashes, and some drop what follows a semicolon in a path.
        found = _UUID.fullmatch(given.partition(";")[0].replace("-", "").strip(" {}"))
        return f"{kind} {self.route.server or self.route.site} {found[1].lower() if found else given}"

    @property
    def owner(self) -> Caller:
        """The caller, as it owns things. Unlisted clients that act for one user share a name, but not this."""
        caller = self.caller
        return (
            _with_client(caller) if caller.clients and not caller.actors and caller.name == caller.identity else caller
        )

    def outgoing(self, body: bytes, own: Fields | None = None, method: str = "", target: str = "") -> Outgoing:
        """The request as the upstream gets it. A field in `own` replaces the caller's or, if empty, drops it."""
        headers, own = self.head.headers, own or []
        if (offered := headers.get(b"accept-encoding")) and (readable := readable_offers(offered)) != offered:
            own = [(b"accept-encoding", readable), *own]
        dropped = self.route.dropped
        if own:
            own = list(dict(own).items())
            dropped |= {name for name, _ in own}
        if (options := headers.get(b"connection", b"keep-alive").lower()) != b"keep-alive":
            dropped |= {option.strip() for option in options.split(b",")}
        fields = self.route.fields + without(self.head.fields, dropped) + [field for field in own if field[1]]
        return Outgoing(self.route, method or self.head.method, target or self.target, fields, body, self.caller)

    def within_route(self, url: str, alias: Site | None = None) -> tuple[str, str] | None:
        """The rest of the path and the query that lead to an upstream's URL, or None when it lies outside the route.

        `alias` is another name that the upstream goes by.
        """
        try:
            whole = urljoin(f"{self.route.site}{self.target}", url)
            site, parts = Site.of(whole), urlsplit(whole)
        except ValueError:
            return None
        rest = beneath(self.route.path, parts.path or "/")
        if rest is None or site not in (self.route.site, alias):
            return None
        # The route adds its own query, which may hold a key.
        own = self.route.query.split("&")
        return rest, "&".join(pair for pair in parts.query.split("&") if pair not in own)

    def through_gateway(self, url: str, alias: Site | None = None) -> str | None:
        """An upstream's URL as the caller must dial it, or None when it lies outside the route."""
        if (found := self.within_route(url, alias)) is None:
            return None
        rest, query = found
        return (self.public.rstrip("/") + rest if rest else self.public) + (f"?{query}" if query else "")


@lru_cache(1 << 15)
def _with_client(caller: Caller) -> Caller:
    client = quote(caller.clients[0], safe="")
    under = frozenset(f"{client} {name}" for name in caller.under - caller.unearned - caller.perhaps_users)
    return Caller(name=f"{client} {caller.name}", identity=caller.identity, under=under)
