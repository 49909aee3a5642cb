"""The [gateway] and [routes] tables."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from wake_gateway.config.values import (
    Address,
    Duration,
    Listening,
    Name,
    Positive,
    Section,
    check_proxy_url,
    check_url,
    is_loopback,
)

MIN_BUFFER_BYTES = 1 << 20
AGENT_SERVER_SHARES = 4
"""One agent may run one in this many of `max_servers`."""
AWS_SIGNATURE_HEADERS = frozenset(("authorization", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256"))


_AWS_REGION = re.compile(r"[a-z]+(?:-[a-z]+)+-\d+")
_ORIGIN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9._:\[\]-]+/?")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_FRAMING_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "upgrade"}
HOST_PATTERN = re.compile(r"(?:\*|(?:\*\.)?[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*|\[[0-9a-fA-F:]+\])(?::\d{1,5})?")


class GatewaySettings(Listening, frozen=True):
    """The [gateway] table."""

    listen: Address = Address("127.0.0.1:8080")
    proxy_listen: Address | None = None
    control_listen: Address = Address("127.0.0.1:9002")
    rules_listen: Address = Address("127.0.0.1:9003")
    metrics_listen: Address | None = None
    public_url: str | None = None
    allow_hosts: tuple[str, ...] = ()
    drain: Duration = Duration("10s")
    outbound_proxy: str | None = None
    allow_browsers: tuple[str, ...] = ()
    agent_calls_per_second: Positive = 1000
    agent_open_calls: Positive = 4000
    max_buffer_bytes: Annotated[int, msgspec.Meta(ge=MIN_BUFFER_BYTES)] = 768 << 20
    max_servers: Annotated[int, msgspec.Meta(ge=AGENT_SERVER_SHARES)] = 256

    def __post_init__(self) -> None:
        if self.public_url is not None:
            check_url("public_url", self.public_url, "https://wake.example.org:8080")
        if self.outbound_proxy is not None:
            check_proxy_url("outbound_proxy", self.outbound_proxy)
        super().__post_init__()
        for origin in self.allow_browsers:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f'allow_browsers: write {origin!r} as one origin with no path, as "https://example.org"'
                )
        for host in self.allow_hosts:
            if not HOST_PATTERN.fullmatch(host):
                raise ValueError(f'allow_hosts: write {host!r} as "example.org", "*.example.org" or "example.org:8443"')

    @property
    def url(self) -> str:
        """The address that agents use for routes."""
        return (self.public_url or self.url_of(self.listen)).rstrip("/")


class RouteSettings(Section, frozen=True):
    """One [routes.NAME] table."""

    kind: Literal["mcp", "a2a", "model"]
    upstream: str = ""
    """Empty for a stdio server, which has a `command`."""
    agent: Name | None = None
    callers: tuple[Name, ...] | None = None
    payloads: bool = True
    pin_tools: bool = False
    headers: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    paths: tuple[Name, ...] = ()
    ca: Path | None = None
    spiffe_id: Name | None = None
    proxy: str | bool | None = None
    aws_region: str | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}  # noqa: RUF012
    cwd: Path | None = None
    """`load_config` gives a stdio server the folder of wake.toml by default."""
    timeout: Duration | None = None
    idle_timeout: Duration | None = None

    def __post_init__(self) -> None:
        self._check_command() if self.command else self._check_upstream()
        if self.agent is not None and self.kind != "a2a":
            raise ValueError("agent names the receiver on an a2a route, and means nothing on this one")
        if self.aws_region is not None:
            self._check_signing(self.aws_region)
        if self.pin_tools and self.kind != "mcp":
            raise ValueError("pin_tools pins the tools of an mcp route, and means nothing on this one")
        if isinstance(self.proxy, str):
            check_proxy_url("proxy", self.proxy)
        for path in self.paths:
            if not path.startswith("/") or "*" in path[:-1]:
                raise ValueError(f"paths: {path!r} must start with /, and may have * only at its end")
        for caller in self.callers or ():
            if "*" in caller or caller != caller.strip():
                raise ValueError(f"callers: {caller!r} is not an agent's name. A name covers its sub-agents too")
        self._check_headers()

    @property
    def destination(self) -> str:
        """Where the route leads, without the query or the arguments, which may hold a secret."""
        return self.command[0] if self.command else self.upstream.partition("?")[0]

    def _check_upstream(self) -> None:
        if not self.upstream:
            raise ValueError("missing key upstream, which is the server's URL, or else command, for a stdio server")
        check_url("upstream", self.upstream, "http://127.0.0.1:7001/mcp")
        if (self.ca or self.spiffe_id) and not self.upstream.lower().startswith("https:"):
            raise ValueError("ca and spiffe_id check a TLS upstream, so upstream must start with https://")
        if key := self._first_set("env", "cwd", "timeout", "idle_timeout"):
            raise ValueError(f"{key} is for a stdio server's command, and means nothing on a route with an upstream")

    def _check_command(self) -> None:
        if self.kind != "mcp":
            raise ValueError('command runs an MCP server, so it needs kind = "mcp"')
        if key := self._first_set("upstream", "headers", "paths", "ca", "spiffe_id", "proxy"):
            raise ValueError(f"{key} is for a server on HTTP, and means nothing on a route with a command")
        if not self.command[0].strip():
            raise ValueError('command starts with the program, as in ["npx", "-y", "PACKAGE"]')
        if any("\0" in each for each in (*self.command, *self.env, *self.env.values())):
            raise ValueError("command and env can't hold a NUL character")
        for name in self.env:
            if not name or "=" in name:
                raise ValueError('env: a name is empty or holds "=". Write each as NAME = "value"')

    def _first_set(self, *keys: str) -> str | None:
        return next((key for key in keys if getattr(self, key)), None)

    def _check_signing(self, region: str) -> None:
        if self.kind != "model":
            raise ValueError("aws_region signs requests to Amazon Bedrock, so it needs a model route")
        if not _AWS_REGION.fullmatch(region):
            raise ValueError(f'aws_region: write {region!r} as a region\'s code, such as "us-east-1"')
        if AWS_SIGNATURE_HEADERS.intersection(map(str.lower, self.headers)):
            raise ValueError("aws_region signs each request, so headers can't also give a credential. Keep one of them")

    def _check_headers(self) -> None:
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
                raise ValueError(f"headers: a route can't set {name!r}")
            if odd := next((each for each in value if not each.isprintable()), None):
                raise ValueError(
                    f"headers: the value of {name} holds a line break or another unprintable character: "
                    f"U+{ord(odd):04X}"
                )


def proxy_for(host: str, outbound_proxy: str | None) -> str | None:
    """A proxy on another machine can't reach this one's loopback, so a host there is dialled directly."""
    if outbound_proxy is not None and is_loopback(host) and not is_loopback(urlsplit(outbound_proxy).hostname or ""):
        return None
    return outbound_proxy
