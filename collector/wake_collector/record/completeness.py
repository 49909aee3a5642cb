"""Checks that every file of a payload is in the log and intact, without reading a part that was checked before."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from wake_collector.log.errors import PayloadDamaged
from wake_collector.log.reader import LogReader
from wake_collector.record.parts import MAX_DEPTH, NestedTooDeep, PartsError, Reference, Upload, check_extent, pieces_of

MAX_REMEMBERED_FILES = 200_000
"""About 60 MB."""

type Fault = PayloadDamaged | PartsError


class StoredPayload(msgspec.Struct, frozen=True, gc=False):
    """A payload to check. `size` is its whole size if it is a list, and `listed` that list if it is at hand."""

    digest: str
    size: int | None = None
    listed: bytes | None = None


class Outcome(NamedTuple):
    """The first fault of each payload, or None, and the digest of every file that is absent or changed."""

    faults: list[Fault | None]
    lacking: list[str]


class _Extent(msgspec.Struct, frozen=True, gc=False):
    """What a file expands to: its bytes, the steps that `assemble` takes over it, and how deep its lists nest."""

    size: int
    steps: int = 1
    depth: int = 0


class _List(msgspec.Struct, frozen=True, gc=False):
    """A list that has been read. `own` counts its strings, and not yet what it names."""

    own: _Extent
    references: list[Reference]


type _Found = dict[Reference, _Extent | _List | Fault]


class CompletenessChecker:
    """Checks payloads, for one thread at a time. It remembers the files that are complete, so drop it when any go."""

    def __init__(self, reader: LogReader, max_remembered: int = MAX_REMEMBERED_FILES) -> None:
        self.files_read = 0
        self._reader = reader
        self._complete = OrderedDict[Reference, _Extent]()
        self._max_remembered = max_remembered

    def check(self, payloads: Sequence[StoredPayload]) -> Outcome:
        tops = [_top(each) for each in payloads]
        found: _Found = {}
        level = [named for top in tops if isinstance(top, _List) for named in top.references]
        level += [top for top in tops if isinstance(top, Reference)]
        for _ in range(MAX_DEPTH + 1):
            if not (lists := self._fetch(level, found)):
                break
            level = [named for each in lists for named in each.references]
        lacking = _damaged(found)
        return Outcome([self._fault(top, each.size, found) for top, each in zip(tops, payloads, strict=True)], lacking)

    def learn(self, stored: Iterable[Upload]) -> None:
        """Spares `check` the reading of files that were just made durable."""
        for upload in stored:
            reference = upload.reference
            file = _parsed(reference, upload.data or b"")
            if isinstance(file, _Extent):
                self._remember(reference, file)
            elif isinstance(file, _List) and all(each in self._complete for each in file.references):
                self._remember(reference, _joined(file.own, [self._complete[each] for each in file.references]))

    def lacking(self, asked: Sequence[Reference]) -> list[str]:
        """Those that are absent or changed. It doesn't look beneath a list."""
        found: _Found = {}
        self._fetch(asked, found)
        return _damaged(found)

    def _fetch(self, references: Iterable[Reference], found: _Found) -> list[_List]:
        """Adds them to `found`, and gives the lists that it had to read."""
        unread = []
        for reference in dict.fromkeys(references):
            if reference in found:
                continue
            if (extent := self._complete.get(reference)) is None:
                unread.append(reference)
            else:
                self._complete.move_to_end(reference)
                found[reference] = extent
        if (threads := min(self._reader.concurrency, len(unread))) > 1:
            with ThreadPoolExecutor(threads, "log-read") as pool:
                files = list(pool.map(self._read, unread))
        else:
            files = list(map(self._read, unread))
        for reference, file in zip(unread, files, strict=True):
            found[reference] = file
            self.files_read += not isinstance(file, PayloadDamaged)
            if isinstance(file, _Extent):
                self._remember(reference, file)
        return [file for file in files if isinstance(file, _List)]

    def _read(self, reference: Reference) -> _Extent | _List | Fault:
        try:
            return _parsed(reference, self._reader.payload(reference.digest))
        except PayloadDamaged as damage:
            return damage.with_traceback(None)

    def _fault(self, top: Reference | _Extent | _List | PartsError, size: int | None, found: _Found) -> Fault | None:
        try:
            if not isinstance(extent := self._measure(top, found, MAX_DEPTH), _Extent):
                return extent
            if size is not None:
                check_extent(size, extent.size, extent.steps, extent.depth)
        except PartsError as error:
            return error
        return None

    def _measure(self, piece: Reference | _Extent | _List | Fault, found: _Found, depth: int) -> _Extent | Fault:
        file = found.get(piece) if isinstance(piece, Reference) else piece
        if file is None or (isinstance(file, _List) and not depth):
            raise NestedTooDeep
        if not isinstance(file, _List):
            return file
        named = [self._measure(each, found, depth - 1) for each in file.references]
        extents = [each for each in named if isinstance(each, _Extent)]
        whole = next((each for each in named if not isinstance(each, _Extent)), None) or _joined(file.own, extents)
        if isinstance(piece, Reference):
            found[piece] = whole
            if isinstance(whole, _Extent):
                self._remember(piece, whole)
        return whole

    def _remember(self, reference: Reference, extent: _Extent) -> None:
        self._complete[reference] = extent
        if len(self._complete) > self._max_remembered:
            self._complete.popitem(last=False)


def _top(payload: StoredPayload) -> Reference | _Extent | _List | PartsError:
    """A list that is at hand may never become a file, so no other list can count on it."""
    reference = Reference(part=payload.digest) if payload.size is None else Reference(list=payload.digest)
    return reference if payload.listed is None else _parsed(reference, payload.listed)


def _damaged(found: _Found) -> list[str]:
    return [each.digest for each in found.values() if isinstance(each, PayloadDamaged)]


def _parsed(reference: Reference, content: bytes) -> _Extent | _List | PartsError:
    if reference.list is None:
        return _Extent(len(content))
    try:
        pieces = pieces_of(content)
    except PartsError as error:
        return error
    sizes = [len(piece.encode()) for piece in pieces if isinstance(piece, str)]
    return _List(_Extent(sum(sizes), 1 + len(sizes)), [piece for piece in pieces if isinstance(piece, Reference)])


def _joined(own: _Extent, named: list[_Extent]) -> _Extent:
    return _Extent(
        own.size + sum(each.size for each in named),
        own.steps + sum(each.steps for each in named),
        1 + max((each.depth for each in named), default=0),
    )
