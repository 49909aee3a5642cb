"""The bytes of a spool: records in segment files, and the tally beside them."""

import os
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Self
from zlib import crc32

import msgspec

from wake_collector.errors import WakeError

FORMAT = 1
BEGUN, FINISHED, ABANDONED, DAMAGED = range(1, 5)
"""What a record says of its event. DAMAGED is never written: it stands for a stretch of bytes that is no record."""
READ_BYTES = 64 << 10
LOSS_REASONS = ("spool_full", "disk_full", "disk_error", "damaged", "unloggable", "refused")
MARKER_BYTES = 8

# Marker, state, the lengths of the event's id and of its body, checksum.
_HEADER = struct.Struct(f"<{MARKER_BYTES}sBHII")
_TALLY = struct.Struct(f"<I{5 + len(LOSS_REASONS)}Q")


class SpoolError(WakeError):
    pass


class Record(msgspec.Struct, frozen=True, gc=False):
    """`start` and `end` are offsets in its file. A damaged one's `body` is the one byte of its supposed state."""

    state: int
    event_id: bytes
    body: bytes
    start: int
    end: int


def pack(marker: bytes, state: int, event_id: bytes, body: bytes) -> bytes:
    """`marker` is random and secret, so that no payload can pass for a record when the reader looks past damage."""
    checksum = crc32(body, crc32(event_id, state))
    return b"".join((_HEADER.pack(marker, state, len(event_id), len(body), checksum), event_id, body))


def read_records(path: Path, marker: bytes, start: int, stop: int, *, large: bool) -> Iterator[Record]:
    """The records between two offsets. Unless `large`, it ends early, at the first that one short read doesn't hold."""
    file = os.open(path, os.O_RDONLY)
    try:
        stop, wanted = min(stop, os.fstat(file).st_size), READ_BYTES
        while start < stop and (data := os.pread(file, min(wanted, stop - start), start)):
            used = yield from _unpack(data, marker, start, stop)
            if not large or len(data) < min(wanted, stop - start):
                return
            start, wanted = start + used, READ_BYTES if used else wanted * 4
    finally:
        os.close(file)


def _unpack(data: bytes, marker: bytes, offset: int, stop: int) -> Generator[Record, None, int]:
    """Yields the records in `data`, which starts at `offset` in its file, and returns how many bytes they take."""
    at, size, header, unpack = 0, len(data), _HEADER.size, _HEADER.unpack_from
    while at < size:
        event_id, state = b"", 0
        if at + header <= size:
            found, state, id_size, body_size, checksum = unpack(data, at)
            middle = at + header + id_size
            end = middle + body_size
            if size < end <= stop - offset and found == marker:
                break
            event_id = data[at + header : middle]
            if end <= size and found == marker and crc32(body := data[middle:end], crc32(event_id, state)) == checksum:
                yield Record(state, event_id, body, offset + at, offset + end)
                at = end
                continue
        end = data.find(marker, at + 1)
        if end < 0 and offset + size < stop:
            break
        end = size if end < 0 else end
        yield Record(DAMAGED, event_id, bytes([state]), offset + at, offset + end)
        at = end
    return at


class Tally(msgspec.Struct):
    """Small and of one size, so that it can be rewritten in place on a full disk."""

    confirmed: int = 0
    """The collector has every event before this position."""
    unsaved: int = 0
    """Calls under way whose begun events found no room. They are lost if the gateway dies."""
    gaps: int = 0
    """How many times its losses have been turned into gap events."""
    first_loss_ns: int = 0
    last_loss_ns: int = 0
    lost: dict[str, int] = msgspec.field(default_factory=dict)
    """By reason, the losses that no gap event tells of yet."""

    def pack(self) -> bytes:
        counts = (self.lost.get(reason, 0) for reason in LOSS_REASONS)
        numbers = (self.confirmed, self.unsaved, self.gaps, self.first_loss_ns, self.last_loss_ns)
        return _TALLY.pack(FORMAT, *numbers, *counts)

    @classmethod
    def read(cls, path: Path) -> Self:
        """A missing or torn tally reads as a new one: everything is sent again, and the collector logs it once."""
        data = path.read_bytes() if path.exists() else b""
        if (version := int.from_bytes(data[:4], "little")) > FORMAT:
            raise SpoolError(f"{path.parent} is a spool of format {version}, which only a newer Wake can send")
        if len(data) != _TALLY.size:
            return cls()
        _, confirmed, unsaved, gaps, first, last, *counts = _TALLY.unpack(data)
        lost = {reason: count for reason, count in zip(LOSS_REASONS, counts, strict=True) if count}
        return cls(confirmed, unsaved, gaps, first, last, lost)
