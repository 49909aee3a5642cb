"""One MCP request, from its admission until its answer, wherever and whenever that arrives."""

import secrets
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake.schema.link import MAX_PARENTS, Link
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import NULL, Payload, json_payload
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers import effects
from wake_gateway.core.handlers.denials import MAX_INPUT_BYTES, DeniedCall, denied_event
from wake_gateway.core.handlers.effects import Effect
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols import jsontext, mcp
from wake_gateway.protocols.http import JSON_TYPE, Problem, size_of
from wake_gateway.protocols.jsonrpc import ClientMessage, ServerMessage

UNMATCHED_RESULT = Problem(
    502,
    "Wake withheld this result, because it can't tell which call it answers: the call is too old, or went through "
    "another gateway. The tool has probably run, so check before you call it again.",
)
_BASE_BYTES = 4 << 10
_OWN_REQUEST = [JSON_TYPE, (b"accept", b"application/json, text/event-stream"), (b"last-event-id", b"")]


class Continuation(msgspec.Struct, frozen=True):
    """The call that began a task, or whose result asked for another round. It is kept in the brake's state."""

    tool: str
    method: str
    caller: str
    link: Link
    ticket: str = ""
    format: int = 1


class McpCall:
    """One message of a caller's. Its methods add their effects to `out`. Housekeeping has no `origin`."""

    cursor: object = None
    """The page that a listing asks for."""
    counts_answer = False

    def __init__(self, context: RequestContext, request: mcp.McpRequest, session: str | None) -> None:
        self.context = context
        self.session = session
        self.method = request.sent.method or ""
        # Only what a refusal needs, since the params hold the whole body in memory.
        self.sent = ClientMessage(request.sent.id, request.sent.method, None)
        self.tool = request.tool
        self.task_id = request.task_ids[0] if request.task_ids and self.method != mcp.LISTEN else None
        self.link = context.link(request.meta)
        self.continued_key: str | None = None
        self.carrier: RequestContext | None = None
        """The request whose stream will bring the answer, if that is not the call's own."""
        self.last_event_id: bytes | None = None
        self.is_open = True
        self.refusal: Problem | None = None
        self.begun_task: str | None = None
        self.input = NULL
        self._request: mcp.McpRequest | None = request
        self._is_counted = False
        self._trace = Trace()
        self._earlier: Continuation | None = None
        self._event: Event | None = None
        self._latest: Event | None = None
        """The event that holds its last result."""
        has_origin = self.method and (self.method not in mcp.HOUSEKEEPING or context.http_tool is not None)
        self.origin = f"tool:{label(request.tool or self.method)}" if has_origin else None
        if request.is_later_round:
            self.continued_key = self._key_of_round(request, request.request_state)
        elif self.task_id is not None:
            self.continued_key = _task_key(context, self.task_id)
        elif self.method == mcp.TOOLS_LIST:
            self.cursor = jsontext.object_at(jsontext.value_of(request.sent.params)).get("cursor")

    @property
    def is_poll(self) -> bool:
        return self.task_id is not None and self.method in mcp.HOUSEKEEPING

    @property
    def params(self) -> msgspec.Raw | None:
        """Until the call is settled."""
        return self._request.sent.params if self._request else None

    @property
    def size(self) -> int:
        """About how much memory it keeps."""
        head = self.context.head
        return _BASE_BYTES + 3 * len(head.target) + size_of(head.fields) + self.input.size + len(self.params or b"")

    def recall(self, found: Mapping[str, bytes]) -> None:
        """Ties a poll to its task, and a later round to the result that asked for it."""
        if kept := found.get(self.continued_key or ""):
            self._earlier = msgspec.json.decode(kept, type=Continuation)

    def call(self) -> Call:
        call = self.context.call(self.tool, self._request.arguments if self._request else None, trace=self._trace)
        ticket = self._earlier.ticket if self._earlier else None
        return msgspec.structs.replace(call, continues=True, ticket=ticket) if ticket else call

    def begin(self, spent_tickets: Collection[str], out: list[Effect]) -> None:
        request = self._request
        assert request is not None
        if self._earlier is not None and self._earlier.ticket in spent_tickets:
            self._earlier = None
        self.continue_earlier()
        if request.sent.extra:
            self.context.events.added["extra"] = json_payload(request.sent.extra)
        says_more = request.has_content or self.context.events.added
        if says_more or (self.origin is not None and not self.is_poll):
            self.input = json_payload(request.sent.params or request.sent.answer)
            self._event = self._draft(self.context, jsontext.text_at(request.meta, "claudecode/toolUseId"))
            out.append(effects.Begin(self._event, self.context.events.payload({"input": self.input})))

    def continue_earlier(self) -> None:
        if (earlier := self._earlier) is not None:
            self.origin = f"tool:{label(earlier.tool)}"
            parents = (*earlier.link.parents, *self.link.parents[: MAX_PARENTS - 1])
            self.link = Link(earlier.link.trace_id, earlier.link.span_id, parents)

    def denied_call(self) -> DeniedCall:
        if self._event is not None:
            return DeniedCall.recorded(self.method, self._event, self.tool)
        params = self._request and (self._request.sent.params or self._request.sent.answer)
        said = json_payload(params, MAX_INPUT_BYTES) if params else None
        return DeniedCall(self.method or "response", self.link, said, self.tool)

    def answer(self, message: ServerMessage, reader: RequestContext, out: list[Effect]) -> Problem | None:
        """Records an answer on its way to `reader`. A problem that is returned goes in its place."""
        if self.refusal is not None:
            return self.refusal
        outcome = None if message.failed else mcp.read_outcome(message.result)
        self.enter(reader, out)
        if self.counts_answer and self.is_open:
            out.append(effects.CountAnswer(self.call(), message.error if message.failed else message.result))
        problem = None
        if self.is_poll:
            problem = self._answer_poll(message, outcome, reader, out)
        elif self.origin is not None or self._event is not None or mcp.says_more_than_asked(self.method, message):
            is_ok = self._judge(message, outcome, out)
            self._record(json_payload(message.error if message.failed else message.result), is_ok, reader, out)
        if self._trace.is_followed and self.origin is not None and problem is None:
            said = message.error if message.failed else message.result
            out.append(effects.NoteResult(reader, self.origin, said, "mcp", self._latest, self.call()))
        self.settle()
        return problem

    def count_success(self, out: list[Effect]) -> None:
        """Once, however often a resumed stream brings the result again."""
        if self.tool is not None and not self._is_counted:
            self._is_counted = True
            out.append(effects.CountSuccess(self.context.call(self.tool)))

    @property
    def is_recorded(self) -> bool:
        return self._event is not None

    def enter(self, reader: RequestContext, out: list[Effect]) -> None:
        if self.origin is not None:
            out.append(effects.AddOrigin(reader, self.origin))
            if reader.caller is not self.context.caller:
                out.append(effects.AddOrigin(self.context, self.origin))

    def give_up(
        self,
        out: list[Effect],
        output: Payload | None = None,
        is_ok: bool | None = None,
        *,
        even_housekeeping: bool = False,
    ) -> None:
        """Records the call without its answer. One that still comes becomes a further event."""
        if self.is_open and (self._event is not None or even_housekeeping):
            self._record(output, is_ok, self.context, out)
        self.settle()

    def settle(self) -> None:
        self.is_open = False
        self._request, self.input = None, NULL

    def cut(self, problem: Problem, out: list[Effect]) -> None:
        """For a call whose own request has ended, while its answer is still awaited."""
        if not self.is_open:
            return
        denied = self.denied_call()
        self.cancel(problem, out)
        self.give_up(out)
        # Recorded first, so that the caller never learns of a cut that a crash could keep from the log.
        out.append(denied_event(self.context, denied, problem, is_cut=True))
        if self.carrier is not None:
            out.append(effects.Inject(self.carrier, mcp.frame_for(mcp.answer_for(self.sent, problem))))

    def cancel(self, problem: Problem, out: list[Effect]) -> None:
        """Without a session, closing the connection is the cancellation."""
        self.refusal = problem
        if self.session is not None and self.sent.id is not None and self.method != "initialize":
            body = mcp.cancellation(self.sent.id, "Stopped by Wake.")
            # A notification has no id, so these headers would contradict it.
            own = [*_OWN_REQUEST, (b"mcp-method", b""), (b"mcp-name", b"")]
            out.append(effects.Send(self.context.outgoing(body, own, "POST")))
        self.cancel_task(out)

    def cancel_task(self, out: list[Effect]) -> None:
        """Cancels the task only if this caller began it, so halting a sub-agent spares its parent's task."""
        if self.task_id is not None and self._is_callers_task():
            key = _task_key(self.context, self.task_id)
            out += (effects.Send(self._task_cancellation(self.task_id)), effects.TaskStopped(key))

    def _judge(self, message: ServerMessage, outcome: mcp.ResultStatus | None, out: list[Effect]) -> bool | None:
        """Whether the call went well, or None while that isn't known."""
        if outcome is None or self.tool is None:
            return False if message.failed else None
        if (task_id := outcome.begun_task) is not None:
            self.begun_task = self.context.owned_id("task", task_id)
            out.append(self._remember(_task_key(self.context, task_id), "", self.begun_task))
            out.append(self._task_running(task_id, self._own_link()))
        elif outcome.result_type == "input_required":
            if self._request is not None:
                key = self._key_of_round(self._request, outcome.request_state)
                out.append(self._remember(key, secrets.token_hex(16)))
        else:
            if not outcome.is_error:
                self.count_success(out)
            return not outcome.is_error
        return None

    def _answer_poll(
        self, message: ServerMessage, outcome: mcp.ResultStatus | None, reader: RequestContext, out: list[Effect]
    ) -> Problem | None:
        assert self.task_id is not None
        final, has_failed, status = outcome, message.failed, outcome and outcome.status
        if self.method != "tasks/result":
            final = mcp.read_outcome(outcome.result) if outcome and outcome.result else None
            has_failed = status == "failed"
        if status != "working" or final:
            out += [effects.TaskStopped(_task_key(self.context, self.task_id))] * (outcome is not None)
        elif self._earlier is not None and self._is_callers_task():
            out.append(self._task_running(self.task_id, self._earlier.link))
        has_news = bool(final or has_failed or status == "input_required")
        if has_news and self._earlier is None:
            self.give_up(out)
            return None if message.failed else UNMATCHED_RESULT
        # Only the task's owner and its relatives get this far, and a charter on them must count the result.
        is_ok = False if has_failed else None if final is None else not final.is_error
        if is_ok and self._earlier is not None:
            out.append(effects.CountSuccess(self.context.call(self._earlier.tool), self.task_id))
        if has_news or (self._event is not None and self.is_open):
            self.input = json_payload(self.params) if self.input is NULL else self.input
            self._record(json_payload(message.error if message.failed else message.result), is_ok, reader, out)
        return None

    def _is_callers_task(self) -> bool:
        return self._earlier is not None and self._earlier.caller == self.context.caller.name

    def _task_running(self, task_id: str, link: Link) -> effects.TaskRunning:
        key = _task_key(self.context, task_id)
        return effects.TaskRunning(key, self.context, self._task_cancellation(task_id), task_id, link)

    def _task_cancellation(self, task_id: str) -> Outgoing:
        is_routed = b"mcp-method" in self.context.head.headers
        routing = [(b"mcp-method", b"tasks/cancel" * is_routed), (b"mcp-name", mcp.header_value(task_id) * is_routed)]
        body = mcp.task_cancellation(task_id, self._request.meta if self._request else None)
        return self.context.outgoing(body, _OWN_REQUEST + routing, "POST")

    def _own_link(self) -> Link:
        return link_to(self._event) if self._event else self.link

    def _remember(self, key: str, ticket: str, *owned_ids: str) -> effects.Remember:
        continuation = Continuation(self.tool or "", self.method, self.context.caller.name, self._own_link(), ticket)
        return effects.Remember(self.context, owned_ids, ((key, msgspec.json.encode(continuation)),))

    def _key_of_round(self, request: mcp.McpRequest, state: Any) -> str:
        given = request.arguments or b"{}"
        arguments = None if jsontext.is_crowded(given) else jsontext.value_of(given)
        same = (self.context.caller.name, self.context.route.name, self.method, self.tool, state)
        said = bytes(given) if arguments is None else arguments
        return "mcp-round:" + sha256(msgspec.json.encode((same, said), order="deterministic")).hexdigest()

    def _record(self, output: Payload | None, is_ok: bool | None, reader: RequestContext, out: list[Effect]) -> None:
        event = self._event
        if event is None or not self.is_open:
            self.link = self._own_link()
            is_further = event is not None or self._earlier is not None
            event = self._draft(reader, None)
            if is_further:
                event.attributes[events.CALL_CONTINUES] = True
        if is_ok is not None:
            event.attributes[events.CALL_OK] = is_ok
        parts = {"input": self.input} if output is None else {"input": self.input, "output": output}
        self._latest = event
        out.append(effects.Finish(event, reader.events.payload(parts)))

    def _draft(self, context: RequestContext, tool_use_id: str | None) -> Event:
        attributes = describe(context, self.method or "response", self.session) | context.verdict_attributes()
        if self.origin is not None:
            attributes[events.ORIGINS] = [self.origin]
        if self._earlier is not None:
            attributes[events.CALL_CONTINUES] = True
        tool = self.tool or (self._earlier.tool if self._earlier else None)
        if tool is None:
            return context.events.draft(events.MCP_MESSAGE, attributes[events.MCP_METHOD], self.link, attributes)
        attributes[events.OPERATION] = "execute_tool"
        attributes[events.TOOL_NAME] = name = label(tool)
        if tool_use_id is not None:
            attributes[events.TOOL_CALL_ID] = label(tool_use_id)
        return context.events.draft(events.TOOL_CALL, f"execute_tool {name}", self.link, attributes)


def describe(context: RequestContext, method: str, session: str | None) -> dict[str, Any]:
    attributes = {events.MCP_METHOD: label(method), events.MCP_SERVER: context.route.title}
    if session is not None:
        attributes[events.MCP_SESSION] = label(session)
    return attributes


def _task_key(context: RequestContext, task_id: str) -> str:
    return "mcp-task:" + sha256(f"{context.route.name}\n{task_id}".encode()).hexdigest()
