"""Keeps redacted events on disk until the collector has them. Use it from the gateway's loop alone."""

import asyncio
import errno
import logging
import time
import uuid
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import Counter

from wake import events
from wake.events import Event
from wake_gateway.capture.spool_part import PART_NAME, Part
from wake_gateway.capture.spool_records import BEGUN, FINISHED, LOSS_REASONS, SpoolError, pack

MAX_SEGMENT_BYTES = 8 << 20
MAX_EVENT_BYTES = 15 << 20
"""Even if JSON's escapes double it, an event fits one request to the collector."""
OPEN_SHARE = 0.9
"""New calls may fill this much of the spool. The rest is for finishing those that have begun."""
MAX_HELD_EVENTS = 1000
"""Changes to the brake that wait in memory for room on the disk."""
GATEWAY_DIED = "gateway_died"

_LOST = Counter("wake_spool_lost_events", "Events that will never reach the log.", ["reason"])
_INTERRUPTED = Counter("wake_spool_interrupted_events", "Calls that were under way when a gateway died.")
for _reason in (*LOSS_REASONS, GATEWAY_DIED):
    _LOST.labels(_reason)

_log = logging.getLogger("wake.spool")
_encode = msgspec.msgpack.Encoder().encode
decode_event = msgspec.msgpack.Decoder(Event).decode


class Spool:
    """`begin` and `put` never raise, and what they have returned from survives kill -9."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.own = Part.new(folder)
        self.adopted: list[Part] = []
        self.arrivals = 0
        self.lost = 0
        self._max_bytes = max_bytes
        self._open_bytes = int(max_bytes * OPEN_SHARE)
        self._segment_bytes = min(MAX_SEGMENT_BYTES, max_bytes // 8)
        self._adopted_bytes = 0
        self._unsaved: set[bytes] = set()
        self._held: dict[bytes, Event] = {}
        self._refused: set[Path] = set()
        try:
            self.own.claim()
        except OSError as error:
            if _reason_for(error) != "disk_full":
                raise SpoolError(f"can't keep a spool in {folder}: {error.strerror}") from None

    @property
    def waiting(self) -> int:
        return self.own.waiting + len(self._held) + sum(part.waiting + len(part.begun) for part in self.adopted)

    @property
    def size(self) -> int:
        return self.own.size + self._adopted_bytes

    def begin(self, event: Event) -> None:
        """Call it before a call goes upstream. If the gateway dies first, this is the event that the log gets."""
        own, key = self.own, _key(event)
        start = own.end
        if self._write(BEGUN, key, event, self._open_bytes) is None:
            own.begun[key] = (start, own.end)
        elif key not in own.begun:
            self._note_unsaved(key)

    def put(self, event: Event) -> None:
        key = _key(event)
        was_begun = self.own.begun.pop(key, None)
        reason = self._write(FINISHED, key, event, self._max_bytes if was_begun else self._open_bytes)
        if reason and event.attributes.get(events.KIND) == events.BRAKE:
            # Without one lift, the log would show every later call as passing a halt. Only operators make these.
            reason = self._write(FINISHED, key, event, None)
            if reason in ("disk_full", "disk_error") and len(self._held) < MAX_HELD_EVENTS:
                self._held[key] = event
                self._note_unsaved(key)
                return
        if reason:
            self.lose(reason, 1)
        if self._unsaved:
            self._forget_unsaved(key)

    def lose(self, reason: str, count: int) -> None:
        tally = self.own.tally
        if not tally.lost:
            _log.warning("Events are being lost (%s). Calls go on, and the log will show the gap", reason)
        self._count(reason, count)
        tally.lost[reason] = tally.lost.get(reason, 0) + count
        self._stamp_loss()

    def confirm(self, part: Part, end: int, count: int) -> None:
        """The collector has the part's events up to position `end`, `count` of them newly."""
        part.tally.confirmed = end
        part.waiting -= count
        if end >= part.end:
            missing, part.waiting = part.waiting, 0
            if missing > 0:
                # Its file may be gone, and with it anything more that is written there.
                part.end_segment()
                self.lose("damaged", missing)
        part.save_tally()

    async def adopt(self) -> None:
        """Takes on the parts of gateways that have died."""
        known = {part.folder for part in (self.own, *self.adopted)}
        for folder in sorted(set(self.folder.glob(PART_NAME)) - known):
            try:
                if part := await asyncio.to_thread(Part.adopt, folder):
                    self.adopted.append(part)
                    self.confirm(part, part.tally.confirmed, 0)
            except (OSError, SpoolError) as error:
                if folder not in self._refused:
                    _log.error("Events wait in a spool that this gateway can't send: %s", error)
                self._refused.add(folder)
        self._measure()

    async def tidy(self) -> None:
        """Frees space, turns losses into gap events, syncs, and winds up adopted parts that have been sent."""
        for key, event in list(self._held.items()):
            if self._write(FINISHED, key, event, None):
                break
            del self._held[key]
            self._forget_unsaved(key)
        for part in list(self.adopted):
            if dropped := await part.tidy():
                self.lose("disk_full", len(dropped))
            self._measure()
            if part.tally.confirmed >= part.end:
                await self._wind_up(part)
        if self.own.tally.lost and self.size < self._open_bytes:
            self._put_gaps(self.own, self.own.tally.lost)
        for key in await self.own.tidy():
            self._note_unsaved(key)

    def close(self) -> None:
        own = self.own
        if not (own.waiting or own.begun or own.tally.lost or own.tally.unsaved):
            own.remove()
        for part in (own, *self.adopted):
            part.close()

    def _write(self, state: int, key: bytes, event: Event, limit: int | None) -> str | None:
        """Why the record could not be kept, else None."""
        own = self.own
        try:
            record = pack(own.marker, state, key, _body(event))
            if len(record) > MAX_EVENT_BYTES:
                return "unloggable"
            if limit is not None and own.size + self._adopted_bytes + len(record) > limit:
                return "spool_full"
            own.append(record, self._segment_bytes)
        except OSError as error:
            return _reason_for(error)
        except Exception:
            _log.exception("An event can't be encoded")
            return "unloggable"
        if state == FINISHED:
            own.waiting += 1
            self.arrivals += 1
        return None

    async def _wind_up(self, part: Part) -> None:
        """Moves what a dead gateway left unsaid into this one's part. A repeat makes the very same events."""
        for key, (start, end) in list(part.begun.items()):
            if record := await asyncio.to_thread(part.read_begun, start, end):
                event = decode_event(record.body)
                event.attributes[events.CALL_INTERRUPTED] = True
                if self._write(FINISHED, key, event, None):
                    return
                _INTERRUPTED.inc()
            else:
                self.lose("damaged", 1)
            del part.begun[key]
        losses = part.tally.lost | ({GATEWAY_DIED: part.tally.unsaved} if part.tally.unsaved else {})
        if self._put_gaps(part, losses):
            for reason, count in losses.items():
                self._count(reason, count)
            for key in await self.own.tidy():
                self._note_unsaved(key)
            self.adopted.remove(part)
            self._measure()
            await asyncio.to_thread(part.remove)

    def _put_gaps(self, part: Part, losses: dict[str, int]) -> bool:
        tally = part.tally
        for reason, count in list(losses.items()):
            gap = _gap(part, reason, count)
            if self._write(FINISHED, _key(gap), gap, None):
                return False
            tally.lost.pop(reason, None)
            tally.unsaved *= reason != GATEWAY_DIED
            part.save_tally()
        tally.gaps += 1
        tally.first_loss_ns *= tally.unsaved > 0
        part.save_tally()
        return True

    def _note_unsaved(self, key: bytes) -> None:
        self._unsaved.add(key)
        self.own.tally.unsaved = len(self._unsaved)
        self._stamp_loss()

    def _forget_unsaved(self, key: bytes) -> None:
        if key in self._unsaved:
            self._unsaved.remove(key)
            tally = self.own.tally
            tally.unsaved = len(self._unsaved)
            tally.first_loss_ns *= bool(tally.unsaved or tally.lost)
            self.own.save_tally()

    def _stamp_loss(self) -> None:
        tally = self.own.tally
        tally.last_loss_ns = time.time_ns()
        tally.first_loss_ns = tally.first_loss_ns or tally.last_loss_ns
        self.own.save_tally()

    def _count(self, reason: str, count: int) -> None:
        self.lost += count
        _LOST.labels(reason).inc(count)

    def _measure(self) -> None:
        self._adopted_bytes = sum(part.size for part in self.adopted)


