"""One request and its reply, from the first header to the last byte."""

import asyncio
from concurrent.futures import Future
from time import perf_counter, time

from wake_gateway.brake.policy.verdict import Denial, Reserved, Verdict
from wake_gateway.brake.tracking.open_calls import Stage
from wake_gateway.core import bodies, cors, discovery, metrics
from wake_gateway.core.admission import local_tools
from wake_gateway.core.admission.hold import Hold
from wake_gateway.core.admission.refusals import problem_for, record_denial
from wake_gateway.core.admission.requests import admit
from wake_gateway.core.context import RequestContext
from wake_gateway.core.gateway import UNSENT, Gateway
from wake_gateway.core.handlers.base import ProtocolHandler
from wake_gateway.core.handlers.choice import handler_for
from wake_gateway.core.handlers.effects import Effect
from wake_gateway.core.handlers.model import ModelHandler
from wake_gateway.core.interfaces import Downstream, Peer
from wake_gateway.core.limits.shares import NoRoom, Reservation
from wake_gateway.core.limits.throttle import LARGE_BYTES
from wake_gateway.core.request_body import QUICK_BYTES, SKIMMED_BYTES, RequestBody
from wake_gateway.core.router import denial_on, early_error_reply
from wake_gateway.core.routes import Outgoing
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.http import (
    ErrorReply,
    Fields,
    Head,
    Problem,
    Refused,
    Reply,
    index,
)

MAX_REDIRECTS = 4
AWAITED_BYTES = 1 << 20
"""A request that will be refused whatever it says is answered once this much of it has come."""
ALWAYS_KEPT_BYTES = 1 << 20
"""When memory is scarce, a download or a stream passes whole, and only about this much of it is recorded."""

_UNNOTED = Problem(503, "Wake stopped this call, because the brake's state can't be written, or its record made.")


