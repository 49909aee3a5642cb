"""The form in which origins are stored, and the blocking queries on it."""

import json
from collections.abc import Iterable, Mapping

from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.state.runtime import ExpiringRow, Namespace, RuntimeStore
from wake_gateway.brake.tracking.origin_entries import Entry, Held

type Expiries = dict[str, dict[Origin, float]]
"""When each origin of each holder expires."""


def read(runtime: RuntimeStore, holders: Iterable[str] | None, unsaved: Iterable[ExpiringRow] = ()) -> Expiries:
    """The live origins of `holders`, or of all if that is None, together with those in `unsaved`."""
    found: Expiries = {}
    for value, until in runtime.get(Namespace.ORIGINS, holders) + [(each.value, each.until) for each in unsaved]:
        route, name, holder = json.loads(value)
        found.setdefault(holder, {})[route, name] = until
    return found


def read_held(runtime: RuntimeStore, holders: Iterable[str]) -> dict[str, Held]:
    """With their entries, in one round trip."""
    until: Expiries = {holder: {} for holder in holders}
    found = {holder: Held(holder, origins, {}) for holder, origins in until.items()}
    for value, expiry in runtime.get_from((Namespace.ORIGINS, Namespace.ENTRIES), until):
        route, name, holder, *entries = json.loads(value)
        if entries:
            found[holder].entries[route, name] = {first: Entry(*entry) for first, entry in entries[0].items()}
        else:
            until[holder][route, name] = expiry
    return found


def row(holder: str, origin: Origin, until: float) -> ExpiringRow:
    return ExpiringRow(Namespace.ORIGINS, holder, json.dumps([*origin, holder]).encode(), until, json.dumps(origin))


def entries_row(holder: str, origin: Origin, entries: Mapping[str, Entry], until: float) -> ExpiringRow:
    value = json.dumps([*origin, holder, entries]).encode()
    return ExpiringRow(Namespace.ENTRIES, holder, value, until, json.dumps(origin))
