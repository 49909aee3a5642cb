"""Signs spooled events as it sends them, so that an outage may outlast any SVID."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Protocol

from prometheus_client import Counter, Gauge

from wake.schema.otlp import ExportResponse
from wake_collector.errors import WakeError
from wake_collector.record.parts import Missing, Upload
from wake_collector.record.signing import SvidSigner
from wake_collector.record.svid import Svid
from wake_gateway.capture.export.batch import Batch
from wake_gateway.capture.export.client import CollectorClient, Distrusted, ExportError
from wake_gateway.capture.export.formats import encoding_for
from wake_gateway.capture.recorder import Recorder
from wake_gateway.capture.spool.health import SpoolHealth
from wake_gateway.capture.spool.records import PARTS_LOST
from wake_gateway.capture.spool.shard import SpoolShard
from wake_gateway.capture.spool.shares import owner_of
from wake_gateway.capture.spool.spool import Spool
from wake_gateway.config.file import Config

SEND_SECONDS = 0.05
STEADY_SEND_SECONDS = 0.25
"""A request and its syncs cost as much as 25 events, so while events keep coming, sending slows to this."""
SLOWING = 1.2
TIDY_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 2.0
STOP_SECONDS = 10.0
PROBE_SECONDS = 2.0
MAX_BATCH_EVENTS = 1024
MAX_BATCH_BYTES = 1536 << 10
ASK_FIRST_BYTES = 256 << 10
SLICE_EVENTS = 16
"""About a millisecond of signing."""

_SENT = Counter("wake_export_sent_events", "Events that a collector confirmed.")
_SENT_BYTES = Counter("wake_export_sent_bytes", "Bytes of requests that a collector confirmed.")
_FAILURES = Counter("wake_export_failures", "Attempts to send that no collector confirmed.")
_UP = Gauge("wake_export_up", "1 unless the last attempt to send failed.")
_WAITING = Gauge("wake_spool_waiting_events", "Events that wait for the collector.")
_BYTES = Gauge("wake_spool_bytes", "Bytes in the spool.")
_MAX_BYTES = Gauge("wake_spool_max_bytes", "The spool's limit.")

_log = logging.getLogger("wake.export")


class Credentials(Protocol):
    """What the exporter needs of the gateway's identity."""

    def svid(self) -> Svid: ...

    def collector_context(self) -> ssl.SSLContext: ...


