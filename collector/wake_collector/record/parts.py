"""A large payload is kept in parts, so that what many events repeat is stored once.

Such a payload is a list: a JSON array of pieces, which are joined to give the whole text. A piece is a string, which
stands for itself, `{"part": DIGEST}`, which stands for the bytes of that file, or `{"list": DIGEST}`, a file that
holds another list. Only the signed attribute `wake.payload.format` says that a payload is a list, so no text can pass
for one.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import msgspec

from wake.schema.events import PAYLOAD_BYTES, PAYLOAD_FORMAT
from wake_collector.errors import WakeError

FORMAT = "parts/1"
MAX_DEPTH = 64
MAX_PAYLOAD_BYTES = 1 << 30
"""Above what a request and a reply of 64 MiB each can become."""
PARTS_PATH = "/v1/parts"
MISSING_STATUS = 409
MAX_MISSING = 4096

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class PartsError(WakeError):
    """A list that is malformed, nested too deeply, or not of the size that its event gives."""


class NestedTooDeep(PartsError):
    """A payload's lists are nested more than MAX_DEPTH deep."""

    def __init__(self) -> None:
        super().__init__(f"a payload's lists are nested more than {MAX_DEPTH} deep")


class Reference(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A piece that names a file. Exactly one of its fields is set."""

    part: Digest | None = None
    list: Digest | None = None

    def __post_init__(self) -> None:
        if (self.part is None) == (self.list is None):
            raise ValueError("a piece names either a part or a list")

    @property
    def digest(self) -> str:
        return self.part or self.list or ""


class Upload(msgspec.Struct, frozen=True, array_like=True):
    """A file that a gateway posts to `PARTS_PATH`, in a MessagePack array, before any list that names it.

    Without `data`, it only asks whether the collector has the file.
    """

    digest: Digest
    is_list: bool
    data: bytes | None = None

    @property
    def reference(self) -> Reference:
        return Reference(list=self.digest) if self.is_list else Reference(part=self.digest)


class Missing(msgspec.Struct, frozen=True):
    """The collector's JSON answer to an upload, or with `MISSING_STATUS` to a request of which it logged nothing."""

    missing: list[Digest]
    """The files that it lacks. To events, it names at most `MAX_MISSING`."""
    events: list[str] = []
    """The ids of the events that need the files named."""


_decode = msgspec.json.Decoder(list[str | Reference]).decode


def pieces_of(listed: bytes) -> list[str | Reference]:
    try:
        return _decode(listed)
    except ValueError as error:
        raise PartsError(f"a list of parts can't be read: {error}") from None


def references_in(listed: bytes) -> list[Reference]:
    return [piece for piece in pieces_of(listed) if isinstance(piece, Reference)]


def whole_size(attributes: Mapping[str, Any]) -> int:
    """The size that an event in parts gives for its whole payload."""
    if attributes.get(PAYLOAD_FORMAT) != FORMAT:
        raise PartsError(f"a payload's format is not {FORMAT}, which is all that this version of Wake reads")
    size = attributes.get(PAYLOAD_BYTES)
    if type(size) is not int or not 0 <= size <= MAX_PAYLOAD_BYTES:
        raise PartsError(f"{PAYLOAD_BYTES} is not a size of at most {MAX_PAYLOAD_BYTES:,} bytes")
    return size


def check_extent(size: int, found: int, steps: int, depth: int) -> None:
    """Raises unless a list that has `found` bytes, in so many pieces and levels, may stand for `size` bytes."""
    if depth > MAX_DEPTH:
        raise NestedTooDeep
    if found != size or steps > _max_steps(size):
        raise PartsError(f"a payload's parts don't add up to its {size:,} bytes")


def assemble(listed: bytes, size: int, read: Callable[[str], bytes]) -> bytes:
    """The whole payload. `size` is its event's `wake.payload.bytes`, and `read` gives the file with a digest."""
    whole, steps, max_steps, max_bytes = bytearray(), 0, _max_steps(size), min(size, MAX_PAYLOAD_BYTES)
    for text in _expand(listed, read, MAX_DEPTH):
        whole += text
        if (steps := steps + 1) > max_steps or len(whole) > max_bytes:
            break
    check_extent(size, len(whole), steps, 0)
    return bytes(whole)


def _max_steps(size: int) -> int:
    """Lists that name each other many times over could otherwise take for ever, even while they add nothing."""
    return 2 * size + MAX_DEPTH


def _expand(listed: bytes, read: Callable[[str], bytes], depth: int) -> Iterator[bytes]:
    if not depth:
        raise NestedTooDeep
    yield b""
    for piece in pieces_of(listed):
        if isinstance(piece, str):
            yield piece.encode()
        elif piece.list is None:
            yield read(piece.digest)
        else:
            yield from _expand(read(piece.list), read, depth - 1)
