"""The rules, limits and breakers with what each has done, and the tools that wait for review."""

import time
from functools import partial
from typing import Annotated, Any

import msgspec

from wake_collector.console.rows import EventRow, row_of
from wake_collector.console.sources import Lookup, NoParams, Sources, in_thread, look_up
from wake_collector.console.views.firings import Firings, counted
from wake_collector.provenance.index import Index

PAGE = 50


class _PeriodParams(NoParams, frozen=True):
    hours: Annotated[int, msgspec.Meta(ge=1, le=10**5)] | None = None

    @property
    def since_ns(self) -> int:
        return time.time_ns() - self.hours * 3600 * 10**9 if self.hours else 0


class _CauseParams(_PeriodParams, frozen=True, kw_only=True):
    cause: str
    before: int | None = None
    tried: bool = False


class _ToolParams(NoParams, frozen=True):
    route: str
    tool: str


class _ReviewParams(_ToolParams, frozen=True):
    review: str
    reason: str = ""


class Tally(msgspec.Struct, frozen=True):
    """How often one rule had each outcome, and when it last fired."""

    counts: dict[str, int]
    last: float


class EventPage(msgspec.Struct, frozen=True):
    """Some events, newest first, and the `before` that gives the next."""

    rows: list[EventRow]
    before: int | None


class RulesApi:
    """The endpoints of the Rules view."""

    def __init__(self, sources: Sources, index: Index) -> None:
        self._control, self._reports, self._index = sources.control, sources.reports, index
        self._firings = Firings(index)
        self._tried: dict[str, list[str]] = {}

    async def policies(self, _: NoParams) -> dict[str, Any]:
        """Those in force or, while the gateway can't say, those in wake.toml."""
        found = await look_up(partial(self._control, "policies"))
        written = await in_thread(self._reports.policies) if found.problem else found.value
        return {"policies": written, "problem": found.problem}

    async def firings(self, params: _PeriodParams) -> Lookup:
        def tallies() -> dict[str, Tally]:
            found = self._firings.since(params.since_ns).items()
            return {cause: Tally(counted(some), max(each.at_ns for each in some) / 1e9) for cause, some in found}

        return await look_up(tallies, seconds=None)

    async def trial(self, params: _PeriodParams) -> dict[str, Any]:
        """As `wake rules test`. `fired` then lists the events of the last trial."""
        calls, unjudged, self._tried = await in_thread(lambda: self._reports.trial(self._index, params.since_ns))
        return {"calls": calls, "unjudged": unjudged, "fired": {key: len(refs) for key, refs in self._tried.items()}}

    async def fired(self, params: _CauseParams) -> EventPage:
        def read() -> EventPage:
            if params.tried:
                refs = self._tried.get(params.cause, [])
            else:
                refs = [f"@{each.position}" for each in self._firings.since(params.since_ns).get(params.cause, ())]
            refs = refs[: params.before]
            rows = [row_of(self._index.event(ref)) for ref in reversed(refs[-PAGE:])]
            return EventPage(rows, len(refs) - PAGE if len(refs) > PAGE else None)

        return await in_thread(read)

    async def tools(self, _: NoParams) -> Lookup:
        return await look_up(self._reports.changed_tools)

    async def approve_tool(self, params: _ReviewParams) -> Any:
        """`review` makes it fail if anything that waits on the route has changed since it was shown."""
        given = {"route": params.route, "tools": [params.tool], "review": params.review, "reason": params.reason}
        return await in_thread(partial(self._control, "approve_tools", **given))
