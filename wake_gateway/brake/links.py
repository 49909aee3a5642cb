"""What ties a task, or another round of a call, to the call that began it."""

import asyncio
import time
from concurrent.futures import Future
from contextlib import suppress

from wake_gateway.brake.database import StateError
from wake_gateway.brake.ledger import Mark, Space
from wake_gateway.brake.store import Store

LINK_SECONDS = 7 * 86400
MAX_UNSAVED = 50_000
SAVE_SECONDS = 0.005
RETRY_PAUSES = (0.01, 0.03, 0.06, 0.15, 0.25)
"""Another replica may be about to save the link."""


class Links:
    def __init__(self, store: Store) -> None:
        self.has_unsaved = asyncio.Event()
        self._store = store
        self._unsaved: dict[str, Mark] = {}

    def remember(self, key: str, value: bytes, *, lazily: bool) -> Future[None] | None:
        """`lazily` leaves a shared store to `save`, for a link on which no verdict rests."""
        mark = Mark(key, value, time.time() + LINK_SECONDS)
        if lazily and self._store.shared and len(self._unsaved) < MAX_UNSAVED:
            self._unsaved[key] = mark
            self.has_unsaved.set()
            return None
        self._unsaved.pop(key, None)
        return self._store.soon(self._store.ledger.mark, Space.LINKS, [mark])

    async def recall(self, key: str, *, may_be_lazy: bool = False) -> bytes | None:
        """A link is never worth failing a call for, so a store that fails has forgotten."""
        if mark := self._unsaved.get(key):
            return mark.value
        pauses = iter(RETRY_PAUSES if may_be_lazy and self._store.shared else ())
        with suppress(StateError):
            while not (found := await self._store.ask(self._store.ledger.marks, Space.LINKS, [key])):
                if (pause := next(pauses, None)) is None:
                    return None
                await asyncio.sleep(pause)
            return found[0][0]
        return None

    async def save(self) -> None:
        if marks := list(self._unsaved.values()):
            await self._store.aside(self._store.ledger.mark, Space.LINKS, marks)
        for mark in marks:
            if self._unsaved.get(mark.name) is mark:
                del self._unsaved[mark.name]
