"""An exchange on an MCP route: a POST of messages, or a stream that the caller listens on."""

import secrets
from hashlib import sha256
from urllib.parse import urljoin, urlsplit

import msgspec

from wake import events
from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.events import label
from wake_gateway.capture.payloads import Part, body_part, json_part, marked_cut
from wake_gateway.core import requests
from wake_gateway.core.conversation import Conversation, failure_part
from wake_gateway.core.mcp_calls import UNTIED, McpCall, describe
from wake_gateway.core.mcp_sessions import Sessions
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols import jsonrpc, jsontext, mcp, sse
from wake_gateway.protocols.http import Ending, Problem, Refused, Reply, Unreadable
from wake_gateway.protocols.jsonrpc import Received, Sent
from wake_gateway.protocols.sse import SseEvent

# On HTTP+SSE the upstream names its own endpoint for POSTs, at any path. The client is given this one instead.
ENDPOINT = "/.wake/sse/"


class McpConversation(Conversation):
    def __init__(self, visit: Visit, sessions: Sessions) -> None:
        super().__init__(visit)
        self._sessions = sessions
        self._session = visit.head.text(mcp.SESSION_HEADER)
        self._sent: list[Sent] = []
        self._is_batch = False
        self._error_code: int | None = None
        self._calls: list[McpCall] = []
        self._listings: dict[McpCall, Part] = {}
        self._tasks: dict[str, McpCall] = {}
        self._last_event_id: bytes | None = None
        self._unread: Part | None = None
        # The two halves of HTTP+SSE: the stream knows the upstream's endpoint, and each POST knows its stream.
        self._endpoint: str | None = None
        self._stream: McpConversation | None = None

    @property
    def only_listens(self) -> bool:
        is_stream = self.visit.head.method == "GET" or any(call.method == mcp.LISTEN for call in self._calls)
        return is_stream and not any(call.is_open and call.tool for call in self._calls)

    @property
    def is_answer(self) -> bool:
        return bool(self._sent) and all(sent.method in (None, "notifications/cancelled") for sent in self._sent)

    async def read(self, body: bytes) -> list[Call]:
        visit = self.visit
        if body or visit.head.method == "POST":
            requests.require_utf8_label(visit.head)
            self._sent, self._is_batch = mcp.read_messages(body)
        if visit.rest.startswith(ENDPOINT):
            self._join_stream(visit.rest.removeprefix(ENDPOINT))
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
                await self._recall_tasks(ask)
            if sent.method == mcp.TOOLS_LIST:
                self._listings[call] = json_part(sent.params)
            if self._session is not None and _awaits_answer(sent):
                self._sessions.require_new_id(call)
        return [call.call for call in self._calls] or [visit.call()]

    def begin(self, body: bytes) -> Outgoing:
        self._sent = [call.sent for call in self._calls]
        for call in self._calls:
            if self._session is not None and _awaits_answer(call.sent):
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
            return self._offer_endpoint(event.data.decode(errors="replace").strip())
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
        attempts = [call.attempt() for call in calls]
        unread = [Attempt(sent.method or "response", self.visit.link()) for sent in self._sent[:1]]
        return attempts or unread or super().attempts()

    def ending(self, problem: Problem) -> Ending:
        # Until it has been answered in full, or if it is held, a reply has told the caller nothing.
        is_read = len(self._calls) >= len(self._sent)
        awaited = [call.sent for call in self._calls if call.is_open] if is_read else self._sent
        ending = mcp.ending_for(list(filter(_awaits_answer, awaited)), self._is_batch, problem, self._error_code)
        whole = mcp.ending_for(list(filter(_awaits_answer, self._sent)), self._is_batch, problem, self._error_code)
        if self._stream is not None and ending.frame and any(map(_awaits_answer, awaited)):
            self._stream.visit.wire.inject(ending.frame)
            return Ending(Reply(202, []))
        return Ending(whole.reply, ending.frame)

    def cancel(self, denial: Denial) -> None:
        for call in self._calls:
            if call.is_open:
                call.cancel(denial)

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        sessions = self._sessions
        if self._endpoint is not None and self._session is not None:
            del sessions.streams[self._session]
        can_resume = self._last_event_id is not None and self._session is not None and self._endpoint is None
        is_accepted = self._stream is not None and failure is None and self.status < 300
        for call in self._calls:
            if not is_accepted:
                call.carrier = None
            is_awaited = call.is_open and call.refusal is None and _awaits_answer(call.sent)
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
        elif not is_complete or not _awaits_answer(call.sent):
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
        is_batch = jsontext.opener(text) == b"["
        originals = jsontext.items(text, "the reply") if is_batch else [None]
        passed = [
            mcp.answer_for(self._sent_with(message.id), problem) if problem else original
            for message, problem, original in zip(messages, problems, originals, strict=True)
        ]
        return msgspec.json.encode(passed if is_batch else passed[0]).replace(b"\n", b" ").replace(b"\r", b" ")

    def _take_message(self, message: Received, text: bytes) -> Problem | None:
        is_answer = bool(message.result or message.error)
        if not is_answer:
            if message.method is None:
                self._unread = body_part(text)
            elif message.id is not None:
                self._take_question(message)
            elif self._tasks and str(message.method).startswith("notifications/tasks"):
                task = self._tasks.get(jsontext.text_at(jsontext.value_of(message.params), "taskId") or "")
                return task.answer(Received(result=message.params), self.visit) if task else None
            return None
        if (call := self._call_with(message.id)) is None:
            return None if message.failed or self.status >= 300 else UNTIED
        if call in self._listings or (call.method == mcp.TOOLS_LIST and call.carrier is self):
            self._take_listing(call, message)
        problem = call.answer(message, self.visit)
        if call.carrier is self:
            self._sessions.release(call)
            if self._endpoint is not None:
                self._sessions.forget(call)
        return problem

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

    def _take_question(self, message: Received) -> None:
        """A server's own request. Its id may be that of the caller's call, and it is no answer to that."""
        method, visit = str(message.method), self.visit
        if method == "ping":
            return
        asking = [call for call in self._calls if call.is_open and call.origin]
        origins = list(dict.fromkeys(call.origin for call in asking if call.origin)) or [f"tool:{label(method)}"]
        for origin in origins:
            visit.entered(origin)
        attributes = describe(visit, method, self._session) | {events.ORIGINS: origins[:16]}
        link = asking[0].attempt().link if len(asking) == 1 else visit.link()
        event = visit.recorder.draft(events.MCP_MESSAGE, label(method), link, attributes)
        visit.recorder.finish(event, {"output": json_part(message.params)})

    def _take_listing(self, call: McpCall, message: Received) -> None:
        if message.failed:
            return
        visit, params = call.visit, self._listings.get(call) or json_part(None)
        listed = jsontext.object_at(jsontext.value_of(message.result)).get("tools")
        digest = sha256(bytes(message.result) if listed is None else msgspec.json.encode(listed)).digest()
        page = str(jsontext.object_at(jsontext.value_of(params.json)).get("cursor"))[:256].encode()
        if self._sessions.is_new_listing(visit.route.name, visit.caller.name, page, digest):
            attributes = describe(visit, call.method, self._session)
            event = visit.recorder.draft(events.TOOL_LISTING, mcp.TOOLS_LIST, call.link, attributes)
            visit.recorder.finish(event, {"input": params, "output": json_part(message.result)})

    async def _recall_tasks(self, listen: mcp.Ask) -> None:
        for task_id in listen.task_ids:
            ask = mcp.Ask(Sent(None, "tasks/get", None), task_ids=(task_id,))
            self._tasks[task_id] = McpCall(self.visit, ask, self._session)
            await self._tasks[task_id].recall(ask)

    def _offer_endpoint(self, given: str) -> bytes:
        visit = self.visit
        endpoint = urlsplit(urljoin(visit.target, given))
        target = f"{endpoint.path}?{endpoint.query}" if endpoint.query else endpoint.path
        if not requests.is_plain_target(target):
            raise Refused(502, "Wake ended this stream: the upstream named an endpoint that is not a URL.")
        if self._endpoint is None:
            self._session = secrets.token_hex(16)
        self._endpoint = target
        self._sessions.streams[self._session or ""] = self
        ours = urlsplit(visit.public).path.rstrip("/") + f"{ENDPOINT}{self._session}"
        return sse.frame((f"{ours}?{endpoint.query}" if endpoint.query else ours).encode(), b"endpoint")

    def _join_stream(self, token: str) -> None:
        stream = self._sessions.streams.get(token)
        if stream is None or stream._endpoint is None or stream.visit.route.name != self.visit.route.name:
            if (denial := self.visit.brake.stopped(self.visit.caller, None)) is not None:
                raise Refused(403, denial.message, denial.causes[0])
            raise Refused(404, "Wake has no such HTTP+SSE session: its stream has closed, or is on another gateway.")
        if self.visit.head.method != "POST":
            raise Unreadable("an HTTP+SSE endpoint takes only POST", 405)
        self._stream, self._session = stream, token
        self.visit.target, self.visit.rest = stream._endpoint, stream.visit.rest


def _awaits_answer(sent: Sent) -> bool:
    return sent.id is not None and sent.method is not None
