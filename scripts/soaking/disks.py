"""Disks that can be filled."""

import ctypes
import errno
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

_MS_REC, _MS_PRIVATE = 1 << 14, 1 << 18
SPARE_BYTES = 32 << 20
LIMIT_BYTES = 32 << 10
"""It binds every file that the process writes, so it leaves room for its output."""


class Tmpfs:
    """Each .wake/ is a file system of its own, in a mount namespace that ends with this process."""

    description = "a full tmpfs (ENOSPC)"

    @classmethod
    def where_allowed(cls):
        """Call it before any thread starts."""
        try:
            os.unshare(os.CLONE_NEWNS)
        except OSError:
            return None
        return None if ctypes.CDLL(None).mount(b"none", b"/", None, _MS_REC | _MS_PRIVATE, None) else cls()

    @contextmanager
    def under(self, home):
        home.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "soak", home], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", home], check=True)

    @contextmanager
    def filled(self, home, _process):
        """Gives a function that takes whatever room has been freed since."""
        usage, ballast = shutil.disk_usage(home), home / "ballast"
        self._resize(home, usage.used + SPARE_BYTES)
        with ballast.open("wb", buffering=0) as file:

            def top_up():
                try:
                    while True:
                        file.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

            top_up()
            yield top_up
        ballast.unlink()
        self._resize(home, usage.total)

    def _resize(self, home, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", home], check=True)


class SizeLimit:
    description = "a stand-in, as mounting is not allowed here: a limit on file size (EFBIG)"

    @contextmanager
    def under(self, _home):
        yield

    @contextmanager
    def filled(self, _home, process):
        before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (LIMIT_BYTES, before[1]))
        yield lambda: None
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)
