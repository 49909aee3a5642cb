"""Makes the events of one caller's calls on one route."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from wake.schema import events
from wake.schema.events import Event
from wake.schema.link import Link
from wake.schema.names import names_under
from wake_collector.redaction.redactor import redact_text, redact_value
from wake_gateway.capture.payloads import Payload, object_payload, withheld
from wake_gateway.identity.caller import Caller

# An entry holds 65,535 bytes, and attributes that a caller chooses must never crowd its event out of the log.
MAX_LABEL_BYTES = 1024
MAX_UNDER_BYTES = 8 << 10


class EventBuilder:
    """Makes the events and payloads of one request. It stores nothing."""

    __slots__ = ("_keeps_payloads", "_shared", "added")

    def __init__(self, caller: Caller, route: str, keeps_payloads: bool) -> None:
        self.added: dict[str, Payload] = {}
        """Members that every payload gets."""
        self._shared = _shared_attributes(caller, route)
        self._keeps_payloads = keeps_payloads

    def draft(self, kind: str, name: str, link: Link, attributes: Mapping[str, Any]) -> Event:
        now = time.time_ns()
        event_id, trace_id, span_id = events.new_ids()
        merged = {events.EVENT_ID: event_id, events.KIND: kind, **self._shared, **attributes}
        if link.parents:
            merged[events.PARENTS] = [label(parent) for parent in link.parents]
        return Event(name, link.trace_id or trace_id, span_id, now, now, merged, None, link.span_id)

    def payload(self, parts: Mapping[str, Payload]) -> Payload:
        return self.said(object_payload({**parts, **self.added} if self.added else parts, mark=True))

    def said(self, part: Payload) -> Payload:
        return part if self._keeps_payloads else withheld(part)


def link_to(event: Event) -> Link:
    return Link(event.trace_id, event.span_id, (event.attributes[events.EVENT_ID],))


@lru_cache(maxsize=4096)
def _short_label(text: str) -> str:
    return redact_text(text).encode()[:MAX_LABEL_BYTES].decode(errors="ignore")


def label(text: str) -> str:
    """A name, URI or id from a caller or an upstream, made fit for an attribute."""
    return (_short_label if len(text) <= MAX_LABEL_BYTES else _short_label.__wrapped__)(text)


@lru_cache(maxsize=1 << 15)
def _shared_attributes(caller: Caller, route: str) -> Mapping[str, Any]:
    shared = {events.CAPTURE: events.BY_PROXY, events.AGENT: caller.name, events.ROUTE: route, **caller.attributes}
    if not caller.under <= set(names_under(caller.name)):
        under = caller.under
        if sum(map(len, under)) > MAX_UNDER_BYTES:
            under = under.difference(*(names_under(name)[1:] for name in under))
        shared[events.UNDER] = sorted(under)
    return {key: redact_value(value) for key, value in shared.items()}
