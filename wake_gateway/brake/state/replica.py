"""This gateway's view of the state: it follows the store, holds the lease, and fails closed."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress

import msgspec

from wake_gateway.brake import metrics
from wake_gateway.brake.inflight import InFlight
from wake_gateway.brake.policy.charters import CompiledCharter
from wake_gateway.brake.policy.directives import Charter, Halt
from wake_gateway.brake.policy.rules import RuleSet
from wake_gateway.brake.policy.snapshot import InForce, PolicySnapshot
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.brake.precedence import Precedence
from wake_gateway.brake.state.database import StateError, StateUnavailable, Unreplicated
from wake_gateway.brake.state.migrations import migrate
from wake_gateway.brake.state.store import ReplicaLease, StateVersion, Store
from wake_gateway.config.changes import policy_of
from wake_gateway.config.file import Config
from wake_gateway.identity.caller import Caller

POLL_SECONDS = 0.25
POLL_TIMEOUT_SECONDS = 20
RENEWALS_PER_LEASE = 5
TRUSTED_LEASE = 0.9
"""A replica stops this early, in case its clock runs slower than the database's."""

logger = logging.getLogger(__name__)


def refusal(error: StateError) -> Denial:
    """The denial for a call that can't be checked. It doesn't say where the state is kept."""
    return Denial(
        (error.cause,), f"Wake refused this call: it can't check its brake ({error.cause}). Tell an operator."
    )


