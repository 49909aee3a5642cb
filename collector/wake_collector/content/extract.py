"""Extracts the text that an event sent and received, without the protocol around it."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from wake.schema import events
from wake_collector.content.models.reader import model_speech
from wake_collector.content.segments import RESULT, TOOLS, USER, EventText, Segment, request
from wake_collector.content.text import fields, flatten, items, string

MAX_OUT_OF_ORDER = 64

_A2A_HOLDERS = ("message", "task", "statusUpdate", "artifactUpdate", "status", "artifact", "artifacts")


def read_payload(payload: bytes | None) -> Any:
    """The payload's JSON value, or else its text."""
    if payload is None:
        return None
    text = payload.decode(errors="replace")
    try:
        return parse_json(text)
    except (ValueError, RecursionError):
        return text


def parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=str, parse_float=_number)


def extract_text(attributes: Mapping[str, Any], payload: bytes | None, body: object) -> EventText:
    """`body` is what `read_payload` made of the payload."""
    try:
        return _extract(attributes, body)
    except RecursionError:
        # Nesting must not be a way to hide text.
        return EventText(received=_segments(RESULT, flatten((payload or b"").decode(errors="replace"))))


def arguments_of(attributes: Mapping[str, Any], sent: object) -> object:
    """The arguments in a tool call's input, which the gateway records inside MCP's params."""
    params = fields(sent)
    if attributes.get(events.CAPTURE) != events.BY_PROXY or not params:
        return sent
    if "name" in params:
        return params.get("arguments")
    return {key: each for key, each in params.items() if key not in ("_meta", "method")}


def _number(written: str) -> float | str:
    """Keeps a number that overflows as text, since JSON has no form for infinity."""
    return number if math.isfinite(number := float(written)) else written


def _extract(attributes: Mapping[str, Any], body: object) -> EventText:
    kind, parts = attributes.get(events.KIND), fields(body)
    if parts.get("withheld") is True:
        return EventText()
    sent, received = parts.get("input"), parts.get("output")
    if kind == events.AGENT_MESSAGE and "content" in parts:
        message = _segments(USER, a2a_text(parts["content"]))
        return EventText(message, message)
    if kind == events.MODEL_CALL and attributes.get(events.CAPTURE) == events.BY_SDK:
        # An SDK records the messages alone, without a request or a reply around them.
        sent, received = {"messages": sent}, {"output": received or parts.get("error")}
    if kind == events.MODEL_CALL and (texts := model_speech(sent, received)) != EventText():
        return texts
    if kind == events.DENIED and "halt" in parts and sent is None:
        # The gateway's refusal of a call that it had not read, or had recorded already.
        return EventText()
    if kind == events.DENIED and events.TOOL_NAME not in attributes and "name" not in fields(sent):
        context = model_speech(sent, None).sent if isinstance(sent, dict) else ()
        return EventText(context or _segments(USER, a2a_text(sent)))
    if kind in (events.TOOL_CALL, events.MCP_MESSAGE, events.DENIED) and (sent, received) != (None, None):
        name = attributes.get(events.TOOL_NAME) or fields(sent).get("name")
        call = request(name, arguments_of(attributes, sent), attributes.get(events.TOOL_CALL_ID))
        return EventText((call,), _segments(RESULT, mcp_text(received)))
    if kind == events.TOOL_LISTING and (tools := flatten(fields(received).get("tools"))):
        # Every agent gets the same tools, with something of its own around them.
        around = flatten({**parts, "output": {**fields(received), "tools": None}})
        return EventText(received=(Segment(TOOLS, tools), *_segments(RESULT, around)))
    return EventText(received=_segments(RESULT, flatten(parts.get("content", body))))


def _segments(role: str, text: str) -> tuple[Segment, ...]:
    return (Segment(role, text),) if text else ()


def mcp_texts(result: object) -> tuple[list[str], object]:
    """A result's texts as they were written, and its structured content or None."""
    given = fields(result)
    if not (blocks := _mcp_blocks(given)) and "structuredContent" not in given:
        return [flatten(result)], None
    texts = [each if isinstance(each, str) else flatten(each) for each in map(_mcp_block, blocks) if each]
    structured = given.get("structuredContent")
    # Some servers wrap any text as {"result": text}.
    is_wrapped = len(texts) == 1 and list(fields(structured).values()) == texts
    return texts, None if is_wrapped else structured


def _mcp_blocks(result: Mapping[str, Any]) -> list[Any]:
    return items(result.get("content") or result.get("contents")) or [
        fields(message).get("content") for message in items(result.get("messages"))
    ]


def mcp_text(result: object) -> str:
    given = fields(result)
    blocks = _mcp_blocks(given)
    if not blocks and "structuredContent" not in given:
        return flatten(given.get("body", result))
    text = flatten([_mcp_block(block) for block in blocks])
    # Most servers give one value both ways, and then the structured form adds nothing.
    structured = flatten(given.get("structuredContent"))
    repeated = len(structured) <= 2 * len(text) + 16 and _repeats(structured, text)
    return text if repeated else f"{text}\n{structured}".strip()


def _repeats(structured: str, text: str) -> bool:
    """Whether `text` has the value on each line. They are nearly always in order, which keeps this linear."""
    at, out_of_order = 0, 0
    for line in structured.split("\n"):
        value = line.rpartition(": ")[2]
        if (at := text.find(value, at)) < 0:
            out_of_order += 1
            if out_of_order > MAX_OUT_OF_ORDER or (at := text.find(value)) < 0:
                return False
    return True


def _mcp_block(block: object) -> object:
    given = fields(fields(block).get("resource", block))
    if "text" in given:
        return given["text"]
    return None if "data" in given or "blob" in given else block


def a2a_text(content: object) -> str:
    pieces = list(_a2a_pieces(content))
    return flatten("".join(pieces).strip() if pieces else _without_envelope(content))


def _without_envelope(content: object) -> object:
    """Drops A2A envelopes that hold only a status. An error or a truncated payload stays, as it is text."""
    if isinstance(content, list):
        return [_without_envelope(each) for each in content]
    return None if any(isinstance(fields(content).get(key), dict) for key in _A2A_HOLDERS) else content


def _a2a_pieces(value: object, appended: bool = False) -> Iterator[str]:
    for each in items(value):
        yield from _a2a_pieces(each)
    given = fields(value)
    for part in map(fields, items(given.get("parts") or given.get("content"))):
        said = part.get("text") or part.get("data") or part.get("url") or fields(part.get("file")).get("uri")
        # A stream may split an artifact in the middle of a word.
        yield (
            string(said)
            if appended and isinstance(said, str)
            else f"\n{said if isinstance(said, str) else flatten(said)}"
        )
    for key in _A2A_HOLDERS:
        if key in given:
            yield from _a2a_pieces(given[key], appended or given.get("append") is True)
    if "history" in given:
        yield from _a2a_pieces([each for each in items(given["history"]) if _from_agent(each)])


def _from_agent(message: object) -> bool:
    return fields(message).get("role") in ("agent", "ROLE_AGENT")
