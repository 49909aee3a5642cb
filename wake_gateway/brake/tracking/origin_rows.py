"""The form in which origins are stored, and the blocking queries on it."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache

from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace, RuntimeStore
from wake_gateway.brake.tracking.origin_entries import Entry, Held

CACHED_ROWS = 8192

type Expiries = dict[str, dict[Origin, float]]
"""When each origin of each holder expires."""


def read(runtime: RuntimeStore, holders: Iterable[str] | None, unsaved: Iterable[ExpiringRow] = ()) -> Expiries:
    """The live origins of `holders`, or of all if that is None, together with those in `unsaved`."""
    found: Expiries = {}
    for value, until in runtime.get(Namespace.ORIGINS, holders) + [(each.value, each.until) for each in unsaved]:
        holder, origin = _decoded(value)
        found.setdefault(holder, {})[origin] = until
    return found


def read_held(runtime: RuntimeStore, holders: Iterable[str]) -> dict[str, Held]:
    """With their entries, in one round trip."""
    until: Expiries = {holder: {} for holder in holders}
    found = {holder: Held(holder, origins, {}) for holder, origins in until.items()}
    for value, expiry in runtime.get_from((Namespace.ORIGINS, Namespace.ENTRIES), until):
        if value.endswith(b"}]"):
            route, name, holder, entries = json.loads(value)
            found[holder].entries[route, name] = {first: Entry(*entry) for first, entry in entries.items()}
        else:
            holder, origin = _decoded(value)
            until[holder][origin] = expiry
    return found


def row(holder: str, origin: Origin, until: float) -> ExpiringRow:
    return ExpiringRow(Namespace.ORIGINS, holder, json.dumps([*origin, holder]).encode(), until, json.dumps(origin))


def entries_row(holder: str, origin: Origin, entries: Mapping[str, Entry], until: float) -> ExpiringRow:
    value = json.dumps([*origin, holder, entries]).encode()
    return ExpiringRow(Namespace.ENTRIES, holder, value, until, json.dumps(origin))


@lru_cache(CACHED_ROWS)
def _decoded(value: bytes) -> tuple[str, Origin]:
    """On replicas, each call reads all of its caller's origins again."""
    route, name, holder = json.loads(value)
    return holder, (route, name)
