"""A2A's requests, in versions 0.3 and 1.0, over JSON-RPC and REST."""

import re
from enum import Enum, auto
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsonrpc, jsontext, sse
from wake_gateway.protocols.http import Ending, Problem, Refused, Reply, Unreadable, json_reply


class Operation(Enum):
    MESSAGE = auto()
    """Anything that carries the caller's words to the receiver, unknown methods included."""
    SUBSCRIBE = auto()
    QUERY = auto()
    """Reads or cancels tasks: only the reply has content."""
    CARD = auto()
    EXTENDED_CARD = auto()
    SET_PUSH = auto()


_OPERATIONS = {
    method: operation
    for operation, methods in {
        Operation.MESSAGE: "SendMessage SendStreamingMessage message/send message/stream",
        Operation.SUBSCRIBE: "SubscribeToTask tasks/resubscribe",
        Operation.QUERY: "GetTask ListTasks CancelTask tasks/get tasks/cancel GetTaskPushNotificationConfig "
        "ListTaskPushNotificationConfigs DeleteTaskPushNotificationConfig tasks/pushNotificationConfig/get "
        "tasks/pushNotificationConfig/list tasks/pushNotificationConfig/delete",
        Operation.EXTENDED_CARD: "GetExtendedAgentCard agent/getAuthenticatedExtendedCard",
        Operation.SET_PUSH: "CreateTaskPushNotificationConfig SetTaskPushNotificationConfig "
        "tasks/pushNotificationConfig/set tasks/pushNotification/set",
    }.items()
    for method in methods.split()
}
METHODS = {method.casefold(): method for method in _OPERATIONS}
CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")

_OLD_STREAMS = ("message/stream", "tasks/resubscribe")
# Version 0.3's protobuf calls the message `request`.
_CARRIERS = frozenset(("message", "request"))
_PARAMS = _CARRIERS | {"configuration", "id"}
_BODY = _PARAMS | jsonrpc.ENVELOPE
_TASK_PATH = re.compile(r"/tasks/([^/]+?)(?::(subscribe|cancel))?/?$", re.IGNORECASE)
_LAST_STEP = re.compile(r"/(?:message(?::|%3a)\w+|tasks/[^/]+)/?$", re.IGNORECASE)


class Request(msgspec.Struct, frozen=True):
    """`sent` is None on REST, where `method` is the HTTP method."""

    operation: Operation
    method: str
    sent: jsonrpc.Sent | None = None
    content: bytes | Raw | None = None
    metadata: Any = None
    task_id: str | None = None
    wants_push: bool = False


class _Message(msgspec.Struct):
    metadata: Any = None
    taskId: Any = None
    task_id: Any = None


_message = msgspec.json.Decoder(_Message)


def read_request(method: str, path: str, body: bytes) -> Request:
    """`path` is normal, and relative to the route. The body decides, and the path only where the body is silent."""
    found: jsontext.Members = {}
    if body:
        jsontext.require_utf8(body)
        found = jsontext.members(body, "its body", _BODY)
    is_rpc = "method" in found or "jsonrpc" in found
    if is_rpc and not found.keys() <= jsonrpc.ENVELOPE and (_PARAMS - {"id"}) & found.keys():
        raise Unreadable("its body is ambiguous, since it reads both as JSON-RPC and as a REST message")
    if method in ("POST", "PUT", "PATCH") and "pushnotificationconfig" in path.casefold():
        return Request(Operation.SET_PUSH, method, content=body or None)
    if is_rpc:
        return _read_rpc(jsonrpc.read_sent(found))
    if _CARRIERS & found.keys():
        return _read_params(Operation.MESSAGE, method, None, body, found)
    return _read_rest(method, path, body)


def refuse_push() -> Refused:
    message = (
        "Wake refused this request: a push notification would carry the task's results around the gateway. "
        "Stream the task or poll it instead."
    )
    return Refused(403, message, "around-gateway")


