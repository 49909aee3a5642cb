"""Gathers what rules must know about a request: the origins of its callers, and who vouches for their values."""

from collections.abc import Collection, Sequence

from wake_gateway.brake.policy.evaluate import Judgements, rules_to_judge
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.tracking.agents import AgentRegistry
from wake_gateway.brake.tracking.origins import LocalOrigins, SharedOrigins
from wake_gateway.brake.values.marks import UNFOLLOWED
from wake_gateway.brake.values.service import ContentTracking
from wake_gateway.identity.caller import Caller

type Facts = tuple[dict[Caller, Collection[Origin]], Judgements]


class FactFinder:
    """Takes the content's steps that admission needs. Its coroutines raise StateError."""

    def __init__(self, content: ContentTracking, origins: LocalOrigins | SharedOrigins, agents: AgentRegistry) -> None:
        self._content, self._origins, self._agents = content, origins, agents

    async def gather(self, calls: Sequence[Call], snapshot: PolicySnapshot) -> Facts:
        """Stops at a halted call, which is refused whatever the facts."""
        origins: dict[Caller, Collection[Origin]] = {}
        judgements = {}
        for position, call in enumerate(calls):
            match, caller, trace = snapshot.match(call), call.caller, call.trace
            if match.halted:
                break
            if self._content.storage.has_wrong_key:
                await self._content.note_unfollowed(caller)
            if trace is not None:
                trace.is_followed, trace.asked_about = True, b""
                if trace.prompt is not None:
                    await self._content.read_context(call, trace, runs_tools=len(calls) > 1 or bool(call.follows))
            if (match.rules or match.reads_origins) and not (caller.chain_truncated or caller in origins):
                holders = self._agents.holders(caller).read_from
                if match.reads_origins or call.follows or self._origins.may_violate(holders, match.rules):
                    origins[caller] = await self._origins.of(holders)
            has_origins = origins or caller.chain_truncated or call.follows
            if has_origins and (rules := rules_to_judge(call, snapshot, origins)):
                held = origins.get(caller) or await self._origins.of(self._agents.holders(caller).read_from)
                # A rule with no judgement fires.
                if UNFOLLOWED not in held:
                    judgements[position] = await self._content.judge(call, snapshot.flow, rules)
        return origins, judgements

    async def note_sent(self, calls: Sequence[Call]) -> None:
        """The calls are about to leave. What they carry is a fact about later ones."""
        for call in calls:
            if (
                call.trace is not None
                and (call.tool is not None or call.is_message)
                and not (call.is_run_by_provider or self._content.is_known_idle(call.caller))
            ):
                await self._content.note_sent(call)
