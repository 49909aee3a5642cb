"""Lets control work go before traffic.

A halt takes many turns of the event loop. Under overload each turn would also start every call that is ready, and wait
for the interpreter behind the threads that run calls' queries.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, process_time

MAX_HOLD_SECONDS = 0.25
"""The longest that control work keeps a call waiting, however slow the store is."""
HANDSHAKE_HOLD_SECONDS, STRANGERS_EVERY_SECONDS = 0.1, 2
ANSWER_HOLD_SECONDS = 0.01
"""The work's answer takes a few more turns to leave."""
SHORT_TURNS_SECONDS = 0.25
CALLS_PER_TURN = 2
BUSY_SHARE, SAMPLE_SECONDS = 0.5, 0.2
"""A gateway is busy if it used this share of a core, over at least this long."""


class Precedence:
    """While `is_on`, each new call awaits `turn`. During a hold, `may_query` is clear. Streams are never held up."""

    def __init__(self, may_query: threading.Event) -> None:
        self.is_on = False
        self._is_busy, self._sample = True, (monotonic(), process_time())
        self._may_query = may_query
        self._short_until = self._next_stranger = 0.0
        self._holders = 0
        self._holds: dict[str, asyncio.TimerHandle] = {}
        self._waiting = deque[asyncio.Future[None]]()
        self._is_releasing = False

    def measure_load(self) -> None:
        """Call it about once a second. With CPU to spare, a hold would delay calls and gain nothing."""
        began, used = self._sample
        if (passed := monotonic() - began) >= SAMPLE_SECONDS:
            self._sample = (monotonic(), process_time())
            self._is_busy = self._sample[1] - used >= BUSY_SHARE * passed
            # Some C libraries read it from a file, and a flooded gateway may have no descriptor left.
            with suppress(OSError):
                self._is_busy |= os.getloadavg()[0] >= (os.cpu_count() or 1)

    def note_connection(self) -> None:
        """It may be an operator's, so calls wait for its handshake. A stranger's gets that only now and then."""
        self._shorten_turns()
        if monotonic() >= self._next_stranger:
            self._next_stranger = monotonic() + STRANGERS_EVERY_SECONDS
            self._begin_hold("handshake", HANDSHAKE_HOLD_SECONDS)

    def note_operator(self) -> None:
        """An operator's request is about to run, and will hold calls itself if it needs to."""
        self._next_stranger = 0
        asyncio.get_running_loop().call_soon(self._end_hold, "handshake")

    @contextmanager
    def hold_calls(self) -> Iterator[None]:
        self._shorten_turns()
        if not self._holders:
            self._begin_hold("work", MAX_HOLD_SECONDS)
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                if "work" in self._holds:
                    self._begin_hold("answer", ANSWER_HOLD_SECONDS)
                self._end_hold("work")

    async def turn(self) -> None:
        if not (self._waiting or self._holds) and monotonic() >= self._short_until:
            self.is_on = False
            return
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._release_soon()
        await turn

    def _shorten_turns(self) -> None:
        self.is_on, self._short_until = True, monotonic() + SHORT_TURNS_SECONDS

    def _begin_hold(self, reason: str, seconds: float) -> None:
        if self._is_busy and reason not in self._holds:
            self._holds[reason] = asyncio.get_running_loop().call_later(seconds, self._end_hold, reason)
            self._may_query.clear()

    def _end_hold(self, reason: str) -> None:
        if timer := self._holds.pop(reason, None):
            timer.cancel()
        if not self._holds:
            self._may_query.set()
            self._release_soon()

    def _release_soon(self) -> None:
        if self._waiting and not (self._holds or self._is_releasing):
            self._is_releasing = True
            asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        self._is_releasing = False
        count = CALLS_PER_TURN if monotonic() < self._short_until else len(self._waiting)
        for _ in range(0 if self._holds else min(count, len(self._waiting))):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        self._release_soon()
