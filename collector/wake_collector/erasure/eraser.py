"""The collector's part in erasing: it serves `wake erase`, applies `retain`, and finishes what a crash interrupted."""

import asyncio
import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from wake.schema import events
from wake_collector.erasure.request import EraseAnswer, EraseRequest
from wake_collector.erasure.sweep import Bookmark, Interrupted, Sweep
from wake_collector.errors import WakeError
from wake_collector.intake.appender import Appender, Unavailable
from wake_collector.intake.entries import PendingEntry
from wake_collector.keys import collector_signer, log_signer
from wake_collector.log.interfaces import Storage
from wake_collector.log.reader import LogReader
from wake_collector.record.entry import Entry, parse_entry
from wake_collector.record.erasure import ERASURE_KIND, erasure_entries
from wake_collector.record.signing import CLOCK_SKEW_NS
from wake_collector.record.trust import Trust
from wake_collector.redaction.redactor import redact_text

TICK_SECONDS = 0.5
FIRST_RUN_SECONDS = 5.0
"""Long enough for gateways to send what waited, which may need old parts."""
RUNS_PER_RETAIN = 30
"""Each run reads all the entries that are kept, so the longer they are kept, the rarer the runs."""
MAX_PERIOD_SECONDS = 86400.0
RETRY_SECONDS = SAVE_SECONDS = 60.0

_log = logging.getLogger("wake.collector")


