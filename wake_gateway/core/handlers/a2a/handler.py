"""An exchange on an A2A route: a message and its reply, a look at tasks, or the agent's card."""

from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

from wake.schema import events
from wake.schema.events import Event
from wake.schema.link import PARENTS_HEADER, TRACEPARENT, Link, read_link
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import NULL, Payload, body_payload, json_payload, marked_truncated, value_payload
from wake_gateway.core import request_checks
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers import effects, task_lists
from wake_gateway.core.handlers.a2a import cards
from wake_gateway.core.handlers.a2a.gist import Gist
from wake_gateway.core.handlers.a2a.transcript import Transcript
from wake_gateway.core.handlers.base import ProtocolHandler, failure_payload
from wake_gateway.core.handlers.denials import MAX_INPUT_BYTES, DeniedCall
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols import a2a, jsonrpc, jsontext
from wake_gateway.protocols.a2a import Operation
from wake_gateway.protocols.a2a_results import BAD_STATES, RUNNING_STATES, TaskProgress, read_progress
from wake_gateway.protocols.cards import is_card
from wake_gateway.protocols.http import (
    JSON_TYPE,
    ErrorReply,
    Fields,
    Problem,
    Refused,
    is_json_type,
    media_type,
    without,
)
from wake_gateway.protocols.sse import SseEvent

_LINK_HEADERS = frozenset((TRACEPARENT.encode(), PARENTS_HEADER.encode()))
MAX_UNNOTED = 4096
_CARDS = (Operation.CARD, Operation.EXTENDED_CARD)


class TaskOrigin(msgspec.Struct, frozen=True):
    """The message that began a task. It is kept in the brake's state."""

    sender: str
    link: Link
    format: int = 1


