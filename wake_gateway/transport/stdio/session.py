"""One MCP session on a stdio route. It outlasts its process, which is started again when a call needs it."""

import time
from collections import deque
from typing import Protocol

from msgspec import Raw

from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import jsontext, mcp
from wake_gateway.protocols.http import MAX_BODY_BYTES, Problem, Refused, size_in_words
from wake_gateway.transport.stdio import messages
from wake_gateway.transport.stdio.conversation import Call, Conversation, error_message
from wake_gateway.transport.stdio.messages import Message, Params, encode, line_for, read_params
from wake_gateway.transport.stdio.upstream import StdioUpstream

MAX_GREETING_BYTES = 64 << 10
MAX_BACKLOG_BYTES = 1 << 20
_BAD_REQUEST_CODES = (-32020, -32021, -32022)
"""On HTTP, 2026-07-28 gives these errors the status 400."""
_REPLAYED = ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_OWN_GREETING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "wake", "version": "1"}}


class Supervisor(Protocol):
    """Decides whether a session may have a process, and keeps count of how each ended."""

    def start(self, session: "Session") -> Conversation:
        """Raises Refused."""

    def note_failure(self, session: "Session", conversation: Conversation, reason: str, detail: str) -> None: ...

    def forget(self, session: "Session") -> None: ...


