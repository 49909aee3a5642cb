"""MCP's messages, from revision 2024-11-05 to 2026-07-28."""

import base64
import binascii
import re
import secrets
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsonrpc, jsontext, sse
from wake_gateway.protocols.http import ErrorReply, Head, Problem, Unreadable, json_reply
from wake_gateway.protocols.jsonrpc import ClientMessage, Id
from wake_gateway.protocols.jsontext import ABSENT, value_of

TOOLS_CALL = "tools/call"
TOOLS_LIST = "tools/list"
TASKS_LIST = "tasks/list"
LISTEN = "subscriptions/listen"
SESSION_HEADER = b"mcp-session-id"
_SESSION_HEADERS = (SESSION_HEADER, b"mcp_session_id", b"mcp-session_id", b"mcp_session-id")
HEADER_MISMATCH = -32020
MAX_TASKS_FOLLOWED = 256

# The member of `params` that names what each call reaches.
SUBJECTS = {TOOLS_CALL: "name", "resources/read": "uri", "prompts/get": "name"}
_TASK_METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/update")
LISTINGS = ("prompts/list", "resources/list", "resources/templates/list", TOOLS_LIST)
# The members that each of these methods may have and still say nothing of the caller's own.
_HOUSEKEEPING_PARAMS = {
    **dict.fromkeys((*LISTINGS, TASKS_LIST), "cursor"),
    **dict.fromkeys(_TASK_METHODS[:3], "taskId"),
    **dict.fromkeys(("ping", "server/discover", "notifications/initialized", "notifications/roots/list_changed"), ""),
    "initialize": "protocolVersion capabilities clientInfo",
    "logging/setLevel": "level",
    "notifications/cancelled": "requestId",
    "notifications/progress": "progressToken progress total",
    "notifications/tasks/status": "taskId status createdAt lastUpdatedAt ttl pollInterval",
    LISTEN: "notifications",
}
_PLAIN_PARAMS = {method: frozenset((*keys.split(), "_meta")) for method, keys in _HOUSEKEEPING_PARAMS.items()}
MAX_HOUSEKEEPING_BYTES = 1 << 10
MAX_PLAIN_CURSOR_BYTES = 128
MAX_PLAIN_ERROR_BYTES = 128
_EMPTY = frozenset(("resultType", "_meta"))
HOUSEKEEPING = frozenset((*_PLAIN_PARAMS, "completion/complete", "resources/subscribe", "resources/unsubscribe"))
"""The methods that run no tool, and whose answers have no origin."""
METHODS = {method.casefold(): method for method in (*SUBJECTS, *HOUSEKEEPING, *_TASK_METHODS)}
ENDPOINT_PATHS = frozenset(("", "/", "/mcp", "/mcp/", "/sse", "/sse/"))
"""Where a server is looked for beneath a route: at its upstream, or at the usual paths of a whole host."""
OWN_ENDPOINT = "/.wake/sse/"
"""An HTTP+SSE server may name any path for its POSTs. The client is given one beneath this instead."""
_SESSION_PARAMETER = re.compile(r"(?:mcp[-_]?)?session[-_]?id", re.IGNORECASE)
_PLAIN_META = re.compile(r"io\.modelcontextprotocol/\w+|progressToken|traceparent|tracestate|dev\.wake/parents")
_IS_ERROR = re.compile(rb'"isError"\s*:\s*true')
_PARAMS = frozenset(("name", "uri", "arguments", "_meta"))
# pydantic, on which the Python client is built, reads these as false.
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")


class McpRequest(msgspec.Struct, frozen=True):
    """A caller's message, with what Wake needs from its params."""

    sent: ClientMessage
    tool: str | None = None
    meta: Any = None
    arguments: Raw | None = None
    is_later_round: bool = False
    request_state: Any = None
    task_ids: tuple[str, ...] = ()
    has_content: bool = True
    """False for housekeeping that holds only what the protocol needs."""


class ResultStatus(msgspec.Struct, frozen=True):
    """The members of a result that say how the call stands."""

    is_error: bool = False
    result_type: Any = None
    request_state: Any = None
    begun_task: str | None = None
    status: Any = None
    result: Raw = ABSENT


class _Result(msgspec.Struct, frozen=True, rename="camel"):
    is_error: Raw = ABSENT
    result_type: Raw = ABSENT
    request_state: Raw = ABSENT
    task: Raw = ABSENT
    task_id: Raw = ABSENT
    status: Raw = ABSENT
    content: Raw = ABSENT
    result: Raw = ABSENT


