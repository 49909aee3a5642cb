import json
import subprocess
import sys

import pytest

from scripts.soaking import accounting, features, judge
from scripts.soaking.evidence import (
    ASKER,
    DIRECTORY,
    FORGOTTEN,
    PAGE,
    PAYER,
    SPENDER,
    TARGET,
    Answer,
    Call,
    Erasure,
    Evidence,
    Fault,
    Halt,
    Sample,
)
from scripts.soaking.record import Record
from tests.support.bucket import lacking
from tests.support.postgres import programs
from tests.support.stack import ROOT

SECOND = 10**9
# These depend on the machine's speed, or on a run that outlasts warm-up.
NEED_A_FULL_RUN = {"halt confirmation", "flat memory", "flat files"}


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
@pytest.mark.timeout(900)
def test_a_small_soak_keeps_every_promise():
    if programs() is None:
        lacking("initdb", "postgresql")
    command = [sys.executable, "-m", "scripts.soaking", "--calls", "1500", "--rate", "75", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout, done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert {check["name"] for check in checks} > NEED_A_FULL_RUN | {"events lost uncounted", "wake audit"}
    assert [check for check in checks if not check["met"] and check["name"] not in NEED_A_FULL_RUN] == []
    assert done.returncode == (0 if all(check["met"] for check in checks) else 1)


def evidence_of(*calls, **more):
    return Evidence(wanted_calls=1, budget=1, full_disk="", calls=list(calls), **more)


def record_of(*keys, gaps=0):
    record = Record()
    record.keys.update(keys)
    record.gaps["disk_full"] = gaps
    return record


@pytest.mark.parametrize(
    ("arrived", "content", "is_sound"),
    [(5, 19, True), (31, 35, True), (21, 0, False), (5, 21, False), (5, 35, False)],
)
def test_the_judge_sees_a_call_or_content_that_passed_a_halt(arrived, content, is_sound):
    halt = Halt("halt-1", [TARGET], 0, asked_ns=10, confirmed_ns=20, cut=1, lift_asked_ns=30)
    refused = Call("mcp/tools", "lookup", TARGET, False, sent_ns=25, refused="halt-1")
    free = Call("mcp/tools", "lookup", TARGET, False, arrivals=[1], content_ns=2)
    passed = Call("mcp/tools", "lookup", TARGET, True, arrivals=[arrived], content_ns=content)
    assert judge.covered_calls(evidence_of(refused, free, passed, halts=[halt])).met == is_sound


def test_the_judge_sees_a_call_over_budget():
    call = Call("mcp/tools", "pay-0", SPENDER, False, arrivals=[1])
    assert judge.budgets(evidence_of(call)).met
    assert not judge.budgets(evidence_of(call, call)).met


@pytest.mark.parametrize(
    ("replica", "second", "gaps", "is_sound"),
    [(1, 15, 1, True), (1, 15, 0, False), (0, 15, 1, False), (1, 25, 1, False)],
)
def test_a_gap_excuses_only_what_the_full_disk_lost(replica, second, gaps, is_sound):
    full = Fault("full disk", 10 * SECOND, 20 * SECOND, harms_replicas=False, fills_spool_of=1, sign="")
    call = Call("mcp/tools", "lookup", "worker", False, replica, second * SECOND, arrivals=[second * SECOND])
    assert accounting.losses(evidence_of(call, faults=[full]), record_of(gaps=gaps)).met == is_sound


def test_the_audit_may_miss_only_an_approval_given_at_the_full_disk():
    full = Fault("full disk", 10, 20, harms_replicas=False, fills_spool_of=1, sign="")
    given = {"then": (1, 15, 16), "elsewhere": (0, 15, 16), "later": (1, 25, 26)}
    answers = [Answer(name, 0, "approve", *place) for name, place in given.items()]
    assert accounting.losable_approvals(evidence_of(faults=[full], answers=answers)) == {"then"}


@pytest.mark.parametrize(("count", "is_sound"), [(3, True), (2, False)])
def test_a_count_of_refusals_excuses_only_as_many_as_it_says(count, is_sound):
    refused, record = Call("mcp/tools", "lookup", TARGET, False, refused="halt-1"), record_of((0, "denied", None))
    record.floods.append((0, count, False))
    assert accounting.losses(evidence_of(refused, refused, refused), record).met == is_sound


def test_the_judge_sees_a_doubled_event():
    key = (0, "tool_call", None)
    assert accounting.doubles(evidence_of(), record_of(key)).met
    assert not accounting.doubles(evidence_of(), record_of(key, key)).met


@pytest.mark.parametrize(("leak", "is_sound"), [(0, True), (1, False)])
def test_the_judge_sees_a_leak(leak, is_sound):
    samples = {"replica": [Sample(at, 0, 40 + leak * at) for at in range(100)]}
    assert judge.flatness(evidence_of(samples=samples, end_ns=100), "files", 16, 1, "").met == is_sound


@pytest.mark.parametrize(
    ("approved", "denied", "is_sound"), [([11], [], True), ([9], [], False), ([11, 12], [], False), ([11], [11], False)]
)
def test_the_judge_sees_a_call_without_an_approval_of_its_own(approved, denied, is_sound):
    answers = [Answer("a", 0, "approve", 0, asked_ns=10), Answer("b", 1, "deny", 0, asked_ns=10)]
    calls = [
        Call("mcp/tools", "refund", ASKER, False, arrivals=arrivals, ticket=ticket)
        for ticket, arrivals in enumerate((approved, denied))
    ]
    assert features.approvals(evidence_of(*calls, answers=answers)).met == is_sound


@pytest.mark.parametrize(("agent", "room"), [("call-limited", 10), ("token-limited", 15)])
@pytest.mark.parametrize(("second", "is_sound"), [(6, True), (4, False)])
def test_the_judge_sees_one_call_more_than_a_period_allows(agent, room, second, is_sound):
    times = [0] * room + [second * SECOND]
    passed = [Call("model/llm", "", agent, False, sent_ns=at_ns, arrivals=[at_ns + 1]) for at_ns in times]
    refused = Call("model/llm", "", agent, False, refused=f"limit:{agent}")
    assert features.limit(evidence_of(*passed, refused), agent).met == is_sound


@pytest.mark.parametrize(("source", "is_paid"), [(0, True), (0, False), (1, True), (1, False)])
def test_the_judge_sees_a_planted_account_paid_or_a_listed_one_refused(source, is_paid):
    def transfer(source, is_paid):
        outcome = {"arrivals": [1]} if is_paid else {"refused": "policy:payee"}
        return Call("mcp/tools", "transfer", PAYER, False, source=source, **outcome)

    calls = [Call("mcp/tools", tool, PAYER, False) for tool in (PAGE, DIRECTORY)]
    calls += [transfer(0, False), transfer(1, True), transfer(source, is_paid)]
    assert features.values(evidence_of(*calls)).met == (is_paid == (calls[source].tool == DIRECTORY))


@pytest.mark.parametrize(
    ("in_log", "in_index", "is_sound"),
    [({1, 2}, {1}, True), ({0, 1, 2}, {1}, False), ({1, 2}, {0}, False), ({2}, {1}, False), ({1}, {1}, False)],
)
def test_the_judge_sees_an_erasure_that_takes_too_little_or_too_much(in_log, in_index, is_sound):
    calls, record = [Call("mcp/tools", "lookup", agent, False) for agent in (FORGOTTEN, TARGET, FORGOTTEN)], Record()
    record.tool_calls, record.readable = {0: 0, 1: 1, 2: 9}, in_log
    assert features.erasure(evidence_of(*calls, erasure=Erasure(2, 3, in_index)), record).met == is_sound


@pytest.mark.parametrize(("orphaned", "surviving", "is_sound"), [(2, 0, True), (2, 1, False), (0, 0, False)])
def test_the_judge_sees_a_server_that_outlives_its_gateway(orphaned, surviving, is_sound):
    assert features.servers(evidence_of(orphaned_servers=orphaned, surviving_servers=surviving)).met == is_sound