def _key(event: Event) -> bytes:
    return str(event.attributes.get(events.EVENT_ID, "")).encode(errors="replace")


def _reason_for(error: OSError) -> str:
    return "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "disk_error"


def _body(event: Event) -> bytes:
    try:
        return _encode(event)
    except (UnicodeEncodeError, OverflowError):
        # Callers and upstreams choose some values, and must not keep a call out of the log with an odd one.
        attributes = {key: _tamed(value) for key, value in event.attributes.items()}
        return _encode(msgspec.structs.replace(event, name=_tamed(event.name), attributes=attributes))


def _tamed(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_tamed(item) for item in value]
    if isinstance(value, int) and value.bit_length() > 63:
        return str(value)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _gap(part: Part, reason: str, count: int) -> Event:
    """The same tally gives the same event, so that a gap which is written again after a crash is logged once."""
    tally = part.tally
    seed = sha256(f"{part.folder.name} {tally.gaps} {tally.last_loss_ns} {reason}".encode()).digest()
    attributes = {
        events.EVENT_ID: str(uuid.UUID(bytes=seed[:16], version=4)),
        events.KIND: events.GAP,
        events.CAPTURE: events.BY_PROXY,
        events.GAP_EVENTS: count,
        events.GAP_REASON: reason,
    }
    return Event(events.GAP, seed[16:].hex(), seed[:8].hex(), tally.first_loss_ns, tally.last_loss_ns, attributes)
