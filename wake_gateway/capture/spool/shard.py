"""One gateway process's shard of the spool: a folder that it holds a lock on.

Records are appended to segment files, each named by the position of its first byte. A call's FINISHED record always
comes after its BEGUN one, and segments are deleted oldest first, so a finished call never looks interrupted after a
crash. A BEGUN record whose call outlasts its segment moves, once, to a file of its own. A segment that the exporter
has not begun to read may be rewritten without some of its records, which leaves unused positions before the next.
"""

import asyncio
import contextlib
import fcntl
import os
import secrets
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Self

import msgspec

from wake_collector.durable import sync_folder, write_synced
from wake_gateway.capture.spool.records import (
    BEGUN,
    DAMAGED,
    FINISHED,
    MARKER_BYTES,
    PART,
    Record,
    SpoolCursor,
    decode_event,
    decode_part,
    pack,
    read_records,
)
from wake_gateway.capture.spool.shares import owner_of

SHARD_NAME = "[0-9a-f]" * (2 * MARKER_BYTES)
MAX_READ_RECORDS = 512
MAX_READ_BYTES = 64 << 10
KEPT_HEAD_SECONDS = 10

_SEGMENT, _BEGUN, _CURSOR = ".segment", ".begun", "tally"
_DRAFT, _LOST_BY = "draft", "lost-by-agent"


class EventBatch(msgspec.Struct, frozen=True):
    """The finished events and the parts that one read found, still encoded, and the position at which it stopped."""

    bodies: list[bytes]
    end: int
    parts: list[bytes] = []


class _Rewrite(msgspec.Struct):
    """The outcome of rewriting a segment without some records. `moves` has the new positions of BEGUN records."""

    freed: Counter[str]
    dropped: Counter[str]
    moves: dict[tuple[int, int], tuple[int, int]]


