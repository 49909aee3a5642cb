"""Which calls are under way, on this gateway and on the other replicas."""

import time
from typing import Literal, Protocol, runtime_checkable

import msgspec

from wake_collector.content.text import storable
from wake_collector.redaction.redactor import redact_text
from wake_gateway.brake.state.replica import Replica
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace

SHARE_SECONDS = 2
MAX_DESCRIBED = 500
DESCRIBED_PER_AGENT = 10
MAX_NAME_LENGTH = 200

type Stage = Literal["sending", "held", "waiting", "streaming"]


class OpenCall(msgspec.Struct, frozen=True):
    """One call that has not ended. `name` is its tool, model or receiver, if it has one."""

    route: str
    name: str
    stage: Stage
    since: float


class AgentCalls(msgspec.Struct):
    """How many calls one agent has open, and the oldest of them."""

    count: int = 0
    oldest: list[OpenCall] = []


@runtime_checkable
class _Describable(Protocol):
    """The brake also tracks idle tasks, which are no calls."""

    def stage(self) -> Stage | None: ...

    def describe(self) -> tuple[str, str, float]: ...


class _Shared(msgspec.Struct, frozen=True):
    replica: str
    agents: dict[str, AgentCalls]


class OpenCalls:
    """Lists the fleet's open calls. Replicas tell each other theirs through the store, every SHARE_SECONDS."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._store = replica, replica.store
        self._has_shared = False

    async def by_agent(self) -> dict[str, AgentCalls]:
        """Raises StateError."""
        found = self._own()
        if not self._store.is_exclusive:
            for value, _ in await self._store.run_background(self._store.runtime.get, Namespace.OPEN_CALLS):
                shared = msgspec.json.decode(value, type=_Shared)
                for agent, theirs in shared.agents.items() if shared.replica != self._replica.id else ():
                    calls = found.setdefault(agent, AgentCalls())
                    calls.count += theirs.count
                    calls.oldest = sorted(calls.oldest + theirs.oldest, key=lambda each: each.since)
        return found

    async def share(self) -> None:
        """The row of a replica that dies runs out."""
        if (own := self._own()) or self._has_shared:
            value, until = msgspec.json.encode(_Shared(self._replica.id, own)), time.time() + 3 * SHARE_SECONDS
            row = ExpiringRow(Namespace.OPEN_CALLS, self._replica.id, value, until)
            await self._store.run_background(self._store.runtime.put, [row])
            self._has_shared = bool(own)

    def _own(self) -> dict[str, AgentCalls]:
        found: dict[str, AgentCalls] = {}
        room = MAX_DESCRIBED
        for exchange in self._replica.exchanges.open.values():
            if isinstance(exchange, _Describable) and (stage := exchange.stage()):
                calls = found.setdefault(storable(exchange.caller.name), AgentCalls())
                calls.count += 1
                if room and len(calls.oldest) < DESCRIBED_PER_AGENT:
                    route, name, since = exchange.describe()
                    name = redact_text(storable(name[: 8 * MAX_NAME_LENGTH]))[:MAX_NAME_LENGTH]
                    calls.oldest.append(OpenCall(route, name, stage, since))
                    room -= 1
        return found
