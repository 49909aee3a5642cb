"""The part of an exchange that depends on its protocol."""

from collections.abc import Collection, Mapping, Sequence

from wake.schema.events import Event
from wake_collector.content.models.usage import Usage
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.spend.demands import Demand
from wake_gateway.capture.payloads import Payload, value_payload
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers.denials import DeniedCall
from wake_gateway.core.handlers.effects import AddOrigin, Begin, Effect, Finish
from wake_gateway.core.routes import Outgoing
from wake_gateway.protocols.deltas import DeltaRun
from wake_gateway.protocols.http import ErrorReply, Fields, Problem, is_json_type, plain_error
from wake_gateway.protocols.sse import Splitter, SseEvent, SseSplitter


class ProtocolHandler:
    """Reads one request and its reply. What must be done about them is left in `effects`, for the exchange to apply.

    The exchange calls the methods in the order in which they stand. Any but the last five may raise `Refused`.
    """

    owned_ids: Sequence[str] = ()
    """After `read`: the sessions, tasks and contexts that the request names, which must be its caller's."""
    continued_keys: Sequence[str] = ()
    """After `read`: the keys under which earlier requests may have left something for this one."""
    lists_tasks = False
    """Whether the reply may list other agents' tasks, of which only those in `visible_ids` may pass."""
    visible_ids: Collection[str] = ()
    has_whole_answer = False
    """Whether a client has all that it waits for, even if the reply has not ended."""
    counts_answers = False
    """Set before `begin`: whether a breaker needs a `CountAnswer` for each result."""
    kept_bytes = 0
    """About how much memory the handler has spent on a stream."""
    run: DeltaRun | None = None
    """After `on_event`: takes the next events in its place, while they need nothing but recording."""
    keeps_more = True
    """False once the record of a download or a stream must end where it is, for lack of memory."""

    def usage(self, failure: Problem | None) -> Usage | None:
        """What a call with a `demand` has used, or None if there is no telling."""
        return None

    def __init__(self, context: RequestContext) -> None:
        self.context = context
        self.effects: list[Effect] = []
        self.status = 0

    @property
    def only_listens(self) -> bool:
        """Whether nothing is lost by closing it, since its client will open it again."""
        return False

    def read(self, body: bytes) -> None:
        """Parses the request."""

    def skim(self, start: bytes, end: bytes) -> None:
        """In place of `read`, for a request that is refused whatever it says, and too long to be worth parsing."""

    def recall(self, found: Mapping[str, bytes]) -> None:
        """Takes what is stored under `continued_keys`."""

    def check_access(self) -> None:
        """Refuses a tool that the caller may not use. `read` does this, and it is done again after a hold."""

    def calls(self) -> list[Call]:
        """What the brake must judge."""
        return [self.context.call()]

    def demand(self) -> Demand | None:
        """The most that a call to a model can use. The brake asks only if it has something to count that against."""
        return None

    def begin(self, body: bytes, spent_tickets: Collection[str]) -> Outgoing:
        """Records that the admitted request is going upstream. `spent_tickets` are those that bought nothing."""
        return self.context.outgoing(body)

    def second_try(self, status: int) -> Outgoing | None:
        """The request to send in place of one that the upstream refused, with this status, for what Wake added."""
        return None

    def next_target(self, status: int) -> str | None:
        """Another place at the upstream to ask, after a reply with this status."""
        return None

    def holds_reply(self, status: int, media_type: bytes) -> bool:
        """Whether the reply is held until it is whole, so that it can be changed, or a cut told in its place."""
        return is_json_type(media_type)

    def splitter(self, media_type: bytes) -> Splitter | None:
        """For a reply that isn't held: what divides it into events, if it is a stream."""
        return SseSplitter() if media_type == b"text/event-stream" else None

    def on_head(self, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        """The fields that the caller gets."""
        self.status = status
        return fields

    def on_content(self) -> None:
        """Some of the reply is about to reach the caller."""
        if (tool := self.context.http_tool) is not None:
            self.effects.append(AddOrigin(self.context, f"tool:{tool}"))

    def on_event(self, event: SseEvent) -> bytes:
        """The bytes that the caller gets for one event of a stream."""
        self.on_content()
        return event.raw

    def listed_ids(self, body: bytes) -> list[str]:
        """With `lists_tasks`: the tasks in the reply, as `RequestContext.owned_id` names them."""
        return []

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        """Takes the decoded reply, or its start. What this returns replaces a reply that was held."""
        return None

    def replaced_fields(self) -> Fields:
        """What to add to the fields of a reply whose body was replaced."""
        return []

    def denied_calls(self) -> list[DeniedCall]:
        """What a refusal or a cut is about."""
        return [DeniedCall(self.context.head.method, self.context.link())]

    def error_reply(self, problem: Problem) -> ErrorReply:
        return ErrorReply(plain_error(problem))

    def cancel(self, problem: Problem) -> None:
        """Tells the upstream to stop, where the protocol has a way."""

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        """Records what is still unrecorded. Called once, and only after `begin`."""

    def _begin_event(self, event: Event, parts: Mapping[str, Payload]) -> None:
        self.effects.append(Begin(event, self.context.events.payload(parts)))

    def _finish_event(self, event: Event, parts: Mapping[str, Payload]) -> None:
        self.effects.append(Finish(event, self.context.events.payload(parts)))


def failure_payload(failure: Problem) -> Payload:
    return value_payload({"error": {"code": failure.status, "message": failure.message}})
