"""Keeps one caller's large or costly bodies from holding up everyone else, and above all a halt."""

import asyncio
from time import perf_counter

LARGE_BYTES = 8 << 10
SLOW_SECONDS = 0.005
LONGEST_REST_SECONDS = 0.2
MAX_WAITING_BYTES = 1 << 30


def may_be_costly(size: int, is_compressed: bool) -> bool:
    return size > LARGE_BYTES or is_compressed


class Pace:
    """After a slow step, other large bodies wait about as long again, while small calls and operators go ahead."""

    def __init__(self) -> None:
        self._resting_until = 0.0
        self._waiting_bytes = 0

    def note(self, began: float) -> None:
        """A step that began at that `perf_counter` time has held the loop until now."""
        now = perf_counter()
        if now - began > SLOW_SECONDS:
            self._resting_until = now + min(now - began, LONGEST_REST_SECONDS)

    def has_room(self, size: int) -> bool:
        return self._waiting_bytes + size <= MAX_WAITING_BYTES

    async def wait(self, size: int = 0) -> None:
        self._waiting_bytes += size
        try:
            while (left := self._resting_until - perf_counter()) > 0:
                await asyncio.sleep(left)
        finally:
            self._waiting_bytes -= size
