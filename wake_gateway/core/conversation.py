"""The part of an exchange that depends on its protocol."""

from wake_gateway.brake.verdict import Call, Denial
from wake_gateway.capture.payloads import Part, value_part
from wake_gateway.core.routes import Outgoing
from wake_gateway.core.visit import Attempt, Visit
from wake_gateway.protocols.http import Ending, Fields, Problem, Reply, plain_error
from wake_gateway.protocols.sse import SseEvent


class Conversation:
    """An exchange calls these in the order in which they stand. Any but the last four may raise `Refused`."""

    reads_json = True
    """Whether a JSON reply is held until it is whole, so that a cut can still be told in its place."""
    rewrites_reply = False
    """Whether the reply is held whatever its type."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.status = 0

    @property
    def only_listens(self) -> bool:
        """Whether nothing is lost by closing it, since its client will open it again."""
        return False

    async def read(self, body: bytes) -> list[Call]:
        """The calls that the brake must judge."""
        return [self.visit.call()]

    def host_calls(self) -> list[Call]:
        """A request to a host with no route is a call to that host's tool, whatever protocol it speaks."""
        visit = self.visit
        if visit.route.settings is not None:
            return []
        return [Call(visit.caller, visit.route.name, visit.rest, visit.route.name, incidental=True)]

    async def answer_itself(self) -> Reply | None:
        """A reply that the gateway makes for an admitted request, in place of passing it on."""
        return None

    def begin(self, body: bytes) -> Outgoing:
        """Records that the admitted request is going upstream."""
        return self.visit.outgoing(body)

    def on_head(self, status: int, headers: dict[bytes, bytes], fields: Fields) -> Fields:
        """The fields that the caller gets."""
        self.status = status
        return fields

    def on_content(self) -> None:
        """Some of the reply is about to reach the caller."""
        if self.visit.route.settings is None:
            self.visit.entered(f"tool:{self.visit.route.name}")

    def on_event(self, event: SseEvent) -> bytes:
        """The bytes that the caller gets for one event of a stream."""
        self.on_content()
        return event.raw

    def on_body(self, body: bytes, *, is_whole: bool) -> bytes | None:
        """The decoded reply, or its start. What this returns replaces a reply that was held."""
        return None

    def attempts(self) -> list[Attempt]:
        """What a denial is about."""
        return [Attempt(self.visit.head.method, self.visit.link())]

    def ending(self, problem: Problem) -> Ending:
        return Ending(plain_error(problem))

    def cancel(self, denial: Denial) -> None:
        """Tells the upstream to stop, where the protocol has a way."""

    def finish(self, failure: Problem | None, *, is_complete: bool) -> None:
        """Records what is still unrecorded. Called once, and only after `begin`."""


def failure_part(failure: Problem) -> Part:
    return value_part({"error": {"code": failure.status, "message": failure.message}})
