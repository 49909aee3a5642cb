"""File writes that survive a power failure and are never seen half done."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` durable. Syncing a file covers only its content."""
    with open_folder(folder) as descriptor:
        os.fsync(descriptor)


def write_synced(path: Path, data: bytes, mode: int) -> None:
    """Writes a new file whose content, though not yet its name, is durable."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Whatever happens, `path` holds either what it held before or all of `data`."""
    draft = _draft_of(path)
    try:
        write_synced(draft, data, mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def create_once(path: Path, data: bytes, mode: int = 0o600) -> bool:
    """Makes `path` unless it exists, and says whether it did. Of several racing callers exactly one does."""
    # Start-up asks again for files that it made before, and a full disk has no room for their drafts.
    if path.exists():
        return False
    draft = _draft_of(path)
    try:
        write_synced(draft, data, mode)
        path.hardlink_to(draft)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
    return True


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.draft")