class Eraser:
    """Erases payloads, one job at a time. A job first logs its erasure events, and only then deletes files."""

    def __init__(self, appender: Appender, storage: Storage, home: Path, retain_seconds: float | None) -> None:
        self._appender, self._storage, self._home, self._retain = appender, storage, home, retain_seconds
        self._key, self._verifier = collector_signer(home), log_signer(home).verifier
        self.origin = self._verifier.name
        self._path = home / "collector" / "erasure.json"
        self._bookmark: Bookmark | None = None
        """Set only while this collector holds the log, and no erasure is unfinished."""
        self._job = asyncio.Lock()
        self._stopping = threading.Event()
        self._wake_up = asyncio.Event()

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        """Call it while the appender still holds the log."""
        self._stopping.set()
        self._wake_up.set()
        await self._task
        async with self._job:
            await self._save()

    async def erase(self, request: EraseRequest, operator: str) -> EraseAnswer:
        async with self._job:
            return await self._erase(
                lambda index, _: index in request.indexes, math.inf, request.spare, operator, request.reason
            )

    async def expire(self, now: float) -> None:
        """Erases what the collector received more than `retain` before `now`."""
        assert self._retain
        before, reason = now - self._retain, f"older than [log] retain, {self._retain:,.0f} seconds"
        async with self._job:
            await self._finish()
            done = await self._erase(lambda _, entry: entry.received_ns < before * 1e9, before, (), None, reason)
        if done.events or done.files:
            _log.info("retain: erased the payloads of %d events, and deleted %d files", done.events, done.files)

    async def finish(self) -> None:
        """Carries out any erasure event whose sweep may not have ended, here or on another collector."""
        async with self._job:
            await self._finish()

    async def _finish(self) -> None:
        if self._bookmark is None:
            bookmark, erased_ns = await asyncio.to_thread(self._find_unfinished)
            if erased_ns:
                await self._erase(lambda *_: False, (erased_ns + CLOCK_SKEW_NS) / 1e9, (), None, "")
            else:
                self._bookmark = bookmark

    async def _run(self) -> None:
        period = min(max((self._retain or 0) / RUNS_PER_RETAIN, 2 * TICK_SECONDS), MAX_PERIOD_SECONDS)
        expire_at = save_at = retry_at = 0.0
        while not self._stopping.is_set():
            now = time.monotonic()
            try:
                if self._appender.problem:
                    self._bookmark, expire_at = None, 0.0
                elif now >= retry_at:
                    await self.finish()
                    expire_at = expire_at or now + FIRST_RUN_SECONDS
                    if self._retain and now >= expire_at:
                        await self.expire(time.time())
                        expire_at = time.monotonic() + period
                    if now >= save_at:
                        async with self._job:
                            await self._save()
                        save_at = now + SAVE_SECONDS
            except (Interrupted, Unavailable):
                pass
            except Exception as error:
                is_bug = not isinstance(error, (WakeError, OSError))
                _log.warning(
                    "Can't erase payloads or check for unfinished erasures, and will try again: %s",
                    error,
                    exc_info=is_bug,
                )
                retry_at = time.monotonic() + RETRY_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake_up.wait(), TICK_SECONDS)

    async def _erase(
        self, wants: Callable[[int, Entry], bool], before: float, spare: Iterable[str], operator: str | None, why: str
    ) -> EraseAnswer:
        """An operator's request is logged even if it chooses no entry, since files may go all the same."""
        # In a bucket, this also checks that no other collector has taken over.
        await self._appender.put_parts([])
        reader = LogReader(self._storage, self._verifier)
        bookmark = self._bookmark or await asyncio.to_thread(Bookmark.read, self._path, reader)
        sweep = Sweep(self._storage, reader, bookmark, self._stopping)
        await asyncio.to_thread(lambda: sweep.choose(Trust.load(self._home / "public"), wants, before, spare))
        if sweep.chosen:
            # Edges that only the text shows must be found while it is there.
            await asyncio.to_thread(self._scrub_index)
        self._bookmark, erasures = None, []
        if operator or sweep.chosen:
            asker = operator or self._key.name
            erasures = erasure_entries(self._key, sweep.chosen, asker, redact_text(why), time.time_ns())
            await self._appender.append([PendingEntry.of(each) for each in erasures])
        while sweep.unneeded:
            if self._stopping.is_set():
                raise Interrupted("the collector is stopping")
            await self._appender.put_parts([])
            async with self._appender.sweeping():
                await asyncio.to_thread(sweep.delete_some)
        await asyncio.to_thread(self._scrub_index)
        self._bookmark = sweep.bookmark
        await self._save(always=True)
        if sweep.locked:
            _log.warning("Object lock keeps %d files of erased payloads in the bucket", len(sweep.locked))
        if sweep.too_old_inline and not operator:
            _log.warning("retain can't erase %d payloads that stand in their entries", sweep.too_old_inline)
        ids = [each.attributes[events.EVENT_ID] for each in erasures]
        return EraseAnswer(ids, len(sweep.chosen), sweep.deleted, sweep.deleted_bytes, sorted(sweep.locked))

    def _find_unfinished(self) -> tuple[Bookmark, int]:
        """With the time of the newest erasure event that lies past the bookmark, or 0."""
        reader, newest = LogReader(self._storage, self._verifier), 0
        bookmark = Bookmark.read(self._path, reader)
        for _, data in reader.entries(reader.checkpoint(), bookmark.swept):
            if self._stopping.is_set():
                raise Interrupted("the collector is stopping")
            if ERASURE_KIND in data:
                entry = parse_entry(data)
                if entry.valid and entry.attributes.get(events.KIND) == events.ERASURE:
                    newest = max(newest, entry.received_ns)
        return bookmark, newest

    async def _save(self, *, always: bool = False) -> None:
        """Nobody else can have logged an erasure while this collector held the log, so the next start reads less."""
        bookmark = self._bookmark
        if bookmark and not self._appender.problem and (always or bookmark.swept < self._appender.size):
            bookmark.swept = self._appender.size
            with contextlib.suppress(OSError):
                await asyncio.to_thread(bookmark.save, self._path)

    def _scrub_index(self) -> None:
        """The index is only a cache, so its faults must not keep payloads in the log."""
        if (self._home / "index").exists():
            from wake_collector.provenance.index import Index

            try:
                Index(self._home, self._storage.location).scrub()
            except (WakeError, OSError, sqlite3.Error) as error:
                _log.warning("The index may still hold erased text: %s", error)
