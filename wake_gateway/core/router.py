"""Finds who is calling and on which route, and checks that the request may go there. It judges by one configuration."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from wake_collector.content.models.registry import endpoint_at
from wake_gateway.brake.policy.access import access_denial
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.capture.events import EventBuilder
from wake_gateway.config.file import Config
from wake_gateway.core import cors, credentials, egress, metrics, request_checks
from wake_gateway.core.context import RequestContext
from wake_gateway.core.discovery import Discovery
from wake_gateway.core.interfaces import Network, Peer
from wake_gateway.core.routes import Route, Routes, Site
from wake_gateway.identity.caller import Caller, Presented, Unidentified
from wake_gateway.identity.service import Identity
from wake_gateway.identity.tokens.headers import with_query_key
from wake_gateway.protocols import a2a, jsonrpc, mcp, models
from wake_gateway.protocols.http import (
    ErrorReply,
    Head,
    Problem,
    Refused,
    Reply,
    Unreadable,
    index,
    json_reply,
    plain_error,
    without,
)
from wake_gateway.protocols.paths import normal_path

MAX_ROUTES_NAMED = 10
_CHALLENGES = {401: (b"www-authenticate", b'Bearer realm="wake"'), 407: (b"proxy-authenticate", b'Basic realm="wake"')}


class Router:
    """Turns a request's head into a `RequestContext`, or answers it if it is for the gateway itself."""

    def __init__(self, config: Config, identity: Identity, network: Network) -> None:
        settings = config.gateway
        self.routes = Routes(config.routes, settings.outbound_proxy)
        self.discovery = Discovery(self.routes, network)
        self.browsers = frozenset(origin.rstrip("/").lower().encode() for origin in settings.allow_browsers)
        self.sandboxed: Mapping[str | None, Callable[[Site], None]] = {}
        """By the id of each sandbox's token, whom to tell when it is refused a host."""
        self._identity = identity
        self._network = network
        self._public_url = (settings.public_url or "").rstrip("/")
        self._allow_hosts = settings.allow_hosts
        self._listeners = [(address.host, address.port) for address in config.listeners().values()]
        self._listeners += [(site.host, site.port) for site in map(Site.of, config.collector.endpoints)]

    async def receive(self, head: Head, peer: Peer, is_ready: Callable[[], bool]) -> RequestContext | Reply:
        path = head.target.partition("?")[0]
        base = str(peer.site) if peer.site else self._base_url(head, peer)
        named = None if peer.site else self.routes.named_in(path)
        may_be_public = not peer.site and (not named or head.method == "OPTIONS")
        if may_be_public and (reply := await self._public_reply(head, path, base, is_ready)):
            return reply
        is_keyed = "key=" in head.target and named is not None and named[0].kind == "model"
        headers = with_query_key(head.headers, head.target) if is_keyed else head.headers
        try:
            caller = await self._identity.identify(Presented(head.method, base + path, headers, peer.chain))
        except Unidentified as error:
            metrics.UNIDENTIFIED.labels(error.reason).inc()
            return _challenge(head, peer, error)
        head = credentials.without_tokens(head, caller, self._identity.is_for_wake)
        if self._public_url and not peer.site and caller.token_id in self.sandboxed:
            # The public address can't be reached from a sandbox.
            base = f"http://{head.text(b'host')}"
        if peer.site:
            named = self._proxied_route(caller, head, peer.site, path)
        elif named is None:
            raise self._no_route(caller, path)
        elif self.browsers and cors.reply_fields(head, self.browsers):
            # MCP servers refuse pages that they don't know, and the gateway's list has already let this one in.
            fields = without(head.fields, frozenset((b"origin",)))
            head = Head(head.method, head.target, fields, index(fields))
        (route, rest), query = named, head.target.partition("?")[2]
        return RequestContext(
            caller=caller,
            route=route,
            head=head,
            rest=rest,
            query=query,
            target=route.target(rest, query),
            public=base + (route.path if peer.site else route.prefix),
            is_proxied=peer.site is not None,
            receiver=route.receiver,
            events=EventBuilder(caller, route.name, route.settings is None or route.settings.payloads),
            http_tool=route.name if route.settings is None else None,
        )

    def check(self, context: RequestContext, peer: Peer) -> None:
        """Kept apart from `receive`, so that what it refuses is recorded in the caller's name."""
        head, route = context.head, context.route
        is_tunnel = head.method == "CONNECT" and peer.site is not None
        if not is_tunnel:
            request_checks.check_head(head)
        if context.rest:
            context.rest = normal_path(context.rest)
        if route.settings is not None and route.lists(context.rest) and not _is_defined(context):
            context.http_tool = f"http:{route.name}"
        if peer.site is not None and not is_tunnel:
            _require_one_site(head, peer, peer.site)

    async def locate_host(self, context: RequestContext, *, resolves: bool) -> None:
        """Refuses a host with no route unless it is listed. With `resolves`, also judges its address."""
        site, routes, is_tunnel = context.route.site, self.routes, context.head.method == "CONNECT"
        if is_tunnel and routes.names_port(site.host, site.port):
            return
        is_listed = egress.is_listed(self._allow_hosts, site)
        if routes.at(site) and not is_tunnel:
            is_discovery = context.head.method == "GET" and context.rest.startswith("/.well-known/")
            if not (is_listed or is_discovery) or routes.resembles(site, context.rest):
                raise _not_allowed(f"{site}{context.rest[:200]} lies outside the routes to that host")
            context.route = routes.to_host(site, site.host)
        elif not is_listed:
            if tell := self.sandboxed.get(context.caller.token_id):
                tell(site)
            raise _not_allowed(f"{site.authority} is neither a route's upstream nor in gateway.allow_hosts")
        elif resolves:
            context.route = routes.to_host(site, await self._reachable_address(site))

    def _base_url(self, head: Head, peer: Peer) -> str:
        return self._public_url or f"{'https' if peer.is_tls else 'http'}://{head.text(b'host')}"

    async def _public_reply(self, head: Head, path: str, base: str, is_ready: Callable[[], bool]) -> Reply | None:
        """What is served without a credential."""
        if head.method == "OPTIONS":
            return cors.preflight_reply(head, self.browsers)
        if head.method not in ("GET", "HEAD"):
            return None
        if path in ("/healthz", "/readyz"):
            is_well = path == "/healthz" or is_ready()
            return json_reply(200 if is_well else 503, {"status": "ok" if is_well else "not ready"})
        return await self.discovery.resource_metadata(head, path, base)

    def _no_route(self, caller: Caller, path: str) -> Refused:
        routes = self.routes.by_prefix
        usable = [prefix for prefix, route in routes.items() if not denial_on(route, caller)]
        hint = f"Yours include {', '.join(usable[:MAX_ROUTES_NAMED])}." if usable else "None is open to this caller."
        return Refused(404, f"Wake has no route at {path[:200]}. {hint}")

    def _proxied_route(self, caller: Caller, head: Head, site: Site, path: str) -> tuple[Route, str]:
        routes = self.routes
        if head.method != "CONNECT" and routes.at(site):
            found = routes.holding(site, path)
            if not found and path in a2a.CARD_PATHS:
                found = [(route, path) for route in routes.at(site) if route.kind == "a2a"]
            if found:
                return next((each for each in found if not denial_on(each[0], caller)), found[0])
        return routes.to_host(site, ""), path

    async def _reachable_address(self, site: Site) -> str:
        try:
            addresses = await self._network.resolve(site.host)
        except OSError as error:
            if self.routes.to_host(site, "").proxy is not None:
                # Behind a company's proxy, often only the proxy can look public names up.
                return site.host
            raise Refused(502, f"Wake can't find {site.host}: {error.strerror or error}.") from None
        ours = await self._own_ports(addresses)
        for address in addresses:
            if why := egress.why_out_of_reach(address, site.port, ours):
                raise _not_allowed(f"{site.authority} is {why}, which only a route can reach")
        return addresses[0]

    async def _own_ports(self, candidates: list[str]) -> list[tuple[str, int]]:
        """Where Wake listens. A listener on every interface is at whichever of `candidates` are this machine's."""
        ours = []
        for host, port in self._listeners:
            if host in ("0.0.0.0", "::"):
                ours += [(address, port) for address in candidates if self._network.is_local(address)]
            else:
                with suppress(OSError):
                    ours += [(address, port) for address in await self._network.resolve(host)]
        return ours