class Session:
    """Carries a client's messages to its server, and each of the server's to the right HTTP reply.

    Calls that have no session share one of these for each caller. On HTTP+SSE, one stream carries every answer too.
    """

    def __init__(self, supervisor: Supervisor, route: str, caller: Caller, session_id: bytes | None = None) -> None:
        self.route, self.caller, self.id = route, caller, session_id
        self.is_shared = session_id is None
        self.is_http_sse = False
        self.conversation: Conversation | None = None
        self.stream: StdioUpstream | None = None
        """The GET on which the client listens."""
        self.used = time.monotonic()
        self._supervisor = supervisor
        self._greeting: dict[bytes, Message] = {}
        """The requests that bring a new process to where the last one was, `initialize` first."""
        self._is_established = self.is_shared
        self._is_greeted_by_wake = False
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0

    @property
    def is_idle(self) -> bool:
        return self.stream is None and not (self.conversation and self.conversation.calls)

    def greet_in_callers_place(self) -> None:
        """For a caller that skips `initialize`, as it may with a stateless server on HTTP."""
        self._greeting[b""] = Message(0, messages.INITIALIZE, Raw(encode(_OWN_GREETING)))

    def post(self, sent: list[Message], reply: StdioUpstream, first_params: Params) -> None:
        self.used, reply.source = time.monotonic(), self
        reply.awaited = awaited = len([each for each in sent if each.method is not None and each.id is not None])
        for place, message in enumerate(sent):
            if message.method is not None and message.id is not None:
                self._request(message, reply, read_params(message.params) if place else first_params)
            elif (conversation := self.conversation) is None or conversation.unsent_bytes > MAX_BODY_BYTES:
                continue
            elif message.method is None:
                conversation.respond(message)
            elif not (message.method == messages.INITIALIZED and self._is_greeted_by_wake):
                conversation.notify(message)
        if self.is_http_sse or not awaited:
            reply.end(202)

    def listen(self, reply: StdioUpstream) -> None:
        """A client that listens anew has lost its earlier stream, though the gateway may not know it yet."""
        earlier, self.stream, reply.source = self.stream, reply, self
        if earlier is not None:
            earlier.end()
        reply.open_stream()
        self._send_backlog(reply)

    def serve_http_sse(self, stream: StdioUpstream) -> None:
        self.is_http_sse = self._is_established = True
        self.listen(stream)
        stream.event(b"/?sessionId=%b" % (self.id or b""), b"endpoint")

    def stop(self, problem: Problem, *, at_once: bool) -> None:
        """Ends the process, and keeps the session."""
        if (conversation := self.conversation) is not None:
            self.conversation, self._backlog_bytes = None, 0
            self._backlog.clear()
            conversation.end(problem, at_once=at_once)

    def close(self, why: str, *, at_once: bool = False) -> None:
        self._supervisor.forget(self)
        self.stop(self.problem(why), at_once=at_once)
        if (stream := self.stream) is not None:
            self.stream = None
            stream.end()

    def problem(self, reason: str) -> Problem:
        return Problem(502, f"Wake got no answer from {self.route}: {reason}.")

    def set_paused(self, reply: StdioUpstream, is_paused: bool) -> None:
        if self.conversation is not None:
            self.conversation.set_paused(reply, is_paused)

    def abandon(self, reply: StdioUpstream) -> None:
        self.used = time.monotonic()
        if reply is self.stream:
            self.stream = None
        elif self.conversation is not None:
            self.conversation.abandon(reply)
        if not self._is_established or (self.is_http_sse and self.stream is None):
            self.close("its client has gone")

    def answered(self, call: Call, answer: Message | None) -> None:
        self.used, status = time.monotonic(), 200
        has_failed = answer is None or answer.failed
        if call.method == messages.INITIALIZE and not has_failed:
            self._is_established = True
        elif answer is not None and has_failed and self.is_shared:
            code = jsontext.object_at(jsontext.value_of(answer.error)).get("code")
            status = 400 if code in _BAD_REQUEST_CODES else 200
        line = None if answer is None else line_for(answer, call.id)
        if self.is_http_sse:
            if line is not None and self.stream is not None:
                self.stream.event(line)
        elif call.reply is not None:
            if not self._is_established:
                call.reply.fields = []
            call.reply.answer(line, status)
        if has_failed and not self._is_established:
            self.close("it was never initialized")
        elif has_failed and call.method == messages.DISCOVER and self.is_shared and self.is_idle and status == 200:
            # The server is of an earlier revision, so the client will now begin a session, with a process of its own.
            self.stop(self.problem("it is not needed"), at_once=True)

    def heard(self, message: Message, call: Call | None) -> None:
        """Nothing on stdio says which call a request or a log line is part of. The newest is the likeliest."""
        line = line_for(message, message.id)
        is_part_of_call = message.id is not None or message.method == "notifications/message"
        if self.is_http_sse:
            reply = self.stream
        elif call is not None:
            reply = call.reply
        else:
            reply = (self._newest_reply() or self.stream) if is_part_of_call else (self.stream or self._newest_reply())
        if reply is not None:
            reply.event(line)
        elif not self.is_shared:
            self._backlog.append(line)
            self._backlog_bytes += len(line)
            while self._backlog_bytes > MAX_BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog.popleft())

    def failed(self, conversation: Conversation, reason: str, detail: str) -> None:
        self._supervisor.note_failure(self, conversation, reason, detail)
        self.stop(self.problem(f"{reason}. `wake status` shows more"), at_once=True)

    def _request(self, request: Message, reply: StdioUpstream, params: Params) -> None:
        try:
            if request.method == messages.INITIALIZE:
                if len(request.params) > MAX_GREETING_BYTES:
                    raise Refused(400, f"its initialize request is larger than {size_in_words(MAX_GREETING_BYTES)}")
                self._greeting.clear()
            if (conversation := self.conversation) is None:
                conversation = self.conversation = self._supervisor.start(self)
                self._is_greeted_by_wake = bool(self._greeting)
                if self._greeting:
                    conversation.greet(list(self._greeting.values()))
            elif conversation.unsent_bytes > MAX_BODY_BYTES:
                raise Refused(503, f"the server has yet to read {size_in_words(MAX_BODY_BYTES)} of earlier calls")
        except Refused as refusal:
            problem = Problem(503, f"Wake didn't pass this call on to {self.route}: {refusal}.")
            self.answered(Call(request, reply), error_message(problem))
            return
        if not self.is_shared and (request.method == messages.INITIALIZE or request.method in _REPLAYED):
            self._remember(request, params)
        if self._backlog and request.method != messages.INITIALIZE:
            self._send_backlog(reply)
        conversation.request(request, reply, params)

    def _remember(self, request: Message, params: Params) -> None:
        if request.method != messages.INITIALIZE and not self._greeting:
            return
        key = b"" if request.method == messages.INITIALIZE else bytes(params.uri) or b"level"
        self._greeting.pop(key, None)
        kept = len(request.params) + sum(len(each.params) for each in self._greeting.values())
        if request.method != "resources/unsubscribe" and kept <= 2 * MAX_GREETING_BYTES:
            self._greeting[key] = Message(0, request.method, request.params.copy())

    def _newest_reply(self) -> StdioUpstream | None:
        calls = reversed(self.conversation.calls.values()) if self.conversation else ()
        return next((c.reply for c in calls if c.reply and c.method not in (messages.INITIALIZE, mcp.LISTEN)), None)

    def _send_backlog(self, reply: StdioUpstream) -> None:
        while self._backlog:
            reply.event(self._backlog.popleft())
        self._backlog_bytes = 0
