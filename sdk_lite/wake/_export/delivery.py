"""The queue between an agent and the collector, and the thread that empties it. Every event ends as sent or dropped."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from wake._export import process
from wake._export.deltas import ContextDelta
from wake._export.upload import EncodedSpan, Upload
from wake.schema.events import KIND, Event
from wake.schema.otlp import encode_span

MAX_BATCH_BYTES: Final = (8 << 20) - 1024
MAX_BATCH_EVENTS: Final = 512
LINGER_SECONDS: Final = 0.1
IDLE_SECONDS: Final = 5.0
# Roughly the memory that an event takes besides its payload.
EVENT_BYTES: Final = 512

log = logging.getLogger("wake")


class Health(NamedTuple):
    """Counts of events since the process began. `failed` are those that the SDK couldn't record at all."""

    sent: int
    dropped: int
    failed: int
    queued: int
    last_error: str | None


class Delivery:
    """A bounded queue of events, and the background thread that uploads them in batches."""

    def __init__(
        self, upload: Upload, max_events: int, max_bytes: int, on_drop: Callable[[int, str], object] | None
    ) -> None:
        self._upload = upload
        self._max_events = max_events
        self._max_bytes = max_bytes
        self._on_drop = on_drop
        self._batch_events = max(1, min(MAX_BATCH_EVENTS, max_events // 4))
        self._reset()

    def _reset(self) -> None:
        # Reentrant, because a finalizer or a signal handler can record while its own thread holds the lock.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[tuple[Event, ContextDelta | None]] = deque()
        self._thread: threading.Thread | None = None
        self._bytes = self._taken = self._settled = self._flush_to = 0
        self._sending = self._overflow = 0
        self._sent = self._dropped = self._failed = self._lost_at_flush = 0
        self._last_error: str | None = None
        self._dropping = self._exited = False

    def forked(self) -> None:
        """Starts afresh in a child process. The parent sends what was queued."""
        self._reset()
        self._upload.forked()

    def exiting(self, seconds: float) -> None:
        self._exited = False
        self.flush(seconds)
        left = self.health().queued
        self._exited = not left
        if left:
            log.warning("Wake is exiting with %d events that the collector has not confirmed", left)

    def put(self, event: Event, delta: ContextDelta | None = None) -> None:
        size = EVENT_BYTES + len(event.payload or b"")
        with self._lock:
            waiting = len(self._queue)
            if waiting < self._max_events and self._bytes + size <= self._max_bytes:
                self._queue.append((event, delta))
                self._bytes += size
                self._taken += 1
                if waiting and waiting != self._batch_events and self._thread:
                    return
            elif KIND in event.attributes:
                self._overflow += 1
                self._dropped += 1
                self._last_error = "the queue is full"
            self._wake_sender()
        if self._exited:
            # One of the app's exit handlers runs after Wake's, and no flush is left to come.
            self.exiting(process.EXIT_SECONDS)

    def count_failure(self, error: BaseException) -> None:
        with self._lock:
            self._failed += 1
            self._last_error = f"an event couldn't be recorded: {error!r}"
            first = self._failed == 1
        log.log(logging.WARNING if first else logging.DEBUG, "Wake couldn't record an event", exc_info=error)

    def health(self) -> Health:
        with self._lock:
            queued = self._sending + sum(KIND in event.attributes for event, _ in tuple(self._queue))
            return Health(self._sent, self._dropped, self._failed, queued, self._last_error)

    def flush(self, timeout: float) -> bool:
        with self._lock:
            target = self._flush_to = self._taken
            if self._settled < target:
                self._wake_sender()
            while self._thread is None and self._settled < target:
                self._deliver()
            done = self._changed.wait_for(lambda: self._settled >= target, timeout)
            lost, self._lost_at_flush = self._lost_at_flush, self._dropped + self._failed
            return done and lost == self._lost_at_flush

    def _wake_sender(self) -> None:
        self._changed.notify_all()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="wake-recorder", daemon=True)
            process.register(self)
            try:
                self._thread.start()
            except RuntimeError as error:
                # No thread can start at exit, or past the system's limit. A flush then does the sending itself.
                self._thread, self._last_error = None, f"the sending thread can't start: {error}"

    def _run(self) -> None:
        while self._await_work():
            self._deliver()

    def _deliver(self) -> None:
        spans, deltas, count = self._take()
        for outcome in self._upload.send(spans, self._pause):
            with self._lock:
                self._sending -= outcome.sent + outcome.dropped
                self._sent += outcome.sent
                self._dropped += outcome.dropped
                self._last_error = outcome.reason or self._last_error
            if outcome.dropped:
                # The collector doesn't say which it rejected, and a message that is repeated does no harm.
                for delta in deltas:
                    delta.sent = False
                self._report(outcome.dropped, outcome.reason)
            elif outcome.sent and self._dropping and not self._overflow:
                self._dropping = False
                log.warning("Wake's collector takes events again; %d were dropped in all", self._dropped)
        for delta in deltas:
            if delta.sent:
                delta.release()
        self._report_overflow()
        with self._lock:
            self._settled += count
            self._changed.notify_all()

    def _await_work(self) -> bool:
        """Waits for a batch. False after a long idle time, so that a discarded recorder leaves no thread behind."""
        with self._lock:
            if not self._changed.wait_for(lambda: self._queue or self._overflow, IDLE_SECONDS):
                self._upload.close()
                self._thread = None
                return False
            self._changed.wait_for(lambda: self._flushing() or len(self._queue) >= self._batch_events, LINGER_SECONDS)
            return True

    def _flushing(self) -> bool:
        return self._settled < self._flush_to

    def _take(self) -> tuple[list[EncodedSpan], list[ContextDelta], int]:
        """The next batch, the context deltas in it, and how many of the queue's items it used."""
        spans: list[EncodedSpan] = []
        deltas: list[ContextDelta] = []
        count = size = 0
        while self._queue and count < MAX_BATCH_EVENTS:
            event, delta = self._queue[0]
            try:
                span = EncodedSpan(encode_span(delta.with_lost(event) if delta else event), KIND in event.attributes)
            except Exception as error:
                self.count_failure(error)
            else:
                size += len(span.encoded) + 1
                if spans and size > MAX_BATCH_BYTES:
                    break
                spans.append(span)
                if delta:
                    delta.sent = True
                    deltas.append(delta)
                self._sending += span.is_event
            count += 1
            with self._lock:
                self._queue.popleft()
                self._bytes -= EVENT_BYTES + len(event.payload or b"")
        return spans, deltas, count

    def _pause(self, seconds: float, reason: str, asked_for: bool) -> bool:
        """Waits before another try. A flush needs a result, so it ends the wait unless the collector asked for it."""
        self._last_error = reason
        self._report_overflow()
        if asked_for:
            time.sleep(seconds)
            return True
        with self._lock:
            if self._flushing():
                return False
            self._changed.wait_for(self._flushing, seconds)
            return True

    def _report_overflow(self) -> None:
        with self._lock:
            count, self._overflow = self._overflow, 0
        if count:
            self._report(count, "the queue is full")

    def _report(self, count: int, reason: str) -> None:
        if not self._dropping:
            self._dropping = True
            log.warning("Wake is dropping events: %s", reason)
        if self._on_drop:
            try:
                self._on_drop(count, reason)
            except BaseException:
                log.exception("Wake's on_drop callback failed")
