"""JSON-RPC 2.0, which MCP and A2A share."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Problem, Unreadable
from wake_gateway.protocols.jsontext import ABSENT

MAX_BATCH = 256
MAX_NAME_CHARACTERS = 4096
# Outside the range that JSON-RPC reserves, where clients give codes meanings of their own.
REFUSED = -31001
FAILED = -31002

ENVELOPE = frozenset(("jsonrpc", "id", "method", "params", "result", "error"))
_REQUEST, _ANSWER = ENVELOPE - {"result", "error"}, ENVELOPE - {"method", "params"}
_ID = rb'"id"\s*:\s*(-?\d{1,30}|"[^"\\]{0,200}")\s*'
_ID_FIRST, _ID_LAST = re.compile(_ID + b","), re.compile(_ID + rb'(?:,\s*"\w+"\s*:\s*"[^"]*"\s*)*\}\s*$')
_METHOD = re.compile(rb'"method"\s*:\s*"([\w/]{1,100})"')

type Id = str | int | float


class ClientMessage(msgspec.Struct, frozen=True):
    """A caller's message: a request, a notification (no id) or an answer to the server (no method)."""

    id: Id | None
    method: str | None
    params: Raw | None
    answer: Raw | None = None
    extra: Raw | None = None
    """An object of the members that JSON-RPC doesn't define, if it has any."""

    @property
    def awaits_answer(self) -> bool:
        return self.id is not None and self.method is not None


class ServerMessage(msgspec.Struct, frozen=True):
    """An upstream's message. A member that is missing is empty, and so false."""

    id: Id | None = None
    method: str | None = None
    params: Raw = ABSENT
    result: Raw = ABSENT
    error: Raw = ABSENT

    @property
    def failed(self) -> bool:
        return bool(self.error) and (len(self.error) != 4 or bytes(self.error) != b"null")


_server_message = msgspec.json.Decoder(ServerMessage).decode


def read_batch(body: bytes) -> list[ClientMessage]:
    found = jsontext.first_items(body, "its body", MAX_BATCH + 1)
    if not 0 < len(found) <= MAX_BATCH:
        raise Unreadable(f"a batch must hold 1 to {MAX_BATCH} messages")
    messages = [read_client_message(jsontext.members(item, "a message of its batch", ENVELOPE)) for item in found]
    ids = [id_key(message.id) for message in messages if message.method and message.id is not None]
    if len(set(ids)) < len(ids):
        raise Unreadable("its batch is ambiguous, since two requests share an id")
    return messages


def read_client_message(envelope: jsontext.Members) -> ClientMessage:
    if "jsonrpc" not in envelope or jsontext.value_of(envelope["jsonrpc"]) != "2.0":
        raise Unreadable('its body is not JSON-RPC, since it lacks "jsonrpc": "2.0"')
    request_id = jsontext.value_of(envelope.get("id"))
    if type(request_id) not in (str, int, float, type(None)) or len(envelope.get("id", b"")) > MAX_NAME_CHARACTERS:
        raise Unreadable("its JSON-RPC id must be a short string or a number")
    answer = envelope.get("result") or envelope.get("error")
    if ("method" in envelope) == (answer is not None):
        raise Unreadable("its body is not JSON-RPC, since a message has either a method, or a result or error")
    extra = None
    if not envelope.keys() <= _REQUEST and (unknown := envelope.keys() - (_ANSWER if answer else _REQUEST)):
        extra = Raw(msgspec.json.encode({key: envelope[key] for key in sorted(unknown)}))
    if answer is not None:
        return ClientMessage(request_id, None, None, answer, extra)
    params = envelope.get("params")
    if params is not None and len(params) == 4 and bytes(params) == b"null":
        params = None
    return ClientMessage(request_id, name_in(envelope, "method"), params, None, extra)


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


def skim(start: bytes, end: bytes) -> ClientMessage | None:
    """The id and method at the two ends of a request that is not read whole, by which to address its refusal."""
    start = start.partition(b'"params"')[0]
    method, request_id = _METHOD.search(start), _ID_FIRST.search(start) or _ID_LAST.search(end)
    return ClientMessage(jsontext.value_of(request_id[1]), method[1].decode(), None) if method and request_id else None


def read_server_messages(text: bytes) -> list[ServerMessage] | None:
    """An upstream's message or batch. None when it is neither."""
    if (alone := jsontext.leniently(_server_message, text)) is not None:
        return [alone]
    items: list[Any] | None = jsontext.all_items(text) if jsontext.opener(text) == b"[" else None
    found = [message for item in items or () if (message := jsontext.leniently(_server_message, item)) is not None]
    return found if items is not None and len(found) == len(items) else None


def id_key(request_id: object) -> str:
    """Clients and servers take 1, 1.0 and "1" for one id."""
    return str(int(request_id) if isinstance(request_id, float) and request_id.is_integer() else request_id)


def error_for(request_id: Id | None, problem: Problem, code: int | None = None) -> dict[str, Any]:
    error: dict[str, Any] = {"code": code or (REFUSED if problem.causes else FAILED), "message": problem.message}
    if problem.causes:
        error["data"] = {"halt": problem.causes[0], "halts": problem.causes}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}
