"""A charter's `never` key, which holds Cedar `forbid` policies."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import cedarpy

from wake.schema.names import names_under
from wake_gateway.brake.policy.selector import CallNames
from wake_gateway.config.patterns import LOCAL, check_names
from wake_gateway.identity.caller import Caller

# Cedar's parser recurses, and overflowing its stack would end the process.
MAX_BYTES = 64 << 10
MAX_DEPTH = 12
MAX_OPERATORS = 64
CACHED_ANSWERS = 1024

AGENT, TOOL = "Wake::Agent", "Wake::Tool"
_SCHEMA = """namespace Wake {
    entity Agent in [Agent];
    entity Tool;
    action "call" appliesTo { principal: Agent, resource: [Tool, Agent] };
}"""
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|//[^\n\r]*|\w+|&&|\|\||[=!<>]=|\S', re.DOTALL)
_OPERATORS = {"&&", "||", "+", "-", "*", ".", "!", "[", "if", "when", "unless"}
_UNMENTIONED = "*"
"""Stands for every name that the policies don't mention. No policy may mention it."""


class CedarPolicy:
    """A set of Cedar policies. Making one raises ValueError, with the cause, if it can't be enforced as written."""

    def __init__(self, text: str) -> None:
        _check_text(text)
        try:
            parsed = json.loads(cedarpy.policies_to_json_str(text))
        except ValueError as error:
            raise ValueError(f"never: this is not Cedar: {error}") from None
        policies = parsed["staticPolicies"]
        if parsed["templates"]:
            raise ValueError("never: a slot such as ?principal is never filled. Name the agent or tool")
        if not policies:
            raise ValueError("never: there is no policy in it")
        if any(policy["effect"] != "forbid" for policy in policies.values()):
            raise ValueError("never: only forbid is allowed, as a charter can't permit anything")
        for problem in cedarpy.validate_policies(text, _SCHEMA).errors:
            hint = f'Policies know {AGENT}, {TOOL} and Wake::Action::"call", which have no attributes'
            raise ValueError(f"never: {problem.error}. {hint}")
        mentioned = set(_entities(policies))
        for _, name in mentioned:
            check_names("never", [name])
        self._agents = frozenset(name for kind, name in mentioned if kind == AGENT)
        self.tools = frozenset(name for kind, name in mentioned if kind == TOOL)
        self._policies = cedarpy.PolicySet.from_str(text)
        self._cached = lru_cache(CACHED_ANSWERS)(self._evaluate)

    def forbids(self, caller: Caller, names: CallNames) -> str | None:
        """Why the call is forbidden, in words. Its tool or receiver is Cedar's resource."""
        if names.tools is None:
            possible = sorted(tool for tool in self.tools if tool.startswith(LOCAL) == names.is_local)
            each = (self.forbids(caller, names._replace(tools=(tool,))) for tool in (*possible, _UNMENTIONED))
            return next(filter(None, each), None)
        # Entities have no attributes, so callers and tools that no policy tells apart share one answer.
        if names.tools:
            kind, resource, known = TOOL, names.tools[0] if names.tools[0] in self.tools else _UNMENTIONED, self._agents
        elif names.receivers:
            kind, resource, known = AGENT, names.receivers[0], self._agents.union(names.receivers)
        else:
            return None
        name = caller.name if caller.name in known else _UNMENTIONED
        detail = self._cached(name, caller.under & known, kind, resource)
        if detail is None and caller.unearned:
            # An unearned name may stop a call, but must not satisfy an `unless`.
            earned = _UNMENTIONED if name in caller.unearned else name
            detail = self._cached(earned, (caller.under - caller.unearned) & known, kind, resource)
        return detail or (self._cached(name, known, kind, resource) if names.callers is None else None)

    def _evaluate(self, name: str, under: frozenset[str], kind: str, resource: str) -> str | None:
        parents = {name: under - {name}}
        if kind == AGENT and resource != name:
            # Cedar refuses a cycle, which a parent acting for its own sub-agent would make.
            parents[resource] = frozenset(names_under(resource)[1:]) - ({name} if resource in under else set())
        entities = [
            {"uid": _uid(AGENT, child), "attrs": {}, "parents": [_uid(AGENT, each) for each in above]}
            for child, above in parents.items()
        ]
        request = {
            "principal": _uid(AGENT, name),
            "action": _uid("Wake::Action", "call"),
            "resource": _uid(kind, resource),
        }
        found = cedarpy.is_authorized(request, self._policies, entities).diagnostics
        if found.errors:
            return f"a policy failed, which refuses the call: {found.errors[0]}"
        names = sorted(found.id_annotations_by_reason.get(policy) or _unnamed(policy) for policy in found.reasons)
        return f"forbidden by {', '.join(names)}" if names else None


def _unnamed(policy: str) -> str:
    """Cedar numbers the policies that have no @id from policy0, which tells a reader nothing."""
    return f"rule {int(policy.removeprefix('policy')) + 1} of its `never`"


def _uid(kind: str, name: str) -> dict[str, str]:
    return {"type": kind, "id": name}


def _check_text(text: str) -> None:
    if len(text.encode(errors="replace")) > MAX_BYTES:
        raise ValueError(f"never: it is larger than {MAX_BYTES >> 10} KiB")
    depth = operators = 0
    for token in _TOKEN.findall(text):
        if not token.isascii() and not token.startswith(('"', "//")):
            raise ValueError(f'never: this is not Cedar: {token[:40]} may stand only inside straight quotes (")')
        depth = max(0, depth + (token in ("(", "[", "{")) - (token in (")", "]", "}")))
        operators = 0 if token == ";" and not depth else operators + (token in _OPERATORS)
        if depth > MAX_DEPTH:
            raise ValueError(f"never: it is nested more than {MAX_DEPTH} deep")
        if operators > MAX_OPERATORS:
            raise ValueError(f"never: a policy has more than {MAX_OPERATORS} operators. Split it, or use `in [...]`")


def _entities(node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        if node.keys() == {"type", "id"} and node["type"] in (AGENT, TOOL):
            yield node["type"], node["id"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _entities(child)
