"""Freezes every thread below one process, without root.

SIGSTOP won't do, since any SIGCONT undoes it, even one from a timer, and cgroups need privileges. So each thread is
attached with ptrace and interrupted. Only the tracer can resume it, its parent sees no stop, and it dies with
the tracer.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

ATTEMPT_SECONDS = 1.5
SIGNAL_ALL_AFTER_SECONDS = 0.25
"""A process that forks and exits over and over can outrun the search. Only a signal to all at once catches it."""
THAW_SECONDS = 0.5
PAUSE_SECONDS = 0.001

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_TRACE_NEW_TASKS, _KILL_ON_EXIT = 0b1110, 1 << 20
_ALL_CHILDREN = 0x40000000
_ENDED = "ZX"

_libc = ctypes.CDLL(None, use_errno=True)


class _Task(NamedTuple):
    pid: int
    state: str
    tracer: int
    switches: int


class Freezer:
    """Holds and releases the descendants of `root`. Use it on the main thread, which is then their tracer."""

    def __init__(self, root: int, signal_all: Callable[[int], None]) -> None:
        self._root, self._signal_all = root, signal_all
        self._held: dict[int, int | None] = {}
        """Each traced thread and, once it has stopped, the signal that it was about to receive or else 0."""
        self._signalled: set[int] = set()
        """Processes that were sent SIGSTOP, as when a debugger in the sandbox traces them already."""
        self._has_signalled_all = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._signalled or self._has_signalled_all)

    @property
    def needs_checking(self) -> bool:
        """Whether some thread is not held by this process, and so might run again."""
        return bool(self._signalled)

    def freeze(self) -> str:
        """Returns nothing once two searches in a row find the same threads at rest, or else what is in the way."""
        start, before = time.monotonic(), None
        with self._collecting():
            while True:
                tasks = self._search(self._hold)
                moving = [task for task in tasks.values() if not _is_at_rest(task)]
                if tasks == before and not moving:
                    return ""
                before, waited = tasks, time.monotonic() - start
                if waited > ATTEMPT_SECONDS:
                    return _problem(moving)
                if waited > SIGNAL_ALL_AFTER_SECONDS:
                    self._has_signalled_all = True
                    self._signal_all(signal.SIGSTOP)
                time.sleep(PAUSE_SECONDS * (1 + 100 * waited))

    def thaw(self) -> None:
        """A thread can be released only once it has stopped, so call this again while it `is_holding`."""
        # A child that was born during the freeze is traced already, and may not have been found.
        self._search(self._adopt)
        deadline = time.monotonic() + THAW_SECONDS
        while self._held and time.monotonic() < deadline:
            self.collect()
            for tid, pending in list(self._held.items()):
                if pending is not None and _ptrace(_DETACH, tid, pending):
                    del self._held[tid]
            time.sleep(PAUSE_SECONDS * bool(self._held))
        if self._signalled:
            for pid in self._signalled & {task.pid for task in self._search(self._adopt).values()}:
                with suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
        if self._has_signalled_all:
            self._signal_all(signal.SIGCONT)
        self._signalled, self._has_signalled_all = set(), False

    def collect(self) -> None:
        """Notes which threads have stopped. One that has died stays a zombie, and holds its sandbox up, until this."""
        for tid in list(self._held):
            try:
                found, status = os.waitpid(tid, os.WNOHANG | _ALL_CHILDREN)
            except ChildProcessError:
                found, status = tid, 0
            if found and os.WIFSTOPPED(status):
                self._held[tid] = 0 if status >> 16 else os.WSTOPSIG(status)
            elif found:
                self._held.pop(tid, None)

    def collect_all(self) -> None:
        self._search(self._adopt)
        self.collect()

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        """Attaching to a process blocks while it calls exec, which waits until its dead threads are collected."""
        done = threading.Event()

        def collect() -> None:
            while not done.wait(0.05):
                self.collect()

        thread = threading.Thread(target=collect)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _search(self, visit: Callable[[int, _Task], None]) -> dict[int, _Task]:
        """A thread is visited before its children are listed, so that it has no later ones unseen."""
        tasks, waiting = {}, children_of(self._root, self._root)
        while waiting:
            pid = waiting.pop()
            for tid in _threads_of(pid):
                tasks[tid] = task = _read_task(pid, tid)
                visit(tid, task)
                waiting += children_of(pid, tid)
        return tasks

    def _adopt(self, tid: int, task: _Task) -> None:
        if task.tracer == os.getpid():
            self._held.setdefault(tid, None)

    def _hold(self, tid: int, task: _Task) -> None:
        self._adopt(tid, task)
        if task.state in _ENDED or task.tracer == os.getpid():
            return
        if _ptrace(_SEIZE, tid, _TRACE_NEW_TASKS | _KILL_ON_EXIT):
            self._held[tid] = None
            _ptrace(_INTERRUPT, tid, 0)
        elif task.state not in "tT":
            # One that is traced then waits for its debugger, which is frozen too, and no SIGCONT wakes it.
            self._signalled.add(task.pid)
            _libc.tgkill(task.pid, tid, signal.SIGSTOP)


def is_stopped(pid: int) -> bool:
    return _read_task(pid, pid).state == "T"


def children_of(pid: int, tid: int) -> list[int]:
    try:
        return list(map(int, Path(f"/proc/{pid}/task/{tid}/children").read_bytes().split()))
    except (FileNotFoundError, ProcessLookupError):
        return []


def _threads_of(pid: int) -> list[int]:
    """One that has just ended still counts, as a sign that something moves."""
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task"))) or [pid]  # noqa: PTH208
    except OSError:
        return [pid]


def _read_task(pid: int, tid: int) -> _Task:
    try:
        lines = Path(f"/proc/{pid}/task/{tid}/status").read_bytes().split(b"\n")
    except (FileNotFoundError, ProcessLookupError):
        return _Task(pid, "X", 0, -1)
    status = dict(line.partition(b":\t")[::2] for line in lines)
    switches = int(status[b"voluntary_ctxt_switches"]) + int(status[b"nonvoluntary_ctxt_switches"])
    return _Task(pid, status[b"State"][:1].decode(), int(status[b"TracerPid"]), switches)


def _is_at_rest(task: _Task) -> bool:
    # One that waits inside the kernel, as a parent does after vfork, will stop before it runs any code of its own.
    return task.state in _ENDED or task.state == "t" or (task.state == "D" and task.tracer == os.getpid())


def _problem(moving: list[_Task]) -> str:
    if untraced := [task.pid for task in moving if task.state == "T"]:
        return (
            f"this system doesn't let Wake trace process {untraced[0]} (see kernel.yama.ptrace_scope). It is stopped, "
            "but a SIGCONT would resume it"
        )
    return f"process {moving[0].pid} has not stopped yet" if moving else "its processes are still changing"


def _ptrace(request: int, tid: int, data: int) -> bool:
    return bool(_libc.ptrace(request, tid, None, ctypes.c_void_p(data)) == 0)
