"""The calls that a model's reply asks its agent to make: what the brake is asked about each, and its event."""

from collections.abc import Collection, Sequence
from time import monotonic

from wake.schema import events
from wake.schema.events import Event
from wake.schema.link import Link
from wake_collector.content.models.api import ModelApi
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import Payload, json_payload
from wake_gateway.config.patterns import LOCAL
from wake_gateway.core.context import MAX_REPORTED_RULES, Approval, RequestContext
from wake_gateway.core.handlers.denials import MAX_INPUT_BYTES, DeniedCall, denied_event
from wake_gateway.core.handlers.effects import CountSuccess, Effect, Finish
from wake_gateway.core.handlers.model_storage import ModelStorage
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Problem
from wake_gateway.protocols.sse import SseEvent
from wake_gateway.protocols.tool_calls.gate import ToolCall, encode
from wake_gateway.protocols.tool_calls.reply import GatedReply

KEEP_ALIVE_SECONDS = 5.0
"""How long a stream may be silent because Wake holds its calls."""


class LocalCalls:
    """Holds the tool calls of one reply. `offered` is the JSON of the tools in its request."""

    def __init__(
        self,
        context: RequestContext,
        api: ModelApi,
        model: str | None,
        offered: bytes,
        storage: ModelStorage | None,
        origins: Collection[str],
        trace: Trace | None,
    ) -> None:
        self.context, self.offered, self.reply = context, offered, GatedReply(api)
        self._model, self._storage, self._origins = model, storage, origins
        self._turns = trace.turns if trace else None
        self._link: Link = context.link()
        self._last_sent = monotonic()

    @property
    def size(self) -> int:
        return len(self.offered) + self.reply.size

    def begin(self, model_call: Event) -> None:
        model_call.attributes[events.CALL_LOCAL_JUDGED] = True
        self._link = link_to(model_call)

    def add_event(self, event: SseEvent) -> bytes:
        """The bytes that may go on now."""
        passed, now = self.reply.add_event(event), monotonic()
        if passed or now - self._last_sent >= KEEP_ALIVE_SECONDS:
            self._last_sent = now
            return passed or self.reply.keep_alive()
        return b""

    def unjudged(self) -> list[ToolCall]:
        """Call it once, when the reply has ended. A stored call keeps the verdict that it got."""
        verdicts = self._storage.verdicts if self._storage and self._storage.is_lookup else {}
        calls = self.reply.calls()
        for call in calls:
            call.refusal = verdicts.get(call.id) or None
        return [call for call in calls if call.standing == "new" and call.id not in verdicts]

    def call(self, asked: ToolCall) -> Call:
        context, tool = self.context, LOCAL + asked.name
        path = context.route.prefix + context.rest
        return Call(
            context.caller,
            context.route.name,
            path,
            tool,
            is_local=True,
            arguments=asked.arguments,
            model=self._model,
            trace=Trace(turns=self._turns),
        )

    def passed(self, asked: ToolCall, would_deny: Sequence[str], approval: Approval | None) -> list[Effect]:
        """The gateway doesn't see how it goes, so it counts towards a charter's `done` at once."""
        name, builder = label(LOCAL + asked.name), self.context.events
        attributes = self._attributes(asked) | {events.OPERATION: "execute_tool", events.TOOL_NAME: name}
        if would_deny:
            attributes[events.WOULD_DENY] = list(would_deny[:MAX_REPORTED_RULES])
        if approval:
            attributes |= approval
        event = builder.draft(events.TOOL_CALL, f"execute_tool {name}", self._link, attributes)
        return [Finish(event, builder.payload({"input": _input(asked, None)})), CountSuccess(self.call(asked))]

    def refused(self, asked: ToolCall, problem: Problem) -> Effect:
        denied = DeniedCall(self.context.head.method, self._link, _input(asked, MAX_INPUT_BYTES), LOCAL + asked.name)
        finish = denied_event(self.context, denied, problem, is_cut=False)
        finish.event.attributes.update(self._attributes(asked))
        return finish

    def judged(self, calls: Sequence[ToolCall]) -> list[Effect]:
        """Takes all of `unjudged`, with their verdicts."""
        out: list[Effect] = []
        if self._storage is not None:
            self._storage.note_verdicts(calls, self._origins, out)
        return out

    def _attributes(self, asked: ToolCall) -> dict[str, object]:
        given = ((events.TOOL_CALL_ID, asked.id), (events.MODEL, self._model))
        return {events.CALL_LOCAL: True, **{key: label(text) for key, text in given if text}}


def _input(asked: ToolCall, limit: int | None) -> Payload:
    """In the shape of an MCP call's params."""
    return json_payload(b'{"name":%b,"arguments":%b}' % (encode(asked.name), jsontext.as_json(asked.arguments)), limit)
