"""Remembers which tools each route has listed to each agent, in the store that replicas share."""

import time
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import msgspec

from wake.schema.names import outermost
from wake_collector.content.models.reassembly import Json
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.local.routed import Listed, signature
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.state.write_behind import BY_ITEM, WriteBehind

MAX_TOOLS = 5000
MAX_PAGES = 100
"""Both are for one agent and route. Each reply with calls reads them all."""
MAX_TOOL_LENGTH = 256
CACHED_LISTINGS = 50_000
REMEMBERED_SECONDS = 30 * 86400
RENEWED_SECONDS = 86400

_decode = msgspec.json.Decoder(tuple[str, dict[str, str]]).decode


class _Page(NamedTuple):
    digest: bytes
    tools: int
    renewal_due: float


def signatures_in(tools: list[Json]) -> dict[str, str]:
    """By name. A tool that is past the limits is left out, and so counts as local."""
    named = (tool for tool in tools[:MAX_TOOLS] if isinstance(tool.get("name"), str))
    return {tool["name"]: signature(tool) for tool in named if 0 < len(tool["name"]) <= MAX_TOOL_LENGTH}


class AgentListings:
    """The latest of each page of each route's listing. An agent shares them with its sub-agents.

    They are kept while no rule names a local tool too, since clients don't list again when a rule is added.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows = WriteBehind(store, BY_ITEM)
        self._known = BoundedDict[tuple[str, str], dict[bytes, _Page]](CACHED_LISTINGS)
        self.save, self.forget = self._rows.save, self._known.clear

    def listed(self, caller: str, route: str, page: bytes, digest: bytes, tools: list[Json]) -> Future[None] | None:
        """Stores a page, unless its `digest` is as before. It never fails."""
        agent, now = outermost(caller), time.time()
        self._known.put((agent, route), pages := self._known.get((agent, route), {}))
        if (known := pages.get(page)) and known.digest == digest and now < known.renewal_due:
            return None
        room = MAX_TOOLS - sum(each.tools for each in pages.values() if each is not known)
        if known or len(pages) < MAX_PAGES:
            value = msgspec.json.encode((route, signatures := signatures_in(tools[:room])))
            row = ExpiringRow(Namespace.LISTINGS, agent, value, now + REMEMBERED_SECONDS, f"{route} {page.hex()}")
            with suppress(StateError):
                written = self._rows.write_with_timeout([row])
                pages[page] = _Page(digest, len(signatures), now + RENEWED_SECONDS)
                return written
        return None

    async def of(self, caller: str) -> Listed:
        """Raises StateError."""
        rows = await self._store.query(self._store.runtime.get, Namespace.LISTINGS, [outermost(caller)])
        pages = (_decode(value) for value, _ in rows)
        return {(route, name): signed for route, tools in pages for name, signed in tools.items()}
