"""The rules port: SDKs learn of halts and quarantines here by long poll. `wake.schema.rules` describes it."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import msgspec
from aiohttp import web

from wake.schema.rules import RULES_PATH, Rules
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.rules_port.polls import MAX_WAIT_SECONDS, Identify, Poll, read_poll
from wake_gateway.brake.rules_port.view import RulesView
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import digest
from wake_gateway.brake.tracking.sdk_processes import PRESENT_SECONDS, SdkProcess

MAX_QUERY_BYTES = 32 << 10
MAX_SENDER_BYTES = 16 << 20
"""Room for some 5,000 processes of one agent, or of one local user, that have polled in the last minute."""
PROCESS_BYTES = 3 << 10
"""What a process counts for, beside its query."""


def rules_app(brake: Brake, identify: Identify, sandbox: str = "") -> web.Application:
    """`sandbox` is the id of the one that this port is inside."""
    port = _Port(brake, identify, sandbox)
    limits = {"max_line_size": MAX_QUERY_BYTES, "max_field_size": MAX_QUERY_BYTES, "max_headers": 32}
    app = web.Application(handler_args=limits | {"keepalive_timeout": MAX_WAIT_SECONDS})
    app.router.add_get(RULES_PATH, port.answer)
    app.on_shutdown.append(port.close)
    return app


class _Shares:
    """Counts what each sender's processes take up here and in the store."""

    def __init__(self) -> None:
        self._processes: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()
        self._used: Counter[str] = Counter()

    def take(self, sender: str, process: str, size: int) -> bool:
        """False if the sender has no room. A process that is already counted keeps its room while it polls."""
        now, processes, key = time.monotonic(), self._processes, (sender, process)
        while processes and next(iter(processes.values()))[1] < now:
            (other, _), (freed, _) = processes.popitem(last=False)
            self._used[other] -= freed
            if not self._used[other]:
                del self._used[other]
        growth = size - processes.get(key, (0,))[0]
        # Processes that are already counted may use half as much again, since their queries grow with their names.
        if growth > 0 and self._used[sender] + growth > MAX_SENDER_BYTES * (1.5 if key in processes else 1):
            return False
        self._used[sender] += growth
        processes[key] = (size, now + PRESENT_SECONDS)
        processes.move_to_end(key)
        return True


class _Port:
    def __init__(self, brake: Brake, identify: Identify, sandbox: str) -> None:
        self._brake, self._sandbox = brake, sandbox
        self._identify = identify
        self._replica = brake.replica
        self._closing = False
        self._view: Callable[[PolicySnapshot], RulesView] = lru_cache(1)(RulesView)
        self._shares = _Shares()
        self._held: dict[str, asyncio.Timeout] = {}
        self._catching_up = asyncio.Lock()
        self._caught_up_at = 0.0

    async def answer(self, request: web.Request) -> web.Response:
        poll = await read_poll(request, self._brake, self._identify, self._sandbox)
        process, replica = poll.process, self._replica
        if not self._shares.take(poll.sender, process.key, PROCESS_BYTES + len(request.raw_path)):
            text = f"too many processes of {poll.sender} have polled in the last minute"
            raise web.HTTPTooManyRequests(text=text, headers={"Retry-After": "1"})
        if process.epoch and (process.epoch != replica.state.epoch or process.has > replica.state.rules_version):
            # It may have heard from a replica that is ahead of this one, and must not be told older rules.
            await self._catch_up()
            if process.has > replica.state.rules_version:
                process = msgspec.structs.replace(process, epoch="", has=-1)
        is_registered = await self._register(process)
        if (earlier := self._held.pop(process.key, None)) and not earlier.expired():
            earlier.reschedule(0)
        if process.agents and poll.have == self._version() and not self._closing:
            await self._hold(process.key, poll.wait)
        # A halt waits only for registered processes, so no other may be given rules to rely on.
        is_registered = is_registered or await self._register(process)
        if self._closing or not (is_registered or replica.error):
            raise web.HTTPServiceUnavailable(text="the gateway is stopping, or can't write its state")
        body = msgspec.json.encode(self._rules(poll))
        return web.Response(body=body, content_type="application/json", headers={"Cache-Control": "no-store"})

    async def close(self, _: web.Application) -> None:
        self._closing = True
        self._replica.notify_sdks()

    async def _hold(self, key: str, wait: float) -> None:
        """Waits until the rules change, or the process polls again: it has one poll held at most."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait) as own:
                self._held[key] = own
                try:
                    await self._replica.rules_changed.wait()
                finally:
                    if self._held.get(key) is own:
                        del self._held[key]

    async def _catch_up(self) -> None:
        """Polls that come together share one read of the store, so that no halt queues behind them."""
        asked = time.monotonic()
        async with self._catching_up:
            if self._caught_up_at <= asked:
                self._caught_up_at = time.monotonic()
                await self._replica.catch_up()

    async def _register(self, process: SdkProcess) -> bool:
        if self._replica.error is None:
            with suppress(StateError):
                await self._brake.processes.polled(process)
                return True
        return False

    def _rules(self, poll: Poll) -> Rules:
        version = self._version()
        if self._replica.error:
            return Rules(version, hidden_by=version)
        view = self._view(self._replica.snapshot)
        halts, quarantines = view.seen_by(frozenset(poll.process.agents), frozenset(poll.trusted_names))
        return Rules(version, halts, quarantines, withheld=poll.withheld)

    def _version(self) -> str:
        replica = self._replica
        if not replica.is_trusted():
            return replica.untrusted_denial().causes[0]
        version = f"{replica.state.epoch}.{replica.state.rules_version}"
        return f"{version}+{digest(' '.join(replica.unsaved)).hex()}" if replica.unsaved else version
