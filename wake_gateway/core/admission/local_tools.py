"""Judges the calls that a model's reply asks its agent to make, before the agent gets them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from wake_gateway.brake.approvals.service import unaskable
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.local.routed import RoutedTools
from wake_gateway.brake.local.spellings import in_each_spelling
from wake_gateway.brake.policy.selector import chosen
from wake_gateway.brake.policy.verdict import ALLOWED, Call, Denial, Reserved, Verdict
from wake_gateway.brake.state.database import StateError
from wake_gateway.config.patterns import LOCAL
from wake_gateway.core import metrics
from wake_gateway.core.admission.hold import Applicant, Hold
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.handlers import local_calls
from wake_gateway.core.handlers.local_calls import LocalCalls
from wake_gateway.core.handlers.model import ModelHandler
from wake_gateway.protocols.tool_calls.gate import ToolCall

REQUEST_LINE = "local tool"
"""What an approver sees in place of a method and URL. The same call may come again in any reply."""


class _Case(msgspec.Struct, eq=False):
    """One call on its way to a verdict."""

    asked: ToolCall
    calls: list[Call]
    verdict: Verdict = ALLOWED
    hold: Hold | None = None
    reserved: Reserved | None = None


def judge_for(gateway: Gateway, applicant: Applicant, handler: ModelHandler) -> "LocalJudge | None":
    """None unless something could apply to a local tool of this caller's. Call it before the request is sent."""
    brake, context = gateway.brake, handler.context
    if not handler.has_stored_verdicts:
        if not (brake.replica.snapshot.local_patterns or brake.meter.local_patterns):
            return None
        if not _could_apply(brake, replace(context.call(f"{LOCAL}*"), is_local=True, is_any_tool=True)):
            return None
    local = handler.hold_local_calls()
    return None if local is None else LocalJudge(gateway, applicant, local)


