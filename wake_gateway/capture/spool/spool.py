"""Keeps redacted events on disk until the collector has them. Use it from the gateway's loop alone."""

import asyncio
import contextlib
import errno
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import prometheus_client

from wake.schema import events
from wake.schema.events import Event
from wake_collector.record.parts import Upload
from wake_gateway.capture.spool.records import BEGUN, FINISHED, LOSS_REASONS, PART, SpoolError, decode_event, pack
from wake_gateway.capture.spool.shard import SHARD_NAME, SpoolShard
from wake_gateway.capture.spool.shares import Shares, owner_of

MAX_SEGMENT_BYTES = 8 << 20
MAX_EVENT_BYTES = 15 << 20
"""Even if JSON's escapes double it, an event fits one request to the collector."""
MAX_NAMED_AGENTS = 1000
"""How many agents get a gap event of their own at one time. The losses of any further agents share one event."""
ADOPTING_SHARE = 0.25
"""A gateway whose own backlog fills more of the spool than this adopts no shard yet, or it might run out of room."""
MAX_EVENTS_IN_MEMORY = 1000
"""How many `brake` events may wait in memory for room on the disk."""
SPOOL_FULL = "spool_full"
GATEWAY_DIED = "gateway_died"

_LOST = prometheus_client.Counter("wake_spool_lost_events", "Events that will never reach the log.", ["reason"])
_INTERRUPTED = prometheus_client.Counter(
    "wake_spool_interrupted_events", "Calls that were under way when a gateway died."
)
for _reason in (*LOSS_REASONS, GATEWAY_DIED):
    _LOST.labels(_reason)

_log = logging.getLogger("wake.spool")
_encode = msgspec.msgpack.Encoder().encode


