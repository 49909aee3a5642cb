"""Watches agents' calls for [[breakers]], and halts or tells when one trips."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.breakers import sharing
from wake_gateway.brake.breakers.counts import MAX_PARSED_BYTES, REFUSED, Counts, Track, fingerprint_of
from wake_gateway.brake.breakers.sharing import Observation, SharedObservations
from wake_gateway.brake.control.commands import ControlService
from wake_gateway.brake.policy.selector import CallNames, SelectionCache, Selector, SelectorIndex, chosen
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.config.file import Config
from wake_gateway.config.policies.breakers import BreakerSettings

MAX_COUNTED = 50_000
"""Of agents. Past it, the one that has been idle longest starts again."""
MAX_BATCH = 32
"""Answers cost less to count together, so up to this many wait, for as long as none of them could trip a breaker."""
KNOWN_OCCASIONS = 64
# No fault of the agent's, or a refusal after which it is told to call again.
_UNCOUNTED_CAUSES = ("halt-", "approval:", "unreadable-state", "uninitialized-state", "unknown-caller")

logger = logging.getLogger(__name__)


type _Answer = tuple[float, str, Sequence[str], Track, str | None, tuple[str, str | None, bytes, bytes]]


class _Agent:
    """One agent's counts, by breaker and track."""

    __slots__ = ("counts", "is_near_trip", "occasions")

    def __init__(self) -> None:
        self.counts: dict[tuple[str, Track], Counts] = {}
        self.is_near_trip = False
        self.occasions: deque[str] | None = None

    def is_new(self, occasion: str) -> bool:
        known = self.occasions = self.occasions or deque(maxlen=KNOWN_OCCASIONS)
        if is_new := occasion not in known:
            known.append(occasion)
        return is_new


class Breakers:
    """Counts each agent's repeats and refusals. No method waits."""

    def __init__(self, brake: Brake, config: Config) -> None:
        self._brake = brake
        self._agents: BoundedDict[str, _Agent] = BoundedDict(MAX_COUNTED)
        self._uncounted: list[_Answer] = []
        self._halted_at: BoundedDict[str, float] = BoundedDict(MAX_COUNTED)
        self._logged_at: BoundedDict[str, float] = BoundedDict(MAX_COUNTED)
        self._shared = None if brake.store.is_exclusive else SharedObservations(brake.store, brake.replica.id)
        self._sharing: asyncio.Task[None] | None = None
        self._halting: set[asyncio.Task[None]] = set()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """With any breakers, call it on the event loop. One whose table is unchanged keeps its counts."""
        self._count_answers()
        self._breakers = breakers = config.breakers
        self._by_id = {each.id: each for each in breakers}
        self._watching = SelectionCache(lambda call: [each.id for each in self._selecting(call) if each.repeats])
        self._batch = min([MAX_BATCH, *(each.repeats // 2 for each in breakers if each.repeats)])
        for agent in self._agents.values():
            agent.counts = {key: it for key, it in agent.counts.items() if it.settings == self._by_id.get(key[0])}
            agent.is_near_trip = True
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

    def answered(self, call: Call, result: bytes | Raw, occasion: str | None = None) -> None:
        """A call that is reported again with the same `occasion` counts once."""
        if watching := self._watching.of(call):
            name, asked = call.caller.name, bytes(call.arguments or b"")
            track = Track.LOCAL if call.is_local else Track.ROUTED if call.model is None else Track.MODEL
            said = call.route, call.tool, asked, bytes(result)
            self._uncounted.append((time.time(), name, watching, track, occasion, said))
            if (
                len(self._uncounted) >= self._batch
                or len(asked) + len(result) > MAX_PARSED_BYTES
                or ((agent := self._agents.get(name)) is not None and agent.is_near_trip)
            ):
                self._count_answers()

    def refused(self, calls: Sequence[Call], cause: str) -> None:
        """The calls of one request are refused together, and count once."""
        watching = {each.id for call in calls for each in self._selecting(call) if each.refusals}
        if watching and not cause.startswith(_UNCOUNTED_CAUSES):
            self._count_answers()
            now, name = time.time(), calls[0].caller.name
            self._observe(Observation(now, name, sorted(watching), REFUSED, self._brake.replica.id))

    def _selecting(self, call: Call) -> list[BreakerSettings]:
        """One that names no tools watches local tools too."""
        found = chosen(self._selectors.matching_all(CallNames.of(call)), self._breakers)
        if call.is_local:
            found += [each for each in self._selecting(replace(call, is_local=False)) if each.tools is None]
        return found

    def _count_answers(self) -> None:
        answers, self._uncounted = self._uncounted, []
        for when, name, watching, track, occasion, said in answers:
            self._observe(
                Observation(when, name, watching, fingerprint_of(*said), self._brake.replica.id, track, occasion)
            )

    def _observe(self, seen: Observation) -> None:
        if self._shared is None:
            self._count(seen)
        else:
            self._shared.unsent.append(seen)

    async def _keep_sharing(self, shared: SharedObservations) -> None:
        while True:
            await asyncio.sleep(sharing.ROUND_SECONDS)
            try:
                self._count_answers()
                for seen in await shared.exchange():
                    self._count(seen)
            except Exception:
                logger.exception("Wake could not count calls for its breakers")

    def _count(self, seen: Observation) -> None:
        """Every replica counts alike, and the one that passed the last call acts."""
        if seen.time <= self._halted_at.get(seen.agent, 0):
            return
        self._agents.put(seen.agent, agent := self._agents.get(seen.agent) or _Agent())
        if seen.occasion is not None and not agent.is_new(seen.occasion):
            return
        for breaker in filter(None, map(self._by_id.get, seen.breakers)):
            if (counts := agent.counts.get(key := (breaker.id, seen.track))) is None:
                counts = agent.counts[key] = Counts(breaker)
            if why := counts.add(seen.fingerprint, seen.time):
                # One loop may show on several tracks, and trips it once.
                agent.counts = {key: each for key, each in agent.counts.items() if key[0] != breaker.id}
                if breaker.action == "halt":
                    # Calls that came before the halt must not trip it again.
                    self._halted_at.put(seen.agent, time.time() + sharing.ROUND_SECONDS * bool(self._shared))
                if seen.replica == self._brake.replica.id:
                    self._trip(breaker, seen.agent, why)
        agent.is_near_trip = False
        for counts in agent.counts.values():
            agent.is_near_trip |= counts.could_trip_within(self._batch)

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
