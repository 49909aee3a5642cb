"""A request through the forward proxy to a host with no route: a call to the tool `http:<host>`."""

from wake import events
from wake.events import Event
from wake_gateway.brake.verdict import Call
from wake_gateway.capture.events import link_to
from wake_gateway.capture.payloads import KEPT_BYTES, NULL, Part, body_part, marked_cut, object_part, value_part
from wake_gateway.core.conversation import Conversation, failure_part
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols import a2a, jsonrpc, jsontext, mcp
from wake_gateway.protocols.http import Problem, Unreadable
from wake_gateway.protocols.sse import SseEvent

_BEFORE_JSON = b"\0\xef\xbb\xbf\xfe\xff \t\r\n"


class WebConversation(Conversation):
    reads_json = False

    def __init__(self, visit: Visit) -> None:
        super().__init__(visit)
        self._input = NULL
        self._event: Event | None = None
        self._streamed = bytearray()
        self._body: Part | None = None

    async def read(self, body: bytes) -> list[Call]:
        visit = self.visit
        parts = {"method": value_part(visit.head.method), "url": value_part(f"{visit.route.site}{visit.target}")}
        self._input = object_part(parts | {"body": body_part(body)})
        return [visit.call(visit.route.name)]

    def host_calls(self) -> list[Call]:
        return []

    def begin(self, body: bytes) -> Outgoing:
        visit, tool = self.visit, self.visit.route.name
        attributes = {events.OPERATION: "execute_tool", events.TOOL_NAME: tool, events.ORIGINS: [f"tool:{tool}"]}
        self._event = visit.recorder.draft(
            events.TOOL_CALL, f"execute_tool {tool}", visit.link(), attributes | visit.marks()
        )
        visit.recorder.begin(self._event, {"input": self._input})
        return visit.outgoing(body)

    def on_event(self, event: SseEvent) -> bytes:
        self._streamed += event.raw[: KEPT_BYTES - len(self._streamed)]
        return super().on_event(event)

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        self._body = body_part(body) if is_whole else marked_cut(body_part(body))
        return None

    def attempts(self) -> list[Attempt]:
        visit = self.visit
        if self._event is None:
            return [Attempt(visit.head.method, visit.link(), self._input, visit.route.name)]
        link = link_to(self._event)
        return [Attempt(visit.head.method, link, None, visit.route.name, link.parents[0])]

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        if self._event is None:
            return
        visit, parts = self.visit, {"input": self._input}
        if self.status:
            body = self._body or body_part(bytes(self._streamed))
            parts["output"] = object_part({"status": value_part(self.status), "body": body})
        elif failure is not None:
            parts["output"] = failure_part(failure)
        if is_complete or (failure and not self.status):
            self._event.attributes[events.CALL_OK] = is_ok = 200 <= self.status < 300
            if is_ok:
                visit.wait_for(visit.brake.went_well(visit.call(visit.route.name)))
        visit.recorder.finish(self._event, parts)


def protocol_of(visit: Visit, body: bytes) -> str | None:
    """The kind of route whose protocol the body speaks, however it is spelt."""
    if body[:4096].translate(None, _BEFORE_JSON)[:1] not in (b"{", b"[", b"") or not body:
        return None
    value = jsontext.value_of(body)
    if value is None:
        if b'"method"' in body.replace(b"\0", b"").lower():
            raise Unreadable("its body looks like JSON-RPC, but is not JSON in UTF-8")
        return None
    messages = zip(value, jsontext.items(body, "its body"), strict=True) if isinstance(value, list) else [(value, body)]
    for message, text in messages:
        folded = {key.casefold(): member for key, member in jsontext.object_at(message).items()}
        method = str(folded.get("method")).partition("\0")[0].strip().casefold()
        is_mcp_client = b"mcp-protocol-version" in visit.head.headers or mcp.SESSION_HEADER in visit.head.headers
        if method in a2a.METHODS and not (is_mcp_client and method in mcp.METHODS):
            return "a2a"
        if (method in mcp.METHODS or is_mcp_client) and ("jsonrpc" in folded or "/" in method):
            return "mcp"
        if "jsonrpc" in folded or {"method", "params"} <= folded.keys():
            # A repeated method would show only its last value here, and some servers act on the first.
            jsontext.members(text, "its body", jsonrpc.ENVELOPE)
    return "a2a" if visit.rest.casefold().rstrip("/").endswith(("/message:send", "/message:stream")) else None
