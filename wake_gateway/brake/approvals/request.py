"""A request for approval. Its fields are stored and sent. The command line imports this, so it stays light."""

from typing import Literal

import msgspec

from wake_gateway.brake.policy.judged import JudgedValue

type State = Literal["open", "approved", "denied", "used"]


class ApprovalRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One call that a rule asks a person about, and the answer so far."""

    id: str
    key: str
    """A digest of all that makes two calls the same."""
    caller: str
    user: str | None
    route: str
    tool: str | None
    receiver: str | None
    rules: tuple[str, ...]
    created: float
    expires: float
    state: State = "open"
    reason: str = ""
    """The operator's, for the answer."""


class RequestContent(msgspec.Struct, frozen=True):
    """What the approver reads, redacted. It is stored apart from its request, and only while that is open."""

    request: str
    """The HTTP method and URL."""
    arguments: str
    why: tuple[str, ...]
    values: tuple[JudgedValue, ...] = ()


class OpenRequest(ApprovalRequest, frozen=True, kw_only=True):
    """A request with its content, as `wake approvals` shows it."""

    request: str
    arguments: str
    why: tuple[str, ...]
    values: tuple[JudgedValue, ...] = ()
