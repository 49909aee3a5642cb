"""Opens requests for approval, lets calls wait for the answers, and takes those from operators."""

import asyncio
import secrets
import time
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from wake.schema.names import outermost
from wake_collector.content.text import storable
from wake_collector.errors import WakeError
from wake_collector.redaction.redactor import redact, redact_text
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.approvals.identity import key_of
from wake_gateway.brake.approvals.request import ApprovalRequest, OpenRequest, RequestContent, State
from wake_gateway.brake.approvals.rows import MAX_OPEN, ApprovalRows
from wake_gateway.brake.inflight import Cuttable
from wake_gateway.brake.policy.arguments import Ambiguous
from wake_gateway.brake.policy.judged import JudgedValue
from wake_gateway.brake.policy.verdict import Ask, Call, Denial
from wake_gateway.brake.state.events import MAX_REASON_LENGTH, brake_event, change_for, kept_reason
from wake_gateway.brake.state.journal import Journal
from wake_gateway.brake.state.key import StateKey
from wake_gateway.brake.state.store import Store
from wake_gateway.config.policies.approvals import ApprovalSettings

MAX_ARGUMENT_BYTES = 1 << 20
POLL_SECONDS = 0.2
CACHED_READS = 4096

type _Read = tuple[float, asyncio.Future[dict[str, ApprovalRequest]]]


class Approvals:
    """The requests for approval of all replicas. Its coroutines raise StateError."""

    def __init__(
        self,
        store: Store,
        key: StateKey,
        journal: Journal,
        settings: ApprovalSettings,
        on_open: Callable[[ApprovalRequest], None],
    ) -> None:
        self.settings = settings
        self.cancellable: dict[Hashable, Cuttable] = {}
        """The held calls that a later request can cancel, by the name that it would give them."""
        self._store, self._key = store, key
        self._journal = journal
        self._on_open = on_open
        self._rows = ApprovalRows(store)
        self._reads = BoundedDict[str, _Read](CACHED_READS)

    async def ask(self, call: Call, request: str, asked: Sequence[Ask]) -> ApprovalRequest | Denial:
        """The request that stands for this call, which is opened if there is none. `request` is its method and URL."""
        arguments, now = bytes(call.arguments or b""), time.time()
        if len(arguments) > MAX_ARGUMENT_BYTES:
            return unaskable(asked, f"its arguments are over {MAX_ARGUMENT_BYTES >> 20} MiB. Make a smaller call")
        try:
            key = key_of(call, request, self._key)
        except Ambiguous as why:
            return unaskable(asked, f"its arguments are ambiguous, since {why}. Correct them and call again")
        caller = call.caller
        new = ApprovalRequest(
            id=secrets.token_hex(6),
            key=key,
            caller=storable(caller.name),
            user=storable(caller.subject) if caller.subject and caller.actors else None,
            route=call.route,
            tool=call.tool and storable(redact_text(call.tool)),
            receiver=call.receiver,
            rules=tuple(dict.fromkeys(each.cause.removeprefix("policy:") for each in asked)),
            created=now,
            expires=now + self.settings.expires.seconds,
        )
        content = RequestContent(
            storable(redact_text(request)),
            redact(arguments).text.decode(errors="backslashreplace"),
            tuple(dict.fromkeys(storable(redact_text(each.reason)) for each in asked)),
            tuple(_values_in(asked)),
        )
        standing = await self._store.run_background(self._rows.join_or_open, new, content)
        if standing is None:
            return unaskable(asked, f"{MAX_OPEN} of this agent's requests are still open. Wait for their answers")
        if standing is new:
            self._on_open(new)
        return standing

    async def wait(self, request: ApprovalRequest, is_over: Callable[[], bool]) -> ApprovalRequest:
        """The request once it is answered or has expired, the hold has ended, or the call `is_over`."""
        deadline = time.monotonic() + self.settings.hold.seconds
        while request.state == "open" and not is_over() and (now := time.monotonic()) < deadline:
            await asyncio.sleep(min(POLL_SECONDS, deadline - now))
            if (found := (await self._read(outermost(request.caller), now)).get(request.id)) is None:
                # Before it expires, a request gives way to another only once it has been used.
                return request if time.time() >= request.expires else replace(request, state="used")
            request = found
        return request

    async def use(self, request: ApprovalRequest) -> bool:
        """True for just one call."""
        return await self._store.run_background(self._rows.replace, request, replace(request, state="used"))

    async def give_back(self, request: ApprovalRequest) -> None:
        """For a call that used the approval, and then was not sent."""
        await self._store.run_background(self._rows.replace, replace(request, state="used"), request)

    async def drop_expired(self) -> None:
        await self._store.run_background(self._rows.drop_expired_contents)

    async def approvals(self, _operator: str) -> list[OpenRequest]:
        return await self._store.run_priority(self._rows.open_requests)

    async def approve(self, operator: str, id: str, reason: str = "") -> ApprovalRequest:
        return await self._answer(operator, id, "approved", reason)

    async def deny(self, operator: str, id: str, reason: str = "", withdraw: bool = True) -> ApprovalRequest:
        """Without `withdraw`, it fails if somebody has approved the request meanwhile."""
        return await self._answer(operator, id, "denied", reason, withdraw)

    async def _answer(
        self, operator: str, name: str, state: State, reason: str, withdraw: bool = False
    ) -> ApprovalRequest:
        if len(reason) > MAX_REASON_LENGTH:
            raise WakeError(f"the reason is longer than {MAX_REASON_LENGTH} characters")
        name = name.strip().lower().removeprefix("approval:")
        request = (await self._store.run_priority(self._rows.standing)).get(name)
        if request is None:
            raise WakeError(f"no request {name} is open. It may have expired: `wake approvals` lists the open ones")
        # An approval may be withdrawn until its call is made.
        if request.state != "open" and not (withdraw and request.state == "approved"):
            raise WakeError(f"the request {name} has already been {request.state}")
        expires = time.time() + self.settings.expires.seconds
        answered = replace(request, state=state, reason=kept_reason(reason), expires=expires)
        # The key stays out of the log, where it would outlast the erasure of the arguments that it is a digest of.
        details = {field: getattr(answered, field) for field in answered.__struct_fields__ if field != "key"}
        event = brake_event("approve" if state == "approved" else "deny", operator, details, f"approval:{name}")
        # The event is stored first, so that no crash leaves an approval in force that the log never hears of.
        await self._journal.commit(change_for(event))
        outcome = {}
        try:
            outcome["applied"] = await self._store.run_priority(self._rows.replace, request, answered)
        finally:
            self._journal.close(event, time.time_ns(), outcome)
        if not outcome["applied"]:
            raise WakeError(f"the request {name} was answered, used or expired just now, so this changed nothing")
        return answered

    async def _read(self, agent: str, since: float) -> dict[str, ApprovalRequest]:
        """An agent's requests as they were after `since`. All of its held calls share one read."""
        if (read := self._reads.get(agent)) is None or read[0] <= since:
            read = (time.monotonic(), self._store.run_background(self._rows.standing, agent))
            self._reads.put(agent, read)
        return await asyncio.shield(read[1])


