"""What a handler asks to have done. `core/applier.py` does each, in order, before the step's bytes go on."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from wake.schema.events import Event
from wake.schema.link import Link
from wake_gateway.brake.policy.verdict import Call, Trace
from wake_gateway.brake.tools.pins import Page
from wake_gateway.capture.payloads import Payload
from wake_gateway.core.context import RequestContext
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols.http import Problem


class Effect(msgspec.Struct, frozen=True):
    """The base of all effects."""


class Begin(Effect, frozen=True):
    """Spool a call that is about to go upstream, in case the gateway dies before its reply."""

    event: Event
    payload: Payload


class Finish(Effect, frozen=True):
    """Spool a finished event."""

    event: Event
    payload: Payload


class AddOrigin(Effect, frozen=True):
    """Content is about to reach the request's caller. From a `sender`, it brings that agent's origins along."""

    context: RequestContext
    origin: str
    sender: str | None = None


class PropagateOrigins(Effect, frozen=True):
    """The caller's message is about to reach the request's receiver, and brings the caller's origins along."""

    context: RequestContext


class NoteResult(Effect, frozen=True):
    """A result is about to reach the request's caller. `form` is `mcp` or `text`."""

    context: RequestContext
    origin: str
    content: bytes | msgspec.Raw
    form: str
    event: Event | None
    call: Call | None = None


class NoteTalk(Effect, frozen=True):
    """The caller's A2A message is about to reach the request's receiver, or that agent's reply to reach the caller."""

    context: RequestContext
    content: bytes | msgspec.Raw
    event: Event
    is_reply: bool


class NoteReply(Effect, frozen=True):
    """A model call has ended, with this whole reply or none. Its provider keeps the conversation under `handles`."""

    context: RequestContext
    trace: Trace
    reply: object
    size: int
    event: Event
    handles: Sequence[str] = ()
    origins: Sequence[str] = ()
    """Of the tools that the provider ran."""


class CountSuccess(Effect, frozen=True):
    """A call went well, which may complete a charter. A `task` counts once however often it is seen."""

    call: Call
    task: str | None = None


class Remember(Effect, frozen=True):
    """Store that the upstream gave these ids to the request's caller, and what a later request will need to know."""

    context: RequestContext
    owned_ids: tuple[str, ...] = ()
    continuations: tuple[tuple[str, bytes], ...] = ()


class NoteTools(Effect, frozen=True):
    """A route listed tools of these names."""

    route: str
    names: list[object]


class NoteListing(Effect, frozen=True):
    """The request's caller got this page of its route's tools, which are therefore no local ones."""

    context: RequestContext
    page: bytes
    digest: bytes
    tools: list[dict[str, object]]


class PinListing(Effect, frozen=True):
    """A route with `pin_tools` listed something that is not yet stored. `shown` are the tools that the caller gets."""

    route: str
    page: Page
    shown: set[str]


class CountAnswer(Effect, frozen=True):
    """A call got this result, which may trip a breaker. Neither holds an id that is new each time."""

    call: Call
    result: bytes | msgspec.Raw
    occasion: str | None = None
    """Names a call that may be reported more than once."""


class Send(Effect, frozen=True):
    """Send a request of Wake's own, such as a cancellation, and ignore the reply."""

    outgoing: Outgoing


class Inject(Effect, frozen=True):
    """Add an event of Wake's own to the open stream of another request."""

    stream: RequestContext
    frame: bytes


class ReportMisrouted(Effect, frozen=True):
    """Tell the other replicas of an HTTP+SSE POST whose stream may be on one of them."""

    report: str


class ParkedCall(Protocol):
    """A call whose own request has ended, while its answer is still awaited on a stream."""

    context: RequestContext

    def cut(self, problem: Problem, out: list[Effect]) -> None: ...


class Park(Effect, frozen=True):
    """Keep a call within a halt's reach, or stop doing so."""

    call: ParkedCall
    is_parked: bool


class TaskRunning(Effect, frozen=True):
    """A task goes on at the upstream. If its caller or receiver is halted, send `cancellation`."""

    key: str
    context: RequestContext
    cancellation: Outgoing
    task_id: str
    link: Link


class TaskStopped(Effect, frozen=True):
    """A task has ended, waits for its caller, or has just been cancelled."""

    key: str
    is_completed: bool = False
    """A list showed it so. It counts towards `done` only if it was seen running, since lists hold old tasks too."""
