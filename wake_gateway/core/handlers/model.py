"""An exchange on a model route."""

from collections.abc import Collection, Mapping
from http import HTTPStatus

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.content.models.api import ANY_TOOL, Asked, Framing, ModelApi, Use
from wake_collector.content.models.openai_chat import is_only_usage
from wake_collector.content.models.reassembly import Json
from wake_collector.content.models.registry import USUAL_API, Endpoint, endpoint_at, operation_at, provider_at
from wake_collector.content.models.usage import Usage, estimate_input
from wake_gateway.brake.breakers import model_turns
from wake_gateway.brake.policy.provider_tools import with_provider_tools
from wake_gateway.brake.policy.verdict import Call, Prompt, Trace
from wake_gateway.brake.spend import demands
from wake_gateway.capture.events import label
from wake_gateway.capture.payloads import NULL, Payload, context_payload
from wake_gateway.capture.recent_contexts import RecentContexts
from wake_gateway.core import request_checks
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers.base import ProtocolHandler, failure_payload
from wake_gateway.core.handlers.denials import MAX_INPUT_BYTES, DeniedCall
from wake_gateway.core.handlers.effects import AddOrigin, CountAnswer, NoteReply
from wake_gateway.core.handlers.local_calls import LocalCalls
from wake_gateway.core.handlers.model_reply import ModelReply
from wake_gateway.core.handlers.model_storage import ModelStorage
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols import jsontext, models, sse
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.deltas import NULL_USAGE
from wake_gateway.protocols.http import MAX_BODY_BYTES, ErrorReply, Fields, NotServed, Problem, is_json_type
from wake_gateway.protocols.sse import Splitter, SseEvent
from wake_gateway.protocols.tool_calls import continuing

MAX_NAMED = 32
"""Of origins and of the provider's tools, in an event's attributes."""
TOOLS_IN_MESSAGE = 5
_NOTHING = Asked()
_COUNTED = demands.COUNTED_USES


