"""Keeps an agent's memory and its journal in step, within a bound."""

import math
from collections.abc import Sequence

import msgspec

from wake_gateway.brake.policy.flow import FlowRules
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.values.memory import Approved, Began, Called, Cut, Memory, Replied, Tied
from wake_gateway.brake.values.passages import Passage, Source
from wake_gateway.brake.values.storage.interface import JOURNAL_SECONDS, Row, Storage

MAX_JOURNAL_BYTES = 32 << 20
"""For each agent. At this size, the older half is forgotten."""
LOADED_SECONDS = JOURNAL_SECONDS - 86400
"""Less than a row lasts, so that a memory is rebuilt at most once a day for its age."""

_decode = msgspec.msgpack.Decoder(list[Passage | Called | Began | Replied | Tied | Approved | Cut]).decode


class Journal:
    """Reads and writes the journals of all agents. Its methods may block, and raise StateError."""

    def __init__(self, storage: Storage, window: float, flow: FlowRules) -> None:
        self._storage, self._window, self._flow = storage, window, flow

    def is_suspect(self, source: Source) -> bool:
        """Whether its text, once forgotten, could do harm by passing for the user's."""
        return source.is_message or any(map(self._flow.matters, (*source.origins, *source.alongside)))

    def is_current(self, memory: Memory, now: float) -> bool:
        """Whether `catch_up` has nothing to rebuild."""
        return memory.is_loaded and not _is_full(memory) and now - memory.oldest < JOURNAL_SECONDS

    def catch_up(self, agent: str, memory: Memory, now: float) -> None:
        if not self.is_current(memory, now):
            self.save(agent, memory, now)
            self._load(agent, memory, now)
        elif self._storage.is_shared:
            self._apply(memory, self._storage.rows(agent, memory.next_row))

    def save(self, agent: str, memory: Memory, now: float) -> None:
        while memory.unsaved:
            if self._storage.append(agent, Row(memory.next_row, msgspec.msgpack.encode(memory.unsaved), now)):
                memory.next_row, memory.unsaved = memory.next_row + 1, []
            else:
                self._apply(memory, self._storage.rows(agent, memory.next_row))

    def _load(self, agent: str, memory: Memory, now: float) -> None:
        rows = self._storage.rows(agent, 0)
        recent = [row for row in rows if now - row.written < LOADED_SECONDS]
        is_full, first, suspect, until = _is_full(memory), 0, set[bytes](), 0.0
        # Another gateway may have written rows that go before this one has read them.
        unseen_from = memory.next_row if is_full else math.inf
        while True:
            suspect.update(key for key, each in memory.passages.items() if self.is_suspect(each.source))
            until = max(until, memory.cut_until)
            memory.reset()
            if is_full:
                first = _middle(recent, first)
            self._apply(memory, recent[first:])
            if not (is_full := _is_full(memory)):
                break
        memory.oldest = recent[first].written if recent[first:] else now
        memory.next_row, memory.is_loaded = rows[-1].number + 1 if rows else 0, True
        if first:
            # A row that says so stays, for other gateways and for the numbering.
            if recent[first - 1].number >= unseen_from or not suspect <= memory.passages.keys():
                until = max(until, recent[first - 1].written + self._window)
            memory.note(Cut(until))
            self.save(agent, memory, now)
            self._storage.drop_rows(agent, recent[first - 1].number + 1)

    def _apply(self, memory: Memory, rows: Sequence[Row]) -> None:
        for row in rows:
            try:
                # What another key encrypted is as good as forgotten.
                entries = _decode(row.entries) if row.entries else [Cut(row.written + self._window)]
            except msgspec.DecodeError as error:
                raise StateError(f"the brake's state holds a damaged journal: {error}") from None
            for entry in entries:
                memory.apply(entry)
            memory.next_row = row.number + 1


def _is_full(memory: Memory) -> bool:
    return memory.must_shrink or memory.size >= MAX_JOURNAL_BYTES


def _middle(rows: Sequence[Row], first: int) -> int:
    """The first row of the newer half, by size, of those from `first`."""
    left = sum(len(row.entries) for row in rows[first:]) / 2
    while first < len(rows) and left > 0:
        first, left = first + 1, left - len(rows[first].entries)
    return first
