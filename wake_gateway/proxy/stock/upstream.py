"""Writes an upstream's replies afresh for mitmproxy, whose own reader is lax and knows no 1xx or trailers."""

import time
from collections.abc import Callable

from wake_gateway.core.routes import Route
from wake_gateway.protocols.http import Fields
from wake_gateway.proxy import framing
from wake_gateway.proxy.pool import IDLE_SECONDS
from wake_gateway.proxy.returning import ReplyParser


class Upstream(ReplyParser):
    """One of mitmproxy's connections, and its own `ReplyReader`."""

    def __init__(self, route: Route, on_broken: Callable[[str], None]) -> None:
        super().__init__()
        self._route = route
        self._on_broken = on_broken
        self._out: list[bytes] = []
        self._is_chunked = False
        self._idle_since = 0.0

    def can_carry(self, route: Route) -> bool:
        own = self._route
        is_same = (route.site, route.address) == (own.site, own.address) and route.settings is own.settings
        return is_same and self.is_usable and time.monotonic() - self._idle_since < IDLE_SECONDS[route.site.scheme]

    def rewritten(self, data: bytes) -> bytes:
        if self._reader is None:
            self.drop()
            return b""
        self.feed(data)
        out, self._out = self._out, []
        return b"".join(out)

    def reply_began(self, status: int, fields: Fields) -> None:
        has_body = not self._is_head and status not in (204, 304)
        self._is_chunked = has_body and any(name.lower() == b"transfer-encoding" for name, _ in fields)
        self._out.append(framing.reply_head(status, fields))

    def reply_went_on(self, chunk: bytes) -> None:
        self._out.append(framing.chunk(chunk) if self._is_chunked else chunk)

    def reply_ended(self) -> None:
        self._idle_since = time.monotonic()
        if self._is_chunked:
            self._out.append(framing.LAST_CHUNK)

    def reply_broke(self, reason: str) -> None:
        self._out.clear()
        self._on_broken(reason)

    def flush(self) -> None:
        pass
