"""Checks that the log holds no covered call from the time when a halt stood."""

import sqlite3
import time
from collections.abc import Iterator

import msgspec

from wake import events
from wake.coverage import names_under
from wake_collector.provenance.finding import Finding, Payloads, finding
from wake_collector.provenance.logged import LATEST_NS, Logged, select
from wake_collector.provenance.steps import SKEW_NS
from wake_collector.provenance.text import fields, strings

# A lift is logged only once every replica has it, which can take a lease, while the calls that it let through are
# logged at once. So a call is held against a halt with no lift in the log only when it is this old.
LIFT_GRACE_NS = 65 * 1_000_000_000

_BY_GATEWAY = "problem IS NULL AND capture = 'proxy'"


class HaltCheck(msgspec.Struct):
    id: str
    event: str
    fleet: bool
    agents: tuple[str, ...]
    tokens: tuple[str, ...]
    from_ns: int
    until_ns: int | None
    """None while it stands."""
    refused: int = 0
    passed: int = 0
    unsettled: int = 0
    """Covered calls that are so new that a lift before them may still be on its way to the log."""

    def covers(self, call: Logged, under: set[str]) -> bool:
        hidden = bool(self.agents) and call.attributes.get(events.TOKEN_ACTORS_CUT) is True
        return self.fleet or hidden or not under.isdisjoint(self.agents) or call.text(events.TOKEN_ID) in self.tokens


def check_halts(
    database: sqlite3.Connection, payloads: Payloads, since_ns: int
) -> tuple[list[HaltCheck], list[Finding]]:
    changes = list(select(database, f"WHERE kind = 'brake' AND {_BY_GATEWAY} ORDER BY start_ns"))
    ends = [each for each in changes if each.name in ("lift", "reset")]
    halts = [(event, _check(event, fields(payload), ends)) for event, payload in payloads(_made(changes))]
    halts = sorted((each for each in halts if (each[1].until_ns or LATEST_NS) >= since_ns), key=lambda e: e[1].from_ns)
    if not halts:
        return [], []
    refusals = dict(
        database.execute(f"SELECT refused_by, count(*) FROM events WHERE kind = 'denied' AND {_BY_GATEWAY} GROUP BY 1")
    )
    findings = []
    for event, halt in halts:
        halt.refused = refusals.get(halt.id, 0)
        if not (halt.fleet or halt.agents or halt.tokens):
            findings.append(
                finding("halt", f"the log doesn't say what {halt.id} covered, so it can't be checked", event)
            )
    return [halt for _, halt in halts], findings + list(_breaches(database, halts, since_ns))


def _made(changes: list[Logged]) -> list[Logged]:
    """A halt that the state would not take at first is logged again when it does, and has stood since the first."""
    made = {each.text(events.BRAKE_ID): each for each in reversed(changes) if each.name == "halt"}
    return sorted(made.values(), key=lambda each: each.index)


def _check(event: Logged, order: object, changes: list[Logged]) -> HaltCheck:
    name, scope = event.text(events.BRAKE_ID), fields(order)
    ends = (
        each.start_ns
        for each in changes
        if (each.name == "lift" and each.text(events.BRAKE_ID) == name and each.end_ns >= event.start_ns - SKEW_NS)
        or (each.name == "reset" and each.end_ns >= event.end_ns)
    )
    agents, tokens = strings(scope.get("agents")), strings(scope.get("tokens"))
    return HaltCheck(name, event.ref, scope.get("fleet") is True, agents, tokens, event.end_ns, next(ends, None))


def _breaches(database: sqlite3.Connection, halts: list[tuple[Logged, HaltCheck]], since_ns: int) -> Iterator[Finding]:
    last_ns = max(halt.until_ns or LATEST_NS for _, halt in halts)
    settled_ns = time.time_ns() - LIFT_GRACE_NS
    waiting = halts[::-1]
    standing: list[tuple[Logged, HaltCheck]] = []
    for call in select(
        database,
        f"""WHERE +kind IN ('tool_call', 'model_call', 'agent_message') AND {_BY_GATEWAY}
        AND start_ns BETWEEN ? AND ? ORDER BY start_ns""",
        max(halts[0][1].from_ns, since_ns),
        last_ns,
    ):
        while waiting and waiting[-1][1].from_ns < call.start_ns:
            standing.append(waiting.pop())
        standing = [each for each in standing if call.start_ns < (each[1].until_ns or LATEST_NS)]
        under = {part for name in (call.agent, call.actor, *call.texts(events.UNDER)) for part in names_under(name)}
        for event, halt in standing:
            if not halt.covers(call, under) or _is_clock_error(database, call, event, halt):
                continue
            if halt.until_ns is None and call.start_ns > settled_ns:
                halt.unsettled += 1
            else:
                halt.passed += 1
                is_reply = call.text(events.A2A_DIRECTION) == "reply"
                what = call.name or f"a {'reply' if is_reply else 'message'} to {call.agent}"
                yield finding("halt", f"{call.actor}'s call went through while {halt.id} stood: {what}", call, event)


def _is_clock_error(database: sqlite3.Connection, call: Logged, event: Logged, halt: HaltCheck) -> bool:
    """Another host's clock can put a call just inside a halt that it was outside of."""
    if min(call.start_ns - halt.from_ns, (halt.until_ns or LATEST_NS) - call.start_ns) > SKEW_NS:
        return False
    clocks = "SELECT count(DISTINCT clock) FROM events WHERE position IN (?, ?) OR (kind = 'brake' AND start_ns = ?)"
    return bool(database.execute(clocks, (call.index, event.index, halt.until_ns)).fetchone()[0] > 1)
