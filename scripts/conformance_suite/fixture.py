"""The server that the suite expects, on the official package. The suite fixes the names and much of the wording."""

import base64
import warnings
from typing import Annotated

import anyio
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.prompts.base import UserMessage
from pydantic import Field

from scripts.conformance_suite import rounds
from scripts.conformance_suite.tasks import Tasks
from tests.support.servers import Replay

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
IMAGE = types.ImageContent(data=PIXEL, mime_type="image/png")
SCHEMA_2020 = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
DEFAULTS = {
    "name": {"type": "string", "default": "John Doe"},
    "age": {"type": "integer", "default": 30},
    "score": {"type": "number", "default": 95.5},
    "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
    "verified": {"type": "boolean", "default": True},
}
OPTIONS = {"type": "string", "enum": ["option1", "option2", "option3"]}
TITLED = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]
ENUMS = {
    "untitledSingle": OPTIONS,
    "titledSingle": {"type": "string", "oneOf": TITLED},
    "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
    "untitledMulti": {"type": "array", "items": OPTIONS},
    "titledMulti": {"type": "array", "items": {"anyOf": TITLED}},
}


def embedded(uri):
    return types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, mime_type="text/plain", text="Inside."))


CONTENTS = {
    "test_simple_text": [types.TextContent(text="This is a simple text response for testing.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [types.AudioContent(data="UklGRiQAAABXQVZF", mime_type="audio/wav")],
    "test_embedded_resource": [embedded("test://embedded-resource")],
    "test_multiple_content_types": [types.TextContent(text="Three kinds:"), IMAGE, embedded("test://mixed")],
    "json_schema_2020_12_tool": [],
}


def test_error_handling():
    raise ValueError("This tool fails on purpose.")


def test_headers(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    return region


async def test_tool_with_logging(context: Context):
    for step in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await context.info(step)
        await anyio.sleep(0.05)
    return "Logged."


async def test_tool_with_progress(context: Context):
    for done in (0, 50, 100):
        await context.report_progress(done, 100)
        await anyio.sleep(0.05)
    return "Done."


async def test_sampling(prompt: str, context: Context):
    message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
    reply = await context.session.create_message([message], max_tokens=100, related_request_id=context.request_id)
    return f"LLM response: {reply.content.text}"


async def elicit(context, message, properties):
    schema = {"type": "object", "properties": properties}
    reply = await context.session.elicit_form(message, schema, related_request_id=context.request_id)
    return f"Elicitation completed: action={reply.action}, content={reply.content}"


async def test_elicitation(message: str, context: Context):
    return await elicit(context, message, {"username": {"type": "string"}, "email": {"type": "string"}})


async def test_elicitation_sep1034_defaults(context: Context):
    return await elicit(context, "Check these.", DEFAULTS)


async def test_elicitation_sep1330_enums(context: Context):
    return await elicit(context, "Choose.", ENUMS)


async def test_reconnection(context: Context):
    await context.close_sse_stream()
    await anyio.sleep(0.1)
    return "Reconnected."


async def test_trigger_tool_change(context: Context):
    await context.notify_tools_changed()
    return "Changed."


async def test_trigger_prompt_change(context: Context):
    await context.notify_prompts_changed()
    return "Changed."


def add_tools(server):
    def returning(content):
        return lambda: types.CallToolResult(content=content)

    tools = {name: returning(content) for name, content in CONTENTS.items()}
    tools |= {name: tool for name, tool in globals().items() if name.startswith("test_")}
    tools |= rounds.TOOLS | {"test_logging_tool": test_tool_with_logging}
    for name, tool in tools.items():
        server.add_tool(tool, name, description=name)
    server._tool_manager.get_tool("json_schema_2020_12_tool").parameters = SCHEMA_2020


def add_resources(server):
    def add(uri, mime_type, read):
        server.resource(uri, name=uri, description=uri, mime_type=mime_type)(read)

    add("test://static-text", "text/plain", lambda: "This is the content of the static text resource.")
    add("test://static-binary", "image/png", lambda: base64.b64decode(PIXEL))
    add("test://watched-resource", "text/plain", lambda: "Watched.")
    add("test://template/{id}/data", "application/json", lambda id: {"id": id, "data": f"Data for ID: {id}"})


def add_prompts(server):
    prompts = {
        "test_simple_prompt": lambda: "This is a simple prompt for testing.",
        "test_prompt_with_arguments": lambda arg1, arg2: f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'",
        "test_prompt_with_embedded_resource": lambda resourceUri: [UserMessage(embedded(resourceUri))],
        "test_prompt_with_image": lambda: [UserMessage(IMAGE), UserMessage("Describe it.")],
        "test_input_required_result_prompt": rounds.asking({"user_context": rounds.question("context")}),
    }
    for name, prompt in prompts.items():
        server.prompt(name, description=name)(prompt)


async def acknowledge(*_):
    return types.EmptyResult()


async def complete(*_):
    return types.Completion(values=["paris", "park"])


def make_app(_url):
    warnings.simplefilter("ignore")  # Logging and sampling are deprecated, and the suite still checks them.
    server = MCPServer("fixture", version="1", log_level=None, extensions=[Tasks()])
    add_tools(server)
    add_resources(server)
    add_prompts(server)
    server.completion()(complete)
    for method in ("logging/setLevel", "resources/subscribe", "resources/unsubscribe"):
        server._lowlevel_server.add_request_handler(method, types.RequestParams, acknowledge)
    return server.streamable_http_app(event_store=Replay(), retry_interval=100)
