"""A model's context and reply as segments. The APIs' shapes don't collide, so mixtures of them are read too."""

from collections.abc import Iterable, Iterator

from wake_collector.content.models.api import ModelApi
from wake_collector.content.models.registry import APIS
from wake_collector.content.segments import RESULT, SAID, SYSTEM, USER, EventText, Segment
from wake_collector.content.text import fields, flatten, string

_ROLES = {"system": SYSTEM, "developer": SYSTEM, "assistant": SAID, "model": SAID, "tool": RESULT, "function": RESULT}
_UNREAD = frozenset(
    {"image", "image_url", "input_image", "input_audio", "file", "input_file", "item_reference"}
    | {"thinking", "redacted_thinking", "reasoning"}
)
_CONTEXT_KEYS = {
    role: list(dict.fromkeys(key for api in APIS for key, said_by in api.context_roles.items() if said_by == role))
    for role in (SYSTEM, USER)
}
# An API that extends another has the same shapes.
_READERS = list({api.name: api for api in APIS}.values())
_TEXT_KEYS, _MESSAGE_KEYS = frozenset(("type", "text", "cache_control")), frozenset(("role", "content"))


def model_speech(sent: object, received: object) -> EventText:
    return EventText(tuple(_context(sent)), reply_segments(received))


def message_segments(message: object) -> list[Segment]:
    """Of one message in a context's history."""
    return _content(USER, message)


def reply_segments(body: object, likeliest: ModelApi = _READERS[0]) -> tuple[Segment, ...]:
    if isinstance(body, str):
        return tuple(_content(SAID, body))
    for api in (likeliest, *_READERS):
        if found := tuple(api.reply_segments(fields(body), _content)):
            return found
    return ()


def _context(body: object) -> Iterator[Segment]:
    if isinstance(body, str):
        yield from _content(USER, body)
    given = fields(body)
    for api in _READERS:
        yield from api.context_handles(given)
    for role, keys in _CONTEXT_KEYS.items():
        # A stored prompt's id, beside the input, is no text.
        found = sorted(filter(given.get, keys), key=lambda key: key == "prompt")
        yield from _content(role, given[found[0]] if found else None)


def _content(role: str, content: object) -> list[Segment]:
    if isinstance(content, str):
        return [Segment(role, flatten(content))] if content and not content.isspace() else []
    if isinstance(content, list):
        return [segment for each in content for segment in _content(role, each)]
    if not isinstance(content, dict):
        return []
    if "role" in content:
        role = _ROLES.get(string(content["role"]), USER) if role != SYSTEM else role
        if content["role"] in ("user", "assistant") and content.keys() <= _MESSAGE_KEYS:
            return _content(role, content.get("content"))
    elif content.get("type") == "text" and "text" in content and content.keys() <= _TEXT_KEYS:
        return _content(role, content["text"])
    return list(_block(role, content))


def _block(role: str, block: dict[str, object]) -> Iterable[Segment]:
    for api in _READERS:
        if (found := api.block_segments(role, block, _content)) is not None:
            return found
    if "role" in block or "text" in block:
        return _content(role, block.get("content" if "role" in block else "text"))
    kept = {key: each for key, each in block.items() if key != "cache_control"}
    return () if string(block.get("type")) in _UNREAD else _content(role, flatten(kept))
