"""The origins of the content that has entered each agent.

An agent shares its origins with its sub-agents and instances. So they are stored under the outermost name alone,
the holder, and a new sub-agent or instance neither starts clean nor takes memory.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from wake_gateway.brake.policy.flow import MAX_ORIGINS, FlowRules, Origin
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import ExpiringRow
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.state.write_behind import BY_ITEM, WriteBehind
from wake_gateway.brake.tracking import origin_rows
from wake_gateway.brake.tracking.origin_entries import REMEMBERED_WINDOWS, Entries, Held, Passing, in_place_of
from wake_gateway.brake.tracking.origin_rows import Expiries

CACHED_ORIGINS = 100_000
SLACK = 1 / 16
"""A stored origin lasts this much of a window longer than it must, so that a busy stream seldom writes."""


class _Expiry(msgspec.Struct):
    """When an origin ends, and when its row in the store does."""

    until: float = 0
    stored: float = 0


class _Holding(msgspec.Struct):
    """One holder's origins. `violated` has a bit for each rule that they violate, and perhaps for others."""

    origins: dict[Origin, _Expiry] = {}
    violated: int = 0
    entries: Entries = {}
    """Only in memory. After a restart each origin counts as a new entry, and so passes on once more."""


class _Origins:
    """Records origins in the store, and caches enough to skip the writes that would add nothing."""

    def __init__(self, store: Store, flow: FlowRules, window: float) -> None:
        self._store, self._flow, self._window = store, flow, window
        self._holdings: OrderedDict[str, _Holding] = OrderedDict()
        self._size = 0
        self._behind = WriteBehind(store, BY_ITEM, CACHED_ORIGINS)

    def configure(self, flow: FlowRules, window: float) -> None:
        self._flow, self._window = flow, window
        for holding in self._holdings.values():
            holding.violated = -1
            # A new rule may forbid an origin whose row is still unsaved. Its next content must wait for the store.
            for expiry in holding.origins.values() if self._behind.unsaved else ():
                expiry.stored = 0

    def forget(self, holder: str | None = None) -> None:
        """Drops the cache, or one holder's part of it."""
        for name in list(self._holdings) if holder is None else self._holdings.keys() & {holder}:
            self._size -= 1 + len(self._holdings.pop(name).origins)

    def add(self, holders: Iterable[str], origins: Collection[Origin]) -> Future[None] | None:
        """The content may pass on return, or else when the future is done."""
        until = time.time() + self._window
        due: list[tuple[str, Origin, _Expiry]] = []
        for holder in holders:
            holding = self._holdings.get(holder) or self._load(holder)
            for origin in origins:
                if (expiry := holding.origins.get(origin)) is not None and expiry.stored >= until:
                    expiry.until = until
                else:
                    due += self._extend(holder, holding, {origin: until})
        return self._write(due) if due else None

    async def flush(self) -> None:
        """Finishes the writes that no content waited for."""
        await self._behind.save()

    def _extend(
        self, holder: str, holding: _Holding, origins: Mapping[Origin, float]
    ) -> list[tuple[str, Origin, _Expiry]]:
        """Gives those whose rows must be written."""
        due = []
        for given, until in origins.items():
            if given not in holding.origins and len(holding.origins) >= MAX_ORIGINS:
                self._set_origins(holding, holding.origins, time.time())
            for origin in in_place_of(given, holding.origins, self._flow):
                if (expiry := holding.origins.get(origin)) is None:
                    expiry = holding.origins[origin] = _Expiry()
                    holding.violated |= self._flow.violated_by(origin)
                    self._size += 1
                expiry.until = max(expiry.until, until)
                if expiry.stored < until:
                    due.append((holder, origin, expiry))
        return due

    def _write(self, due: list[tuple[str, Origin, _Expiry]]) -> Future[None] | None:
        self._shrink()
        rows = [origin_rows.row(holder, origin, each.until + self._window * SLACK) for holder, origin, each in due]

        def save(write: Callable[[list[ExpiringRow]], object]) -> None:
            write(rows)
            for (_, _, expiry), row in zip(due, rows, strict=True):
                expiry.stored = max(expiry.stored, row.until)

        if self._flow.watches_all or any(self._flow.violated_by(origin) for _, origin, _ in due):
            return self._store.submit_write(save, self._store.runtime.put)
        # Content that no rule forbids waits for neither the network nor a full disk.
        save(self._behind.write)
        return None

    def _load(self, holder: str) -> _Holding:
        self._shrink()
        self._size += 1
        return self._holdings.setdefault(holder, _Holding())

    def _shrink(self) -> None:
        while self._size > CACHED_ORIGINS:
            self._size -= 1 + len(self._holdings.popitem(last=False)[1].origins)

    def _set_origins(self, holding: _Holding, origins: dict[Origin, _Expiry], now: float) -> None:
        """Replaces the holding's origins with those of `origins` that have not expired."""
        live = {origin: expiry for origin, expiry in origins.items() if expiry.until > now}
        self._size += len(live) - len(holding.origins)
        holding.origins, holding.violated = live, 0
        for origin in live:
            holding.violated |= self._flow.violated_by(origin)


