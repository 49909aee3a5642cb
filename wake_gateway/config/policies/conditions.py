"""A rule's `when`: an expression in CEL, checked and compiled when the file is loaded."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

MAX_LENGTH = 16_384
MAX_REASON_LENGTH = 200
MAX_STEPS = 10_000
"""The CEL library's own limit on the loop steps of one evaluation."""
MAX_RESCANNED_BYTES = 100_000_000
"""For a loop that reads the arguments again in each step: their size times the number of steps."""
MAX_SEARCHED_BYTES = 128 << 10
"""For a search of one argument in another, which can take the product of their lengths."""

VARIABLES = ("args", "tool", "route", "caller", "under", "origins", "model")
TOO_COSTLY = "it is too costly on arguments this large"

_UNREADABLE = "the arguments hold a value that it can't read"
_STRING = r"""[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"]*"|'[^']*')|(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?P=quote)"""
_TOKEN = re.compile(rf"//[^\n]*|{_STRING}|\w+|\S", re.DOTALL)
_LOOPS = {"all", "exists", "exists_one", "map", "filter"}
_SEARCHES = {"contains", "indexOf", "lastIndexOf", "split"}
# Given an agent's text, these could be made to fill the memory.
_LITERALS_ONLY = {"matches", "replace", "join"}
_OPTIONAL_KEY = re.compile(r"""has\s*\([^()]*\.(\w+)\s*\)|\.\?(\w+)|\[\?\s*["']([^"']+)|["']([^"']+)["']\s*in\b""")
_PLACE = re.compile(r"<input>:(\d+):(\d+): (.*)")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$| \(in container ''\)")
_OVERLOAD = re.compile(r"No matching overloads found : (?:\((\w+)\)\.)?([^(]+)\((.*)\)")
_WRONG_TYPE = ("No matching overloads", "Applying SELECT", "Invalid container type")
_TYPE_WORDS = {"int64": "int", "uint64": "uint", "null_type": "null"}
# What people write who know Python or SQL, and how CEL spells it.
_SPELLINGS = {"and": "&&", "or": "||", "not": "!(...)", "=": "==", "True": "true", "False": "false", "None": "null"}


class Undecided(Exception):
    """An expression gave neither true nor false. The text says why."""


