"""Who may use the console: a browser that redeemed one of this launch's tickets, from the console's own page."""

import secrets
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

HOST = "127.0.0.1"
SESSION_PATH = "/api/session"

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ConsoleAuth:
    """Trades the one-time ticket in a link for a session token, so that browser history holds nothing of use.

    The token travels in a header. A cookie would also go to every other port of this host, where agents may listen.
    """

    def __init__(self, port: int, on_redeemed: Callable[[], None]) -> None:
        self.ticket = secrets.token_urlsafe(24)
        self._token = secrets.token_urlsafe(32)
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in (HOST, "localhost")}
        self._on_redeemed = on_redeemed

    async def redeem(self, request: web.Request) -> web.Response:
        _require_bearer(request, self.ticket)
        self.ticket = secrets.token_urlsafe(24)
        self._on_redeemed()
        return web.json_response({"token": self._token})

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        if host not in self._hosts:
            raise web.HTTPForbidden(text="the console answers only to its own loopback address and port")
        origin = request.headers.get("Origin")
        if origin != f"http://{host}" and (origin is not None or request.method not in ("GET", "HEAD")):
            raise web.HTTPForbidden(text="the console answers only to its own page")
        if request.match_info.route.name not in ("page", "session"):
            _require_bearer(request, self._token)
        return await handler(request)


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


def _require_bearer(request: web.Request, secret: str) -> None:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    if not secrets.compare_digest(given, f"Bearer {secret}".encode()):
        raise web.HTTPUnauthorized(text="open the latest link that `wake ui` printed")