class LocalOrigins(_Origins):
    """Origins in a store that only this gateway writes, so that the cache can answer every question."""

    def may_violate(self, holders: Iterable[str], rules: int) -> bool:
        """False if it is certain that no origin of `holders` violates one of `rules`."""
        for holder in holders:  # noqa: SIM110 (a generator costs twice as much)
            if (self._holdings.get(holder) or self._load(holder)).violated & rules:
                return True
        return False

    async def of(self, holders: Sequence[str]) -> Collection[Origin]:
        return self._cached(holders)

    def pass_on(self, senders: Sequence[str], holders: Sequence[str], *added: Origin) -> Future[None] | None:
        """Gives `holders` the senders' origins, and `added`."""
        passing, given = Passing(self._flow, time.time(), self._window), list(map(self._held, senders))
        self._gain({holder: passing.pass_on(given, self._held(holder)) for holder in holders})
        return self.add(holders, added)

    def renew(self, holders: Sequence[str], origins: Collection[Origin]) -> Future[None] | None:
        """Keeps origins that came by talk for another window."""
        passing = Passing(self._flow, time.time(), self._window)
        return self._gain({holder: passing.renew(self._held(holder), origins) for holder in holders})

    async def forbidden_in(self, holders: Sequence[str]) -> Collection[Origin]:
        if not (self._flow.watches_all or self.may_violate(holders, -1)):
            return ()
        return sorted(filter(self._flow.matters, self._cached(holders)))

    async def carried(self, senders: Sequence[str], receiver: str) -> Collection[Origin]:
        return Passing(self._flow, time.time(), self._window).carried(map(self._held, senders), self._held(receiver))

    def _held(self, holder: str) -> Held:
        holding = self._holdings.get(holder) or self._load(holder)
        return Held(holder, {origin: expiry.until for origin, expiry in holding.origins.items()}, holding.entries)

    def _gain(self, gained: Mapping[str, Mapping[Origin, float]]) -> Future[None] | None:
        due = []
        for holder, origins in gained.items():
            due += self._extend(holder, self._holdings.get(holder) or self._load(holder), origins)
        return self._write(due) if due else None

    async def listed(self, holders: Collection[str] | None) -> Expiries:
        """Includes the origins that wait for room on the disk, and leaves out the slack where the cache knows it."""
        with suppress(StateError):
            await self.flush()
        return await self._store.run_background(self._read_exact, holders)

    def _read_exact(self, holders: Collection[str] | None) -> Expiries:
        unsaved = [row for row in self._behind.unsaved.copy().values() if holders is None or row.name in holders]
        found = origin_rows.read(self._store.runtime, holders, unsaved)
        for holder, stored in found.items():
            if holding := self._holdings.get(holder):
                found[holder] = {origin: holding.origins.get(origin, _Expiry()).until for origin in stored}
        return found

    def _load(self, holder: str) -> _Holding:
        stored = origin_rows.read(self._store.runtime, [holder]).get(holder, {})
        holding = super()._load(holder)
        self._set_origins(holding, {origin: _Expiry(until, until) for origin, until in stored.items()}, 0)
        return holding

    def _cached(self, holders: Sequence[str]) -> Collection[Origin]:
        now, found = time.time(), set[Origin]()
        for holder in holders:
            holding = self._holdings.get(holder) or self._load(holder)
            live = [origin for origin, expiry in holding.origins.items() if expiry.until > now]
            if len(live) < len(holding.origins) or holding.violated < 0:
                self._set_origins(holding, holding.origins, now)
            found.update(live)
        return found


