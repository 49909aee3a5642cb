"""Drafts rules from the tools that servers listed and the calls that agents made.

Names and annotations are an agent's or a server's words. Only a plain name goes into a rule, and nothing else of
theirs is printed but as an escaped comment.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from wake.schema import events
from wake_collector.content.normal import is_address, ungrouped
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.indexed_events import Filter
from wake_gateway.brake.replay.calls import CallReader, NotKept
from wake_gateway.config.file import Config
from wake_gateway.config.patterns import MAX_NAMES
from wake_gateway.protocols import jsontext

MIN_CALLS = 5
"""Fewer say too little about an argument."""
MAX_ARGUMENTS = 32
MAX_DOMAINS = 3
MAX_DESTINATION_LENGTH = 2048
MAX_SKIPPED_SHOWN = 20

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:/@-]{0,127}")
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_ADDRESS = re.compile(r"[^@\s,;]+@([A-Za-z0-9.-]{1,253})")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_DESTROYS = frozenset(("delete", "destroy", "drop", "purge", "remove", "terminate", "truncate", "wipe"))
_ACTS = _DESTROYS | {"charge", "deploy", "exec", "pay", "post", "publish", "refund", "send", "transfer", "write"}
_FETCHES = frozenset(("browse", "crawl", "download", "fetch", "http", "scrape", "web"))
_AMOUNTS = frozenset(("amount", "cents", "cost", "price", "quantity", "sum", "total", "usd"))


class _Argument(msgspec.Struct):
    """What one argument of a tool has held. `shapes` has "number", "address", "addresses" or "other"."""

    calls: int = 0
    shapes: set[str] = set()
    most: float = 0
    domains: set[str] = set()
    steers: bool = False
    """Whether it has held an address or a path, which says where a call goes."""

    def add(self, value: Any) -> None:
        self.calls += 1
        listed = value if isinstance(value, list) else [value]
        addresses = [found[1] for each in listed if isinstance(each, str) and (found := _ADDRESS.fullmatch(each))]
        self.steers |= any(isinstance(each, str) and _is_destination(each) for each in listed)
        if type(value) in (int, float) and abs(value) < 1e15:
            self.shapes.add("number")
            self.most = max(self.most, value)
        elif len(addresses) == len(listed) and len(self.domains) <= MAX_DOMAINS:
            self.shapes.add("addresses" if listed is value else "address")
            self.domains.update(addresses)
        else:
            self.shapes.add("other")


class _Tool(msgspec.Struct):
    words: set[str]
    hints: dict[str, Any] = {}
    calls: int = 0
    arguments: dict[str, _Argument] = {}

    @property
    def destroys(self) -> bool:
        """A server's hint can add a tool to a rule, but can't take out one whose name says otherwise."""
        return self.hints.get("destructiveHint") is True or bool(self.words & _DESTROYS)

    @property
    def acts(self) -> bool:
        return self.destroys or self.hints.get("readOnlyHint") is False or bool(self.words & _ACTS)

    @property
    def fetches(self) -> bool:
        return bool(self.words & _FETCHES) or (self.hints.get("openWorldHint") is True and not self.acts)


class _Draft(msgspec.Struct):
    why: str
    id: str
    keys: dict[str, str | Sequence[str]]
    table: str = "rules"


def suggest_rules(index: Index, config: Config, since_ns: int | None) -> str:
    """TOML that loads as it is, alone or added to wake.toml."""
    tools = _tools_in(index, config, since_ns)
    skipped = [key for key in tools if not _PLAIN_NAME.fullmatch(key[1])]
    by_route = defaultdict[str, dict[str, _Tool]](dict)
    for route, name in sorted(tools.keys() - set(skipped)):
        by_route[route][name] = tools[route, name]
    fetched = [f"tool:{name}" for each in by_route.values() for name, tool in each.items() if tool.fetches]
    lines = ["# Drafted from the log. Edit it, and try it with `wake rules test FILE` before you use it."]
    taken = {rule.id for rule in (*config.rules, *config.flow.rules)}
    drafts = [each for route in by_route if route in config.routes for each in _drafts(route, by_route[route], fetched)]
    for draft in drafts:
        name = wanted = re.sub(r"[^A-Za-z0-9]+", "-", draft.id)[:100].strip("-")
        for number in range(2, len(taken) + 2):
            if name not in taken:
                break
            name = f"{wanted}-{number}"
        taken.add(name)
        lines += ["", f"# {draft.why}", f"[[{draft.table}]]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in {"id": name, **draft.keys}.items()]
    if not drafts:
        lines.append("# The log shows no tool that calls for a rule.")
    if skipped:
        lines += ["", f"# Left out for their unusual names ({len(skipped):,}):"]
        lines += [f"#   {route!a}: {name[:100]!a}" for route, name in skipped[:MAX_SKIPPED_SHOWN]]
    return "\n".join(lines)


def _tools_in(index: Index, config: Config, since_ns: int | None) -> dict[tuple[str, str], _Tool]:
    tools: dict[tuple[str, str], _Tool] = {}
    read_payload = index.payload_reader()
    reader = CallReader(config.routes, read_payload)

    def tool_at(route: str, name: str) -> _Tool:
        return tools.get((route, name)) or tools.setdefault((route, name), _Tool(_words(name)))

    # A listing is logged only when it changes, so the latest may be much older than the calls.
    for event in index.scan(Filter(kinds=(events.TOOL_LISTING,))):
        output = jsontext.object_at(jsontext.value_of(read_payload(event)), "output") if event.from_gateway else {}
        for listed in jsontext.objects_in(output.get("tools")):
            if isinstance(name := listed.get("name"), str):
                tool_at(event.text(events.ROUTE), name).hints = jsontext.object_at(listed, "annotations")
    for event in index.scan(Filter(kinds=(events.TOOL_CALL,), since_ns=since_ns)):
        for call in reader.calls(event)[:1]:
            tool = tool_at(call.route, call.tool or "")
            tool.calls += 1
            with suppress(NotKept):
                given = jsontext.value_of(reader.with_arguments(event, call).arguments) if tool.acts else None
                for key, value in jsontext.object_at(given).items():
                    if key in tool.arguments or (_PLAIN_KEY.fullmatch(key) and len(tool.arguments) < MAX_ARGUMENTS):
                        tool.arguments.setdefault(key, _Argument()).add(value)
    return tools


def _drafts(route: str, tools: dict[str, _Tool], fetched: Iterable[str]) -> Iterator[_Draft]:
    def selecting(names: Iterable[str]) -> dict[str, str | Sequence[str]]:
        return {"routes": [route], "tools": list(names)[:MAX_NAMES], "action": "ask"}

    if names := [name for name, tool in tools.items() if tool.destroys]:
        why = "By their names or their server's word, these destroy something."
        yield _Draft(why, f"{route}-destructive", selecting(names))
    for name, tool in tools.items():
        for key, argument in tool.arguments.items():
            if argument.calls >= MIN_CALLS and (found := _condition(key, argument)):
                why, when = found
                when = when if argument.calls == tool.calls else f"'{key}' in args && {when}"
                why = f"In {argument.calls:,} calls to {name}, {key} {why}."
                yield _Draft(why, f"{route}-{name}-{key}", selecting([name]) | {"when": when})
    acting = {name: tool for name, tool in tools.items() if tool.acts and not tool.fetches}
    by_arguments = defaultdict[tuple[str, ...] | None, list[str]](list)
    for name, tool in acting.items():
        steering = (key for key, each in tool.arguments.items() if each.steers or "id" in _words(key))
        by_arguments[tuple(sorted(steering)) or None].append(name)
    for steered_by, names in by_arguments.items() if (origins := sorted(set(fetched))[:MAX_NAMES]) else ():
        keys = selecting(names) | {"forbid_origins": origins}
        if steered_by is None:
            why = "These change something, and text from outside could have told the agent to call them."
            yield _Draft(why, f"{route}-after-outside-text", keys, "flow.rules")
        else:
            why = (
                "Text from outside could have chosen where these go. List only the tools that you trust in vouched_by."
            )
            keys |= {"arguments": steered_by, "vouched_by": ["user", f"{route}/tool:*"]}
            yield _Draft(why, f"{route}-{names[0]}-values", keys, "flow.rules")


def _is_destination(text: str) -> bool:
    return len(text) <= MAX_DESTINATION_LENGTH and (text.startswith(("/", "~/")) or is_address(ungrouped(text)))


def _condition(key: str, argument: _Argument) -> tuple[str, str] | None:
    """What the argument has always been, and the condition that it is otherwise."""
    value, domains = f"args['{key}']", sorted(argument.domains)
    if argument.shapes == {"number"} and _words(key) & _AMOUNTS:
        return f"was at most {argument.most:,}", f"{value} > {math.ceil(argument.most)}"
    if argument.shapes in ({"address"}, {"addresses"}) and 0 < len(domains) <= MAX_DOMAINS:
        pattern = "^[^@,;]+@({})$".format("|".join(domains).replace(".", "[.]"))
        test = f"{value}.matches('{pattern}')"
        test = test if "address" in argument.shapes else f"{value}.all(each, each.matches('{pattern}'))"
        return f"was always at {' or '.join(domains)}", f"!{test}"
    return None


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name[:256])}