class SpoolShard:
    """The spool files of one gateway process, and the counts of what they hold."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.marker = bytes.fromhex(folder.name)
        self.cursor = SpoolCursor()
        self.end = 0
        self.size = 0
        self.waiting = 0
        self.begun: dict[bytes, tuple[int, int]] = {}
        """Where the record of each call under way starts and ends."""
        self.held = Counter[str]()
        """The bytes of each agent's records."""
        self.lost_by = Counter[str]()
        """The `spool_full` losses by agent. It is saved less often than the cursor, so a crash may lose some names."""
        self._held_in = defaultdict[str, Counter[str]](Counter)
        self._head_held = Counter[str]()
        self._saved_losses = 0
        self._read_from = -1
        self._bases: list[int] = []
        self._moved: dict[int, int] = {}
        self._synced, self._head_since = 0, 0.0
        self._lock = self._cursor_file = self._head = -1

    @classmethod
    def new(cls, spool: Path) -> Self:
        return cls(spool / secrets.token_hex(MARKER_BYTES))

    @classmethod
    def adopt(cls, folder: Path) -> Self | None:
        """Opens the shard of a gateway that has died, or returns None if it lives. It blocks to read every record."""
        shard = cls(folder)
        try:
            shard._take_lock(folder)
            shard._recover()
        except (BlockingIOError, FileNotFoundError):
            shard.close()
            return None
        except BaseException:
            shard.close()
            raise
        return shard

    def claim(self) -> None:
        """Makes the folder. It gets its name only once it is locked, or another gateway might adopt it."""
        self.close()
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder.with_name(f".{self.folder.name}")
        draft.mkdir(mode=0o700, exist_ok=True)
        self._take_lock(draft)
        self._cursor_file = os.open(draft / _CURSOR, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._cursor_file, self.cursor.pack())
        draft.rename(self.folder)

    def append(self, record: bytes, segment_bytes: int, owner: str) -> None:
        if self._head < 0 or self.end - self._bases[-1] >= segment_bytes:
            self._start_segment()
            self._head_since = time.monotonic()
        offset = self.end - self._bases[-1]
        written = os.pwrite(self._head, record, offset)
        try:
            while written < len(record):
                written += os.pwrite(self._head, record[written:], offset + written)
        except OSError:
            os.ftruncate(self._head, offset)
            raise
        self.end += written
        self.size += written
        self.held[owner] += written
        self._head_held[owner] += written

    def end_segment(self) -> None:
        if self._head >= 0:
            head, self._head = self._head, -1
            os.close(head)

    def read(self, position: int, most: int, *, large: bool = False) -> EventBatch:
        """Reads up to `most` events. Without `large`, it stops before a record that would be slow to read."""
        bases, self._read_from = self._bases, max(self._read_from, position)
        index = bisect_right(bases, position)
        stop = bases[index] if index < len(bases) else self.end
        if index == 0:
            return EventBatch([], stop)
        base, bodies, parts, end, size = bases[index - 1], list[bytes](), list[bytes](), position, 0
        path = self._path(base, _SEGMENT)
        found = read_records(path, self.marker, position - base, stop - base, skim=True, quick=not large)
        with contextlib.suppress(FileNotFoundError):
            for record in islice(found, MAX_READ_RECORDS):
                end = base + record.end
                if record.state in (FINISHED, PART):
                    (bodies if record.state == FINISHED else parts).append(record.body)
                    size += len(record.body)
                    if len(bodies) >= most or size >= MAX_READ_BYTES:
                        break
        return EventBatch(bodies, stop if large and end == position else end, parts)

    def read_begun(self, start: int, end: int) -> Record | None:
        base = start if start in self._moved else self._bases[bisect_right(self._bases, start) - 1]
        suffix = _BEGUN if start in self._moved else _SEGMENT
        with contextlib.suppress(FileNotFoundError):
            found = read_records(self._path(base, suffix), self.marker, start - base, end - base)
            return next((record for record in found if record.state == BEGUN), None)
        return None

    def save_cursor(self) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._cursor_file, self.cursor.pack(), 0)

    def save_lost_by(self) -> None:
        if (total := self.lost_by.total()) != self._saved_losses:
            with contextlib.suppress(OSError):
                path = self.folder / _LOST_BY
                if total:
                    path.touch(0o600)
                    path.write_bytes(msgspec.msgpack.encode(dict(self.lost_by)))
                else:
                    path.unlink(missing_ok=True)
                self._saved_losses = total

    def unread_segments(self) -> list[int]:
        """The segments that the exporter has not begun to read, newest first."""
        return [base for base in reversed(self._bases) if self._is_unread(base)]

    async def drop_surplus(self, base: int, surplus: Counter[str], lose: Callable[[str, int], None]) -> None:
        """Drops a segment's newest records of each agent, up to its surplus. `lose` gets their counts of events."""
        path, draft = self._path(base, _SEGMENT), self.folder / _DRAFT
        held = self._held_in[path.name]
        if not any(held[owner] for owner in +surplus):
            return
        if base == self._bases[-1]:
            self.end_segment()
        try:
            rewrite = await asyncio.to_thread(self._write_without_surplus, base, +surplus, set(self.begun))
            if not (rewrite.freed and self._is_unread(base)):
                return
            # Counted first, so that a crash can't lose them silently.
            for owner, count in rewrite.dropped.items():
                lose(owner, count)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.begun.update({key: rewrite.moves[at] for key, at in self.begun.items() if at in rewrite.moves})
        for counter in (held, self.held, surplus):
            counter.subtract(rewrite.freed)
        self.size -= rewrite.freed.total()
        self.waiting -= rewrite.dropped.total()

    def has_segment_before(self, position: int) -> bool:
        return bool(self._bases) and self._bases[0] < position

    def has_spent_segment(self) -> bool:
        return len(self._bases) > 1 and self._bases[1] <= self.cursor.confirmed

    async def tidy(self, *, is_routine: bool = False) -> list[bytes]:
        """Syncs new records and deletes confirmed segments. Returns the ids of begun events that it had to drop."""
        # Deleting a segment costs a synced file for each call under way, and most of those will soon have ended.
        is_young = is_routine and self._head >= 0 and time.monotonic() - self._head_since < KEPT_HEAD_SECONDS
        keeps_head = is_young and any(start >= self._bases[-1] for start, _ in self.begun.values())
        if self.cursor.confirmed >= self.end and not keeps_head:
            self.end_segment()
        ends = [*self._bases[1:], self.end]
        done = zip(self._bases[: len(self._bases) - keeps_head], ends, strict=False)
        spent = [base for base, end in done if end <= self.cursor.confirmed]
        unsynced = [base for base, end in zip(self._bases, ends, strict=False) if end > self._synced]
        kept_from, end = ends[len(spent) - 1] if spent else 0, self.end
        moving = {key: at for key, at in self.begun.items() if at[0] < kept_from and at[0] not in self._moved}
        settled = self._moved.keys() - {start for start, _ in self.begun.values()}
        if not (spent or unsynced or settled):
            return []
        owners = await asyncio.to_thread(self._sync_and_delete, unsynced, moving, settled, spent)
        failed = moving.keys() - owners.keys()
        self._synced = end
        # A reader on another thread may hold the old list.
        self._bases = self._bases[len(spent) :]
        self._moved |= {start: end - start for key, (start, end) in moving.items() if key not in failed}
        self._moved = {start: size for start, size in self._moved.items() if start not in settled}
        for path in (*(self._path(base, _SEGMENT) for base in spent), *(self._path(at, _BEGUN) for at in settled)):
            gone = self._held_in.pop(path.name, Counter())
            self.held -= gone
            self.size -= gone.total()
        for key, owner in owners.items():
            self._count(self._path(moving[key][0], _BEGUN), owner, moving[key][1] - moving[key][0])
        return [key for key in failed if self.begun.get(key) == moving[key] and self.begun.pop(key)]

    def remove(self) -> None:
        """Deletes the shard. Call it only once every event is with the collector or in another shard."""
        for path in (*self._files(_BEGUN), *self._files(_SEGMENT)):
            path.unlink(missing_ok=True)
        for name in (_DRAFT, _LOST_BY, _CURSOR):
            (self.folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        self.close()

    def close(self) -> None:
        self.end_segment()
        for descriptor in (self._cursor_file, self._lock):
            if descriptor >= 0:
                os.close(descriptor)
        self._cursor_file = self._lock = -1

    def _sync_and_delete(
        self, unsynced: list[int], moving: dict[bytes, tuple[int, int]], settled: set[int], spent: list[int]
    ) -> dict[bytes, str]:
        """Does the disk work of `tidy`, on a thread. Returns the owner of each begun event that it moved."""
        owners = {key: _owner(record) for key, at in moving.items() if (record := self._move(*at))}
        syncing = [self._path(base, _SEGMENT) for base in unsynced if base not in spent]
        for path in syncing:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
        if syncing or moving:
            with contextlib.suppress(FileNotFoundError):
                sync_folder(self.folder)
        for start in settled:
            self._path(start, _BEGUN).unlink(missing_ok=True)
        for base in spent:
            self._path(base, _SEGMENT).unlink(missing_ok=True)
        return owners

    def _move(self, start: int, end: int) -> Record | None:
        path = self._path(start, _BEGUN)
        try:
            path.unlink(missing_ok=True)
            if record := self.read_begun(start, end):
                write_synced(path, pack(self.marker, BEGUN, record.event_id, record.body), 0o600)
        except OSError:
            path.unlink(missing_ok=True)
            return None
        return record

    def _is_unread(self, base: int) -> bool:
        return base > self._read_from and base >= self.cursor.confirmed

    def _write_without_surplus(self, base: int, surplus: Counter[str], under_way: set[bytes]) -> _Rewrite:
        path, rewrite, kept = self._path(base, _SEGMENT), _Rewrite(Counter(), Counter(), {}), []
        data = path.read_bytes()
        for record in reversed(list(read_records(path, self.marker, 0, len(data)))):
            owner = _owner(record)
            if rewrite.freed[owner] < surplus[owner] and not (record.state == BEGUN and record.event_id in under_way):
                rewrite.freed[owner] += record.end - record.start
                rewrite.dropped[owner] += record.state == FINISHED
                continue
            kept.append(record)
        content = bytearray()
        for record in reversed(kept):
            start = base + len(content)
            content += data[record.start : record.end]
            if record.state == BEGUN:
                rewrite.moves[base + record.start, base + record.end] = (start, base + len(content))
        if rewrite.freed:
            (self.folder / _DRAFT).unlink(missing_ok=True)
            write_synced(self.folder / _DRAFT, bytes(content), 0o600)
        return rewrite

    def _recover(self) -> None:
        self.cursor = SpoolCursor.read(self.folder / _CURSOR)
        self._cursor_file = os.open(self.folder / _CURSOR, os.O_WRONLY | os.O_CREAT, 0o600)
        for path in (*self._files(_BEGUN), *self._files(_SEGMENT)):
            base, size, is_whole = int(path.stem, 16), path.stat().st_size, False
            for record in read_records(path, self.marker, 0, size):
                self._replay(record, base)
                self._count(path, _owner(record), record.end - record.start)
                is_whole = record.state == BEGUN
            if path.suffix == _SEGMENT:
                self._bases.append(base)
                self.end = base + size
            elif is_whole:
                self._moved[base] = size
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            self.lost_by.update(msgspec.msgpack.decode((self.folder / _LOST_BY).read_bytes(), type=dict[str, int]))
        self._saved_losses = self.lost_by.total()

    def _replay(self, record: Record, base: int) -> None:
        if record.state == BEGUN:
            self.begun[record.event_id] = (base + record.start, base + record.end)
        elif record.state == FINISHED:
            self.begun.pop(record.event_id, None)
        # A torn record is no loss if it was BEGUN (the call was never sent), or if its call has a BEGUN record.
        is_loss = record.state == DAMAGED and record.body[0] not in (BEGUN, PART) and record.event_id not in self.begun
        if (record.state == FINISHED or is_loss) and base + record.start >= self.cursor.confirmed:
            self.waiting += 1

    def _start_segment(self) -> None:
        self.end_segment()
        if not self.folder.exists():
            self.claim()
        # A failed write may have left the last segment empty, and its name must not be used again.
        self.end += bool(self._bases) and self._bases[-1] == self.end
        self._head = os.open(self._path(self.end, _SEGMENT), os.O_WRONLY | os.O_CREAT, 0o600)
        self._bases = [*self._bases, self.end]
        self._head_held = self._held_in[self._path(self.end, _SEGMENT).name] = Counter()

    def _take_lock(self, folder: Path) -> None:
        self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _count(self, path: Path, owner: str, size: int) -> None:
        self._held_in[path.name][owner] += size
        self.held[owner] += size
        self.size += size

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob("[0-9a-f]" * 16 + suffix))

    def _path(self, position: int, suffix: str) -> Path:
        return self.folder / f"{position:016x}{suffix}"


def _owner(record: Record) -> str:
    try:
        if record.state == PART:
            return decode_part(record.body)[0]
        return "" if record.state == DAMAGED else owner_of(decode_event(record.body))
    except msgspec.DecodeError:
        return ""