class Condition:
    """A compiled expression. Making one raises ValueError, with the cause and its place, if it can't be enforced."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"when: it is longer than {MAX_LENGTH:,} characters")
        try:
            self._program = _environment().compile(text)
        except RuntimeError as error:
            raise ValueError(_compile_error(str(error), text)) from None
        if (kind := self._program.return_type().name()) not in ("BOOL", "DYN"):
            raise ValueError(f"when: it must be true or false, but its type is {kind.lower()}. Compare it to something")
        tokens = [found[0] for found in _TOKEN.finditer(text) if not found[0].startswith("//")]
        self.reads = frozenset(
            token for before, token in zip(["", *tokens], tokens, strict=False) if before not in (".", "?")
        ).intersection(VARIABLES)
        self.optional_keys = frozenset("".join(groups) for groups in _OPTIONAL_KEY.findall(text))
        """The keys whose absence it tolerates, so that a respelt one would go unnoticed."""
        self.members = _members_read(tokens)
        """The members of `args` that it reads, or None if it may read any."""
        self._rescans = self._searches = False
        self._inspect(tokens)
        self.may_be_costly = self._rescans or self._searches

    def holds(self, variables: Mapping[str, Any]) -> bool:
        """Raises Undecided."""
        try:
            result = self._program.eval(None, variables)
            value = result.value()
        except (RuntimeError, ValueError) as error:
            is_costly = "budget exceeded" in str(error)
            raise Undecided(TOO_COSTLY if is_costly else _UNREADABLE) from None
        if value is True or value is False:
            return value
        # The library returns an error as a value.
        if (kind := result.type().name()) == "ERROR":
            raise Undecided(_plain(value)[:MAX_REASON_LENGTH])
        raise Undecided(f"it gave a value of type {kind.lower()}, not true or false")

    def check_cost(self, arguments: bytes) -> None:
        """Raises Undecided for work that grows faster than the arguments. The library counts only loop steps."""
        size = len(arguments)
        if self._searches and size > MAX_SEARCHED_BYTES:
            raise Undecided(TOO_COSTLY)
        if self._rescans and size * min(arguments.count(b",") + 1, MAX_STEPS) > MAX_RESCANNED_BYTES:
            raise Undecided(TOO_COSTLY)

    def _inspect(self, tokens: list[str]) -> None:
        brackets: list[str | None] = []  # For each open bracket, its loop's variable.
        for place, token in enumerate(tokens):
            if token == "(":
                function = tokens[place - 1] if place else ""
                brackets.append(tokens[place + 1] if function in _LOOPS else None)
                if function in _LITERALS_ONLY or function in _SEARCHES:
                    self._inspect_call(function, tokens[place + 1 : tokens.index(")", place)])
            elif token == ")":
                brackets.pop()
            elif (loops := [each for each in brackets if each]) and token in ("args", *loops[:-1]):
                self._rescans = True

    def _inspect_call(self, function: str, given: list[str]) -> None:
        if not all(each == "," or each.isdigit() or each.endswith(("'", '"')) for each in given):
            if function in _LITERALS_ONLY:
                raise ValueError(f'when: {function} takes only quoted text, as in x.{function}("...")')
            self._searches = True
        elif function == "matches" and len(given) == 1:
            result = _environment().compile(f'"".matches({given[0]})').eval().value()
            if isinstance(result, str):
                raise ValueError(f"when: matches({given[0]}): {_STATUS.sub('', result)}")


def whole_text(text: str) -> object:
    """The library reads a `str` only up to its first NUL, and this to its end."""
    from google.protobuf.wrappers_pb2 import StringValue

    try:
        return StringValue(value=text)
    except ValueError:
        raise Undecided(_UNREADABLE) from None


def _members_read(tokens: list[str]) -> frozenset[str] | None:
    members = set()
    for place in (place for place, token in enumerate(tokens) if token == "args"):
        dot, name, after, *_ = [token for token in tokens[place + 1 : place + 5] if token != "?"] + [""] * 3
        if dot != "." or not name.isidentifier() or after == "(":
            return None
        members.add(name)
    return frozenset(members)


condition_for = lru_cache(4096)(Condition)


@cache
def _environment() -> Any:
    # Only a file with a `when` pays for loading the library.
    from cel_expr_python import cel  # type: ignore[import-untyped]
    from cel_expr_python.ext import ext_optional, ext_strings  # type: ignore[import-untyped]

    names = cel.Type.List(cel.Type.STRING)
    types = dict.fromkeys(VARIABLES, cel.Type.STRING) | {"args": cel.Type.DYN, "under": names, "origins": names}
    return cel.NewEnv(variables=types, extensions=[ext_strings.ExtStrings(), ext_optional.ExtOptional()])


def _plain(error: str) -> str:
    """Why an evaluation failed. A model or an approver reads it, and neither knows the library's terms."""
    error = _STATUS.sub("", error)
    if (found := _OVERLOAD.fullmatch(error)) is None:
        return "a value has the wrong type" if error.startswith(_WRONG_TYPE) else error
    types = " and ".join(_TYPE_WORDS.get(each, each) for each in (found[1], *found[3].split(", ")) if each)
    return f"a value has the wrong type: {found[2].strip('_@')} can't take {types}"


def _compile_error(error: str, text: str) -> str:
    if (found := _PLACE.search(error)) is None:
        return f"when: {_STATUS.sub('', error)}"
    rest = text.split("\n", int(found[1]) - 1)[-1][int(found[2]) - 1 :]
    return f"when: line {found[1]}, column {found[2]}: {_STATUS.sub('', found[3])}{_hint(found[3], rest)}"


def _hint(problem: str, rest: str) -> str:
    """`rest` is the expression from the problem's place on."""
    if (word := re.match(r"\w+|=+", rest)) and word[0] in _SPELLINGS:
        return f". CEL writes {_SPELLINGS[word[0]]} for {word[0]}"
    if "undeclared reference" not in problem:
        return ""
    if rest.startswith("("):
        return ". CEL has no such function. It has startsWith, endsWith, contains, matches and size, among others"
    return f". The variables are {', '.join(VARIABLES)}"
