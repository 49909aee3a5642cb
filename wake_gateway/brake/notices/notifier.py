"""What the rest of the gateway calls to have people told."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from wake.schema import events
from wake.schema.events import Event
from wake_collector.content.text import storable
from wake_collector.redaction.redactor import redact_text
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.notices.formats import Notice
from wake_gateway.brake.notices.outbox import RENEW_SECONDS, Outbox, Undelivered
from wake_gateway.brake.notices.receiver import Receiver
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.store import Store
from wake_gateway.config.file import Config
from wake_gateway.config.policies.notify import Kind
from wake_gateway.display import plain

QUIET_SECONDS = 600
"""For this long, a notice of the same kind and subject is not sent again."""
UNHEALTHY_SECONDS = 5
MAX_SUBJECTS = 10_000
MAX_TEXT_LENGTH = 500
MAX_CLAIMS = 4
SAVE_SECONDS = 0.25
CLAIM_SECONDS = STOP_SECONDS = 2


class Notifier:
    """Sends notices to the receivers in [[notify]]. No method but `stop` waits, and none raises."""

    def __init__(self, store: Store, gateway: str) -> None:
        self.receivers: list[Receiver] = []
        self._store = store
        self._gateway = gateway
        self._quiet_until: BoundedDict[tuple[str, str], float] = BoundedDict(MAX_SUBJECTS)
        self._routing: set[asyncio.Task[None]] = set()
        self._unhealthy_since = math.inf
        self._outbox = Outbox(store)
        self._saving: asyncio.Task[None] | None = None

    def configure(self, config: Config) -> None:
        """Call it on the event loop. A receiver whose table is unchanged keeps the notices that wait for it."""
        self._loop = asyncio.get_running_loop()
        old = {each.settings: each for each in self.receivers}
        tables = dict.fromkeys(config.notify)
        self.receivers = [old.pop(each) if each in old else Receiver(each, self._gateway) for each in tables]
        for receiver in self.receivers:
            receiver.outbound_proxy, receiver.console = config.gateway.outbound_proxy, config.console.url
        for receiver in old.values():
            for task in receiver.tasks.values():
                task.cancel()
        if self.receivers and self._saving is None:
            self._saving = self._loop.create_task(self._keep_outbox())

    def send(self, kind: Kind, subject: str, text: str) -> None:
        """`text` is a sentence or two, with no argument or result in it. It may be called for each call of a flood.

        Notices with the same `kind` and `subject`, such as a limit's id and its agent, are sent once by the fleet.
        """
        if not self.receivers or time.monotonic() < self._quiet_until.get(key := (kind, subject[:MAX_TEXT_LENGTH]), 0):
            return
        self._quiet_until.put(key, time.monotonic() + QUIET_SECONDS)
        if any(each.settings.wants(kind) for each in self.receivers):
            self._start(self._route(Notice(kind, _one_line(subject), _one_line(text), time.time())))

    def telling_of_halts(self, record: Callable[[Event], None]) -> Callable[[Event], None]:
        """`record`, which also sends a notice for each halt. Only the replica that made a halt records it."""

        def record_and_tell(event: Event) -> None:
            record(event)
            if self.receivers and event.attributes.get(events.BRAKE_ACTION) == "halt":
                halt = msgspec.convert(json.loads(event.payload or b"{}"), Halt)
                reason = f": {halt.reason}" if halt.reason else "."
                self.send("halt", halt.id, f"{halt.operator} halted {halt.scope[:200]} ({halt.id}){reason}")

        return record_and_tell

    def note_health(self, problems: Sequence[str]) -> None:
        """Call it every few seconds. A problem that passes at once wakes nobody."""
        self._unhealthy_since = min(self._unhealthy_since, time.monotonic()) if problems else math.inf
        if time.monotonic() - self._unhealthy_since >= UNHEALTHY_SECONDS:
            self.send("unhealthy", problems[0], f"The gateway {self._gateway} is not healthy: {'; '.join(problems)}")

    def problems(self) -> list[str]:
        return [problem for each in self.receivers if (problem := each.problem())]

    async def stop(self) -> None:
        """Gives the notices that still wait a moment to leave, and stores the rest."""
        if self._saving is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                while self._routing or any(each.undelivered.total() and not each.problem() for each in self.receivers):
                    await asyncio.sleep(0.02)
        tasks = [self._saving, *self._routing, *(task for each in self.receivers for task in each.tasks.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(StateError, TimeoutError):
            await asyncio.wait_for(self._save(), STOP_SECONDS)

    async def _keep_outbox(self) -> None:
        """The replica reports a store that fails, and notices go on without it."""
        search_due = 0.0
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            with suppress(StateError):
                if time.monotonic() >= search_due:
                    await self._adopt()
                    search_due = time.monotonic() + RENEW_SECONDS
                await self._save()

    async def _adopt(self) -> None:
        for orphans in await self._store.run_background(self._outbox.take_orphans):
            for receiver in self.receivers:
                for notice in orphans.get(receiver.key, ()):
                    if receiver.settings.wants(notice.kind):
                        receiver.add(notice)

    async def _save(self) -> None:
        waiting: Undelivered = {}
        for receiver in self.receivers:
            if listed := receiver.listed():
                # Tables with the same URL share a key.
                waiting[receiver.key] = list(dict.fromkeys([*waiting.get(receiver.key, ()), *listed]))
        if self._outbox.needs_saving(waiting):
            await self._store.run_background(self._outbox.save, waiting)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._routing.add(task := self._loop.create_task(work))
        task.add_done_callback(self._routing.discard)

    async def _route(self, notice: Notice) -> None:
        if await self._is_first(notice):
            for receiver in self.receivers:
                if receiver.settings.wants(notice.kind):
                    receiver.add(notice)

    async def _is_first(self, notice: Notice) -> bool:
        """Whether no other replica has sent it. In doubt, or in a flood that would load the store, it is sent."""
        if self._store.is_exclusive or notice.kind == "halt" or len(self._routing) > MAX_CLAIMS:
            return True
        key, until = f"notice {notice.kind} {notice.subject}", notice.time + QUIET_SECONDS - CLAIM_SECONDS
        try:
            return await asyncio.wait_for(self._store.query(self._store.runtime.claim, key, until), CLAIM_SECONDS)
        except (StateError, TimeoutError):
            return True


def _one_line(text: str) -> str:
    """Redacted and short, with control and invisible characters written as escapes."""
    text = redact_text(storable(text[: 8 * MAX_TEXT_LENGTH]))
    return plain(text)[:MAX_TEXT_LENGTH]
