"""Asks the brake whether a call may go, and holds one that a rule asks a person about."""

from collections.abc import Callable, Sequence
from typing import Protocol

from wake_gateway.brake.approvals.request import ApprovalRequest
from wake_gateway.brake.approvals.service import denial_while, unaskable
from wake_gateway.brake.inflight import Cuttable
from wake_gateway.brake.policy.verdict import Ask, Call, Denial, Verdict
from wake_gateway.brake.spend.meter import ReadDemand
from wake_gateway.brake.state.database import StateError
from wake_gateway.core.context import RequestContext
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.handlers.holds import CANCELLED, call_to_approve, cancelled_name, held_name, request_line
from wake_gateway.protocols.http import NotOwner, Refused


class Applicant(Cuttable, Protocol):
    """An exchange, as admission needs it."""

    is_over: bool
    hold: "Hold | None"


class Hold:
    """One call's wait for a person. Call `wait`, and then `commit` unless that gave a denial."""

    def __init__(self, gateway: Gateway, applicant: Applicant, asked: Sequence[Ask]) -> None:
        self.unanswered: Denial | None = None
        """While it waits: what the log is told if its caller leaves."""
        self.approval: str | None = None
        """`approval:<id>`, once it has used one."""
        self.would_deny: tuple[str, ...] = ()
        self._gateway, self._applicant, self._asked = gateway, applicant, asked
        self._request: ApprovalRequest

    async def wait(self, call: Call, request_line: str) -> Denial | None:
        """None once the call is approved. The approval stays unused."""
        brake = self._gateway.brake
        try:
            request = await brake.approvals.ask(call, request_line, self._asked)
            if isinstance(request, Denial):
                return request
            if request.state == "open":
                self.unanswered = denial_while(request, self._asked)
                request = await brake.approvals.wait(request, lambda: self._applicant.is_over)
        except StateError as error:
            return brake.refusal_for(error).denial
        self._request = request
        return None if request.state == "approved" else denial_while(request, self._asked)

    async def commit(
        self, calls: Sequence[Call], check_access: Callable[[], None] | None = None, demand: ReadDemand | None = None
    ) -> Verdict:
        """Judges the calls again, since halts, rules and origins may have changed. An unsent call uses no approval."""
        gateway, brake, applicant = self._gateway, self._gateway.brake, self._applicant
        if (verdict := await brake.evaluate(calls, is_repeat=True)).denial or applicant.is_over:
            return verdict
        if check_access is not None:
            check_access()
        try:
            if not await brake.approvals.use(self._request):
                return Verdict(denial_while(self._request, self._asked))
            self.would_deny, self.approval = verdict.would_deny, f"approval:{self._request.id}"
            if not (applicant.is_over or gateway.is_closed):
                verdict = await brake.commit(calls, demand)
            if verdict.denial or applicant.is_over or gateway.is_closed:
                await self.give_back()
        except StateError as error:
            return brake.refusal_for(error)
        return verdict

    async def give_back(self) -> None:
        """For a call that did not go after all. Raises StateError."""
        if self.approval is not None:
            self.approval = None
            await self._gateway.brake.approvals.give_back(self._request)


async def admit(gateway: Gateway, applicant: Applicant, handler: ProtocolHandler, body: bytes) -> Verdict:
    """The verdict on a request that its handler has read. Unless it refuses, limits and budgets have been drawn on."""
    brake, context = gateway.brake, handler.context
    if handler.owned_ids and (foreign := await brake.first_foreign(context.owner, handler.owned_ids)):
        raise NotOwner(foreign.partition(" ")[0])
    if handler.continued_keys:
        handler.recall(await brake.recall(handler.continued_keys))
    calls = handler.calls()
    if context.http_tool is not None:
        _add_http_call(gateway, calls, context, body)
    verdict = await brake.evaluate(calls)
    context.would_deny = verdict.would_deny
    if brake.approvals.cancellable and (held := brake.approvals.cancellable.get(cancelled_name(context, body))):
        held.cut(CANCELLED)
    if verdict.asked:
        return await _admit_if_approved(gateway, applicant, handler, calls, body, verdict.asked)
    if verdict.denial is None and not (applicant.is_over or gateway.is_closed):
        return await brake.commit(calls, handler.demand)
    return verdict


def _add_http_call(gateway: Gateway, calls: list[Call], context: RequestContext, body: bytes) -> None:
    """Whatever protocol it speaks there, the request is also a call to that host or listed path."""
    if calls[0].tool != (tool := context.http_tool):
        calls.append(Call(context.caller, context.route.name, calls[0].path, tool, incidental=True, arguments=body))
    elif denial := gateway.brake.tool_access.lists.denial(calls[0]):
        raise Refused(403, denial.message, denial.causes[0])


async def _admit_if_approved(
    gateway: Gateway,
    applicant: Applicant,
    handler: ProtocolHandler,
    calls: list[Call],
    body: bytes,
    asked: Sequence[Ask],
) -> Verdict:
    cancellable, context = gateway.brake.approvals.cancellable, handler.context
    if (call := call_to_approve(handler, calls, body)) is None:
        return Verdict(unaskable(asked, "it came in a batch. Send it on its own"))
    if name := held_name(handler, body):
        cancellable[name] = applicant
    hold = applicant.hold = Hold(gateway, applicant, asked)
    try:
        if denial := await hold.wait(call, request_line(handler, body)):
            return Verdict(denial)
        verdict = await hold.commit(calls, handler.check_access, handler.demand)
        context.would_deny, context.approval = hold.would_deny, hold.approval
        return verdict
    finally:
        applicant.hold = None
        if cancellable.get(name) is applicant:
            del cancellable[name]
