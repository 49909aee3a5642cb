"""Makes changes to the brake durable, and sees that each becomes a `brake` event, even across a crash."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from wake import events
from wake.events import Event
from wake_collector.record.redaction import redact
from wake_gateway.brake import metrics
from wake_gateway.brake.database import StateError
from wake_gateway.brake.orders import Halt, Order
from wake_gateway.brake.replica import Replica
from wake_gateway.brake.store import Change

ORPHANED_SECONDS = 180
"""Longer than any replica waits for confirmation before it records its own event."""


def brake_event(action: str, operator: str, details: Mapping[str, Any], subject: str | None = None) -> Event:
    payload = redact(json.dumps(msgspec.to_builtins(details)).encode())
    attributes: dict[str, Any] = {
        events.EVENT_ID: events.new_event_id(),
        events.KIND: events.BRAKE,
        events.CAPTURE: events.BY_PROXY,
        events.BRAKE_ACTION: action,
        events.OPERATOR: operator,
    }
    if subject:
        attributes[events.BRAKE_ID] = subject
    if payload.kinds:
        attributes[events.PAYLOAD_REDACTED] = list(payload.kinds)
    now = time.time_ns()
    return Event(f"brake {action}", events.new_trace_id(), events.new_span_id(), now, now, attributes, payload.text)


def change_for(event: Event, remove: str | None = None, put: Order | None = None, clears: bool = False) -> Change:
    return Change(event.attributes[events.EVENT_ID], msgspec.msgpack.encode(event), remove, put, clears)


class Journal:
    def __init__(self, replica: Replica, record: Callable[[Event], None]) -> None:
        self._replica = replica
        self._store = replica.store
        self._record = record
        self._awaited: set[str] = set()
        self._clearing: set[asyncio.Future[None]] = set()
        self.saving_halts = asyncio.Lock()

    async def commit(self, change: Change) -> int:
        """Stores the change, wakes the other replicas and enforces it here. Gives its version. Call `close` next."""
        self._awaited.add(change.event_id)
        try:
            head = await self._store.urgently(self._store.change, change)
        except BaseException:
            self._awaited.discard(change.event_id)
            raise
        await self._replica.catch_up(head)
        return head.version

    def close(self, event: Event, in_force_ns: int, outcome: Mapping[str, Any]) -> None:
        """Records the event of a change, with what came of it."""
        event.end_ns = max(event.start_ns, in_force_ns)
        event.payload = json.dumps(json.loads(event.payload or b"{}") | outcome).encode()
        metrics.CHANGES.labels(event.attributes[events.BRAKE_ACTION]).inc()
        self._record(event)
        event_id = event.attributes[events.EVENT_ID]
        if event_id in self._awaited:
            clearing = self._store.urgently(self._clear, event_id)
            self._clearing.add(clearing)
            clearing.add_done_callback(self._clearing.discard)
            clearing.add_done_callback(lambda _: self._awaited.discard(event_id))

    async def settle(self) -> None:
        """Waits until the store knows of each event that `close` recorded."""
        await asyncio.gather(*self._clearing)

    async def recover(self) -> None:
        """Records the changes of a gateway that died before it could."""
        before = time.time() - (ORPHANED_SECONDS if self._store.shared else 0)
        awaited = set(self._awaited)
        for event_id, stored in await self._store.urgently(self._store.unlogged, before):
            if event_id not in awaited and event_id not in self._awaited:
                event = msgspec.msgpack.decode(stored, type=Event)
                # Nobody saw when it took hold, but every replica has it by now or has lost its lease.
                event.end_ns = max(event.start_ns, time.time_ns())
                self._record(event)
                await self._store.urgently(self._store.logged, event_id)

    def hold(self, halt: Halt) -> None:
        """Enforces a halt that the store would not take, until it does."""
        self._replica.unsaved[halt.id] = halt
        self._replica.rebuild()

    def release(self, halt_id: str) -> None:
        del self._replica.unsaved[halt_id]
        self._replica.rebuild()

    async def save_halts(self) -> None:
        async with self.saving_halts:
            for halt in list(self._replica.unsaved.values()):
                event = brake_event("halt", halt.operator, msgspec.to_builtins(halt), halt.id)
                version = await self.commit(change_for(event, put=halt))
                self.close(event, time.time_ns(), {"stored": True, "confirmed": False})
                if self._replica.head.version >= version:
                    self.release(halt.id)

    def _clear(self, event_id: str) -> None:
        # If this fails, `recover` records the event again, and the collector logs it once.
        with suppress(StateError):
            self._store.logged(event_id)
