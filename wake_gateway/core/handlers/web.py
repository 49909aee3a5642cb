"""A plain HTTP request, to a host with no route or to a path that a route lists: a call to the tool `http:<name>`."""

from collections.abc import Collection
from hashlib import sha256

from wake.schema import events
from wake.schema.events import Event
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.capture.payloads import (
    NULL,
    Payload,
    body_payload,
    marked_truncated,
    object_payload,
    value_payload,
)
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers.a2a.cards import rewritten_if_card
from wake_gateway.core.handlers.base import ProtocolHandler, failure_payload
from wake_gateway.core.handlers.denials import MAX_INPUT_BYTES, DeniedCall
from wake_gateway.core.handlers.effects import CountAnswer, CountSuccess, NoteResult
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols.http import MAX_BODY_BYTES, Problem
from wake_gateway.protocols.sse import SseEvent


class WebHandler(ProtocolHandler):
    """Records the method, URL and body of a request, and the status and body of its reply."""

    def __init__(self, context: RequestContext) -> None:
        super().__init__(context)
        self._tool = context.http_tool or ""
        self._request = b""
        self._input = NULL
        self._asked = b""
        self._trace = Trace()
        self._event: Event | None = None
        self._streamed = bytearray()
        self._has_dropped = False
        self._body: Payload | None = None

    def read(self, body: bytes) -> None:
        self._request = body

    def skim(self, start: bytes, end: bytes) -> None:
        self._request = start

    def calls(self) -> list[Call]:
        self._trace.url = self.context.url
        return [self.context.call(self._tool, self._request, trace=self._trace)]

    def begin(self, body: bytes, spent_tickets: Collection[str]) -> Outgoing:
        context, tool = self.context, self._tool
        self._input, self._request = self._input_payload(None), b""
        if self.counts_answers:
            self._asked = b"%b %b %b" % (context.head.method.encode(), context.url.encode(), sha256(body).digest())
        attributes = {events.OPERATION: "execute_tool", events.TOOL_NAME: tool, events.ORIGINS: [f"tool:{tool}"]}
        attributes |= context.verdict_attributes()
        self._event = context.events.draft(events.TOOL_CALL, f"execute_tool {tool}", context.link(), attributes)
        self._begin_event(self._event, {"input": self._input})
        return context.outgoing(body)

    def holds_reply(self, status: int, media_type: bytes) -> bool:
        """An A2A agent may keep its card at any path, under any type."""
        return self.context.route.kind == "a2a" and (media_type in (b"", b"text/plain") or b"json" in media_type)

    def on_event(self, event: SseEvent) -> bytes:
        self._has_dropped |= not self.keeps_more or len(self._streamed) + len(event.raw) > MAX_BODY_BYTES
        if not self._has_dropped:
            self._streamed += event.raw
            self.kept_bytes = len(self._streamed)
        return super().on_event(event)

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        self._body = body_payload(body) if is_whole else marked_truncated(body_payload(body))
        if self.counts_answers and is_whole:
            self.effects.append(CountAnswer(self.context.call(self._tool, self._asked), b"%d %b" % (self.status, body)))
        self._note_result(body)
        may_be_card = is_whole and self.context.route.kind == "a2a"
        return rewritten_if_card(self.context, body, self.effects) if may_be_card else None

    def denied_calls(self) -> list[DeniedCall]:
        method = self.context.head.method
        if self._event is not None:
            return [DeniedCall.recorded(method, self._event, self._tool)]
        return [DeniedCall(method, self.context.link(), self._input_payload(MAX_INPUT_BYTES), self._tool)]

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        if self._event is None:
            return
        parts = {"input": self._input}
        self._note_result(bytes(self._streamed))
        if self.status:
            body = self._body or body_payload(bytes(self._streamed))
            body = marked_truncated(body) if self._has_dropped else body
            parts["output"] = object_payload({"status": value_payload(self.status), "body": body})
        elif failure is not None:
            parts["output"] = failure_payload(failure)
        if is_complete or (failure and not self.status):
            self._event.attributes[events.CALL_OK] = is_ok = 200 <= self.status < 300
            if is_ok:
                self.effects.append(CountSuccess(self.context.call(self._tool)))
        self._finish_event(self._event, parts)
        self._input, self._body, self._streamed = NULL, None, bytearray()

    def _note_result(self, body: bytes) -> None:
        if self._trace.is_followed and body:
            call = self.context.call(self._tool, trace=self._trace)
            self.effects.append(NoteResult(self.context, f"tool:{self._tool}", body, "text", self._event, call))

    def _input_payload(self, limit: int | None) -> Payload:
        method, url = value_payload(self.context.head.method), value_payload(self.context.url[:limit])
        return object_payload({"method": method, "url": url, "body": body_payload(self._request, limit)})
