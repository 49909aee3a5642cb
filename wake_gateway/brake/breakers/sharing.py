"""Lets every replica count all of an agent's calls, whichever replica they passed."""

import logging
import time
from collections.abc import Sequence
from itertools import count

import msgspec

from wake_gateway.brake.breakers.counts import Track
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store

ROUND_SECONDS = 0.25
SETTLE_SECONDS = 0.75
"""A call is counted this late, so that those which other replicas saw before it are counted first."""
KEPT_SECONDS = 3
_NAME = "breakers"

logger = logging.getLogger(__name__)


class Observation(msgspec.Struct, frozen=True, array_like=True):
    """One answered or refused call that some breakers watch."""

    time: float
    agent: str
    breakers: Sequence[str]
    fingerprint: bytes
    replica: str
    track: Track = Track.ROUTED
    occasion: str | None = None
    """Names the call, if it could be reported more than once."""


class _Batch(msgspec.Struct, frozen=True, array_like=True):
    id: str
    observations: msgspec.Raw


class SharedObservations:
    """Passes observations through the store in batches, so that no call waits for it."""

    def __init__(self, store: Store, replica: str) -> None:
        self.unsent: list[Observation] = []
        self._store = store
        self._ids = (f"{replica} {number}" for number in count())
        self._unsettled: list[Observation] = []
        self._taken: set[str] = set()

    async def exchange(self) -> list[Observation]:
        """The observations that are ready to be counted, oldest first."""
        own, self.unsent, settled = self.unsent, [], time.time() - SETTLE_SECONDS
        try:
            others = await self._store.run_background(self._swap, own)
        except StateError as error:
            # No call passes for long without the store, and half of a history could look like a loop.
            logger.debug("Wake could not share what its breakers saw: %s", error)
            self.unsent[:0] = [each for each in own if each.time > settled - KEPT_SECONDS]
            return []
        known = sorted([*self._unsettled, *own, *others], key=lambda each: each.time)
        self._unsettled = [each for each in known if each.time > settled]
        return [each for each in known if each.time <= settled]

    def _swap(self, own: list[Observation]) -> list[Observation]:
        runtime, batch_id = self._store.runtime, next(self._ids)
        self._taken.add(batch_id)
        if own:
            value = msgspec.msgpack.encode((batch_id, own))
            runtime.put([ExpiringRow(Namespace.CONTINUATIONS, _NAME, value, time.time() + KEPT_SECONDS, batch_id)])
        batches = [
            msgspec.msgpack.decode(value, type=_Batch) for value, _ in runtime.get(Namespace.CONTINUATIONS, [_NAME])
        ]
        new = [each.observations for each in batches if each.id not in self._taken]
        self._taken = {each.id for each in batches}
        return [each for batch in new for each in msgspec.msgpack.decode(batch, type=list[Observation])]
