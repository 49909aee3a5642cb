"""Any JSON value as plain text, so that one text reads the same however it was quoted on its way."""

import html
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from itertools import islice
from typing import Any
from urllib.parse import unquote

_ESCAPE = re.compile(r"""\\+(?:u([0-9a-fA-F]{4})|x([0-9a-f]{2})|([nrt"'/]))?""")
_UNBROKEN = re.compile(r"\S+")
_ENTITY = re.compile(r"&#?\w{2,10};")
_PERCENT = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
# In one piece, or in the lines of MIME or PEM.
_BASE64 = re.compile(
    r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{1024,}+|(?:[A-Za-z0-9+/]{64}(?:[A-Za-z0-9+/]{12})?\r?\n){16,}+)"
)
# A much quicker test of whether that could match.
_BASE64_LETTERS = bytes(bytes([each]).isalnum() or each in b"+/" for each in range(256))
_LONG_WORD = b"\1" * 64
_LABELS = re.compile(r"(?:[\w.-]+: )*")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def flatten(value: object) -> str:
    """A line for each field, with the escapes of JSON, Python, HTML and URLs undone, and a digest for long base64."""
    text = unescaped(value if isinstance(value, str) else "\n".join(_lines(value, "")))
    return (
        _BASE64.sub(_without_base64, text)
        if len(text) >= 1024 and _LONG_WORD in text.encode().translate(_BASE64_LETTERS)
        else text
    )


def unescaped(text: str) -> str:
    if "\\" in text:
        text = _ESCAPE.sub(_unescape, text)
    if "&" in text:
        text = _ENTITY.sub(lambda found: html.unescape(found[0]), text)
    if "%" in text:
        text = _PERCENT.sub(lambda found: unquote(found[0]), text)
    return storable(text)


def values_by_line(flattened: str) -> Iterator[str]:
    """Each line of what `flatten` gave, without the names of its fields."""
    return (_LABELS.sub("", line, count=1).strip() for line in flattened.split("\n"))


def storable(text: str) -> str:
    """Replaces lone surrogates, which JSON can hold but neither SQLite nor a terminal accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, length: int) -> str:
    """The start of `text`, on one line."""
    words = text.split() if len(text) < 8 * length else (each[0] for each in islice(_UNBROKEN.finditer(text), length))
    line = " ".join(words)
    return line if len(line) <= length else line[: length - 1] + "…"


def fields(value: object) -> Mapping[str, Any]:
    """The value if it is an object. Anyone can write a payload, so a part of the wrong shape reads as empty."""
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def string(value: object) -> str:
    return storable(value) if isinstance(value, str) else ""


def strings(value: object) -> tuple[str, ...]:
    return tuple(storable(each) for each in items(value) if isinstance(each, str))


def _lines(value: object, label: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _lines(each, f"{label}{key}: ")
            label = ""
    elif isinstance(value, list):
        for each in value:
            yield from _lines(each, label)
            label = ""
    elif value is not None:
        yield f"{label}{value}"


def _without_base64(found: re.Match[str]) -> str:
    """The digest is an identifier, so a file that is passed on is still traced."""
    # Words that a form joined with + are text. In base64, one character in 64 is a +.
    if found[0].count("+") * 16 > len(found[0]):
        return found[0]
    return f"[base64 {blake2b(found[0].encode(), digest_size=12).hexdigest()}]"


def _unescape(found: re.Match[str]) -> str:
    if code := found[1] or found[2]:
        return chr(int(code, 16))
    return _CONTROLS.get(found[3], found[3]) if found[3] else "\\"
