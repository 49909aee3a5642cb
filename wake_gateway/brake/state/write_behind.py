"""Rows that no call is failed for: if the store can't take them now, they are written later."""

import asyncio
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from operator import attrgetter

from wake_gateway.brake.state.database import StateUnavailable
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace
from wake_gateway.brake.state.store import Store

MAX_UNSAVED = 50_000
TIMEOUT_SECONDS = 0.5

BY_NAME, BY_ITEM = attrgetter("namespace", "name"), attrgetter("namespace", "name", "item")


class WriteBehind:
    """Holds up to `limit` rows until the store has them. Of those with one `key`, it holds the latest."""

    def __init__(self, store: Store, key: Callable[[ExpiringRow], Hashable] = BY_NAME, limit: int = MAX_UNSAVED):
        self.unsaved: dict[Hashable, ExpiringRow] = {}
        self._store, self._key, self._limit = store, key, limit
        self._attempts: set[Future[None]] = set()
        self._saving = asyncio.Lock()

    def defer(self, row: ExpiringRow) -> None:
        """Leaves the row for the next `save`, or drops it if there is no room."""
        if len(self.unsaved) < self._limit:
            self.unsaved[self._key(row)] = row

    def write(self, rows: Sequence[ExpiringRow]) -> Future[None] | None:
        """Tries to store the rows now. The attempt is over on return, or else when the future is."""
        if len(self.unsaved) >= self._limit:
            raise StateUnavailable(f"{self._limit:,} rows are waiting for the store")
        for row in rows:
            self.unsaved[self._key(row)] = row
        if attempt := self._store.submit_write(self._try_to_write, rows):
            self._attempts.add(attempt)
            attempt.add_done_callback(self._attempts.discard)
        return attempt

    def write_with_timeout(self, rows: Sequence[ExpiringRow]) -> Future[None] | None:
        """As `write`, but the future also ends if the store is slow, so that a short outage stops no reply."""
        if (attempt := self.write(rows)) is None:
            return None
        waited: Future[None] = Future()

        def stop_waiting(_: object = None) -> None:
            with suppress(InvalidStateError):
                waited.set_result(None)

        attempt.add_done_callback(stop_waiting)
        asyncio.get_running_loop().call_later(TIMEOUT_SECONDS, stop_waiting)
        return waited

    async def read(self, namespace: Namespace, names: Collection[str]) -> list[tuple[bytes, float]]:
        """The value and expiry of each row with one of these names, saved or not. The key must be BY_NAME."""
        unsaved = [(row.value, row.until) for name in names if (row := self.unsaved.get((namespace, name)))]
        return unsaved + await self._store.query(self._store.runtime.get, namespace, names)

    async def save(self, *, is_urgent: bool = False) -> None:
        """On return every earlier row is stored, and no earlier attempt can still write one again."""
        async with self._saving:
            if attempts := self._attempts.copy():
                await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, attempts), return_exceptions=True))
            if rows := list(self.unsaved.copy().values()):
                await (self._store.run_priority if is_urgent else self._store.run_background)(self._write, rows)

    def _try_to_write(self, rows: Sequence[ExpiringRow]) -> None:
        with suppress(StateUnavailable):
            self._write(rows)

    def _write(self, rows: Sequence[ExpiringRow]) -> None:
        self._store.runtime.put(rows)
        for row in rows:
            if self.unsaved.get(key := self._key(row)) is row:
                self.unsaved.pop(key, None)
