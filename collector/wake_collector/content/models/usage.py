"""The tokens of a model call: as its provider counted them, or estimated."""

import re
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import msgspec

BYTES_PER_TOKEN = 4
TOKENS_PER_FILE = 1500
"""About what a picture costs, whatever the length of its base64."""

_PROBE_BYTES = 4096
_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{256}")
_SPOKEN = frozenset(
    {"text", "content", "refusal", "response", "generation", "outputText", "arguments"}
    | {"thinking", "reasoning", "reasoning_content"}
)
_ARGUMENTS = frozenset(("input", "args", "arguments"))


class Usage(msgspec.Struct):
    """Counts as OpenTelemetry has them: `input` includes both of the cache's, and `output` includes `reasoning`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    by_model: "tuple[tuple[str, Usage], ...]" = ()
    """Of a request with fallbacks: each attempt's model and its part of the counts, as far as the reply tells."""


def count(counts: Mapping[str, Any], key: str) -> int:
    """Zero unless it is a count."""
    found = counts.get(key)
    return int(found) if found and type(found) in (int, float) and 0 < found < 1e14 else 0


def estimate_input(request: bytes) -> int:
    """It looks for base64 only here and there, so that it costs next to nothing."""
    if len(request) <= _PROBE_BYTES:
        return tokens_in(len(request))
    places = range(0, len(request) - _PROBE_BYTES, _PROBE_BYTES)
    probes = bytes(map(bool, map(_BASE64.match, repeat(request), places)))
    return tokens_in(len(request) - sum(probes) * _PROBE_BYTES) + probes.count(b"\0\1") * TOKENS_PER_FILE


def estimate_output(reply: object, unkept_bytes: int = 0) -> int:
    """From the text, reasoning and arguments in a whole reply of any API."""
    size, waiting = unkept_bytes, [("", reply, False)]
    while waiting:
        key, value, is_argument = waiting.pop()
        if isinstance(value, dict):
            waiting += [(name, each, is_argument or name in _ARGUMENTS) for name, each in value.items()]
        elif isinstance(value, list):
            waiting += [(key, each, is_argument) for each in value]
        elif is_argument:
            size += len(key) + len(str(value).encode())
        elif key in _SPOKEN and isinstance(value, str):
            size += len(value.encode())
    return tokens_in(size)


def tokens_in(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)