class SharedOrigins(_Origins):
    """Origins in a store that other replicas write too. The cache has only this one's writes, so reads skip it."""

    def __init__(self, store: Store, flow: FlowRules, window: float) -> None:
        super().__init__(store, flow, window)
        self._postponed: OrderedDict[tuple[Sequence[str], Sequence[str]], None] = OrderedDict()
        self._flushing = asyncio.Lock()

    def may_violate(self, holders: Iterable[str], rules: int) -> bool:
        return True

    async def of(self, holders: Sequence[str]) -> Collection[Origin]:
        found = await self._store.query(origin_rows.read, self._store.runtime, holders)
        return {origin for origins in found.values() for origin in origins}

    async def forbidden_in(self, holders: Sequence[str]) -> Collection[Origin]:
        return sorted(filter(self._flow.matters, await self.of(holders)))

    async def carried(self, senders: Sequence[str], receiver: str) -> Collection[Origin]:
        held = await self._store.query(origin_rows.read_held, self._store.runtime, {*senders, receiver})
        return self._passing().carried([held[each] for each in senders], held[receiver])

    def renew(self, holders: Sequence[str], origins: Collection[Origin]) -> Future[None] | None:
        return self._store.submit_write(self._renew, holders, origins)

    def pass_on(self, senders: Sequence[str], holders: Sequence[str], *added: Origin) -> Future[None] | None:
        if self._flow.rules or self._flow.watches_all:
            return self._store.submit_write(self._copy, senders, holders, added)
        # With no rules, `flush` does the copying. It goes in order of last message, so an origin follows a chain.
        self._postponed[senders, holders] = None
        self._postponed.move_to_end((senders, holders))
        return self.add(holders, added)

    async def listed(self, holders: Collection[str] | None) -> Expiries:
        await self.flush()
        return await self._store.run_background(origin_rows.read, self._store.runtime, holders)

    async def flush(self) -> None:
        async with self._flushing:
            await super().flush()
            for senders, holders in list(self._postponed):
                del self._postponed[senders, holders]
                try:
                    await self._store.run_background(self._copy, senders, holders, ())
                except BaseException:
                    self._postponed[senders, holders] = None
                    self._postponed.move_to_end((senders, holders), last=False)
                    raise

    def _copy(self, senders: Sequence[str], holders: Sequence[str], added: Sequence[Origin]) -> None:
        held, passing = origin_rows.read_held(self._store.runtime, {*senders, *holders}), self._passing()
        given, until = [held[each] for each in senders], time.time() + self._window
        gained = {}
        for holder in holders:
            due = [each for each in added if held[holder].until.get(each, 0) < until]
            gained[holder] = passing.pass_on(given, held[holder]) | dict.fromkeys(due, until + self._window * SLACK)
        self._put(held, gained, passing)

    def _renew(self, holders: Sequence[str], origins: Collection[Origin]) -> None:
        held, passing = origin_rows.read_held(self._store.runtime, holders), self._passing()
        until = time.time() + self._window
        due = {name: [each for each in origins if one.until.get(each, 0) < until] for name, one in held.items()}
        self._put(held, {name: passing.renew(one, due[name]) for name, one in held.items()}, passing)

    def _passing(self) -> Passing:
        return Passing(self._flow, time.time(), self._window, self._window * SLACK)

    def _put(self, held: Mapping[str, Held], gained: Mapping[str, Mapping[Origin, float]], passing: Passing) -> None:
        rows, remembered = [], time.time() + self._window * REMEMBERED_WINDOWS
        for holder, origins in gained.items():
            live = set(held[holder].until)
            for given, until in origins.items():
                live.update(kept := in_place_of(given, live, self._flow))
                rows += [origin_rows.row(holder, origin, until) for origin in kept]
        self._store.runtime.put(rows)
        # Second, since an entry without its origin would keep that origin from ever coming.
        self._store.runtime.put(
            origin_rows.entries_row(*key, each, remembered) for key, each in passing.changed.items()
        )
