"""Model APIs on the wire: how their requests are read, their streams divided and their errors written."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from wake_collector.content.models.api import ANY_TOOL, WEB_FETCH, Asked, Framing, ModelApi, Use
from wake_collector.content.models.reassembly import Json
from wake_collector.content.models.registry import APIS, USUAL_API, Endpoint, endpoint_at
from wake_collector.json_repair import as_unicode
from wake_gateway.protocols import frames, jsontext, sse
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.http import JSON_TYPE, ErrorReply, Head, Problem, Reply, Unreadable

MAX_TOOLS = 256
"""A request that names more of the provider's tools is judged as a call to any tool."""
MAX_IDS = 4096
MAX_NAME_LENGTH = 4096

SPLITTERS: dict[Framing, Callable[[], sse.Splitter]] = {
    Framing.SSE: sse.SseSplitter,
    Framing.LINES: frames.LineSplitter,
    Framing.AWS: frames.AwsSplitter,
}
CONTINUED_KINDS = ("response", "conversation", "message")
"""The kinds of stored id that bring their content, and so its origins, into a later call."""
FRAMINGS = {
    b"text/event-stream": Framing.SSE,
    b"application/x-ndjson": Framing.LINES,
    b"application/vnd.amazon.eventstream": Framing.AWS,
}

_LAST_STEPS = 4
_STREAM_KEYS = frozenset(("stream", "stream_options"))
_ESCAPED_LETTER = re.compile(rb"\\u00[4-7]")


class _Marked(msgspec.Struct, frozen=True, eq=False):
    """The place of the latest message that holds its API's marker, and those before it."""

    place: int
    earlier: "_Marked | None"


def listed_endpoint(method: str, host: str, path: str) -> Endpoint | None:
    """Beneath a route's `paths`, a model is called wherever a path ends as one of the APIs' does."""
    if found := endpoint_at(method, host, path):
        return found
    steps = path.rsplit("/", _LAST_STEPS)
    ends = (endpoint_at(method, host, "/" + "/".join(steps[start:])) for start in range(1, len(steps)))
    return next((each for each in ends if each and each.use is Use.CHAT), None)


def is_plain_listing(method: str, path: str) -> bool:
    """Whether it names no model, and so carries nothing of the caller's."""
    return method == "GET" and path.removeprefix("/v1") == "/models"


@cache
def significant_keys(api: ModelApi) -> frozenset[str]:
    return frozenset(key for key in ("model", *api.context_roles, *api.request_keys) if key.islower())


def read_context(api: ModelApi, context: ModelContext) -> tuple[Json, Asked]:
    """The members about streaming, and what the request asks. The next turn may share both: don't change them."""
    if (history := context.history_key) is None:
        return read_request(api, context.members)

    def note(marked: _Marked | None, place: int) -> _Marked | None:
        return _Marked(place, marked) if _is_marked(api, history, context.message(place)) else marked

    marked = context.fold("marked", api, None, note)
    others = {
        key: context.standing.get(key) or bytes(text)
        for key, text in context.members.items()
        if key in api.request_keys or (key != history and key in api.context_roles)
    }

    def read() -> tuple[Json, Asked]:
        messages, each = [], marked
        while each is not None:
            messages.append(context.message(each.place))
            each = each.earlier
        members = others | ({history: b"[%b]" % b",".join(reversed(messages))} if messages else {})
        request, asked = read_request(api, {key: Raw(text) for key, text in members.items()})
        return {key: request[key] for key in request.keys() & _STREAM_KEYS}, asked

    return context.remember("asked", (api, marked, others), read)


def read_request(api: ModelApi, members: jsontext.Members) -> tuple[Json, Asked]:
    """The members that matter before the request is sent, and what they ask. A context is decoded only if need be."""
    request, is_unread = {}, False
    for key, text in members.items():
        if key in api.request_keys:
            if jsontext.is_crowded(text):
                raise Unreadable(f"its {key} holds more than {jsontext.MAX_VALUES:,} values")
        elif not _is_marked(api, key, text):
            continue
        elif jsontext.is_crowded(text):
            is_unread = True
            continue
        request[key] = _strict_value(text, key)
    if not (request or is_unread):
        return request, api.asked_plainly
    asked = api.asked(request)
    if is_unread:
        asked.tools, asked.sources = [ANY_TOOL], [*asked.sources, WEB_FETCH]
    if asked.tools:
        tools = list(dict.fromkeys(asked.tools))
        asked.tools = tools if len(tools) <= MAX_TOOLS and max(map(len, tools)) <= MAX_NAME_LENGTH else [ANY_TOOL]
    if len(asked.ids) > MAX_IDS:
        raise Unreadable(f"it names more than {MAX_IDS:,} stored items")
    return request, asked


def _is_marked(api: ModelApi, key: str, text: Raw) -> bool:
    return bool(api.marker and key in api.context_roles and (api.marker.search(text) or _ESCAPED_LETTER.search(text)))


def with_members(body: bytes, members: jsontext.Members, added: Json) -> bytes:
    """The body with these members in place of its own. Its other members stay as they were written."""
    if added.keys() & members.keys():
        return msgspec.json.encode(members | added)
    start = body.index(b"{") + 1
    return b"".join((body[:start], msgspec.json.encode(added)[1:-1], b",", memoryview(body)[start:]))


def api_by_headers(head: Head) -> ModelApi:
    return next((api for api in APIS if api.client_header in head.headers), USUAL_API)


def early_error_reply(head: Head, problem: Problem) -> ErrorReply:
    """Before the route is known, for a path beneath /model/."""
    path = unquote("/" + "".join(head.target.partition("?")[0].split("/", 3)[3:]))
    endpoint = endpoint_at(head.method, "", path)
    return error_reply(problem, endpoint.api if endpoint else api_by_headers(head), None)


def error_reply(problem: Problem, api: ModelApi, framing: Framing | None) -> ErrorReply:
    error = api.error(problem.status, problem.message, bool(problem.causes))
    fields = [JSON_TYPE, *((name.encode(), value.encode()) for name, value in error.headers.items())]
    data = msgspec.json.encode(error.event or error.body)
    if framing is Framing.AWS:
        kind = {":message-type": "exception", ":exception-type": error.event_name, ":content-type": "application/json"}
        frame = frames.aws_frame(kind, data)
    else:
        frame = data + b"\n" if framing is Framing.LINES else sse.frame(data, error.event_name.encode())
    return ErrorReply(Reply(problem.status, fields, msgspec.json.encode(error.body)), frame)


def _unrepeated(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError
    return found


_decode = json.JSONDecoder(object_pairs_hook=_unrepeated).decode


def _strict_value(text: Raw, key: str) -> Any:
    """Servers disagree on a repeated key, at any depth, so one is refused."""
    if jsontext.opener(text) not in b"{[":
        return jsontext.value_of(text)
    try:
        return _decode(as_unicode(bytes(text)).decode())
    except KeyError:
        raise Unreadable(f"its {key} is ambiguous, since it repeats a key") from None
    except (ValueError, RecursionError):
        raise Unreadable(f"its {key} is nested too deeply, or holds a number that is too long") from None
