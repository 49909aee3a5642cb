"""Reads a model call, on any API, as a list of things said. It keeps text exact, and drops no block that it meets."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from wake_collector.content.models.registry import APIS
from wake_collector.content.segments import RESULT, SAID, SYSTEM, USER, Segment
from wake_collector.content.text import fields, items, string

type Kind = Literal["text", "reasoning", "call", "image", "other"]

_ROLES = {"system": SYSTEM, "developer": SYSTEM, "assistant": SAID, "model": SAID, "tool": RESULT, "function": RESULT}
_CONTEXT = sorted(
    {key: role for api in APIS for key, role in api.context_roles.items()}.items(), key=lambda each: each[1] != SYSTEM
)
_OFFERS = ("tools", "toolConfig", "functions")
_RUN_BY_AGENT = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_SILENT = frozenset(("cachePoint", "thoughtSignature", "thought_signature"))


class Speaker(NamedTuple):
    """Who says something. A tool's result has the id of its call, and may name its tool."""

    role: str
    call: str = ""
    name: str = ""
    is_error: bool = False


class Said(NamedTuple):
    """One piece of a message. An image's `value` is base64 or a URL, and a call's is its arguments."""

    speaker: Speaker
    kind: Kind
    value: Any
    name: str = ""
    call: str = ""


def turns_of(sent: object, received: object) -> list[list[Said]]:
    """The instructions first, which may be none. Each later turn is what the model was given, and then its answer."""
    request = fields(sent) if isinstance(sent, dict) else {"messages": sent}
    turns = [[Said(Speaker(SYSTEM), "other", request[key], "tools offered") for key in _OFFERS if request.get(key)], []]
    context = [_read(request.get(key), Speaker(role)) for key, role in _CONTEXT]
    context += [_read(image, Speaker(USER), "image") for image in items(request.get("images"))]
    for said in (each for part in context for each in part):
        if said.speaker.role == SYSTEM and turns[1:2] == [[]]:
            turns[0].append(said)
        elif turns[-1] and turns[-1][-1].speaker.role == SAID != said.speaker.role:
            turns.append([said])
        else:
            turns[-1].append(said)
    if turns == [[], []] and sent:
        turns[1].append(Said(Speaker(USER), "other", sent, "request"))
    turns[-1] += _reply(received)
    return turns


def _reply(body: object) -> list[Said]:
    found: list[Said] = []

    def collect(role: str, content: object) -> tuple[Segment, ...]:
        found.extend(_read(content, Speaker(role)))
        return ()

    if not isinstance(body, dict) or "role" in body:
        collect(SAID, body)
    for api in APIS:
        if not found:
            api.reply_segments(fields(body), collect)
    return found or ([Said(Speaker(SAID), "other", body, "reply")] if body else [])


def _read(content: object, speaker: Speaker, kind: Kind = "text") -> Iterator[Said]:
    if isinstance(content, list):
        for each in content:
            yield from _read(each, speaker, kind)
    elif isinstance(content, dict):
        is_message = "role" in content or isinstance(content.get("parts"), list)
        yield from _message(content, speaker) if is_message else _block(content, speaker, kind)
    elif content is not None and content != "":
        yield Said(speaker, kind, content)


def _message(message: Mapping[str, Any], speaker: Speaker) -> Iterator[Said]:
    if "role" in message and speaker.role not in (SYSTEM, RESULT):
        role = _ROLES.get(string(message["role"]), USER)
        tool = message.get("tool_call_id"), message.get("tool_name") or message.get("name")
        speaker = Speaker(role, string(tool[0]), string(tool[1])) if role == RESULT else Speaker(role)
    for key in ("reasoning_content", "reasoning", "thinking"):
        yield from _read(message.get(key), speaker, "reasoning")
    yield from _read([message.get(key) for key in ("content", "parts", "refusal")], speaker)
    yield from _read(message.get("images"), speaker, "image")
    yield from _read(fields(message.get("audio")).get("transcript"), speaker)
    for call in map(fields, [*items(message.get("tool_calls")), message.get("function_call")]):
        if asked := fields(call.get("function") or call.get("custom") or call):
            yield _call(asked.get("name"), asked.get("arguments", asked.get("input")), call.get("id"))


