"""Waits until each sandbox that a halt covers is frozen."""

import asyncio

from wake_gateway.brake.control.confirmation import pauses
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.tracking.sandboxes import stored_sandboxes

UNCONFINED = " It runs with --no-sandbox, so it may have started processes that Wake can't find."


async def confirm_sandboxes(
    replica: Replica, halt: Halt, version: int, timeout: float, outcome: ChangeResult
) -> frozenset[str]:
    """Returns the ids of all the sandboxes that still run, covered or not. Raises StateError."""
    for pause in pauses(timeout):
        await asyncio.sleep(pause)
        found = await replica.store.run_background(stored_sandboxes, replica.store)
        covered = [each for each in found if each.covered_by(halt)]
        frozen = {each.id for each in covered if each.is_frozen_at(replica.state.epoch, version)}
        if len(frozen) == len(covered):
            break
    for each in covered:
        if each.id in frozen:
            outcome.notes.append(f"Froze {each.agent} in {each.id}." + UNCONFINED * (not each.is_confined))
        else:
            why = each.problem or "its `wake run` has not answered"
            outcome.unconfirmed.append(f"{each.agent} in {each.id} is NOT known to be frozen: {why}")
    return frozenset(each.id for each in found) - frozen
