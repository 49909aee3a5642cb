"""Holds the log against all that was seen from outside: no event is lost uncounted, and none is doubled."""

from collections import Counter

from scripts.soaking.evidence import Check
from scripts.soaking.record import call_keys
from wake.schema import events

LAST_REFUSAL_NS = 10**9
COUNTING_NS = 3 * 10**9
"""A flood's count is logged within this long."""


def _due(evidence):
    """Each event that the log owes, as its key, its replica, and the times between which it was made."""
    for number, call in enumerate(evidence.calls):
        for key in call_keys(number, call):
            yield key, call.replica, call.sent_ns, max(call.content_ns, call.refused_ns, call.sent_ns) + LAST_REFUSAL_NS
    for halt in evidence.halts:
        yield (halt.id, events.BRAKE, "halt"), halt.replica, halt.asked_ns, halt.confirmed_ns
        if halt.lifted_at is not None:
            lift_ns = halt.lift_asked_ns
            yield (halt.id, events.BRAKE, "lift"), halt.lifted_at, lift_ns, lift_ns + LAST_REFUSAL_NS
    for answer in evidence.answers:
        if answer.confirmed_ns:
            key = (f"approval:{answer.id}", events.BRAKE, answer.action)
            yield key, answer.replica, answer.asked_ns, answer.confirmed_ns


def _was_full(evidence, replica, start_ns, end_ns):
    full = (fault for fault in evidence.faults if fault.fills_spool_of == replica)
    return any(start_ns < fault.end_ns and fault.start_ns < end_ns for fault in full)


def losable_approvals(evidence):
    """The ids of those that were given at a replica while its disk was full."""
    given = (each for each in evidence.answers if each.action == "approve")
    return {each.id for each in given if _was_full(evidence, each.replica, each.asked_ns, each.confirmed_ns)}


class _Floods:
    """The refusals that the log counts in `wake.denied.count`, and has no event for."""

    def __init__(self, evidence, record):
        self._calls, self._room, self._cut_short = evidence.calls, Counter(), []
        for number, count, is_interrupted in record.floods:
            self._room[self.kind_of(number)] += count - 1
            if is_interrupted:
                self._cut_short.append(self._calls[number])

    def kind_of(self, number):
        """One event counts only refusals of one kind."""
        call = self._calls[number]
        return call.caller, call.refused, call.replica

    def take(self, number):
        """Whether some count still has room for this refusal."""
        self._room[kind := self.kind_of(number)] -= 1
        return self._room[kind] >= 0

    def was_cut_short(self, number):
        """Whether its gateway died while counting it, which the log shows as an interrupted count."""
        call = self._calls[number]
        return any(
            (first.caller, first.replica) == (call.caller, call.replica)
            and first.refused in ("", call.refused)
            and abs(call.sent_ns - first.sent_ns) < COUNTING_NS
            for first in self._cut_short
        )


def losses(evidence, record):
    """A gap excuses only what was made at the replica whose disk was full, while it was."""
    due, counted, floods = 0, 0, _Floods(evidence, record)
    stray, near_full_disk, excusable = [], [], set()
    for key, replica, start_ns, end_ns in _due(evidence):
        due += 1
        if key in record.keys or key in record.changes:
            continue
        is_refusal = key[1] == events.DENIED
        end_ns += COUNTING_NS * is_refusal
        if _was_full(evidence, replica, start_ns, end_ns):
            near_full_disk.append(key)
        elif is_refusal and (floods.was_cut_short(key[0]) or floods.take(key[0])):
            counted += 1
        else:
            stray.append(key)
    for key in near_full_disk:
        if key[1] != events.DENIED:
            excusable.add(key)
        elif floods.take(key[0]):
            counted += 1
        else:
            # One lost event may have counted them all.
            excusable.add(floods.kind_of(key[0]))
    uncounted = len(stray) + max(0, len(excusable) - record.gaps.total())
    found = (
        f"{uncounted} of {due:,}; {len(excusable):,} are missing from the full disk, and gap events count "
        f"{dict(record.gaps)}; {record.interrupted} calls are logged as interrupted; "
        f"{counted:,} refusals are counted in {len(record.floods):,} events"
    )
    return Check("events lost uncounted", not uncounted, found + (f"; missing: {stray[:10]}" if stray else ""))


def doubles(evidence, record):
    logged = record.keys.total() - len(record.keys)
    forwarded = sum(len(call.arrivals) > 1 for call in evidence.calls)
    found = f"{logged} of {record.keys.total():,} in the log, and {forwarded} calls at the upstream"
    return Check("events doubled", not logged and not forwarded, found)
