"""Watches agents' calls for [[breakers]], and halts or tells when one trips."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from msgspec import Raw

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.breakers import sharing
from wake_gateway.brake.breakers.counts import REFUSED, Counts, fingerprint_of
from wake_gateway.brake.breakers.sharing import Observation, SharedObservations
from wake_gateway.brake.control.commands import ControlService
from wake_gateway.brake.policy.selector import CallNames, Selector, SelectorIndex, chosen
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.config.file import Config
from wake_gateway.config.policies.breakers import BreakerSettings

MAX_COUNTED = 50_000
"""Pairs of an agent and a breaker. Past it, the one that has been idle longest starts again."""
# No fault of the agent's, or a refusal after which it is told to call again.
_UNCOUNTED_CAUSES = ("halt-", "approval:", "unreadable-state", "uninitialized-state", "unknown-caller")

logger = logging.getLogger(__name__)


class Breakers:
    """Counts each agent's repeats and refusals. No method waits."""

    def __init__(self, brake: Brake, config: Config) -> None:
        self._brake = brake
        self._counts: BoundedDict[tuple[str, BreakerSettings], Counts] = BoundedDict(MAX_COUNTED)
        self._halted_at: BoundedDict[str, float] = BoundedDict(MAX_COUNTED)
        self._logged_at: BoundedDict[str, float] = BoundedDict(MAX_COUNTED)
        self._shared = None if brake.store.is_exclusive else SharedObservations(brake.store, brake.replica.id)
        self._sharing: asyncio.Task[None] | None = None
        self._halting: set[asyncio.Task[None]] = set()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """With any breakers, call it on the event loop. One whose table is unchanged keeps its counts."""
        self._breakers = breakers = config.breakers
        self._by_id = {each.id: each for each in breakers}
        self._selectors = SelectorIndex(
            [Selector(each.callers, each.receivers, each.routes, each.tools, each.path_prefixes) for each in breakers]
        )
        self.counts_repeats = any(each.repeats for each in breakers)
        self.counts_refusals = any(each.refusals for each in breakers)
        if not breakers:
            self.close()
            return
        self._loop = asyncio.get_running_loop()
        if self._shared is not None and self._sharing is None:
            self._sharing = self._loop.create_task(self._keep_sharing(self._shared))

    def close(self) -> None:
        if self._sharing is not None:
            self._sharing.cancel()
            self._sharing = None

    def answered(self, call: Call, result: bytes | Raw) -> None:
        if watching := [each.id for each in self._selecting(call) if each.repeats]:
            self._observe(call, watching, fingerprint_of(call.route, call.tool, call.arguments, result))

    def refused(self, calls: Sequence[Call], cause: str) -> None:
        """The calls of one request are refused together, and count once."""
        watching = {each.id for call in calls for each in self._selecting(call) if each.refusals}
        if watching and not cause.startswith(_UNCOUNTED_CAUSES):
            self._observe(calls[0], sorted(watching), REFUSED)

    def _selecting(self, call: Call) -> list[BreakerSettings]:
        return chosen(self._selectors.matching_all(CallNames.of(call)), self._breakers)

    def _observe(self, call: Call, breakers: list[str], fingerprint: bytes) -> None:
        seen = Observation(time.time(), call.caller.name, breakers, fingerprint, self._brake.replica.id)
        if self._shared is None:
            self._count(seen)
        else:
            self._shared.unsent.append(seen)

    async def _keep_sharing(self, shared: SharedObservations) -> None:
        while True:
            await asyncio.sleep(sharing.ROUND_SECONDS)
            try:
                for seen in await shared.exchange():
                    self._count(seen)
            except Exception:
                logger.exception("Wake could not count calls for its breakers")

    def _count(self, seen: Observation) -> None:
        """Every replica counts alike, and the one that passed the last call acts."""
        if seen.time <= self._halted_at.get(seen.agent, 0):
            return
        for breaker in filter(None, map(self._by_id.get, seen.breakers)):
            counts = self._counts.get(key := (seen.agent, breaker)) or Counts(breaker)
            self._counts.put(key, counts)
            if why := counts.add(seen.fingerprint, seen.time):
                del self._counts[key]
                if breaker.action == "halt":
                    # Calls that came before the halt must not trip it again.
                    self._halted_at.put(seen.agent, time.time() + sharing.ROUND_SECONDS * bool(self._shared))
                if seen.replica == self._brake.replica.id:
                    self._trip(breaker, seen.agent, why)

    def _trip(self, breaker: BreakerSettings, agent: str, why: str) -> None:
        if breaker.action == "notify":
            text = f"{agent} tripped the breaker {breaker.id}, and is not halted: {why}."
            self._brake.notices.send("breaker", subject := f"{breaker.id} {agent}", text)
            # Once in a period, or a flood of calls would be a flood of events.
            if time.time() >= self._logged_at.get(subject, 0) + breaker.per.seconds:
                self._logged_at.put(subject, time.time())
                self._brake.record_change("trip", f"breaker:{breaker.id}", {"agent": agent, "reason": why})
        else:
            self._start(self._halt(f"breaker:{breaker.id}", agent, f"the breaker {breaker.id} tripped, because {why}"))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """In a task of its own, since the halt cuts the exchange that tripped it."""
        self._halting.add(task := self._loop.create_task(work))
        task.add_done_callback(self._halting.discard)

    async def _halt(self, operator: str, agent: str, reason: str) -> None:
        if any(halt.operator == operator and agent in halt.agents for halt in self._brake.replica.snapshot.halts):
            return
        try:
            await ControlService(self._brake).halt(operator, (agent,), reason=reason, force=True)
        except Exception:
            logger.exception("Wake could not halt %r for %s", agent, operator)
