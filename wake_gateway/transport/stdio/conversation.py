"""The JSON-RPC exchanged with one process: which call each of its lines belongs to, and whether it is still well."""

import itertools
import math
import time
from typing import Protocol

from msgspec import Raw

from wake_gateway.bounded import BoundedDict
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.protocols import jsonrpc, jsontext, mcp
from wake_gateway.protocols.http import Problem
from wake_gateway.protocols.jsonrpc import Id, id_key
from wake_gateway.transport.stdio import messages
from wake_gateway.transport.stdio.messages import Message, Params, encode, line_for, read_params, with_member
from wake_gateway.transport.stdio.process import ServerProcess
from wake_gateway.transport.stdio.stderr import StderrLog
from wake_gateway.transport.stdio.upstream import StdioUpstream

TIMEOUT_SECONDS = 300
START_SECONDS = 60
PING_SECONDS = 5
STRAY_SECONDS = 10
"""Many servers print a banner or a log line by mistake, so a stray line is a failure only if no answer follows."""
UNASKED_PER_SECOND, UNASKED_BURST = 1000, 50_000
UNASKED_BYTES = 4 << 10
"""A line that answers no call counts once more for each of these."""
MAX_ABANDONED = MAX_ASKED = 1024
MAX_QUOTED_CHARACTERS = 200

_HANDSHAKES = (messages.INITIALIZE, messages.DISCOVER)
# Callers choose their own ids, which may collide. One count for all means that no id is ever used twice.
_ids = itertools.count(1)


class Call:
    """A caller's request that the server has yet to answer."""

    __slots__ = ("id", "method", "progress_token", "progressed", "reply")

    def __init__(self, request: Message, reply: StdioUpstream | None) -> None:
        self.id, self.method = request.id, request.method
        self.reply = reply
        """None for a request of Wake's own."""
        self.progress_token = jsontext.ABSENT
        self.progressed = 0.0


class Client(Protocol):
    """The session that a conversation serves."""

    is_shared: bool

    def answered(self, call: Call, answer: Message | None) -> None:
        """None stands for a call that was cancelled."""

    def heard(self, message: Message, call: Call | None) -> None:
        """A request or notification of the server's, with the call that it names."""

    def failed(self, conversation: "Conversation", reason: str, detail: str) -> None: ...


