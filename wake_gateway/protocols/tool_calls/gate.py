"""What the gates of all APIs share: a tool call, an event, and how their JSON is read."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, Literal

import msgspec

from wake_collector.content.models.reassembly import Json
from wake_collector.content.text import string
from wake_collector.json_repair import as_unicode
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Refused

MAX_NAME_LENGTH = 256
CUT_SHORT = "it was cut short"
OBJECT_BYTES = 256
"""About the memory that a held object takes, besides its text."""

encode = msgspec.json.Encoder().encode


class Event(msgspec.Struct):
    """One event of a stream. `name` is the one that its framing gave it."""

    name: str
    value: Json
    raw: bytes | None = None
    """The bytes that it came in, unless it has been changed."""


class ToolCall(msgspec.Struct, eq=False):
    """A call that a model asks its agent to make."""

    source: Json
    """The whole call, in its API's shape."""
    name: str
    """Empty if it has none that can be trusted."""
    id: str
    arguments: bytes
    """A JSON object, unless there is a `fault`."""
    fault: str | None = None
    """Why it can't be read."""
    standing: Literal["new", "history", "running"] = "new"
    """A provider may also list the calls of earlier replies, and show those of a reply that it is still writing."""
    refusal: str | None = None
    """Set by whoever judges it: the text that takes its place."""


class Gate(ABC):
    """Lets a stream's text through, and holds its tool calls and its ending. It also edits a whole reply.

    A call that passes is written afresh from what was judged, so no client can join its pieces into another.
    """

    streams_whole_shape = False
    """Whether `feed` also takes an event that has the shape of a whole reply."""

    def __init__(self) -> None:
        self.is_holding = False
        self.size = 0
        """About how much memory it holds."""
        self._ending: list[Event] = []

    @abstractmethod
    def feed(self, event: Event) -> list[Event]:
        """What may go on now."""

    @abstractmethod
    def calls(self) -> list[ToolCall]:
        """Call it once, when the stream has ended."""

    @abstractmethod
    def release(self) -> list[Event]:
        """The rest of the stream, once the calls are judged."""

    @staticmethod
    @abstractmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        """Those of a whole reply. Empty if it has another API's shape."""

    @staticmethod
    @abstractmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        """Takes the refused calls out of a whole reply."""

    def _hold(self, event: Event, among: list[Event]) -> list[Event]:
        self.size += OBJECT_BYTES + 2 * len(event.raw or encode(event.value))
        among.append(event)
        return []


class _Repeating(dict[str, Any]):
    """An object that had a key twice, of which clients would keep one or the other."""


def decode(data: bytes) -> tuple[Any, bool]:
    """The value, with its numbers as they were written, and whether it repeats a key. Raises ValueError."""
    if jsontext.is_crowded(data):
        raise ValueError(f"it holds more than {jsontext.MAX_VALUES:,} values")
    text = (data if data.isascii() and b"\\u" not in data else as_unicode(data)).decode()
    try:
        try:
            return _unrepeated(text), False
        except KeyError:
            return _marking(text), True
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        raise ValueError("it is not JSON") from None


def repeats_a_key(value: object) -> bool:
    waiting = [value]
    while waiting:
        if type(each := waiting.pop()) is _Repeating:
            return True
        waiting += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return False


def tool_call(source: Json, name: object, call_id: object, arguments: object, *, is_whole: bool = True) -> ToolCall:
    """`arguments` is an object, or the text of one. Text that parses shows by itself that it is whole."""
    text = (arguments.encode() if isinstance(arguments, str) else encode(arguments or {})).strip() or b"{}"
    call = ToolCall(source, name if isinstance(name, str) else "", string(call_id), text)
    if not (0 < len(call.name) <= MAX_NAME_LENGTH and call.name.isprintable() and call.name == call.name.strip()):
        call.name, call.fault = "", "it has no plain name"
    elif isinstance(arguments, str) and arguments.strip():
        try:
            arguments = decode(text)[0]
        except ValueError as error:
            call.fault = f"its input can't be read, since {error}" if is_whole else CUT_SHORT
    elif not is_whole:
        call.fault = CUT_SHORT
    if call.fault is None and not (isinstance(arguments, dict | None) or text == b"{}"):
        call.fault = "its input is not a JSON object"
    if call.fault is None and repeats_a_key([source, arguments]):
        call.fault = "it is ambiguous, since it repeats a key"
    return call


def reasons_first[T](parts: Iterable[T], call_of: Callable[[T], ToolCall | None]) -> list[T]:
    """Moves each refused call before the calls next to it. Anthropic's models take no text after a call."""
    found: list[T] = []
    for _, run in groupby(parts, lambda part: call_of(part) is None):
        found += sorted(run, key=lambda part: not ((call := call_of(part)) and call.refusal))
    return found


def rewritten(parts: list[Any], calls: Iterable[ToolCall], reason: Callable[[ToolCall], Json]) -> list[Any]:
    """The blocks of a whole reply, with a `reason` in place of each refused call."""
    by_source = {id(call.source): call for call in calls}
    ordered = ((part, by_source.get(id(part))) for part in reasons_first(parts, lambda part: by_source.get(id(part))))
    return [reason(call) if call and call.refusal else part for part, call in ordered]


def paragraphs(calls: Iterable[ToolCall]) -> str:
    """The reasons, to follow a reply's text."""
    return "".join(f"\n\n{call.refusal}" for call in calls if call.refusal)


def are_all_refused(calls: Iterable[ToolCall]) -> bool:
    return all(call.refusal for call in calls)


def index_of(given: object) -> int | None:
    return given if type(given) is int else None


def unreadable(why: str) -> Refused:
    return Refused(502, f"Wake can't pass this reply on, because it can't tell which tools it calls: {why}.")


def _strict_object(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError
    return found


def _marked_object(pairs: list[tuple[str, Any]]) -> Json:
    return found if len(found := dict(pairs)) == len(pairs) else _Repeating(found)


_unrepeated, _marking = (
    json.JSONDecoder(object_pairs_hook=hook, parse_float=msgspec.Raw, parse_constant=msgspec.Raw, strict=False).decode
    for hook in (_strict_object, _marked_object)
)
