"""Finds the earlier turn that a model request continues, so that only what is new in it need be read."""

import time
from collections.abc import Iterator

import msgspec

from wake.schema.names import outermost
from wake_gateway.bounded import BoundedDict
from wake_gateway.capture.fair_cache import FairCache
from wake_gateway.capture.payloads import LARGE_BYTES
from wake_gateway.protocols.contexts import ModelContext

MAX_BYTES = 128 << 20
IDLE_SECONDS = 15 * 60
"""A context is unredacted, so it doesn't stay in memory for long. This must be less than the recorder's limit."""
UNSETTLED_MESSAGES = 6
"""Clients edit the newest messages, as when they move a cache mark."""
_MESSAGE_BYTES, _SAMPLE_BYTES, _NEAREST_SAMPLE = 1 << 10, 64, 1 << 8
_HISTORY_NAMES = (b'"messages"', b'"contents"', b'"input"')

type _Key = tuple[str, int, bytes]
"""The speaker, a distance into the history, and a sample of the text there."""


class _Turn(msgspec.Struct, gc=False):
    key: _Key
    context: ModelContext
    name: bytes
    anchor: int
    """Where `name`, which is likely to be its history's, first stands."""
    used: float


class RecentContexts:
    """The latest turn of each conversation. One agent's are never used for another, which could time what was sent."""

    def __init__(self) -> None:
        self._turns: FairCache[_Key, _Turn] = FairCache(MAX_BYTES)
        self._latest: BoundedDict[str, _Key] = BoundedDict(1 << 14)

    def read(self, caller: str, body: bytes, significant: frozenset[str]) -> ModelContext:
        """Raises Unreadable. The result is the same whatever was read before."""
        if len(body) < LARGE_BYTES:
            return ModelContext.read(body, significant)
        speaker = caller.partition("#")[0]
        latest = self._turns.get(self._latest.get(speaker, (speaker, 0, b"")))
        name, anchor = _anchor_in(body, latest.name if latest else _HISTORY_NAMES[0])
        keys = _keys(speaker, body, anchor, len(body))
        continued = next(filter(None, map(self._turns.get, keys)), None)
        earlier = continued or latest
        context = earlier.context.continued(body, anchor - earlier.anchor, significant) if earlier else None
        if context is None:
            context = ModelContext.read(body, significant).divide()
        if continued is not None:
            self._turns.pop(continued.key)
        settled = context.start_of(max(context.count - UNSETTLED_MESSAGES, 0)) if context.count else 0
        key = next(_keys(speaker, body, anchor, settled), (speaker, 0, b""))
        # What is remembered of the other members holds a copy of them.
        size = 2 * len(body) - len(context.members.get(context.history_key or "", b"")) + context.count * _MESSAGE_BYTES
        self._turns.put(outermost(caller), key, _Turn(key, context, name, anchor, time.monotonic()), size)
        self._latest.put(speaker, key)
        return context

    def forget_idle(self, now: float) -> None:
        for key in [turn.key for turn in self._turns.values() if now - turn.used > IDLE_SECONDS]:
            self._turns.pop(key)


def _anchor_in(body: bytes, likeliest: bytes) -> tuple[bytes, int]:
    for name in (likeliest, *_HISTORY_NAMES):
        if (anchor := body.find(name)) >= 0:
            return name, anchor
    return likeliest, 0


def _keys(speaker: str, body: bytes, anchor: int, end: int) -> Iterator[_Key]:
    """Samples at powers of two, the farthest first. Conversations that begin alike differ further on."""
    distance = 1 << max(end - anchor - _SAMPLE_BYTES, 1).bit_length() - 1
    while distance >= _NEAREST_SAMPLE:
        yield speaker, distance, body[anchor + distance : anchor + distance + _SAMPLE_BYTES]
        distance >>= 1
