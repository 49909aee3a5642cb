"""Reads JSON: strictly where a verdict rests on it, and forgivingly where only the record does.

A decoded value takes up to fifty times the memory of its text, so nothing here decodes an unbounded number of them.
"""

import codecs
import itertools
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw

from wake_collector.json_repair import as_unicode, with_finite_numbers
from wake_gateway.protocols.http import Unreadable

MAX_MEMBERS = 1024
MAX_VALUES = 500_000
"""Of a text that may hold more, only an outline is decoded."""
MAX_ITEMS = 2_000_000
"""An item that is not decoded takes 50 bytes."""
OUTLINE_DEPTH = 4
ABSENT = Raw()
_FEW_ITEMS = 256

type Members = dict[str, Raw]
type Decode[T] = Callable[[bytes | Raw], T]


class _TooManyMembers(Exception):
    pass


class _Key(str):
    """A key that a dict takes for new even when its text is not, so that repeats stay in sight."""

    __slots__ = ()
    __hash__ = object.__hash__


_members = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=operator.call)
_items = msgspec.json.Decoder(list[Raw]).decode
_anything = msgspec.json.Decoder(float_hook=float).decode
_raw = msgspec.json.Decoder(Raw).decode


def members(text: bytes | Raw, what: str, significant: frozenset[str]) -> Members:
    """An object's members. Servers disagree on repeated keys and some ignore case, so both are refused.

    `significant` holds, in lowercase, the keys that a verdict depends on.
    """
    found = _strictly(_members_of, text, what, "an object")
    plain = {str(key): value for key, value in found.items()}
    if len(plain) < len(found):
        raise Unreadable(f"{what} is ambiguous, since it repeats a key")
    for key in plain.keys() - significant:
        if (folded := key.casefold()) in significant:
            raise Unreadable(f"{what} is ambiguous, since some servers would take {key!r} for {folded!r}")
    return plain


def first_items(text: bytes | Raw, what: str, most: int) -> list[Raw]:
    """The start of an array. The rest is checked, but takes no memory."""
    found = _strictly(_array_start(most).decode, text, what, "an array")
    return list(filter(None, msgspec.structs.astuple(found)))


def all_items(text: bytes | Raw) -> list[Raw] | None:
    """None unless `text` is an array of few enough items."""
    # A long array mostly has a few long items, and finding that out is quicker than counting its commas.
    start = leniently(_array_start(_FEW_ITEMS).decode, text) if len(text) > MAX_ITEMS else None
    if start is not None and not (found := msgspec.structs.astuple(start))[-1]:
        return list(filter(None, found))
    return None if is_crowded(text, MAX_ITEMS) else leniently(_items, text)


def pairs(text: bytes | Raw) -> list[tuple[str, Raw]] | None:
    """An object's members in order, repeats included. None unless `text` is an object of few enough."""
    found = leniently(_members_of, text)
    return None if found is None else list(found.items())


def exact_members(text: bytes | Raw) -> Mapping[Any, Raw] | None:
    """As `pairs`, but it mends nothing. Its keys stay apart when they repeat, so look one up only after `str`."""
    try:
        return _members.decode(text) if len(text) <= 4 * MAX_MEMBERS else _members_of(text)
    except (ValueError, RecursionError, _TooManyMembers):
        return None


def is_crowded(text: bytes | Raw, most: int = MAX_VALUES) -> bool:
    """Whether the text may hold more than `most` values. Commas and brackets in its strings count too."""
    if len(text) <= most:
        return False
    pieces = (bytes(memoryview(text)[start : start + MAX_VALUES]) for start in range(0, len(text), MAX_VALUES))
    counts = itertools.accumulate(sum(map(piece.count, (b",", b"[", b"{"))) for piece in pieces)
    return any(count > most for count in counts)


def require_utf8(body: bytes) -> None:
    if b"\0" in body[:4] or body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Unreadable("its body is UTF-16 or UTF-32, and JSON must be sent as UTF-8")
    if not body.isascii():
        try:
            body.decode()
        except UnicodeDecodeError as error:
            raise Unreadable(f"its body is not UTF-8 (see byte {error.start})") from None


def opener(text: bytes | Raw) -> bytes:
    """The first character of a JSON text, which tells its type."""
    first = bytes(memoryview(text)[:1])
    return first if first in b'{["' else bytes(text).removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def leniently[T](decode: Decode[T], text: bytes | Raw) -> T | None:
    """None when `text` is not JSON of the decoder's type, even as the laxest client reads it."""
    try:
        try:
            return decode(text)
        except msgspec.ValidationError:
            return None
        except ValueError:
            return decode(with_finite_numbers(as_unicode(bytes(text))))
    except (ValueError, RecursionError, _TooManyMembers):
        return None


def value_of(text: bytes | Raw | None) -> Any:
    """None when `text` is not JSON. A crowded text loses its largest members."""
    if not text:
        return None
    if len(text) > MAX_VALUES and opener(text) != b'"' and is_crowded(text):
        return _outline(text, OUTLINE_DEPTH, MAX_VALUES)
    return leniently(_anything, text)


def as_json(text: bytes) -> bytes | Raw:
    """`text` if it is JSON, and otherwise a JSON string that holds it."""
    decoded = text.decode(errors="replace")
    found = leniently(_raw, text if text.isascii() else decoded.encode())
    return msgspec.json.encode(decoded) if found is None else found


def object_at(value: Any, *keys: str) -> dict[str, Any]:
    """The object at a path in decoded JSON, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_at(value: Any, key: str) -> str | None:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, str) else None


def _outline(text: bytes | Raw, depth: int, room: int) -> dict[str, Any] | None:
    """An object's smallest members, up to `room` bytes of them, and an outline of the largest."""
    found = leniently(_members_of, text) if depth and opener(text) == b"{" else None
    if not found:
        return None
    *smaller, (largest_key, largest) = sorted(found.items(), key=lambda member: len(member[1]))
    kept = {str(key): value_of(value) for key, value in smaller if (room := room - len(value)) >= 0}
    return kept | {str(largest_key): _outline(largest, depth - 1, MAX_VALUES)}


def _members_of(text: bytes | Raw) -> dict[_Key, Raw]:
    """Stops at the first member too many."""
    if len(text) <= 4 * MAX_MEMBERS:
        return _members.decode(text)
    counter = itertools.count(1)

    def key(_: type, name: str) -> _Key:
        if next(counter) > MAX_MEMBERS:
            raise _TooManyMembers
        return _Key(name)

    return msgspec.json.decode(text, type=dict[_Key, Raw], dec_hook=key)


@cache
def _array_start(length: int) -> "msgspec.json.Decoder[Any]":
    fields = [(f"item_{place}", Raw, ABSENT) for place in range(length)]
    return msgspec.json.Decoder(msgspec.defstruct("ArrayStart", fields, array_like=True))


def _strictly[T](decode: Decode[T], text: bytes | Raw, what: str, shape: str) -> T:
    try:
        try:
            return decode(text)
        except msgspec.ValidationError:
            raise
        except ValueError:
            return decode(as_unicode(bytes(text)))
    except msgspec.ValidationError:
        raise Unreadable(f"{what} must be {shape}") from None
    except ValueError as error:
        raise Unreadable(f"{what} is not JSON ({error})") from None
    except _TooManyMembers:
        raise Unreadable(f"{what} has more than {MAX_MEMBERS} members") from None
    except RecursionError:
        raise Unreadable(f"{what} is nested too deeply") from None
