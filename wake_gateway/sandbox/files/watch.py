"""Puts a guard back when its file is replaced from outside.

Most editors save by renaming a new file over the old one. The kernel then drops the sandbox's mount on that file, and
the agent could write the new one. So the sandbox is frozen at once, the file is checked, and it is mounted again.
"""

import asyncio
import ctypes
import fcntl
import os
import re
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from wake_collector.errors import WakeError
from wake_gateway.sandbox.files.credentials import holds_secret
from wake_gateway.sandbox.files.view import View

EMPTY_FILE = "/run/wake/empty"
"""In a sandbox, what a hidden file is covered with."""
WRITER_SECONDS = 1
"""How long an editor may keep a new file open."""

# inotify's events, each as a letter: modified, written and closed, renamed from, renamed to, created, deleted.
_LETTERS = {0x2: "M", 0x8: "W", 0x40: "F", 0x80: "T", 0x100: "C", 0x200: "D"}
_OVERFLOW = 0x4000
_ONE_SAVE = re.compile(r"T|[FD](T|CM*W?)?")
_EVENT = struct.Struct("iIII")
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_NS_GET_USERNS, _MS_REMOUNT, _MS_BIND = 0xB701, 32, 4096
_KEPT_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC

_libc = ctypes.CDLL(None, use_errno=True)


class _Watched:
    def __init__(self, path: Path, is_hidden: bool, is_required: bool) -> None:
        self.path, self.is_hidden, self.is_required = path, is_hidden, is_required
        self.is_file = path.is_file()
        self.history = ""
        """What has happened to its name since it lost its guard."""
        self.is_suspect = False
        self.original = -1
        self.remember()

    def remember(self) -> None:
        if self.original >= 0:
            os.close(self.original)
        self.original = os.open(self.path, os.O_RDONLY) if self.is_file and self.is_required else -1
        self.history, self.is_suspect = "", False


class GuardWatch:
    """Watches the guards of one sandbox. With no `view`, there are none."""

    def __init__(self, view: View | None) -> None:
        self._watched: dict[tuple[int, bytes], _Watched] = {}
        self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if view else -1
        if view is None:
            return
        for path, access in view.inner_mounts():
            is_required, is_writable = path in view.required, view.access(path.parent) == "write"
            is_narrowed = access == "hidden" or (is_writable and access == "read")
            if is_required or (is_narrowed and not path.is_socket()):
                number = _libc.inotify_add_watch(self._inotify, bytes(path.parent), sum(_LETTERS))
                if number < 0 and is_writable:
                    raise WakeError(f"can't watch {path}: {os.strerror(ctypes.get_errno())}. See fs.inotify's limits")
                self._watched[number, os.fsencode(path.name)] = _Watched(path, access == "hidden", is_required)

    def start(self, init_pid: int, on_replaced: Callable[[], None]) -> None:
        def on_events() -> None:
            if self._read_events():
                on_replaced()

        self._init_pid = init_pid
        if self._watched:
            asyncio.get_running_loop().add_reader(self._inotify, on_events)

    def is_disturbed(self) -> bool:
        return bool(self._unguarded())

    def mend(self, show: Callable[[str], None], *, was_frozen: bool) -> bool:
        """Call it while the sandbox is frozen. False while a file is missing. Raises if the run can't go on."""
        self._read_events()
        for each in self._unguarded():
            each.is_suspect |= not (was_frozen or _ONE_SAVE.fullmatch(each.history))
            if each.is_required and not each.is_file:
                raise WakeError(f"{each.path}, which Wake relies on, was moved or replaced. Start the agent again")
            if not os.path.lexists(each.path):
                continue
            if each.is_required and (each.is_suspect or not _is_sound(each.path)):
                show(_put_back(each))
            if not each.path.is_symlink():
                _mount(self._init_pid, each.path, is_hidden=each.is_hidden or holds_secret(each.path))
            self._read_events()
            each.remember()
        return not self.is_disturbed()

    def _unguarded(self) -> list[_Watched]:
        try:
            lines = Path(f"/proc/{self._init_pid}/mountinfo").read_bytes().splitlines() if self._watched else []
        except OSError:
            # The sandbox has ended.
            return []
        mounted = {_ESCAPE.sub(lambda found: bytes([int(found[1], 8)]), line.split(b" ")[4]) for line in lines}
        lost = [each for each in self._watched.values() if bytes(each.path) not in mounted]
        return [each for each in lost if each.is_required or (each.path.exists() and not each.path.is_symlink())]

    def _read_events(self) -> bool:
        """Whether any of them concerns a guard."""
        data, is_concerned = b"", False
        with suppress(BlockingIOError):
            data = os.read(self._inotify, 1 << 20)
        at = 0
        while at < len(data):
            number, mask, _, size = _EVENT.unpack_from(data, at)
            at += _EVENT.size + size
            each, letter = self._watched.get((number, data[at - size : at].rstrip(b"\0"))), _LETTERS.get(mask, "?")
            # An edit in place keeps its guard.
            if each and (each.history or letter not in "MW"):
                each.history = each.history[:16] + letter * (letter != "M" or not each.history.endswith("M"))
                is_concerned = True
            is_concerned |= bool(mask & _OVERFLOW)
        return is_concerned


def _is_sound(path: Path) -> bool:
    """Whether it is a plain file with one name, which nobody has open for writing."""
    if path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1:
        return False
    deadline = time.monotonic() + WRITER_SECONDS
    # A lease that is broken in the moment that it is held sends this signal.
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    while True:
        try:
            with path.open("rb") as file:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
            continue
        except OSError:
            # Only its owner can take a lease, and not on every file system.
            pass
        return True


def _put_back(each: _Watched) -> str:
    aside, original = each.path.with_name(f"{each.path.name}.untrusted-{os.urandom(3).hex()}"), os.fstat(each.original)
    each.path.rename(aside)
    with os.fdopen(os.open(each.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, original.st_mode & 0o777), "wb") as file:
        file.write(os.pread(each.original, original.st_size, 0))
    return (
        f"{each.path} was replaced, and the agent may have written to the new file. The earlier one is back, and the "
        f"new one is {aside.name}. Edit it in place, or press Ctrl-Z first."
    )


def _mount(init_pid: int, path: Path, *, is_hidden: bool) -> None:
    """A child does it, since a process can't leave a user namespace that it has joined."""
    is_folder = path.is_dir()
    if (child := os.fork()) == 0:
        status = 1
        try:
            mounts = os.open(f"/proc/{init_pid}/ns/mnt", os.O_RDONLY)
            os.setns(fcntl.ioctl(mounts, _NS_GET_USERNS), os.CLONE_NEWUSER)
            os.setns(mounts, os.CLONE_NEWNS)
            target = bytes(path)
            if is_hidden and is_folder:
                status = _libc.mount(b"tmpfs", target, b"tmpfs", os.ST_RDONLY, None)
            elif _libc.mount(EMPTY_FILE.encode() if is_hidden else target, target, None, _MS_BIND, None) == 0:
                flags = _MS_REMOUNT | _MS_BIND | os.ST_RDONLY | os.ST_NODEV | (os.statvfs(path).f_flag & _KEPT_FLAGS)
                status = _libc.mount(None, target, None, flags, None)
        finally:
            os._exit(bool(status))
    if os.waitpid(child, 0)[1]:
        raise WakeError(f"{path} was replaced, and can't be made read-only again. Check it, and start the agent again")