class HeaderMismatch(Unreadable):
    """A routing header that differs from the body. MCP has an error code for it."""


_result = msgspec.json.Decoder(_Result).decode


def read_messages(body: bytes) -> tuple[list[ClientMessage], bool]:
    """The messages in a request's body, and whether they came as a batch."""
    jsontext.require_utf8(body)
    if jsontext.opener(body) == b"[":
        return jsonrpc.read_batch(body), True
    return [jsonrpc.read_client_message(jsontext.members(body, "its body", jsonrpc.ENVELOPE))], False


def sessions_named(head: Head, query: str) -> list[str]:
    """Every session that a server could take the request to be in."""
    if not query and head.headers.keys().isdisjoint(_SESSION_HEADERS):
        return []
    # WSGI and CGI servers take an underscore in a header's name for a hyphen.
    named = [value for name in _SESSION_HEADERS if (value := head.text(name))]
    if any(" " in each for each in named):
        raise Unreadable("it names more than one session")
    return named + sessions_in_query(query) if query else named


def sessions_in_query(query: str) -> list[str]:
    """HTTP+SSE has no header for it, and each server has its own name for the parameter."""
    return [value for key, value in parse_qsl(query) if _SESSION_PARAMETER.fullmatch(key)]


def read_request(sent: ClientMessage, head: Head) -> McpRequest:
    method = sent.method
    if method is None:
        return McpRequest(sent)
    jsonrpc.require_spelling(method, METHODS)
    _require_header(head, b"mcp-method", method)
    if method not in METHODS.values():
        return McpRequest(sent, meta=jsontext.object_at(value_of(sent.params)).get("_meta"))
    params = jsontext.members(sent.params or b"{}", f"the params of {method}", _PARAMS)
    meta = value_of(params.get("_meta"))
    if subject := SUBJECTS.get(method):
        tool = jsonrpc.name_in(params, subject)
        _require_header(head, b"mcp-name", tool)
        is_later = "inputResponses" in params or "requestState" in params
        return McpRequest(sent, tool, meta, params.get("arguments"), is_later, value_of(params.get("requestState")))
    has_content = not (
        params.keys() <= _PLAIN_PARAMS.get(method, frozenset())
        and method in _PLAIN_PARAMS
        and len(sent.params or b"") <= MAX_HOUSEKEEPING_BYTES
        and len(params.get("cursor", b"")) <= MAX_PLAIN_CURSOR_BYTES
        and (meta is None or (isinstance(meta, dict) and all(map(_PLAIN_META.fullmatch, meta))))
    )
    task_ids: tuple[str, ...] = ()
    if method in _TASK_METHODS:
        task_ids = (_task_named(params),)
        _require_header(head, b"mcp-name", task_ids[0])
    elif method == LISTEN:
        task_ids = _tasks_followed(params)
    return McpRequest(sent, meta=meta, task_ids=task_ids, has_content=has_content)


def _task_named(params: jsontext.Members) -> str:
    """The task decides the origin of the result and who may see it, so it is read as strictly as a tool's name."""
    _require_one_spelling(params, "taskId")
    return jsonrpc.name_in(params, "taskId")


def _tasks_followed(params: jsontext.Members) -> tuple[str, ...]:
    _require_one_spelling(params, "notifications")
    wanted = jsontext.members(params.get("notifications", b"{}"), "its notifications", frozenset())
    _require_one_spelling(wanted, "taskIds")
    if bytes(named := wanted.get("taskIds", b"null")) == b"null":
        return ()
    found = jsontext.first_items(named, "its taskIds", MAX_TASKS_FOLLOWED + 1)
    if len(found) > MAX_TASKS_FOLLOWED:
        raise Unreadable(f"a subscription may follow at most {MAX_TASKS_FOLLOWED} tasks")
    return tuple(jsonrpc.name_in({"taskId": each}, "taskId") for each in found)


def _require_one_spelling(found: jsontext.Members, name: str) -> None:
    if any(key != name and key.replace("_", "").casefold() == name.casefold() for key in found):
        raise Unreadable(f"its params are ambiguous, since some servers would take another key for {name!r}")


