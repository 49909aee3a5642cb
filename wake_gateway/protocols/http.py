"""HTTP messages as values, whichever adapter read them."""

import re
from collections.abc import Iterable
from urllib.parse import quote

import msgspec

type Fields = list[tuple[bytes, bytes]]

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 64 << 20
MAX_CAUSES = 64
"""Clients refuse a reply whose headers are too long."""
MAX_REASON_CHARACTERS = 400

# These describe one connection or one framing, and each adapter writes its own.
HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te trailer transfer-encoding "
    b"upgrade content-length".split()
)
JSON_TYPE = (b"content-type", b"application/json")

_NO_RETRY = (b"x-should-retry", b"false")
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


class Ending(msgspec.Struct, frozen=True):
    """A problem in the caller's own protocol: a whole reply or, once a stream has begun, its last bytes.

    `frame` is None where the stream has no way to say it, and the connection is broken instead.
    """

    reply: Reply
    frame: bytes | None = None

    def explaining(self, problem: Problem) -> "Ending":
        """With a refusal's causes in headers, and an error's message in the status line.

        That line is all that many clients show of a failed CONNECT, or of a card that they couldn't fetch.
        """
        reply = self.reply
        fields, reason = reply.fields, b""
        if shown := [quote(cause, safe=":/@").encode() for cause in problem.causes[:MAX_CAUSES]]:
            fields = [*fields, (b"wake-halt", shown[0]), (b"wake-halts", b",".join(shown)), _NO_RETRY]
        if reply.status >= 400:
            reason = _UNPRINTABLE.sub("?", problem.message[:MAX_REASON_CHARACTERS]).encode()
        return Ending(Reply(reply.status, fields, reply.body, reason), self.frame)


class Refused(Exception):
    """The message can't go on, for a reason that the caller is told."""

    def __init__(self, status: int, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(status, message, (cause,) if cause else ())


class Unreadable(Refused):
    """A request that Wake can't read, or that a server could read another way."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(status, f"Wake refused this request: {why}.", "unreadable-call")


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


def without(fields: Iterable[tuple[bytes, bytes]], names: frozenset[bytes]) -> Fields:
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
