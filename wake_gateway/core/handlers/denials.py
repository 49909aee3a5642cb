"""The `denied` event, which records a refusal or a cut."""

from functools import lru_cache
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake.schema.link import Link
from wake_gateway.capture.events import MAX_LABEL_BYTES, label, link_to
from wake_gateway.capture.payloads import Payload, object_payload, value_payload
from wake_gateway.core.context import MAX_REPORTED_RULES, RequestContext
from wake_gateway.core.handlers.effects import Finish
from wake_gateway.protocols.http import Problem

MAX_INPUT_BYTES = 32 << 10
"""Of a refused call, the log keeps this much. Nothing of it reached an upstream."""

short_payload = lru_cache(maxsize=1024)(value_payload)
"""Clear it when the rules of redaction change."""


class DeniedCall(msgspec.Struct, frozen=True):
    """What a `denied` event says of the call that it refuses or cuts."""

    method: str
    link: Link
    input: Payload | None = None
    tool: str | None = None
    recorded_as: str | None = None

    @classmethod
    def recorded(cls, method: str, event: Event, tool: str | None = None) -> "DeniedCall":
        """A call that was admitted, whose own event has its input."""
        link = link_to(event)
        return cls(method, link, None, tool, link.parents[0])


def denied_event(context: RequestContext, denied: DeniedCall, problem: Problem, *, is_cut: bool) -> Finish:
    caller, route = context.caller, context.route
    attributes: dict[str, Any] = {events.HALT_ID: problem.causes[0]}
    if rules := [each for each in problem.causes[1 : MAX_REPORTED_RULES + 1] if each.startswith("policy:")]:
        attributes[events.RULES] = rules
    if context.receiver is not None:
        attributes[events.RECEIVER] = context.receiver
    if denied.tool is not None:
        attributes[events.TOOL_NAME] = label(denied.tool)
    said: dict[str, Any] = {
        "caller": caller.name,
        "identity": caller.identity if caller.identity != caller.name else None,
        "receiver": context.receiver,
        "method": denied.method,
        "host": route.name if route.kind == "mcp" else route.site.authority,
        "path": label(route.prefix + context.rest),
        "halt": problem.causes[0],
        "halts": problem.causes,
        "message": problem.message,
        **problem.details,
        "cut": is_cut or None,
        "recorded_as": denied.recorded_as,
    }
    parts = {key: _payload_for(value) for key, value in said.items() if value is not None}
    if "values" in parts:
        # Both quote the call's arguments.
        parts |= {key: context.events.said(parts[key]) for key in ("values", "message")}
    if denied.input is not None:
        parts["input"] = context.events.said(denied.input)
    event = context.events.draft(events.DENIED, "denied", denied.link, attributes)
    return Finish(event, object_payload(parts, mark=True))


def _payload_for(value: object) -> Payload:
    """A halt over many streams says the same few things of each."""
    return short_payload(value) if isinstance(value, str) and len(value) <= MAX_LABEL_BYTES else value_payload(value)
