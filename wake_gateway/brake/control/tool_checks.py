"""Checks the tools that flow rules and charters name against those that servers have listed."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from wake_gateway.brake.brake import Brake
from wake_gateway.brake.policy.cedar import CedarPolicy
from wake_gateway.brake.policy.directives import Charter
from wake_gateway.brake.policy.selector import PatternIndex
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.tracking.tools import ANY_TOOL
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.patterns import matches_any

MAX_WARNINGS = 20
NEAR = 0.75
"""How alike two names must be, from 0 to 1, for one to be offered in place of the other."""


class _Mention(NamedTuple):
    """A tool's name or pattern in a rule, and the routes on which it is meant."""

    where: str
    tool: str
    routes: tuple[str, ...] | None = None
    is_origin: bool = False


async def unlisted_in_rules(brake: Brake) -> list[str]:
    """Only warns, since a server may have a tool that it hasn't listed yet."""
    rules = brake.replica.snapshot.rules.written
    mentions = [_Mention(rule.title, tool, rule.routes) for rule in rules for tool in rule.tools or ()]
    for limit in brake.meter.written:
        mentions += [_Mention(f"limit {limit.id}", tool, limit.routes) for tool in limit.tools or ()]
    for rule in brake.replica.snapshot.flow.rules:
        where = rule.title
        for origin in (*rule.forbid_origins, *(rule.allow_origins or ()), *rule.vouchers):
            route, is_tool, tool = origin.partition("tool:")
            if is_tool and ":" not in route:
                mentions.append(_Mention(where, tool, (route.removesuffix("/"),) if route else None, is_origin=True))
    has_model_route = any(route.kind == "model" for route in brake.config.routes.values())
    return brake.config.flow.notes(has_model_route) + await _warnings(brake, mentions)


async def unlisted_in_charter(brake: Brake, charter: Charter) -> list[str]:
    def mentions() -> Iterator[_Mention]:
        if charter.never:
            yield from (_Mention("never", tool) for tool in sorted(CedarPolicy(charter.never).tools))
        for where, tables in (("budget", charter.budget), ("done", charter.done)):
            yield from (_Mention(where, tool) for table in tables for tool in table.tools or ())

    return await _warnings(brake, mentions())


async def _warnings(brake: Brake, mentions: Iterable[_Mention]) -> list[str]:
    def check() -> list[str]:
        warnings = filter(None, (_warning(mention, listed, brake.tools.routes) for mention in dict.fromkeys(mentions)))
        return list(islice(warnings, MAX_WARNINGS))

    try:
        listed = await brake.tools.by_route()
        return await brake.store.run_background(check) if listed else []
    except StateError:
        return []


def _warning(mention: _Mention, listed: Mapping[str, set[str]], routes: Mapping[str, RouteSettings]) -> str | None:
    tool, meant = mention.tool, PatternIndex([mention.routes])
    listings = [names for route, names in listed.items() if meant.matching([route])]
    # The gateway has names of its own for calls that are to no listed tool: a route's, or `http:HOST`.
    if not listings or ":" in tool or tool == "*" or tool in routes:
        return None
    if any(ANY_TOOL in names or matches_any(tool, names) for names in listings):
        return None
    near = _nearest(tool, set().union(*listings))
    # Many origins are in no listing, such as a provider's web search.
    if mention.is_origin and not near:
        return None
    warning = f"{mention.where}: no listing has the tool {tool}." + (f" Did you mean {near}?" if near else "")
    silent = [name for name, route in routes.items() if route.kind == "mcp" and name not in listed]
    if unlisted := [name for name in silent if meant.matching([name])]:
        warning += f" No listing has been seen from {', '.join(unlisted[:MAX_WARNINGS])}."
    return warning


def _nearest(pattern: str, names: set[str]) -> str | None:
    text = pattern.removesuffix("*")
    length = None if text == pattern else len(text)
    # A server chooses these names, and an operator reads them.
    candidates = {name[:length].casefold(): name for name in sorted(names) if name.isprintable()}
    return next((candidates[each] for each in difflib.get_close_matches(text.casefold(), candidates, 1, NEAR)), None)
