"""One request and its reply, from the first header to the last byte."""

import asyncio
import logging
from concurrent.futures import Future
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING

from wake_collector.errors import WakeError
from wake_gateway.brake.verdict import Denial
from wake_gateway.core import metrics, replies, requests
from wake_gateway.core.conversation import Conversation
from wake_gateway.core.door import early_ending, require_welcome
from wake_gateway.core.pace import may_be_costly
from wake_gateway.core.ports import Peer, Wire
from wake_gateway.core.routes import Outgoing
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.codings import CodingError
from wake_gateway.protocols.http import HOP_HEADERS, Ending, Fields, Head, Problem, Refused, Reply, index, without

if TYPE_CHECKING:
    from wake_gateway.core.gateway import Gateway

logger = logging.getLogger("wake")

# Only this gateway speaks for the brake, and Alt-Svc would send the caller elsewhere.
_NEVER_RETURNED = HOP_HEADERS | {b"wake-halt", b"wake-halts", b"alt-svc"}
_NEVER_RETURNED_AS_IT_COMES = _NEVER_RETURNED - {b"content-length"}
STOPPING = Problem(503, "Wake ended this call, because the gateway is shutting down.")
_UNSENT = Problem(503, "Wake didn't pass this call on, because the gateway is shutting down. Make it again.")
_FAULT = Problem(500, "Wake refused this call, because of a fault in the gateway. Its operator's log has the cause.")
_UNNOTED = Problem(503, "Wake stopped this call, because the brake's state can't be written.")


