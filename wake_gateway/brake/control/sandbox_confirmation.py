"""Waits until each sandbox that a halt covers is frozen, or is thawed after its lift."""

import asyncio

from wake_gateway.brake.control.confirmation import pauses
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.tracking.sandboxes import StoredSandbox, stored_sandboxes

UNCONFINED = " It runs with --no-sandbox, so it may have started processes that Wake can't find."


async def confirm_frozen(
    replica: Replica, halt: Halt, version: int, timeout: float, outcome: ChangeResult
) -> frozenset[str]:
    """Returns the ids of all the sandboxes that still run, covered or not. Raises StateError."""
    for pause in pauses(timeout):
        await asyncio.sleep(pause)
        found = await replica.store.run_priority(stored_sandboxes, replica.store)
        covered = [each for each in found if each.covered_by(halt)]
        frozen = {each.id for each in covered if each.is_frozen_at(replica.state.epoch, version)}
        if len(frozen) == len(covered):
            break
    for each in covered:
        if each.id in frozen:
            outcome.notes.append(f"Froze {each.agent} in {each.id}." + UNCONFINED * (not each.is_confined))
        else:
            outcome.unconfirmed.append(_not_known(each, "frozen"))
    return frozenset(each.id for each in found) - frozen


async def confirm_thawed(replica: Replica, lifted: Halt, timeout: float, outcome: ChangeResult) -> None:
    """Call it once the lift is in force here. A sandbox that another halt covers is not waited for."""
    epoch, version = replica.state.epoch, replica.state.version
    try:
        for pause in pauses(timeout):
            await asyncio.sleep(pause)
            found = await replica.store.run_priority(stored_sandboxes, replica.store)
            halts = replica.snapshot.halts
            freed = [each for each in found if each.covered_by(lifted) and not any(map(each.covered_by, halts))]
            if all(each.state == "running" or each.is_frozen_at(epoch, version) for each in freed):
                break
    except StateError as error:
        outcome.unconfirmed.append(f"the sandboxes could not be asked: {error}")
        freed = []
    for each in freed:
        if each.state == "running":
            outcome.notes.append(f"Thawed {each.agent} in {each.id}.")
        elif each.is_frozen_at(epoch, version):
            outcome.notes.append(f"{each.agent} in {each.id} stays {each.state}, for another reason.")
        else:
            outcome.unconfirmed.append(_not_known(each, "thawed"))
    outcome.confirmed = not outcome.unconfirmed


def _not_known(sandbox: StoredSandbox, state: str) -> str:
    why = sandbox.problem or "its `wake run` has not answered"
    return f"{sandbox.agent} in {sandbox.id} is NOT known to be {state}: {why}"
