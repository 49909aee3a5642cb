"""One identified request on its route: what every protocol's conversation works with."""

from concurrent.futures import Future
from functools import lru_cache
from typing import Any
from urllib.parse import urljoin, urlsplit

import msgspec

from wake import events
from wake.linking import Link, read_link
from wake_gateway.brake.service import Brake
from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.events import MAX_LABEL_BYTES, Recorder, label
from wake_gateway.capture.payloads import Part, object_part, value_part
from wake_gateway.core.ports import Network, Wire
from wake_gateway.core.routes import Outgoing, Route, Site
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.codings import readable_offers
from wake_gateway.protocols.http import Fields, Head, without
from wake_gateway.protocols.paths import beneath

MAX_REPORTED_RULES = 256

_short_part = lru_cache(maxsize=1024)(value_part)


class Attempt(msgspec.Struct, frozen=True):
    """What a `denied` event says of the call that it refuses or cuts."""

    method: str
    link: Link
    input: Part | None = None
    tool: str | None = None
    recorded_as: str | None = None


class Visit(msgspec.Struct, eq=False):
    caller: Caller
    route: Route
    head: Head
    rest: str
    """The path beneath the route, normalised."""
    target: str
    """The path and query that the upstream is sent."""
    public: str
    """The URL at which this caller reaches the route's upstream path."""
    is_proxied: bool
    receiver: str | None
    brake: Brake
    recorder: Recorder
    network: Network
    wire: Wire
    waits: list[Future[None]]
    """Writes to the brake's state, which must be done before any more bytes go on."""
    would_deny: tuple[str, ...] = ()

    def call(self, tool: str | None = None, *, is_message: bool = False, continues: bool = False) -> Call:
        path = self.route.prefix + self.rest
        return Call(self.caller, self.route.name, path, tool, self.receiver, is_message, continues)

    def link(self, metadata: object = None) -> Link:
        return read_link(self.head.text(b"traceparent"), self.head.text(b"wake-parents"), metadata)

    def wait_for(self, write: Future[None] | None) -> None:
        if write is not None:
            self.waits.append(write)

    def entered(self, origin: str, sender: str | None = None) -> None:
        if (write := self.brake.entered(self.caller, self.route.name, origin, sender)) is not None:
            self.waits.append(write)

    def marks(self) -> dict[str, Any]:
        """The attributes that the verdict adds to an admitted call's event."""
        return {events.WOULD_DENY: list(self.would_deny[:MAX_REPORTED_RULES])} if self.would_deny else {}

    def outgoing(self, body: bytes, own: Fields | None = None, method: str = "", target: str = "") -> Outgoing:
        """The request as the upstream gets it. A field in `own` replaces the caller's or, if empty, drops it."""
        headers, own = self.head.headers, own or []
        if (offered := headers.get(b"accept-encoding")) and (readable := readable_offers(offered)) != offered:
            own = [*own, (b"accept-encoding", readable)]
        dropped = self.route.dropped | self.caller.credential_headers
        if own:
            dropped |= {name for name, _ in own}
        if (options := headers.get(b"connection", b"keep-alive").lower()) != b"keep-alive":
            dropped |= {option.strip() for option in options.split(b",")}
        fields = self.route.fields + without(self.head.fields, dropped) + [field for field in own if field[1]]
        return Outgoing(self.route, method or self.head.method, target or self.target, fields, body)

    def through_gateway(self, url: str, itself: Site | None = None) -> str | None:
        """An upstream's URL as the caller must dial it, or None when it lies outside the route.

        `itself` is another name that the upstream goes by.
        """
        try:
            whole = urljoin(f"{self.route.site}{self.target}", url)
            site, parts = Site.of(whole), urlsplit(whole)
        except ValueError:
            return None
        rest = beneath(self.route.path, parts.path or "/")
        if rest is None or site not in (self.route.site, itself):
            return None
        # The route adds its own query, which may hold a key.
        own = self.route.query.split("&")
        query = "&".join(pair for pair in parts.query.split("&") if pair not in own)
        return (self.public.rstrip("/") + rest if rest else self.public) + (f"?{query}" if query else "")

    def record_denial(self, attempt: Attempt, denial: Denial, *, is_cut: bool) -> None:
        attributes = {events.HALT_ID: denial.causes[0]}
        if self.receiver is not None:
            attributes[events.RECEIVER] = self.receiver
        if attempt.tool is not None:
            attributes[events.TOOL_NAME] = label(attempt.tool)
        said: dict[str, Any] = {
            "caller": self.caller.name,
            "identity": self.caller.identity if self.caller.identity != self.caller.name else None,
            "receiver": self.receiver,
            "method": attempt.method,
            "host": self.route.name if self.route.kind == "mcp" else self.route.site.authority,
            "path": self.route.prefix + self.rest,
            "halt": denial.causes[0],
            "halts": denial.causes,
            "message": denial.message,
            **denial.details,
            "cut": is_cut or None,
            "recorded_as": attempt.recorded_as,
        }
        parts = {key: _part_for(value) for key, value in said.items() if value is not None}
        if attempt.input is not None:
            parts["input"] = self.recorder.said(attempt.input)
        event = self.recorder.draft(events.DENIED, "denied", attempt.link, attributes)
        self.recorder.put(event, object_part(parts, mark=True))


def _part_for(value: object) -> Part:
    """A halt over many streams says the same few things of each."""
    return _short_part(value) if isinstance(value, str) and len(value) <= MAX_LABEL_BYTES else value_part(value)
