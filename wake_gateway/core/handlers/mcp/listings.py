"""Records what an MCP server puts before the model apart from results: its listings, instructions and own requests."""

from hashlib import sha256

import msgspec

from wake.schema import events
from wake_gateway.capture.events import label
from wake_gateway.capture.payloads import json_payload
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers.effects import AddOrigin, Effect, Finish, NoteListing, NoteTools
from wake_gateway.core.handlers.mcp.calls import McpCall, describe
from wake_gateway.core.handlers.mcp.sessions import Sessions
from wake_gateway.protocols import jsontext, mcp
from wake_gateway.protocols.jsonrpc import ServerMessage

MAX_ORIGINS_NAMED = 16
SHOWN_MEMBERS = {
    mcp.TOOLS_LIST: "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "initialize": "instructions",
    "server/discover": "instructions",
}
"""For each method, the member of its result that a model may be shown."""


def server_request(
    context: RequestContext, session: str | None, request: ServerMessage, calls: list[McpCall]
) -> list[Effect]:
    """A server's request doesn't say which of the stream's calls asks it, so it has the origins of them all."""
    method = label(str(request.method))
    asking = [call for call in calls if call.is_open and call.origin]
    origins = list(dict.fromkeys(call.origin for call in asking if call.origin)) or [f"tool:{method}"]
    attributes = describe(context, method, session) | {events.ORIGINS: origins[:MAX_ORIGINS_NAMED]}
    link = asking[0].denied_call().link if len(asking) == 1 else context.link()
    event = context.events.draft(events.MCP_MESSAGE, method, link, attributes)
    recorded = Finish(event, context.events.payload({"output": json_payload(request.params)}))
    return [*(AddOrigin(context, origin) for origin in origins), recorded]


def listing(call: McpCall, answer: ServerMessage, sessions: Sessions) -> list[Effect]:
    """Records a listing, unless this agent last got the same page, or it holds nothing that a model is shown."""
    context, params, is_tools = call.context, call.params, call.method == mcp.TOOLS_LIST
    listed = jsontext.object_at(jsontext.value_of(answer.result)).get(SHOWN_MEMBERS[call.method])
    if not is_tools and (call.is_recorded or not (listed or jsontext.is_crowded(answer.result))):
        return []
    noted: list[Effect] = []
    if is_tools and isinstance(listed, list):
        noted.append(NoteTools(context.route.name, [tool.get("name") for tool in jsontext.objects_in(listed)]))
    digest = sha256(bytes(answer.result) if listed is None else msgspec.json.encode(listed)).digest()
    page = f"{call.method} {jsontext.object_at(jsontext.value_of(params)).get('cursor')}"[:256].encode()
    if noted:
        noted.append(NoteListing(context, page, digest, jsontext.objects_in(listed)))
    if not sessions.is_new_listing(context.route.name, context.caller.name, page, digest):
        return noted
    kind = events.TOOL_LISTING if is_tools else events.MCP_MESSAGE
    event = context.events.draft(kind, call.method, call.link, describe(context, call.method, call.session))
    payload = context.events.payload({"input": json_payload(params), "output": json_payload(answer.result)})
    return [Finish(event, payload), *noted]
