"""One round of mark and sweep: a file goes only when no unerased event needs it."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from threading import Event
from typing import Self

import msgspec

from wake_collector.durable import replace_durably
from wake_collector.erasure.needs import NeedsUnknown, Walk, entries_from, is_erasable, roots_of
from wake_collector.errors import WakeError
from wake_collector.log.errors import PayloadDamaged, PayloadsLocked
from wake_collector.log.interfaces import Storage
from wake_collector.log.reader import LogReader
from wake_collector.record.entry import Entry
from wake_collector.record.erasure import Erasures
from wake_collector.record.trust import Trust

FORMAT = 1
FOLDER_STEP_FILES, BUCKET_STEP_FILES = 4096, 128
"""How many files are deleted at a time, while senders wait."""


class Interrupted(WakeError):
    """The collector is stopping."""


class Bookmark(msgspec.Struct):
    """What earlier sweeps settled, so that the next need not read it again. Losing it costs only time."""

    version: int = FORMAT
    swept: int = 0
    """Every erasure event before this index has been carried out."""
    start: int = 0
    """No entry before this index has a payload that is yet to be erased."""
    root: bytes = b""
    """The log's root hash at `start`, since a bookmark is worthless in any other log."""
    kept: set[str] = set()
    """The files that entries before `start` need for good."""

    @classmethod
    def read(cls, path: Path, reader: LogReader) -> Self:
        checkpoint = reader.checkpoint()
        try:
            found = msgspec.json.decode(path.read_bytes(), type=cls)
        except (FileNotFoundError, ValueError):
            return cls()
        fits = found.version == FORMAT and max(found.start, found.swept) <= checkpoint.size
        return (
            found if fits and (not found.start or reader.tree(checkpoint).root_at(found.start) == found.root) else cls()
        )

    def save(self, path: Path) -> None:
        replace_durably(path, msgspec.json.encode(self))


class Sweep:
    """Chooses entries, and deletes the files that only they and erased entries need. Its methods block."""

    def __init__(self, storage: Storage, reader: LogReader, bookmark: Bookmark, stopping: Event) -> None:
        self.chosen: set[int] = set()
        self.unneeded: dict[str, int] = {}
        """The size of each file that may be deleted, as far as the log has been read."""
        self.deleted = self.deleted_bytes = self.too_old_inline = 0
        self.locked: list[str] = []
        self.bookmark = msgspec.structs.replace(bookmark, kept=set(bookmark.kept))
        """It holds once the chosen entries are erased and their files deleted."""
        self._storage, self._reader, self._stopping = storage, reader, stopping
        self._needed = Walk(reader, is_strict=True)
        self._marked = 0

    def choose(self, trust: Trust, wants: Callable[[int, Entry], bool], before: float, spare: Iterable[str]) -> None:
        """Of the files that no entry ever named, only those stored `before` that Unix time may go."""
        checkpoint, bookmark = self._reader.checkpoint(), self.bookmark
        self._erasures = Erasures(trust, bookmark.start)
        self._erasures.catch_up(self._reader, checkpoint)
        theirs, walk = set[str](), Walk(self._reader, is_strict=False)
        for index, entry in self._entries(bookmark.start):
            if index not in self._erasures and wants(index, entry) and is_erasable(entry):
                self.chosen.add(index)
                theirs.update(walk.files(roots_of(entry)))
            if index == bookmark.start and (index in self.chosen or index in self._erasures):
                bookmark.start += 1
            elif index == bookmark.start and not is_erasable(entry):
                self.too_old_inline += entry.payload is not None and wants(index, entry)
                bookmark.kept.update(self._files(index, entry))
                bookmark.start += 1
        bookmark.root = self._reader.tree(self._reader.checkpoint()).root_at(bookmark.start)
        staying = bookmark.kept.union(spare)
        for digest, size, modified in self._storage.payload_files():
            if (modified < before or digest in theirs) and digest not in staying:
                self.unneeded[digest] = size
        self._marked = bookmark.start
        self.mark()

    def mark(self) -> None:
        """Takes note of what the entries since the last call need."""
        for index, entry in self._entries(self._marked) if self.unneeded else ():
            if index not in self.chosen and index not in self._erasures:
                for digest in self._files(index, entry):
                    self.unneeded.pop(digest, None)
            self._marked = index + 1

    def delete_some(self) -> None:
        """Call it only once the erasure events are durable, and while nothing can be appended."""
        self.mark()
        step = FOLDER_STEP_FILES if self._storage.concurrency == 1 else BUCKET_STEP_FILES
        sizes = dict(self.unneeded.popitem() for _ in range(min(step, len(self.unneeded))))
        try:
            self._storage.delete_payloads(list(sizes))
        except PayloadsLocked as error:
            self.locked += error.digests
            sizes = {digest: sizes[digest] for digest in sizes.keys() - error.digests}
        self.deleted += len(sizes)
        self.deleted_bytes += sum(sizes.values())

    def _files(self, index: int, entry: Entry) -> list[str]:
        try:
            return list(self._needed.files(roots_of(entry)))
        except PayloadDamaged as error:
            raise NeedsUnknown(index, error) from None

    def _entries(self, start: int) -> Iterator[tuple[int, Entry]]:
        for found in entries_from(self._reader, self._reader.checkpoint(), start):
            if self._stopping.is_set():
                raise Interrupted("the collector is stopping")
            yield found
