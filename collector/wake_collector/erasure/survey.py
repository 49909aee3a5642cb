"""Works out what an erasure would remove and what it would leave. It only reads the log."""

from collections.abc import Iterable
from functools import cache

import msgspec

from wake.schema import events
from wake_collector.content.text import string
from wake_collector.erasure.needs import NeedsUnknown, Walk, entries_from, is_erasable, roots_of
from wake_collector.erasure.search import TextSearch
from wake_collector.erasure.selection import Selection
from wake_collector.log.errors import PayloadDamaged
from wake_collector.log.interfaces import Storage
from wake_collector.log.reader import LogReader
from wake_collector.progress import Progress
from wake_collector.record.entry import Entry
from wake_collector.record.erasure import Erasures
from wake_collector.record.parts import Reference, references_in
from wake_collector.record.trust import Trust

INLINE, BRAKE, ATTRIBUTES = "inline", "brake", "attributes"
READING = "Reading the log"


class Found(msgspec.Struct, frozen=True, gc=False):
    """An event that was selected."""

    index: int
    id: str
    kind: str
    agent: str
    received_ns: int


class Plan(msgspec.Struct):
    """The outcome of a survey."""

    size: int
    """How far it read the log."""
    events: list[Found] = []
    already_erased: int = 0
    unerasable: dict[str, list[int]] = {}
    """The indexes of the selected events whose text must stay, by INLINE, BRAKE or ATTRIBUTES."""
    files: dict[str, int] = {}
    """The size of each file that no other event needs."""
    orphans: set[str] = set()
    """Those of `files` that are not the selected events'."""
    shared_files: int = 0
    sharers: list[int] = []
    """The indexes of the other events that need the `shared_files`."""
    approvals: set[str] = set()
    """The ids of the requests for approval that the named events opened."""


class Survey:
    """Applies one selection to a log."""

    def __init__(self, storage: Storage, reader: LogReader, trust: Trust, selection: Selection) -> None:
        self._storage, self._reader, self._trust, self._selection = storage, reader, trust, selection
        self._search = TextSearch(selection.text, self.read) if selection.text else None

    def read(self, digest: str) -> bytes | None:
        try:
            return self._reader.payload(digest)
        except PayloadDamaged as error:
            # A file that was changed may still hold the text.
            return self._storage.read(error.file or "", 1 << 30)

    def plan(self, progress: Progress) -> Plan:
        # Files are listed first, so that those of an event which is logged meanwhile don't look like orphans.
        files = {each.digest: each.size for each in self._storage.payload_files()}
        plan, chosen, others, erasures = self._select(0, progress)
        theirs = set(Walk(self._reader, is_strict=False).files(chosen)) & files.keys()

        @cache
        def shares(listed: str) -> bool:
            return any([need(each) for each in references_in(self._reader.payload(listed))])  # noqa: C419

        def need(reference: Reference) -> bool:
            """Marks the files, and says whether any is the selected events' too."""
            files.pop(reference.digest, None)
            return (reference.list is not None and shares(reference.list)) or reference.digest in theirs

        for index, root in others:
            try:
                if need(root) and plan.sharers[-1:] != [index]:
                    plan.sharers.append(index)
            except PayloadDamaged as error:
                erasures.catch_up(self._reader)
                if index not in erasures:
                    raise NeedsUnknown(index, error) from None
        plan.files, plan.orphans, plan.shared_files = files, files.keys() - theirs, len(theirs - files.keys())
        return plan

    def since(self, size: int) -> Plan:
        """The selected events from index `size` on, without their files."""
        return self._select(size, lambda *_: None)[0]

    def files_under(self, roots: Iterable[Reference]) -> set[str]:
        return set(Walk(self._reader, is_strict=False).files(roots))

    def _select(
        self, start: int, progress: Progress
    ) -> tuple[Plan, list[Reference], list[tuple[int, Reference]], Erasures]:
        """Also gives the files that the selected events name, and those that each other unerased event names."""
        checkpoint, erasures = self._reader.checkpoint(), Erasures(self._trust, start)
        erasures.catch_up(self._reader, checkpoint)
        plan, chosen, others = Plan(checkpoint.size), list[Reference](), list[tuple[int, Reference]]()
        for index, entry in entries_from(self._reader, checkpoint, start):
            progress(READING, index + 1, checkpoint.size)
            attributes = entry.attributes
            if self._search and self._search.is_in_values(attributes):
                plan.unerasable.setdefault(ATTRIBUTES, []).append(index)
            is_named = index in self._selection.indexes or self._selection.names(attributes)
            if is_named and (cause := string(attributes.get(events.HALT_ID))).startswith("approval:"):
                plan.approvals.add(cause.removeprefix("approval:"))
            if index in erasures:
                plan.already_erased += is_named
                continue
            is_selected = is_named or self._holds_text(entry)
            if is_selected and is_erasable(entry):
                id, kind, agent = (string(attributes.get(key)) for key in (events.EVENT_ID, events.KIND, events.AGENT))
                plan.events.append(Found(index, id, kind, agent, entry.received_ns))
                chosen += roots_of(entry)
                continue
            roots = roots_of(entry)
            others += ((index, root) for root in roots)
            if is_selected and (roots or entry.payload is not None):
                plan.unerasable.setdefault(BRAKE if entry.payload is None else INLINE, []).append(index)
        return plan, chosen, others, erasures

    def _holds_text(self, entry: Entry) -> bool:
        if self._search is None:
            return False
        if entry.payload is not None:
            return self._search.is_in_payload(entry.payload, is_list=entry.is_in_parts)
        return any(map(self._search.is_in_file, roots_of(entry)))
