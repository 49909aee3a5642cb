"""MCP's messages, from revision 2024-11-05 to 2026-07-28."""

import base64
import binascii
from typing import Any

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsonrpc, jsontext, sse
from wake_gateway.protocols.http import Ending, Head, Problem, Unreadable, json_reply
from wake_gateway.protocols.jsonrpc import Id, Sent

TOOLS_CALL = "tools/call"
TOOLS_LIST = "tools/list"
LISTEN = "subscriptions/listen"
SESSION_HEADER = b"mcp-session-id"
HEADER_MISMATCH = -32020
MAX_TASKS_FOLLOWED = 256

# The member of `params` that names what each call reaches.
_SUBJECTS = {TOOLS_CALL: "name", "resources/read": "uri", "prompts/get": "name"}
_TASK_METHODS = ("tasks/get", "tasks/result", "tasks/cancel", "tasks/update")
HOUSEKEEPING = frozenset(
    (
        *("initialize", "ping", "server/discover", "logging/setLevel", "completion/complete", "tasks/list"),
        *("prompts/list", "resources/list", "resources/templates/list", "resources/subscribe", "resources/unsubscribe"),
        *("notifications/initialized", "notifications/cancelled", "notifications/progress"),
        *("notifications/roots/list_changed", "notifications/tasks/status", TOOLS_LIST, LISTEN, *_TASK_METHODS[:3]),
    )
)
METHODS = {method.casefold(): method for method in (*_SUBJECTS, *HOUSEKEEPING, *_TASK_METHODS)}

_PARAMS = frozenset(("name", "uri", "arguments", "_meta"))


class Ask(msgspec.Struct, frozen=True):
    """A caller's message, with what Wake needs from its params."""

    sent: Sent
    tool: str | None = None
    meta: Any = None
    arguments: Raw | None = None
    is_later_round: bool = False
    request_state: Any = None
    task_ids: tuple[str, ...] = ()


class Outcome(msgspec.Struct, frozen=True, rename="camel"):
    """The members of a result that say how the call stands."""

    is_error: Any = None
    result_type: Any = None
    request_state: Any = None
    task: Any = None
    task_id: Any = None
    status: Any = None
    content: Raw = jsonrpc.ABSENT
    result: Raw = jsonrpc.ABSENT
    error: Raw = jsonrpc.ABSENT

    @property
    def begun_task(self) -> str | None:
        if self.result_type == "task" and isinstance(self.task_id, str):
            return self.task_id
        return None if self.content else jsontext.text_at(self.task, "taskId")


class HeaderMismatch(Unreadable):
    pass


_outcome = msgspec.json.Decoder(Outcome)


def read_messages(body: bytes) -> tuple[list[Sent], bool]:
    """The messages in a request's body, and whether they came as a batch."""
    jsontext.require_utf8(body)
    if jsontext.opener(body) == b"[":
        return jsonrpc.read_batch(body), True
    return [jsonrpc.read_sent(jsontext.members(body, "its body", jsonrpc.ENVELOPE))], False


def read_ask(sent: Sent, head: Head) -> Ask:
    method = sent.method
    if method is None:
        return Ask(sent)
    jsonrpc.require_spelling(method, METHODS)
    _require_header(head, b"mcp-method", method)
    if subject := _SUBJECTS.get(method):
        params = jsontext.members(sent.params or b"{}", f"the params of {method}", _PARAMS)
        tool = jsonrpc.name_in(params, subject)
        _require_header(head, b"mcp-name", tool)
        is_later = "inputResponses" in params or "requestState" in params
        state = jsontext.value_of(params.get("requestState"))
        return Ask(sent, tool, jsontext.value_of(params.get("_meta")), params.get("arguments"), is_later, state)
    if method in _TASK_METHODS:
        return _read_task_ask(sent, head)
    values = jsontext.object_at(jsontext.value_of(sent.params))
    named = jsontext.object_at(values, "notifications").get("taskIds") if method == LISTEN else None
    task_ids = tuple(each for each in named if isinstance(each, str)) if isinstance(named, list) else ()
    if len(task_ids) > MAX_TASKS_FOLLOWED:
        raise Unreadable(f"a subscription may follow at most {MAX_TASKS_FOLLOWED} tasks")
    return Ask(sent, meta=values.get("_meta"), task_ids=task_ids)


def _read_task_ask(sent: Sent, head: Head) -> Ask:
    """The task decides the origin of the result, so it is read as strictly as a tool's name."""
    params = jsontext.members(sent.params or b"{}", f"the params of {sent.method}", frozenset())
    if any(key != "taskId" and key.replace("_", "").casefold() == "taskid" for key in params):
        raise Unreadable("its params are ambiguous, since some servers would take another key for 'taskId'")
    task_id = jsonrpc.name_in(params, "taskId")
    _require_header(head, b"mcp-name", task_id)
    return Ask(sent, meta=jsontext.value_of(params.get("_meta")), task_ids=(task_id,))


def read_outcome(result: Raw) -> Outcome | None:
    return jsontext.leniently(_outcome, result)


def answer_for(sent: Sent, problem: Problem, code: int | None = None) -> dict[str, Any]:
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
    passed = [answer or item for answer, item in zip(answers, jsontext.items(text, "the reply"), strict=True)]
    return msgspec.json.encode(passed).replace(b"\n", b" ").replace(b"\r", b" ")


def ending_for(unanswered: list[Sent], is_batch: bool, problem: Problem, code: int | None = None) -> Ending:
    answers = [answer_for(sent, problem, code) for sent in unanswered if sent.awaits_answer]
    if not answers:
        # Nobody awaits an answer, and a stream's reader would take an error without an id for a broken message.
        params = {"level": "error", "logger": "wake", "data": problem.message}
        notice = frame_for({"jsonrpc": "2.0", "method": "notifications/message", "params": params})
        return Ending(json_reply(problem.status, jsonrpc.error_for(None, problem, code)), notice)
    # A 403 ends an mcp 1.x client for good.
    reply = json_reply(200 if problem.status == 403 else problem.status, answers if is_batch else answers[0])
    return Ending(reply, b"".join(map(frame_for, answers)))


def cancellation(request_id: Id, reason: str) -> bytes:
    params = {"requestId": request_id, "reason": reason}
    return msgspec.json.encode({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})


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
