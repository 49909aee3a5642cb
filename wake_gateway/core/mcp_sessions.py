"""What ties an MCP answer to its call when the two travel in different exchanges."""

import time
from collections import OrderedDict

from wake_gateway.core.mcp_calls import McpCall
from wake_gateway.core.mcp_endpoints import Endpoint
from wake_gateway.protocols.http import Unreadable
from wake_gateway.protocols.jsonrpc import id_key

RESUME_SECONDS = 300
"""How long a call waits for its stream to be resumed before it is recorded without its answer."""
MAX_CALLS = 20_000
MAX_LISTINGS = 20_000

type Key = tuple[str, str | None, str]


class Sessions:
    def __init__(self) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        """Those of open HTTP+SSE streams, by token."""
        self._calls: OrderedDict[Key, McpCall] = OrderedDict()
        self._parked: dict[McpCall, float] = {}
        self._resumable: dict[tuple[str, str | None, bytes | None], list[McpCall]] = {}
        self._listings: OrderedDict[tuple[str, str, bytes], bytes] = OrderedDict()

    def require_new_id(self, call: McpCall) -> None:
        """A server hands its answer to the latest request with that id, which would hide the first one's origin."""
        if (other := self._calls.get(_key(call))) is not None and other.is_open:
            raise Unreadable("its id is ambiguous, since a request of this session with that id is still unanswered")

    def add(self, call: McpCall) -> None:
        self._calls[_key(call)] = call
        if len(self._calls) > MAX_CALLS:
            _, oldest = self._calls.popitem(last=False)
            if oldest in self._parked:
                self.release(oldest)

    def find(self, route: str, session: str | None, request_id: object) -> McpCall | None:
        return self._calls.get((route, session, id_key(request_id)))

    def forget(self, call: McpCall) -> None:
        if self._calls.get(key := _key(call)) is call:
            del self._calls[key]

    def park(self, call: McpCall) -> None:
        """Keeps a call within the brake's reach after its own exchange has ended."""
        self._parked.pop(call, None)
        self._parked[call] = time.monotonic() + RESUME_SECONDS
        call.visit.brake.track(call)
        if call.carrier is None:
            self._resumable.setdefault(_place(call), []).append(call)

    def resume(self, route: str, session: str | None, last_event_id: bytes) -> list[McpCall]:
        return [call for call in self._resumable.pop((route, session, last_event_id), ()) if call.is_open]

    def release(self, call: McpCall) -> None:
        call.give_up()
        if self._parked.pop(call, None) is not None:
            call.visit.brake.untrack(call)
            if call in (waiting := self._resumable.get(_place(call), [])):
                waiting.remove(call)
                if not waiting:
                    del self._resumable[_place(call)]

    def give_up(self, now: float) -> None:
        """Records the calls that nobody came back for."""
        for call, deadline in list(self._parked.items()):
            if not call.is_open or (deadline <= now and (call.carrier is None or now == float("inf"))):
                self.release(call)

    def is_new_listing(self, route: str, agent: str, page: bytes, digest: bytes) -> bool:
        key = (route, agent, page)
        is_new = self._listings.pop(key, None) != digest
        self._listings[key] = digest
        if len(self._listings) > MAX_LISTINGS:
            self._listings.popitem(last=False)
        return is_new


def _key(call: McpCall) -> Key:
    return call.visit.route.name, call.session, id_key(call.sent.id)


def _place(call: McpCall) -> tuple[str, str | None, bytes | None]:
    return call.visit.route.name, call.session, call.last_event_id