class Spool:
    """The queue of events on disk. `begin` and `put` never raise, and what they wrote survives kill -9."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.own = SpoolShard.new(folder)
        self.adopted: list[SpoolShard] = []
        self.arrivals = 0
        self.lost = 0
        self._max_bytes = max_bytes
        self.shares = Shares(max_bytes, self._holdings)
        self.on_dropped: Callable[[str], None] = lambda agent: None
        """Called when some of an agent's records, which may be parts, were dropped to make room."""
        self._has_sent = False
        self._segment_bytes = min(MAX_SEGMENT_BYTES, max_bytes // 8)
        self._adopted_bytes = 0
        self._unsaved: set[bytes] = set()
        self._in_memory: dict[bytes, Event] = {}
        self._unadoptable: set[Path] = set()
        try:
            self.own.claim()
        except OSError as error:
            if _reason_for(error) != "disk_full":
                raise SpoolError(f"can't keep a spool in {folder}: {error.strerror}") from None

    @property
    def waiting(self) -> int:
        return self.own.waiting + len(self._in_memory) + sum(shard.waiting + len(shard.begun) for shard in self.adopted)

    @property
    def size(self) -> int:
        return self.own.size + self._adopted_bytes

    def begin(self, event: Event) -> None:
        """Call it before a call goes upstream. If the gateway dies first, this is the event that the log gets."""
        own, key = self.own, _key(event)
        start = own.end
        if self._write(BEGUN, key, event, is_finishing=False) is None:
            own.begun[key] = (start, own.end)
        elif key not in own.begun:
            self._note_unsaved(key)

    def put(self, event: Event) -> None:
        key = _key(event)
        was_begun = self.own.begun.pop(key, None)
        reason = self._write(FINISHED, key, event, is_finishing=was_begun is not None)
        if reason and reason != "unloggable" and event.attributes.get(events.KIND) == events.BRAKE:
            # If a lift were lost, later calls would seem to pass a halt. Agents can't cause these events.
            reason = self._write_past_limits(event)
            if reason in ("disk_full", "disk_error") and len(self._in_memory) < MAX_EVENTS_IN_MEMORY:
                self._in_memory[key] = event
                self._note_unsaved(key)
                return
        if reason:
            self.lose(reason, 1, owner_of(event))
        if self._unsaved:
            self._forget_unsaved(key)

    def put_part(self, part: Upload, owner: str) -> bool:
        """Whether it was kept."""
        record = pack(self.own.marker, PART, b"", _encode((owner, part)))
        return self._append(record, owner, is_finishing=False) is None

    def lose(self, reason: str, count: int, owner: str = "") -> None:
        cursor, lost_by = self.own.cursor, self.own.lost_by
        if owner and reason == SPOOL_FULL and (owner in lost_by or len(lost_by) < MAX_NAMED_AGENTS):
            lost_by[owner] += count
        if not cursor.lost:
            _log.warning("Events are being lost (%s). Calls go on, and the log will show the gap", reason)
        self._count(reason, count)
        cursor.lost[reason] = cursor.lost.get(reason, 0) + count
        self._stamp_loss()

    def confirm(self, shard: SpoolShard, end: int, count: int) -> None:
        """Notes that the collector has the shard's events up to position `end`, of which `count` are new."""
        self._has_sent |= end > shard.cursor.confirmed
        shard.cursor.confirmed = end
        shard.waiting -= count
        if end >= shard.end:
            missing, shard.waiting = shard.waiting, 0
            if missing > 0:
                # The open segment may have been deleted, and anything more written to it would be lost too.
                shard.end_segment()
                self.lose("damaged", missing)
        shard.save_cursor()

    async def adopt(self) -> None:
        """Adopts the shards of gateways that have died, so that their events are sent."""
        known = {shard.folder for shard in (self.own, *self.adopted)}
        for folder in sorted(set(self.folder.glob(SHARD_NAME)) - known):
            if self.own.size > self._max_bytes * ADOPTING_SHARE:
                break
            try:
                if shard := await asyncio.to_thread(SpoolShard.adopt, folder):
                    self.adopted.append(shard)
                    self.confirm(shard, shard.cursor.confirmed, 0)
            except (OSError, SpoolError) as error:
                if folder not in self._unadoptable:
                    _log.error("Events wait in a spool that this gateway can't send: %s", error)
                self._unadoptable.add(folder)
        self._recount_adopted()

    async def tidy(self, *, is_routine: bool = False) -> None:
        """Frees space, turns losses into gap events, syncs, and deletes adopted shards that have been sent."""
        for key, event in list(self._in_memory.items()):
            if self._write_past_limits(event):
                break
            del self._in_memory[key]
            self._forget_unsaved(key)
        for shard in list(self.adopted):
            if dropped := await shard.tidy():
                self.lose("disk_full", len(dropped))
            self._recount_adopted()
            if shard.cursor.confirmed >= shard.end:
                await self._retire(shard)
        # In an outage, a gap event for each second of a flood would itself fill the spool.
        if self.own.cursor.lost and (self._has_sent or self.size < self.shares.common_bytes // 2):
            self._put_gaps(self.own, self.own.cursor.lost)
        self._has_sent = False
        for key in await self.own.tidy(is_routine=is_routine and self.size < self.shares.common_bytes // 16):
            self._note_unsaved(key)
        try:
            await self._drop_surplus(Counter(self.shares.surplus(self.size)))
        finally:
            self.shares.start_round(self.size)
            self.own.save_lost_by()

    def close(self) -> None:
        own = self.own
        if not (own.waiting or own.begun or own.cursor.lost or own.cursor.unsaved):
            own.remove()
        else:
            own.save_lost_by()
        for shard in (own, *self.adopted):
            shard.close()

    def _holdings(self) -> Counter[str]:
        return sum((shard.held for shard in self.adopted), +self.own.held)

    async def _drop_surplus(self, surplus: Counter[str]) -> None:
        """Drops the newest events of agents that hold more than their share. The oldest show how a flood began."""
        for shard in (self.own, *reversed(self.adopted)) if surplus else ():
            for base in shard.unread_segments():
                # Skip a segment that a full disk can't rewrite, or that is missing (`confirm` counts its loss).
                with contextlib.suppress(OSError):
                    await shard.drop_surplus(base, surplus, self._note_dropped)
                self._recount_adopted()

    def _note_dropped(self, owner: str, count: int) -> None:
        self.on_dropped(owner)
        if count:
            self.lose(SPOOL_FULL, count, owner)

    def _write_past_limits(self, *batch: Event) -> str | None:
        """Writes all of the events or none, ignoring the spool's limits. Returns the reason for a failure."""
        own = self.own
        try:
            records = b"".join(pack(own.marker, FINISHED, _key(event), _body(event)) for event in batch)
            own.append(records, self._segment_bytes, owner_of(batch[0]))
        except OSError as error:
            return _reason_for(error)
        own.waiting += len(batch)
        self.arrivals += len(batch)
        return None

    def _write(self, state: int, key: bytes, event: Event, *, is_finishing: bool) -> str | None:
        """Writes one record if it fits its agent's share. Returns the reason for a failure."""
        try:
            record = pack(self.own.marker, state, key, _body(event))
        except Exception:
            _log.exception("An event can't be encoded")
            return "unloggable"
        if len(record) > MAX_EVENT_BYTES:
            return "unloggable"
        if (reason := self._append(record, owner_of(event), is_finishing=is_finishing)) is None and state == FINISHED:
            self.own.waiting += 1
            self.arrivals += 1
        return reason

    def _append(self, record: bytes, owner: str, *, is_finishing: bool) -> str | None:
        own = self.own
        if not self.shares.admits(owner, len(record), own.size + self._adopted_bytes, is_finishing=is_finishing):
            return SPOOL_FULL
        try:
            own.append(record, self._segment_bytes, owner)
        except OSError as error:
            return _reason_for(error)
        return None

    async def _retire(self, shard: SpoolShard) -> None:
        """Records a dead gateway's unfinished calls and losses, then deletes its shard. It is safe to repeat."""
        for key, (start, end) in list(shard.begun.items()):
            if record := await asyncio.to_thread(shard.read_begun, start, end):
                event = decode_event(record.body)
                event.attributes[events.CALL_INTERRUPTED] = True
                if self._write_past_limits(event):
                    return
                _INTERRUPTED.inc()
            else:
                self.lose("damaged", 1)
            del shard.begun[key]
        losses = shard.cursor.lost | ({GATEWAY_DIED: shard.cursor.unsaved} if shard.cursor.unsaved else {})
        if self._put_gaps(shard, losses):
            for reason, count in losses.items():
                self._count(reason, count)
            for key in await self.own.tidy():
                self._note_unsaved(key)
            self.adopted.remove(shard)
            self._recount_adopted()
            await asyncio.to_thread(shard.remove)

    def _put_gaps(self, shard: SpoolShard, losses: dict[str, int]) -> bool:
        cursor = shard.cursor
        for reason, count in list(losses.items()):
            named = shard.lost_by if reason == SPOOL_FULL else Counter()
            counts = named + Counter({"": count - named.total()})
            if counts and self._write_past_limits(*(_gap(shard, reason, *each) for each in counts.items())):
                return False
            named.clear()
            cursor.lost.pop(reason, None)
            cursor.unsaved *= reason != GATEWAY_DIED
            shard.save_cursor()
        shard.save_lost_by()
        cursor.gaps += 1
        cursor.first_loss_ns *= cursor.unsaved > 0
        shard.save_cursor()
        return True

    def _note_unsaved(self, key: bytes) -> None:
        self._unsaved.add(key)
        self.own.cursor.unsaved = len(self._unsaved)
        self._stamp_loss()

    def _forget_unsaved(self, key: bytes) -> None:
        if key in self._unsaved:
            self._unsaved.remove(key)
            cursor = self.own.cursor
            cursor.unsaved = len(self._unsaved)
            cursor.first_loss_ns *= bool(cursor.unsaved or cursor.lost)
            self.own.save_cursor()

    def _stamp_loss(self) -> None:
        cursor = self.own.cursor
        cursor.last_loss_ns = time.time_ns()
        cursor.first_loss_ns = cursor.first_loss_ns or cursor.last_loss_ns
        self.own.save_cursor()

    def _count(self, reason: str, count: int) -> None:
        self.lost += count
        _LOST.labels(reason).inc(count)

    def _recount_adopted(self) -> None:
        self._adopted_bytes = sum(shard.size for shard in self.adopted)


def _key(event: Event) -> bytes:
    return str(event.attributes.get(events.EVENT_ID, "")).encode(errors="replace")


def _reason_for(error: OSError) -> str:
    return "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "disk_error"


def _body(event: Event) -> bytes:
    try:
        return _encode(event)
    except (UnicodeEncodeError, OverflowError):
        # Callers and upstreams choose some values, and must not keep a call out of the log with an odd one.
        attributes = {key: _encodable(value) for key, value in event.attributes.items()}
        return _encode(msgspec.structs.replace(event, name=_encodable(event.name), attributes=attributes))


def _encodable(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_encodable(item) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _gap(shard: SpoolShard, reason: str, owner: str, count: int) -> Event:
    """The same cursor gives the same event, so that a gap which is written again after a crash is logged once."""
    cursor = shard.cursor
    seed = sha256(f"{shard.folder.name} {cursor.gaps} {cursor.last_loss_ns} {reason}{owner}".encode()).digest()
    attributes = {
        events.EVENT_ID: str(uuid.UUID(bytes=seed[:16], version=4)),
        events.KIND: events.GAP,
        events.CAPTURE: events.BY_PROXY,
        events.GAP_EVENTS: count,
        events.GAP_REASON: reason,
    } | ({events.AGENT: owner} if owner else {})
    return Event(events.GAP, seed[16:].hex(), seed[:8].hex(), cursor.first_loss_ns, cursor.last_loss_ns, attributes)