class Replica:
    """One gateway's copy of the directives in force, which it trusts only while it can follow the store."""

    def __init__(
        self, store: Store, config: Config, rules: RuleSet, on_read: Callable[[StateVersion, bool], Awaitable[None]]
    ) -> None:
        """`on_read(state, is_full_reload)` runs after each poll of the store, before `self.state` is replaced."""
        self.store = store
        self.id = secrets.token_hex(8)
        self.name = f"{socket.gethostname()}:{config.gateway.control_listen.port} (pid {os.getpid()})"
        self.lease = config.state.lease.seconds
        self.policy = policy_of(config)
        self.state = StateVersion()
        self.snapshot = PolicySnapshot([], rules)
        self.exchanges = InFlight()
        self.precedence = Precedence(store.may_query)
        self.unsaved: dict[str, Halt] = {}
        """Halts that the store would not take."""
        self.storing: dict[str, Halt] = {}
        """Halts that the store is slow to take."""
        self.unreplicated: dict[int, str] = {}
        """By version, why a change that was made here might not survive a failover."""
        self.error: StateError | None = StateUnavailable("the brake has not started")
        self.trusted_until = 0.0
        """On the monotonic clock. Past it, every call is refused."""
        self.rules_changed = asyncio.Event()
        self.poll_soon = asyncio.Event()
        self.poll_seconds = min(1, self.lease / RENEWALS_PER_LEASE) if store.uses_leases else POLL_SECONDS
        """The time between two polls of the store, unless `poll_soon` is set."""
        self._on_read = on_read
        self._stored: list[InForce] = []
        self._last_failure = "no answer"
        self._polling = asyncio.Lock()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._next_expiry = math.inf
        self._renewal_due = 0.0
        self._went_back = False

    def is_trusted(self) -> bool:
        return time.monotonic() < self.trusted_until

    def is_stored(self, halt_id: str) -> bool:
        return any(isinstance(each, Halt) and each.id == halt_id for each in self._stored)

    def untrusted_denial(self) -> Denial:
        """The refusal for a call that comes after `trusted_until`."""
        return refusal(self.error or self._lapse())

    async def follow(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._renewal_due - time.monotonic()):
                    await self.poll_soon.wait()
            self.precedence.measure_load()
            with self.precedence.hold_calls() if self.poll_soon.is_set() else nullcontext():
                self.poll_soon.clear()
                await self.catch_up()
            # The wall clock may have jumped past the timer.
            if time.time() >= self._next_expiry:
                self._cut_stopped()

    async def catch_up(self, to: StateVersion | None = None) -> None:
        """Enforces all that the store held when this was called, or all up `to` a change, unless it can't be read."""
        async with self._polling:
            if to and to.epoch == self.state.epoch and to.version <= self.state.version and not self.error:
                return
            try:
                before = self.state
                unrenewed = await self._poll()
                if self.store.uses_leases and self.state != before:
                    await self.store.run_priority(
                        self.store.acknowledge, self.id, self.state.epoch, self._lease_report()
                    )
                if unrenewed:
                    raise unrenewed
            except StateError as error:
                metrics.STORE_ERRORS.inc()
                self._last_failure = str(error)
                # A lease carries a replica over a short outage: no halt is confirmed without it until that ends.
                if self.error or not (isinstance(error, StateUnavailable) and self.store.uses_leases):
                    self.fail(error)
            except Exception as error:
                logger.exception("Wake could not read the brake's state")
                self.fail(StateError(f"can't read the brake's state in {self.store.place}: {error!r}"))

    def fail(self, error: StateError, *, quietly: bool = False) -> None:
        before, self.error, self.trusted_until = self.error, error, 0
        metrics.HEALTHY.set(0)
        if not quietly and str(before) != str(error):
            logger.warning("Wake refuses every call: %s", error)
        denial = refusal(error)
        self.exchanges.cut(lambda *_: denial)
        if before is None or before.cause != error.cause:
            self.notify_sdks()

    def rebuild(self, rules: RuleSet | None = None) -> None:
        """Enforces a change to `unsaved` or `storing`, or new flow rules."""
        self._enforce(
            PolicySnapshot([*self._stored, *(self.unsaved | self.storing).values()], rules or self.snapshot.rules)
        )
        self.notify_sdks()

    async def between_polls[T](self, work: Callable[[], T]) -> T:
        async with self._polling:
            return await self.store.run_priority(work)

    async def resign(self) -> None:
        self.fail(StateUnavailable("the gateway is stopping"), quietly=True)
        for timer in self._timers.values():
            timer.cancel()
        with suppress(StateError, TimeoutError):
            await asyncio.wait_for(self.store.run_priority(self.store.resign, self.id), 1)

    def maintain_store(self) -> Awaitable[None]:
        return self.store.run_background(self.store.maintain)

    def sweep_store(self) -> Awaitable[None]:
        serials = {charter.serial for charter in self.snapshot.charters}
        return self.store.run_background(self.store.runtime.sweep, self.state.version, serials)

    async def _poll(self) -> Unreplicated | None:
        """Reads the store and enforces what it holds. Gives the reason if that worked but the lease was not renewed."""
        asked, is_recovering, rules = time.monotonic(), self.error is not None, self.snapshot.rules
        if self.store.uses_leases:
            # A server may keep a connection open and never answer.
            self._set_timer("poll", max(self.lease, POLL_TIMEOUT_SECONDS), self.store.disconnect)
        # A renewal waits for the database's disk, which a halt should not have to do more than once.
        lease = self._lease_report() if is_recovering or asked >= self._renewal_due else None
        if lease:
            self._renewal_due = asked + self.poll_seconds
        state, snapshot, unrenewed = await self.store.run_priority(self._read, is_recovering, lease, rules)
        await self._on_read(state, is_recovering or self._went_back or state.epoch != self.state.epoch)
        before, self.state, self._went_back = self.state, state, False
        metrics.VERSION.set(state.version)
        if snapshot:
            self._stored = list(snapshot.directives.values())
            if self.unsaved or self.storing or rules is not self.snapshot.rules:
                self.rebuild()
            else:
                self._enforce(snapshot)
        if (before.epoch, before.rules_version) != (state.epoch, state.rules_version):
            self.notify_sdks()
        trusted_until = asked + self.lease * TRUSTED_LEASE if self.store.uses_leases else math.inf
        if time.monotonic() >= trusted_until or (self.error and not is_recovering):
            # Trust that ended during this poll is regained by the next, which has less to read.
            self.poll_soon.set()
        elif lease and not unrenewed:
            self._trust(trusted_until, is_first=not before.epoch)
        return unrenewed

    def _trust(self, until: float, *, is_first: bool) -> None:
        if self.error:
            logger.log(logging.DEBUG if is_first else logging.WARNING, "Wake has the brake's state, and takes calls")
            self.notify_sdks()
        self.error, self.trusted_until, self._last_failure = None, until, "no answer"
        metrics.HEALTHY.set(1)
        self._set_timer("lease", until - time.monotonic(), self._lapse)

    def _read(
        self, is_recovering: bool, lease: ReplicaLease | None, rules: RuleSet
    ) -> tuple[StateVersion, PolicySnapshot | None, Unreplicated | None]:
        if is_recovering:
            migrate(self.store)
        if lease or not self.store.uses_leases:
            self.store.check()
        if is_recovering:
            self._require_continuity(self.store.read_version())
        # The lease comes first. Whoever found it lapsed had stored their halt by then, so the read below finds it.
        unrenewed = None
        try:
            if lease:
                self.store.renew(self.id, self.state.epoch, lease)
        except Unreplicated as error:
            unrenewed = error
        # A state that went back in time uses its version numbers again, for other changes.
        last = StateVersion() if self._went_back else self.state
        state, stored = self.store.since(last)
        self._require_continuity(state)
        if (state.epoch, state.version) == (last.epoch, last.version):
            return state, None, unrenewed
        known = {each.id: each for each in self._stored}
        directives = [
            CompiledCharter(body, serial) if isinstance(body, Charter) else body or known[name]
            for name, serial, body in stored
        ]
        return state, PolicySnapshot(directives, rules), unrenewed

    def _require_continuity(self, state: StateVersion) -> None:
        known = self.state
        if state.epoch == known.epoch and state.version < known.version:
            self._went_back = True
            raise StateError(f"the brake's state in {self.store.place} went back in time, and may have lost halts")
        if known.epoch and state.epoch != known.epoch and state.reset_at <= known.reset_at:
            raise StateError(f"the brake's state in {self.store.place} was replaced by another, without its halts")

    def _lease_report(self) -> ReplicaLease:
        return ReplicaLease(
            self.name, self.state.version, self.lease, msgspec.json.encode(self.exchanges.cuts), self.policy
        )

    def _lapse(self) -> StateError:
        error = StateUnavailable(f"this replica could not renew its lease ({self._last_failure})")
        if self.error is None:
            self.fail(error)
            # Frees the threads that calls and halts are waiting on.
            self.store.disconnect()
        return error

    def _enforce(self, snapshot: PolicySnapshot) -> None:
        before, self.snapshot = self.snapshot, snapshot
        if any(halt.id not in before.directives for halt in snapshot.halts) or snapshot.next_expiry() <= time.time():
            self._cut_stopped()
        else:
            self._await_expiry()
        before.clear_caches()
        counts = {
            "halt": len(snapshot.halts),
            "quarantine": len(snapshot.quarantines),
            "charter": len(snapshot.charters),
        }
        for kind, count in (counts | {"flow_rule": len(snapshot.flow.rules)}).items():
            metrics.IN_FORCE.labels(kind).set(count)
        metrics.UNSAVED.set(len(self.unsaved))

    def _cut_stopped(self) -> None:
        """Cuts the exchanges that a halt or an expired charter applies to."""
        snapshot, now = self.snapshot, time.time()
        any_expired = snapshot.next_expiry() <= now

        def check(caller: Caller, receiver: str | None) -> Denial | None:
            denial = snapshot.halted(caller, receiver)
            return denial or (snapshot.expired(caller, receiver, now) if any_expired else None)

        self.exchanges.cut(check)
        for listener in self.exchanges.after_stop:
            listener(check)
        self._await_expiry(now)

    def _await_expiry(self, now: float = 0) -> None:
        self._next_expiry = self.snapshot.next_expiry(now)
        self._set_timer("expiry", self._next_expiry - time.time(), self._cut_stopped)

    def _set_timer(self, name: str, delay: float, callback: Callable[[], object]) -> None:
        if name in self._timers:
            self._timers[name].cancel()
        if delay < math.inf:
            self._timers[name] = asyncio.get_running_loop().call_later(delay, callback)

    def notify_sdks(self) -> None:
        self.rules_changed.set()
        self.rules_changed = asyncio.Event()
