"""What the console knows of the log's soundness: from its background checks, and from whatever else it has read."""

import asyncio
import shlex
import time
from collections.abc import Iterable
from typing import Literal

import msgspec

from wake.schema import events
from wake_collector.console.background_check import BackgroundCheck, CheckResult
from wake_collector.console.sources import Sources, in_thread
from wake_collector.errors import WakeError
from wake_collector.log.errors import LogDamaged
from wake_collector.log.reader import NoLog
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.entries import UNCONFIRMED
from wake_collector.provenance.ingest.indexed_events import Filter

# An audit derives every edge, and new events wait for that. Above this size it runs only when it is asked for.
MAX_AUDITED_UNASKED = 20_000
VERIFY_NICENESS = 15
# How long an answer waits for the index before it goes without what the index would add.
INDEX_SECONDS = 0.3

type Check = Literal["verify", "audit"]


class CheckState(msgspec.Struct, frozen=True):
    """Whether a background check is running, and how its last run ended."""

    running: bool
    last: CheckResult | None


class LogState(msgspec.Struct, frozen=True):
    """The log's size and health, as the page shows them."""

    location: str
    verify_command: str
    size: int | None
    problem: str | None
    """Why the log can't be read, when that is no sign of damage."""
    damage: str | None
    is_in_doubt: bool
    """Something failed since the log was last verified, and the next run will tell whether it is damage."""
    indexing: tuple[str, int, int] | None
    verify: CheckState
    audit: CheckState
    unconfirmed: list[str]
    """The ids of the halts and quarantines that were not confirmed when they were made."""


class LogHealth:
    """Gathers signs of damage. One stands until a verification that began after it finds the log intact."""

    def __init__(self, sources: Sources) -> None:
        self.index = Index(sources.home, sources.log, self._note_progress, self.met)
        self.unconfirmed: set[str] = set()
        self._sources = sources
        self._verify = BackgroundCheck([*sources.wake, "log", "verify", "--json"], VERIFY_NICENESS)
        self._audit = BackgroundCheck([*sources.wake, "audit", "--json"])
        self._indexing: tuple[str, int, int] | None = None
        self._size = self._size_read = 0
        self._damage: str | None = None
        self._doubted: float | None = None
        self._audit_seen = CheckResult()
        self._shown: set[int] = set()
        self._reading: asyncio.Task[None] | None = None

    async def stop(self) -> None:
        await asyncio.gather(self._verify.stop(), self._audit.stop())

    def start(self, check: Check) -> None:
        (self._verify if check == "verify" else self._audit).start(self._size)

    def met(self, damage: str) -> None:
        """Any thread may call it."""
        self._damage, self._doubted = damage, time.time()

    def prove(self, indexes: Iterable[int]) -> None:
        """Has entries that were shown from the index checked against the log, with the next poll."""
        self._shown.update(indexes)

    async def state(self) -> LogState:
        # Taken before the size, so that a log with fewer entries than were verified has really been shortened.
        verified, audited, size, problem = self._verify.last, self._audit.last, None, None
        self._weigh(verified, audited)
        try:
            size = self._size = (await in_thread(self.index.head)).size
        except NoLog:
            size = self._size = 0
        except LogDamaged as error:
            self.met(str(error))
        except (WakeError, OSError) as error:
            problem = str(error)
        await self._read_on()
        self._start_checks(verified)
        trust = str(self._sources.home / "public")
        return LogState(
            location=self._sources.log,
            verify_command=shlex.join(["wake", "log", "verify", self._sources.log, "--trust", trust]),
            size=size,
            problem=problem,
            damage=self._damage,
            is_in_doubt=self._doubted is not None,
            indexing=self._indexing,
            verify=CheckState(self._verify.is_running, verified),
            audit=CheckState(self._audit.is_running, audited),
            unconfirmed=sorted(self.unconfirmed),
        )

    def _weigh(self, verified: CheckResult | None, audited: CheckResult | None) -> None:
        if verified and verified.report and verified.report["ok"] and self._is_after_doubt(verified):
            self._damage = self._doubted = None
        if audited and audited is not self._audit_seen:
            findings = audited.report["findings"] if audited.report else []
            if damage := next((each["message"] for each in findings if each["check"] == "tampered"), None):
                self.met(damage)
            elif audited.size and _signs(audited) - _signs(self._audit_seen):
                self._doubted = time.time()
            self._audit_seen = audited

    def _is_after_doubt(self, verified: CheckResult) -> bool:
        return self._doubted is None or verified.finished - verified.seconds > self._doubted

    def _start_checks(self, verified: CheckResult | None) -> None:
        is_surprise = verified and verified.report and verified.report["ok"] and not self._is_after_doubt(verified)
        self._verify.start_if_due(self._size, is_urgent=bool(is_surprise))
        if self._size <= MAX_AUDITED_UNASKED:
            self._audit.start_if_due(self._size)

    async def _read_on(self) -> None:
        if self._reading is None or self._reading.done():
            shown, self._shown = sorted(self._shown), set()
            self._reading = asyncio.create_task(self._read(shown, self._size))
        await asyncio.wait([self._reading], timeout=INDEX_SECONDS)

    async def _read(self, shown: list[int], size: int) -> None:
        try:
            if shown and (damage := await in_thread(lambda: self.index.changed(shown))):
                self.met(damage[0].message)
            if size > self._size_read:
                self.unconfirmed.update(await in_thread(lambda: self._unconfirmed_before(size)))
                self._size_read = size
        except LogDamaged as error:
            self.met(str(error))
        except (WakeError, OSError):
            # The views that need the index show this themselves.
            pass

    def _unconfirmed_before(self, size: int) -> list[str]:
        changes = self.index.events(Filter(kinds=(events.BRAKE,), after=self._size_read - 1, before=size), size)
        return [each.text(events.BRAKE_ID) for each in changes if each.from_gateway and UNCONFIRMED in each.attributes]

    def _note_progress(self, stage: str, done: int, total: int) -> None:
        self._indexing = (stage, done, total) if done < total else None


def _signs(audited: CheckResult) -> set[str | None]:
    """What an audit says when a file is changed or missing, though these have innocent causes too."""
    if audited.report is None:
        return {audited.error}
    return {each["message"] for each in audited.report["findings"] if each["check"] == "gap"}
