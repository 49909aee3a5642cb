"""What was said, as the JSON that the log keeps. Small values are redacted at once, and large ones by the recorder."""

import base64
from collections.abc import Callable, Mapping
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter

import msgspec
from msgspec import Raw

from wake_collector.redaction.redactor import LOOKAHEAD_BYTES, redact
from wake_gateway.capture.splitting import Fragment, Splitter, is_binary, join, literal, valid_utf8
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.contexts import ModelContext

LARGE_BYTES = 16 << 10

_encode = msgspec.json.Encoder().encode
_json, _remarks = attrgetter("json"), attrgetter("kinds", "is_truncated", "pieces")


class LargeValue:
    """A JSON value that has yet to be redacted and split into parts. `size` is about the memory that it holds."""

    __slots__ = ("size", "split")

    def __init__(self, size: int, split: Callable[[Splitter], Fragment]) -> None:
        self.size, self.split = size, split

    def settle(self, fragment: Fragment) -> None:
        """Its parts are in the spool, so the text can go, and a call's second record costs nothing."""
        self.size, self.split = len(fragment.pieces), lambda _: fragment


class Payload(msgspec.Struct, frozen=True, gc=False):
    """A payload, or one value in it. Either `json` holds it, redacted, or else `pieces` do, when joined."""

    json: bytes
    kinds: tuple[str, ...] = ()
    is_truncated: bool = False
    pieces: tuple[bytes | LargeValue, ...] = ()

    @property
    def size(self) -> int:
        return len(self.json) + sum(len(each) if isinstance(each, bytes) else each.size for each in self.pieces)

    def split(self, splitter: Splitter) -> list[Fragment]:
        """A fragment for each of its pieces."""
        pieces = self.pieces or (self.json,)
        return [literal(each) if isinstance(each, bytes) else each.split(splitter) for each in pieces]


NULL = Payload(b"null")
LOST = Payload(b'{"lost":true,"truncated":true}', is_truncated=True)
"""Stands for a payload whose parts were lost on the way to the log. A gap event counts it."""


def _large(size: int, split: Callable[[Splitter], Fragment]) -> Payload:
    return Payload(b"", pieces=(LargeValue(size, split),))


def json_payload(text: bytes | Raw | None, limit: int | None = None) -> Payload:
    """Only what reached nobody has a `limit`. Past it, the value becomes a string that holds the start of `text`."""
    if not text:
        return NULL
    if limit is not None and len(text) > limit:
        start = redact(bytes(memoryview(text)[: limit + LOOKAHEAD_BYTES + 1]), limit)
        return Payload(_encode(start.text.decode(errors="replace")), start.kinds, is_truncated=True)
    if limit is None and len(text) >= LARGE_BYTES:
        return _large(len(text), lambda splitter: splitter.value(text))
    redacted = redact(valid_utf8(text))
    return Payload(redacted.text, redacted.kinds)


def body_payload(body: bytes, limit: int | None = None) -> Payload:
    """A body that may be JSON, other text or neither."""
    if not body or (limit is not None and len(body) > limit):
        return json_payload(body, limit)
    if limit is None and len(body) >= LARGE_BYTES:
        return _large(len(body), lambda splitter: splitter.body(body))
    if not is_binary(body):
        return json_payload(jsontext.as_json(body), limit)
    redacted = redact(body)
    return Payload(b'{"base64":"%b"}' % base64.b64encode(redacted.text), redacted.kinds)


def value_payload(value: object) -> Payload:
    try:
        return json_payload(_encode(value))
    except RecursionError:
        # It could just be read, and can't quite be written. Its event must not be lost with it.
        return marked_truncated(NULL)


def marked_truncated(payload: Payload) -> Payload:
    return msgspec.structs.replace(payload, is_truncated=True)


def object_payload(members: Mapping[str, Payload], *, mark: bool = False) -> Payload:
    """The keys are Wake's own, and need no escaping. `mark` adds "truncated" when any member was truncated."""
    if not any(map(any, map(_remarks, members.values()))):
        return Payload(_template(*members) % tuple(map(_json, members.values())))
    texts: list[bytes] = []
    pieces: list[bytes | LargeValue] = []
    kinds: set[str] = set()
    is_truncated = False
    for key, payload in members.items():
        texts += (b'%b"%b":' % (b"," if texts or pieces else b"{", key.encode()), payload.json)
        if payload.pieces:
            pieces += (b"".join(texts), *payload.pieces)
            texts.clear()
        kinds.update(payload.kinds)
        is_truncated |= payload.is_truncated
    texts.append(b',"truncated":true}' if mark and is_truncated else b"}")
    text, named = b"".join(texts), tuple(sorted(kinds)) if kinds else ()
    return Payload(b"", named, is_truncated, (*pieces, text)) if pieces else Payload(text, named, is_truncated)


@lru_cache(maxsize=64)
def _template(*keys: str) -> bytes:
    return b"{%b}" % b",".join(b'"%b":%%b' % key.encode() for key in keys)


def withheld(payload: Payload) -> Payload:
    """The digest and size of what would have been kept."""

    def digest_of(text: bytes) -> bytes:
        return _encode({"withheld": True, "sha256": sha256(text).hexdigest(), "bytes": len(text)})

    def split(splitter: Splitter) -> Fragment:
        alone = splitter.alone()
        whole = join(payload.split(alone))
        return literal(digest_of(alone.text_of(whole)), whole.kinds.union(payload.kinds))

    return _large(payload.size, split) if payload.pieces else Payload(digest_of(payload.json), payload.kinds)


def context_payload(context: ModelContext, limit: int | None = None) -> Payload:
    """A model's request. Past a `limit` it keeps its newest messages, which are the ones that made it act."""
    body, members = context.body, context.members
    if limit is None and members and len(body) >= LARGE_BYTES:
        return _large(len(body), lambda splitter: splitter.context(context))
    if limit is None or len(body) <= limit:
        return body_payload(body, limit)
    key = "messages" if "messages" in members else "input"
    if key not in members or (messages := jsontext.all_items(members[key])) is None:
        return json_payload(body, limit)
    kept: dict[str, object] = {}
    room = limit // 4
    for name, value in sorted(members.items(), key=lambda member: len(member[1])):
        if name != key and (room := room - len(name.encode()) - len(value) - 4) >= 0:
            kept[name] = value
    room = limit - len(_encode(kept)) - 64
    first = len(messages)
    while first and (room := room - len(messages[first - 1]) - 1) >= 0:
        first -= 1
    if first == len(messages) > 0:
        # Not even the newest fits, so it is kept as a string that holds its start.
        rest = json_payload(_encode(kept | {"dropped_messages": first - 1}), limit)
        newest = json_payload(messages[-1], limit)
        joined = b'%b,"%b":[%b]}' % (rest.json[:-1], key.encode(), newest.json)
        return Payload(joined, tuple(sorted({*rest.kinds, *newest.kinds})), is_truncated=True)
    return marked_truncated(json_payload(_encode(kept | {key: messages[first:], "dropped_messages": first}), limit))
