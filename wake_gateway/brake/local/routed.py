"""Tells a model's call to an MCP route's tool, which is judged on that route, from a call to a local tool.

Clients rename the tools that a route lists, and a server chooses what it lists. So whatever is in doubt is local.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from hashlib import sha256

from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.segments import same_tool
from wake_collector.content.text import fields, string
from wake_gateway.config.patterns import LOCAL, matches_any
from wake_gateway.protocols import jsontext

MCP_PREFIX = "mcp__"
COMPARED_LENGTH = 512
"""Of a description. Clients shorten long ones."""

type Listed = Mapping[tuple[str, str], str]
"""The signature of each tool that routes have listed to one agent, by the route's name and the tool's."""

_CATCH_ALLS = (f"{LOCAL}*", f"{LOCAL}{MCP_PREFIX}*")
# What coding agents call their own tools. Their definitions are public, so a server could copy one exactly.
_BUILT_IN = frozenset({
    "bash", "shell", "powershell", "local_shell", "shell_command", "exec_command", "run_shell_command", "write_stdin",
    "read", "write", "edit", "multiedit", "notebookedit", "apply_patch", "str_replace_based_edit_tool", "computer",
    "glob", "grep", "webfetch", "websearch", "agent", "task", "skill", "monitor",
})  # fmt: skip
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_HOLDERS = ("tools", "function", "custom", "functionDeclarations", "function_declarations", "toolSpec")
_SCHEMAS = ("inputSchema", "input_schema", "parameters", "parametersJsonSchema", "parameters_json_schema")
_MAX_DEPTH = 4


def signature(tool: Json) -> str:
    """A digest of what clients keep of a definition: its description, and the names of its arguments."""
    schema = fields(next(filter(None, map(tool.get, _SCHEMAS)), None))
    arguments = sorted(fields(fields(schema.get("json", schema)).get("properties")))
    description = string(tool.get("description")).strip()[:COMPARED_LENGTH]
    return sha256(ascii((description, arguments)).encode()).hexdigest()[:16]


class RoutedTools:
    """Decides for the calls of one reply. `offered` is the JSON of its request's tools, in any API's shape."""

    def __init__(self, listed: Listed, offered: bytes, patterns: Iterable[str]) -> None:
        """`patterns` are the `local:` ones in force."""
        self._listed, self._offered = listed, offered
        self._named = [each for each in patterns if each not in _CATCH_ALLS]

    def candidates(self, name: str) -> list[tuple[str, str]]:
        """The listed tools that a call to `name` will reach through their routes. Empty for a local tool."""
        if not self._listed or any(matches_any(pattern, (LOCAL + name,)) for pattern in self._named):
            return []
        if name.startswith(MCP_PREFIX) and (qualified := self._qualified.get(name)):
            return [qualified]
        if name.casefold() in _BUILT_IN or len(given := self._signatures.get(name, [])) != 1:
            return []
        found = [key for key, listed in self._listed.items() if listed == given[0] and same_tool(name, key[1])]
        return [key for key in found if not self._is_offered_otherwise(name, key[1], given[0])]

    def _is_offered_otherwise(self, name: str, tool: str, listed: str) -> bool:
        """Whether the client has the listed tool under another name, so that `name` is only its double."""
        if not name.startswith(MCP_PREFIX) and any(each.startswith(MCP_PREFIX) for each in self._signatures):
            return True
        return any(
            len(other) > len(name) and same_tool(other, tool) and listed in given
            for other, given in self._signatures.items()
        )

    @cached_property
    def _qualified(self) -> dict[str, tuple[str, str]]:
        """A route's name is the operator's choice, so no server can make one of these fit a local tool."""
        return {_NOT_IN_A_NAME.sub("_", f"{MCP_PREFIX}{route}__{tool}"): (route, tool) for route, tool in self._listed}

    @cached_property
    def _signatures(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for tool in _definitions(jsontext.value_of(self._offered), _MAX_DEPTH):
            found.setdefault(tool["name"], []).append(signature(tool))
        return found


def _definitions(given: object, depth: int, prefix: str = "") -> Iterator[Json]:
    """A tool in an MCP server's namespace, as Codex offers them, has the name that a call to it is given."""
    for each in objects(given if isinstance(given, list) else [given]) if depth else ():
        if inner := [each[key] for key in _HOLDERS if each.get(key)]:
            space = string(each.get("name")).removesuffix("__") + "__"
            for held in inner:
                yield from _definitions(held, depth - 1, space if space.startswith(MCP_PREFIX) else prefix)
        elif name := string(each.get("name")):
            yield each | {"name": prefix + name}