class Exchange:
    """Takes a request's and a reply's bytes, has them read, judged and recorded, and gives back the bytes to send.

    The transport calls `open`, `request_data`, `decide`, `reply_head`, `reply_data`, `reply_end` and `end`, in that
    order. None of them raises. Whenever Wake answers in the upstream's place, it calls `end` itself, which sets
    `is_over`. Bytes that a method returns may go on once `settle` has returned, which can be skipped while `waits` is
    empty.
    """

    __slots__ = (
        *("_body", "_cors", "_downstream", "_gateway", "_handler", "_is_counted", "_is_read", "_memory", "_mode"),
        *("_judged", "_local", "_outgoing", "_peer", "_redirects", "_reserved", "_since"),
        *("caller", "head", "hold", "is_begun", "is_over", "waits"),
    )

    caller: Caller

    def __init__(self, gateway: Gateway, head: Head, peer: Peer, downstream: Downstream) -> None:
        self.head = head
        self.hold: Hold | None = None
        self.is_begun = self.is_over = False
        self.waits: list[Future[None]] = []
        self._gateway = gateway
        self._peer, self._since = peer, time()
        self._downstream = downstream
        self._memory = Reservation(gateway.shares)
        self._cors = cors.reply_fields(head, gateway.router.browsers) if gateway.router.browsers else []
        self._handler: ProtocolHandler | None = None
        self._body = RequestBody(head.headers.get(b"content-encoding"), self._memory)
        self._outgoing: Outgoing | None = None
        self._mode: bodies.BodyMode | None = None
        self._is_counted = self._is_read = False
        self._local: local_tools.LocalJudge | None = None
        self._judged: Reply | None = None
        """The reply's end, once its calls to local tools have been judged."""
        self._redirects = 0
        self._reserved: Reserved | None = None

    @property
    def context(self) -> RequestContext | None:
        """Once the caller and the route are known."""
        return self._handler.context if self._handler else None

    @property
    def receiver(self) -> str | None:
        return self._handler.context.receiver if self._handler else None

    @property
    def only_listens(self) -> bool:
        return self.is_begun and self._handler is not None and self._handler.only_listens

    @property
    def refusal(self) -> Problem | None:
        return self._body.refusal

    @property
    def needs_body(self) -> bool:
        """Whether `decide` should wait for the rest of the request."""
        return not self.is_over and (self.refusal is None or self._body.size <= AWAITED_BYTES)

    def stage(self) -> Stage | None:
        """How far it has got, unless it only listens or is being refused."""
        if self.only_listens or self.refusal:
            return None
        if self.hold or (self._local and self._local.is_waiting):
            return "held"
        return "streaming" if self._mode else "waiting" if self._is_read else "sending"

    def describe(self) -> tuple[str, str, float]:
        """Its route, its tool, model or receiver, and when it began."""
        assert self._handler is not None
        call = self._handler.calls()[0] if self._is_read else self._handler.context.call()
        return call.route, call.tool or call.model or call.receiver or "", self._since

    async def open(self) -> None:
        """Makes every check that the head allows, so that a stranger's or a halted caller's body costs nothing."""
        why: Reply | Exception | None
        try:
            why = await self._open()
        except Exception as error:
            why = error
        is_refused = self.refusal or isinstance(why, Exception) or (why and why.status in (401, 407))
        if is_refused and (delay := self._memory.share.refusal_delay()):
            await asyncio.sleep(delay)
        elif self._memory.share.must_queue:
            await self._memory.share.take_turn()
        if why is not None or (self.refusal and self.head.method == "CONNECT"):
            self.end(why or self.refusal)

    async def _open(self) -> Reply | None:
        gateway, router = self._gateway, self._gateway.router
        context = await router.receive(self.head, self._peer, gateway.is_ready)
        if isinstance(context, Reply):
            return context
        if self.is_over:
            return None
        self.caller, self._memory.share = context.caller, gateway.shares.of(context.caller.name)
        self._handler = handler_for(context, gateway)
        gateway.exchanges.add(self)
        gateway.brake.track(self)
        router.check(context, self._peer)
        if context.http_tool is not None or context.rest:
            # Both may have changed, and the handler goes by them.
            self._handler = handler_for(context, gateway)
        refusal = denial.problem() if (denial := denial_on(context.route, context.caller)) else None
        halt = None if refusal else gateway.brake.screen(context.caller, context.receiver)
        if not (refusal or halt):
            refusal = gateway.shares.open_call(self._memory.share)
            self._is_counted = refusal is None
        if context.route.settings is None and refusal is None:
            await router.locate_host(context, resolves=halt is None)
        # A halted caller gets its tunnel, so that it can be told why in the protocol that it speaks inside.
        if refusal := refusal or (halt.problem() if halt and self.head.method != "CONNECT" else None):
            self._body.refuse(refusal)
        elif len(length := self.head.headers.get(b"content-length", b"")) > 4:
            self._body.expect(int(length[-20:]))
        return None

    def request_data(self, chunk: bytes) -> None:
        self._body.add(chunk)

    def request_as_sent(self) -> bytes:
        return self._body.as_sent()

    def replace_request(self, fields: Fields, body: bytes) -> None:
        """Before `decide`, which then judges this in place of what the caller sent."""
        if self._handler is not None and self.refusal is None:
            head = self._handler.context.head
            head = self._handler.context.head = Head(head.method, head.target, fields, index(fields))
            self._body = RequestBody(head.headers.get(b"content-encoding"), self._memory)
            self.request_data(body)

    async def decide(self) -> Outgoing | None:
        """The request to send upstream, if it is admitted."""
        if self.is_over or self._handler is None:
            return None
        try:
            body = self._body.start(QUICK_BYTES) if self.refusal is None else b""
            if len(body) > LARGE_BYTES:
                body = await self._body.whole(body, self._gateway.throttle)
            if self._gateway.recorder.is_behind(agent := self._memory.share.agent):
                await self._gateway.recorder.catch_up(agent)
            if self.is_over:
                return None
            self._is_read, began = True, perf_counter()
            if self.refusal is not None:
                self._skim(self._handler)
                self.end(self.refusal)
                return None
            self._body.clear()
            if self._handler.context.http_tool is not None:
                self._handler = handler_for(self._handler.context, self._gateway, body)
            self._handler.read(body)
            self._gateway.throttle.note(self._memory.share, began)
            outgoing = self._begin(self._handler, body, await admit(self._gateway, self, self._handler, body))
            if self.waits:
                await self.settle()
            return outgoing if outgoing is not None and self.may_go_on() else None
        except Exception as error:
            self.end(error)
            return None

    def _begin(self, handler: ProtocolHandler, body: bytes, verdict: Verdict) -> Outgoing | None:
        gateway = self._gateway
        if verdict.denial is not None or gateway.is_closed:
            self.end(verdict.denial.problem() if verdict.denial else UNSENT)
        if self.is_over:
            if verdict.reserved:
                verdict.reserved.release()
            return None
        self.is_begun, self._reserved, began = True, verdict.reserved, perf_counter()
        gateway.applier.streams[handler.context] = self._downstream
        if gateway.breakers.counts_repeats:
            handler.counts_answers = True
        if type(handler) is ModelHandler:
            self._local = local_tools.judge_for(gateway, self, handler)
        outgoing = self._outgoing = handler.begin(body, verdict.spent_tickets)
        self._apply(handler)
        gateway.throttle.note(self._memory.share, began)
        return outgoing

    def may_go_on(self) -> bool:
        """Ask after any wait. A process that was frozen past its lease sees sockets before it sees its timers."""
        self._gateway.brake.check_lease()
        return not self.is_over

    def redirected(self, status: int, fields: Fields) -> Outgoing | None:
        """The request to send next, if this reply only says that the upstream takes it elsewhere within the route."""
        handler, sent = self._handler, self._outgoing
        if handler is None or sent is None or not self.may_go_on():
            return None
        if (outgoing := handler.second_try(status)) is not None:
            self._outgoing = outgoing
            return outgoing
        target = handler.next_target(status) or discovery.redirect_target(handler.context, status, index(fields))
        if target is None:
            return None
        self._redirects += 1
        if self._redirects > MAX_REDIRECTS or target == sent.target:
            self.end(discovery.redirect_loop(handler.context))
            return None
        handler.context.target = target
        self._outgoing = Outgoing(sent.route, sent.method, target, sent.fields, sent.body)
        return self._outgoing

    def reply_head(self, status: int, fields: Fields) -> Fields | None:
        """The fields to send now, or None when the reply is held. A `content-length` among them stays true."""
        handler, sent, self._outgoing = self._handler, self._outgoing, None
        if not self.may_go_on() or handler is None or sent is None:
            return None
        try:
            mode = self._mode = bodies.read_reply_head(handler, self._gateway.router.discovery, sent, status, fields)
            mode.fields = mode.fields + self._cors
            self._apply(handler)
            self._hold_reply(mode.size)
            return None if isinstance(mode, bodies.BufferedBody) else mode.fields
        except Exception as error:
            self.end(error)
            return None

    def reply_data(self, chunk: bytes) -> bytes:
        if not self.may_go_on() or (mode := self._mode) is None or self._handler is None:
            return b""
        try:
            data = mode.feed(chunk)
            self._apply(self._handler)
            self._hold_reply(mode.size)
            return data
        except Exception as error:
            self.end(error)
            return b""

    def note_unsent(self, size: int) -> None:
        """The transport holds this much for a caller that is slow to read."""
        if not self.is_over and isinstance(self._mode, bodies.FramedBody | bodies.StreamedBody):
            try:
                self._hold_reply(self._mode.size + size)
            except NoRoom as error:
                self.end(error)

    @property
    def end_must_wait(self) -> bool:
        """Whether `reply_end` must wait for `prepare_end`."""
        if self._local is not None:
            return True
        if not isinstance(mode := self._mode, bodies.BufferedBody) or self._handler is None:
            return False
        return mode.size > LARGE_BYTES or mode.is_compressed or self._handler.lists_tasks

    async def prepare_end(self) -> None:
        """Waits for a large reply's turn, looks up whose tasks a list holds, and judges a model's local calls."""
        mode, handler = self._mode, self._handler
        if isinstance(mode, bodies.BufferedBody) and handler is not None:
            await self._gateway.throttle.wait(self._memory.share, mode.size)
            try:
                if handler.lists_tasks and not self.is_over:
                    listed = handler.listed_ids(mode.decoded())
                    handler.visible_ids = await self._gateway.brake.not_foreign(handler.context.owner, listed)
            except Exception as error:
                self.end(error)
        if self._local is not None and (reply := self.reply_end()) is not None:
            try:
                await self._judge_local_calls(self._local, reply)
            except Exception as error:
                self.end(error)

    async def _judge_local_calls(self, local: local_tools.LocalJudge, reply: Reply) -> None:
        """The model call is over and recorded, and what it brought into the agent counts for these verdicts."""
        mode, body = self._mode, reply.body
        self._hold_reply(len(body) + local.size)
        await self.settle()
        if self.is_over or mode is None:
            return
        rest = await local.judge(self._downstream.inject if isinstance(mode, bodies.FramedBody) else None)
        if rest is not None:
            body = mode.replace(rest) if isinstance(mode, bodies.BufferedBody) else body + rest
        self._judged = Reply(reply.status, mode.fields, body)

    def reply_end(self) -> Reply | None:
        """A held reply, whole. Of a stream, the body is its last bytes."""
        if not self.may_go_on() or (mode := self._mode) is None or (handler := self._handler) is None:
            return None
        if self._judged is not None:
            return self._judged
        try:
            began = perf_counter()
            body = mode.end()
            self._apply(handler)
            self._finish(handler, None, "answered")
            self._gateway.throttle.note(self._memory.share, began)
            self._hold_reply(len(body))
            return Reply(handler.status, mode.fields, body)
        except Exception as error:
            self.end(error)
            return None

    async def settle(self) -> None:
        try:
            while self.waits:
                # It stays listed until it is done, since a stream's bytes and its verdicts may both wait for it.
                await asyncio.shield(asyncio.wrap_future(awaited := self.waits[-1]))
                if awaited in self.waits:
                    self.waits.remove(awaited)
        except Exception:
            self.end(_UNNOTED)

    def cut(self, denial: Denial) -> None:
        """The brake calls this. A request that is still arriving goes nowhere, and is told once it can be addressed."""
        if self._is_read:
            self.end(denial.problem())
        elif self.refusal is None and self.head.method != "CONNECT":
            self._body.refuse(denial.problem())

    def end(self, why: Problem | Exception | Reply | None = None) -> None:
        """The one way out. With no `why`, the reply's last byte has left, or the caller has."""
        if self.is_over:
            return
        self.is_over, gateway, handler = True, self._gateway, self._handler
        if handler is not None:
            gateway.exchanges.discard(self)
            gateway.brake.untrack(self)
            gateway.applier.streams.pop(handler.context, None)
            if self._is_counted:
                gateway.shares.close_call(self._memory.share)
        problem = self._problem_for(why) if isinstance(why, Exception) else why
        if isinstance(problem, Reply):
            error: ErrorReply | None = ErrorReply(problem)
        elif handler is None:
            error = early_error_reply(self.head, problem) if problem else None
        else:
            error = self._wind_up(handler, problem)
        can_say = not isinstance(self._mode, bodies.StreamedBody)
        self._body.close()
        # The downstream refers to this exchange too, and the pair should not have to wait for the garbage collector.
        downstream, self._mode, self._outgoing = self._downstream, None, None
        self._local = self._judged = None
        del self._downstream
        if error is not None:
            reply = error.reply
            reply = Reply(reply.status, reply.fields + self._cors, reply.body, reply.reason)
            downstream.end(ErrorReply(reply, error.frame if can_say else None))

    def _wind_up(self, handler: ProtocolHandler, problem: Problem | None) -> ErrorReply | None:
        """The record comes first: a crash just after the caller was told would lose it, uncounted."""
        error = None
        telling: list[Effect] = []
        try:
            try:
                self._apply(handler)
            finally:
                if problem is not None:
                    error = handler.error_reply(problem).explaining(problem)
                    telling, handler.effects = handler.effects, []
        except Exception as fault:
            failure = self._problem_for(fault)
            error = error or (early_error_reply(self.head, failure) if problem else None)
        try:
            if self._local is not None:
                self._local.record_unanswered()
            if problem is not None and problem.causes:
                self._record_denial(handler, problem)
            elif self.hold is not None and self.hold.unanswered is not None:
                self._record_denial(handler, self.hold.unanswered.problem())
            else:
                is_answered = problem is None and handler.has_whole_answer
                self._finish(handler, problem, "failed" if problem else "answered" if is_answered else "abandoned")
        except Exception as fault:
            self._problem_for(fault)
        self._gateway.applier.apply(telling)
        return error

    def _record_denial(self, handler: ProtocolHandler, problem: Problem) -> None:
        def cut() -> None:
            try:
                if self.is_begun:
                    handler.cancel(problem)
            finally:
                self._finish(handler, None, "cut")

        record_denial(self._gateway, handler, self._memory.share, problem, cut if self._was_sent else None)

    def _finish(self, handler: ProtocolHandler, failure: Problem | None, outcome: str) -> None:
        if not self.is_begun:
            return
        self.is_begun = False
        metrics.count_request(handler.context.route, outcome)
        try:
            try:
                if outcome != "answered" and isinstance(self._mode, bodies.StreamedBody):
                    self._mode.end(is_whole=False)
            finally:
                handler.finish(failure, is_complete=outcome == "answered")
        except Exception:
            self._gateway.sink.lose("unloggable", 1)
            raise
        finally:
            try:
                if self._reserved:
                    self._reserved.settle(handler.usage(failure))
            except Exception as fault:
                # Its worst case stays counted, which is no reason to lose the reply or the record of a cut.
                self._problem_for(fault)
            self._apply(handler)

    def _apply(self, handler: ProtocolHandler) -> None:
        if effects := handler.effects:
            handler.effects = []
            self._gateway.applier.apply(effects, self.waits)

    def _skim(self, handler: ProtocolHandler) -> None:
        """Reads enough of a refused request to address the refusal, and to say in the log what it was."""
        try:
            start = self._body.start(SKIMMED_BYTES)
            is_whole = max(len(start), self._body.size) <= SKIMMED_BYTES
            if is_whole and handler.context.http_tool is not None:
                handler = self._handler = handler_for(handler.context, self._gateway, start)
            handler.read(start) if is_whole else handler.skim(start[:SKIMMED_BYTES], self._body.last)
        except Refused:
            pass

    def _hold_reply(self, size: int) -> None:
        if not self.is_over:
            self._memory.resize(self._body.held + size)
            if size > ALWAYS_KEPT_BYTES and self._handler is not None and self._memory.is_scarce:
                self._handler.keeps_more = False

    def _problem_for(self, error: Exception) -> Problem:
        return problem_for(error, was_sent=self._was_sent)

    @property
    def _was_sent(self) -> bool:
        return self.is_begun or self._mode is not None
