"""Orders a process's writers of one entry, threads and tasks alike, so that each sees the last one's version."""

from collections.abc import Hashable, Iterator, Set
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Final

from wake._export.process import state_lock

# A writer that waits this long goes ahead: the one before it may need its thread, or be lost to a fork.
MAX_WAIT_SECONDS: Final = 10.0


class WriterQueue:
    """Remembers the last writer of each entry, for the next one to wait for."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Future[None]] = {}

    @contextmanager
    def join(self, entries: Set[Hashable]) -> Iterator[set[Future[None]]]:
        """Gives the turns to wait for. This one ends with the block."""
        turn: Future[None] = Future()
        # A waiter that is cancelled must not cancel the turn that it waits for.
        turn.set_running_or_notify_cancel()
        with state_lock:
            earlier = {self._last[entry] for entry in entries if entry in self._last}
            self._last.update(dict.fromkeys(entries, turn))
        try:
            yield earlier
        finally:
            with state_lock:
                for entry in entries:
                    if self._last.get(entry) is turn:
                        del self._last[entry]
            turn.set_result(None)
