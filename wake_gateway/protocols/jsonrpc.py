"""JSON-RPC 2.0, which MCP and A2A share."""

from typing import Any

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Problem, Unreadable

MAX_BATCH = 256
MAX_NAME_CHARACTERS = 4096
# Outside the range that JSON-RPC reserves, where clients give codes meanings of their own.
REFUSED = -31001
FAILED = -31002

ENVELOPE = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
ABSENT = Raw()

type Id = str | int | float


class Sent(msgspec.Struct, frozen=True):
    """A caller's message: a request, a notification (no id) or an answer to the server (no method)."""

    id: Id | None
    method: str | None
    params: Raw | None
    answer: Raw | None = None

    @property
    def awaits_answer(self) -> bool:
        return self.id is not None and self.method is not None


class Received(msgspec.Struct, frozen=True):
    """An upstream's message. A member that is missing is empty, and so false."""

    id: Any = None
    method: Any = None
    params: Raw = ABSENT
    result: Raw = ABSENT
    error: Raw = ABSENT

    @property
    def failed(self) -> bool:
        return bool(self.error) and (len(self.error) != 4 or bytes(self.error) != b"null")


_received: msgspec.json.Decoder[Received | list[Received]] = msgspec.json.Decoder(Received | list[Received])


def read_batch(body: bytes) -> list[Sent]:
    found = jsontext.items(body, "its body")
    if not 0 < len(found) <= MAX_BATCH:
        raise Unreadable(f"a batch must hold 1 to {MAX_BATCH} messages")
    messages = [read_sent(jsontext.members(item, "a message of its batch", ENVELOPE)) for item in found]
    ids = [id_key(message.id) for message in messages if message.method and message.id is not None]
    if len(set(ids)) < len(ids):
        raise Unreadable("its batch is ambiguous, since two requests share an id")
    return messages


def read_sent(envelope: jsontext.Members) -> Sent:
    if "jsonrpc" not in envelope or jsontext.value_of(envelope["jsonrpc"]) != "2.0":
        raise Unreadable('its body is not JSON-RPC, since it lacks "jsonrpc": "2.0"')
    request_id = jsontext.value_of(envelope.get("id"))
    if type(request_id) not in (str, int, float, type(None)) or len(envelope.get("id", b"")) > MAX_NAME_CHARACTERS:
        raise Unreadable("its JSON-RPC id must be a short string or a number")
    answer = envelope.get("result") or envelope.get("error")
    if ("method" in envelope) == (answer is not None):
        raise Unreadable("its body is not JSON-RPC, since a message has either a method, or a result or error")
    if answer is not None:
        return Sent(request_id, None, None, answer)
    params = envelope.get("params")
    if params is not None and len(params) == 4 and bytes(params) == b"null":
        params = None
    return Sent(request_id, name_in(envelope, "method"), params)


def name_in(found: jsontext.Members, key: str) -> str:
    """A member that names what is called. Some servers trim a name or stop at a NUL, which would make it another."""
    name = jsontext.value_of(found.get(key))
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise Unreadable(f"its {key} must be a string of 1 to {MAX_NAME_CHARACTERS} characters")
    if name != name.strip() or (not name.isprintable() and min(name) < " "):
        raise Unreadable(f"its {key} is ambiguous, since it holds a control character or has space at an end")
    return name


def require_spelling(method: str, known: dict[str, str]) -> None:
    """`known` maps each folded method to its spelling."""
    if (spelling := known.get(method.casefold(), method)) != method:
        raise Unreadable(f"its method is ambiguous, since some servers would take {method!r} for {spelling!r}")


def read_received(text: bytes) -> list[Received] | None:
    found = jsontext.leniently(_received, text)
    return [found] if isinstance(found, Received) else found


def id_key(request_id: object) -> str:
    """Clients and servers take 1, 1.0 and "1" for one id."""
    return str(int(request_id) if isinstance(request_id, float) and request_id.is_integer() else request_id)


def error_for(request_id: Id | None, problem: Problem, code: int | None = None) -> dict[str, Any]:
    error: dict[str, Any] = {"code": code or (REFUSED if problem.causes else FAILED), "message": problem.message}
    if problem.causes:
        error["data"] = {"halt": problem.causes[0], "halts": problem.causes}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}
