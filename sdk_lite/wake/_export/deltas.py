"""A long conversation is recorded a few messages at a time. If one event is lost, the next carries its messages."""

from __future__ import annotations

from typing import Final

import msgspec

from wake.schema import events
from wake.schema.events import MAX_PARENTS, MAX_PAYLOAD_BYTES, Event

CONTINUES: Final = "continues"


class ContextDelta:
    """A model call's event, which holds only what is new since `earlier`. `sent` turns false again if it is dropped."""

    __slots__ = ("earlier", "event", "sent")

    def __init__(self, earlier: ContextDelta | None) -> None:
        self.earlier = earlier
        self.event: Event | None = None
        self.sent = False

    def release(self) -> None:
        """Call it once the collector has the event. The chain would otherwise keep every payload of a long run."""
        self.earlier = self.event = None

    def with_lost(self, event: Event) -> Event:
        """The event to send. It also carries the messages, parents and origins of the lost deltas just before it."""
        chain, earlier = [event], self.earlier
        while earlier and not earlier.sent and earlier.event:
            chain.append(earlier.event)
            earlier = earlier.earlier
        if len(chain) == 1:
            return event
        chain.reverse()
        attributes = dict(event.attributes)
        lost = {each.attributes[events.EVENT_ID] for each in chain}
        if parents := [parent for parent in _distinct(chain, events.PARENTS) if parent not in lost]:
            # The first is the way back to all that came before the loss.
            attributes[events.PARENTS] = parents[:1] + parents[1:][1 - MAX_PARENTS :]
        else:
            attributes.pop(events.PARENTS, None)
        if origins := _distinct(chain, events.ORIGINS):
            attributes[events.ORIGINS] = sorted(origins)
        return msgspec.structs.replace(event, attributes=attributes, payload=_joined(chain) or event.payload)


def _distinct(chain: list[Event], attribute: str) -> list[str]:
    return list(dict.fromkeys(value for event in chain for value in event.attributes.get(attribute, ())))


def _joined(chain: list[Event]) -> bytes | None:
    """The last event's payload, with the messages of them all, if they are all there and fit."""
    if sum(len(event.payload or b"") for event in chain) > MAX_PAYLOAD_BYTES:
        return None
    try:
        payloads = [msgspec.json.decode(event.payload or b"", type=dict[str, msgspec.Raw]) for event in chain]
        messages = [
            each for fields in payloads for each in msgspec.json.decode(fields["input"], type=list[msgspec.Raw])
        ]
    except (msgspec.MsgspecError, KeyError, RecursionError):
        return None
    joined: dict[str, object] = {**payloads[-1], "input": messages, CONTINUES: payloads[0].get(CONTINUES)}
    return msgspec.json.encode({name: value for name, value in joined.items() if value is not None})
