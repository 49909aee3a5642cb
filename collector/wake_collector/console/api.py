"""The console's API. The brake's endpoints never wait for the log, so a halt works whatever state the log is in."""

import asyncio
import re
import shlex
import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from wake_collector.console.background_check import BackgroundCheck, CheckResult
from wake_collector.console.fleet import Fleet, FleetView
from wake_collector.console.graph_view import MAX_DETAIL, BlastView, WhyView, blast_view, why_view
from wake_collector.console.rows import EventDetail, EventRow, detail_of, row_of
from wake_collector.console.sources import Lookup, NoParams, Sources, in_thread, look_up
from wake_collector.console.views.endpoints import endpoints
from wake_collector.errors import WakeError
from wake_collector.log.errors import LogDamaged
from wake_collector.log.reader import LogReader, NoLog
from wake_collector.log.storage import open_storage
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter, NoSuchEvent
from wake_collector.verification.checker import load_log_key

MAX_ROWS = 500
# An audit derives every edge, and new events wait for that. Above this size it runs only when it is asked for.
MAX_AUDITED_UNASKED = 20_000
VERIFY_NICENESS = 15

_EVENT_NAME = re.compile(r"@[0-9]+|[0-9a-fA-F-]{8,36}")


class _SearchParams(NoParams, frozen=True):
    search: str = ""


class _ListParams(_SearchParams, frozen=True):
    agent: str | None = None
    tool: str | None = None
    kind: str | None = None
    trace: str | None = None
    minutes: Annotated[int, msgspec.Meta(ge=1)] | None = None
    invalid: bool = False
    before: int | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] = 100


class _EventParams(NoParams, frozen=True):
    id: str
    detail: Annotated[int, msgspec.Meta(ge=1, le=MAX_DETAIL)] = 1


class _RecordParams(NoParams, frozen=True):
    id: str
    skip: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] = 0


class _HaltParams(NoParams, frozen=True):
    agents: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    fleet: bool = False
    reason: str = ""
    force: bool = False


class _LiftParams(NoParams, frozen=True):
    id: str
    reason: str = ""


class _CheckParams(NoParams, frozen=True):
    check: Literal["verify", "audit"]


class CheckState(msgspec.Struct, frozen=True):
    """Whether a background check is running, and how its last run ended."""

    running: bool
    last: CheckResult | None


class LogState(msgspec.Struct, frozen=True):
    """The log's size and health, as the page shows them."""

    location: str
    verify_command: str
    size: int
    problem: str | None
    is_damaged: bool
    indexing: tuple[str, int, int] | None
    verify: CheckState
    audit: CheckState


class Api:
    """The console's endpoints, one method each."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._index = Index(sources.home, sources.log, self._note_progress)
        self._storage = open_storage(sources.log)
        self._indexing: tuple[str, int, int] | None = None
        self._size = 0
        self._fleet = Fleet(sources, self._index)
        self.view_queries, self.view_commands = endpoints(sources, self._index)
        self._checks = {
            "verify": BackgroundCheck([*sources.wake, "log", "verify", "--json"], VERIFY_NICENESS),
            "audit": BackgroundCheck([*sources.wake, "audit", "--json"]),
        }

    async def stop(self) -> None:
        for check in self._checks.values():
            await check.stop()

    async def brake(self, _: NoParams) -> dict[str, Lookup]:
        every = {"gateway": self._sources.gateway_health, "collector": self._sources.collector_health}
        listings = ("halts", "quarantines", "unenforced", "charters")
        every |= {name: partial(self._sources.control, name) for name in listings}
        return dict(zip(every, await asyncio.gather(*map(look_up, every.values())), strict=True))

    async def halt(self, params: _HaltParams) -> Any:
        if params.fleet == bool(params.agents or params.tokens):
            raise WakeError("name agents or tokens to halt, or else the fleet")
        return await in_thread(lambda: self._sources.control("halt", **msgspec.structs.asdict(params)))

    async def lift(self, params: _LiftParams) -> Any:
        return await in_thread(lambda: self._sources.control("lift", id=params.id, reason=params.reason))

    async def fleet(self, params: _SearchParams) -> dict[str, FleetView | str | bool | None]:
        return await self._fleet.view(params.search.strip())

    async def log(self, _: NoParams) -> LogState:
        verify, audit = self._checks.values()
        # Taken before the size, so that a log with fewer entries than were verified has really been shortened.
        verified, size, problem = verify.last, self._size, None
        try:
            size = self._size = await in_thread(self._log_size)
        except (WakeError, OSError) as error:
            problem = error
        verify.start_if_due(size)
        if size <= MAX_AUDITED_UNASKED:
            audit.start_if_due(size)
        return LogState(
            location=self._sources.log,
            verify_command=shlex.join(
                ["wake", "log", "verify", self._sources.log, "--trust", str(self._sources.home / "public")]
            ),
            size=size,
            problem=str(problem) if problem else None,
            is_damaged=isinstance(problem, LogDamaged),
            indexing=self._indexing,
            verify=CheckState(verify.is_running, verified),
            audit=CheckState(audit.is_running, audit.last),
        )

    async def check(self, params: _CheckParams) -> None:
        self._checks[params.check].start(self._size)

    async def events(self, params: _ListParams) -> list[EventRow]:
        return await in_thread(lambda: self._events(params))

    async def event(self, subject: _RecordParams) -> EventDetail:
        return await in_thread(lambda: detail_of(self._index.record(subject.id), subject.skip))

    async def why(self, subject: _EventParams) -> WhyView:
        return await in_thread(lambda: why_view(self._index.why(subject.id), subject.detail))

    async def blast(self, subject: _EventParams) -> BlastView:
        return await in_thread(lambda: self._blast(subject, is_origin=False))

    async def origin(self, subject: _EventParams) -> BlastView:
        return await in_thread(lambda: self._blast(subject, is_origin=True))

    def _blast(self, subject: _EventParams, *, is_origin: bool) -> BlastView:
        # An agent could give its event an id that reads as an origin.
        name = subject.id if is_origin else f"@{self._index.event(subject.id).index}"
        return blast_view(self._index.blast(name), subject.detail, is_origin=is_origin)

    def _events(self, params: _ListParams) -> list[EventRow]:
        search = params.search.strip()
        conditions = Filter(
            agent=params.agent,
            tool=params.tool,
            kinds=(params.kind,) if params.kind else (),
            trace=params.trace,
            since_ns=time.time_ns() - params.minutes * 60_000_000_000 if params.minutes else None,
            invalid=params.invalid,
            search=search or None,
            before=params.before,
        )
        try:
            found = self._index.events(conditions, params.limit)[::-1]
        except NoLog:
            return []
        if _EVENT_NAME.fullmatch(search) and params.before is None:
            with suppress(NoSuchEvent):
                named = self._index.event(search)
                found = [named, *(each for each in found if each.index != named.index)]
        return [row_of(each) for each in found]

    def _log_size(self) -> int:
        try:
            return LogReader(self._storage, load_log_key(self._sources.home / "public")).checkpoint().size
        except NoLog:
            return 0

    def _note_progress(self, stage: str, done: int, total: int) -> None:
        self._indexing = (stage, done, total) if done < total else None
