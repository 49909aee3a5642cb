"""Admits a request, before anything goes upstream."""

from collections.abc import Sequence

from wake_gateway.brake.approvals.service import unaskable
from wake_gateway.brake.policy.verdict import Ask, Call, Verdict
from wake_gateway.core.admission.hold import Applicant, Hold
from wake_gateway.core.context import RequestContext
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.handlers.holds import CANCELLED, call_to_approve, cancelled_name, held_name, request_line
from wake_gateway.protocols.http import NotOwner, Refused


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
