"""When one agent trips one breaker. It reads no store and no clock."""

from collections import deque
from enum import IntEnum
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

from wake_gateway.config.policies.breakers import BreakerSettings
from wake_gateway.protocols import jsontext

MAX_CYCLE = 8
"""The most different calls in a cycle that counts as a loop."""
MAX_PARSED_BYTES = 64 << 10
REFUSED = b""
"""The fingerprint of every refusal."""

_sorted = msgspec.json.Encoder(order="sorted").encode


class Track(IntEnum):
    """Which calls are compared with each other. A model call's context is new in each turn of a loop of tool calls."""

    ROUTED = 0
    """MCP calls, A2A messages, plain HTTP requests, and refusals."""
    MODEL = 1
    LOCAL = 2
    """The calls whose results a model's context shows."""


class Counts:
    """The times of an agent's refusals, and of each call that it has repeated since it last got anything new."""

    def __init__(self, settings: BreakerSettings) -> None:
        self.settings = settings
        self._refusals: deque[float] = deque(maxlen=settings.refusals)
        self._recent: dict[bytes, float] = {}
        """When each of the last few different calls was last made."""
        self._repeated: dict[bytes, deque[float]] = {}

    def could_trip_within(self, calls: int) -> bool:
        """Whether so many more answers could be enough."""
        longest = max(map(len, self._repeated.values())) if self._repeated else 1
        return self.settings.repeats is not None and longest + calls > self.settings.repeats

    def add(self, fingerprint: bytes, now: float) -> str | None:
        """Why the breaker trips, if it does."""
        settings, recent = self.settings, self._recent
        if fingerprint == REFUSED:
            trips = settings.refusals and self._fills(self._refusals, now)
            return f"it was refused {settings.refusals} times within {settings.per}" if trips else None
        earlier, recent[fingerprint] = recent.pop(fingerprint, None), now
        if earlier is None:
            # Something new is progress. Each recent call keeps its last time, since a cycle may start with it.
            self._repeated.clear()
            if len(recent) > MAX_CYCLE:
                del recent[next(iter(recent))]
            return None
        times = self._repeated.setdefault(fingerprint, deque((earlier,), settings.repeats))
        if settings.repeats and self._fills(times, now):
            return f"it made the same call, with the same result, {settings.repeats} times within {settings.per}"
        return None

    def _fills(self, times: deque[float], now: float) -> bool:
        times.append(now)
        return len(times) == times.maxlen and now - times[0] <= self.settings.per.seconds


def fingerprint_of(route: str, tool: str | None, arguments: bytes | Raw | None, result: bytes | Raw) -> bytes:
    """The order of keys, spacing and a result's `_meta` make no difference."""
    outcome = _comparable(result)
    if isinstance(outcome, dict):
        outcome.pop("_meta", None)
    return sha256(_sorted((route, tool, _comparable(arguments or b"{}"), outcome))).digest()[:12]


def _comparable(text: bytes | Raw) -> Any:
    value = jsontext.value_of(text) if len(text) <= MAX_PARSED_BYTES else None
    return sha256(text).digest() if value is None else value