class Exchange:
    """The adapter calls `open`, `decide`, `reply_head`, `reply_data`, `reply_end` and `close`, in that order.

    None of them raises. Whenever Wake answers in the upstream's place, it calls `Wire.end` and sets `is_over`, and the
    adapter then has only `close` left to call. Bytes that a method returns may go on once `settle` has returned, which
    the adapter can skip while `waits` is empty.
    """

    __slots__ = ("_conversation", "_gateway", "_is_begun", "_passage", "_peer", "_wire", "head", "is_over", "waits")

    def __init__(self, gateway: "Gateway", head: Head, peer: Peer, wire: Wire) -> None:
        self.head = head
        self.is_over = False
        self.waits: list[Future[None]] = []
        self._gateway = gateway
        self._peer = peer
        self._wire = wire
        self._conversation: Conversation | None = None
        self._passage: replies.Passage | None = None
        self._is_begun = False

    @property
    def caller(self) -> Caller:
        return self._open_conversation.visit.caller

    @property
    def receiver(self) -> str | None:
        return self._open_conversation.visit.receiver

    @property
    def only_listens(self) -> bool:
        return self._conversation is not None and self._conversation.only_listens

    @property
    def _open_conversation(self) -> Conversation:
        if self._conversation is None:
            raise RuntimeError("the exchange was never opened")
        return self._conversation

    async def open(self) -> None:
        """Finds the caller and the route, so that no stranger's body is ever read."""
        try:
            found = await self._gateway.door.receive(self.head, self._peer, self._wire, self.waits)
            if isinstance(found, Reply):
                self._end(Ending(found))
            else:
                self._conversation = found
                await self._gateway.door.check(found.visit, self._peer)
        except Exception as error:
            self.give_up(error)

    async def decide(self, body: bytes) -> Outgoing | None:
        pace, is_large = self._gateway.pace, may_be_costly(len(body), b"content-encoding" in self.head.headers)
        if is_large and pace.has_room(len(body)):
            await pace.wait(len(body))
        elif is_large:
            self.give_up(requests.no_room())
        if self.is_over:
            return None
        began = perf_counter()
        try:
            return await self._decide(requests.decoded_body(self.head, body))
        except Exception as error:
            self.give_up(error)
            return None
        finally:
            if is_large:
                pace.note(began)

    async def _decide(self, body: bytes) -> Outgoing | None:
        gateway = self._gateway
        conversation = self._conversation = gateway.door.recognise(self._open_conversation, body)
        visit = conversation.visit
        calls = await conversation.read(body)
        require_welcome(visit)
        if gateway.is_closed:
            self.fail(_UNSENT)
            return None
        calls += conversation.host_calls()
        verdict = await gateway.brake.admit(calls)
        # Admitting may have waited on a database. From this line on, a new halt finds the exchange.
        denial = verdict.denial or gateway.brake.stopped(visit.caller, visit.receiver)
        if self.is_over:
            return None
        if denial is not None:
            self._deny(denial, 403, is_cut=False)
            return None
        gateway.track(self)
        visit.would_deny = verdict.would_deny
        if (reply := await conversation.answer_itself()) is not None:
            metrics.count_request(visit.route, "answered")
            self._end(Ending(reply))
        if self.is_over:
            return None
        self._is_begun = True
        outgoing = conversation.begin(body)
        if self.waits:
            await self.settle()
        return outgoing if self.may_go_on() else None

    def may_go_on(self) -> bool:
        """Ask after any wait. A process that was frozen past its lease sees sockets before it sees its timers."""
        self._gateway.brake.check_lease()
        return not self.is_over

    def reply_head(self, status: int, fields: Fields) -> Fields | None:
        """The fields to send now, or None when the reply is held. A `content-length` among them stays true."""
        if not self.may_go_on():
            return None
        try:
            conversation, headers = self._open_conversation, index(fields)
            if status < 200 or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
                raise Refused(502, "Wake can't pass this reply on: it switches protocol or transfer encoding.")
            has_body = self.head.method != "HEAD" and status not in (204, 304)
            passage = replies.passage_for(conversation, headers, fields, has_body)
            keeps_length = isinstance(passage, replies.AsItComes) or not has_body
            passed = without(passage.fields, _NEVER_RETURNED_AS_IT_COMES if keeps_length else _NEVER_RETURNED)
            passed = self._gateway.discovery.lead_back(conversation.visit, status, headers, passed)
            passage.fields = conversation.on_head(status, headers, passed)
            self._passage = passage
            return None if isinstance(passage, replies.Held) else passage.fields
        except Exception as error:
            self.give_up(error)
            return None

    def reply_data(self, chunk: bytes) -> bytes:
        if not self.may_go_on() or self._passage is None:
            return b""
        try:
            return self._passage.feed(chunk)
        except Exception as error:
            self.give_up(error)
            return b""

    @property
    def end_is_costly(self) -> bool:
        """Whether `reply_end` must wait for `take_turn`."""
        return isinstance(self._passage, replies.Held) and self._passage.is_costly

    async def take_turn(self) -> None:
        await self._gateway.pace.wait()

    def reply_end(self) -> Reply | None:
        """A held reply, whole. Of a stream, the body is its last bytes."""
        if not self.may_go_on() or self._passage is None:
            return None
        try:
            passage, conversation, began = self._passage, self._open_conversation, perf_counter()
            body = passage.end()
            self._finish(None, "answered")
            self._gateway.pace.note(began)
            return Reply(conversation.status, passage.fields, body)
        except Exception as error:
            self.give_up(error)
            return None

    async def settle(self) -> None:
        try:
            while self.waits:
                await asyncio.shield(asyncio.wrap_future(self.waits.pop()))
        except Exception:
            self.fail(_UNNOTED)

    def settle_blocking(self, seconds: float) -> None:
        """For a callback that can't await."""
        try:
            while self.waits:
                self.waits.pop().result(seconds)
        except Exception:
            self.fail(_UNNOTED)

    def cut(self, denial: Denial) -> None:
        if not self.is_over:
            try:
                self._deny(denial, 403, is_cut=True)
            except Exception as error:
                self.give_up(error)

    def upstream_failed(self, reason: str) -> None:
        route = self._open_conversation.visit.route
        self.fail(Problem(502, f"Wake got no complete reply from the upstream of {route.title}: {reason}."))

    def give_up(self, error: Exception) -> None:
        if isinstance(error, CodingError):
            error = replies.unreadable_reply(error)
        elif isinstance(error, WakeError):
            error = Refused(503, f"Wake stopped this call: {error}.")
        if not isinstance(error, Refused):
            metrics.FAULTS.inc()
            logger.error("Wake refused a call because of a fault of its own.", exc_info=error)
        self.fail(error.problem if isinstance(error, Refused) else _FAULT)

    def fail(self, problem: Problem) -> None:
        if self.is_over:
            return
        try:
            if self._conversation is None:
                self._end(early_ending(self.head, problem))
            elif problem.causes:
                self._deny(Denial(problem.causes, problem.message), problem.status, is_cut=False)
            else:
                self._end(self._conversation.ending(problem).explaining(problem))
                self._finish(problem, "failed")
        except Exception:
            logger.exception("Wake ended a call because of a fault of its own.")
            self._end(early_ending(self.head, _FAULT))
            with suppress(Exception):
                self._finish(_FAULT, "failed")

    def close(self) -> None:
        """The last byte has left, or the caller has."""
        if not self.is_over:
            self._stop()
            try:
                self._finish(None, "abandoned")
            except Exception:
                logger.exception("Wake could not finish recording a call.")

    def _deny(self, denial: Denial, status: int, *, is_cut: bool) -> None:
        conversation = self._open_conversation
        problem, attempts = Problem(status, denial.message, denial.causes), conversation.attempts()
        ending = conversation.ending(problem).explaining(problem)
        metrics.count_denial(denial.causes[0], is_cut=is_cut)
        # The record comes first: a crash just after the caller was told would lose the denial, uncounted.
        self._stop()
        unrecorded = len(attempts)
        try:
            if self._is_begun:
                try:
                    conversation.cancel(denial)
                finally:
                    self._finish(None, "cut")
            elif not is_cut:
                metrics.count_request(conversation.visit.route, "refused")
            for attempt in attempts:
                conversation.visit.record_denial(attempt, denial, is_cut=is_cut)
                unrecorded -= 1
        finally:
            if unrecorded:
                self._gateway.sink.lose("unloggable", unrecorded)
            self._tell(ending)

    def _end(self, ending: Ending) -> None:
        if not self.is_over:
            self._stop()
            self._tell(ending)

    def _stop(self) -> None:
        self.is_over = True
        self._gateway.untrack(self)

    def _tell(self, ending: Ending) -> None:
        can_say = not isinstance(self._passage, replies.AsItComes)
        self._wire.end(ending if can_say else Ending(ending.reply))

    def _finish(self, failure: Problem | None, outcome: str) -> None:
        if not self._is_begun:
            return
        self._is_begun = False
        conversation = self._open_conversation
        metrics.count_request(conversation.visit.route, outcome)
        try:
            if outcome != "answered" and self._passage is not None:
                self._passage.break_off()
        finally:
            try:
                conversation.finish(failure, is_complete=outcome == "answered")
            except Exception:
                self._gateway.sink.lose("unloggable", 1)
                raise