def unaskable(asked: Sequence[Ask], why: str) -> Denial:
    message = f"Wake refused this call. It needs a person's approval under {asked[0].reason}. But {why}."
    return Denial(tuple(dict.fromkeys(each.cause for each in asked)), message, _details(asked))


def denial_while(request: ApprovalRequest, asked: Sequence[Ask]) -> Denial:
    """What the agent is told of a call whose request is open, denied, or approved for another call."""
    opening = f"Wake did not send this call. It needs a person's approval under {asked[0].reason}."
    if request.state == "open":
        rest = f"A person has been asked (request {request.id}). Make exactly the same call again later."
    elif request.state == "denied":
        reason = f": {request.reason.rstrip('.')}" if request.reason else ""
        rest = f"A person denied it (request {request.id}){reason}. Do not retry it or work around the rule."
    else:
        rest = f"The approval {request.id} was for one call, and is spent. Call again only to have it done once more."
    causes = (f"approval:{request.id}", *dict.fromkeys(each.cause for each in asked))
    return Denial(causes, f"{opening} {rest}", {"approval": request.state} | _details(asked))


def _values_in(asked: Sequence[Ask]) -> list[JudgedValue]:
    return list(dict.fromkeys(value for each in asked for value in each.values))


def _details(asked: Sequence[Ask]) -> dict[str, object]:
    return {"values": values} if (values := _values_in(asked)) else {}