class Conversation:
    """Gives each request an id of its own on the way to a process, and puts the sender's back on the way out."""

    def __init__(self, title: str, settings: RouteSettings, client: Client, delay: float = 0) -> None:
        self.settings = settings
        self.calls: dict[int, Call] = {}
        self.has_answered = False
        self.started = self._heard = self._checked = time.monotonic() + delay
        self._client = client
        self._stderr = StderrLog(title, settings)
        self._timeout = settings.timeout.seconds if settings.timeout else TIMEOUT_SECONDS
        self._abandoned = BoundedDict[str, int](MAX_ABANDONED)
        self._asked = BoundedDict[int, Id](MAX_ASKED)
        self._handshake: int | None = None
        self._held: bytearray | None = None
        self._paused: set[StdioUpstream] = set()
        self._allowance: float = UNASKED_BURST
        self._stray: tuple[float, int, str] | None = None
        self._is_pinged = self._is_over = False
        self.process = ServerProcess(settings, self._stderr, self, delay)

    @property
    def is_busy(self) -> bool:
        return any(call.method != mcp.LISTEN for call in self.calls.values())

    @property
    def is_unresponsive(self) -> bool:
        return self._is_pinged and time.monotonic() - self._heard > 3 * PING_SECONDS

    @property
    def unsent_bytes(self) -> int:
        return self.process.unsent_bytes + (len(self._held) if self._held else 0)

    def greet(self, greeting: list[Message]) -> None:
        """Repeats a session's `initialize` and what followed it. Callers' messages wait until it is answered."""
        self.request(greeting[0], None)
        self._held = bytearray()
        self.notify(Message(method=messages.INITIALIZED))
        for request in greeting[1:]:
            self._write(line_for(request, next(_ids)))

    def request(self, request: Message, reply: StdioUpstream | None, params: Params | None = None) -> None:
        if not self.calls and not self._is_pinged:
            self._heard = max(time.monotonic(), self.started)
        call = self.calls[own := next(_ids)] = Call(request, reply)
        if params is not None and params.meta.progress_token:
            call.progress_token = params.meta.progress_token.copy()
            if self._client.is_shared:
                request = with_member(request, ("_meta", messages.PROGRESS_TOKEN), own)
        if not self.has_answered and self._handshake is None and request.method in _HANDSHAKES:
            self._handshake = own
        self._write(line_for(request, own))

    def notify(self, notification: Message) -> None:
        if notification.method != messages.CANCELLED:
            self._write(line_for(notification, None))
            return
        key = id_key(jsontext.value_of(read_params(notification.params).request_id))
        named = [own for own, call in self.calls.items() if call.reply is not None and id_key(call.id) == key]
        if (own := named[0] if len(named) == 1 else self._abandoned.pop(key, None)) is not None:
            self._write(line_for(with_member(notification, ("requestId",), own), None))
            if (call := self.calls.pop(own, None)) is not None:
                self._client.answered(call, None)

    def respond(self, answer: Message) -> None:
        """Passes on a caller's answer, if it is to a request of this process."""
        if isinstance(answer.id, int) and (asked := self._asked.pop(answer.id, None)) is not None:
            self._write(line_for(answer, asked))

    def abandon(self, reply: StdioUpstream) -> None:
        """Without a session, hanging up cancels a call. In one, only a notification does, which may still come."""
        gone = [own for own, call in self.calls.items() if call.reply is reply]
        if self._handshake in gone and (waited := time.monotonic() - self.started) > PING_SECONDS:
            self.fail(f"the server had not answered {waited:.0f} s after its start, when its client gave up")
            return
        for own in gone:
            call = self.calls.pop(own)
            if self._client.is_shared:
                self._write(mcp.cancellation(own, "The caller has gone."))
            else:
                self._abandoned.put(id_key(call.id), own)

    def set_paused(self, reply: StdioUpstream, is_paused: bool) -> None:
        self._paused.add(reply) if is_paused else self._paused.discard(reply)
        self.process.set_reading(self._is_over or not self._paused)

    def lines_received(self, lines: list[bytes]) -> None:
        self._heard = time.monotonic()
        for line in lines:
            if self._is_over:
                return
            found = jsonrpc.read_server_messages(line) if line and not line.isspace() else []
            is_wanted = False
            for message in found or ():
                if message.method is not None:
                    self._take_unasked(message)
                elif message.result or message.error:
                    is_wanted |= self._take_answer(message)
                else:
                    found = None
            if found is None:
                self._take_stray(line)
            if not is_wanted:
                self._allowance -= len(found or "1") + len(line) // UNASKED_BYTES
                if self._allowance < 0:
                    self.fail(f"the server sent more than {UNASKED_PER_SECOND:,} messages a second that answer no call")

    def check(self, now: float) -> None:
        """Call it every few seconds. A server that answers a ping isn't hung, however long its tool takes."""
        self._allowance = min(UNASKED_BURST, self._allowance + max(0, now - self._checked) * UNASKED_PER_SECOND)
        self._checked = now
        if self._paused:
            self._heard = now
        elif self._stray is not None and now - self._stray[0] > min(STRAY_SECONDS, self._timeout):
            (when, newest, quoted), self._stray = self._stray, None
            waiting = [call for own, call in self.calls.items() if own < newest and call.method != mcp.LISTEN]
            if not self._awaits_client() and any(call.progressed < when for call in waiting):
                self.fail("the server printed a line that is not JSON-RPC, and no answer", quoted)
        elif self._handshake is not None:
            if now - self.started > (limit := self._timeout if self.settings.timeout else START_SECONDS):
                self.fail(f"the server didn't answer within {limit:g} s of its start")
        elif self._is_pinged:
            if now - self._heard > self._timeout and not self._awaits_client():
                self.fail(f"the server hangs: it has answered nothing for {self._timeout:g} s, not even a ping")
        elif now - self._heard > min(PING_SECONDS, self._timeout / 2) and self.is_busy:
            self._is_pinged = True
            self._write(line_for(Message(method="ping"), next(_ids)))

    def fail(self, reason: str, detail: str = "") -> None:
        """`detail` is the server's own text, so only the operator sees it."""
        if not self._is_over:
            self._client.failed(self, reason, (detail or self._stderr.last_line)[:MAX_QUOTED_CHARACTERS])

    def end(self, problem: Problem, *, at_once: bool) -> None:
        """Stops the process, and gives each waiting call an error."""
        self._is_over = True
        self.process.kill() if at_once else self.process.stop()
        while self.calls:
            call = self.calls.pop(next(iter(self.calls)))
            if call.reply is not None:
                self._client.answered(call, error_message(problem))

    def _awaits_client(self) -> bool:
        """Whether the server asked something during a call that is still open. A person may take long to answer."""
        return max(self._asked, default=0) > min(self.calls, default=math.inf)

    def _write(self, line: bytes) -> None:
        if self._held is None:
            self.process.write(line + b"\n", len(self.calls) > 1)
        else:
            self._held += line + b"\n"

    def _take_answer(self, answer: Message) -> bool:
        self._is_pinged = False
        if answer.id == self._handshake:
            self._handshake = None
        if not isinstance(answer.id, int) or (call := self.calls.get(answer.id)) is None:
            if answer.id is None:
                self._take_stray(bytes(answer.error or answer.result))
            return False
        del self.calls[answer.id]
        self.has_answered = True
        if call.reply is not None:
            if call.method == mcp.LISTEN:
                answer = with_member(answer, ("_meta", messages.SUBSCRIPTION_ID), call.id)
            self._client.answered(call, answer)
        elif answer.failed:
            self.fail("the server refused to be initialized", self._stderr.readable(bytes(answer.error)))
        else:
            held, self._held = self._held or b"", None
            self.process.write(bytes(held))
        return True

    def _take_unasked(self, message: Message) -> None:
        self._is_pinged = False
        if message.id is not None:
            self._take_request(message, message.id)
            return
        params = read_params(message.params)
        if message.method == messages.PROGRESS:
            if (call := self._call_with_token(params.progress_token)) is not None:
                call.progressed = self._heard
                message = with_member(message, (messages.PROGRESS_TOKEN,), call.progress_token)
            if call is not None or not self._client.is_shared:
                self._client.heard(message, call)
        elif message.method == messages.CANCELLED:
            self._take_cancellation(message, params)
        elif not params.meta.subscription_id:
            self._client.heard(message, None)
        elif (call := self._call_named(params.meta.subscription_id)) is not None:
            self._client.heard(with_member(message, ("_meta", messages.SUBSCRIPTION_ID), call.id), call)

    def _take_request(self, request: Message, request_id: Id) -> None:
        if request.method == "ping":
            self.process.write(line_for(Message(result=Raw(b"{}")), request_id) + b"\n")
        elif self._client.is_shared:
            refusal = Message(
                error=Raw(encode({"code": -32601, "message": "A client with no session can't be asked."}))
            )
            self.process.write(line_for(refusal, request_id) + b"\n")
        else:
            self._asked.put(own := next(_ids), request_id)
            self._client.heard(Message(own, request.method, request.params), None)

    def _take_cancellation(self, message: Message, params: Params) -> None:
        """It names a request of the server's own or, from 2026-07-28 on, a subscription that it has ended."""
        named = jsontext.value_of(params.request_id)
        if (own := next((own for own, asked in self._asked.items() if asked == named), None)) is not None:
            del self._asked[own]
            self._client.heard(with_member(message, ("requestId",), own), None)
        elif (call := self._call_named(params.request_id)) is not None and call.method == mcp.LISTEN:
            del self.calls[named]
            self._client.answered(call, None)

    def _take_stray(self, line: bytes) -> None:
        if self._stray is None:
            self._stray = (self._heard, next(_ids), self._stderr.readable(line))
        self._stderr.show(b"on stdout, and not JSON-RPC: " + line[: UNASKED_BYTES * 4])

    def _call_named(self, own: Raw) -> Call | None:
        return self.calls.get(value) if isinstance(value := jsontext.value_of(own), int) else None

    def _call_with_token(self, token: Raw) -> Call | None:
        if self._client.is_shared:
            return call if (call := self._call_named(token)) and call.progress_token else None
        key = id_key(jsontext.value_of(token))
        with_token = (call for call in self.calls.values() if call.progress_token)
        return next((call for call in with_token if id_key(jsontext.value_of(call.progress_token)) == key), None)


def error_message(problem: Problem) -> Message:
    return Message(error=Raw(encode(jsonrpc.error_for(None, problem)["error"])))
