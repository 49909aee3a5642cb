"""The answers to `wake blast`, `wake audit` and `wake log show`, as lines."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from wake_collector.provenance.audit.checks import Audit
from wake_collector.provenance.audit.halts import HaltCheck
from wake_collector.provenance.ingest.indexed_events import FullEvent, IndexedEvent
from wake_collector.provenance.query.blast import Blast
from wake_collector.provenance.render.lines import Line, Refs, counted, erased_note, listed, stamp, summary, when

# The length of each list, without --all.
MAX_LISTED = 20

_CHECKS = {
    "tampered": "The log doesn't verify, so nothing else was checked. Run `wake log verify`",
    "halt": "Calls during a halt",
    "unconfirmed-halt": "Calls during a halt that was not confirmed",
    "approval": "Calls that ran without their approval",
    "sdk": "Calls that an SDK left out or reported differently",
    "memory": "Memory that doesn't match its signed write",
    "credential": "Credentials that crossed between agents",
    "listing": "Changed tool listings",
    "gap": "Recording gaps",
    "invalid": "Invalid events",
}


def blast_lines(blast: Blast, refs: Refs, *, whole: bool) -> Iterator[Line]:
    first = blast.starts[0]
    if len(blast.starts) == 1:
        yield [("From ", ""), *summary(first), stamp(first, refs)]
    else:
        entered = f" entered {len(blast.starts):,} times, first at {when(first.start_ns)}"
        yield [(blast.subject, "origin"), (entered, "")]
    if erased := next(filter(None, (each.erased for each in blast.starts)), None):
        which = "Its payload was" if len(blast.starts) == 1 else "Payloads were erased, and the first was"
        yield [(f"{which} {erased_note(erased)}", "faint")]
    if not any(each.valid for each in blast.starts):
        yield [(f"This event is invalid, so nothing is traced from it: {first.problem}", "alarm")]
        return
    counts = (len(blast.events), "later event"), (len(blast.agents), "agent"), (len(blast.calls), "call")
    memory = f"{len(blast.memory):,} memory {'entry' if len(blast.memory) == 1 else 'entries'}"
    yield [(f"It reached {', '.join(counted(*each) for each in counts)} and {memory}.", "")]
    steps = Counter(each.agent for each in (*blast.starts, *blast.events))
    agents: list[Line] = [[(name, "strong"), (f"  {counted(steps[name], 'event')}", "faint")] for name in blast.agents]
    yield from _section("Agents", agents, whole)
    yield from _section("Downstream", [listed(each, refs) for each in blast_listed(blast.events, whole)], True)
    if not whole and len(blast.events) > MAX_LISTED:
        yield [(f"  and {len(blast.events) - MAX_LISTED:,} more, which --all shows", "faint")]
        calls = set(blast.calls)
        tools = Counter(f"{each.agent} → {each.name}" for each in blast.events if each.index in calls)
        yield from _section("Calls", [[(name, ""), (f"  ×{n:,}", "faint")] for name, n in tools.most_common()], whole)
    yield from _section("Memory", [[(name, "")] for name in blast.memory], whole)
    yield from _section("To contain it", [[(command, "strong")] for command in blast.commands], True)
    if blast.possible:
        unsure = f"Perhaps also {counted(len(blast.possible), 'event')}, through short or ambiguous matches"
        yield from _section(unsure, [listed(each, refs) for each in blast_listed(blast.possible, whole)], True)
        yield from _section("To contain those", [[(command, "strong")] for command in blast.possible_commands], True)
    if blast.truncated:
        yield [("The search stopped at its limit. There is more downstream.", "alarm")]


def blast_listed(found: Sequence[IndexedEvent], whole: bool) -> Sequence[IndexedEvent]:
    return found if whole else found[:MAX_LISTED]


def audit_lines(audit: Audit, *, whole: bool) -> Iterator[Line]:
    if audit.ok:
        yield [(f"No findings in {counted(audit.events, 'event')}.", "good")]
    else:
        yield [(f"{counted(len(audit.findings), 'finding')} in {counted(audit.events, 'event')}.", "alarm")]
    grouped: dict[str, list[Line]] = defaultdict(list)
    for each in audit.findings:
        ref = f"  {each.events[0]}" if each.events else ""
        grouped[each.check].append([(f"{when(each.at_ns)}  ", "faint"), (each.message, ""), (ref, "faint")])
    for check, title in _CHECKS.items():
        yield from _section(title, grouped[check], whole)
    covered = "Overwritten or deleted in the bucket, and read from locked versions. Find out who did that"
    yield from _section(covered, [[(path, "alarm")] for path in audit.restored], True)
    yield from _section("Halts", [_halt_line(halt) for halt in reversed(audit.halts)], whole)
    if audit.traced_share is not None:
        actions = counted(audit.actions, "action")
        yield []
        yield [(f"{audit.traced:,} of {actions} ({audit.traced_share:.0%}) trace to an origin.", "")]


def record_lines(record: FullEvent) -> Iterator[Line]:
    yield [*summary(record), stamp(record, {})]
    facts = {
        "signature": f"valid, by {record.signer}" if record.valid else f"INVALID: {record.problem}",
        "entry": record.index,
        "took": f"{(record.end_ns - record.start_ns) / 1e6:,.1f} ms",
        "trace": record.trace_id,
    }
    facts |= {
        name: json.dumps(each, ensure_ascii=False) if isinstance(each, list) else each
        for name, each in record.signed_attributes.items()
    }
    width = min(max(map(len, facts)), 32)
    for name, value in facts.items():
        yield [(f"  {name:{width}}  ", "faint"), (str(value), "")]
    if record.erased:
        yield []
        yield [(f"Its payload was {erased_note(record.erased)}", "strong"), (f"  {record.erased.event}", "faint")]
    elif record.payload_problem:
        yield [(f"Its payload can't be read: {record.payload_problem}", "alarm")]
    elif record.payload is not None:
        yield []
        for line in json.dumps(record.payload, indent=2, ensure_ascii=False).split("\n"):
            yield [(line, "")]


def _halt_line(halt: HaltCheck) -> Line:
    scope = "the fleet" if halt.fleet else ", ".join([*halt.agents, *(f"token {each}" for each in halt.tokens)])
    scope = scope or "a scope that is erased or lost"
    period = f"from {when(halt.from_ns)} " + (f"to {when(halt.until_ns)}" if halt.until_ns else "on")
    passed = halt.passed + halt.passed_unconfirmed
    verdict = f"{counted(passed, 'covered call')} passed" if passed else "no covered call passed"
    if halt.unsettled and not passed:
        calls = counted(halt.unsettled, "covered call")
        verdict = f"{calls} {'is' if halt.unsettled == 1 else 'are'} too new to judge (audit again in a minute)"
    return [
        (halt.id, "strong"),
        (f" on {scope}, {period}: ", ""),
        ("" if halt.confirmed else "not confirmed, and ", ""),
        (verdict, "alarm" if passed or halt.unsettled else "good" if halt.refused else ""),
        (f", {halt.refused:,} refused", ""),
        (f"; {counted(halt.elsewhere, 'call')} in its scope passed another brake" if halt.elsewhere else "", "alarm"),
    ]


def _section(title: str, rows: Sequence[Line], whole: bool) -> Iterator[Line]:
    if rows:
        yield []
        yield [(title, "strong")]
        yield from ([("  ", ""), *row] for row in (rows if whole else rows[:MAX_LISTED]))
        if not whole and len(rows) > MAX_LISTED:
            yield [(f"  and {len(rows) - MAX_LISTED:,} more, which --all shows", "faint")]
