"""Marks a folder as one that agents can write in, for as long as it exists. `config/trust.py` reads the mark."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wake_gateway.config import trust
from wake_gateway.sandbox.files.policy import CLIENT_FOLDERS
from wake_gateway.sandbox.link import Guard


@contextmanager
def marked(folder: Path, config_path: Path) -> Iterator[list[Guard]]:
    """Gives what the mark promises to keep from agents. Each run in the folder holds a shared lock on the mark."""
    mark = folder / trust.MARK
    mark.mkdir(exist_ok=True)
    lock = os.open(mark, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not (is_alone := _try_alone(lock)):
            fcntl.flock(lock, fcntl.LOCK_SH)
        before = trust.read_list(folder)
        listed = {name: how for name, how in before.items() if how == trust.GUARDED and (folder / name).is_file()}
        if config_path.is_relative_to(folder):
            name = str(config_path.relative_to(folder))
            # An agent that is running already has no guard on it, and may have changed it since it was loaded.
            own = trust.GUARDED if is_alone else before.get(name) or trust.digest_of(config_path.read_bytes())
            listed.setdefault(name, own)
        trust.write_list(folder, listed)
        fcntl.flock(lock, fcntl.LOCK_SH)
        # Only what exists can be made read-only.
        for name in CLIENT_FOLDERS:
            with suppress(FileExistsError):
                (folder / name).mkdir()
        guards = [Guard(str(mark), "the mark of `wake run`")]
        for path in (folder / name for name in listed):
            guards.append(Guard(str(path), "Wake's configuration"))
            guards.append(Guard(str(path.with_name(".wake")), "Wake's data", is_secret=True, is_optional=True))
        yield guards
    finally:
        for name in CLIENT_FOLDERS if _try_alone(lock) else ():
            with suppress(OSError):
                (folder / name).rmdir()
        os.close(lock)


def _try_alone(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
