"""The sandboxes of `wake run`, kept in the store so that any replica can wait for one to freeze."""

import time

import msgspec

from wake_gateway.brake.policy.directives import Halt
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store

PRESENT_SECONDS = 30
"""Well past the time after which a sandbox that has lost its gateway freezes itself."""


class StoredSandbox(msgspec.Struct, frozen=True, kw_only=True):
    """A sandbox as its gateway saw it, with version `has` of the state `epoch` in force."""

    id: str
    agent: str
    state: str
    since: float
    problem: str
    under: frozenset[str]
    token_id: str
    is_confined: bool
    epoch: str
    has: int

    def covered_by(self, halt: Halt) -> bool:
        return halt.fleet or not self.under.isdisjoint(halt.agents) or self.token_id in halt.tokens

    def is_frozen_at(self, epoch: str, version: int) -> bool:
        """One that was frozen before that version may have been told to thaw since."""
        return self.state in ("frozen", "suspended") and self.epoch == epoch and self.has >= version


_SANDBOX = msgspec.json.Decoder(StoredSandbox)


def save_sandbox(store: Store, sandbox: StoredSandbox) -> None:
    """Blocks, as do the functions below."""
    until = time.time() + PRESENT_SECONDS
    store.runtime.put([ExpiringRow(Namespace.SANDBOXES, sandbox.id, msgspec.json.encode(sandbox), until)])


def remove_sandbox(store: Store, sandbox_id: str) -> None:
    store.runtime.delete(Namespace.SANDBOXES, sandbox_id)


def stored_sandboxes(store: Store) -> list[StoredSandbox]:
    found = (_SANDBOX.decode(value) for value, _ in store.runtime.get(Namespace.SANDBOXES))
    return sorted(found, key=lambda each: (each.agent, each.id))
