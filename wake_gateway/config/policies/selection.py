"""Checks the keys by which rules, limits and breakers say which calls they apply to."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

from wake_gateway.config.patterns import LOCAL, check_given, check_id, matches_any

type Patterns = tuple[str, ...] | None


class Selection(Protocol):
    """A table with an id and the keys of a selector."""

    @property
    def id(self) -> str: ...
    @property
    def callers(self) -> Patterns: ...
    @property
    def receivers(self) -> Patterns: ...
    @property
    def routes(self) -> Patterns: ...
    @property
    def tools(self) -> Patterns: ...
    @property
    def path_prefixes(self) -> Patterns: ...


def check_selection(kind: str, table: Selection) -> None:
    check_id(table.id)
    check_given(callers=table.callers, receivers=table.receivers, routes=table.routes, tools=table.tools)
    check_given(path_prefixes=table.path_prefixes)
    if table.tools and table.receivers:
        raise ValueError(f"tools and receivers: no call has both, so write one {kind} for each")
    for tool in table.tools or ():
        start, colon, name = tool.partition(":")
        if colon and start.strip().lower() + colon == LOCAL and (tool != LOCAL + name.strip() or not name):
            raise ValueError(f'tools: {tool!r} names no local tool. Write "{LOCAL}{name.strip() or "*"}"')
    for prefix in table.path_prefixes or ():
        if not prefix.startswith("/"):
            raise ValueError(f"path_prefixes: {prefix!r} must start with /")


def check_ids(kind: str, tables: Sequence[Selection]) -> None:
    for name, count in Counter(table.id for table in tables).items():
        if count > 1:
            raise ValueError(f"{kind}s: {count} {kind}s have the id {name!r}")


def check_routes(where: str, patterns: Collection[str], routes: Collection[str], what: str = "route") -> None:
    """Refuses a table that a misspelt route would switch off."""
    for pattern in patterns:
        if pattern and not matches_any(pattern, routes):
            raise ValueError(f"{where}: no {what} is {pattern!r}. The {what}s: {', '.join(sorted(routes)) or 'none'}")


def check_tools(kind: str, table: Selection, routes: Collection[str]) -> None:
    """Only an agent's list takes ROUTE/TOOL. With `routes` given, the slash may well be part of a tool's name."""
    for route, _, tool in (each.partition("/") for each in table.tools or () if table.routes is None):
        if tool and route in routes:
            advice = f'Write routes = ["{route}"] and tools = ["{tool}"]'
            raise ValueError(f"{kind} {table.id}: tools: a {kind} takes no ROUTE/TOOL, so it never applies. {advice}")
