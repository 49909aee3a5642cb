"""Lets control work go before traffic.

A halt takes many turns of the event loop, and under overload each turn would also start every call that is ready.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

MAX_HOLD_SECONDS = 0.1
"""The longest that control work keeps a new call waiting, however slow the store is."""
SHORT_TURNS_SECONDS = 0.25
CALLS_PER_TURN = 2


class Precedence:
    """While `is_on`, each new call awaits `turn`. Calls that have begun are never held up."""

    def __init__(self) -> None:
        self.is_on = False
        self._short_until = 0.0
        self._holders = 0
        self._hold: asyncio.TimerHandle | None = None
        self._waiting = deque[asyncio.Future[None]]()
        self._is_releasing = False

    def shorten_turns(self) -> None:
        """For work that may be an operator's. No call waits for it, so a stranger gains nothing by causing this."""
        self.is_on, self._short_until = True, monotonic() + SHORT_TURNS_SECONDS

    @contextmanager
    def hold_calls(self) -> Iterator[None]:
        self.shorten_turns()
        if not self._holders:
            self._hold = asyncio.get_running_loop().call_later(MAX_HOLD_SECONDS, self._end_hold)
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._end_hold()

    async def turn(self) -> None:
        if not self._waiting and monotonic() >= self._short_until:
            self.is_on = False
            return
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._release_soon()
        await turn

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.cancel()
            self._hold = None
            self._release_soon()

    def _release_soon(self) -> None:
        if self._waiting and self._hold is None and not self._is_releasing:
            self._is_releasing = True
            asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        self._is_releasing = False
        count = CALLS_PER_TURN if monotonic() < self._short_until else len(self._waiting)
        for _ in range(min(count, len(self._waiting)) if self._hold is None else 0):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        self._release_soon()
