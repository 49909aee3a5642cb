"""Refuses a wake.toml that an agent may have written.

`wake run` marks each folder that it lets an agent write in. The mark is read-only in the sandbox, and lists the
configurations in that folder which no agent could touch. Any other one there must first be trusted by a person.
"""

import json
import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from wake_gateway.config.toml import ConfigError, read_bytes, text_of

MARK = ".wake-sandbox"
GUARDED = "guarded"
"""In place of a file's digest: no agent could write it, so it may be edited freely."""

_LIST = "trusted.json"


class Untrusted(ConfigError):
    """An agent may have written the file, and no person has trusted it as it is now."""


def marked_above(path: Path) -> list[Path]:
    """The marked folders that hold `path`, outermost first. Another user's mark, as in /tmp, doesn't count."""
    found = []
    for folder in reversed(path.parents):
        with suppress(OSError):
            if (folder / MARK).lstat().st_uid in (os.geteuid(), folder.stat().st_uid):
                found.append(folder)
    return found


def read_trusted(path: Path) -> str:
    """The file is read once, since a running agent could swap it between a check and a second read."""
    content = read_bytes(path)
    for folder, name in _listings(path):
        if (listed := read_list(folder).get(name)) != GUARDED and listed != digest_of(content):
            raise Untrusted(
                f"an agent under `wake run` could write in {folder}, so it may have written {path}, or a .wake/ beside "
                f"it. Read the file. If it is yours, run `wake init --trust --config {path}`"
            )
    return text_of(content, path)


def trust(path: Path, content: bytes) -> None:
    """Trusts the file for as long as it has this content."""
    for folder, name in _listings(path):
        if (listed := read_list(folder)).get(name) != GUARDED:
            write_list(folder, listed | {name: digest_of(content)})


def digest_of(content: bytes) -> str:
    return sha256(content).hexdigest()


def read_list(folder: Path) -> dict[str, str]:
    """By path within the folder, so that the folder can be moved."""
    with suppress(OSError, ValueError):
        if isinstance(listed := json.loads((folder / MARK / _LIST).read_bytes()), dict):
            return listed
    return {}


def write_list(folder: Path, listed: dict[str, str]) -> None:
    """Follows no link, since an agent in a folder further up may have made the mark."""
    mark = os.open(folder / MARK, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for name, text in ((".gitignore", "*\n"), (_LIST, json.dumps(listed))):
            draft = f"{name}.{os.urandom(8).hex()}"
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=mark), "w") as file:
                file.write(text)
            os.replace(draft, name, src_dir_fd=mark, dst_dir_fd=mark)
    finally:
        os.close(mark)


def _listings(path: Path) -> list[tuple[Path, str]]:
    """A link counts both where it lies and where it leads."""
    places = dict.fromkeys((path.parent.resolve() / path.name, path.resolve()))
    return [(folder, str(place.relative_to(folder))) for place in places for folder in marked_above(place)]
