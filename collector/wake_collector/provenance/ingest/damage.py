"""Proves that indexed entries, and their payloads, are still in the log as they were."""

from collections.abc import Container, Iterable, Iterator
from itertools import groupby

import msgspec

from wake_collector.log.checkpoint import Checkpoint
from wake_collector.log.errors import LogDamaged
from wake_collector.log.reader import LogReader
from wake_collector.log.tiles import WIDTH
from wake_collector.provenance.ingest.entries import UNREADABLE_PAYLOAD, read_entry
from wake_collector.record.entry import Entry
from wake_collector.record.parts import MAX_DEPTH, NestedTooDeep, Reference, references_in
from wake_collector.record.payloads import PayloadReader


class Damage(msgspec.Struct, frozen=True):
    """A file of the log that is changed or missing. `index` is the first entry that it affects, or else -1."""

    message: str
    index: int = -1
    is_payload: bool = False


def find_damage(
    reader: LogReader, checkpoint: Checkpoint, indexes: Iterable[int], erased: Container[int]
) -> Iterator[Damage]:
    """Hashes these entries, given in rising order, with their tiles and payloads. Indexing checked their signatures."""
    told, files = set(), _Files(reader)
    for number, group in groupby(indexes, lambda index: index // WIDTH):
        wanted = list(group)
        try:
            entries = reader.tree(checkpoint).bundle(number)
        except LogDamaged as error:
            # A bad tile is met again under each bundle that it covers.
            if str(error) not in told:
                told.add(str(error))
                yield Damage(str(error), wanted[0] if error.index is None else error.index)
            continue
        for index in wanted:
            if index not in erased and (fault := files.fault_of(read_entry(entries[index % WIDTH])[0])):
                yield Damage(fault, index, is_payload=True)


class _Files:
    """Hashes each part once, however many payloads name it."""

    def __init__(self, reader: LogReader) -> None:
        self._reader, self._payloads = reader, PayloadReader(reader)
        self._faults: dict[Reference, str | None] = {}

    def fault_of(self, entry: Entry) -> str | None:
        try:
            stored = self._payloads.stored(entry)
            return self._fault_beneath(stored, MAX_DEPTH) if stored and entry.is_in_parts else None
        except UNREADABLE_PAYLOAD as error:
            return str(error)

    def _fault_beneath(self, listed: bytes, depth: int) -> str | None:
        if not depth:
            raise NestedTooDeep
        for reference in references_in(listed):
            if reference not in self._faults:
                try:
                    content = self._reader.payload(reference.digest)
                    self._faults[reference] = self._fault_beneath(content, depth - 1) if reference.list else None
                except LogDamaged as error:
                    self._faults[reference] = str(error)
            if fault := self._faults[reference]:
                return fault
        return None
