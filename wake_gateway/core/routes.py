"""Where each route leads, and which route a request is for."""

import base64
from collections.abc import Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec

from wake_gateway.config.gateway import AWS_SIGNATURE_HEADERS, RouteSettings, proxy_for
from wake_gateway.config.values import is_loopback
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.http import HOP_HEADERS, Fields
from wake_gateway.protocols.paths import beneath, normal_path

CACHED_HOSTS = 4096
STDIO = "stdio"
"""The scheme of a route that runs a command. No URL leads to its site."""
DEFAULT_PORTS = {"http": 80, "https": 443}

# Some servers let these override the method or the path that Wake checked.
_OVERRIDES = b"x-http-method-override x-http-method x-method-override x-original-url x-rewrite-url".split()
_NEVER_FORWARDED = HOP_HEADERS | {b"host", b"expect", b"content-encoding", b"http2-settings", *_OVERRIDES}


class Site(msgspec.Struct, frozen=True):
    """The scheme, host and port of a URL."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Site":
        """Raises ValueError for a malformed URL."""
        parts = urlsplit(url)
        return cls(parts.scheme, (parts.hostname or "").rstrip("."), parts.port or DEFAULT_PORTS.get(parts.scheme, 0))

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class Proxy(msgspec.Struct, frozen=True):
    """A company's HTTP proxy, through which upstreams are reached."""

    host: str
    port: int
    fields: tuple[tuple[bytes, bytes], ...]
    """Its credential, if it needs one."""

    @classmethod
    def of(cls, url: str) -> "Proxy":
        site, parts = Site.of(url), urlsplit(url)
        login = b"%b:%b" % (unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or ""))
        credential = (b"proxy-authorization", b"Basic " + base64.b64encode(login))
        return cls(site.host, site.port, (credential,) if "@" in parts.netloc else ())


class Route(msgspec.Struct, frozen=True, eq=False, kw_only=True, weakref=True):
    """A configured route or, without `settings`, a host that the forward proxy may reach."""

    name: str
    kind: str
    site: Site
    address: str
    """What to connect to: the site's host, or the address of it that was judged."""
    prefix: str = ""
    path: str = ""
    query: str = ""
    receiver: str | None = None
    fields: Fields
    dropped: frozenset[bytes] = _NEVER_FORWARDED
    settings: RouteSettings | None = None
    proxy: Proxy | None = None
    aws_region: str | None = None
    """If set, the transport signs each request with the gateway's AWS credentials."""
    server: str = ""
    """The same for all routes that may lead to one server, whose sessions and tasks they then share."""

    @property
    def title(self) -> str:
        return self.site.host if self.settings is None else self.name

    def lists(self, rest: str) -> bool:
        """Whether the route's `paths` has this normal path."""
        patterns = self.settings.paths if self.settings else ()
        return bool(patterns) and any(
            rest.startswith(each[:-1]) if each[-1] == "*" else rest == each for each in patterns
        )

    def target(self, rest: str, query: str) -> str:
        path = self.path.rstrip("/") + rest if rest else self.path
        query = f"{self.query}&{query}" if self.query and query else self.query or query
        return f"{path}?{query}" if query else path


class Outgoing(msgspec.Struct, frozen=True):
    """A request that may go upstream. The transport adds its framing."""

    route: Route
    method: str
    target: str
    fields: Fields
    body: bytes
    caller: Caller | None = None
    """None for a request that the gateway makes in nobody's name."""


