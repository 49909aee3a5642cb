"""Keeps Python's garbage collector from stopping a gateway that holds thousands of connections."""

import asyncio
import gc
import sys
from collections.abc import Callable

ROUND_SECONDS = 0.25
MANY_CONNECTIONS = 500
BLOCKS_PER_CONNECTION = 300
"""Of Python's memory, with what is kept about the agent that opened it."""


class GarbageSchedule:
    """A full collection walks every live object. So while there are many, each is walked once, and then frozen.

    A frozen object is still freed when nothing refers to it, but not if it is in a cycle. Calls and connections leave
    next to none. For the rest, all is walked again once the heap is twice what it was, besides what connections take.
    """

    def __init__(self) -> None:
        self._settled_blocks = sys.getallocatedblocks()
        self._has_frozen = False

    def step(self, connections: int) -> None:
        if self._has_frozen and _other_blocks(connections) > 2 * self._settled_blocks:
            gc.unfreeze()
            _collect_and_freeze()
            self._settled_blocks, self._has_frozen = max(self._settled_blocks, _other_blocks(connections)), False
        elif connections >= MANY_CONNECTIONS:
            _collect_and_freeze()
            self._has_frozen = True


async def collect_in_steps(connections: Callable[[], int]) -> None:
    schedule = GarbageSchedule()
    while True:
        await asyncio.sleep(ROUND_SECONDS)
        schedule.step(connections())


def _other_blocks(connections: int) -> int:
    return sys.getallocatedblocks() - connections * BLOCKS_PER_CONNECTION


def _collect_and_freeze() -> None:
    gc.collect()
    gc.freeze()
