"""Writes many payload files for the price of two syncs."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from wake_collector.durable import open_folder

MAX_SYNCED_SINGLY = 4
"""Syncing the file system also waits for other programs' writes, which is not worth it for so few files."""

_MODE = 0o644
_UNSYNCED = "unsynced"
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# Only Linux has it.
_syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)


def place_durably(files: Mapping[str, bytes], drafts: Path, folder: Path) -> None:
    """Makes the files durable in `folder`. One that exists is replaced whole, which also repairs it.

    A rename costs nearly as much as a small file, so in a large batch the new files are written in place. A crash may
    leave those torn. No entry names them yet, whoever reads one checks its digest, and the sender's retry replaces it.
    """
    with open_folder(drafts) as source, open_folder(folder) as target:
        if _syncfs is None or len(files) <= MAX_SYNCED_SINGLY:
            drafted = list(files)
            for name, content in files.items():
                _write(name, content, source, sync=True)
        else:
            drafted = []
            _write(_UNSYNCED, b"", source)
            for name, content in files.items():
                try:
                    _write(name, content, target)
                except FileExistsError:
                    _write(name, content, source)
                    drafted.append(name)
            _sync_file_system(target)
            os.unlink(_UNSYNCED, dir_fd=source)
        for name in drafted:
            os.replace(name, name, src_dir_fd=source, dst_dir_fd=target)
        os.fsync(target)


def sync_interrupted(drafts: Path) -> None:
    """A writer that was killed may have left files that read as whole, and are not yet durable."""
    if (drafts / _UNSYNCED).exists():
        with open_folder(drafts) as descriptor:
            _sync_file_system(descriptor)


def _write(name: str, content: bytes, folder: int, *, sync: bool = False) -> None:
    descriptor = os.open(name, _NEW, _MODE, dir_fd=folder)
    try:
        written = os.write(descriptor, content)
        while written < len(content):
            written += os.write(descriptor, memoryview(content)[written:])
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_file_system(descriptor: int) -> None:
    if _syncfs and _syncfs(descriptor):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
