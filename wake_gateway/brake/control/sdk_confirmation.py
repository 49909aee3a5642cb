"""Waits for the SDK processes that a halt or a quarantine concerns, and says what none of them enforces."""

import asyncio
import time
from collections.abc import Collection

from wake_gateway.brake.control.confirmation import pauses
from wake_gateway.brake.control.results import ChangeResult, ProcessReport
from wake_gateway.brake.control.sandbox_confirmation import confirm_frozen
from wake_gateway.brake.policy.directives import Directive, Halt, Quarantine
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.tracking.sdk_processes import SdkProcess, SdkProcesses
from wake_gateway.display import first_few

UNPROVEN_SECONDS = 0.5
"""How long to wait for a process that hasn't proven who it is."""


async def confirm_processes(
    replica: Replica, processes: SdkProcesses, directive: Directive, version: int, timeout: float, outcome: ChangeResult
) -> None:
    def concerned(keys: list[str] | None) -> dict[str, SdkProcess]:
        found = (each for each in processes.present(keys) if each.concerned_by(directive))
        # One whose sandbox is frozen or gone can't answer, and can't act either.
        return {each.stored_as: each for each in found if running is None or each.sandbox in running | {""}}

    having: dict[str, SdkProcess] = {}
    lacking: dict[str, SdkProcess] = {}
    running: frozenset[str] | None = None
    try:
        if isinstance(directive, Halt):
            running = await confirm_frozen(replica, directive, version, timeout, outcome)
        start = time.monotonic()
        for pause in pauses(timeout):
            await asyncio.sleep(pause)
            await processes.save()
            found = await replica.store.run_priority(concerned, list(lacking) or None)
            having |= {key: each for key, each in found.items() if each.has_version(replica.state.epoch, version)}
            lacking = {key: each for key, each in found.items() if key not in having}
            is_early = time.monotonic() - start < UNPROVEN_SECONDS
            if not any(is_early or each.must_confirm(directive) for each in lacking.values()):
                break
    except StateError as error:
        outcome.unconfirmed.append(f"SDK processes and sandboxes could not be asked: {error}")
    else:
        if isinstance(directive, Quarantine):
            counted = [*having.values(), *(each for each in lacking.values() if each.must_confirm(directive))]
            outcome.unconfirmed[:0] = unenforced(directive, counted)
    _report(directive, having.values(), lacking.values(), outcome)


def unenforced(quarantine: Quarantine, processes: Collection[SdkProcess]) -> list[str]:
    """Says so if none of `processes` enforces the quarantine, or one of its locks. The gateway itself can't."""
    concerned = [each for each in processes if each.concerned_by(quarantine)]
    if not concerned:
        return ["Nothing enforces this quarantine: only the SDK can, and no SDK process that it concerns is running"]
    if unlocked := [name for name in quarantine.lock if not any(each.may_run([name]) for each in concerned)]:
        return [
            f"Nothing enforces the lock on {first_few(unlocked)}: only the SDK can, and no such SDK process is running"
        ]
    return []


def _report(
    directive: Directive, having: Collection[SdkProcess], lacking: Collection[SdkProcess], outcome: ChangeResult
) -> None:
    standings = [(each, True) for each in having] + [(each, False) for each in lacking]
    unproven: dict[bool, list[str]] = {True: [], False: []}
    for process, has_it in sorted(standings, key=lambda each: each[0].id):
        outcome.processes.append(ProcessReport(process.id, process.agents, has_it))
        name = f"{process.id} ({', '.join(process.agents)})"
        if not process.must_confirm(directive):
            unproven[has_it].append(name[:200])
        elif not has_it:
            outcome.unconfirmed.append(f"the SDK process {name} polled in the last minute, and has not confirmed")
    for has_it, verb in ((False, "have NOT confirmed, and weren't waited for"), (True, "say that they have it")):
        if names := unproven[has_it]:
            outcome.notes.append(
                f"These polled with no credential for the agents concerned, and {verb}: {first_few(names)}"
            )
