"""Checks that each call that a rule asked about ran only with its approval."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wake.schema import events
from wake_collector.content.text import fields
from wake_collector.provenance.audit.brakes import BY_GATEWAY, BrakeChange
from wake_collector.provenance.audit.finding import Finding, Payloads, finding
from wake_collector.provenance.derive.steps import SKEW_NS
from wake_collector.provenance.ingest.indexed_events import IndexedEvent, select

_SOUND = f"standing = 1 AND {BY_GATEWAY}"


def check_approvals(database: sqlite3.Connection, payloads: Payloads) -> Iterator[Finding]:
    """Such a call names its request, as do the operator's answers and the refusals that told the agent to wait."""
    marked = select(database, f"WHERE {_SOUND} AND instr(attributes, ?) ORDER BY start_ns", events.APPROVAL.encode())
    calls = [call for call in marked if call.text(events.APPROVAL)]
    if not calls:
        return
    answers: dict[str, list[BrakeChange]] = defaultdict(list)
    answered = f"WHERE kind = 'brake' AND name IN ('approve', 'deny') AND {_SOUND}"
    for event, payload in payloads(list(select(database, answered))):
        if fields(payload).get("applied") is not False:
            answers[event.text(events.BRAKE_ID)].append(BrakeChange(event, fields(payload)))
    waits = f"WHERE kind = 'denied' AND refused_by LIKE 'approval:%' AND {_SOUND}"
    asked = {event.refused_by: event for event in select(database, waits)}
    compared = [event for call in calls if (ask := asked.get(call.text(events.APPROVAL))) for event in (call, ask)]
    arguments = {event.index: _tool_arguments(payload) for event, payload in payloads(compared)}
    first_use: dict[str, IndexedEvent] = {}
    for call in calls:
        name = call.text(events.APPROVAL)
        opening = f"a call by {call.actor} needed {name}, and ran"
        if why := _not_covered(call, answers[name]):
            yield finding("approval", f"{opening} {why}", call, *(each.event for each in answers[name]))
        elif first_use.setdefault(name, call) is not call:
            yield finding("approval", f"{opening} after another call had used it", call, first_use[name])
        elif ask := asked.get(name):
            sent, shown = arguments.get(call.index), arguments.get(ask.index)
            if sent is not None and shown is not None and sent != shown:
                yield finding("approval", f"{opening} with other arguments than were asked about", call, ask)


def _not_covered(call: IndexedEvent, answers: Sequence[BrakeChange]) -> str | None:
    approval = next((each for each in answers if each.event.name == "approve"), None)
    if approval is None:
        return "with no such approval in the log"
    if any(each.event.name == "deny" and each.details.get("applied") for each in answers):
        return "although it was denied"
    if call.start_ns < approval.event.start_ns - SKEW_NS:
        return "before it was given"
    if isinstance(expires := approval.details.get("expires"), float) and call.start_ns > expires * 1e9 + SKEW_NS:
        return "after it had expired"
    if not _is_same_call(call, approval.details):
        return "although that was given for another call"
    return None


def _is_same_call(call: IndexedEvent, approved: Mapping[str, Any]) -> bool:
    """Leaves out what either side doesn't say, or has redacted or shortened."""
    seen = {"caller": call.actor, "route": call.text(events.ROUTE)}
    if call.text(events.MCP_METHOD) == "tools/call" or events.CALL_LOCAL in call.attributes:
        seen["tool"] = call.text(events.TOOL_NAME)
    said = ((value, approved.get(key)) for key, value in seen.items())
    return all(
        ours[:100] == theirs[:100]
        for ours, theirs in said
        if ours and isinstance(theirs, str) and "REDACTED" not in (ours + theirs).upper()
    )


def _tool_arguments(payload: object) -> object:
    """None unless the log has them whole."""
    params = fields(fields(payload).get("input"))
    is_whole = "name" in params and not fields(payload).get("truncated")
    return (params.get("arguments") or {}) if is_whole else None
