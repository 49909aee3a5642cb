"""Says which value made a rule fire and where it came from, for a model and for a person."""

import msgspec

from wake_collector.content.text import shorten, storable
from wake_collector.redaction.redactor import redact, redact_text
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.policy.judged import JudgedValue
from wake_gateway.brake.values.arguments import Value
from wake_gateway.brake.values.judge import Finding, Vouchers

MAX_SHOWN_LENGTH, MAX_NAMED_LENGTH = 500, 60
MAX_NAMED_DEPTH = 8


def described(finding: Finding, vouchers: Vouchers, event_of_turn: str | None, *, is_whole: bool) -> JudgedValue:
    """`event_of_turn` stands in for a result that has no event of its own, because it never passed the gateway."""
    value, hit = finding
    shown, argument = _redacted(value)[:MAX_SHOWN_LENGTH], shorten(redact_text(storable(value.path)), MAX_NAMED_LENGTH)
    opening = f"{argument or 'the argument'} {shorten(shown, MAX_NAMED_LENGTH)}"
    if hit is None:
        forgotten = "can't be traced, since Wake has forgotten part of the conversation"
        why = "came from nobody who can vouch for it" if is_whole else forgotten
        return JudgedValue(argument, shown, None, None, f"{opening} {why}")
    source, event = hit.passage.source, hit.passage.event or event_of_turn
    origin = vouchers.forbidden(source) or source.origins[0]
    way = "the model" if source.origin is None else None if origin == source.origin else _name(source.origin)
    said = _name(origin) + (f" by way of {way}" if way else "") + (f" (event {event[:8]})" if event else "")
    return JudgedValue(argument, shown, origin[1], event, f"{opening} came from {said}, not from the user")


def _redacted(value: Value) -> str:
    """A secret is known by its own shape, by the text around it, or by the name that it stands under."""
    whole = value.within or value
    text = storable(whole.text[: MAX_SHOWN_LENGTH * 64])
    for name in storable(value.path).split(".")[-MAX_NAMED_DEPTH:]:
        given = msgspec.json.encode({name: text})
        if (kept := redact(given).text) != given and msgspec.json.encode(storable(value.text))[1:-1] not in kept:
            return str(*msgspec.json.decode(kept).values()) if whole is value else "[redacted]"
    return redact_text(storable(value.text[: MAX_SHOWN_LENGTH * 8]))


def _name(origin: Origin) -> str:
    kind, _, name = origin[1].partition(":")
    return f"the agent {name[:100]}" if kind == "agent" else name[:100] or "content that Wake lost track of"
