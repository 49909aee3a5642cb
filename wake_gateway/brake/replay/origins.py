"""The origins that each agent had at one moment of the log."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from wake.schema.names import outermost
from wake_gateway.brake.policy.flow import MAX_ORIGINS, TRUNCATED_CHAIN, FlowRules, Origin
from wake_gateway.brake.tracking.agents import CACHED_CALLERS, holders_of
from wake_gateway.brake.tracking.origin_entries import Entries, Held, Passing, in_place_of
from wake_gateway.identity.caller import Caller


class Fleet:
    """Does to origins what the brake does, on the log's clock, which is in seconds."""

    def __init__(self, flow: FlowRules, window: float, listed: Iterable[str]) -> None:
        self.holders = lru_cache(CACHED_CALLERS)(holders_of)
        self._flow, self._window = flow, window
        self._agents = set(map(outermost, listed))
        self._until = defaultdict[str, dict[Origin, float]](dict)
        self._entries = defaultdict[str, Entries](dict)

    def saw(self, caller: Caller) -> None:
        self._agents.update(self.holders(caller).agents)

    def origins_of(self, now: float, caller: Caller) -> Collection[Origin]:
        return set(self._live(now, self.holders(caller).read_from))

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

    def clear(self, agent: str) -> None:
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
