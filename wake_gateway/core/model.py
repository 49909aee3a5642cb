"""An exchange on a model route."""

from typing import Any

from wake import events
from wake.events import Event
from wake_gateway.brake.verdict import Call
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import (
    KEPT_BYTES,
    NULL,
    Part,
    body_part,
    context_part,
    json_part,
    marked_cut,
    value_part,
)
from wake_gateway.core import requests
from wake_gateway.core.conversation import Conversation, failure_part
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols import jsontext, models
from wake_gateway.protocols.deltas import Reassembly
from wake_gateway.protocols.http import Ending, Problem, Refused
from wake_gateway.protocols.sse import SseEvent

MAX_ORIGINS_NAMED = 32

_SIGNIFICANT = frozenset(("model", "messages", "input"))


class ModelConversation(Conversation):
    def __init__(self, visit: Visit) -> None:
        super().__init__(visit)
        self._api = models.api_at(visit.rest)
        self._model: str | None = None
        self._input = NULL
        self._event: Event | None = None
        self._origins: dict[str, None] = {}
        self._stream: Reassembly | None = None
        self._output: Part | None = None
        self._whole: Any = None

    async def read(self, body: bytes) -> list[Call]:
        visit = self.visit
        method = visit.head.method
        self._api = models.api_at(visit.rest)
        is_inference = models.is_inference(method, visit.rest)
        if is_inference or (body and self._api):
            requests.require_utf8_label(visit.head)
            jsontext.require_utf8(body)
            members = jsontext.members(body, "its body", _SIGNIFICANT)
            self._model = model if isinstance(model := jsontext.value_of(members.get("model")), str) else None
            self._input = context_part(body, members)
            if "web_search_options" in members:
                self._origins["tool:web_search"] = None
        else:
            self._input = body_part(body)
        if not (is_inference or models.is_listing(method, visit.rest) or self._is_listed_path()):
            message = (
                f"Wake refused this request: the route {visit.route.name} serves only inference and model listings, "
                f"and its `paths` doesn't add {visit.rest[:200] or '/'}."
            )
            raise Refused(403, message, "path-not-served")
        return [visit.call()]

    def begin(self, body: bytes) -> Outgoing:
        visit = self.visit
        if body or not models.is_listing(visit.head.method, visit.rest):
            operation = "chat" if self._api else label(visit.rest.removeprefix("/v1").strip("/"))
            attributes = {events.OPERATION: operation} | visit.marks()
            if self._api is not None:
                attributes[events.MODEL_API] = self._api
            if self._model is not None:
                attributes[events.MODEL] = label(self._model)
            name = f"{operation} {attributes.get(events.MODEL, '')}".strip()
            self._event = visit.recorder.draft(events.MODEL_CALL, name, visit.link(), attributes)
            visit.recorder.begin(self._event, {"input": self._input})
        return visit.outgoing(body)

    def on_content(self) -> None:
        for origin in self._origins:
            self.visit.entered(origin)

    def on_event(self, event: SseEvent) -> bytes:
        if event.data and event.data != b"[DONE]":
            if self._stream is None:
                self._stream = Reassembly(KEPT_BYTES)
            value = jsontext.value_of(event.data)
            value = value if isinstance(value, dict) else {"data": event.data.decode(errors="replace")}
            self._note_tools(value)
            self._stream.add(value, len(event.data))
        return event.raw

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        self._whole = jsontext.value_of(body) if is_whole else None
        self._note_tools(jsontext.object_at(self._whole))
        self._output = body_part(body) if is_whole else marked_cut(json_part(jsontext.as_json(body)))
        return None

    def attempts(self) -> list[Attempt]:
        method = self.visit.head.method
        if self._event is None:
            return [Attempt(method, self.visit.link(), self._input)]
        link = link_to(self._event)
        return [Attempt(method, link, recorded_as=link.parents[0])]

    def ending(self, problem: Problem) -> Ending:
        is_anthropic = self._api == models.MESSAGES or b"anthropic-version" in self.visit.head.headers
        return models.ending_for(problem, anthropic=is_anthropic, api=self._api)

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        if self._event is None:
            return
        attributes, output, whole = self._event.attributes, self._output, self._whole
        went_well = None if whole is None else not jsontext.object_at(whole).get("error")
        if (stream := self._stream) is not None:
            whole = stream.output()
            output = marked_cut(value_part(whole)) if stream.is_cut else value_part(whole)
            went_well = not stream.failed if stream.finished else None
        if self.status >= 300 or (failure and not self.status):
            attributes[events.CALL_OK] = False
        elif went_well is not None:
            attributes[events.CALL_OK] = went_well
        counts = zip((events.INPUT_TOKENS, events.OUTPUT_TOKENS), models.token_counts(whole), strict=True)
        attributes |= {name: count for name, count in counts if count is not None}
        if self._origins:
            attributes[events.ORIGINS] = list(self._origins)[:MAX_ORIGINS_NAMED]
        output = output or (failure_part(failure) if failure else None)
        self.visit.recorder.finish(self._event, {"input": self._input} | ({"output": output} if output else {}))

    def _note_tools(self, value: dict[str, Any]) -> None:
        for tool in models.provider_tools(value):
            origin = f"tool:{label(tool)}"
            if len(self._origins) < MAX_ORIGINS_NAMED:
                self._origins[origin] = None
            self.visit.entered(origin)
        self.on_content()

    def _is_listed_path(self) -> bool:
        rest, settings = self.visit.rest, self.visit.route.settings
        patterns = settings.paths if settings else ()
        return any(rest.startswith(each[:-1]) if each.endswith("*") else rest == each for each in patterns)