def read_outcome(result: Raw) -> ResultStatus | None:
    """None when the result is not an object."""
    if (found := jsontext.leniently(_result, result)) is None:
        return None
    flag, result_type = value_of(found.is_error), value_of(found.result_type)
    is_error = flag.lower() not in _FALSE_WORDS if isinstance(flag, str) else bool(flag)
    if result_type is None and found.content:
        return ResultStatus(is_error)
    if result_type != "task" or not isinstance(task := value_of(found.task_id), str):
        task = None if found.content else jsontext.text_at(value_of(found.task), "taskId")
    return ResultStatus(
        is_error, result_type, value_of(found.request_state), task, value_of(found.status), found.result
    )


def says_more_than_asked(method: str, answer: jsonrpc.ServerMessage) -> bool:
    """Whether an answer to housekeeping holds text that the protocol has no need of."""
    if answer.failed:
        return len(answer.error) > MAX_PLAIN_ERROR_BYTES
    return method in ("ping", "logging/setLevel") and not jsontext.object_at(value_of(answer.result)).keys() <= _EMPTY


def resembles_result(text: bytes) -> bool:
    """Whether a reply that Wake can't parse, such as one nested too deeply, may be a good result to its client."""
    return jsontext.opener(text) == b"{" and b'"result"' in text and not _IS_ERROR.search(text)


def answer_for(sent: ClientMessage, problem: Problem, code: int | None = None) -> dict[str, Any]:
    """A tool's own error is the only form whose words reach the model in every framework."""
    if sent.method != TOOLS_CALL or problem.status != 403:
        return jsonrpc.error_for(sent.id, problem, code)
    result = {"content": [{"type": "text", "text": problem.message}], "isError": True, "resultType": "complete"}
    return {"jsonrpc": "2.0", "id": sent.id, "result": result}


def frame_for(answer: dict[str, Any]) -> bytes:
    return sse.frame(msgspec.json.encode(answer), b"message")


def with_answers(text: bytes, answers: list[dict[str, Any] | None]) -> bytes:
    """An upstream's message or batch on one line, with each answer that isn't None in its message's place."""
    if jsontext.opener(text) != b"[":
        return msgspec.json.encode(answers[0])
    passed = [answer or item for answer, item in zip(answers, jsontext.all_items(text) or (), strict=True)]
    return msgspec.json.encode(passed).replace(b"\n", b" ").replace(b"\r", b" ")


def error_reply(
    unanswered: list[ClientMessage], is_batch: bool, problem: Problem, code: int | None = None
) -> ErrorReply:
    answers = [answer_for(sent, problem, code) for sent in unanswered if sent.awaits_answer]
    if not answers:
        # Nobody awaits an answer, and a stream's reader would take an error without an id for a broken message.
        params = {"level": "error", "logger": "wake", "data": problem.message}
        notice = frame_for({"jsonrpc": "2.0", "method": "notifications/message", "params": params})
        return ErrorReply(json_reply(problem.status, jsonrpc.error_for(None, problem, code)), notice)
    # A 403 ends an mcp 1.x client for good.
    reply = json_reply(200 if problem.status == 403 else problem.status, answers if is_batch else answers[0])
    return ErrorReply(reply, b"".join(map(frame_for, answers)))


def cancellation(request_id: Id, reason: str) -> bytes:
    params = {"requestId": request_id, "reason": reason}
    return msgspec.json.encode({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})


def task_cancellation(task_id: str, meta: Any) -> bytes:
    """`meta` is that of the request which began the task. From 2026-07-28 on, it names the revision and the client."""
    own = {key: value for key, value in jsontext.object_at(meta).items() if key.startswith("io.modelcontextprotocol/")}
    params = {"taskId": task_id} | ({"_meta": own} if own else {})
    request_id = f"wake-cancel-{secrets.token_hex(8)}"
    return msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, "method": "tasks/cancel", "params": params})


def header_value(text: str) -> bytes:
    """Text as `Mcp-Name` carries it."""
    is_plain = text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?base64?")
    return text.encode() if is_plain else b"=?base64?%b?=" % base64.b64encode(text.encode())


def _require_header(head: Head, name: bytes, expected: str) -> None:
    """Routers act on these headers without reading the body, and older servers don't compare the two."""
    value = head.headers.get(name)
    if value is None:
        return
    if value.startswith(b"=?base64?") and value.endswith(b"?="):
        try:
            value = base64.b64decode(value[9:-2], validate=True)
        except binascii.Error:
            value = b""
    if value != expected.encode():
        raise HeaderMismatch(f"its {name.decode()} header doesn't match its body")
