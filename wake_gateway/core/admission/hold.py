"""A call that waits for a person's approval."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from wake.schema import events
from wake_gateway.brake.approvals.request import ApprovalRequest
from wake_gateway.brake.approvals.service import denial_while
from wake_gateway.brake.inflight import Cuttable
from wake_gateway.brake.policy.verdict import Ask, Call, Denial, Verdict
from wake_gateway.brake.spend.meter import ReadDemand
from wake_gateway.brake.state.database import StateError
from wake_gateway.core.context import MAX_REPORTED_RULES, Approval
from wake_gateway.core.gateway import Gateway


class Applicant(Cuttable, Protocol):
    """An exchange, as admission needs it."""

    is_over: bool
    waits: list[Future[None]]
    hold: "Hold | None"


class Hold:
    """One call's wait for a person. Call `wait`, and then `commit` unless that gave a denial."""

    def __init__(self, gateway: Gateway, applicant: Applicant, asked: Sequence[Ask]) -> None:
        self.unanswered: Denial | None = None
        """While it waits: what the log is told if its caller leaves."""
        self.approval: Approval | None = None
        """Once it has used one."""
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
            rules = list(dict.fromkeys(each.cause for each in self._asked))[:MAX_REPORTED_RULES]
            self.would_deny, self.approval = (
                verdict.would_deny,
                {events.APPROVAL: f"approval:{self._request.id}", events.RULES: rules},
            )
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