def ending_for(request: Request | None, problem: Problem) -> Ending:
    status = problem.status
    if request is None or request.sent is not None:
        request_id = request.sent.id if request and request.sent else None
        error = jsonrpc.error_for(request_id, problem)
        status = 200 if status == 403 and request else status
    else:
        # Version 1.0's client shows the message of an error whose reason it knows. Version 0.3's looks at the top.
        info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "UNSUPPORTED_OPERATION"}
        details = [info | {"domain": "a2a-protocol.org"}]
        name = "PERMISSION_DENIED" if status == 403 else "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT"
        error = {"error": {"code": status, "status": name, "message": problem.message, "details": details}}
        error |= {"type": "UnsupportedOperationError", "message": problem.message}
    reply = json_reply(status, error)
    frame = sse.frame(reply.body, b"error")
    if status == 200 and request is not None and request.method in _OLD_STREAMS:
        # Version 0.3's client reads nothing of a reply to these that is not a stream.
        reply = Reply(status, [(b"content-type", b"text/event-stream")], frame)
    return Ending(reply, frame)


def cancellation(request: Request, target: str, task_id: str) -> tuple[str, bytes]:
    """The target and body of the POST that cancels a task, in the version and binding of `request`."""
    if request.sent is None:
        return f"{_LAST_STEP.sub('', target.partition('?')[0])}/tasks/{quote(task_id, safe='')}:cancel", b"{}"
    params = {"id": task_id}
    if tenant := jsontext.text_at(jsontext.value_of(request.sent.params), "tenant"):
        params["tenant"] = tenant
    method = "tasks/cancel" if "/" in request.method else "CancelTask"
    return target, msgspec.json.encode({"jsonrpc": "2.0", "id": "wake-cancel", "method": method, "params": params})


def _read_rpc(sent: jsonrpc.Sent) -> Request:
    if sent.method is None:
        raise Unreadable("its JSON-RPC message has no method")
    jsonrpc.require_spelling(sent.method, METHODS)
    operation = _OPERATIONS.get(sent.method, Operation.MESSAGE)
    if sent.method not in _OPERATIONS and sent.params and jsontext.opener(sent.params) == b"[":
        return Request(operation, sent.method, sent, sent.params)
    params = jsontext.members(sent.params or b"{}", f"the params of {sent.method}", _PARAMS)
    if _CARRIERS & params.keys():
        operation = Operation.MESSAGE
    return _read_params(operation, sent.method, sent, sent.params, params)


def _read_params(
    operation: Operation, method: str, sent: jsonrpc.Sent | None, content: bytes | Raw | None, params: jsontext.Members
) -> Request:
    if operation is not Operation.MESSAGE:
        task_id = jsontext.value_of(params.get("id"))
        return Request(operation, method, sent, content, task_id=task_id if isinstance(task_id, str) else None)
    message = jsontext.leniently(_message, params.get("message") or params.get("request") or b"{}") or _Message()
    task_id = message.taskId or message.task_id
    task_id = task_id if isinstance(task_id, str) else None
    return Request(operation, method, sent, content, message.metadata, task_id, _wants_push(params))


def _wants_push(params: jsontext.Members) -> bool:
    """Each version and binding has its own name for the webhook, and every one of them says "push"."""
    found = dict(params)
    if (configuration := params.get("configuration")) and jsontext.opener(configuration) != b"n":
        found |= jsontext.members(configuration, "its configuration", frozenset())
    return any("push" in key.casefold() and bytes(value) not in (b"null", b"{}") for key, value in found.items())


def _read_rest(method: str, path: str, body: bytes) -> Request:
    task = _TASK_PATH.search(path)
    if task and (task[2] or not body):
        operation = Operation.SUBSCRIBE if (task[2] or "").lower() == "subscribe" else Operation.QUERY
        return Request(operation, method, task_id=task[1])
    if not path.strip("/") and (body or method == "POST"):
        raise Unreadable("its body is neither JSON-RPC nor an A2A message")
    if body or method not in ("GET", "HEAD", "OPTIONS", "DELETE"):
        return Request(Operation.MESSAGE, method, content=body or None)
    folded = path.casefold().rstrip("/")
    if folded.endswith(CARD_PATHS):
        return Request(Operation.CARD, method)
    return Request(
        Operation.EXTENDED_CARD if folded.endswith(("/extendedagentcard", "/card")) else Operation.QUERY, method
    )