class A2aHandler(ProtocolHandler):
    """Records a message in its receiver's name and each reply in its sender's, and follows the task between them."""

    def __init__(self, context: RequestContext) -> None:
        super().__init__(context)
        self._request: a2a.A2aRequest | None = None
        self._task_origin: TaskOrigin | None = None
        self._message: Event | None = None
        self._reply: Event | None = None
        self._asked: Payload | None = None
        self._is_held = True
        self._trace = Trace()
        self._unnoted: list[bytes] = []
        """The pieces of an artifact that is still being streamed."""
        self._is_reply_begun = False
        self._is_card = False
        self._is_owned = False
        self._is_cancelled = False
        self._etag = b""
        self._interface_keys: list[str] = []
        self._task_id: str | None = None
        self._state: str | None = None
        self._went_well: bool | None = None
        self._transcript = Transcript()
        self._unread: Payload | None = None
        self._gist: Gist | None = None

    @property
    def only_listens(self) -> bool:
        return self._request is not None and self._request.operation is Operation.SUBSCRIBE

    def read(self, body: bytes) -> None:
        context = self.context
        if body:
            request_checks.require_utf8_label(context.head)
        request = self._request = a2a.read_request(context.head.method, context.rest, body)
        if request.wants_push or request.operation is Operation.SET_PUSH:
            raise a2a.refuse_push()
        self._is_card, self.lists_tasks = request.operation in _CARDS, request.operation is Operation.LIST
        self._task_id = request.task_id
        self.owned_ids = owned_ids = self._owned(request.task_ids, request.context_ids)
        if context.query or not a2a.is_plain_path(context.rest):
            context.record_url()
            owned_ids += self._owned(*a2a.ids_in_query(context.query))
        # A reply to a message links to that message, whichever began the task.
        if self._task_id is not None and request.operation is not Operation.MESSAGE:
            self.continued_keys = [self._task_key()]
        is_usual = request.operation is Operation.CARD or a2a.is_usual_interface(context.rest, is_rest=not request.sent)
        if not (is_usual or context.route.settings is None or context.route.lists(context.rest)):
            self._interface_keys = cards.interface_keys(context, is_rest=not request.sent)
            self.continued_keys = [*self.continued_keys, *self._interface_keys]

    def skim(self, start: bytes, end: bytes) -> None:
        sent = jsonrpc.skim(start, end)
        method = (sent and sent.method) or self.context.head.method
        self._request = a2a.A2aRequest(Operation.MESSAGE, method, sent, start)

    def recall(self, found: Mapping[str, bytes]) -> None:
        if self._interface_keys:
            self.effects += cards.require_offered(self.context, self._interface_keys, found)
        if kept := found.get(self._task_key()):
            self._task_origin = msgspec.json.decode(kept, type=TaskOrigin)

    def calls(self) -> list[Call]:
        request = self._request
        if request is None or request.operation is not Operation.MESSAGE:
            return [self.context.call(trace=self._trace)]
        return [self.context.call(None, request.content, is_message=True, trace=self._trace)]

    def begin(self, body: bytes, spent_tickets: Collection[str]) -> Outgoing:
        context, request = self.context, self._request
        assert request is not None
        # What was said is recorded here, and must not keep the whole body in memory until the reply ends.
        self._request = a2a.without_content(request)
        if request.sent and request.sent.extra:
            context.events.added["extra"] = json_payload(request.sent.extra)
        if request.operation is not Operation.MESSAGE:
            self._asked = body_payload(body) if request.has_content else None
            if self._asked or context.events.added:
                self._begin_reply()
            method = "GET" if request.operation is Operation.CARD else ""
            return context.outgoing(body, cards.WHOLE_CARD if self._is_card else None, method)
        sender, receiver = context.caller.name, context.receiver or ""
        attributes = {events.AGENT: receiver, events.RECEIVER: receiver, events.ORIGINS: [f"agent:{label(sender)}"]}
        attributes |= {events.A2A_DIRECTION: "message"} | context.verdict_attributes()
        link = context.link(request.metadata)
        message = self._message = context.events.draft(events.AGENT_MESSAGE, "a2a message", link, attributes)
        self.effects.append(effects.PropagateOrigins(context))
        if self._trace.is_followed:
            self.effects.append(effects.NoteTalk(context, request.content or b"", message, is_reply=False))
        if self.counts_answers:
            self._gist = Gist(jsontext.value_of(request.content))
        parts = {"from": value_payload(sender), "to": value_payload(receiver), "content": json_payload(request.content)}
        self._finish_event(message, parts)
        return context.outgoing(body, _link_fields(message))

    def next_target(self, status: int) -> str | None:
        """Some agents keep their card beneath their endpoint, and others at the root of their host."""
        path = self.context.rest.rstrip("/")
        if self._is_card and status in (404, 405) and path.endswith(a2a.CARD_PATHS):
            at_root = "/.well-known/" + path.rpartition("/")[2]
            return at_root if at_root != self.context.target else None
        return None

    def holds_reply(self, status: int, media_type: bytes) -> bool:
        return self._is_card or self.lists_tasks or is_json_type(media_type)

    def on_head(self, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        self.status = status
        if self._is_card:
            return fields
        self._is_held = self.holds_reply(status, media_type(headers))
        return without(fields, _LINK_HEADERS) + _link_fields(self._reply_event())

    def on_content(self) -> None:
        super().on_content()
        if not self._is_card:
            receiver = self.context.receiver
            self.effects.append(effects.AddOrigin(self.context, f"agent:{receiver}", receiver))
            # A held reply is recorded before it is sent. Any other must leave a trace if the gateway dies now.
            if not (self._is_held or self._is_reply_begun):
                self._begin_reply()

    def on_event(self, event: SseEvent) -> bytes:
        if event.data:
            self._transcript.is_stream = True
            self.on_content()
            self._take(event.data)
            self.kept_bytes = self._transcript.size
            if event.name == b"error":
                self._went_well, self.has_whole_answer = False, True
        return event.raw

    def listed_ids(self, body: bytes) -> list[str]:
        return task_lists.ids_in(self.context, self._result_in(jsontext.value_of(body)))

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        if self._is_card:
            return self._take_card(body)
        if not is_whole:
            self._unread = marked_truncated(body_payload(body))
            return None
        shown = self._without_others_tasks(body) if self.lists_tasks and self.status < 300 else None
        if body and is_card(self._take(shown or body)):
            return cards.rewritten_card(self.context, body, self.effects)
        return shown

    def replaced_fields(self) -> Fields:
        return [(b"etag", self._etag), JSON_TYPE] if self._etag else []

    def denied_calls(self) -> list[DeniedCall]:
        request = self._request
        if request is None:
            return super().denied_calls()
        if self._message is not None:
            return [DeniedCall.recorded(request.method, self._message)]
        said = body_payload(bytes(request.content), MAX_INPUT_BYTES) if request.content else None
        return [DeniedCall(request.method, self.context.link(request.metadata), said)]

    def error_reply(self, problem: Problem) -> ErrorReply:
        return a2a.error_reply(self._request, problem)

    def cancel(self, problem: Problem) -> None:
        """Cancels the task only if this caller began it, so halting a sub-agent spares its parent's task."""
        if self._task_id and self._is_callers_task():
            self.effects += (effects.Send(self._cancellation(self._task_id)), effects.TaskStopped(self._task_key()))
            self._is_cancelled = True

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        self._note_task_state()
        self._note_talk()
        if self._gist is not None and is_complete:
            call = self.context.call(None, self._gist.asked, is_message=True)
            self.effects.append(effects.CountAnswer(call, self._gist.answer(self._state)))
        content = self._transcript.part() or self._unread
        self._transcript = Transcript()
        is_due = self._is_reply_begun or (not self._is_card and (content or is_complete or (failure and self._message)))
        if not is_due:
            return
        reply = self._reply_event()
        attributes = reply.attributes
        if self.status and not self._is_card:
            attributes[events.ORIGINS] = [f"agent:{self.context.receiver}"]
        if self._task_id is not None:
            attributes[events.A2A_TASK_ID] = label(self._task_id)
        if self._state is not None:
            attributes[events.A2A_TASK_STATE] = self._state
        if not 200 <= self.status < 300 and self.status != 304:
            attributes[events.CALL_OK] = False
        elif is_complete and self._went_well is not None:
            attributes[events.CALL_OK] = self._went_well
        self._finish_event(reply, self._reply_parts(content or (failure_payload(failure) if failure else NULL)))

    def _take_card(self, body: bytes) -> bytes | None:
        if self.status >= 300:
            return None
        card = cards.rewritten_card(self.context, body, self.effects)
        if self._is_reply_begun:
            self._unread = body_payload(card or body)
        if card is not None and self.context.head.method != "POST":
            self._etag = cards.etag_of(card)
            if cards.is_unchanged(self._etag, self.context.head.headers.get(b"if-none-match", b"")):
                self.status = 304
                return b""
        return card

    def _without_others_tasks(self, body: bytes) -> bytes | None:
        reply = jsontext.value_of(body)
        if reply is None or jsontext.is_crowded(body):
            raise Refused(502, "Wake can't pass this list on: it can't tell whose tasks are in it. Ask for fewer.")
        if not (result := self._result_in(reply)) or set(self.listed_ids(body)) <= set(self.visible_ids):
            return None
        shown = task_lists.only_visible(self.context, result, self.visible_ids)
        return msgspec.json.encode(shown if result is reply else reply | {"result": shown})

    def _result_in(self, reply: Any) -> Any:
        return jsontext.object_at(reply).get("result") if self._request and self._request.sent else reply

    def _take(self, text: bytes) -> Any:
        """Records one message of the reply, and returns its result."""
        said: bytes | Raw = text
        is_error = False
        is_rpc = self._request is not None and self._request.sent is not None
        if is_rpc:
            message = next(iter(jsonrpc.read_server_messages(text) or ()), jsonrpc.ServerMessage())
            is_error = message.failed
            said = (message.error if is_error else message.result) or text
        result = jsontext.value_of(said)
        if self._gist is not None:
            self._gist.add(result)
        self._transcript.add(said, result, has_room=self.keeps_more)
        if self._trace.is_followed:
            self._unnoted.append(bytes(said if result is not None else jsontext.as_json(text)))
            update = jsontext.object_at(result, "artifactUpdate") or jsontext.object_at(result)
            if (
                "artifact" not in update
                or update.get("lastChunk")
                or not self.keeps_more
                or len(self._unnoted) > MAX_UNNOTED
            ):
                self._note_talk()
        if isinstance(result, dict) and not (said is text and is_rpc):
            if is_error or result.get("error"):
                self._went_well, self.has_whole_answer = False, True
            elif self.lists_tasks:
                self._follow_listed(jsontext.objects_in(result.get("tasks")))
            else:
                self._follow(read_progress(result))
        return result

    def _note_talk(self) -> None:
        if pieces := self._unnoted:
            self._unnoted = []
            self.effects.append(
                effects.NoteTalk(self.context, b"[%b]" % b",".join(pieces), self._reply_event(), is_reply=True)
            )

    def _follow_listed(self, tasks: list[dict[str, Any]]) -> None:
        self._went_well = True
        for each in map(read_progress, tasks):
            if each.task_id is not None and each.state not in (None, *RUNNING_STATES):
                self.effects.append(effects.TaskStopped(self._task_key(each.task_id), each.state == "completed"))

    def _follow(self, progress: TaskProgress) -> None:
        context = self.context
        if not self._is_owned and (progress.task_id or progress.context_id) and self.status < 300:
            self._remember(progress)
        self._state = progress.state or self._state
        self._went_well = self._went_well is not False and self._state not in BAD_STATES
        self.has_whole_answer |= progress.is_last
        if named := next(filter(None, (read_link(metadata=each).parents for each in progress.metadata)), None):
            self._reply_event().attributes[events.PARENTS] = [label(parent) for parent in named]
        is_completed = progress.state == "completed" and self._went_well and self.status < 300
        if is_completed and self._task_id and (self._message or self._task_origin):
            self.effects.append(effects.CountSuccess(context.call(is_message=True), self._task_id))

    def _remember(self, progress: TaskProgress) -> None:
        """Stores the caller as the owner of the task and context, before the reply tells it their ids."""
        continuations: tuple[tuple[str, bytes], ...] = ()
        if self._task_id is None and progress.task_id is not None:
            self._task_id = progress.task_id
            if self._message is not None:
                self._task_origin = TaskOrigin(self.context.caller.name, link_to(self._message))
                continuations = ((self._task_key(), msgspec.json.encode(self._task_origin)),)
        self._is_owned = progress.task_id is not None
        ids = self._owned(filter(None, [progress.task_id]), filter(None, [progress.context_id]))
        self.effects.append(effects.Remember(self.context, tuple(ids), continuations))

    def _note_task_state(self) -> None:
        if self._task_id is None or self._state is None:
            return
        if self._state not in RUNNING_STATES:
            self.effects.append(effects.TaskStopped(self._task_key()))
        elif self._is_callers_task() and not self._is_cancelled:
            link = self._task_origin.link if self._task_origin else link_to(self._message or self._reply_event())
            cancellation = self._cancellation(self._task_id)
            self.effects.append(effects.TaskRunning(self._task_key(), self.context, cancellation, self._task_id, link))

    def _is_callers_task(self) -> bool:
        beginning = self._task_origin
        return self._message is not None or (beginning is not None and beginning.sender == self.context.caller.name)

    def _cancellation(self, task_id: str) -> Outgoing:
        assert self._request is not None
        target, body = a2a.cancellation(self._request, self.context.target, task_id)
        return self.context.outgoing(body, [JSON_TYPE, (b"accept", b"application/json")], "POST", target)

    def _owned(self, task_ids: Iterable[str], context_ids: Iterable[str]) -> list[str]:
        owned_id = self.context.owned_id
        return [owned_id("task", each) for each in task_ids] + [owned_id("context", each) for each in context_ids]

    def _begin_reply(self) -> None:
        self._is_reply_begun = True
        self._begin_event(self._reply_event(), self._reply_parts(NULL))

    def _reply_parts(self, content: Payload) -> dict[str, Payload]:
        sender, caller = value_payload(self.context.receiver), value_payload(self.context.caller.name)
        return {"from": sender, "to": caller, "content": content} | ({"request": self._asked} if self._asked else {})

    def _reply_event(self) -> Event:
        if self._reply is None:
            beginning = self._task_origin.link if self._task_origin else self.context.link()
            link = link_to(self._message) if self._message else beginning
            attributes: dict[str, Any] = {events.A2A_DIRECTION: "reply"}
            if self.status:
                attributes[events.ORIGINS] = [f"agent:{self.context.receiver}"]
            self._reply = self.context.events.draft(events.AGENT_MESSAGE, "a2a reply", link, attributes)
        return self._reply

    def _task_key(self, task_id: str | None = None) -> str:
        return "a2a-task:" + sha256(f"{self.context.receiver}\n{task_id or self._task_id}".encode()).hexdigest()


def _link_fields(event: Event) -> Fields:
    return [(name.encode(), value.encode()) for name, value in link_to(event).headers().items()]
