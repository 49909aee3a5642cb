"""Forks and exits, for the objects that own a background thread."""

import atexit
import os
import sys
import threading
import time
import weakref
from typing import Final, Protocol

EXIT_SECONDS: Final = 5.0


class ThreadOwner(Protocol):
    """An object with a background thread, which must hear of forks and of the process's exit."""

    def forked(self) -> None:
        """Runs in a new child, which has the parent's memory and none of its threads."""

    def exiting(self, seconds: float) -> None:
        """`seconds` is what is left of the time that all owners together may delay the exit."""


_owners: weakref.WeakSet[ThreadOwner] = weakref.WeakSet()
_has_finalizer = False

# Guards the tables that threads share: of earlier steps, sessions and writers. A fork waits for it, so that the child
# never finds one half changed or locked.
state_lock = threading.RLock()


def register(owner: ThreadOwner) -> None:
    """Tells `owner` of forks and of the exit. Call it again whenever its thread starts."""
    global _has_finalizer
    _owners.add(owner)
    # A multiprocessing worker leaves by os._exit, which skips atexit but comes after these finalizers.
    if not _has_finalizer and (workers := sys.modules.get("multiprocessing.util")):
        _has_finalizer = True
        workers.Finalize(None, _exiting, exitpriority=0)


def _forked() -> None:
    global _has_finalizer
    _has_finalizer = False
    state_lock.release()
    for owner in list(_owners):
        owner.forked()


def _exiting() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for owner in list(_owners):
        owner.exiting(max(0, deadline - time.monotonic()))


atexit.register(_exiting)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=state_lock.acquire, after_in_parent=state_lock.release, after_in_child=_forked)
