"""Which sessions of which roles the halts deny, and the IAM policy that says so. It does no I/O."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from wake.aws import session_name
from wake.schema.names import names_under, names_under_any
from wake_gateway.brake.policy.directives import Halt
from wake_gateway.config.identity import AgentSettings
from wake_gateway.identity.local import AGENT_PREFIX

MAX_POLICY_CHARACTERS = 10_240
"""IAM's limit on all of a role's inline policies together."""

_HASH = "-" + "?" * 16
_DENY = {"Effect": "Deny", "Action": "*", "Resource": "*"}


class DeniedSessions(msgspec.Struct, frozen=True):
    """Some of one role's sessions: all of them, or those named for `sub_agents`."""

    is_all: bool = False
    sub_agents: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self.is_all or bool(self.sub_agents)


NONE, ALL = DeniedSessions(), DeniedSessions(is_all=True)


class RoleOwners:
    """The `aws_roles` of one configuration, by the names that a halt could give."""

    def __init__(self, agents: Mapping[str, AgentSettings]) -> None:
        self.agents_of: dict[str, list[str]] = {}
        self._whole = defaultdict[str, set[str]](set)
        self._parents: dict[str, tuple[str, tuple[str, ...]]] = {}
        for agent, settings in agents.items():
            for role in dict.fromkeys(settings.aws_roles):
                self.agents_of.setdefault(role, []).append(agent)
            if settings.aws_roles:
                aliases = (agent, AGENT_PREFIX + agent, *settings.identities)
                self._parents |= dict.fromkeys(aliases, (agent, settings.aws_roles))
                for name in names_under_any(aliases):
                    self._whole[name].update(settings.aws_roles)

    def denied_by(self, halts: Iterable[Halt]) -> dict[str, DeniedSessions]:
        """No session belongs to a token or a user, so a halt on one denies none."""
        whole, named = set[str](), defaultdict[str, set[str]](set)
        for halt in halts:
            if halt.fleet:
                return dict.fromkeys(self.agents_of, ALL)
            for name in halt.agents:
                whole.update(self._whole.get(name, ()))
                for parent in self._parents.keys() & names_under(name)[1:]:
                    agent, roles = self._parents[parent]
                    for role in roles:
                        named[role].add(agent + name.removeprefix(parent))
        some = {role: DeniedSessions(sub_agents=frozenset(names)) for role, names in named.items()}
        return some | dict.fromkeys(whole, ALL)


def statements_for(denied: DeniedSessions) -> list[Any]:
    if not denied.sub_agents:
        return [_DENY] * denied.is_all
    names = [pattern for sub_agent in sorted(denied.sub_agents) for pattern in _patterns(sub_agent)]
    # Two keys in one statement would both have to match. A session's aws:userid is its role's id, ":" and its name.
    keys = {"aws:SourceIdentity": names, "aws:userid": [f"*:{name}" for name in names]}
    return [_DENY | {"Condition": {"StringLike": {key: patterns}}} for key, patterns in keys.items()]


def document_of(statements: list[Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements}, separators=(",", ":"))


def hides_siblings(sub_agent: str) -> bool:
    """Whether its name is so long that its sessions' names may be cut where a sibling's would differ."""
    return _start_beneath(sub_agent) == _start_beneath(sub_agent + "_")


def _patterns(sub_agent: str) -> tuple[str, str]:
    """Its own session's name, and those of its instances and sub-agents, which a halt covers too."""
    return session_name(sub_agent), f"{_start_beneath(sub_agent)}*{_HASH}"


def _start_beneath(sub_agent: str) -> str:
    return session_name(f"{sub_agent}/")[: -len(_HASH)]