def denial_on(route: Route, caller: Caller) -> Denial | None:
    return access_denial(caller, route.name, route.settings.callers if route.settings else None)


def early_error_reply(head: Head, problem: Problem) -> ErrorReply:
    """For a problem that comes before the route is known, in the protocol that the path suggests."""
    if head.target.startswith("/model/"):
        error = models.early_error_reply(head, problem)
    elif head.target.startswith(("/mcp/", "/a2a/")):
        error = ErrorReply(json_reply(problem.status, jsonrpc.error_for(None, problem)))
    else:
        error = ErrorReply(plain_error(problem))
    return error.explaining(problem)


def _is_defined(context: RequestContext) -> bool:
    """Whether the route's protocol has a meaning for the path, which `paths` then doesn't change."""
    method, rest = context.head.method, context.rest
    if context.route.kind == "model":
        return endpoint_at(method, context.route.site.host, rest) is not None
    if context.route.kind == "a2a":
        return not rest.strip("/") or a2a.rest_operation(method, rest) is not None
    return (rest in mcp.ENDPOINT_PATHS and method in ("POST", "GET", "DELETE")) or rest.startswith(mcp.OWN_ENDPOINT)


def _challenge(head: Head, peer: Peer, error: Unidentified) -> Reply:
    # Inside a tunnel, the client takes every reply for the far server's.
    to_proxy = peer.site is not None and (head.method == "CONNECT" or peer.site.scheme == "http")
    problem = Problem(407 if to_proxy else 401, f"Wake can't tell who is calling: {error}.")
    reply = early_error_reply(head, problem).reply
    fields = reply.fields if error.is_final else without(reply.fields, frozenset((b"x-should-retry",)))
    return msgspec.structs.replace(reply, fields=[*fields, _CHALLENGES[problem.status]])


def _require_one_site(head: Head, peer: Peer, site: Site) -> None:
    """A shared server picks its site by these names, so one that differs would reach a host that wasn't judged."""
    try:
        named = Site.of(f"{site.scheme}://{head.text(b'host')}")
    except ValueError:
        named = None
    if named != site or (peer.server_name or site.host).lower().rstrip(".") != site.host:
        raise Unreadable("the host that it dialled, its TLS server name and its Host header must agree", 421)


def _not_allowed(why: str) -> Refused:
    return Refused(403, f"Wake refused this request: {why}.", "host-not-allowed")
