"""An exchange on an A2A route: a message and its reply, a look at a task, or the agent's card."""

from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

from wake import events
from wake.events import Event
from wake.linking import PARENTS_HEADER, TRACEPARENT, Link, read_link
from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.events import label, link_to
from wake_gateway.capture.payloads import NULL, Part, json_part, marked_cut, value_part
from wake_gateway.capture.transcript import Transcript
from wake_gateway.core import requests
from wake_gateway.core.a2a_cards import fetch_card, rewritten_reply
from wake_gateway.core.conversation import Conversation, failure_part
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols import a2a, jsonrpc, jsontext
from wake_gateway.protocols.a2a import Operation
from wake_gateway.protocols.a2a_results import BAD_STATES, read_progress
from wake_gateway.protocols.http import JSON_TYPE, Ending, Fields, Problem, Reply, is_json_type, media_type, without
from wake_gateway.protocols.sse import SseEvent

_LINK_HEADERS = frozenset((TRACEPARENT.encode(), PARENTS_HEADER.encode()))


class Beginning(msgspec.Struct, frozen=True):
    """The message that began a task. It is kept in the brake's state."""

    sender: str
    link: Link
    format: int = 1


class A2aConversation(Conversation):
    def __init__(self, visit: Visit) -> None:
        super().__init__(visit)
        self._request: a2a.Request | None = None
        self._beginning: Beginning | None = None
        self._message: Event | None = None
        self._reply: Event | None = None
        self._is_held = True
        self._is_reply_begun = False
        self._task_id: str | None = None
        self._state: str | None = None
        self._went_well: bool | None = None
        self._transcript = Transcript()
        self._unread: Part | None = None

    @property
    def only_listens(self) -> bool:
        return self._request is not None and self._request.operation is Operation.SUBSCRIBE

    async def read(self, body: bytes) -> list[Call]:
        visit = self.visit
        if body:
            requests.require_utf8_label(visit.head)
        request = self._request = a2a.read_request(visit.head.method, visit.rest, body)
        if request.wants_push or request.operation is Operation.SET_PUSH:
            raise a2a.refuse_push()
        self.rewrites_reply = request.operation is Operation.EXTENDED_CARD
        self._task_id = request.task_id
        is_message = request.operation is Operation.MESSAGE
        # A reply to a message links to that message, whichever began the task.
        if self._task_id is not None and not is_message:
            kept = await visit.brake.links.recall(self._task_key(), may_be_lazy=True)
            self._beginning = msgspec.json.decode(kept, type=Beginning) if kept else None
        return [visit.call(is_message=is_message)]

    async def answer_itself(self) -> Reply | None:
        return await fetch_card(self.visit) if self._request and self._request.operation is Operation.CARD else None

    def begin(self, body: bytes) -> Outgoing:
        visit, request = self.visit, self._request
        if request is None or request.operation is not Operation.MESSAGE:
            return visit.outgoing(body)
        sender, receiver = visit.caller.name, visit.receiver or ""
        attributes = {events.AGENT: receiver, events.RECEIVER: receiver, events.ORIGINS: [f"agent:{label(sender)}"]}
        attributes |= {events.A2A_DIRECTION: "message"} | visit.marks()
        message = visit.recorder.draft(events.AGENT_MESSAGE, "a2a message", visit.link(request.metadata), attributes)
        self._message = message
        visit.wait_for(visit.brake.sent(visit.caller, visit.route.name, receiver))
        parts = {"from": value_part(sender), "to": value_part(receiver), "content": json_part(request.content)}
        visit.recorder.finish(message, parts)
        self._request = msgspec.structs.replace(request, content=None)
        return visit.outgoing(body, _link_fields(message))

    def on_head(self, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        self.status = status
        if self.rewrites_reply:
            return fields
        self._is_held = is_json_type(media_type(headers))
        return without(fields, _LINK_HEADERS) + _link_fields(self._reply_event())

    def on_content(self) -> None:
        super().on_content()
        if not self.rewrites_reply:
            self.visit.entered(f"agent:{self.visit.receiver}", self.visit.receiver)
            if not (self._is_held or self._is_reply_begun):
                # A held reply is recorded before it is sent. Any other must leave a trace if the gateway dies now.
                self._is_reply_begun = True
                self.visit.recorder.begin(self._reply_event(), self._reply_parts(NULL))

    def on_event(self, event: SseEvent) -> bytes:
        if event.data:
            self._transcript.is_stream = True
            self.on_content()
            self._take(event.data)
            if event.name == b"error":
                self._went_well = False
        return event.raw

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        if self.rewrites_reply:
            return rewritten_reply(self.visit, body) if self.status < 300 and body else None
        if not is_whole:
            self._unread = marked_cut(json_part(jsontext.as_json(body)))
        elif body:
            self._take(body)
        return None

    def attempts(self) -> list[Attempt]:
        request = self._request
        if request is None:
            return super().attempts()
        if self._message is None:
            said = json_part(request.content) if request.content else None
            return [Attempt(request.method, self.visit.link(request.metadata), said)]
        link = link_to(self._message)
        return [Attempt(request.method, link, recorded_as=link.parents[0])]

    def ending(self, problem: Problem) -> Ending:
        return a2a.ending_for(self._request, problem)

    def cancel(self, denial: Denial) -> None:
        """Someone who only watches another's task doesn't take it down with them."""
        visit, request = self.visit, self._request
        is_theirs = self._beginning is not None and self._beginning.sender == visit.caller.name
        if request and self._task_id and (self._message or (is_theirs and self.only_listens)):
            target, body = a2a.cancellation(request, visit.target, self._task_id)
            visit.network.send(visit.outgoing(body, [JSON_TYPE, (b"accept", b"application/json")], "POST", target))

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        content = self._transcript.part() or self._unread
        has_reply = content is not None or is_complete or self._is_reply_begun or (failure and self._message)
        if self.rewrites_reply or not has_reply:
            return
        visit, reply = self.visit, self._reply_event()
        attributes = reply.attributes
        if self._task_id is not None:
            attributes[events.A2A_TASK_ID] = label(self._task_id)
        if self._state is not None:
            attributes[events.A2A_TASK_STATE] = self._state
        if not 200 <= self.status < 300:
            attributes[events.CALL_OK] = False
        elif is_complete and self._went_well is not None:
            attributes[events.CALL_OK] = self._went_well
        said = content or (failure_part(failure) if failure else NULL)
        visit.recorder.finish(reply, self._reply_parts(said))

    def _reply_parts(self, content: Part) -> dict[str, Part]:
        return {"from": value_part(self.visit.receiver), "to": value_part(self.visit.caller.name), "content": content}

    def _take(self, text: bytes) -> None:
        said: bytes | Raw = text
        is_error = False
        if self._request is not None and self._request.sent is not None:
            message = next(iter(jsonrpc.read_received(text) or ()), jsonrpc.Received())
            is_error = message.failed
            said = (message.error if is_error else message.result) or text
        result = jsontext.value_of(said)
        self._transcript.add(said, result)
        if not isinstance(result, dict) or (said is text and self._request and self._request.sent):
            return
        if is_error or result.get("error"):
            self._went_well = False
        else:
            self._follow(result)

    def _follow(self, result: dict[str, Any]) -> None:
        visit, progress = self.visit, read_progress(result)
        if self._task_id is None and progress.task_id is not None:
            self._task_id = progress.task_id
            if self._message is not None:
                self._beginning = Beginning(visit.caller.name, link_to(self._message))
                # A charter's `done` counts a task only for whoever began it.
                lazily = not visit.brake.is_chartered(visit.call(is_message=True))
                visit.wait_for(
                    visit.brake.remember(self._task_key(), msgspec.json.encode(self._beginning), lazily=lazily)
                )
        self._state = progress.state or self._state
        self._went_well = self._went_well is not False and self._state not in BAD_STATES
        if named := next(filter(None, (read_link(metadata=each).parents for each in progress.metadata)), None):
            self._reply_event().attributes[events.PARENTS] = [label(parent) for parent in named]
        is_theirs = self._message or (self._beginning and self._beginning.sender == visit.caller.name)
        if progress.state == "completed" and self._went_well and self.status < 300 and is_theirs and self._task_id:
            visit.wait_for(visit.brake.went_well(visit.call(is_message=True), completed_task=self._task_id))

    def _reply_event(self) -> Event:
        if self._reply is None:
            beginning = self._beginning.link if self._beginning else self.visit.link()
            link = link_to(self._message) if self._message else beginning
            attributes: dict[str, Any] = {events.A2A_DIRECTION: "reply"}
            if self.status:
                attributes[events.ORIGINS] = [f"agent:{self.visit.receiver}"]
            self._reply = self.visit.recorder.draft(events.AGENT_MESSAGE, "a2a reply", link, attributes)
        return self._reply

    def _task_key(self) -> str:
        return "a2a-task:" + sha256(f"{self.visit.receiver}\n{self._task_id}".encode()).hexdigest()


def _link_fields(event: Event) -> Fields:
    return [(name.encode(), value.encode()) for name, value in link_to(event).headers().items()]
