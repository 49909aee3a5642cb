"""How rules, halts, charters and routes say which calls they apply to.

A set of selectors is an integer with one bit for each, so that matching a hundred costs no more than matching one.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

from wake.schema.names import names_under
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.config.brake import Rule
from wake_gateway.config.patterns import LOCAL, MAX_NAME_LENGTH

CACHED_SELECTIONS = 32768

type Patterns = Sequence[str] | None

_selected_by = attrgetter(
    "caller", "route", "path", "tool", "receiver", "is_message", "continues", "incidental", "is_any_tool", "is_local"
)


class Selector(NamedTuple):
    """The calls that something applies to. A field that is None sets no condition."""

    callers: Patterns = None
    receivers: Patterns = None
    routes: Patterns = None
    tools: Patterns = None
    path_prefixes: Patterns = None
    tokens: Patterns = None

    @classmethod
    def of(cls, rule: Rule) -> Self:
        return cls(rule.callers, rule.receivers, rule.routes, rule.tools, rule.path_prefixes)


class CallNames(NamedTuple):
    """The names that a call goes by: one collection for each field of `Selector`, in the same order."""

    callers: frozenset[str] | None
    """None if the chain of actors is truncated, since the missing part could hold any name."""
    receivers: Sequence[str] = ()
    """The receiver first, then the names that it is under."""
    routes: Sequence[str] = ()
    tools: Sequence[str] | None = ()
    """None if it could be any tool."""
    paths: Sequence[str] = ()
    tokens: Sequence[str] = ()

    @property
    def is_local(self) -> bool:
        return type(self) is _LocalNames

    @staticmethod
    def of(call: Call) -> "CallNames":
        caller = call.caller
        callers = None if caller.chain_truncated else caller.under
        receivers = () if call.receiver is None else names_under(call.receiver)
        tools = () if call.tool is None else None if call.is_any_tool else (call.tool,)
        kind = _LocalNames if call.is_local else CallNames
        return kind(callers, receivers, (call.route,), tools, (call.path,), (caller.token_id or "",))


class _LocalNames(CallNames):
    """Those of a call to a local tool."""


class PatternIndex:
    """Finds which of many lists of patterns match, as a bit for each list. A list that is None matches anything."""

    def __init__(self, lists: Sequence[Patterns]) -> None:
        self.unconditional = int("0" + "".join(["1" if each is None else "0" for each in reversed(lists)]), 2)
        # Bits are stored shifted down to the first one set. Otherwise n halts would take memory in proportion to n².
        self._exact: dict[str, tuple[int, int]] = {}
        self._prefixes: dict[str, tuple[int, int]] = {}
        for position, patterns in enumerate(lists):
            for pattern in patterns or ():
                table, text = (self._prefixes, pattern[:-1]) if pattern.endswith("*") else (self._exact, pattern)
                bits, shift = table.get(text) or (0, position)
                table[text] = bits | 1 << (position - shift), shift
        self._lengths = sorted({len(prefix) for prefix in self._prefixes})

    def matching(self, values: Iterable[str]) -> int:
        """The lists that match any of `values`."""
        found = self.unconditional
        for value in values:
            if entry := self._exact.get(value):
                found |= entry[0] << entry[1]
            for length in self._lengths:
                if entry := self._prefixes.get(value[:length]):
                    found |= entry[0] << entry[1]
        return found


class SelectorIndex:
    """Finds which of many selectors match a call, as a bit for each selector."""

    def __init__(self, selectors: Sequence[Selector]) -> None:
        self._all = self.unconditional = (1 << len(selectors)) - 1
        self._fields: list[tuple[int, PatternIndex]] = []
        for field, lists in enumerate(zip(*selectors, strict=True)):
            if lists.count(None) < len(lists):
                if Selector._fields[field] == "path_prefixes":
                    lists = tuple(each and [path.removesuffix("*") + "*" for path in each] for each in lists)
                self._fields.append((field, index := PatternIndex(lists)))
                self.unconditional &= index.unconditional
        local = [[tool for tool in each.tools or () if tool.startswith(LOCAL)] for each in selectors]
        self.local_patterns = frozenset(tool for tools in local for tool in tools)
        self._local = PatternIndex(local if self.local_patterns else ())
        self._with_local = self._only_local = 0
        for position, tools in enumerate(local):
            if tools:
                self._with_local |= 1 << position
                self._only_local |= (len(tools) == len(selectors[position].tools or ())) << position

    def matching_all(self, names: CallNames) -> int:
        """The selectors whose every condition is met, as for flow rules and routes."""
        found = self._all
        for field, index in self._fields:
            if (values := names[field]) is not None:
                found &= index.matching(values)
        if names.is_local:
            return found & self._naming_local(names.tools)
        # The tools that a provider runs without naming them could be any but local ones.
        return found & ~self._only_local if names.tools is None else found

    def _naming_local(self, tools: Sequence[str] | None) -> int:
        return self._with_local if tools is None else self._local.matching(tools)

    def matching_tools(self, names: CallNames) -> int:
        """As `matching_any`, for budgets and goals, which count a local tool only if they name it."""
        return self._naming_local(names.tools) if names.is_local else self.matching_any(names)

    def matching_any(self, names: CallNames) -> int:
        """The selectors with a condition that is met, or with no condition, as for halts and charters."""
        found = self.unconditional
        for field, index in self._fields:
            found |= (self._all if (values := names[field]) is None else index.matching(values)) ^ index.unconditional
        return found


class SelectionCache[T]:
    """Keeps what `select` gives for a call, which must not depend on the call's arguments, model or ticket."""

    def __init__(self, select: Callable[[Call], T]) -> None:
        self._select = select
        self._known: dict[object, T] = {}
        self.clear = self._known.clear

    def of(self, call: Call) -> T:
        if (found := self._known.get(key := _selected_by(call))) is None:
            found = self._select(call)
            if len(self._known) >= CACHED_SELECTIONS:
                self._known.clear()
            # The caller chooses these lengths, and must not choose the size of the cache.
            if max(len(call.path), len(call.tool or "")) <= MAX_NAME_LENGTH:
                self._known[key] = found
        return found


def chosen[T](bits: int, among: Sequence[T]) -> list[T]:
    """The members of `among` whose bits are set, in order."""
    return [among[digit.start()] for digit in re.finditer("1", f"{bits:b}"[::-1])] if bits else []
