"""The SDK processes that poll for rules, and which rules each has."""

import time
from collections.abc import Callable, Iterable

import msgspec

from wake.schema.names import names_under
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.directives import Directive, Halt, Quarantine
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.state.write_behind import WriteBehind

PRESENT_SECONDS = 60
CACHED_PROCESSES = 20_000


class SdkProcess(msgspec.Struct, frozen=True):
    """A process that uses the SDK. It enforces version `has` of the state `epoch`, and has no agents once it exits."""

    id: str
    agents: tuple[str, ...]
    epoch: str = ""
    has: int = -1
    key: str = ""
    """Its name in the store, which nobody else can poll under. A 0.1.0 replica stores it under `id`."""
    proven: tuple[str, ...] | None = None
    """The agents that it has shown itself to be. None, from a 0.1.0 replica, is all of them."""
    sandbox: str = ""
    """The id of the `wake run` sandbox that it polls from."""

    @property
    def stored_as(self) -> str:
        return self.key or self.id

    def has_version(self, epoch: str, version: int) -> bool:
        return self.epoch == epoch and self.has >= version

    def concerned_by(self, directive: Directive) -> bool:
        if isinstance(directive, Halt):
            return directive.fleet or self.may_run(directive.agents)
        return isinstance(directive, Quarantine) and (directive.hides or self.may_run(directive.lock))

    def must_confirm(self, directive: Directive) -> bool:
        """Anyone can claim to run an agent, so only a process that has proved it must confirm `directive`."""
        return self.proven is None or (bool(self.proven) and SdkProcess(self.id, self.proven).concerned_by(directive))

    def may_run(self, names: Iterable[str]) -> bool:
        """Whether one of `names` is one of its agents, or a parent or sub-agent of one."""
        return any(name in names_under(agent) or agent in names_under(name) for name in names for agent in self.agents)


_PROCESS = msgspec.json.Decoder(SdkProcess)


class SdkProcesses:
    """Records each poll in the store, so that any replica can wait for a process to confirm a halt."""

    def __init__(self, store: Store, save_soon: Callable[[], object]) -> None:
        self._store, self._save_soon = store, save_soon
        self._stored = BoundedDict[str, tuple[tuple[str, ...], float]](CACHED_PROCESSES)
        self._rows = WriteBehind(store)

    async def save(self) -> None:
        """A halt waits for these rows, which hold its confirmations."""
        await self._rows.save(is_urgent=True)

    def forget(self) -> None:
        self._stored.clear()

    async def polled(self, process: SdkProcess) -> None:
        """A new process is in the store on return, so a halt that comes after its first rules will wait for it."""
        now = time.time()
        row = ExpiringRow(Namespace.PROCESSES, process.stored_as, msgspec.json.encode(process), now + PRESENT_SECONDS)
        agents, until = self._stored.pop(process.stored_as, (None, 0))
        if agents == process.agents and until > now + PRESENT_SECONDS / 4:
            self._rows.defer(row)
            self._save_soon()
        else:
            await self._store.query(self._store.runtime.put, [row])
        self._stored.put(process.stored_as, (process.agents, row.until))

    def present(self, keys: Iterable[str] | None = None) -> list[SdkProcess]:
        """Blocks. Those that polled any replica in the last minute, and have not left."""
        found = (_PROCESS.decode(value) for value, _ in self._store.runtime.get(Namespace.PROCESSES, keys))
        return [process for process in found if process.agents]