class LocalJudge:
    """Gives each local call of one reply its own verdict.

    All the calls reach the agent together, so none uses an approval or a budget until the last hold has ended.
    """

    def __init__(self, gateway: Gateway, applicant: Applicant, local: LocalCalls) -> None:
        self._gateway, self._brake, self._applicant, self._local = gateway, gateway.brake, applicant, local
        self._waiting: list[_Case] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def size(self) -> int:
        return self._local.size

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    async def judge(self, inject: Callable[[bytes], None] | None) -> bytes | None:
        """The rest of a stream, which `inject` keeps alive meanwhile, or what replaces a whole reply."""
        local, unjudged = self._local, self._local.unjudged()
        patterns = self._brake.replica.snapshot.local_patterns | self._brake.meter.local_patterns
        cases = [
            _Case(each, in_each_spelling(local.call(each), patterns))
            for each in await self._local_among(unjudged, patterns)
        ]
        for case in cases:
            await self._evaluate(case)
        if held := [case for case in cases if case.hold]:
            await self._wait_for_people(held, inject)
        for case in cases:
            if not (case.asked.refusal or self._applicant.is_over):
                await self._commit(case, has_waited=bool(held))
        passing = [case for case in cases if not case.asked.refusal]
        if self._applicant.is_over:
            await self._undo(passing)
            return None
        effects = local.judged(unjudged)
        for case in passing:
            would_deny, approval = (case.hold or case.verdict).would_deny, case.hold.approval if case.hold else None
            effects += local.passed(case.asked, would_deny, approval)
        self._gateway.applier.apply(effects, self._applicant.waits)
        return local.reply.release()

    def record_unanswered(self) -> None:
        """The exchange has ended. Each request for approval stays open, for the same call in another reply."""
        waiting, self._waiting = self._waiting, []
        for case in waiting:
            if case.hold and case.hold.unanswered and not case.asked.refusal:
                self._refuse(case, case.hold.unanswered)

    async def _local_among(self, calls: list[ToolCall], patterns: frozenset[str]) -> list[ToolCall]:
        """Leaves out those that will pass an MCP route. If the listings can't be read, all are local."""
        caller, access = self._local.context.caller, self._brake.tool_access
        try:
            routed = RoutedTools(
                await self._brake.tools.by_agent.of(caller.name) if calls else {}, self._local.offered, patterns
            )
        except StateError:
            return calls

        def is_shown(route: str, tool: str) -> bool:
            return route in self._brake.tools.routes and not access.denial(
                Call(caller, route, "", tool), is_tool_call=True
            )

        return [call for call in calls if not any(is_shown(*each) for each in routed.candidates(call.name))]

    async def _evaluate(self, case: _Case) -> None:
        asked = case.asked
        if asked.fault and (
            not asked.name or any(_could_apply(self._brake, each, enforced=True) for each in case.calls)
        ):
            self._refuse(case, Denial(("unreadable-call",), f"Wake refused this call: {asked.fault}. Call again."))
            return
        verdict = case.verdict = await self._brake.evaluate(case.calls)
        if verdict.denial:
            self._refuse(case, verdict.denial)
        elif verdict.asked:
            case.hold = Hold(self._gateway, self._applicant, verdict.asked)

    async def _wait_for_people(self, held: list[_Case], inject: Callable[[bytes], None] | None) -> None:
        async def wait(case: _Case) -> None:
            if (
                case.hold
                and not self._applicant.is_over
                and (denial := await case.hold.wait(case.calls[0], REQUEST_LINE))
            ):
                self._refuse(case, denial)

        self._waiting = held
        if inject is not None:
            self._keep_alive(inject, is_due=False)
        try:
            await asyncio.gather(*map(wait, held))
        finally:
            self._waiting = []
            if self._timer is not None:
                self._timer.cancel()

    def _keep_alive(self, inject: Callable[[bytes], None], is_due: bool = True) -> None:
        if not self._applicant.is_over:
            self._timer = asyncio.get_running_loop().call_later(
                local_calls.KEEP_ALIVE_SECONDS, self._keep_alive, inject
            )
            if is_due:
                inject(self._local.reply.keep_alive())

    async def _commit(self, case: _Case, *, has_waited: bool) -> None:
        if case.hold is not None:
            verdict = await case.hold.commit(case.calls)
        else:
            # While another call was held, rules and origins may have changed for this one too.
            verdict = case.verdict = (
                await self._brake.evaluate(case.calls, is_repeat=True) if has_waited else case.verdict
            )
            if verdict.asked:
                verdict = Verdict(unaskable(verdict.asked, "that came about while its reply was held. Call again"))
            elif not (verdict.denial or self._applicant.is_over):
                verdict = await self._brake.commit(case.calls)
        case.reserved = verdict.reserved
        if verdict.denial:
            self._refuse(case, verdict.denial)

    async def _undo(self, cases: Sequence[_Case]) -> None:
        for case in cases:
            if case.reserved is not None:
                case.reserved.release()
            if case.hold is not None:
                with suppress(StateError):
                    await case.hold.give_back()

    def _refuse(self, case: _Case, denial: Denial) -> None:
        if case.asked.refusal:
            return
        gateway, context, problem = self._gateway, self._local.context, denial.problem()
        case.asked.refusal = f"The call to {case.asked.name or 'a tool'} did not run. {denial.message}"
        metrics.count_denial(denial.causes[0], is_cut=False)
        if gateway.breakers.counts_refusals:
            gateway.breakers.refused(case.calls, denial.causes[0])
        if gateway.shares.of(context.caller.name).may_log_refusal():
            gateway.applier.apply([self._local.refused(case.asked, problem)], self._applicant.waits)
        else:
            gateway.refusals.add(context, problem)


def _could_apply(brake: Brake, call: Call, *, enforced: bool = False) -> bool:
    """With `enforced`, a rule that only reports doesn't count."""
    snapshot = brake.replica.snapshot
    match = snapshot.match(call)
    if match.rules or match.call_rules:
        rules = (*match.call_rules, *chosen(match.rules, snapshot.rules.flow_rules))
        if not (enforced and all(each.rule.report_only for each in rules)):
            return True
    return bool(match.charters or (brake.meter.local_patterns and brake.meter.counts(call)))
