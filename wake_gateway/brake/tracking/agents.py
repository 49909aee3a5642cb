"""Who has called: for `wake agents`, for catching a misspelt name, and for telling agents from users."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import islice

import msgspec

from wake.schema.names import lineage, lineage_of_any, outermost
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.control.results import LastSeen
from wake_gateway.brake.policy.lineage import root_name
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.runtime import MAX_STORED_ROWS, ExpiringRow, Namespace, in_batches
from wake_gateway.brake.state.store import MAX_DETAIL_BYTES, Store, Topic
from wake_gateway.config.file import Config
from wake_gateway.identity.caller import Caller
from wake_gateway.identity.expirations import Expirations
from wake_gateway.identity.local import AGENT_PREFIX

CACHED_CALLERS = 32768
MAX_UNSAVED = 50_000
REMEMBERED_SECONDS = 30 * 86400
NAMES_SAVED_SECONDS = 3600
NEW_FOR_LEASES = 2
"""How long an agent counts as new. A replica that is away for longer than its lease reads all the agents again."""

_INSTANCE = re.compile(r"#[^/]*")


class OriginHolders(msgspec.Struct):
    """The names that a caller's origins are stored under: `agents`, and those of `perhaps_users` that are agents."""

    agents: tuple[str, ...]
    perhaps_users: tuple[str, ...]
    read_from: tuple[str, ...]
    origin: str
    """The caller as an origin of those it sends to. It names the agent, not the instance."""
    names_saved_at: float = 0


