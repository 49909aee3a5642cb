"""The names of the tools that servers have listed, for catching a misspelt one in a rule."""

import json
import time
from collections.abc import Iterable

from wake_gateway.brake.local.listings import AgentListings
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.state.write_behind import BY_ITEM, WriteBehind
from wake_gateway.config.file import Config

MAX_TOOLS_PER_ROUTE = 5000
MAX_TOOLS = 50_000
MAX_TOOL_LENGTH = 256
REMEMBERED_SECONDS = 30 * 86400
RENEWED_SECONDS = 86400

ANY_TOOL = "*"
"""Stored as one of a route's tools when it listed too many or too long names, so that it may have any tool."""
_LISTED = ""
"""Stored as one of a route's tools to show that it has given a listing, which may have been empty."""


class ListedTools:
    """Remembers which tools each route has listed in the last 30 days, in the store that replicas share."""

    def __init__(self, store: Store, config: Config) -> None:
        self.routes = config.routes
        """The routes that are configured now."""
        self._store = store
        self._rows = WriteBehind(store, BY_ITEM)
        self.by_agent = AgentListings(store)
        self.forget()

    async def save(self) -> None:
        await self._rows.save()
        await self.by_agent.save()

    def forget(self) -> None:
        """Makes the next listings be saved again."""
        self._known: dict[str, set[str]] = {}
        self._count = 0
        self.by_agent.forget()
        self._renewal_due = time.monotonic() + RENEWED_SECONDS

    def listed(self, route: str, names: Iterable[object]) -> None:
        """Records one page of a listing. It neither blocks nor fails, whatever the server gave as names."""
        if time.monotonic() >= self._renewal_due:
            self.forget()
        self._add(route, _LISTED)
        for name in names:
            if isinstance(name, str):
                self._add(route, name if len(name) <= MAX_TOOL_LENGTH else ANY_TOOL)

    async def by_route(self) -> dict[str, set[str]]:
        """The tools of each route that has given any replica a listing."""
        await self.save()
        return await self._store.run_background(self._stored)

    def _add(self, route: str, name: str) -> None:
        known = self._known.get(route)
        if known is None:
            if self._count >= MAX_TOOLS:
                return
            known = self._known[route] = set()
        if name not in known and (len(known) > MAX_TOOLS_PER_ROUTE or self._count >= MAX_TOOLS):
            name = ANY_TOOL
        if name not in known:
            known.add(name)
            self._count += 1
            value = json.dumps([route, name]).encode()
            self._rows.defer(ExpiringRow(Namespace.TOOLS, route, value, time.time() + REMEMBERED_SECONDS, name))

    def _stored(self) -> dict[str, set[str]]:
        tools: dict[str, set[str]] = {}
        for value, _ in self._store.runtime.get(Namespace.TOOLS):
            route, name = json.loads(value)
            tools.setdefault(route, set()).add(name)
        return {route: names - {_LISTED} for route, names in tools.items()}
