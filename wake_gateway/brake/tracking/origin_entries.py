"""How origins pass from one agent to another. It reads no store and no clock.

Each entry of content gives each agent that it reaches one full window. So that talk can't keep an origin alive for
ever, an agent remembers which entries it has had, and one that comes back renews nothing.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from wake_gateway.brake.policy.flow import EVERY, MAX_ORIGINS, UNLISTED, FlowRules, Origin

MAX_ENTRIES = 16
"""Of one origin in one holder. One that has been forgotten counts as new."""
REMEMBERED_WINDOWS = 32


class Entry(NamedTuple):
    """The latest time that an origin's content entered one agent, as a holder that it reached knows it."""

    entered: float
    reached: float
    lasts: float


type Entries = dict[Origin, dict[str, Entry]]
"""For each origin, by the agent that its content entered first."""


class Held(NamedTuple):
    """What one holder has: when each origin expires, and the entries that it has had."""

    name: str
    until: Mapping[Origin, float]
    entries: Entries


class Passing:
    """One message's effect on origins. It changes the `entries` that it is given, and lists them in `changed`."""

    def __init__(self, flow: FlowRules, now: float, window: float, slack: float = 0) -> None:
        """`slack` is how much later than its true expiry an origin's `until` may be."""
        self.changed: dict[tuple[str, Origin], dict[str, Entry]] = {}
        self._flow, self._now, self._window = flow, now, window
        self._lasts = now + window + slack

    def pass_on(self, senders: Iterable[Held], receiver: Held) -> dict[Origin, float]:
        """When each origin that the receiver gains or renews will expire."""
        gained: dict[Origin, float] = {}
        for sender in senders:
            for origin, until in sender.until.items():
                if until <= self._now or sender.name == receiver.name:
                    continue
                if not self._flow.matters(origin):
                    # No verdict depends on it, so it is not worth remembering its entries.
                    if until > max(receiver.until.get(origin, 0), gained.get(origin, 0)):
                        gained[origin] = until
                elif new := self._new_entries(sender, receiver, origin):
                    given = {first: Entry(each.entered, self._now, self._lasts) for first, each in new.items()}
                    self._set(receiver, origin, self._entries(receiver, origin) | given)
                    gained[origin] = self._lasts
        return gained

    def carried(self, senders: Iterable[Held], receiver: Held) -> set[Origin]:
        """The origins that this talk is bringing to the receiver, or first brought less than a window ago."""
        found = set()
        for sender in senders:
            for origin, until in sender.until.items():
                if until > self._now and self._flow.matters(origin):
                    had, recent = self._entries(receiver, origin), self._now - self._window
                    if self._new_entries(sender, receiver, origin) or any(
                        first in had and first != receiver.name and had[first].reached > recent
                        for first in self._entries(sender, origin)
                    ):
                        found.add(origin)
        return found

    def renew(self, holder: Held, origins: Iterable[Origin]) -> dict[Origin, float]:
        """Talk that brought these is still in the holder's context. That keeps them there, and is no new entry."""
        for origin in origins:
            if entries := self._entries(holder, origin):
                first = max(entries, key=lambda each: (each != holder.name, entries[each].reached))
                self._set(holder, origin, entries | {first: entries[first]._replace(lasts=self._lasts)})
        return dict.fromkeys(origins, self._lasts)

    def _new_entries(self, sender: Held, receiver: Held, origin: Origin) -> dict[str, Entry]:
        had = self._entries(receiver, origin)
        return {
            first: entry
            for first, entry in self._entries(sender, origin).items()
            if entry.lasts > self._now
            and first != receiver.name
            and (first not in had or had[first].entered < entry.entered)
        }

    def _entries(self, holder: Held, origin: Origin) -> dict[str, Entry]:
        """An origin that lasts longer than any entry explains has entered the holder itself."""
        entries, until = holder.entries.get(origin, {}), holder.until.get(origin, 0)
        if until > max((self._now, *(each.lasts for each in entries.values()))):
            entered = until - self._window
            entries = self._set(holder, origin, entries | {holder.name: Entry(entered, entered, until)})
        return entries

    def _set(self, holder: Held, origin: Origin, entries: dict[str, Entry]) -> dict[str, Entry]:
        if len(entries) > MAX_ENTRIES:
            entries = dict(sorted(entries.items(), key=lambda each: (each[1].lasts, each[1].entered))[-MAX_ENTRIES:])
        holder.entries[origin] = self.changed[holder.name, origin] = entries
        if len(holder.entries) > 2 * MAX_ORIGINS:
            del holder.entries[next(iter(holder.entries))]
        return entries


def in_place_of(origin: Origin, live: Collection[Origin], flow: FlowRules) -> list[Origin]:
    """What to record for an origin. Past the limit, one that the same rules forbid is renewed in its place."""
    if len(live) < MAX_ORIGINS or origin in live or origin[1] == EVERY:
        return [origin]
    rules, found = flow.violated_by(origin), [UNLISTED] * flow.watches_all
    if rules:
        found.append(next((each for each in live if flow.violated_by(each) == rules and each[1] != EVERY), origin))
    return found
