"""One line for each agent, from what the log holds and what the gateway knows now."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from wake.schema.names import names_under
from wake_collector.console.sources import Lookup, Sources, look_up
from wake_collector.console.views import standing
from wake_collector.console.views.standing import LatestRefusals, Listing, Obstacle, Refusal
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import AgentSummary

MAX_AGENTS = 200
MAX_ORIGINS = 20
MAX_OPEN_CALLS = 50
INDEX_SECONDS = 1
CURRENT_SECONDS = 3600
"""A way of calling, such as for one user, that an agent has not used for this long before its last call is past."""


class AgentRow(msgspec.Struct):
    """One agent in the fleet's table."""

    name: str
    events: int = 0
    refused: int = 0
    last: float = 0
    sdk: bool = False
    open: int = 0
    held: int = 0
    halts: list[str] = []
    """The halts that cover all its calls."""
    partial_halts: list[str] = []
    """The halts that cover only the calls that it makes for some subject, or through some other agent."""
    obstacles: list[Obstacle] = []
    last_refusal: tuple[str, str] | None = None
    """The cause and the event, if that was its last call."""
    origins: list[str] = []
    more_origins: int = 0


class FleetView(msgspec.Struct, frozen=True):
    """The fleet's table: the rows that are shown, and the totals."""

    members: list[AgentRow]
    matching: int
    agents: int
    refused: int
    open: int
    calls: list[dict[str, Any]]
    """The oldest open calls of the matching agents."""


class Known(msgspec.Struct, frozen=True):
    """What the gateway knows now. Each field is the answer to the control API's method of that name."""

    agents: Listing = ()
    origins: Listing = ()
    halts: Listing = ()
    charters: Listing = ()
    policies: Listing = ()
    open_calls: Mapping[str, Any] = {}


class Fleet:
    """Gathers the fleet's table. It never waits long for the log."""

    def __init__(self, sources: Sources, index: Index) -> None:
        self._control, self._index = sources.control, index
        self._refusals = LatestRefusals(index)
        self._reading: asyncio.Task[Lookup] | None = None
        self._logged = Lookup(problem="the index is catching up with the log")

    async def view(self, search: str) -> dict[str, FleetView | str | bool | None]:
        names = Known.__struct_fields__
        logged, *asked = await asyncio.gather(self.logged(), *(look_up(partial(self._control, n)) for n in names))
        known = Known(**{name: each.value for name, each in zip(names, asked, strict=True) if each.value})
        agents, refusals = logged.value or ([], {})
        return {
            "fleet": fleet_of(agents, refusals, known, search),
            "log_problem": logged.problem,
            "is_indexing": self._reading is not None,
            "gateway_problem": next((each.problem for each in asked if each.problem), None),
        }

    async def logged(self) -> Lookup:
        """Indexing a large log takes minutes. Polls share that work, and meanwhile show the gateway's agents."""

        def read() -> tuple[list[AgentSummary], dict[str, Refusal]]:
            return self._index.agents(), self._refusals.by_agent()

        task = self._reading = self._reading or asyncio.create_task(look_up(read, seconds=None))
        await asyncio.wait([task], timeout=INDEX_SECONDS)
        if task.done():
            self._reading, self._logged = None, task.result()
        # A bucket can be slow at any time, and the page should keep showing the last counts meanwhile.
        return self._logged


def fleet_of(logged: Sequence[AgentSummary], refusals: Mapping[str, Refusal], known: Known, search: str) -> FleetView:
    """Keeps the MAX_AGENTS that have calls open or were last active, sorted by name."""
    last_ns = {each.name: each.last_ns for each in logged if each.name}
    members = {
        each.name: AgentRow(each.name, each.events, each.refused, each.last_ns / 1e9, each.sdk)
        for each in logged
        if each.name
    }
    callers, entered = defaultdict(list), defaultdict(list)
    for seen in known.agents:
        member = members.setdefault(seen["agent"], AgentRow(seen["agent"]))
        member.last = max(member.last, seen["last_seen"] or 0)
        callers[member.name].append(seen)
    for name, calls in known.open_calls.items():
        member = members.setdefault(name, AgentRow(name))
        member.open, member.held = calls["count"], sum(each["stage"] == "held" for each in calls["oldest"])
    for each in known.origins:
        entered[each["agent"]].append(each["origin"])
    matching = {name: each for name, each in members.items() if search.casefold() in name.casefold()}
    shown = sorted(matching.values(), key=lambda each: (not each.open, -each.last))[:MAX_AGENTS]
    for member in shown:
        refusal = refusals.get(member.name)
        is_last_call = refusal is not None and refusal.end_ns >= last_ns.get(member.name, 0)
        _add_standing(member, callers[member.name], known, refusal, is_last_call)
        held = {origin for name in names_under(member.name) for origin in entered[name]}
        ordered = sorted(held, key=lambda origin: (origin.startswith("agent:"), origin))
        member.origins, member.more_origins = ordered[:MAX_ORIGINS], len(ordered[MAX_ORIGINS:])
    calls = [
        {"agent": name, **each}
        for name in known.open_calls
        if name in matching
        for each in known.open_calls[name]["oldest"]
    ]
    return FleetView(
        members=sorted(shown, key=lambda each: each.name),
        matching=len(matching),
        agents=len(members),
        refused=sum(each.refused for each in logged),
        open=sum(each.open for each in members.values()),
        calls=sorted(calls, key=lambda each: each["since"])[:MAX_OPEN_CALLS],
    )


def _add_standing(member: AgentRow, seen: Listing, known: Known, refusal: Refusal | None, is_last_call: bool) -> None:
    latest = max((each["last_seen"] or 0 for each in seen), default=0)
    callers = [each for each in seen if (each["last_seen"] or 0) >= latest - CURRENT_SECONDS]
    under, hit = set(names_under(member.name)), {name for each in seen for name in each["halts"]}
    by_token = hit if all(each["halts"] for each in callers) else set()
    for halt in known.halts:
        is_token = halt["id"] in by_token and any(each["token"] in halt["tokens"] for each in callers)
        if halt["fleet"] or not under.isdisjoint(halt["agents"]) or is_token:
            member.halts.append(halt["id"])
        elif halt["id"] in hit:
            member.partial_halts.append(halt["id"])
    last = refusal if is_last_call else None
    member.last_refusal = (last.cause, f"@{last.index}") if last else None
    member.obstacles = [
        *(standing.from_credential(seen[0]) if seen else ()),
        *standing.from_charters(member.name, callers, known.charters, last),
        *(standing.from_limit(refusal, is_last_call, known.policies) if refusal else ()),
    ]
    member.obstacles.sort(key=lambda each: not each.blocks_all)
