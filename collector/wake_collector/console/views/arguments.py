"""A call's arguments as a person reads them, with every digit of every number."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

MAX_ARGUMENTS = 200

_LIKE_ANOTHER_VALUE = re.compile(r'[\s"]*(?:true|false|null|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|\[\]|\{\})[\s"]*')


def parse_exactly(text: str | bytes, *, allows_repeats: bool = True) -> Any:
    """Numbers stay as they are written. Raises ValueError or RecursionError."""
    hook = None if allows_repeats else _without_repeats
    raw = msgspec.Raw
    return json.loads(text, parse_float=raw, parse_int=raw, parse_constant=raw, object_pairs_hook=hook)


def as_text(value: object) -> str:
    """A string as it is, and any other value from `parse_exactly` as indented JSON."""
    if isinstance(value, str):
        return value
    try:
        return msgspec.json.format(msgspec.json.encode(value)).decode()
    except (ValueError, RecursionError):
        # It holds half of a surrogate pair, or NaN.
        return json.dumps(value, default=lambda number: bytes(number).decode())


def named_arguments(given: object) -> list[tuple[str, str]]:
    """Each argument's name and text. `given` may be JSON still.

    What is no plain object, or has over MAX_ARGUMENTS, is shown whole as one argument with no name.
    """
    value = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            value = parse_exactly(given, allows_repeats=False)
    if isinstance(value, dict) and len(value) <= MAX_ARGUMENTS:
        return [(name, _unmistakable(each)) for name, each in value.items()]
    return [] if given in (None, "") else [("", as_text(given))]


def _unmistakable(value: object) -> str:
    """A tool may take the string "false" for true, so such a string is shown in quotes."""
    return f'"{value}"' if isinstance(value, str) and _LIKE_ANOTHER_VALUE.fullmatch(value) else as_text(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members