class Exporter:
    """The tasks that empty the spool into the collector, and tidy it."""

    def __init__(self, spool: Spool, config: Config, identity: Credentials, recorder: Recorder) -> None:
        self._spool = spool
        self._recorder = recorder
        self._urls = config.collector.endpoints
        self._identity = identity
        self._signer: SvidSigner | None = None
        self._error: str | None = None
        self._batch_events = MAX_BATCH_EVENTS
        # What is being sent can't be dropped to make room, so it stays a small part of the spool.
        self._batch_bytes = min(MAX_BATCH_BYTES, config.spool.max_bytes // 16)
        self._stopping = asyncio.Event()
        self._tidy_now = asyncio.Event()
        spool.shares.on_urgent, spool.on_dropped = self._tidy_now.set, recorder.forget
        self._tasks: list[asyncio.Task[None]] = []
        _WAITING.set_function(lambda: spool.waiting)
        _BYTES.set_function(lambda: spool.size)
        _UP.set_function(lambda: self._error is None)
        _MAX_BYTES.set(config.spool.max_bytes)

    async def start(self) -> None:
        # Until it is known what dead gateways left, a flooder could take its share a second time.
        with contextlib.suppress(OSError):
            await self._spool.adopt()
        self._client = CollectorClient(self._urls, self._identity.collector_context)
        self._tasks = [asyncio.create_task(self._keep_sending()), asyncio.create_task(self._keep_tidy())]

    async def stop(self) -> None:
        """Sends what waits, for a bounded time. The rest stays on disk for the next gateway."""
        if not self._tasks:
            return
        (sending, tidying), self._tasks = self._tasks, []
        self._stopping.set()
        self._tidy_now.set()
        with contextlib.suppress(TimeoutError, WakeError, OSError):
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(sending, asyncio.shield(tidying))
                await self._send_all()
                # Tidying writes gap events and interrupted calls, which then go too.
                await self._spool.tidy()
                await self._send_all()
        await tidying
        await self._tidy()
        await self._client.close()
        if waiting := self._spool.waiting:
            _log.warning("%d events wait in %s, and will be sent when a gateway next runs", waiting, self._spool.folder)
        self._spool.close()

    def status(self) -> SpoolHealth:
        return SpoolHealth(self._spool.waiting, self._spool.size, self._spool.lost, self._error)

    async def why_distrusted(self) -> list[str]:
        """Asks with an empty batch, so that a gateway which the collector won't take shows before it has events."""
        if self._error is None:
            encoding = encoding_for(0)
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    await self._client.send(encoding.encode_request([]), encoding, self._current_signer())
            except (WakeError, TimeoutError) as error:
                return [str(error)] if isinstance(error, Distrusted) else []
        return []

    async def _keep_sending(self) -> None:
        backoff = period = SEND_SECONDS
        while not self._stopping.is_set():
            began = time.monotonic()
            period = min(SLOWING * period, STEADY_SEND_SECONDS) if self._spool.own.waiting else SEND_SECONDS
            try:
                await self._send_all()
                backoff = SEND_SECONDS
                pause = began + period - time.monotonic()
            except Exception as error:
                self._note_failure(error)
                pause = backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            await _wait(self._stopping, pause)

    async def _keep_tidy(self) -> None:
        while True:
            await self._tidy()
            if self._stopping.is_set():
                return
            await _wait(self._tidy_now, TIDY_SECONDS)
            self._tidy_now.clear()

    async def _tidy(self) -> None:
        try:
            await self._spool.adopt()
            await self._spool.tidy(is_routine=not self._stopping.is_set())
        except Exception as error:
            _log.error("Can't tidy the spool: %s", error, exc_info=not isinstance(error, OSError))

    def _note_failure(self, error: Exception) -> None:
        if self._error is None:
            is_bug = not isinstance(error, (WakeError, OSError))
            _log.warning("Events wait in the spool, as they can't be sent: %s", error, exc_info=is_bug)
        self._error = str(error)
        # Each attempt signs afresh, so attempts stay small until one works.
        self._batch_events = 1
        _FAILURES.inc()

    async def _send_all(self) -> None:
        for shard in [*self._spool.adopted, self._spool.own]:
            if shard.cursor.confirmed < shard.end:
                await self._send_shard(shard)

    async def _send_shard(self, shard: SpoolShard) -> None:
        """Sends what the shard holds now. While one batch is with the collector, the next is signed."""
        stop = shard.end
        batch = await self._prepare(shard, shard.cursor.confirmed, stop)
        while batch.end < stop:
            upcoming = asyncio.create_task(self._prepare(shard, batch.end, stop))
            try:
                await self._deliver(shard, batch)
            except BaseException:
                upcoming.cancel()
                await asyncio.gather(upcoming, return_exceptions=True)
                raise
            batch = await upcoming
        await self._deliver(shard, batch)

    async def _prepare(self, shard: SpoolShard, position: int, stop: int) -> Batch:
        spool, mean_bytes = self._spool, (shard.end - shard.cursor.confirmed) / max(shard.waiting, 1)
        batch = Batch(position, encoding_for(mean_bytes), self._current_signer())
        most, owed = self._batch_events, 0
        while batch.end < stop and len(batch.spans) < most and batch.size < self._batch_bytes:
            arrivals, signed = spool.arrivals, len(batch.spans)
            if not batch.extend(shard, min(SLICE_EVENTS, most - signed), large=False):
                await asyncio.to_thread(batch.extend, shard, 1, large=True)
            # One slice a turn would fall behind a busy loop for good, so a turn signs at least what it spooled.
            owed -= len(batch.spans) - signed
            if owed <= 0:
                await asyncio.sleep(0)
                owed = spool.arrivals - arrivals + 1
        return batch

    async def _deliver(self, shard: SpoolShard, batch: Batch) -> None:
        await self._upload(list(batch.parts.values()))
        if batch.spans:
            response = await self._send_events(batch)
            if response.rejected:
                _log.error("The collector can't log %d events: %s", response.rejected, response.message)
                self._spool.lose("refused", response.rejected)
            if self._error is not None:
                _log.warning("The collector is taking events again")
            self._error = None
            self._batch_events = min(4 * self._batch_events, MAX_BATCH_EVENTS)
            _SENT.inc(len(batch.spans) - response.rejected)
        if batch.unloggable:
            self._spool.lose("unloggable", batch.unloggable)
        self._spool.confirm(shard, batch.end, len(batch.spans) + batch.unloggable)
        if shard.has_spent_segment() or (shard is not self._spool.own and batch.end >= shard.end):
            self._tidy_now.set()

    async def _upload(self, parts: list[Upload]) -> None:
        """After a restart, or on another replica, a whole context is spooled again, though the collector has it."""
        signer = self._current_signer()
        if sum(len(part.data or b"") for part in parts) > ASK_FIRST_BYTES:
            lacking = set(await self._client.upload([Upload(part.digest, part.is_list) for part in parts], signer))
            parts = [part for part in parts if part.digest in lacking]
        if parts:
            await self._client.upload(parts, signer)
            _SENT_BYTES.inc(sum(len(part.data or b"") for part in parts))

    async def _send_events(self, batch: Batch) -> ExportResponse:
        """Where the collector lacks a part, it is sent again or, if the gateway lacks it too, counted as lost."""
        resent = set[str]()
        while True:
            body = batch.encoding.encode_request(batch.spans)
            answer = await self._client.send(body, batch.encoding, self._current_signer())
            if not isinstance(answer, Missing):
                _SENT_BYTES.inc(len(body))
                return answer
            found = [part for digest in set(answer.missing) - resent if (part := self._recorder.recent_part(digest))]
            resent.update(part.digest for part in found)
            for some in _in_requests(found):
                await self._upload(some)
            if not found:
                if not (lost := list(filter(None, map(batch.give_up_payload, answer.events)))):
                    raise ExportError("the collector asks for parts that no event names")
                self._spool.lose(PARTS_LOST, len(lost))
                for event in lost:
                    self._recorder.forget(owner_of(event))

    def _current_signer(self) -> SvidSigner:
        svid = self._identity.svid()
        if self._signer is None or self._signer.svid.key is not svid.key:
            self._signer = SvidSigner(svid)
        return self._signer


def _in_requests(parts: list[Upload]) -> Iterator[list[Upload]]:
    sizes = accumulate(len(part.data or b"") for part in parts)
    for _, group in groupby(zip(parts, sizes, strict=True), lambda each: each[1] // MAX_BATCH_BYTES):
        yield [part for part, _ in group]


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
