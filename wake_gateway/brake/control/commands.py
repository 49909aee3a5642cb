"""What operators can do to the brake. Each change is stored, enforced, confirmed and then recorded."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import msgspec

from wake.schema.events import Event
from wake.schema.names import names_under_any, outermost
from wake_collector.errors import WakeError
from wake_gateway.brake import metrics
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control import name_checks
from wake_gateway.brake.control.confirmation import confirm_replicas
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.control.sandbox_confirmation import confirm_thawed
from wake_gateway.brake.control.sdk_confirmation import confirm_processes
from wake_gateway.brake.control.tool_checks import unlisted_in_charter
from wake_gateway.brake.policy.charter_spec import parse_charter
from wake_gateway.brake.policy.charters import CompiledCharter
from wake_gateway.brake.policy.directives import Halt, Quarantine
from wake_gateway.brake.state.database import StateError, StateTooNew, StateUnavailable
from wake_gateway.brake.state.events import brake_event, change_for, kept_reason
from wake_gateway.brake.state.runtime import Namespace
from wake_gateway.brake.state.setup import in_other_store, write_marker
from wake_gateway.brake.state.store import StateChange, new_state
from wake_gateway.brake.tracking import origin_rows

MAX_WAIT_SECONDS = 60
WAIT_SECONDS = 5.0
LOGGED_PROBLEMS = 20

logger = logging.getLogger(__name__)

type Names = tuple[str, ...]


class ControlService:
    """Makes changes to the brake, for the control API or for code in the gateway. It needs no HTTP or certificate.

    Every method first takes the name to record as the operator. Await one through `asyncio.shield` if the calling
    task could be cancelled, as by its own halt, so that the change is not left half made.
    """

    def __init__(self, brake: Brake) -> None:
        self._brake = brake
        self._replica = brake.replica
        self._store = brake.store
        self._journal = brake.journal
        self._resetting = asyncio.Lock()

    async def halt(
        self,
        operator: str,
        agents: Names = (),
        tokens: Names = (),
        fleet: bool = False,
        reason: str = "",
        force: bool = False,
        wait: float = WAIT_SECONDS,
    ) -> ChangeResult:
        halt = Halt(**_common_fields("halt", operator, reason), fleet=fleet, agents=self._named(agents), tokens=tokens)
        began = time.monotonic()
        with self._replica.precedence.hold_calls():
            try:
                self._brake.require_state()
                await name_checks.require_known(self._brake, () if force else halt.agents)
                outcome = await self._put_in_force("halt", halt, wait)
            except StateError as error:
                outcome = self._hold(halt, error)
            else:
                with suppress(StateError):
                    outcome.unseen += await name_checks.unknown_among(self._brake, halt.agents if force else ())
                    outcome.notes += await name_checks.out_of_reach(self._brake, halt.agents, outcome)
                    outcome.notes += await name_checks.unseen_tokens(self._brake, halt.tokens, outcome)
        # Last, so that neither the halt's event nor its notice waits for IAM.
        await self._brake.aws.confirm(halt, began, min(wait, MAX_WAIT_SECONDS), outcome)
        outcome.notes += self._brake.aws.unreached(halt, self._brake.agents.knows)
        return outcome

    async def quarantine(
        self,
        operator: str,
        selectors: dict[str, Any],
        reason: str = "",
        force: bool = False,
        wait: float = WAIT_SECONDS,
    ) -> ChangeResult:
        self._brake.require_state()
        quarantine = msgspec.convert(selectors | _common_fields("quarantine", operator, reason), Quarantine)
        await name_checks.require_known(self._brake, () if force else quarantine.lock + quarantine.written_by)
        return await self._put_in_force("quarantine", quarantine, wait)

    async def lift(self, operator: str, id: str, reason: str = "", wait: float = WAIT_SECONDS) -> ChangeResult:
        _check_wait(wait)
        began, is_stored = time.monotonic(), False
        # A halt that is held in memory must not be stored just after it was lifted.
        async with self._journal.saving_halts if id in self._replica.unsaved else nullcontext():
            await self._replica.catch_up()
            directive = self._replica.snapshot.directives.get(id)
            if not isinstance(directive, Halt | Quarantine):
                self._brake.require_state()
                raise WakeError(self._not_liftable(id))
            event = brake_event("lift", operator, {"lifted": directive, "reason": kept_reason(reason)}, id)
            outcome = ChangeResult(id=id, scope=directive.scope)
            if self._replica.unsaved.get(id) and not self._replica.is_stored(id):
                self._journal.close(event, time.time_ns(), {})
            else:
                self._brake.require_state()
                await self._apply(event, change_for(event, remove=id), outcome)
                is_stored = True
            if id in self._replica.unsaved:
                self._journal.release(id)
        if isinstance(directive, Halt):
            overlapping = [each for each in self._replica.snapshot.halts if _overlap(each, directive)]
            outcome.notes += [f"{each.id} still halts {each.scope}" for each in overlapping]
            if is_stored:
                await confirm_thawed(self._replica, directive, wait, outcome)
            await self._brake.aws.confirm(directive, began, wait, outcome)
        return outcome

    async def put_charter(
        self, operator: str, terms: dict[str, Any], source: str = "charter", replace: bool = False, reason: str = ""
    ) -> ChangeResult:
        parsed = await self._store.run_priority(parse_charter, terms, source, time.time())
        charter = msgspec.structs.replace(parsed, operator=operator, reason=kept_reason(reason))
        await self._replica.catch_up()
        self._brake.require_state()
        outcome = ChangeResult(id=charter.id, scope=charter.scope)
        old = self._replica.snapshot.directives.get(charter.id)
        if isinstance(old, CompiledCharter) and not replace:
            if old.charter.digest != charter.digest:
                raise WakeError(f"{charter.id} is in force with other terms. --replace starts it afresh with these")
            outcome.notes.append("It was in force already, and keeps its counts and expiry. --replace starts afresh.")
            return outcome
        # A charter is written before its run starts, so a name that nobody has seen may well be right.
        outcome.notes += (await name_checks.unknown_among(self._brake, charter.agents)).values()
        outcome.notes += await unlisted_in_charter(self._brake, charter)
        event = brake_event("charter", operator, charter, charter.id)
        return await self._apply(event, change_for(event, remove=charter.id if old else None, put=charter), outcome)

    async def end_charter(self, operator: str, id: str, reason: str = "") -> ChangeResult:
        await self._replica.catch_up()
        self._brake.require_state()
        directives = self._replica.snapshot.directives
        old = directives.get(f"charter:{id}") or directives.get(id)
        if not isinstance(old, CompiledCharter):
            raise WakeError(f"no charter {id} is in force. `wake charter list` shows those that are")
        event = brake_event("end-charter", operator, {"ended": old.charter, "reason": kept_reason(reason)}, old.id)
        return await self._apply(event, change_for(event, remove=old.id), ChangeResult(id=old.id, scope=old.scope))

    async def clear_origins(self, operator: str, agent: str, reason: str = "") -> ChangeResult:
        self._brake.require_state()
        [agent] = self._named([agent])
        if agent != outermost(agent):
            raise WakeError(f"{agent} shares its origins with {outermost(agent)}, so clear those of {outermost(agent)}")
        await self._brake.origins.flush()
        held = (await self._store.run_priority(origin_rows.read, self._store.runtime, [agent])).get(agent, {})
        if not held and (unknown := await name_checks.unknown_among(self._brake, [agent])):
            raise WakeError(unknown[agent])
        origins = sorted({name for _, name in held})
        event = brake_event(
            "clear-origins", operator, {"agent": agent, "origins": origins, "reason": kept_reason(reason)}
        )
        scope = f"{len(origins)} origin{'s' * (len(origins) != 1)}"
        for holder in (*self._brake.agents.aliases(agent), agent):
            await self._store.query(self._store.runtime.delete, Namespace.ORIGINS, holder)
            self._brake.origins.forget(holder)
        return await self._apply(event, change_for(event, clears=True), ChangeResult(id=agent, scope=scope))

    async def reset(self, operator: str, reason: str = "", force: bool = False) -> ChangeResult:
        """Replaces a lost or damaged state with an empty one. An unreachable one may be whole, so needs `force`."""
        async with self._resetting:
            await self._replica.catch_up()
            error, reason = self._replica.error, kept_reason(reason)
            if error is None and not force:
                raise WakeError("the brake's state is sound, and a reset would drop every halt. To do so, add --force")
            if isinstance(error, StateUnavailable | StateTooNew) and not force:
                raise WakeError(f"{error}. The state may be whole: mend that first, or add --force to give it up")
            if (elsewhere := in_other_store(self._brake.config)) and not force:
                raise WakeError(f"the state is not lost. {elsewhere}. To give it up all the same, add --force")
            lost = [name for name in self._replica.snapshot.directives if name not in self._replica.unsaved]
            notes = [f"{name} is gone: {self._replica.snapshot.directives[name].scope}" for name in lost]
            self._replica.fail(error or StateUnavailable("the state is being reset"))
            kept = await self._replica.between_polls(self._replace_state)
            details = {"was": error.cause if error else "sound", "lost": lost, "kept": kept, "reason": reason}
            outcome = ChangeResult(id="state", scope=self._store.place, notes=notes)
            outcome.notes += [f"What was left of the old state is in {kept}"] if kept else []
            event = brake_event("reset", operator, details)
            await self._apply(event, change_for(event), outcome)
            await self._journal.save_halts()
            return outcome

    def _replace_state(self) -> str | None:
        kept = self._store.set_aside()
        self._store.create(new_state(reset=True))
        write_marker(self._brake.config)
        return kept

    async def _put_in_force(self, action: str, directive: Halt | Quarantine, wait: float) -> ChangeResult:
        _check_wait(wait)
        event = brake_event(action, directive.operator, directive, directive.id)
        outcome = ChangeResult(id=directive.id, scope=directive.scope)
        return await self._apply(event, change_for(event, put=directive), outcome, wait)

    async def _apply(
        self, event: Event, change: StateChange, outcome: ChangeResult, wait: float | None = None
    ) -> ChangeResult:
        """Stores, enforces, confirms and records a change. `wait` is how long SDK processes have to confirm it."""
        version, put = await self._journal.commit(change), change.put
        in_force_ns = time.time_ns()
        try:
            await confirm_replicas(self._replica, version, put.id if isinstance(put, Halt) else "", outcome)
            in_force_ns = time.time_ns()
            if put and wait is not None:
                await confirm_processes(self._replica, self._brake.processes, put, version, wait, outcome)
                in_force_ns = time.time_ns() if outcome.processes and not outcome.unconfirmed else in_force_ns
        except Exception as error:
            # The change stands, so the operator and the log must hear of it whatever went wrong.
            logger.exception("Wake could not confirm a change to the brake")
            outcome.unconfirmed.append(f"the gateway failed while it asked the others: {error!r}")
        outcome.confirmed = not outcome.unconfirmed
        metrics.UNCONFIRMED.inc(not outcome.confirmed)
        metrics.CONFIRMATION.observe((time.time_ns() - event.start_ns) / 1e9)
        self._journal.close(event, in_force_ns, _logged_outcome(outcome))
        return outcome

    def _hold(self, halt: Halt, error: StateError) -> ChangeResult:
        """Enforces a halt in memory, because a full disk or a lost state is no reason to let the agent run on."""
        event = brake_event("halt", halt.operator, halt, halt.id)
        self._journal.hold(halt)
        cuts = self._replica.exchanges.cuts.get(halt.id)
        problem = f"it is not stored, so it holds on this gateway alone until the store takes it: {error}"
        outcome = ChangeResult(
            id=halt.id, scope=halt.scope, confirmed=False, cut=cuts.count if cuts else 0, unconfirmed=[problem]
        )
        self._journal.close(event, time.time_ns(), {"stored": False} | _logged_outcome(outcome))
        return outcome

    def _named(self, agents: Sequence[str]) -> Names:
        """Replaces each listed identity by its agent's name, which is what calls are made under."""
        return tuple(dict.fromkeys(self._brake.agents.by_identity.get(agent, agent) for agent in agents))

    def _not_liftable(self, name: str) -> str:
        snapshot = self._replica.snapshot
        if name in snapshot.directives or f"charter:{name}" in snapshot.directives:
            return f"{name} is a charter: end it with `wake charter end`"
        if ids := [halt.id for halt in snapshot.halts if name in halt.agents or name in halt.tokens]:
            return f"lift takes a halt's id. {name} is halted by {', '.join(ids)}"
        return f"no halt or quarantine {name} is in force. `wake halts` shows those that are"


def _check_wait(wait: float) -> None:
    if not 0 <= wait <= MAX_WAIT_SECONDS:
        raise WakeError(f"the wait must be from 0 to {MAX_WAIT_SECONDS} seconds")


def _common_fields(kind: str, operator: str, reason: str) -> dict[str, Any]:
    return {
        "id": f"{kind}-{secrets.token_hex(5)}",
        "operator": operator,
        "reason": kept_reason(reason),
        "since": time.time(),
    }


def _logged_outcome(outcome: ChangeResult) -> dict[str, Any]:
    """What the log says came of a change."""
    why = {"unconfirmed": [kept_reason(each) for each in outcome.unconfirmed[:LOGGED_PROBLEMS]]}
    return {"confirmed": outcome.confirmed, "cut": outcome.cut} | ({} if outcome.confirmed else why)


def _overlap(one: Halt, other: Halt) -> bool:
    under = names_under_any(other.agents)
    return one.fleet or other.fleet or bool(under.intersection(one.agents) or set(one.tokens) & set(other.tokens))
