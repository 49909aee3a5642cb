"""Turns the gateway's events back into the calls that it judged, and the content that passed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from wake.schema import events
from wake.schema.names import lineage_of_any, names_under, names_under_any
from wake_collector.content.models.registry import APIS, USUAL_API, endpoint_at
from wake_collector.provenance.ingest.entries import WAS_CUT
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.policy.provider_tools import with_provider_tools
from wake_gateway.brake.policy.verdict import Call, Prompt
from wake_gateway.brake.values.tracker import Arrival, ModelReply
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import a2a, jsontext, mcp, models
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.http import Unreadable

KINDS = (events.TOOL_CALL, events.MODEL_CALL, events.AGENT_MESSAGE, events.MCP_MESSAGE, events.DENIED)
UNREAD = b"{}"
"""Stands for arguments that are still in the payload."""
APIS_BY_NAME = {api.name: api for api in reversed(APIS)}

_ASKED_BY_SERVERS = ("sampling/createMessage", "elicitation/create", "roots/list")
_NEVER_JUDGED = ("unreadable-call", "path-not-served")

type ReadPayload = Callable[[IndexedEvent], bytes | None]


class NotKept(Exception):
    """The log lacks something that a rule needs: it was erased, withheld, cut short or never recorded."""


class _Payload(msgspec.Struct):
    input: Raw = Raw()
    content: Raw = Raw()
    output: Raw = Raw()
    url: str = ""
    method: str = ""
    path: str = ""
    recorded_as: str = ""
    truncated: bool = False
    withheld: bool = False


class _Input(msgspec.Struct):
    """The params of an MCP call, or a plain HTTP request."""

    arguments: Raw = Raw()
    body: Raw = Raw()
    url: str = ""
    withheld: bool = False


_decode_payload, _decode_input = msgspec.json.Decoder(_Payload).decode, msgspec.json.Decoder(_Input).decode


class CallReader:
    """Gives the calls of an event. It reads a payload only when asked to, or when the event is a refusal."""

    def __init__(self, routes: Mapping[str, RouteSettings], read_payload: ReadPayload) -> None:
        self._prefixes = {name: f"/{route.kind}/{name}" for name, route in routes.items()}
        self._read_payload = read_payload
        self._last = -1, _Payload()

    def calls(self, event: IndexedEvent) -> list[Call]:
        """Empty for what is no new call: a reply, a cut, a handshake, a poll or a later round. Raises NotKept."""
        attributes, kind = event.attributes, event.kind
        if not event.from_gateway or events.CALL_CONTINUES in attributes:
            return []
        caller, route = caller_of(event), attributes.get(events.ROUTE, "")
        path, tool = self._prefixes.get(route, ""), attributes.get(events.TOOL_NAME)
        if events.CALL_LOCAL in attributes:
            call = Call(caller, route, path, tool, is_local=True, arguments=UNREAD, model=attributes.get(events.MODEL))
            return [] if event.refused_by in _NEVER_JUDGED else [call]
        if kind == events.TOOL_CALL:
            calls = [Call(caller, route, path, tool, arguments=UNREAD)]
        elif kind == events.MODEL_CALL:
            call = Call(caller, route, path, arguments=UNREAD, model=attributes.get(events.MODEL))
            calls = with_provider_tools(call, event.texts(events.PROVIDER_TOOLS), event.texts(events.ORIGINS))
            calls += [_as_http_call(call)] * (f"tool:http:{route}" in event.texts(events.ORIGINS))
        elif kind == events.AGENT_MESSAGE and attributes.get(events.A2A_DIRECTION) == "message":
            calls = [Call(caller, route, path, None, event.agent, is_message=True, arguments=UNREAD)]
        elif kind == events.MCP_MESSAGE and events.ORIGINS in attributes and _is_work(event.text(events.MCP_METHOD)):
            calls = [Call(caller, route, path)]
        elif kind == events.DENIED and WAS_CUT not in attributes and event.refused_by not in _NEVER_JUDGED:
            calls = self._refused(event, Call(caller, route, path, tool, attributes.get(events.RECEIVER)))
        else:
            return []
        if calls and route.startswith("http:") and tool != route:
            calls.append(_as_http_call(calls[0]))
        return calls

    def with_arguments(self, event: IndexedEvent, call: Call) -> Call:
        """Raises NotKept."""
        if call.arguments is not UNREAD:
            return call
        payload = self._payload(event)
        if call.incidental and not call.path.startswith("/model/"):
            # The rule reads the whole JSON-RPC message, of which the log has only the params.
            raise NotKept
        said: bytes | Raw
        try:
            if call.tool is None or call.incidental:
                said = payload.content or payload.input
                is_kept = not (event.kind == events.DENIED and _decode_input(said).withheld)
            else:
                given = _decode_input(payload.input)
                said, is_kept = _as_sent(given.body) if given.url else given.arguments, not given.withheld
        except (ValueError, RecursionError):
            raise NotKept from None
        # What is cut short is mostly the reply. An input that was cut is a string, or says what it dropped.
        if not is_kept or (payload.truncated and (not payload.output or _is_cut(said))):
            raise NotKept
        return replace(call, arguments=said)

    def path(self, event: IndexedEvent, call: Call) -> str | None:
        """The whole path, where the log has it. Raises NotKept."""
        if event.kind == events.DENIED:
            return self._payload(event).path if call.is_local else call.path
        payload = self._payload(event)
        url = payload.url
        if event.kind == events.TOOL_CALL and events.MCP_METHOD not in event.attributes:
            with suppress(ValueError, RecursionError):
                url = _decode_input(payload.input).url
        return (
            unquote(urlsplit(url).path)
            if url
            else None
            if event.kind == events.MODEL_CALL or call.is_local
            else call.path
        )

    def url(self, event: IndexedEvent) -> str:
        """Of a plain HTTP request, and otherwise empty. Raises NotKept."""
        if not event.text(events.TOOL_NAME).startswith("http:"):
            return ""
        return (jsontext.leniently(_decode_input, self._payload(event).input) or _Input()).url

    def prompt(self, event: IndexedEvent) -> Prompt:
        """What a model call sent. Raises NotKept."""
        api = APIS_BY_NAME.get(event.text(events.MODEL_API), USUAL_API)
        try:
            context = ModelContext.read(bytes(self._payload(event).input), models.significant_keys(api))
            named = models.read_request(api, context.members)[1].ids
        except Unreadable:
            raise NotKept from None
        return Prompt(context, api.context_roles, [name for kind, name in named if kind in models.CONTINUED_KINDS])

    def reply(self, event: IndexedEvent, origins: Sequence[Origin]) -> ModelReply:
        """Raises NotKept."""
        payload = self._payload(event)
        conversation = jsontext.object_at(jsontext.value_of(payload.input)).get("conversation")
        handles = (event.text(events.RESPONSE_ID), jsontext.text_at(conversation, "id") or conversation)
        kept = [each for each in handles if each and isinstance(each, str)]
        return ModelReply(jsontext.value_of(payload.output), event.id, kept, origins)

    def arrival(self, event: IndexedEvent, origin: Origin, call: Call | None) -> Arrival:
        """A result or a message, as it reached its agent. Raises NotKept."""
        payload = self._payload(event)
        if event.kind == events.AGENT_MESSAGE:
            return Arrival(origin, payload.content, "a2a", event.id)
        if events.MCP_METHOD in event.attributes:
            return Arrival(origin, payload.output, "mcp", event.id, call)
        body = (jsontext.leniently(_decode_input, payload.output) or _Input()).body
        return Arrival(origin, _as_sent(body), "text", event.id, call)

    def cleared_agent(self, event: IndexedEvent) -> str:
        return jsontext.text_at(jsontext.value_of(self._read_payload(event)), "agent") or ""

    def _refused(self, event: IndexedEvent, call: Call) -> list[Call]:
        if events.DENIED_COUNT in event.attributes:
            raise NotKept
        payload = self._payload(event)
        prefix, call = call.path, replace(call, path=payload.path, arguments=UNREAD)
        if payload.recorded_as:
            return []
        if call.tool is not None:
            return [call]
        if call.receiver is not None:
            rest = a2a.rest_operation(payload.method, payload.path.removeprefix(prefix))
            is_message = "message" in payload.method.lower() or (rest is not None and "/message:" in payload.path)
            return [replace(call, is_message=True)] if is_message else []
        if prefix.startswith("/model/"):
            return _refused_model_calls(call, payload, payload.path.removeprefix(prefix))
        return [replace(call, arguments=None)] if "/" in payload.method and _is_work(payload.method) else []

    def _payload(self, event: IndexedEvent) -> _Payload:
        if self._last[0] == event.index:
            return self._last[1]
        try:
            payload = _decode_payload(self._read_payload(event) or b"")
        except (ValueError, RecursionError):
            raise NotKept from None
        if payload.withheld:
            raise NotKept
        self._last = event.index, payload
        return payload


def caller_of(event: IndexedEvent) -> Caller:
    attributes = event.attributes
    name = event.actor if attributes.get(events.A2A_DIRECTION) == "message" else event.agent
    under, actors = attributes.get(events.UNDER, ()), attributes.get(events.TOKEN_ACTORS, ())
    return _caller(name, tuple(under), tuple(actors), attributes.get(events.TOKEN_ACTORS_CUT) is True)


@lru_cache(1 << 15)
def _caller(name: str, under: Sequence[str], actors: Sequence[str], is_cut: bool) -> Caller:
    names = frozenset((*names_under(name), *names_under_any(under)))
    acting = names & names_under_any((name, *actors))
    unrelated = acting - lineage_of_any((name, *actors))
    return Caller(
        name=name,
        identity=name,
        under=names,
        perhaps_users=names - acting,
        unearned=unrelated,
        unrelated=unrelated,
        chain_truncated=is_cut,
    )


def _refused_model_calls(call: Call, payload: _Payload, path: str) -> list[Call]:
    """A refusal's attributes name neither the model nor the provider's tools."""
    listed = [] if endpoint_at(payload.method, "", path) else [_as_http_call(call)]
    if (endpoint := models.listed_endpoint(payload.method, "", path)) is None:
        return [call, *listed]
    try:
        members = jsontext.members(payload.input, "its body", models.significant_keys(endpoint.api))
        asked = models.read_request(endpoint.api, members)[1]
    except Unreadable:
        raise NotKept from None
    model = endpoint.model or jsontext.value_of(members.get("model"))
    call = replace(call, model=model if isinstance(model, str) else None)
    return with_provider_tools(call, asked.tools, [f"tool:{each}" for each in asked.sources]) + listed


def _as_http_call(call: Call) -> Call:
    """Whatever protocol it speaks, a request is also a call to a host with no route, or to a route's listed path."""
    tool = f"http:{call.route.removeprefix('http:')}"
    return Call(call.caller, call.route, call.path, tool, incidental=True, arguments=UNREAD)


def _is_work(method: str) -> bool:
    return method not in mcp.HOUSEKEEPING and method not in _ASKED_BY_SERVERS


def _as_sent(body: Raw) -> bytes | Raw:
    """The log keeps a body that is not JSON as a string, or else in base64."""
    text = bytes(body)
    if text.startswith(b'"'):
        return msgspec.json.decode(text, type=str).encode()
    return b"\xff" if text.startswith(b'{"base64":"') else body


def _is_cut(said: bytes | Raw) -> bool:
    return not bytes(said).startswith(b"{") or b'"dropped_messages"' in bytes(said)
