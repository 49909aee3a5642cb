"""The console's API. The brake's endpoints never wait for the log, so a halt works whatever state the log is in."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from wake_collector.console import name_filter
from wake_collector.console.details import EventDetail, detail_of
from wake_collector.console.fleet import Fleet, FleetView
from wake_collector.console.graph_view import MAX_DETAIL, BlastView, WhyView, blast_view, why_view
from wake_collector.console.log_health import Check, LogHealth, LogState
from wake_collector.console.rows import EventRow, row_of
from wake_collector.console.sources import Lookup, NoParams, Sources, in_thread, look_up
from wake_collector.console.views.endpoints import endpoints
from wake_collector.errors import WakeError
from wake_collector.log.reader import NoLog
from wake_collector.provenance.ingest.indexed_events import Filter, FullEvent, NoSuchEvent

MAX_ROWS = 500
MAX_QUOTES = 40

_EVENT_NAME = re.compile(r"@[0-9]+|[0-9a-fA-F-]{8,36}")


class _SearchParams(NoParams, frozen=True):
    search: str = ""


class _NameParams(NoParams, frozen=True):
    agent: str = ""
    tool: str = ""


class _ListParams(_NameParams, frozen=True):
    search: str = ""
    kind: str | None = None
    trace: str | None = None
    minutes: Annotated[int, msgspec.Meta(ge=1)] | None = None
    invalid: bool = False
    before: int | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] = 100


class _RowsParams(NoParams, frozen=True):
    indexes: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]], msgspec.Meta(max_length=MAX_ROWS)]


class _EventParams(NoParams, frozen=True):
    id: str
    detail: Annotated[int, msgspec.Meta(ge=1, le=MAX_DETAIL)] = 1


class _RecordParams(NoParams, frozen=True):
    id: str
    quotes: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_QUOTES)] = ()
    skip: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)] | None = None


class _PayloadParams(NoParams, frozen=True):
    id: str
    whole: bool = True


class _HaltParams(NoParams, frozen=True):
    agents: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    fleet: bool = False
    reason: str = ""
    force: bool = False

    def __post_init__(self) -> None:
        if self.fleet == bool(self.agents or self.tokens):
            raise ValueError("name agents or tokens to halt, or else the fleet")


class _LiftParams(NoParams, frozen=True):
    id: str
    reason: str = ""


class _CheckParams(NoParams, frozen=True):
    check: Check


class Api:
    """The console's endpoints, one method each."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.health = LogHealth(sources)
        self._index = self.health.index
        self._fleet = Fleet(sources, self._index)
        self.view_queries, self.view_commands = endpoints(sources, self._index)

    async def brake(self, _: NoParams) -> dict[str, Lookup]:
        every = {"gateway": self._sources.gateway_health, "collector": self._sources.collector_health}
        listings = ("halts", "quarantines", "unenforced", "charters")
        every |= {name: partial(self._sources.control, name) for name in listings}
        return dict(zip(every, await asyncio.gather(*map(look_up, every.values())), strict=True))

    async def halt(self, params: _HaltParams) -> Any:
        outcome = await in_thread(lambda: self._sources.control("halt", **msgspec.structs.asdict(params)))
        if not outcome["confirmed"]:
            # The log will say so too, unless the collector is down.
            self.health.unconfirmed.add(outcome["id"])
        return outcome

    async def lift(self, params: _LiftParams) -> Any:
        return await in_thread(lambda: self._sources.control("lift", id=params.id, reason=params.reason))

    async def fleet(self, params: _SearchParams) -> dict[str, FleetView | str | bool | None]:
        return await self._fleet.view(params.search.strip())

    async def log(self, _: NoParams) -> LogState:
        return await self.health.state()

    async def check(self, params: _CheckParams) -> None:
        self.health.start(params.check)

    async def events(self, params: _ListParams) -> list[EventRow]:
        return self._shown(await in_thread(lambda: self._events(params)))

    async def rows(self, params: _RowsParams) -> list[EventRow]:
        return self._shown(await in_thread(lambda: list(map(row_of, self._index.events_at(params.indexes)))))

    async def names(self, typed: _NameParams) -> dict[str, list[str]]:
        def offer() -> dict[str, list[str]]:
            agents, tools = self._index.names("agent"), self._index.names("tool")
            return {"agent": name_filter.offered(typed.agent, agents), "tool": name_filter.offered(typed.tool, tools)}

        return await in_thread(offer)

    async def event(self, subject: _RecordParams) -> EventDetail:
        return await in_thread(lambda: detail_of(*self._unparsed(subject.id), subject.quotes, subject.skip))

    async def payload(self, subject: _PayloadParams) -> bytes:
        record, payload = await in_thread(lambda: self._unparsed(subject.id, whole=subject.whole))
        if payload is None:
            raise WakeError(record.payload_problem or "the event has no payload, or it was erased")
        return payload

    async def why(self, subject: _EventParams) -> WhyView:
        return await self._snapshot(lambda: why_view(self._index.why(subject.id), subject.detail))

    async def blast(self, subject: _EventParams) -> BlastView:
        return await self._snapshot(lambda: self._blast(subject, is_origin=False))

    async def origin(self, subject: _EventParams) -> BlastView:
        return await self._snapshot(lambda: self._blast(subject, is_origin=True))

    async def _snapshot[T: (WhyView, BlastView)](self, trace: Callable[[], T]) -> T:
        size, view = await in_thread(lambda: (self._index.head().size, trace()))
        self._shown([node.row for node in view.picture.nodes if node.row])
        return replace(view, log_size=size)

    def _shown(self, rows: list[EventRow]) -> list[EventRow]:
        self.health.prove(row.index for row in rows)
        return rows

    def _unparsed(self, name: str, *, whole: bool = True) -> tuple[FullEvent, bytes | None]:
        return next(self._index.unparsed([self._index.event(name)], whole=whole))

    def _blast(self, subject: _EventParams, *, is_origin: bool) -> BlastView:
        # An agent could give its event an id that reads as an origin.
        name = subject.id if is_origin else f"@{self._index.event(subject.id).index}"
        return blast_view(self._index.blast(name), subject.detail, is_origin=is_origin)

    def _events(self, params: _ListParams) -> list[EventRow]:
        search = params.search.strip()
        try:
            found = self._index.events(self._filter(params), params.limit)[::-1]
        except NoLog:
            return []
        if _EVENT_NAME.fullmatch(search) and params.before is None:
            with suppress(NoSuchEvent):
                named = self._index.event(search)
                found = [named, *(each for each in found if each.index != named.index)]
        return [row_of(each) for each in found]

    def _filter(self, params: _ListParams) -> Filter:
        return Filter(
            agents=name_filter.meant(params.agent, self._index.names("agent")) if params.agent.strip() else None,
            tools=name_filter.meant(params.tool, self._index.names("tool")) if params.tool.strip() else None,
            kinds=(params.kind,) if params.kind else (),
            trace=params.trace,
            since_ns=time.time_ns() - params.minutes * 60_000_000_000 if params.minutes else None,
            invalid=params.invalid,
            search=params.search.strip() or None,
            before=params.before,
        )