class AgentRegistry:
    """The agents that are listed in wake.toml or have called any replica, and when each caller was last seen."""

    def __init__(self, store: Store, config: Config, save_soon: Callable[[], object]) -> None:
        self.holders = lru_cache(CACHED_CALLERS)(holders_of)
        self.expirations = Expirations()
        self.sync_soon = asyncio.Event()
        self._store, self._save_soon = store, save_soon
        self._agents = BoundedDict[str, None](MAX_STORED_ROWS)
        self._new: set[str] = set()
        # Not a WriteBehind, because every call updates this and making its rows would cost too much.
        self._unsaved: dict[Caller, float] = {}
        self._saving = asyncio.Lock()
        self.configure(config)

    def configure(self, config: Config) -> None:
        receivers = [route.agent or name for name, route in config.routes.items() if route.kind == "a2a"]
        self.listed = lineage_of_any((*config.agents, *receivers))
        self.by_identity = {identity: name for name, agent in config.agents.items() for identity in agent.identities}
        self._lease = config.state.lease.seconds

    def saw(self, caller: Caller, now: float) -> None:
        if caller not in self._unsaved:
            if len(self._unsaved) >= MAX_UNSAVED:
                return
            for name in self.holders(caller).agents:
                if name not in self._agents:
                    self._new.add(name)
                    self._save_soon()
                self._agents.put(name, None)
        self._unsaved[caller] = now

    def sharing_with(self, caller: Caller) -> tuple[str, ...]:
        """The holders that get an origin when it enters `caller`."""
        holders = self.holders(caller)
        names = holders.agents
        for name in holders.perhaps_users:
            if name in self._agents or name in self.listed:
                names += (name,)
        return names

    def knows(self, name: str) -> bool:
        """Whether `name` is under an agent that is listed or has called. Users are only in the store."""
        return (holder := outermost(name)) in self.listed or holder in self._agents

    def aliases(self, agent: str) -> list[str]:
        """The identities of `agent`, an outermost name, under which its origins are also stored."""
        local = {each: each.removeprefix(AGENT_PREFIX) for each in self._agents if each.startswith(AGENT_PREFIX)}
        named = (local | self.by_identity).items()
        return [identity for identity, name in named if outermost(name) == agent and outermost(identity) == identity]

    def names(self) -> list[str]:
        return [*self.listed, *self._agents]

    def learn(self, agents: Iterable[str]) -> None:
        for name in agents:
            self._agents.put(name, None)

    def stored(self, namespace: Namespace, names: Iterable[str] | None = None) -> list[str]:
        """Blocks. The names or token ids in `namespace`, the least recently seen first."""
        rows = sorted(self._store.runtime.get(namespace, names), key=lambda row: row[1])
        return [value.decode(errors="surrogatepass") for value, _ in rows]

    async def callers_seen(self) -> list[LastSeen]:
        """The latest first, including those that could not be saved because the disk is full."""
        with suppress(StateError):
            await self.save()
        expired = self.expired()
        seen = await self._store.run_background(self._read_callers, self._unsaved.copy())
        # A caller is shown as expired in place of its earlier calls, and beside any that it has made since.
        refused = {(each.agent, each.subject): each.last_seen or 0 for each in expired}
        seen = [each for each in seen if (each.last_seen or 0) > refused.get((each.agent, each.subject), 0)]
        return sorted(expired + seen, key=lambda each: each.last_seen or 0, reverse=True)

    def expired(self) -> list[LastSeen]:
        """The callers that this gateway has lately refused for an expired credential, the latest first."""
        return [_seen(_key(each.caller), each.last_refused, each.caller.expires) for each in self.expirations.recent()]

    async def save_new(self) -> None:
        """Stores the agents that have just made their first call, and tells the other replicas."""
        new, self._new = self._new, set()
        if new:
            await self._store.run_background(self._write_new, new)

    async def sync(self) -> None:
        """Learns the agents that have lately made their first call to another replica."""
        self.learn(await self._store.run_background(self.stored, Namespace.NEW_AGENTS))

    async def save(self) -> None:
        """On return, every earlier caller is in the store, even if a concurrent save was writing it."""
        async with self._saving:
            unsaved, self._unsaved = self._unsaved, {}
            try:
                if unsaved:
                    await self._store.run_priority(self._write_callers, unsaved)
            except (StateError, asyncio.CancelledError):
                self._unsaved = dict(islice((unsaved | self._unsaved).items(), MAX_UNSAVED))
                raise

    def _read_callers(self, unsaved: dict[Caller, float]) -> list[LastSeen]:
        seen = [(until - REMEMBERED_SECONDS, key.decode()) for key, until in self._store.runtime.get(Namespace.CALLERS)]
        seen += [(last, _with_token(caller)) for caller, last in unsaved.items()]
        every = (_seen(key, last) for last, key in sorted(seen))
        return list({(each.agent, each.identity, each.subject, each.actors, each.cut): each for each in every}.values())

    def _write_new(self, names: Collection[str]) -> None:
        self._store.runtime.put(_rows(Namespace.AGENTS, names, time.time() + REMEMBERED_SECONDS))
        if not self._store.is_exclusive:
            self._store.runtime.put(_rows(Namespace.NEW_AGENTS, names, time.time() + NEW_FOR_LEASES * self._lease))
            # If the names don't fit, an empty announcement makes each replica `sync`.
            listed = json.dumps(list(names))
            self._store.announce(Topic.NEW_AGENTS, listed if len(listed) <= MAX_DETAIL_BYTES else "")

    def _write_callers(self, unsaved: dict[Caller, float]) -> None:
        for batch in in_batches(unsaved.items()):
            rows, renewed = [], []
            for caller, seen in sorted(batch, key=lambda each: each[1]):
                until = seen + REMEMBERED_SECONDS
                rows.append(ExpiringRow(Namespace.CALLERS, _key(caller), _with_token(caller).encode(), until))
                if (holders := self.holders(caller)).names_saved_at < seen - NAMES_SAVED_SECONDS:
                    rows += _rows(Namespace.NAMES, caller.under, until) + _rows(Namespace.AGENTS, holders.agents, until)
                    rows += _rows(Namespace.TOKENS, [caller.token_id] if caller.token_id else [], until)
                    renewed.append((holders, seen))
            self._store.runtime.put(rows)
            for holders, seen in renewed:
                holders.names_saved_at = seen


def holders_of(caller: Caller) -> OriginHolders:
    agents = {outermost(name) for name in caller.under - caller.perhaps_users - caller.unrelated}
    others = {outermost(name) for name in caller.perhaps_users} - agents
    # Format version 1 stored origins under the root name.
    read_from = {each for holder in agents | others for each in (holder, root_name(holder))}
    agent = _INSTANCE.sub("", caller.name) if len(lineage(caller.name)) > 1 else caller.name
    return OriginHolders(tuple(agents), tuple(others), tuple(read_from), f"agent:{agent}")


def _rows(namespace: Namespace, names: Iterable[str], until: float) -> list[ExpiringRow]:
    return [ExpiringRow(namespace, name, name.encode(errors="surrogatepass"), until) for name in names]


def _key(caller: Caller) -> str:
    through = (*(caller.actors or [caller.name]), *caller.clients) if caller.clients else caller.actors
    return json.dumps([caller.name, caller.identity, caller.subject, through, caller.chain_truncated])


def _with_token(caller: Caller) -> str:
    """The token is no part of the key, since a caller may have a new one every few minutes."""
    return json.dumps([*json.loads(_key(caller)), caller.token_id])


def _seen(key: str, last_seen: float, expired: float | None = None) -> LastSeen:
    name, identity, subject, actors, is_cut, *more = json.loads(key)
    token = more[0] if more else None
    return LastSeen(name, identity, subject, tuple(actors), is_cut, last_seen, expired=expired, token=token)
