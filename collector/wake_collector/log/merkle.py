"""RFC 6962 tree hashing. A row is a run of hashes of one height, joined as they are in a tile."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

_PAIR = 2 * HASH_BYTES


def leaf_hash(entry: bytes) -> bytes:
    return sha256(b"\x00" + entry).digest()


def hash_at(row: bytes, position: int) -> bytes:
    """Empty past the row's end."""
    return row[position * HASH_BYTES : (position + 1) * HASH_BYTES]


def row_root(row: bytes) -> bytes:
    """Empty for an empty row."""
    while len(row) > HASH_BYTES:
        row = _row_above(row)
    return row


def edge_root(edge: Iterable[bytes]) -> bytes:
    """The root of a tree, from the partial tile of each level, lowest first.

    All that lies below a partial tile and to the right of it hashes as one more node at that tile's end.
    """
    below = b""
    for row in edge:
        below = row_root(row + below)
    return below or EMPTY_ROOT


def row_path(row: bytes, position: int) -> list[bytes]:
    """The siblings on the way from one hash up to the row's root."""
    path = []
    while len(row) > HASH_BYTES:
        if sibling := hash_at(row, position ^ 1):
            path.append(sibling)
        row, position = _row_above(row), position // 2
    return path


def is_included(leaf: bytes, index: int, size: int, path: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size or any(len(each) != HASH_BYTES for each in (leaf, *path)):
        return False
    node, last, used = leaf, size - 1, 0
    while last:
        if index ^ 1 <= last:
            if used == len(path):
                return False
            node = _row_above(path[used] + node if index & 1 else node + path[used])
            used += 1
        index, last = index // 2, last // 2
    return used == len(path) and node == root


def _row_above(row: bytes) -> bytes:
    """A last hash with no sibling moves up as it is."""
    paired = len(row) - len(row) % _PAIR
    return b"".join([sha256(b"\x01" + row[at : at + _PAIR]).digest() for at in range(0, paired, _PAIR)]) + row[paired:]
