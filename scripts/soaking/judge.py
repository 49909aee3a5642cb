"""Holds what the callers and the upstream saw against the brake's promises and the log."""

import math
from bisect import bisect_left
from collections import Counter
from statistics import median

from scripts.soaking.accounting import doubles, losses
from scripts.soaking.evidence import ROGUE, SPENDER, TARGET, Check

HALT_P99_MS = 100
MAX_MEMORY_GROWTH = 8 << 20
MAX_FILE_GROWTH = 16


def judge(evidence, record):
    return [
        _calls(evidence),
        *(Check(fault.name, fault.sign is not None, fault.sign or "it showed no effect") for fault in evidence.faults),
        _rotation(evidence, record),
        Check("survival", not evidence.troubles, "\n".join(evidence.troubles) or "no traceback, and clean exits"),
        covered_calls(evidence),
        confirmation(evidence),
        budgets(evidence),
        losses(evidence, record),
        doubles(evidence, record),
        flatness(evidence, "memory", MAX_MEMORY_GROWTH, 1 << 20, " MiB"),
        flatness(evidence, "files", MAX_FILE_GROWTH, 1, ""),
    ]


def _calls(evidence):
    kinds = Counter((call.route.partition("/")[0], call.streams) for call in evidence.calls if call.arrivals)
    seconds = (evidence.end_ns - evidence.start_ns) / 1e9
    mix = ", ".join(f"{count:,} {kind}{' streams' * streams}" for (kind, streams), count in sorted(kinds.items()))
    found = f"{kinds.total():,} of {len(evidence.calls):,} reached the upstream in {seconds:.0f} s: {mix}"
    return Check("calls", kinds.total() >= evidence.wanted_calls and len(kinds) == 6, found)


def _rotation(evidence, record):
    found = f"{len(record.certificates)} SVIDs signed for {evidence.gateway_starts} gateway processes"
    return Check("SVID rotation", len(record.certificates) > evidence.gateway_starts, found)


def covered_calls(evidence, name="covered calls after a halt", agents=(TARGET, ROGUE)):
    halts = {agent: [halt for halt in evidence.halts if agent in halt.agents] for agent in agents}
    standing = [halt for each in halts.values() for halt in each]

    def is_halted(call, at_ns):
        before = bisect_left(halts[call.under], at_ns, key=lambda halt: halt.confirmed_ns)
        return before > 0 and at_ns < halts[call.under][before - 1].lift_asked_ns

    covered = [call for call in evidence.calls if call.under in halts]
    forwarded = sum(is_halted(call, at_ns) for call in covered for at_ns in call.arrivals)
    # Any halt confirmed while a call was under way must have ended its content, even if it was lifted since.
    delivered = sum(
        call.content_ns > halt.confirmed_ns and call.arrivals[0] < halt.lift_asked_ns
        for call in covered
        if call.content_ns
        for halt in halts[call.under]
    )
    tried, cut = sum(is_halted(call, call.sent_ns) for call in covered), sum(halt.cut for halt in standing)
    passed = sum(call.content_ns > 0 for call in covered)
    found = (
        f"{forwarded} reached the upstream, and {delivered} got content; {tried:,} were tried "
        f"while one of {len(standing):,} halts stood, {cut:,} were cut, and {passed:,} got content between halts"
    )
    return Check(name, not forwarded and not delivered and min(tried, cut, passed) > 0, found)


def confirmation(evidence):
    harms = [fault for fault in evidence.faults if fault.harms_replicas]
    healthy, others = [], []
    for halt in evidence.halts:
        is_harmed = any(halt.asked_ns < fault.end_ns and fault.start_ns < halt.confirmed_ns for fault in harms)
        (others if is_harmed else healthy).append((halt.confirmed_ns - halt.asked_ns) / 1e6)
    if not healthy:
        return Check("halt confirmation", False, "no halt was confirmed while all replicas were healthy")
    p99 = sorted(healthy)[math.ceil(0.99 * len(healthy)) - 1]
    found = (
        f"p50 {median(healthy):.0f} ms, p99 {p99:.0f} ms, worst {max(healthy):.0f} ms of {len(healthy):,} on healthy "
        f"replicas; worst {max(others, default=0):,.0f} ms of {len(others):,} during faults"
    )
    return Check("halt confirmation", p99 <= HALT_P99_MS, found)


def budgets(evidence):
    spent, spending = Counter(), [call for call in evidence.calls if call.under == SPENDER]
    for call in spending:
        spent[call.tool] += len(call.arrivals)
    over = sum(max(0, count - evidence.budget) for count in spent.values())
    emptied = sum(count >= evidence.budget for count in spent.values())
    found = f"{over} of {len(spending):,} tried; {emptied} budgets of {evidence.budget} were used up"
    return Check("calls over budget", not over and emptied > 0, found)


def flatness(evidence, field, allowed, unit, symbol):
    """Of each process that lived for half the run, by the median of each fifth of its life. The first is warm-up."""
    lines, growths = [], []
    for name, samples in evidence.samples.items():
        if samples[-1].at_ns - samples[0].at_ns >= (evidence.end_ns - evidence.start_ns) / 2:
            values, size = [getattr(sample, field) for sample in samples], len(samples)
            fifths = [median(values[size * part // 5 : size * (part + 1) // 5]) for part in range(5)]
            growths.append(fifths[-1] - fifths[1])
            lines.append(f"{name}: {', '.join(f'{value / unit:.0f}' for value in fifths)}{symbol}")
    return Check(f"flat {field}", bool(growths) and max(growths) <= allowed, "\n".join(lines))