class ModelHandler(ProtocolHandler):
    """Judges the tools that a request lets its provider run, and records the call, its usage and its origins."""

    # An exchange makes a handler before it has read anything, so all of this waits for `read`.
    _api: ModelApi
    _reply: ModelReply
    _origins: dict[str, None]
    _endpoint: Endpoint | None = None
    _members: jsontext.Members = {}  # noqa: RUF012 (it is replaced, never changed)
    _sent: ModelContext | None = None
    _asked = _NOTHING
    _model: str | None = None
    _request = b""
    _input = NULL
    _input_estimate = 0
    _event: Event | None = None
    _storage: ModelStorage | None = None
    _watched: Call | None = None
    _trace: Trace | None = None
    _is_streamed = False
    _framing: Framing | None = None
    _usage_option: Json | None = None
    _unchanged: Outgoing | None = None
    _local: LocalCalls | None = None

    def __init__(self, context: RequestContext, contexts: RecentContexts) -> None:
        super().__init__(context)
        self._contexts = contexts

    def read(self, body: bytes) -> None:
        context, self._request, self._origins = self.context, body, {}
        endpoint = self._endpoint = self._find_endpoint()
        self._api = endpoint.api if endpoint else USUAL_API
        self._reply = ModelReply(self._api, MAX_BODY_BYTES)
        if endpoint is not None:
            self._read(endpoint, body)
        elif not context.route.lists(context.rest):
            raise NotServed("inference, stored responses and model listings", context.head.method, context.rest)
        if context.http_tool is not None:
            self._origins[f"tool:{context.http_tool}"] = None
        if context.query or endpoint is None or endpoint.model or endpoint.use is Use.STORED or not body:
            context.record_url()

    def _find_endpoint(self) -> Endpoint | None:
        method, route, path = self.context.head.method, self.context.route, self.context.rest
        found = endpoint_at(method, route.site.host, path)
        return found or (models.listed_endpoint(method, route.site.host, path) if route.lists(path) else None)

    def _read(self, endpoint: Endpoint, body: bytes) -> None:
        context, api, request = self.context, self._api, dict[str, object]()
        if body or (context.head.method == "POST" and endpoint.use is not Use.STORED):
            request_checks.require_utf8_label(context.head)
            self._sent = self._contexts.read(context.caller.name, body, models.significant_keys(api))
            self._members = self._sent.members
            # Counting tokens runs no tool, but the stored ids that it names must still be the caller's.
            request, self._asked = models.read_context(api, self._sent)
            if endpoint.use in (Use.FREE, Use.EMBEDDING):
                self._asked = Asked(ids=self._asked.ids)
        asked, model = self._asked, endpoint.model or jsontext.value_of(self._members.get("model"))
        self._model = model if isinstance(model, str) else None
        self._is_streamed = api.is_streamed(context.target, request)
        if self._is_streamed and not self._is_signed:
            self._usage_option = api.usage_option(request)
        if asked.sources:
            self._origins = dict.fromkeys(map(_origin, asked.sources[:MAX_NAMED]))
        if asked.is_stored or asked.ids or endpoint.use is Use.STORED:
            storage = ModelStorage(context, (*endpoint.ids, *asked.ids), is_lookup=endpoint.use is Use.STORED)
            self._storage, self.owned_ids, self.continued_keys = storage, storage.owned_ids, storage.continued_keys
        if endpoint.use in (Use.CHAT, Use.COMPLETION, Use.STORED):
            sent = self._sent or ModelContext(b"", {})
            self._trace = Trace(Prompt(sent, api.context_roles, self.continued_keys, self._storage is not None))

    def skim(self, start: bytes, end: bytes) -> None:
        self._request = start

    def recall(self, found: Mapping[str, bytes]) -> None:
        if self._storage is not None:
            self._origins |= dict.fromkeys(self._storage.recall(found, sees_whole_reply=not self._is_streamed))

    def calls(self) -> list[Call]:
        call = msgspec.structs.replace(self.context.call(None, self._request, trace=self._trace), model=self._model)
        calls = with_provider_tools(call, self._asked.tools, self._origins)
        if self._asked.fallbacks:
            calls += [
                msgspec.structs.replace(call, model=each.model, incidental=True) for each in self._asked.fallbacks
            ]
        return calls

    def demand(self) -> demands.Demand | None:
        if self._endpoint is None:
            return demands.of_unknown_api(provider_at(self.context.route.site.host) or "", self._request)
        return demands.of_request(self._endpoint, self._model, self._asked, self._sent or ModelContext(b"", {}))

    @property
    def has_stored_verdicts(self) -> bool:
        """Whether it names a stored response with local calls that were judged, under rules that may be gone."""
        return self._storage is not None and bool(self._storage.continued_keys and self._storage.verdicts)

    def hold_local_calls(self) -> LocalCalls | None:
        """Before `begin`. From now on the reply's tool calls go no further. None if it can't have any."""
        if self._endpoint is not None and self._endpoint.use in (Use.CHAT, Use.STORED):
            offered = bytes(self._members.get("tools") or self._members.get("toolConfig") or b"")
            self._local = LocalCalls(
                self.context, self._api, self._model, offered, self._storage, self._origins, self._trace
            )
        return self._local

    def begin(self, body: bytes, spent_tickets: Collection[str]) -> Outgoing:
        context = self.context
        self._input, self._input_estimate = self._input_payload(None), estimate_input(body)
        if body or context.query or not models.is_plain_listing(context.head.method, context.rest):
            event = self._event = self._draft()
            if self._storage is not None:
                possible = [_origin(tool) for tool in self._asked.tools]
                self._storage.begin(event, possible, self._input_estimate, is_background=self._asked.is_background)
            if self._endpoint is not None and self._endpoint.use in _COUNTED:
                # This is what the log keeps if the gateway dies. `finish` takes it out again.
                event.attributes[events.INPUT_TOKENS] = self._input_estimate
                event.attributes[events.USAGE_ESTIMATED] = True
            if self._local is not None:
                self._local.begin(event)
            self._begin_event(event, {"input": self._input})
        if self.counts_answers and self._sent is not None and self._endpoint and self._endpoint.use in _COUNTED:
            call = context.call(None, model_turns.request_gist(self._sent))
            self._watched = msgspec.structs.replace(call, model=self._model or "")
            self.effects += [CountAnswer(*each) for each in model_turns.local_answers(call, self._sent)]
        outgoing = context.outgoing(self._without_refusals(body) if "input" in self._api.context_roles else body)
        if self._usage_option is not None:
            changed = models.with_members(body, self._members, self._usage_option)
            self._unchanged, outgoing = outgoing, msgspec.structs.replace(outgoing, body=changed)
        self._request, self._members, self._sent = b"", {}, None
        if self._trace is not None:
            self._trace.prompt = None
        return outgoing

    def _without_refusals(self, body: bytes) -> bytes:
        """The request as its provider needs it, if Wake has refused a local call earlier in the conversation."""
        owed = self._storage.owed if self._storage else []
        if not (owed or continuing.REASON_MARK in body) or self._is_signed:
            return body
        mended = continuing.mended_input(self._members.get("input"), owed)
        return body if mended is None else models.with_members(body, self._members, {"input": mended})

    @property
    def _is_signed(self) -> bool:
        """Whether a change to the body would break a signature of the caller's own."""
        authorization = self.context.head.headers.get(b"authorization", b"")
        return self.context.route.aws_region is None and authorization.startswith(b"AWS4-")

    def _draft(self) -> Event:
        context, endpoint = self.context, self._endpoint
        name = label(endpoint.operation if endpoint else operation_at(context.rest))
        attributes = {events.OPERATION: name} | context.verdict_attributes()
        if provider := endpoint.provider if endpoint else provider_at(context.route.site.host):
            attributes[events.PROVIDER] = provider
        if endpoint and endpoint.use is Use.CHAT:
            attributes[events.MODEL_API] = self._api.name
        if self._model is not None:
            attributes[events.MODEL] = label(self._model)
            name = f"{name} {attributes[events.MODEL]}".strip()
        if self._asked.tools:
            attributes[events.PROVIDER_TOOLS] = [label(tool[:256]) for tool in self._asked.tools[:MAX_NAMED]]
        return context.events.draft(events.MODEL_CALL, name, context.link(), attributes)

    def second_try(self, status: int) -> Outgoing | None:
        """Some servers refuse `stream_options`. They get the request as its caller wrote it."""
        if self._unchanged is None or status not in (400, 422):
            return None
        outgoing, self._unchanged, self._usage_option = self._unchanged, None, None
        return msgspec.structs.replace(outgoing, target=self.context.target)

    def holds_reply(self, status: int, media_type: bytes) -> bool:
        """Clients read a reply as they asked for it, whatever its Content-Type."""
        self._unchanged = None
        if self._endpoint is None:
            # What a listed path serves may be a file, whose lines must not be joined.
            self._framing = Framing.SSE if media_type == b"text/event-stream" else None
            return is_json_type(media_type)
        self._framing = self._api.framing if self._is_streamed and status < 300 else models.FRAMINGS.get(media_type)
        return self._framing is None

    def splitter(self, media_type: bytes) -> Splitter | None:
        return None if self._framing is None else models.SPLITTERS[self._framing]()

    def on_head(self, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        self.status, self._reply.header_usage = status, self._api.usage_in_headers(headers)
        if self._local is not None:
            self._local.reply.framing = self._framing
            # No client takes a call from an error.
            self._local = self._local if status < 300 else None
        return fields

    def on_content(self) -> None:
        for origin in self._origins:
            self.effects.append(AddOrigin(self.context, origin))

    def on_event(self, event: SseEvent) -> bytes:
        raw = event.raw
        for value in self._reply.add_event(event):
            self._note(value)
            if self._usage_option is not None and "usage" in value and not event.other:
                raw = _without_usage(event, value)
        if (stream := self._reply.stream) is not None:
            self.kept_bytes, self.has_whole_answer = stream.size, stream.finished
            if not self.keeps_more:
                stream.keep_no_more()
            self.on_content()
        if self._local is not None:
            raw = b"".join(map(self._local.add_event, (event,) if raw is event.raw else sse.split(raw)))
            self.kept_bytes = (stream.size if stream else 0) + self._local.size
        else:
            self.run = None if self.effects else self._reply.run_after(event, raw)
        return raw

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        for value in self._reply.add_body(body, is_whole=is_whole, may_be_stream=self._endpoint is not None):
            self._note(value)
        if self._local is not None:
            self._local.reply.add_body(body)
        return None

    def _note(self, value: Json) -> None:
        api = self._reply.api
        for tool in dict.fromkeys(tools) if (tools := api.ran_tools(value)) else ():
            origin = _origin(tool)
            if len(self._origins) < MAX_NAMED:
                self._origins[origin] = None
            self.effects.append(AddOrigin(self.context, origin))
        if self._storage and self._event and self.status < 300 and (self._asked.is_stored or self._is_lookup):
            stored = api.stored(value)
            if stored or "delta" not in value:
                self._storage.note(stored, self._origins, self._event, self.effects)

    @property
    def _is_lookup(self) -> bool:
        return self._endpoint is not None and self._endpoint.use is Use.STORED

    def denied_calls(self) -> list[DeniedCall]:
        method = self.context.head.method
        if self._event is not None:
            return [DeniedCall.recorded(method, self._event)]
        return [DeniedCall(method, self.context.link(), self._input_payload(MAX_INPUT_BYTES))]

    def error_reply(self, problem: Problem) -> ErrorReply:
        if (tools := self._asked.tools) and self._event is None and problem.details:
            names = ", ".join(
                "any tool of an MCP server" if each == ANY_TOOL else each[:100] for each in tools[:TOOLS_IN_MESSAGE]
            )
            note = f"The tools that the request lets the provider run count as calls: {names}."
            problem = msgspec.structs.replace(problem, message=f"{problem.message} {note}")
        api = endpoint.api if (endpoint := self._find_endpoint()) else models.api_by_headers(self.context.head)
        return models.error_reply(problem, api, self._framing)

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        reply, self._unchanged = self._reply, None
        del self._reply
        if self._event is None:
            return
        attributes, output = self._event.attributes, reply.output(self._input)
        if attributes.pop(events.USAGE_ESTIMATED, False):
            del attributes[events.INPUT_TOKENS]
        if self.status >= 300 or (failure and not self.status):
            attributes[events.CALL_OK] = False
        else:
            if (went_well := reply.went_well) is not None:
                attributes[events.CALL_OK] = went_well
            attributes |= self._usage(reply)
            if self._asked.fallbacks and (total := demands.usage_in(attributes)):
                asked_for = {self._model, *(each.model for each in self._asked.fallbacks)}
                if parts := reply.by_model(total, asked_for):
                    attributes[events.USAGE_BY_MODEL] = parts
        if self._watched is not None and (gist := model_turns.reply_gist(self.status, reply.answer, reply.api)):
            self.effects.append(CountAnswer(self._watched, gist))
        if self._trace is not None and self._trace.is_followed:
            kept = self._storage.kept_keys if self._storage else ()
            said, size = reply.answer if self.status < 300 else None, output.size if output else 0
            self.effects.append(
                NoteReply(self.context, self._trace, said, size, self._event, kept, list(self._origins))
            )
        if model := reply.model:
            attributes[events.RESPONSE_MODEL] = label(model)
        if self._origins:
            attributes[events.ORIGINS] = list(self._origins)[:MAX_NAMED]
        output = output or (failure_payload(failure) if failure else None)
        self._finish_event(self._event, {"input": self._input} | ({"output": output} if output else {}))
        self._input = NULL

    def usage(self, failure: Problem | None) -> Usage | None:
        """A provider goes on with a request that it has not begun to answer, or runs in the background."""
        if self.status >= 300 or (not self.status and failure and failure.status == HTTPStatus.BAD_GATEWAY):
            return Usage()
        if self._asked.is_background and self._storage and self._storage.is_running:
            return None
        return demands.usage_in(self._event.attributes) if self._event and self.status else None

    def _usage(self, reply: ModelReply) -> Json:
        """A background response's tokens are on the first call that sees it ended."""
        endpoint, storage = self._endpoint, self._storage
        if endpoint is None:
            found = reply.usage(Use.COMPLETION, 0)
            return found if found[events.INPUT_TOKENS] else {}
        if storage and storage.has_just_ended:
            return reply.usage(Use.CHAT, storage.input_estimate)
        if endpoint.use not in _COUNTED or (storage and storage.is_running and reply.stream is None):
            return {}
        return reply.usage(endpoint.use, self._input_estimate)

    def _input_payload(self, limit: int | None) -> Payload:
        return context_payload(self._sent or ModelContext(self._request, {}), limit)


def _origin(tool: str) -> str:
    return "tool:mcp" if tool == ANY_TOOL else f"tool:{label(tool)}"


def _without_usage(event: SseEvent, chunk: Json) -> bytes:
    """The event as it would have come had Wake not asked for usage. Some servers add it to the last choice anyway."""
    if chunk["usage"] is not None:
        return b"" if is_only_usage(chunk) else event.raw
    if event.raw.count(b'"usage"') == 1 and len(raw := event.raw.replace(NULL_USAGE, b"")) < len(event.raw):
        return raw
    if jsontext.is_crowded(event.data):
        return event.raw
    return sse.frame(msgspec.json.encode({key: each for key, each in chunk.items() if key != "usage"}), event.name)
