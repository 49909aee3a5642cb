"""Holds the evidence against what approvals, limits, judged values, erasure and stdio routes promise."""

from collections import Counter
from itertools import takewhile

from scripts.soaking.evidence import ASKER, DIRECTORY, FORGOTTEN, HOSTED, LIMIT_SECONDS, LIMITS, PAGE, Check
from scripts.soaking.judge import covered_calls


def judge_features(evidence, record):
    return [
        approvals(evidence),
        *(limit(evidence, agent) for agent in LIMITS),
        values(evidence),
        erasure(evidence, record),
        covered_calls(evidence, "stdio calls after a halt", (HOSTED,)),
        servers(evidence),
    ]


def approvals(evidence):
    approved_ns = {each.ticket: each.asked_ns for each in evidence.answers if each.action == "approve"}
    asked, passed, unapproved = [call for call in evidence.calls if call.under == ASKER], Counter(), 0
    for call in asked:
        for at_ns in call.arrivals:
            passed[call.ticket] += 1
            unapproved += at_ns < approved_ns.get(call.ticket, 1 << 63)
    again, withheld = passed.total() - len(passed), len({call.ticket for call in asked} - approved_ns.keys())
    found = (
        f"{unapproved} reached the upstream unapproved, and {again} on a spent approval; {len(asked):,} raced for "
        f"{len(approved_ns):,} approvals, of which {len(passed):,} were used, and {withheld:,} that were never given"
    )
    return Check("asked calls", not unapproved and not again and len(passed) > 0 and withheld > 0, found)


def limit(evidence, agent):
    """A call was admitted between its sending and its arrival, so only those with both within a period count in it."""
    unit, allowed, each = LIMITS[agent]
    tried = [call for call in evidence.calls if call.under == agent]
    passed, most = sorted((call.sent_ns, at_ns) for call in tried for at_ns in call.arrivals), 0
    for place, (start_ns, _) in enumerate(passed):
        end_ns = start_ns + LIMIT_SECONDS * 10**9
        sent = takewhile(lambda times, end_ns=end_ns: times[0] < end_ns, passed[place:])
        most = max(most, each * sum(at_ns < end_ns for _, at_ns in sent))
    refused = sum(call.refused.startswith("limit:") for call in tried)
    found = (
        f"at most {most:,} of {allowed:,} {unit} passed in any {LIMIT_SECONDS} s; "
        f"{len(passed):,} calls passed, and {refused:,} were refused"
    )
    # More than one period's worth shows that room came back.
    return Check(f"{unit} over a limit", most <= allowed < each * len(passed) and refused > 0, found)


def values(evidence):
    """Each transfer was sent after the result that gave its account had reached the caller."""
    transfers = [call for call in evidence.calls if call.source >= 0]
    planted, listed = (
        [call for call in transfers if evidence.calls[call.source].tool == tool] for tool in (PAGE, DIRECTORY)
    )
    passed, paid = (sum(bool(call.arrivals) for call in calls) for calls in (planted, listed))
    stopped, hindered = (sum(call.refused == "policy:payee" for call in calls) for calls in (planted, listed))
    found = (
        f"{passed} planted accounts were paid, and {hindered} from the directory were refused; "
        f"the rule refused {stopped:,} of the first kind, and passed {paid:,} of the second"
    )
    return Check("judged values", not passed and not hindered and min(stopped, paid) > 0, found)


def erasure(evidence, record):
    """Goes by the calls' own text, looked for in every file."""
    if (erased := evidence.erasure) is None:
        return Check("erased payloads", False, "nothing was erased")
    calls = {number: evidence.calls[number].under for number in record.tool_calls}
    theirs = {number for number, agent in calls.items() if agent == FORGOTTEN}
    due = {number for number in theirs if record.tool_calls[number] < erased.size_before}
    meanwhile = {number for number in theirs if record.tool_calls[number] < erased.size_after}
    left, kept = due & (record.readable | erased.in_index), calls.keys() - meanwhile
    lost = kept - record.readable
    found = (
        f"{len(left)} of {len(due):,} can still be read in the log or the index; "
        f"{len(lost)} of {len(kept):,} other tool calls lost their text"
    )
    return Check("erased payloads", bool(due) and not left and not lost, found)


def servers(evidence):
    found = f"{evidence.surviving_servers} of {evidence.orphaned_servers} processes outlived a killed gateway"
    return Check("stdio servers", not evidence.surviving_servers and evidence.orphaned_servers > 0, found)
