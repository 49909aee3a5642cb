"""Picks the handler for a request."""

import re
from typing import Any

from msgspec import Raw

from wake_gateway.core.context import RequestContext
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.handlers.a2a.handler import A2aHandler
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.handlers.mcp.handler import McpHandler
from wake_gateway.core.handlers.model import ModelHandler
from wake_gateway.core.handlers.web import WebHandler
from wake_gateway.protocols import a2a, jsonrpc, jsontext, mcp
from wake_gateway.protocols.http import Unreadable

_BEFORE_JSON = b"\0\xef\xbb\xbf\xfe\xff \t\r\n"
_SNIFFED_BYTES = 4096
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7][0-9a-f]")


def handler_for(context: RequestContext, gateway: Gateway, body: bytes = b"") -> ProtocolHandler:
    """A route's kind decides. With an `http_tool`, the request must show its protocol: ask again with `body`."""
    kind = context.route.kind
    if context.http_tool is not None and kind != "model":
        spoken = _protocol_of(context, body)
        kind = spoken if kind in ("http", spoken) else "http"
        if kind == "a2a" and context.receiver is None:
            context.receiver = context.route.site.host
    if kind == "mcp":
        return McpHandler(context, gateway.sessions)
    if kind == "a2a":
        return A2aHandler(context)
    return ModelHandler(context, gateway.contexts) if kind == "model" else WebHandler(context)


def _protocol_of(context: RequestContext, body: bytes) -> str:
    """The kind of route whose protocol the request speaks, however it is spelt."""
    head = context.head
    is_mcp_client = b"mcp-protocol-version" in head.headers or mcp.SESSION_HEADER in head.headers
    if not body:
        is_listening = context.route.kind == "mcp" and b"text/event-stream" in head.headers.get(b"accept", b"")
        return "mcp" if (is_mcp_client or is_listening) and head.method in ("GET", "DELETE") else "http"
    if body[:_SNIFFED_BYTES].translate(None, _BEFORE_JSON)[:1] not in (b"{", b"[", b""):
        return "http"
    for text, message in _objects_in(body):
        found = {key.casefold(): value for key, value in message.items()}
        method = str(found.get("method")).partition("\0")[0].strip().casefold()
        if method in a2a.METHODS and not (is_mcp_client and method in mcp.METHODS):
            return "a2a"
        if (method in mcp.METHODS or is_mcp_client) and ("jsonrpc" in found or "/" in method):
            return "mcp"
        if "jsonrpc" in found or {"method", "params"} <= found.keys():
            # A repeated method would show only its last value here, and some servers act on the first.
            jsontext.members(text, "its body", jsonrpc.ENVELOPE)
    return "a2a" if context.rest.casefold().rstrip("/").endswith(("/message:send", "/message:stream")) else "http"


def _objects_in(body: bytes) -> list[tuple[bytes | Raw, dict[str, Any]]]:
    """The body, or each item of it, that is an object. What can't be read is refused if it may hide a call."""
    value = jsontext.value_of(body)
    if isinstance(value, dict):
        return [(body, value)]
    if isinstance(value, list):
        items = zip(jsontext.all_items(body) or (), value, strict=False)
        return [(text, item) for text, item in items if isinstance(item, dict) and item]
    folded = body.replace(b"\0", b"").lower()
    if b'"method"' in folded or (jsontext.is_crowded(body) and _ESCAPED_LETTER.search(folded)):
        raise Unreadable("its body looks like JSON-RPC, but is not JSON in UTF-8, or holds too many values")
    return []
