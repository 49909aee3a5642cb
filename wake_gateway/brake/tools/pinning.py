"""Pins a route's first listing, notes what changes after it, and takes an operator's approval."""

import asyncio
import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import msgspec

from wake.schema.events import Event
from wake_collector.errors import WakeError
from wake_gateway.brake.control.confirmation import confirm_replicas
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.notices.notifier import Notifier
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.events import brake_event, change_for, kept_reason
from wake_gateway.brake.state.journal import Journal
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.tools.access import ToolAccess
from wake_gateway.brake.tools.pin_store import PinStore, StoredPins
from wake_gateway.brake.tools.pins import Page, RoutePins, RouteReport, ToolChange, digests_of
from wake_gateway.display import first_few

OPERATOR = "wake"

logger = logging.getLogger(__name__)


class Pinning:
    """Keeps `access.pins` in step with the store, and makes each change to them a `brake` event."""

    def __init__(self, access: ToolAccess, replica: Replica, journal: Journal, notices: Notifier) -> None:
        self._access = access
        self._replica = replica
        self._journal = journal
        self._notices = notices
        self._pins = PinStore(replica.store)
        self._rows: dict[str, StoredPins] = {}
        self._reading, self._changing = asyncio.Lock(), asyncio.Lock()

    async def refresh(self, is_full_reload: bool = False) -> None:
        """Call it with each poll of the store, and with `is_full_reload` for the first."""
        if not (is_full_reload or self._access.pinned_routes):
            return
        self._loop, run = asyncio.get_running_loop(), self._replica.store.run_priority
        async with self._reading:
            self._rows = await run(self._pins.read, {} if is_full_reload else self._rows)
            self._access.pins = {route: row.pins for route, row in self._rows.items()}
        for stored in await run(self._pins.unlogged) if is_full_reload else ():
            self._journal.close(msgspec.msgpack.decode(stored, type=Event), time.time_ns(), {})
            await run(self._pins.forget_unlogged, stored)

    def listed(self, route: str, page: Page, shown: set[str]) -> Future[None]:
        """Done once all replicas enforce what the page changes. It fails if a tool in `shown` is not trusted then."""
        return asyncio.run_coroutine_threadsafe(self._take_page(route, page, shown), self._loop)

    async def tools(self, operator: str, route: str | None = None) -> list[RouteReport]:
        await self._read_for_operator(route)
        return [self._report(each) for each in sorted(self._access.pinned_routes) if route in (None, each)]

    async def approve_tools(
        self, operator: str, route: str, tools: tuple[str, ...] = (), review: str | None = None, reason: str = ""
    ) -> ChangeResult:
        """With no `tools`, it approves all that wait. `review` is the one in the report that the operator read."""
        async with self._changing:
            while True:
                await self._read_for_operator(route)
                row = self._rows.get(route)
                if row is None or not row.pins.waiting:
                    raise WakeError(f"no tool of {route} waits for review")
                pins = row.pins
                if unknown := [each for each in tools if each not in pins.waiting]:
                    raise WakeError(f"{unknown[0]} doesn't wait for review. These do: {_some(pins.waiting)}")
                if review not in (None, pins.review):
                    raise WakeError(f"the tools of {route} have changed since that review. Run `wake tools` again")
                approved = {name: pins.waiting[name] for name in tools or pins.waiting}
                details = {"route": route, "tools": digests_of(approved), "reason": kept_reason(reason)}
                event = brake_event("approve-tools", operator, details, f"tools:{route}")
                outcome = ChangeResult(id=route, scope=_some(approved))
                if await self._change(route, row, pins.after_approval(approved), event, outcome):
                    return outcome

    async def _take_page(self, route: str, page: Page, shown: set[str]) -> None:
        try:
            async with self._changing:
                while not await self._try_page(route, page):
                    pass
        except WakeError as error:
            logger.warning("Wake withheld a listing of %s: %s", route, error)
            raise
        if (pins := self._access.pins.get(route)) and not all(pins.trusts(name, page.tools[name]) for name in shown):
            raise WakeError("another listing was pinned first")

    async def _try_page(self, route: str, page: Page) -> bool:
        """False if another replica changed the route's pins meanwhile."""
        await self.refresh()
        outcome = ChangeResult(id=route, scope="")
        if (row := self._rows.get(route)) is None:
            whole = await self._replica.store.run_background(self._pins.whole_listing, route, page)
            if whole is None:
                return True
            event = _own_event("pin-tools", route, {"tools": digests_of(whole)})
            return await self._change(route, None, RoutePins(whole), event, outcome)
        before, after = row.pins, row.pins.after_listing(page.tools)
        if after is before:
            return True
        held = {name: each for name, each in after.waiting.items() if name not in before.waiting}
        restored = sorted(before.waiting.keys() - after.waiting.keys())
        # A server whose descriptions hold the time would otherwise make an event of every listing.
        details = {"tools": digests_of(held), "restored": restored}
        change = _own_event("tools-changed", route, details) if held or restored else None
        if not await self._change(route, row, after, change, outcome):
            return False
        if held:
            text = f"New or changed tools on {route} are hidden until reviewed with `wake tools`: {_some(held)}"
            self._notices.send("tool-changed", f"{route} {after.review}", text)
        return True

    async def _change(
        self, route: str, old: StoredPins | None, pins: RoutePins, event: Event | None, outcome: ChangeResult
    ) -> bool:
        row, run = StoredPins(route, old.revision + 1 if old else 1, pins), self._replica.store.run_background
        if not await run(self._pins.revise, row, None if event is None else msgspec.msgpack.encode(event)):
            return False
        await self.refresh()
        if event is not None:
            version = await self._journal.commit(change_for(event))
            try:
                await run(self._pins.logged, row)
                await confirm_replicas(self._replica, version, "", outcome)
            except StateError as error:
                outcome.unconfirmed.append(str(error))
            outcome.confirmed = not outcome.unconfirmed
            self._journal.close(event, time.time_ns(), {"confirmed": outcome.confirmed})
        return True

    async def _read_for_operator(self, route: str | None) -> None:
        if route is not None and route not in self._access.pinned_routes:
            known = ", ".join(sorted(self._access.pinned_routes)) or "none"
            raise WakeError(f"{route} is not a route with pin_tools = true. Those that are: {known}")
        if error := self._replica.error:
            raise StateError(str(error))
        await self.refresh()

    def _report(self, route: str) -> RouteReport:
        if (pins := self._access.pins.get(route)) is None:
            return RouteReport(route)
        changes = [
            ToolChange(name, pins.trusted[name].text if name in pins.trusted else None, listed.text)
            for name, listed in sorted(pins.waiting.items())
        ]
        return RouteReport(route, sorted(pins.trusted), changes, pins.review if changes else None)


def _own_event(action: str, route: str, details: dict[str, Any]) -> Event:
    return brake_event(action, OPERATOR, {"route": route, **details}, f"tools:{route}")


def _some(names: Iterable[str]) -> str:
    return first_few([name[:100] for name in names])