class Routes:
    """The configured routes, by their path on the gateway and by their upstream."""

    def __init__(self, configured: Mapping[str, RouteSettings], outbound_proxy: str | None = None) -> None:
        self._outbound_proxy = outbound_proxy
        routes = [_configured_route(name, settings, outbound_proxy) for name, settings in configured.items()]
        routes = [msgspec.structs.replace(route, server=_server_of(route, routes)) for route in routes]
        # The same object each time, since connections are pooled by route.
        self.to_host = lru_cache(CACHED_HOSTS)(self._to_host)
        self.by_prefix = {route.prefix: route for route in routes}
        self._by_site: dict[Site, list[Route]] = {}
        for route in sorted(routes, key=lambda route: -len(route.path.rstrip("/"))):
            if route.site.scheme != STDIO:
                self._by_site.setdefault(route.site, []).append(route)

    def named_in(self, path: str) -> tuple[Route, str] | None:
        """The route of a path on the route listener, and the rest of the path as it was spelt."""
        end = path.find("/", path.find("/", 1) + 1)
        prefix, rest = (path, "") if end <= 0 else (path[:end], path[end:])
        route = self.by_prefix.get(prefix)
        return None if route is None else (route, rest)

    def at(self, site: Site) -> list[Route]:
        """The routes whose upstream is there, longest path first."""
        return self._by_site.get(site, [])

    def holding(self, site: Site, path: str) -> list[tuple[Route, str]]:
        """The closest routes whose upstream holds a path, each with the rest of it. Several may share one upstream."""
        folded = normal_path(path).casefold()
        found = [route for route in self.at(site) if beneath(normal_path(route.path).casefold(), folded) is not None]
        closest = [route for route in found if route.path.rstrip("/") == found[0].path.rstrip("/")]
        # A path that reaches a route only under another spelling is not given to a laxer route above it.
        return [(route, rest) for route in closest if (rest := beneath(route.path, path)) is not None]

    def resembles(self, site: Site, path: str) -> bool:
        """Whether a server that is lax about spelling could take the path for one of a route's."""
        folded = normal_path(path).casefold()
        return any(folded.startswith(normal_path(route.path).casefold().rstrip("/")) for route in self.at(site))

    def names_port(self, host: str, port: int) -> bool:
        return any(Site(scheme, host, port) in self._by_site for scheme in DEFAULT_PORTS)

    def _to_host(self, site: Site, address: str) -> Route:
        """The route to a host that has none, at the address that was judged."""
        fields, url = [(b"host", site.authority.encode())], proxy_for(site.host, self._outbound_proxy)
        proxy = Proxy.of(url) if url else None
        return Route(name=f"http:{site.host}", kind="http", site=site, address=address, fields=fields, proxy=proxy)


def _server_of(route: Route, routes: Iterable[Route]) -> str:
    """Routes to one host lead to one server if they name one agent, or one's path is at or beneath the other's."""
    host = _host_of(route)
    paths = [
        other.path.rstrip("/")
        for other in routes
        if _host_of(other) == host
        and (beneath(other.path, route.path) is not None or (route.receiver and other.receiver == route.receiver))
    ]
    return f"{host}{min(paths, key=lambda path: (len(path), path))}"


def _host_of(route: Route) -> str:
    return f"{'localhost' if is_loopback(route.site.host) else route.site.host}:{route.site.port}"


def _configured_route(name: str, settings: RouteSettings, outbound_proxy: str | None) -> Route:
    parts = urlsplit(settings.upstream)
    site = Site(STDIO, name, 0) if settings.command else Site.of(settings.upstream)
    added = [(header.lower().encode(), value.strip().encode()) for header, value in settings.headers.items()]
    proxy = proxy_for(site.host, outbound_proxy) if settings.proxy in (None, True) else settings.proxy
    signed = {header.encode() for header in AWS_SIGNATURE_HEADERS if settings.aws_region}
    return Route(
        name=name,
        kind=settings.kind,
        site=site,
        address=site.host,
        prefix=f"/{settings.kind}/{name}",
        path=parts.path or "/",
        query=parts.query,
        receiver=(settings.agent or name) if settings.kind == "a2a" else None,
        fields=[(b"host", site.authority.encode()), *added],
        aws_region=settings.aws_region,
        dropped=_NEVER_FORWARDED | signed | {header for header, _ in added},
        settings=settings,
        proxy=Proxy.of(proxy) if isinstance(proxy, str) else None,
    )
