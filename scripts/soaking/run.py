"""One soak, from an empty folder to the evidence and the log."""

import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from scripts.soaking import callers
from scripts.soaking.approving import answer_requests
from scripts.soaking.evidence import BUDGETS, HOSTED, ROGUE, SPENDER, TARGET, Call, Evidence, Fault
from scripts.soaking.faults import STEPS
from scripts.soaking.fleet import Fleet
from scripts.soaking.halting import Halter
from tests.support.ports import PATIENCE, wait_for
from wake_gateway.identity.authority import issue_token

SAMPLE_SECONDS = 0.5
FAULTS_END_AT = 0.7
"""The share of the calls by which the last fault starts."""


def soak(folder, disks, calls, rate, say):
    """Leaves `evidence`, and the collector's log and public keys in `.wake/`."""
    evidence = Evidence(calls, callers.budget_for(calls), disks.description)
    with Fleet(folder, disks, evidence) as fleet:
        fleet.start()
        budgets = [{"tools": [f"pay-{number}"], "calls": evidence.budget} for number in range(BUDGETS)]
        terms = {"id": "spending", "agents": [SPENDER], "expires_in": "30d", "budget": budgets}
        fleet.controls[0].call("put_charter", terms=terms)
        halter = Halter(fleet)
        wait_for(lambda: halter.halt(ROGUE), "the standing halt")
        _drive(fleet, halter, rate, say)
        fleet.stop()
        for name in ("log", "public"):
            shutil.copytree(fleet.hub.home / name, folder / ".wake" / name)
    (folder / "wake.toml").touch()
    (folder / "evidence").write_bytes(msgspec.msgpack.encode(evidence))


def _drive(fleet, halter, rate, say):
    evidence, config, saved = fleet.evidence, fleet.hub.config, fleet.folder / "calls"
    spawn = multiprocessing.get_context("spawn")
    forwarded, stop_load, stop = spawn.RawValue("q"), spawn.Event(), threading.Event()
    ports = [replica.ports["listen"] for replica in fleet.replicas]
    tokens = {agent: issue_token(config, agent, ttl=30 * 86400).text for agent in callers.AGENTS}
    settings = (fleet.upstream_port, stop_load, saved, ports, tokens, evidence.wanted_calls, rate, forwarded)
    load = spawn.Process(target=callers.generate, args=settings)
    load.start()
    fleet.callback(load.kill)

    def reach(count):
        while (before := forwarded.value) < count:
            wait_for(lambda: forwarded.value > before, "calls to reach the upstream")

    def keep_sampling():
        while not stop.wait(SAMPLE_SECONDS):
            fleet.sample()

    reach(1)
    evidence.start_ns = time.time_ns()
    with ThreadPoolExecutor() as threads:
        chores = [threads.submit(halter.repeat, stop), threads.submit(keep_sampling)]
        chores.append(threads.submit(answer_requests, fleet, stop))
        try:
            for turn, step in enumerate(STEPS, 1):
                # Some calls pass between any two faults, however long the first took.
                reach(max(evidence.wanted_calls * FAULTS_END_AT * turn / len(STEPS), forwarded.value + rate))
                start_ns, sign = time.time_ns(), step.act(fleet, halter)
                fault = Fault(step.name, start_ns, time.time_ns(), step.harms_replicas, step.fills_spool_of, sign)
                evidence.faults.append(fault)
                say(f"{(time.time_ns() - evidence.start_ns) / 1e9:5.0f} s, {forwarded.value:7,} calls: {step.name}")
            reach(max(evidence.wanted_calls, forwarded.value + rate))
        finally:
            stop.set()
        for chore in chores:
            chore.result()
    evidence.end_ns = time.time_ns()
    stop_load.set()
    # Only a halt ends the endless streams.
    wait_for(lambda: halter.halt(TARGET, HOSTED), "the last halt")
    load.join(PATIENCE)
    evidence.calls = msgspec.msgpack.decode(saved.read_bytes(), type=list[Call])
    saved.unlink()
    for number, at_ns in fleet.stdio_arrivals():
        evidence.calls[number].arrivals.append(at_ns)
