"""One MCP request, from its admission until its answer, wherever and whenever that arrives."""

import secrets
import time
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec

from wake import events
from wake.events import Event
from wake.linking import MAX_PARENTS, Link
from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import NULL, Part, json_part
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import jsontext, mcp
from wake_gateway.protocols.http import JSON_TYPE, Problem
from wake_gateway.protocols.jsonrpc import Received, Sent

if TYPE_CHECKING:
    from wake_gateway.core.mcp import McpConversation

ROUND_SECONDS = 24 * 3600
UNTIED = Problem(
    502,
    "Wake withheld this result, because it can't tell which call it answers: the call is too old, or went through "
    "another gateway. The tool has probably run, so check before you call it again.",
)

# A notification has no id, so these would contradict it.
_ROUTING_HEADERS = [(b"mcp-method", b""), (b"mcp-name", b""), (b"last-event-id", b"")]


class Earlier(msgspec.Struct, frozen=True):
    """The call that began a task, or whose result asked for another round. It is kept in the brake's state."""

    tool: str
    method: str
    caller: str
    link: Link
    ticket: str = ""
    format: int = 1


class McpCall:
    """`origin` is None for housekeeping, whose answers are not recorded."""

    def __init__(self, visit: Visit, ask: mcp.Ask, session: str | None) -> None:
        self.visit = visit
        self.session = session
        self.method = ask.sent.method or ""
        # Only what a refusal needs, since the params hold the whole body in memory.
        self.sent = Sent(ask.sent.id, ask.sent.method, None)
        self.tool = ask.tool
        self.task_id = ask.task_ids[0] if ask.task_ids and self.method != mcp.LISTEN else None
        self.link = visit.link(ask.meta)
        self.call = visit.call(ask.tool)
        self.earlier: Earlier | None = None
        self.carrier: McpConversation | None = None
        self.last_event_id: bytes | None = None
        self.is_open = True
        self.refusal: Problem | None = None
        self._ask: mcp.Ask | None = ask
        self._event: Event | None = None
        self._input = NULL
        is_recorded = self.method not in mcp.HOUSEKEEPING or visit.route.settings is None
        self.origin = f"tool:{label(ask.tool or self.method)}" if is_recorded and self.method else None

    @property
    def caller(self) -> Caller:
        return self.visit.caller

    @property
    def receiver(self) -> None:
        return None

    @property
    def params(self) -> msgspec.Raw | None:
        """Until the call is settled."""
        return self._ask.sent.params if self._ask else None

    async def recall(self, ask: mcp.Ask) -> None:
        """Ties a poll to its task, and a later round to the result that asked for it."""
        brake = self.visit.brake
        key = self._round_key(ask, ask.request_state) if ask.is_later_round else task_key(self.visit, self.task_id)
        if (kept := await brake.links.recall(key)) is None:
            return
        earlier = msgspec.json.decode(kept, type=Earlier)
        # A ticket works once, or every call could pass for a later round and use no budget.
        if ask.is_later_round and not await brake.claim_proof(earlier.ticket, time.time() + ROUND_SECONDS):
            return
        self.follow(earlier)
        self.call = self.visit.call(ask.tool, continues=ask.is_later_round)

    def follow(self, earlier: Earlier) -> None:
        self.earlier = earlier
        self.origin = f"tool:{label(earlier.tool)}"
        parents = (*earlier.link.parents, *self.link.parents[: MAX_PARENTS - 1])
        self.link = Link(earlier.link.trace_id, earlier.link.span_id, parents)

    def begin(self) -> None:
        ask = self._ask
        if ask is None or (self.task_id and self.method in mcp.HOUSEKEEPING):
            return
        if self.origin is not None or ask.sent.answer is not None:
            self._input = json_part(ask.sent.params or ask.sent.answer)
            self._event = self._draft(jsontext.text_at(ask.meta, "claudecode/toolUseId"))
            self.visit.recorder.begin(self._event, {"input": self._input})

    def attempt(self) -> Attempt:
        if self._event is not None:
            link = link_to(self._event)
            return Attempt(self.method, link, None, self.tool, link.parents[0])
        params = self._ask and (self._ask.sent.params or self._ask.sent.answer)
        return Attempt(self.method or "response", self.link, json_part(params) if params else None, self.tool)

    def answer(self, message: Received, reader: Visit) -> Problem | None:
        """Records an answer on its way to `reader`. A problem that is returned goes in its place."""
        if self.refusal is not None:
            return self.refusal
        outcome = None if message.failed else mcp.read_outcome(message.result)
        if self.task_id is not None and self.method in mcp.HOUSEKEEPING:
            return self._answer_poll(message, outcome, reader)
        self.enter(reader)
        if self.origin is not None or self._event is not None:
            is_ok = self._judge(message, outcome, reader)
            self._record(json_part(message.error if message.failed else message.result), is_ok, reader)
        self.settle()
        return None

    def enter(self, reader: Visit) -> None:
        if self.origin is not None:
            reader.entered(self.origin)
            if reader.caller is not self.visit.caller:
                reader.wait_for(reader.brake.entered(self.visit.caller, reader.route.name, self.origin))

    def give_up(self, output: Part | None = None, is_ok: bool | None = None) -> None:
        """Records the call without its answer. One that still comes becomes a further event."""
        if self.is_open and self._event is not None:
            self._record(output, is_ok, self.visit)
        self.settle()

    def settle(self) -> None:
        self.is_open = False
        self._ask, self._input = None, NULL

    def cut(self, denial: Denial) -> None:
        """The brake calls this for a call whose own request has ended, while its answer is still awaited."""
        if not self.is_open:
            return
        attempt = self.attempt()
        self.cancel(denial)
        try:
            # Recorded first, so that the caller never learns of a cut that a crash could keep from the log.
            self.give_up()
            self.visit.record_denial(attempt, denial, is_cut=True)
        finally:
            if self.carrier is not None and self.refusal is not None:
                self.carrier.visit.wire.inject(mcp.frame_for(mcp.answer_for(self.sent, self.refusal)))

    def cancel(self, denial: Denial) -> None:
        """Without a session, closing the connection is the cancellation."""
        self.refusal = Problem(403, denial.message, denial.causes)
        if self.session is not None and self.sent.id is not None and self.method != "initialize":
            body = mcp.cancellation(self.sent.id, "Stopped by Wake.")
            self.visit.network.send(self.visit.outgoing(body, [JSON_TYPE, *_ROUTING_HEADERS], "POST"))

    def _judge(self, message: Received, outcome: mcp.Outcome | None, reader: Visit) -> bool | None:
        """Whether the call went well, or None while that isn't known."""
        if outcome is None or self.tool is None:
            return False if message.failed else None
        if (task_id := outcome.begun_task) is not None:
            self._remember(task_key(self.visit, task_id), "", reader)
        elif outcome.result_type == "input_required":
            if self._ask is not None:
                self._remember(self._round_key(self._ask, outcome.request_state), secrets.token_hex(16), reader)
        else:
            if not outcome.is_error and self.is_open:
                reader.wait_for(reader.brake.went_well(self.call))
            return not outcome.is_error
        return None

    def _answer_poll(self, message: Received, outcome: mcp.Outcome | None, reader: Visit) -> Problem | None:
        self.enter(reader)
        final, has_failed = outcome, message.failed
        if self.method != "tasks/result":
            final = mcp.read_outcome(outcome.result) if outcome and outcome.result else None
            has_failed = bool(outcome and outcome.status == "failed")
        if final or has_failed or (outcome and outcome.status == "input_required"):
            if self.earlier is None:
                self.settle()
                return None if message.failed else UNTIED
            is_ok = False if has_failed else None if final is None else not final.is_error
            if is_ok and self.earlier.caller == self.caller.name:
                call = Call(self.caller, self.call.route, self.call.path, self.earlier.tool)
                reader.wait_for(reader.brake.went_well(call, completed_task=self.task_id))
            self._input = json_part(self.params)
            self._record(json_part(message.error if message.failed else message.result), is_ok, reader)
        self.settle()
        return None

    def _remember(self, key: str, ticket: str, reader: Visit) -> None:
        link = link_to(self._event) if self._event else self.link
        earlier = Earlier(self.tool or "", self.method, self.caller.name, link, ticket)
        reader.wait_for(reader.brake.remember(key, msgspec.json.encode(earlier)))

    def _round_key(self, ask: mcp.Ask, state: Any) -> str:
        arguments = jsontext.value_of(ask.arguments) if ask.arguments else {}
        same = (self.caller.name, self.visit.route.name, self.method, self.tool, state)
        said = bytes(ask.arguments or b"") if arguments is None else arguments
        return "mcp-round:" + sha256(msgspec.json.encode((same, said), order="deterministic")).hexdigest()

    def _record(self, output: Part | None, is_ok: bool | None, reader: Visit) -> None:
        event = self._event
        if event is None or not self.is_open:
            self.link = link_to(event) if event else self.link
            event = self._draft(None, reader)
            event.attributes[events.CALL_CONTINUES] = True
        if is_ok is not None:
            event.attributes[events.CALL_OK] = is_ok
        parts = {"input": self._input} if output is None else {"input": self._input, "output": output}
        reader.recorder.finish(event, parts)

    def _draft(self, tool_use_id: str | None, visit: Visit | None = None) -> Event:
        visit = visit or self.visit
        attributes = describe(visit, self.method or "response", self.session) | visit.marks()
        if self.origin is not None:
            attributes[events.ORIGINS] = [self.origin]
        if self.earlier is not None:
            attributes[events.CALL_CONTINUES] = True
        tool = self.tool or (self.earlier.tool if self.earlier else None)
        if tool is None:
            return visit.recorder.draft(events.MCP_MESSAGE, attributes[events.MCP_METHOD], self.link, attributes)
        attributes[events.OPERATION] = "execute_tool"
        attributes[events.TOOL_NAME] = name = label(tool)
        if tool_use_id is not None:
            attributes[events.TOOL_CALL_ID] = label(tool_use_id)
        return visit.recorder.draft(events.TOOL_CALL, f"execute_tool {name}", self.link, attributes)


async def follow_tasks(visit: Visit, task_ids: tuple[str, ...], session: str | None) -> dict[str, McpCall]:
    """For a subscription. Each notification about a task is then taken as the answer to a poll of it."""
    polls = {}
    for task_id in task_ids:
        ask = mcp.Ask(Sent(None, "tasks/get", None), task_ids=(task_id,))
        polls[task_id] = McpCall(visit, ask, session)
        await polls[task_id].recall(ask)
    return polls


def describe(visit: Visit, method: str, session: str | None) -> dict[str, Any]:
    attributes = {events.MCP_METHOD: label(method), events.MCP_SERVER: visit.route.title}
    if session is not None:
        attributes[events.MCP_SESSION] = label(session)
    return attributes


def task_key(visit: Visit, task_id: str | None) -> str:
    return "mcp-task:" + sha256(f"{visit.route.name}\n{task_id}".encode()).hexdigest()
