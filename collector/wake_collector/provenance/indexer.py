"""Keeps the index current in the background, in slices so short that no command waits long for its lock."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from wake_collector.errors import WakeError
from wake_collector.log.reader import NoLog
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.database import FILE, has_waiters

# At the lowest priority, a busy machine could keep the indexer from finishing an event while it holds the lock.
NICENESS = 10
SLICE_SECONDS = 0.5
# How often it looks for a command that waits.
LOOK_SECONDS = 0.01
POLL_SECONDS = 0.5
RETRY_SECONDS = 30
# Whoever erases also scrubs the index, at a normal priority. The indexer does it for erasures made on other hosts.
SCRUB_AFTER_SECONDS = 60
# The spool, the log and the brake's state need the disk more.
MIN_FREE_BYTES = 1 << 30


class Indexer:
    """Follows the log into the index, and gives way to any command that wants the index."""

    def __init__(self, home: Path, location: str | Path | None, tell: Callable[[str], None]) -> None:
        self._home, self._folder, self._tell = home, home / "index", tell
        self._index = Index(home, location)
        self._told = ""
        self._scrub_due: float | None = None

    def run(self) -> NoReturn:
        while True:
            time.sleep(self.step())

    def step(self) -> float:
        """Does one slice of work. Returns how many seconds to wait before the next."""
        try:
            pause, problem = self._work(), ""
        except NoLog:
            pause, problem = POLL_SECONDS, ""
        except (WakeError, OSError) as error:
            pause, problem = RETRY_SECONDS, f"Indexing is paused: {error}"
        if problem != self._told:
            self._tell(problem or "Indexing has resumed.")
            self._told = problem
        return pause

    def _work(self) -> float:
        if has_waiters(self._folder):
            return POLL_SECONDS
        is_due = self._scrub_due is not None and time.monotonic() >= self._scrub_due
        if is_due and (self._folder / FILE).exists():
            self._index.scrub()
        if shutil.disk_usage(self._home).free < MIN_FREE_BYTES:
            raise WakeError(f"the disk of {self._home} has less than {MIN_FREE_BYTES >> 30} GiB free")
        backlog = self._index.advance(_Slice(self._folder).should_stop)
        if not backlog.holds_erased:
            self._scrub_due = None
        elif self._scrub_due is None:
            self._scrub_due = time.monotonic() + SCRUB_AFTER_SECONDS
        return 0 if backlog.is_behind else POLL_SECONDS


class _Slice:
    """One turn at the index's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._look_at = time.monotonic()
        self._until = self._look_at + SLICE_SECONDS

    def should_stop(self) -> bool:
        if (now := time.monotonic()) < self._look_at:
            return False
        if now > self._until or has_waiters(self._folder):
            return True
        self._look_at = now + LOOK_SECONDS
        return False


def lower_priority() -> None:
    os.nice(NICENESS)
    if os.getsid(0) == os.getpid():
        # Linux may share the CPU between sessions first, and then a process's own niceness counts for nothing.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(NICENESS), encoding="ascii")
