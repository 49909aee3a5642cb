"""Works out from the log which origins each caller had when it made each call."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from operator import itemgetter

from wake.schema import events
from wake.schema.names import outermost
from wake_collector.provenance.ingest.entries import UNANSWERED
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.brake.policy.flow import MAX_ORIGINS, TRUNCATED_CHAIN, FlowRules, Origin
from wake_gateway.brake.replay.calls import ReadPayload, caller_of
from wake_gateway.brake.tracking.agents import CACHED_CALLERS, holders_of
from wake_gateway.brake.tracking.origin_entries import Entries, Held, Passing, in_place_of
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import jsontext

type _Step = tuple[int, Callable[..., None], *tuple[object, ...]]
"""A time, a method of `Fleet` and its arguments."""


def origins_by_event(
    logged: Iterable[IndexedEvent], read_payload: ReadPayload, window: float, listed: Iterable[str]
) -> dict[int, Collection[Origin]]:
    """By each event's index. The log is in the order in which calls ended, so they are first put in order of time."""
    fleet, steps = Fleet(FlowRules((), watches_all=True), window, listed), list[_Step]()
    for event in logged:
        if not event.from_gateway:
            continue
        attributes = event.attributes
        if event.kind == events.BRAKE:
            if attributes.get(events.BRAKE_ACTION) == "clear-origins":
                agent = jsontext.text_at(jsontext.value_of(read_payload(event)), "agent")
                steps.append((event.start_ns, Fleet.clear, agent))
            continue
        caller, route, direction = (
            caller_of(event),
            attributes.get(events.ROUTE, ""),
            attributes.get(events.A2A_DIRECTION),
        )
        steps.append((event.start_ns, Fleet.call, caller, event.index))
        if direction == "message":
            steps.append((event.start_ns, Fleet.send, caller, route, event.agent))
        elif UNANSWERED not in attributes:
            for origin in attributes.get(events.ORIGINS, ()):
                steps.append((event.end_ns, Fleet.receive, caller, (route, origin)))
    for now, step, *given in sorted(steps, key=itemgetter(0)):
        step(fleet, now / 1e9, *given)
    return fleet.at_calls


class Fleet:
    """Does to origins what the brake does, on the log's clock, which is in seconds."""

    def __init__(self, flow: FlowRules, window: float, listed: Iterable[str]) -> None:
        self.at_calls: dict[int, Collection[Origin]] = {}
        self.holders = lru_cache(CACHED_CALLERS)(holders_of)
        self._flow, self._window = flow, window
        self._agents = set(map(outermost, listed))
        self._until = defaultdict[str, dict[Origin, float]](dict)
        self._entries = defaultdict[str, Entries](dict)
        self._shared: dict[frozenset[Origin], frozenset[Origin]] = {}

    def call(self, now: float, caller: Caller, index: int) -> None:
        holders = self.holders(caller)
        self._agents.update(holders.agents)
        if origins := frozenset(self._live(now, holders.read_from)):
            self.at_calls[index] = self._shared.setdefault(origins, origins)

    def send(self, now: float, caller: Caller, route: str, receiver: str) -> None:
        holders = self.holders(caller)
        added = [(route, holders.origin)] + [TRUNCATED_CHAIN] * caller.chain_truncated
        self._pass_on(now, holders.read_from, [outermost(receiver)], added)

    def receive(self, now: float, caller: Caller, origin: Origin) -> None:
        senders = [outermost(origin[1].removeprefix("agent:"))] if origin[1].startswith("agent:") else []
        self._pass_on(now, senders, self._sharing_with(caller), [origin])

    def enter(self, now: float, caller: Caller, fresh: Collection[Origin], inherited: Collection[Origin]) -> None:
        """Content with these origins is in the caller's context, or has come back from a store."""
        self._pass_on(now, (), holders := self._sharing_with(caller), fresh)
        for holder in holders if inherited else ():
            self._gain(now, holder, Passing(self._flow, now, self._window).renew(self._held(holder), inherited))

    def clear(self, now: float, agent: str) -> None:
        self._until.pop(agent, None)
        self._entries.pop(agent, None)

    def forbidden_in(self, now: float, holders: Iterable[str]) -> list[Origin]:
        return sorted(set(filter(self._flow.matters, self._live(now, holders))))

    def carried(self, now: float, senders: Iterable[str], receiver: str) -> Collection[Origin]:
        return Passing(self._flow, now, self._window).carried(map(self._held, senders), self._held(receiver))

    def _sharing_with(self, caller: Caller) -> list[str]:
        holders = self.holders(caller)
        return [*holders.agents, *self._agents.intersection(holders.perhaps_users)]

    def _held(self, holder: str) -> Held:
        return Held(holder, self._until[holder], self._entries[holder])

    def _live(self, now: float, holders: Iterable[str]) -> list[Origin]:
        return [origin for holder in holders for origin, until in self._until[holder].items() if until > now]

    def _pass_on(self, now: float, senders: Iterable[str], holders: Iterable[str], added: Collection[Origin]) -> None:
        passing, given = Passing(self._flow, now, self._window), list(map(self._held, senders))
        for holder in holders:
            gained = passing.pass_on(given, self._held(holder)) if given else {}
            self._gain(now, holder, gained | dict.fromkeys(added, now + self._window))

    def _gain(self, now: float, holder: str, origins: Mapping[Origin, float]) -> None:
        held = self._until[holder]
        for given, until in origins.items():
            if given not in held and len(held) >= MAX_ORIGINS:
                held = self._until[holder] = {each: ends for each, ends in held.items() if ends > now}
            for origin in in_place_of(given, held, self._flow):
                held[origin] = max(held.get(origin, 0), until)
