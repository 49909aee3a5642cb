"""What the brake is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Raw

from wake_collector.content.models.usage import Usage
from wake_gateway.brake.policy.judged import JudgedValue
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.contexts import ModelContext
from wake_gateway.protocols.http import Problem


class Prompt(msgspec.Struct, frozen=True):
    """What a model is sent."""

    context: ModelContext
    roles: Mapping[str, str]
    """The members that the model reads, with who says each."""
    continues: Sequence[str] = ()
    """The ids under which its provider keeps the conversation so far."""
    is_stored: bool = False
    """Whether the provider keeps any of the conversation."""


class Trace(msgspec.Struct, eq=False, weakref=True):
    """What the brake has worked out about one call, kept from its verdict to its result."""

    prompt: Prompt | None = None
    url: str = ""
    """Of a plain HTTP request."""
    is_followed: bool = False
    """Whether any rule needs to know what the call brings back."""
    unread: object = None
    """Names a model call's turn until a rule has a use for its context."""
    turns: tuple[bytes, ...] | None = None
    """The model calls that asked for it. A model call's is its own, which its local tool calls share."""
    arguments: Any = None
    asked_about: bytes = b""
    """The prints of the values that a person must approve. If the call is then admitted, they were approved."""
    replying: Any = None


class Judgement(msgspec.Struct, frozen=True):
    """What one rule makes of a call's values. It fires if there are `values` or a `problem`."""

    values: tuple[JudgedValue, ...] = ()
    problem: str | None = None
    """Why the arguments can't be read."""
    is_ambiguous: bool = False
    has_conversation: bool = False
    prints: bytes = b""
    """Of the `values`."""


class Call(msgspec.Struct, frozen=True):
    """One thing that a caller asks for: a tool call (`tool`), an A2A message (`is_message`) or any other request."""

    caller: Caller
    route: str
    path: str
    """Decoded and normalised, as the route listener would see it: /mcp/crm."""
    tool: str | None = None
    receiver: str | None = None
    is_message: bool = False
    continues: bool = False
    """A later round of a call that was already admitted, which uses no more budget."""
    incidental: bool = False
    """It stands for the request that carries another call of its batch, and uses only the budgets that name it."""
    is_any_tool: bool = False
    """It lets a provider call tools that it doesn't list, so whatever applies to some tool applies to it."""
    is_local: bool = False
    """A model asks its agent to run it. Only what names a local tool applies to it."""
    arguments: bytes | Raw | None = None
    """As they were sent: a tool's arguments, a message's params, or the body of any other request."""
    ticket: str | None = None
    """The proof that it `continues`. A ticket works once, or every call could claim to be a later round."""
    follows: tuple[tuple[str, str], ...] = ()
    """Origins that it may come after, besides its caller's: what a provider may read first, in the same reply."""
    model: str | None = None
    """The model that a model call names."""
    is_run_by_provider: bool = False
    """A tool that a model's provider may run, with arguments that the gateway never sees."""
    trace: Trace | None = None


class Denial(msgspec.Struct, frozen=True):
    """Why a call is refused."""

    causes: tuple[str, ...]
    """Every halt, rule or charter that refuses the call, the first cause first."""
    message: str
    """The reason, in a sentence or two for the agent's model."""
    details: Mapping[str, Any] = {}
    """What the `denied` event's payload adds."""

    def problem(self) -> Problem:
        return Problem(403, self.message, self.causes, self.details)


class Ask(msgspec.Struct, frozen=True):
    """A rule's demand that a person approve one of a request's calls."""

    position: int
    cause: str
    reason: str
    """Names the rule and says why it fired."""
    values: tuple[JudgedValue, ...] = ()


class Reserved(Protocol):
    """What an admitted request has taken from limits. All of it counts until one of these is called, once."""

    def release(self) -> None:
        """The request was not sent after all."""

    def settle(self, usage: Usage | None) -> None:
        """With no usage, the worst case stays counted."""


class Verdict(msgspec.Struct, frozen=True):
    """The brake's answer on the calls of one request, which pass or are refused together."""

    denial: Denial | None = None
    refused: int = 0
    """Which of the calls the denial is about."""
    reported: tuple[str, ...] = ()
    """The report-only rules that fired, once for each call that they fired on."""
    spent_tickets: tuple[str, ...] = ()
    """Tickets that had been used before, so that their calls were admitted as new ones."""
    asked: tuple[Ask, ...] = ()
    """If there are any, nothing refuses the calls, but they must wait for a person."""
    reserved: Reserved | None = None

    @property
    def would_deny(self) -> tuple[str, ...]:
        """The report-only rules that a call's event names. A charter's refusal names none."""
        if not self.reported or (self.denial and "charter" in self.denial.details):
            return ()
        return tuple(dict.fromkeys(self.reported))


ALLOWED = Verdict()
