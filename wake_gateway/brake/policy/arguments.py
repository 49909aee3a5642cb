"""Reads a call's arguments for a rule, which must see the same values as the upstream will."""

import json
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec

from wake_collector.nesting import is_deeper
from wake_gateway.config.policies.conditions import TOO_COSTLY, Undecided
from wake_gateway.protocols import jsontext

SHOWN_KEY_LENGTH = 60
MAX_DEPTH = 256
"""The CEL library recurses to compare values, and overflowing its stack would end the process."""

_TOO_DEEP = "the arguments are nested too deeply"
_scalar = msgspec.json.Decoder(str | int | float | bool | None).decode


class Ambiguous(Exception):
    """Servers would disagree on what the arguments say. The text says why."""


class ArgumentReader:
    """Decodes JSON, and refuses keys that are repeated, twins in another case, or a respelling of one in `keys`."""

    def __init__(self, keys: Collection[str] = (), parse_float: Callable[[str], Any] | None = None) -> None:
        self._keys = frozenset(keys)
        self._folded = {key.casefold(): key for key in keys}
        decoder = json.JSONDecoder(object_pairs_hook=self._object, parse_float=parse_float, parse_constant=_refuse)
        self._decode, self._keeps_floats = decoder.decode, parse_float is None

    def read(self, text: bytes, only: Collection[str] | None = None) -> Any:
        """No arguments read as an empty object. With `only`, an object's other members may be left out.

        Raises Ambiguous, or Undecided for what is not JSON or is too much for a rule.
        """
        if not text or text == b"null":
            return {}
        if only is None or (members := jsontext.exact_members(text)) is None:
            return self._value(text)  # Reading it whole gives the reason, or an array.
        if self._folded or (len(members) > 1 and len({*map(str.casefold, members)}) < len(members)):
            self._check(map(str, members))
        found = {}
        for key, member in members.items():
            if (key := str(key)) in only:
                try:
                    found[key] = _scalar(member) if self._keeps_floats else self._value(bytes(member))
                except ValueError:
                    found[key] = self._value(bytes(member))
        return found

    def _value(self, text: bytes) -> Any:
        is_long = len(text) > MAX_DEPTH
        if is_long and jsontext.is_crowded(text):
            raise Undecided(TOO_COSTLY)
        try:
            value = self._decode(text.decode())
        except ValueError:
            raise Undecided("the arguments are not JSON") from None
        except RecursionError:
            raise Undecided(_TOO_DEEP) from None
        if is_long and text.count(b"[") + text.count(b"{") > MAX_DEPTH and is_deeper(value, MAX_DEPTH):
            raise Undecided(_TOO_DEEP)
        return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if self._folded or len({*map(str.casefold, found)}) < len(pairs):
            self._check(key for key, _ in pairs)
        return found

    def _check(self, keys: Iterable[str]) -> None:
        seen: dict[str, str] = {}
        for key in keys:
            folded = key.casefold()
            twin = seen.get(folded, None if key in self._keys else self._folded.get(folded))
            if twin == key:
                raise Ambiguous(f"the key {key[:SHOWN_KEY_LENGTH]!r} is repeated")
            if twin is not None:
                raise Ambiguous(f"some servers would take {key[:SHOWN_KEY_LENGTH]!r} for {twin[:SHOWN_KEY_LENGTH]!r}")
            seen[folded] = key


def with_nul_texts(value: Any, change: Callable[[str], object]) -> Any:
    """A copy in which each text that holds a NUL has passed through `change`. Raises Ambiguous if a key holds one."""
    if isinstance(value, list):
        return [with_nul_texts(each, change) for each in value]
    if isinstance(value, dict):
        for key in filter(lambda key: "\0" in key, value):
            raise Ambiguous(f"some servers would end the key {key[:SHOWN_KEY_LENGTH]!r} at its NUL character")
        return {key: with_nul_texts(each, change) for key, each in value.items()}
    return change(value) if isinstance(value, str) and "\0" in value else value


def _refuse(constant: str) -> None:
    """NaN is neither more nor less than any limit."""
    raise ValueError(constant)
