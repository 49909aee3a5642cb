"""What operators can ask the brake."""

import time

import msgspec

from wake.schema.names import names_under_any, outermost
from wake_gateway.brake.approvals.request import ApprovalRequest
from wake_gateway.brake.approvals.rows import ApprovalRows
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.policies import PolicyReport, policies_in
from wake_gateway.brake.control.results import MAX_ROWS, CharterReport, LastSeen, OriginReport
from wake_gateway.brake.control.sdk_confirmation import unenforced
from wake_gateway.brake.policy.directives import Halt, Quarantine
from wake_gateway.brake.policy.flow import EVERY
from wake_gateway.brake.policy.lineage import root_name
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.tracking.open_calls import AgentCalls
from wake_gateway.identity.caller import Caller


class ControlQueries:
    """Lists what is in force and who has called. If the state can't be read it raises, and gives no empty list."""

    def __init__(self, brake: Brake) -> None:
        self._brake = brake

    async def halts(self, operator: str) -> list[Halt]:
        return (await self._snapshot()).halts

    async def quarantines(self, operator: str) -> list[Quarantine]:
        return (await self._snapshot()).quarantines

    async def unenforced(self, operator: str) -> dict[str, str]:
        """Each quarantine that no SDK process enforces now, in whole or in part, with a sentence that says so."""
        self._brake.require_state()
        quarantines = self._brake.replica.snapshot.quarantines

        def read() -> dict[str, str]:
            present = self._brake.processes.present()
            return {each.id: why for each in quarantines for why in unenforced(each, present)}

        return await self._brake.store.run_background(read) if quarantines else {}

    async def charters(self, operator: str) -> list[CharterReport]:
        charters, store = (await self._snapshot()).charters, self._brake.store
        await self._brake.budgets.give_back()
        counts = await store.run_background(store.runtime.counts, [each.serial for each in charters])
        reports = []
        for each in charters:
            used = each.used(counts)
            progress = [counts.get((each.serial, goal.key), 0) for goal in each.goals]
            state = "expired" if each.expires <= time.time() else "done" if each.is_done(counts) else "active"
            reports.append(CharterReport(each.charter.name, state, used, progress, each.charter))
        return reports

    async def agents(self, operator: str, agent: str | None = None) -> list[LastSeen]:
        """The latest callers, then agents that only SDKs report, then listed ones never seen."""
        snapshot, brake = await self._snapshot(), self._brake
        callers = await brake.agents.callers_seen()

        def read() -> list[LastSeen]:
            found = list(callers)
            called = names_under_any(each.agent for each in found)
            polling = {name for process in brake.processes.present() for name in process.agents} - called
            found += [LastSeen(name, via="sdk") for name in sorted(polling)]
            found += [LastSeen(name, via="listed") for name in sorted(brake.agents.listed - called - polling)]
            found = [each for each in found if agent is None or agent in _caller(each).under][:MAX_ROWS]
            halts = (tuple(halt.id for halt in snapshot.halts_on(_caller(each), None)) for each in found)
            return [msgspec.structs.replace(each, halts=ids) for each, ids in zip(found, halts, strict=True)]

        return await brake.store.run_background(read)

    async def origins(self, operator: str, agent: str | None = None) -> list[OriginReport]:
        await self._snapshot()
        held = await self._brake.origins.listed(None if agent is None else {outermost(agent), root_name(agent)})

        def read() -> list[OriginReport]:
            reports = [
                OriginReport(holder, name, None if name == EVERY else route, until, route if name == EVERY else None)
                for holder, origins in held.items()
                for (route, name), until in origins.items()
                if until > time.time()
            ]
            return sorted(reports, key=lambda each: (each.agent, each.origin))[:MAX_ROWS]

        return await self._brake.store.run_background(read)

    async def open_calls(self, operator: str) -> dict[str, AgentCalls]:
        return await self._brake.open_calls.by_agent()

    async def policies(self, operator: str) -> list[PolicyReport]:
        return policies_in(self._brake.config)

    async def requests(self, operator: str) -> list[ApprovalRequest]:
        """The requests for approval that stand, answered or not, oldest first and without their content."""
        self._brake.require_state()
        standing = await self._brake.store.run_background(ApprovalRows(self._brake.store).standing)
        return sorted(standing.values(), key=lambda each: each.created)

    async def _snapshot(self) -> PolicySnapshot:
        await self._brake.replica.catch_up()
        if self._brake.replica.error:
            raise StateError("; ".join(self._brake.problems()))
        return self._brake.replica.snapshot


def _caller(seen: LastSeen) -> Caller:
    under = names_under_any((seen.agent, *seen.actors, seen.subject or seen.agent))
    return Caller(name=seen.agent, identity=seen.identity, under=under, token_id=seen.token, chain_truncated=seen.cut)
