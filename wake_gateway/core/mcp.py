"""An exchange on an MCP route: a POST of messages, or a stream that the caller listens on."""

from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.payloads import Part, body_part, json_part, marked_cut
from wake_gateway.core import requests
from wake_gateway.core.conversation import Conversation, failure_part
from wake_gateway.core.mcp_calls import UNTIED, McpCall, follow_tasks
from wake_gateway.core.mcp_endpoints import ENDPOINT, Endpoint, join_endpoint, open_endpoint
from wake_gateway.core.mcp_offers import record_listing, record_question
from wake_gateway.core.mcp_sessions import Sessions
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols import jsonrpc, jsontext, mcp, sse
from wake_gateway.protocols.http import Ending, Problem, Reply
from wake_gateway.protocols.jsonrpc import Received, Sent
from wake_gateway.protocols.sse import SseEvent


class McpConversation(Conversation):
    def __init__(self, visit: Visit, sessions: Sessions) -> None:
        super().__init__(visit)
        self._sessions = sessions
        self._session = visit.head.text(mcp.SESSION_HEADER)
        self._sent: list[Sent] = []
        self._is_batch = False
        self._error_code: int | None = None
        self._calls: list[McpCall] = []
        self._tasks: dict[str, McpCall] = {}
        self._last_event_id: bytes | None = None
        self._unread: Part | None = None
        # The two halves of HTTP+SSE: the stream has an endpoint, and each POST to that has the stream.
        self._endpoint: Endpoint | None = None
        self._stream: McpConversation | None = None

    @property
    def only_listens(self) -> bool:
        is_stream = self.visit.head.method == "GET" or any(call.method == mcp.LISTEN for call in self._calls)
        return is_stream and not any(call.is_open and call.tool for call in self._calls)

    async def read(self, body: bytes) -> list[Call]:
        visit = self.visit
        if body or visit.head.method == "POST":
            requests.require_utf8_label(visit.head)
            self._sent, self._is_batch = mcp.read_messages(body)
        if visit.rest.startswith(ENDPOINT):
            endpoint = join_endpoint(visit, self._sessions.endpoints, self._sent)
            self._stream, self._session = endpoint.stream, endpoint.token
        for sent in self._sent:
            try:
                ask = mcp.read_ask(sent, visit.head)
            except mcp.HeaderMismatch:
                self._error_code = mcp.HEADER_MISMATCH
                raise
            self._calls.append(call := McpCall(visit, ask, self._session))
            if ask.is_later_round or call.task_id is not None:
                await call.recall(ask)
            elif ask.task_ids:
                self._tasks |= await follow_tasks(visit, ask.task_ids, self._session)
            if self._session is not None and sent.awaits_answer:
                self._sessions.require_new_id(call)
        return [call.call for call in self._calls] or [visit.call()]

    def begin(self, body: bytes) -> Outgoing:
        self._sent = [call.sent for call in self._calls]
        for call in self._calls:
            if self._session is not None and call.sent.awaits_answer:
                # Admission may have waited, and let a twin in.
                self._sessions.require_new_id(call)
                self._sessions.add(call)
                if self._stream is not None:
                    self._stream.carry(call)
            call.begin()
        if not self._calls and (last_event_id := self.visit.head.headers.get(b"last-event-id")):
            self._last_event_id = last_event_id
            for call in self._sessions.resume(self.visit.route.name, self._session, last_event_id):
                self.carry(call)
        return self.visit.outgoing(body)

    def carry(self, call: McpCall) -> None:
        """Takes on a call whose answer will come on this stream."""
        call.carrier = self
        self._calls = [each for each in self._calls if each.is_open]
        self._calls.append(call)

    def on_content(self) -> None:
        super().on_content()
        if self.status != 202:
            for call in self._calls:
                if call.is_open:
                    call.enter(self.visit)

    def on_event(self, event: SseEvent) -> bytes:
        if event.id:
            self._last_event_id = event.id
        if not event.data:
            return event.raw
        if event.name == b"endpoint" and not self._sent:
            endpoint = self._endpoint = open_endpoint(self, event.data, self._endpoint)
            self._session = endpoint.token
            self._sessions.endpoints[endpoint.token] = endpoint
            return endpoint.announcement()
        messages = jsonrpc.read_received(event.data)
        if not self._sent and messages is None and not any(call.is_open for call in self._calls):
            # It may be any call's result, so it can't be let in under any one origin.
            return b""
        if self._sent or not messages or any(message.method for message in messages):
            self.on_content()
        replacement = self._take(event.data, messages)
        if replacement is None:
            return event.raw
        return (b"id: %b\n" % event.id if event.id else b"") + sse.frame(replacement, b"message")

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        if not is_whole:
            self._unread = marked_cut(json_part(jsontext.as_json(body)))
        elif body and self.status != 202:
            return self._take(body, jsonrpc.read_received(body))
        return None

    def attempts(self) -> list[Attempt]:
        calls = [call for call in self._calls if call.is_open] or (self._calls if self._sent else [])
        if calls:
            # On HTTP+SSE, a halt may cut both a call's stream and its POST.
            return [call.attempt() for call in calls if call.refusal is None]
        unread = [Attempt(sent.method or "response", self.visit.link()) for sent in self._sent[:1]]
        return unread or super().attempts()

    def ending(self, problem: Problem) -> Ending:
        is_read = len(self._calls) >= len(self._sent)
        unanswered = [call.sent for call in self._calls if call.is_open] if is_read else self._sent
        frame = mcp.ending_for(unanswered, self._is_batch, problem, self._error_code).frame
        if self._stream is not None and frame and any(sent.awaits_answer for sent in unanswered):
            self._stream.visit.wire.inject(frame)
            return Ending(Reply(202, []))
        # A whole reply replaces one that was held, of which the caller has seen nothing, so it answers every request.
        return Ending(mcp.ending_for(self._sent, self._is_batch, problem, self._error_code).reply, frame)

    def cancel(self, denial: Denial) -> None:
        for call in self._calls:
            if call.is_open:
                call.cancel(denial)

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        sessions = self._sessions
        if self._endpoint is not None:
            del sessions.endpoints[self._endpoint.token]
        can_resume = self._last_event_id is not None and self._session is not None and self._endpoint is None
        is_accepted = self._stream is not None and failure is None and self.status < 300
        for call in self._calls:
            if not is_accepted:
                call.carrier = None
            is_awaited = call.is_open and call.refusal is None and call.sent.awaits_answer
            if is_awaited and (is_accepted or (can_resume and failure is None)):
                call.last_event_id = self._last_event_id
                sessions.park(call)
                continue
            if call.is_open:
                self._record_unanswered(call, failure, is_complete)
            if self._session is not None:
                sessions.release(call)
                # An answer can be replayed on a resumed stream, and must then be known for what it is.
                if not can_resume and call.refusal is None:
                    sessions.forget(call)

    def _record_unanswered(self, call: McpCall, failure: Problem | None, is_complete: bool) -> None:
        if failure is not None:
            call.give_up(self._unread or failure_part(failure), is_ok=None if self.status else False)
        elif not is_complete or not call.sent.awaits_answer:
            call.give_up(self._unread)
        else:
            call.give_up(self._unread, is_ok=None if self._unread and self.status < 300 else False)

    def _take(self, text: bytes, messages: list[Received] | None) -> bytes | None:
        """Records the upstream's messages. Returns the text to send instead, if one of them may not pass."""
        if messages is None:
            self._unread = body_part(text)
            return None
        problems = [self._take_message(message, text) for message in messages]
        if not any(problems):
            return None
        answers = [
            mcp.answer_for(self._sent_with(message.id), problem) if problem else None
            for message, problem in zip(messages, problems, strict=True)
        ]
        return mcp.with_answers(text, answers)

    def _take_message(self, message: Received, text: bytes) -> Problem | None:
        if message.result or message.error:
            return self._take_answer(message)
        if message.method is None:
            self._unread = body_part(text)
        elif message.id is None:
            return self._take_notification(message)
        elif message.method != "ping":
            # Its id may be that of the caller's own call, and it is no answer to that.
            record_question(self.visit, self._session, message, self._calls)
        return None

    def _take_answer(self, message: Received) -> Problem | None:
        if (call := self._call_with(message.id)) is None:
            return None if message.failed or self.status >= 300 else UNTIED
        if call.method == mcp.TOOLS_LIST and not message.failed:
            record_listing(call, message, self._sessions)
        problem = call.answer(message, self.visit)
        if call.carrier is self:
            self._sessions.release(call)
            if self._endpoint is not None:
                self._sessions.forget(call)
        return problem

    def _take_notification(self, message: Received) -> Problem | None:
        """One about a task may hold its result."""
        if not str(message.method).startswith("notifications/tasks"):
            return None
        params = jsontext.object_at(jsontext.value_of(message.params))
        if task := self._tasks.get(jsontext.text_at(params, "taskId") or ""):
            return task.answer(Received(result=message.params), self.visit)
        return UNTIED if params.get("result") or params.get("inputRequests") else None

    def _call_with(self, request_id: object) -> McpCall | None:
        if len(self._sent) == 1 and not self._is_batch:
            return self._calls[0]
        key = jsonrpc.id_key(request_id)
        own = (call for call in self._calls if call.method and jsonrpc.id_key(call.sent.id) == key)
        found = next(own, None) if self._sent else None
        return found or self._sessions.find(self.visit.route.name, self._session, request_id)

    def _sent_with(self, request_id: object) -> Sent:
        call = self._call_with(request_id)
        return call.sent if call else Sent(request_id if isinstance(request_id, str | int | float) else None, "", None)
