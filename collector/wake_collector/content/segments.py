"""Segments: the pieces of an event's text, such as a call's arguments or one message in a model's context."""

import re
from typing import Final

import msgspec

from wake_collector.content.fingerprints import digest
from wake_collector.content.text import flatten, storable, string

SYSTEM: Final = "system"
USER: Final = "user"
SAID: Final = "said"
REQUEST: Final = "request"
RESULT: Final = "result"
# The definitions in a tool listing.
TOOLS: Final = "tools"
# Holds no text, only the id of a reply or conversation whose context the provider stores.
HANDLE: Final = "handle"

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


class Segment(msgspec.Struct, frozen=True):
    """One piece of text. A tool request has a `name` and a digest of `arguments`, and shares `call` with its result."""

    role: str
    text: str
    call: str = ""
    name: str = ""
    arguments: int = 0


class EventText(msgspec.Struct, frozen=True):
    """What an agent sent in an event, and what an agent received. A message is both."""

    sent: tuple[Segment, ...] = ()
    received: tuple[Segment, ...] = ()


def request(name: object, arguments: object, call: object = "") -> Segment:
    return Segment(REQUEST, flatten(arguments), string(call), string(name), digest_of_arguments(arguments))


def digest_of_arguments(arguments: object) -> int:
    return digest(storable(canonical(arguments or {})))


def canonical(value: object) -> str:
    """A form that ignores what frameworks change: the order of keys, nulls, and whether 5 is 5.0 or "5"."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{canonical(value[key])}" for key in sorted(value) if value[key] is not None) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def same_tool(as_offered: str, as_called: str) -> bool:
    """Frameworks offer a model the tool `lookup` under names such as mcp__crm__lookup and crm-lookup."""
    offered, called = (_NOT_ALPHANUMERIC.sub("_", f"_{name}".lower()) for name in (as_offered, as_called))
    return offered.endswith(called)
