"""HTTP messages as values."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

type Fields = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 64 << 20
MAX_CAUSES = 64
"""Clients refuse a reply whose headers are too long."""
MAX_REASON_CHARACTERS = 400

# These describe one connection or one framing, and the gateway writes its own.
HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te trailer transfer-encoding "
    b"upgrade content-length".split()
)
JSON_TYPE = (b"content-type", b"application/json")

_UNPRINTABLE = re.compile(r"[^ -~]")


class Head(msgspec.Struct, frozen=True):
    """A request before its body. `headers` is `index(fields)`."""

    method: str
    target: str
    fields: Fields
    headers: dict[bytes, bytes]

    def text(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")


class Reply(msgspec.Struct, frozen=True):
    """A whole HTTP response."""

    status: int
    fields: Fields
    body: bytes = b""
    reason: bytes = b""
    """The status line's words, where they aren't the usual ones."""


class Problem(msgspec.Struct, frozen=True):
    """Why Wake answers in the upstream's place. With `causes` it is a refusal, and without, a failure."""

    status: int
    message: str
    causes: tuple[str, ...] = ()
    details: Mapping[str, Any] = {}
    """What a refusal's `denied` event adds."""

    @property
    def is_temporary(self) -> bool:
        """Whether the same request may succeed in a moment."""
        return self.status in (408, 429) or self.status >= 500


class ErrorReply(msgspec.Struct, frozen=True):
    """A problem in the caller's own protocol: a whole reply or, once a stream has begun, its last bytes.

    `frame` is None where the stream has no way to say it, and the connection is broken instead.
    """

    reply: Reply
    frame: bytes | None = None

    def explaining(self, problem: Problem) -> "ErrorReply":
        """With a refusal's causes and advice on retrying in headers, and an error's message in the status line.

        That line is all that many clients show of a failed CONNECT, or of a card that they couldn't fetch.
        """
        reply = self.reply
        fields, reason = list(reply.fields), b""
        if shown := [quote(cause, safe=":/@").encode() for cause in problem.causes[:MAX_CAUSES]]:
            fields += [(b"wake-halt", shown[0]), (b"wake-halts", b",".join(shown))]
        if not problem.is_temporary:
            fields.append((b"x-should-retry", b"false"))
        elif problem.status in (429, 503):
            fields.append((b"retry-after", b"1"))
        if reply.status >= 400:
            reason = _UNPRINTABLE.sub("?", problem.message[:MAX_REASON_CHARACTERS]).encode()
        return ErrorReply(Reply(reply.status, fields, reply.body, reason), self.frame)


class Refused(Exception):
    """The message can't go on, for a reason that the caller is told."""

    def __init__(self, status: int, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(status, message, (cause,) if cause else ())


class Unreadable(Refused):
    """A request that Wake can't read, or that a server could read another way."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(status, f"Wake refused this request: {why}.", "unreadable-call")


class NotServed(Refused):
    """A method and path that the route's protocol doesn't define, and that the route doesn't list."""

    def __init__(self, served: str, method: str, path: str) -> None:
        why = f"this route serves only {served}, and its `paths` doesn't add {method} {path[:200] or '/'}"
        super().__init__(403, f"Wake refused this request: {why}.", "path-not-served")


class NotOwner(Refused):
    """The request names a session, task, context or stream of another agent's."""

    def __init__(self, what: str) -> None:
        message = f"Wake refused this request: the {what} that it names belongs to another agent. Start your own."
        super().__init__(403, message, "not-owner")


def index(fields: Fields) -> dict[bytes, bytes]:
    """Lowercase names, with the values of a repeated header joined by ", "."""
    headers = {name.lower(): value for name, value in fields}
    if len(headers) < len(fields):
        repeated: dict[bytes, list[bytes]] = {}
        for name, value in fields:
            repeated.setdefault(name.lower(), []).append(value)
        headers = {name: b", ".join(values) for name, values in repeated.items()}
    return headers


def size_of(fields: Fields) -> int:
    return sum(len(name) + len(value) + 4 for name, value in fields)


def without(fields: Iterable[tuple[bytes, bytes]], names: Container[bytes]) -> Fields:
    return [field for field in fields if field[0].lower() not in names]


def media_type(headers: dict[bytes, bytes]) -> bytes:
    return headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


def is_json_type(media: bytes) -> bool:
    return media.endswith((b"/json", b"+json"))


def json_reply(status: int, value: object) -> Reply:
    return Reply(status, [JSON_TYPE], msgspec.json.encode(value))


def plain_error(problem: Problem) -> Reply:
    return json_reply(problem.status, {"error": {"code": problem.status, "message": problem.message}})


def size_in_words(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"
