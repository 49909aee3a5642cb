"""Joins a model's streamed deltas into the reply that the provider would have sent whole.

Redaction needs this, since a key that is spread over deltas matches nothing.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from wake_collector.content.text import fields
from wake_collector.nesting import is_deeper

type Json = dict[str, Any]

MAX_DEPTH = 200
MAX_VALUES = 500_000
"""Each takes memory whatever its length, so a stream of empty deltas can't grow without end."""

_VALUE_BYTES = 128
_MERGED_DEPTH = 8
_NOTED_KEYS = 64
_NOTED_BYTES = 16 << 10
# Streams repeat these whole, where other strings continue.
_WHOLE_STRINGS = frozenset(("id", "type", "role", "name", "model", "object", "status", "format", "finish_reason"))
_LONGEST_SECRET = 8 << 10
_LAST_WORD = re.compile(r"\S*")
_encode = msgspec.json.Encoder().encode


class Text(bytearray):
    """A string that is still growing, in UTF-8."""

    is_truncated = False


def without_last_word(text: str) -> str:
    """The word at a cut may be the start of a secret, too short now to be recognised."""
    word = _LAST_WORD.match(text[: -_LONGEST_SECRET - 1 : -1])
    return text[: len(text) - (word.end() if word else 0)]


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


class Reassembly:
    """A streamed reply so far. Each API has a subclass that knows its events.

    Past about `limit` bytes it keeps only the usage and how the reply ended. `decode` reads JSON, or returns None.
    """

    def __init__(self, limit: int, decode: Callable[[bytes], Any]) -> None:
        self.whole: Json = {}
        self.failed = self.finished = self.is_truncated = False
        self.has_last_usage = False
        self.size = 0
        """About how much memory it takes."""
        self.unkept_bytes = 0
        """Of the text that came past the limit."""
        self._decode = decode
        self._room, self._values, self._event_bytes = limit, MAX_VALUES, 0
        self._texts: list[tuple[Json, str]] = []
        self._slots: dict[tuple[int, int], tuple[Json, list[Any]]] = {}
        self._unknown: list[Json] = []
        self._unknown_shape: object = None

    def add(self, name: str, event: Json, data: bytes) -> None:
        """`name` is the one that the framing gave the event, if any, and `data` is its text."""
        self._event_bytes = len(data)
        if (
            len(data) > 2 * MAX_DEPTH
            and data.count(b"{") + data.count(b"[") > MAX_DEPTH
            and is_deeper(event, MAX_DEPTH)
        ):
            # Inside the whole reply it might be too deep to write, and take the rest with it.
            self._keep_unknown({"data": data.decode(errors="replace")})
            return
        is_known = self.join(name, event)
        if event.get("error") or name == "error" or (not is_known and event.get("type") == "error"):
            self.failed = self.finished = True
            self.note("error", event.get("error") or event)
        elif not is_known:
            self._keep_unknown(event)

    def join(self, name: str, event: Json) -> bool:
        """Adds an event to `whole`. False if it is none of the API's."""
        return False

    def output(self) -> Json:
        """The whole reply. Nothing may be added afterwards."""
        for into, key in self._texts:
            if type(text := into.get(key)) is Text:
                into[key] = without_last_word(text.decode()) if text.is_truncated else text.decode()
        if self._unknown:
            self.whole["events"] = self._unknown
        return self.whole

    def keep_no_more(self) -> None:
        self._room = min(self._room, 0)

    def parsed(self, text: str) -> Any:
        """A tool's arguments, which stay text if they were cut short."""
        value = self._decode(data := text.encode())
        is_safe = value is not None and len(data) <= MAX_VALUES and not is_deeper([value], MAX_DEPTH)
        return value if is_safe else text

    def note(self, key: str, value: Any) -> None:
        """Sets a member of the whole reply. A few small ones are free, since each replaces the one before."""
        is_free = self._event_bytes < _NOTED_BYTES and len(self.whole) < _NOTED_KEYS and len(key) < _NOTED_KEYS
        if is_free or self.whole.get(key) == value or self.fits(value):
            self.whole[key] = value

    def note_counts(self, key: str, counts: object) -> None:
        """Counts are running totals, and an event may give only some."""
        if len(held := fields(self.whole.get(key))) < _NOTED_KEYS:
            self.note(key, {**held, **{name: each for name, each in fields(counts).items() if each is not None}})

    def merge(self, into: Json, delta: Mapping[str, Any], depth: int = 0) -> None:
        """Strings and lists continue, objects merge, and anything else replaces."""
        for key, value in delta.items():
            kind = type(value)
            if kind is str and key not in _WHOLE_STRINGS:
                self.append(into, key, value)
            elif kind is dict and depth < _MERGED_DEPTH:
                self.merge(self.member(into, key, dict), value, depth + 1)
            elif kind is list and depth < _MERGED_DEPTH:
                self._extend(into, key, value, depth)
            elif key not in into or value not in (None, ""):
                self.put(into, key, value)

    def append(self, into: Json, key: str, piece: str) -> None:
        if type(text := into.get(key)) is not Text:
            text = self.member(into, key, Text)
        if self.spend(len(data := piece.encode())):
            text += data
        elif data:
            text.is_truncated = True
            self.unkept_bytes += len(data)

    def put(self, into: Json, key: str, value: Any) -> None:
        if (key not in into or into[key] != value) and self.fits({key: value}):
            into[key] = value

    def member[T: (dict[str, Any], list[Any], Text)](self, into: Json, key: str, kind: type[T]) -> T:
        """A member of that type, made if need be. Where one of another type is in the way, its name is longer."""
        while type(held := into.get(key)) is not kind:
            if not held or (kind is Text and type(held) is str):
                made: Any = Text(held.encode()) if held else kind()
                if self.spend(len(key), 2):
                    into[key] = made
                    self._texts += [(into, key)] * (kind is Text)
                return made  # type: ignore[no-any-return]
            key += "_"
        return held

    def push(self, into: Json, key: str, item: Json) -> Json:
        """Adds an object to a list. Past the limit, returns a throwaway."""
        if not self.fits(item):
            return {}
        self.member(into, key, list).append(item)
        return item

    def slot(self, into: Json, key: str, index: object, label: str = "") -> Json:
        """The object of a list that has this index, or else the last. A new one gets its index under `label`."""
        if type(held := into.get(key)) is not list:
            held = self.member(into, key, list)
        if type(index) is not int:
            return held[-1] if held and type(held[-1]) is dict else self.slot(into, key, len(held), label)
        if found := self._slots.get((id(held), index)):
            return found[0]
        return self.place(into, key, index, {label: index} if label else {})

    def place(self, into: Json, key: str, index: object, item: Json) -> Json:
        """Adds an object to a list, and makes it the one that has this index."""
        if self.push(into, key, item) is not item:
            return {}
        held = self.member(into, key, list)
        # The list is kept too, so that no other gets its id.
        self._slots[id(held), index if type(index) is int else len(held) - 1] = item, held
        return item

    def fits(self, value: object) -> bool:
        text = _encode(value)
        return self.spend(len(text), 1 + text.count(b",") + text.count(b"{") + text.count(b"["))

    def spend(self, size: int, values: int = 0) -> bool:
        self._room -= size
        self._values -= values
        if self._room < 0 or self._values < 0:
            self.is_truncated = True
            return False
        self.size += size + values * _VALUE_BYTES
        return True

    def _extend(self, into: Json, key: str, values: list[Any], depth: int) -> None:
        held = self.member(into, key, list)
        for value in values:
            if type(value) is dict and type(value.get("index")) is int:
                self.merge(self.slot(into, key, value["index"]), value, depth + 1)
            elif type(value) is dict and ("text" in value or "thinking" in value):
                continues = held and fields(held[-1]).keys() == value.keys()
                self.merge(held[-1] if continues else self.push(into, key, {}), value, depth + 1)
            elif self.spend(len(text := _encode(value)), 1):
                # As text it takes a fraction of the memory, which matters for log probabilities.
                held.append(msgspec.Raw(text))

    def _keep_unknown(self, event: Json) -> None:
        """A run of events of one shape is joined, since it is probably a text in pieces."""
        if (shape := (event.get("type"), list(event))) != self._unknown_shape:
            if not self.spend(0, 1):
                return
            self._unknown_shape = shape
            self._unknown.append({})
        self.merge(self._unknown[-1], event)
