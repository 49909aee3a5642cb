"""Puts events in the spool with their payloads whole, and what an agent repeats only once."""

import asyncio
import logging
import math
import time
from collections import Counter
from concurrent.futures import Future
from typing import Protocol
from weakref import WeakValueDictionary

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.record import parts
from wake_collector.record.parts import Upload
from wake_collector.redaction.redactor import redact_configured
from wake_gateway.capture.fair_cache import FairCache
from wake_gateway.capture.payloads import LARGE_BYTES, LOST, LargeValue, Payload
from wake_gateway.capture.splitting import Fragment, Splitter, join
from wake_gateway.capture.spool.records import PARTS_LOST
from wake_gateway.capture.spool.shares import owner_of, speaker_of

QUICK_WORK = 3 << 20
"""About 5 ms of splitting. A payload that needs more is split on another thread, while its exchange waits."""
MAX_KNOWN_BYTES = 96 << 20
MAX_RECENT_BYTES = 64 << 20
MAX_BACKLOG_BYTES = 128 << 20
IDLE_SECONDS = 3600
"""Parts that no event has named for this long are spooled again, since `retain` may have removed them."""
_ENTRY_BYTES = 500

logger = logging.getLogger("wake")

type _Scope = tuple[str, int]
"""Whose parts are known, and how often they have been forgotten."""


class Sink(Protocol):
    """Where events go. In a running gateway it is the spool."""

    def begin(self, event: Event, /) -> None: ...

    def put(self, event: Event, /) -> None: ...

    def put_part(self, part: Upload, owner: str, /) -> bool:
        """Whether it was kept."""

    def lose(self, reason: str, count: int, /) -> None: ...


class _Known(msgspec.Struct, gc=False):
    fragment: Fragment
    used: float


class Recorder:
    """Redacts and splits large payloads, and remembers which parts each agent has sent.

    What it knows of one agent's parts is never used for another, so no agent can time what another has sent.
    """

    def __init__(self, sink: Sink) -> None:
        self.splitting: set[asyncio.Task[None]] = set()
        self._sink = sink
        self._known: FairCache[tuple[str, int, bytes], _Known] = FairCache(MAX_KNOWN_BYTES)
        self._generations = Counter[str]()
        self._recent: FairCache[str, Upload] = FairCache(MAX_RECENT_BYTES)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._backlog = Counter[str]()
        self._waiting_events = Counter[str]()

    def record(self, event: Event, payload: Payload, *, is_finished: bool) -> Future[None] | None:
        """The event is in the spool on return, or else when the future is done."""
        event = msgspec.structs.replace(event, end_ns=time.time_ns(), attributes=event.attributes.copy())
        if self._waiting_events and event.attributes[events.EVENT_ID] in self._waiting_events:
            return self._record_later(event, payload, is_finished)
        if not payload.pieces:
            self._spool(event, payload.json, payload.kinds, is_finished)
            return None
        splitter = self._splitter(scope := self._scope(event), QUICK_WORK)
        try:
            fragments = payload.split(splitter)
        except Exception:
            # Mostly TooMuchWork. Any other fault comes again there, and is dealt with.
            return self._record_later(event, payload, is_finished)
        self._spool_split(event, payload, scope, splitter, fragments, is_finished)
        return None

    def is_behind(self, agent: str) -> bool:
        """Whether so much of the agent's is waiting to be split that its next call should wait for `catch_up`."""
        return self._backlog.get(agent, 0) > MAX_BACKLOG_BYTES

    async def catch_up(self, agent: str) -> None:
        async with self._turns.setdefault(agent, asyncio.Lock()):
            pass

    def recent_part(self, digest: str) -> Upload | None:
        """For a collector that has lost or erased it."""
        return self._recent.get(digest)

    def forget(self, agent: str = "") -> None:
        """From now on, an agent's parts, or else everyone's, are redacted and spooled afresh."""
        self._generations[agent] += 1

    def _record_later(self, event: Event, payload: Payload, is_finished: bool) -> Future[None]:
        done, agent, event_id = Future[None](), owner_of(event), event.attributes[events.EVENT_ID]
        self._backlog[agent] += (size := payload.size)
        self._waiting_events[event_id] += 1

        async def in_turn() -> None:
            try:
                async with self._turns.setdefault(agent, asyncio.Lock()):
                    splitter = self._splitter(scope := self._scope(event), math.inf)
                    fragments = await asyncio.to_thread(payload.split, splitter)
                    self._spool_split(event, payload, scope, splitter, fragments, is_finished)
            except Exception as error:
                logger.exception("Wake could not record a large payload.")
                if is_finished:
                    self._sink.lose(PARTS_LOST, 1)
                    self._spool(event, LOST.json, (), is_finished)
                else:
                    # The call has not left yet, and must not leave unrecorded.
                    done.set_exception(error)
            finally:
                self._backlog -= Counter({agent: size})
                self._waiting_events -= Counter([event_id])
                if not done.done():
                    done.set_result(None)

        self.splitting.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self.splitting.discard)
        return done

    def _splitter(self, scope: _Scope, allowance: float) -> Splitter:
        known, now = self._known, time.monotonic()

        def recall(key: bytes) -> Fragment | None:
            if (found := known.get((*scope, key))) is None or now - found.used > IDLE_SECONDS:
                return None
            found.used = now
            return found.fragment

        return Splitter(recall, allowance, scope)

    def _scope(self, event: Event) -> _Scope:
        """Instances of one agent share their tools and prompts. A sub-agent may be somebody else's code."""
        return speaker_of(event).partition("#")[0], self._generations.get(owner_of(event), 0) + self._generations[""]

    def _spool_split(
        self,
        event: Event,
        payload: Payload,
        scope: _Scope,
        splitter: Splitter,
        fragments: list[Fragment],
        is_finished: bool,
    ) -> None:
        whole, agent = join(fragments), owner_of(event)
        listed, kinds = b"[%b]" % whole.pieces, tuple(sorted(whole.kinds.union(payload.kinds)))
        if not payload.pieces or (whole.size < LARGE_BYTES and not parts.references_in(listed)):
            return self._spool(event, splitter.text_of(whole), kinds, is_finished)
        for part in splitter.parts.values():
            if not self._sink.put_part(part, agent):
                # If the rest of the event fits, the log should still have that.
                if is_finished:
                    self._sink.lose(PARTS_LOST, 1)
                return self._spool(event, LOST.json, kinds, is_finished)
            self._recent.put(agent, part.digest, part, _ENTRY_BYTES + len(part.data or b""))
        now = time.monotonic()
        for key, fragment in splitter.learnt.items():
            self._known.put(agent, (*scope, key), _Known(fragment, now), _ENTRY_BYTES + len(fragment.pieces))
        splitter.note_spooled()
        for piece, fragment in zip(payload.pieces, fragments, strict=True):
            if isinstance(piece, LargeValue):
                piece.settle(fragment)
        event.attributes |= {events.PAYLOAD_FORMAT: parts.FORMAT, events.PAYLOAD_BYTES: whole.size}
        return self._spool(event, listed, kinds, is_finished)

    def _spool(self, event: Event, text: bytes, kinds: tuple[str, ...], is_finished: bool) -> None:
        event.payload = text
        if kinds:
            event.attributes[events.PAYLOAD_REDACTED] = list(kinds)
        redact_configured(event)
        (self._sink.put if is_finished else self._sink.begin)(event)
