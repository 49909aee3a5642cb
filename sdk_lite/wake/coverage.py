"""Which names a halt covers, for the gateway and the SDK alike."""

from __future__ import annotations

import re
from collections.abc import Iterable

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_SEPARATOR = re.compile(r"[/#]")


def names_under(name: str) -> tuple[str, ...]:
    """The names that a call by `name` is under: itself and, unless it is a URI, each part ending before a / or #."""
    if _URI.match(name):
        return (name,)
    return (name, *(name[: found.start()] for found in _SEPARATOR.finditer(name, 1)))


def names_under_any(names: Iterable[str]) -> frozenset[str]:
    return frozenset(part for name in names for part in names_under(name))


def outermost(name: str) -> str:
    """The agent whose sub-agent `name` is, at whatever depth, or else `name` itself."""
    return min(names_under(name), key=len)
