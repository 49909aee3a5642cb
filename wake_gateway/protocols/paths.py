"""One spelling for each path, so that what Wake checks is what the upstream serves."""

import re
from functools import lru_cache
from urllib.parse import unquote

from wake_gateway.protocols.http import Unreadable

MAX_ESCAPE_ROUNDS = 4

_ALLOWED = re.compile(r"/[!\"$-~]*")
_SLASHES = re.compile(r"[/\\]+")
# Servers variously drop what follows a semicolon, and the spaces that end a segment.
_DOT_SEGMENT = re.compile(r"/\.\.? *(?:[/;?#]|$)")


@lru_cache(maxsize=512)
def normal_path(path: str) -> str:
    """`path` with escapes undone and slashes merged. One that could climb out of its route is refused."""
    if not _ALLOWED.fullmatch(path):
        raise Unreadable("its path must start with / and hold only printable ASCII, with no #")
    for _ in range(MAX_ESCAPE_ROUNDS):
        path = unquote(path)
    if unquote(path) != path:
        raise Unreadable("its path is escaped too many times over")
    path = _SLASHES.sub("/", path)
    if _DOT_SEGMENT.search(path):
        raise Unreadable("its path has a . or .. segment")
    if not path.isprintable():
        raise Unreadable("its path holds a control character")
    return path


def beneath(base: str, path: str) -> str | None:
    """What follows `base` in `path`, which is empty or starts with a slash. None when `path` lies elsewhere."""
    if path == base:
        return ""
    stem = base.rstrip("/")
    return path[len(stem) :] if path == stem or path.startswith(stem + "/") else None
