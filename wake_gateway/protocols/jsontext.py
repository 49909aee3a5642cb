"""Reads JSON: strictly where a verdict rests on it, and forgivingly where only the record does."""

import codecs
import operator
from typing import Any

import msgspec
from msgspec import Raw

from wake_collector.json_repair import as_unicode
from wake_gateway.protocols.http import Unreadable

MAX_MEMBERS = 1024

type Members = dict[str, Raw]


class _Key(str):
    """A key that a dict takes for new even when its text is not, so that repeats stay in sight."""

    __slots__ = ()
    __hash__ = object.__hash__


_members = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=operator.call)
_items = msgspec.json.Decoder(list[Raw])
_anything = msgspec.json.Decoder()
_raw = msgspec.json.Decoder(Raw)


def members(text: bytes | Raw, what: str, significant: frozenset[str]) -> Members:
    """An object's members. Servers disagree on repeated keys and some ignore case, so both are refused.

    `significant` holds, in lowercase, the keys that a verdict depends on.
    """
    found = _strictly(_members, text, what, "an object")
    if len(found) > MAX_MEMBERS:
        raise Unreadable(f"{what} has more than {MAX_MEMBERS} members")
    plain = {str(key): value for key, value in found.items()}
    if len(plain) < len(found):
        raise Unreadable(f"{what} is ambiguous, since it repeats a key")
    for key in plain.keys() - significant:
        if (folded := key.casefold()) in significant:
            raise Unreadable(f"{what} is ambiguous, since some servers would take {key!r} for {folded!r}")
    return plain


def items(text: bytes | Raw, what: str) -> list[Raw]:
    return _strictly(_items, text, what, "an array")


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


def leniently[T](decoder: "msgspec.json.Decoder[T]", text: bytes | Raw) -> T | None:
    """None when `text` is not JSON of the decoder's type."""
    try:
        return _decode(decoder, text)
    except (ValueError, RecursionError):
        return None


def value_of(text: bytes | Raw | None) -> Any:
    return None if text is None else leniently(_anything, text)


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


def _strictly[T](decoder: "msgspec.json.Decoder[T]", text: bytes | Raw, what: str, shape: str) -> T:
    try:
        return _decode(decoder, text)
    except msgspec.ValidationError:
        raise Unreadable(f"{what} must be {shape}") from None
    except ValueError as error:
        raise Unreadable(f"{what} is not JSON ({error})") from None
    except RecursionError:
        raise Unreadable(f"{what} is nested too deeply") from None


def _decode[T](decoder: "msgspec.json.Decoder[T]", text: bytes | Raw) -> T:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError:
        raise
    except ValueError:
        return decoder.decode(as_unicode(bytes(text)))
