"""Settles whose key the state's fingerprints are kept under, since gateways with different keys can't follow content.

The first gateway claims the state for its key, and every gateway with that key renews the claim.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from wake_gateway.brake.state.database import StateUnavailable
from wake_gateway.brake.state.key import KEY_FILE, StateKey
from wake_gateway.brake.state.runtime import Namespace, digest
from wake_gateway.brake.state.store import Store

RENEW_SECONDS, ABANDONED_SECONDS = 60, 600
"""Another key takes a claim over once it is abandoned. Its row stays for as long as any mark under it can."""

WRONG_KEY = (
    f"its {KEY_FILE} is not the other replicas' key. So flow rules fire on every agent that calls it, and approvals "
    "don't pass between them and it. Copy that file from another replica, and restart. If you gave every replica "
    f"a new key, wait instead: this ends about {ABANDONED_SECONDS // 60} minutes after the last old one stopped"
)

_NAME = "state"
_CLAIM = (
    f"INSERT INTO wake_marks VALUES ('{Namespace.KEYS}', ?, ?, ?, ?) "
    "ON CONFLICT (space, name, item) DO UPDATE SET value = excluded.value, until = excluded.until "
    "WHERE wake_marks.value = excluded.value OR wake_marks.until <= ?"
)

logger = logging.getLogger(__name__)


class KeyClaim:
    """Its methods block, and raise StateError. `on_takeover` deals with what the key before had named."""

    def __init__(self, store: Store, key: StateKey, kept_seconds: float, on_takeover: Callable[[], None]) -> None:
        self._store, self._key, self._kept_seconds, self._on_takeover = store, key, kept_seconds, on_takeover

    def is_anothers(self, renews: bool = False) -> bool:
        """Claims the state first, if no other key holds it."""
        own, now = self._key.id, time.time()
        holder, until = self._read()
        age = now - (until - self._kept_seconds)
        if holder not in (own, None) and (self._store.is_exclusive or age > ABANDONED_SECONDS):
            # First, so that no crash leaves the old key's marks with nothing in their place.
            self._on_takeover()
            if (holder := self._claim(until, now)) == own:
                logger.warning("Wake has a new %s, so it has forgotten the text that agents read and sent", KEY_FILE)
        elif holder is None or (holder == own and renews and age > RENEW_SECONDS):
            # A state that takes no writes takes no fingerprints either, so calls needn't be refused for this.
            with suppress(StateUnavailable):
                holder = self._claim(now, now)
        return holder not in (own, None)

    def _claim(self, replaced_until: float, now: float) -> bytes | None:
        """Gives the id of the key that then has the claim."""
        row = (digest(_NAME), b"", self._key.id, now + self._kept_seconds)
        self._store.databases["wake_marks"].write(_CLAIM, *row, replaced_until)
        return self._read()[0]

    def _read(self) -> tuple[bytes | None, float]:
        rows = self._store.runtime.get(Namespace.KEYS, [_NAME])
        return rows[0] if rows else (None, 0)
