"""Reads and rewrites the members of an MCP message that tie it to another: ids, and progress tokens."""

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsontext
from wake_gateway.protocols.jsonrpc import ServerMessage

PROGRESS_TOKEN = "progressToken"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
INITIALIZE, DISCOVER, INITIALIZED = "initialize", "server/discover", "notifications/initialized"
CANCELLED, PROGRESS = "notifications/cancelled", "notifications/progress"

_LF, _CR = b"\n\r"

Message = ServerMessage
"""On stdio, a caller's messages and a server's have the same members."""
encode = msgspec.json.encode


class Meta(msgspec.Struct, frozen=True):
    """The members of a `_meta` that say where a message belongs."""

    progress_token: Raw = msgspec.field(name=PROGRESS_TOKEN, default=jsontext.ABSENT)
    subscription_id: Raw = msgspec.field(name=SUBSCRIPTION_ID, default=jsontext.ABSENT)
    version: Raw = msgspec.field(name="io.modelcontextprotocol/protocolVersion", default=jsontext.ABSENT)


class Params(msgspec.Struct, frozen=True, rename="camel"):
    """The same for `params`, or a `result`."""

    meta: Meta = msgspec.field(name="_meta", default=Meta())
    progress_token: Raw = jsontext.ABSENT
    request_id: Raw = jsontext.ABSENT
    uri: Raw = jsontext.ABSENT


_params = msgspec.json.Decoder(Params).decode
_NO_PARAMS = Params()


def read_params(params: Raw) -> Params:
    return (params and jsontext.leniently(_params, params)) or _NO_PARAMS


def line_for(message: Message, message_id: object) -> bytes:
    """The message with another id, or none, on one line. In JSON a line break can only be space between values."""
    if message.method is None:
        rest = b'"error":%b' % message.error if message.failed else b'"result":%b' % (message.result or b"null")
    elif len(message.params) in (0, 4) and bytes(message.params) in (b"", b"null"):
        rest = b'"method":%b' % encode(message.method)
    else:
        rest = b'"method":%b,"params":%b' % (encode(message.method), message.params)
    if _LF in rest or _CR in rest:
        rest = rest.replace(b"\n", b" ").replace(b"\r", b" ")
    if message_id is None:
        return b'{"jsonrpc":"2.0",%b}' % rest
    return b'{"jsonrpc":"2.0","id":%b,%b}' % (encode(message_id), rest)


def with_member(message: Message, path: tuple[str, ...], value: object) -> Message:
    """The message with one member of its params, or of its result, replaced. All else keeps its bytes."""
    if message.method is None:
        return msgspec.structs.replace(message, result=_replaced(message.result, path, value))
    return msgspec.structs.replace(message, params=_replaced(message.params, path, value))


def _replaced(text: Raw, path: tuple[str, ...], value: object) -> Raw:
    if (pairs := jsontext.pairs(text)) is None:
        return text
    members = {str(key): each for key, each in pairs}
    if path[0] not in members:
        return text
    return Raw(encode(members | {path[0]: _replaced(members[path[0]], path[1:], value) if path[1:] else value}))