def _tool_use(block: Mapping[str, Any]) -> Iterator[Said]:
    """Nothing, unless the block is a call for the agent to run, or the result of one."""
    name = string(block.get("type"))
    match block:
        case {"type": "tool_use"} | {"type": "function_call" | "custom_tool_call"}:
            arguments = block.get("arguments", block.get("input"))
            yield _call(block.get("name"), arguments, block.get("call_id") or block.get("id"))
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            yield _call(call.get("name"), call.get("args"), call.get("id"))
        case {"toolUse": dict(call)}:
            yield _call(call.get("name"), call.get("input"), call.get("toolUseId"))
        case _ if name in _RUN_BY_AGENT:
            asked = block.get("action") or block.get("actions") or block.get("operation")
            yield _call(name.removesuffix("_call"), asked, block.get("call_id"))
        case {"type": "tool_result"}:
            yield from _result(block.get("content"), block.get("tool_use_id"), is_error=block.get("is_error") is True)
        case {"toolResult": dict(result)}:
            yield from _result(result.get("content"), result.get("toolUseId"), is_error=result.get("status") == "error")
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            # Clients wrap a tool's text in an object of one member, such as "output".
            [*values] = fields(given := result.get("response")).values()
            text = values[0] if len(values) == 1 and isinstance(values[0], str) else {"json": given}
            yield from _result([text, result.get("parts")], result.get("id"), result.get("name"))
        case _ if name.endswith("_call_output"):
            yield from _result(block.get("output"), block.get("call_id"))


def _block(block: Mapping[str, Any], speaker: Speaker, kind: Kind) -> Iterator[Said]:
    name = string(block.get("type"))
    match block:
        case _ if used := list(_tool_use(block)):
            yield from used
        case {"type": "thinking", "thinking": thought} | {"reasoningContent": {"reasoningText": {"text": thought}}}:
            yield from _read(thought, speaker, "reasoning")
        case {"type": "reasoning"}:
            yield from _read([block.get("summary"), block.get("content")], Speaker(SAID), "reasoning")
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)} if _is_only_text(block):
            yield from _read(text, speaker, "reasoning" if block.get("thought") is True else kind)
        case {"json": value} if len(block) == 1:
            yield Said(speaker, "text", value)
        case _ if (image := _image_in(block)) is not None:
            yield Said(Speaker(SAID) if name.endswith("_call") else speaker, "image", image)
        case _ if not block.keys() <= _SILENT:
            # In Responses, what a provider's own tool did has no role, and is still not the user's.
            is_models = name.endswith("_call") or name.startswith(("mcp_list", "mcp_approval_request"))
            yield Said(Speaker(SAID) if is_models else speaker, "other", block, name or next(iter(block)))


def _is_only_text(block: Mapping[str, Any]) -> bool:
    """A tool's own JSON may have a member named `text` among others."""
    kind = string(block.get("type"))
    return kind.endswith(("text", "refusal")) or block.keys() <= {"text", "thought", *_SILENT}


def _image_in(block: Mapping[str, Any]) -> str | None:
    match block:
        case (
            {"image_url": str(found) | {"url": str(found)}}
            | {"type": "image", "source": {"data": str(found)} | {"url": str(found)}}
            | {"type": "image", "data": str(found)}
            | {"type": "image_generation_call", "result": str(found)}
            | {"image": {"source": {"bytes": str(found)}}}
        ):
            return found
        case {"inlineData": {"data": str(found)} as file} | {"inline_data": {"data": str(found)} as file}:
            return found if string(file.get("mimeType") or file.get("mime_type")).startswith("image/") else None
    return None


def _call(name: object, arguments: object, call: object) -> Said:
    return Said(Speaker(SAID), "call", arguments, string(name), string(call))


def _result(content: object, call: object, name: object = "", *, is_error: bool = False) -> list[Said]:
    speaker = Speaker(RESULT, string(call), string(name), is_error)
    return list(_read(content, speaker)) or [Said(speaker, "text", "")]
