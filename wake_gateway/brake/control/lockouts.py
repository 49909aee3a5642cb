"""Finds the callers that an edit to wake.toml turns away, among those that have been seen."""

from collections.abc import Collection, Sequence

from wake.schema.names import lineage_of_any
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.results import LastSeen
from wake_gateway.brake.policy.access import may_use
from wake_gateway.brake.state.database import StateError
from wake_gateway.config.file import Config
from wake_gateway.display import first_few
from wake_gateway.identity.directory import Directory

NAMES_SHOWN = 10


async def locked_out(brake: Brake, old: Config, new: Config) -> list[str]:
    """Warnings about the callers that `old` let in, or let use a route, and `new` doesn't."""
    before, after = _Access(old), _Access(new)
    if old.agents == new.agents and before.callers == after.callers:
        return []
    try:
        return await brake.store.run_background(_warnings, await brake.agents.callers_seen(), before, after)
    except StateError:
        return ["The callers that have been seen could not be read, so this edit may lock some out."]


class _Access:
    """Who may call under one configuration, as far as a past call shows."""

    def __init__(self, config: Config) -> None:
        self.callers = {name: route.callers for name, route in config.routes.items()}
        self._agents = frozenset(config.agents)
        self._name = Directory(config).unchecked_name

    def under(self, seen: LastSeen) -> frozenset[str] | None:
        """The names that the caller is under, or None if it is no agent of the fleet."""
        identities = [seen.identity or seen.agent, *seen.actors[1:]]
        # `seen` has the caller's own identity, and only the names of the others.
        identities += [seen.subject] if seen.subject and seen.subject != seen.agent else []
        under = lineage_of_any([*identities, *map(self._name, identities)])
        names = [self._name(identities[0]), *identities[1:], *map(self._name, identities[1:])]
        return under if not self._agents or self._agents & lineage_of_any(names) else None


def _warnings(callers_seen: Sequence[LastSeen], old: _Access, new: _Access) -> list[str]:
    unlisted: dict[str, None] = {}
    barred: dict[str, dict[str, None]] = {name: {} for name in new.callers if name in old.callers}
    for seen in callers_seen:
        if (before := old.under(seen)) is None:
            continue
        if (after := new.under(seen)) is None:
            unlisted[seen.agent] = None
            continue
        for route, names in barred.items():
            if may_use(old.callers[route], before) and not may_use(new.callers[route], after):
                names[seen.agent] = None
    notes = [f"[agents] now locks out these callers, as unknown-caller: {_shown(unlisted)}."] if unlisted else []
    return notes + [
        f"routes.{route}.callers now locks out these callers: {_shown(names)}."
        for route, names in barred.items()
        if names
    ]


def _shown(names: Collection[str]) -> str:
    return first_few(names, NAMES_SHOWN, rest="more, which `wake agents` shows")
