"""Reads a TOML file that a person wrote into typed values, with errors that name the key."""

import difflib
import os
import re
import tomllib
import types
import typing
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from wake_collector.errors import WakeError

MAX_FILE_BYTES = 8 << 20

VARIABLE = re.compile(r"\$\{([^}]{0,1024}?)(?::-((?:\$\{\w+\}|[^}]){0,8192}+))?\}")
"""`${NAME}` or `${NAME:-default}`. The default may itself use a `${NAME}`."""
_PLACE = re.compile(r"at line (\d+), column (\d+)")
_UNQUOTED = re.compile(r"\s*\[(\w+)\.([\w.-]+[/:@][\w./:@-]*)\]")
_TOML_WORDS = {"object": "a table", "array": "a list", "str": "a quoted string", "int": "a whole number"} | {
    "bool": "true or false",
    "float": "a decimal number",
}


class ConfigError(WakeError):
    """A file that a user wrote can't be used. The message names the file and the cause."""


class UnsetVariable(ConfigError):
    """A file uses a variable that this process's environment lacks. `use` says where, and `hint` offers a near name."""

    def __init__(self, use: str, hint: str) -> None:
        super().__init__(f"{use}, which is not set. {hint or 'Export it before running wake.'}")
        self.use, self.hint = use, hint


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    return text_of(read_bytes(path, limit), path)


def read_table(path: Path) -> dict[str, Any]:
    return table_of(read_text(path), path)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is larger than {limit >> 20} MiB")
    return data


def text_of(data: bytes, path: Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (see byte {error.start}): save it as UTF-8") from None


def table_of(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_lookalike(text, str(error))}") from None


def expand_variables(
    value: Any,
    source: str,
    key: str = "",
    escape: Callable[[str], str] = str,
    *,
    variables: Mapping[str, str] = os.environ,
    is_strict: bool = True,
) -> Any:
    """`value` with each `${VARIABLE}` in its strings replaced. Unless `is_strict`, an unset one stays as written."""

    def expand(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: expand(item, _join(key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [expand(item, f"{key}[{index}]") for index, item in enumerate(value)]
        return VARIABLE.sub(lambda match: replace(match, key), value) if isinstance(value, str) else value

    def replace(match: re.Match[str], key: str) -> str:
        name, default = match.groups()
        if default is not None and not variables.get(name):
            return str(expand(default, key))
        if name in variables:
            return escape(variables[name])
        if is_strict:
            raise UnsetVariable(f"{source}: {key} uses ${{{name}}}", _suggestion(name, list(variables)))
        return match[0]

    return expand(value, key)


def convert[T](table: dict[str, Any], kind: type[T], source: str, folder: Path = Path()) -> T:
    """`table` as a `kind`. Relative paths are taken from `folder`."""

    def hook(wanted: type, value: Any) -> Any:
        if wanted is Path and not isinstance(value, str):
            raise TypeError("expected a quoted path")
        return folder / in_home(value) if wanted is Path else wanted(value)

    # msgspec's own paths hide the names of tables such as [routes.crm], so each table is tried alone, deepest first.
    for key, section, values in _tables(table, kind, ""):
        known = [field.encode_name for field in msgspec.structs.fields(section)]
        for name in values.keys() - set(known):
            hint = (
                _suggestion(name, known)
                or _quoting(key, name, values[name])
                or f"The keys here are {', '.join(known)}."
            )
            raise ConfigError(f"{source}: unknown key {_join(key, name)}. {hint}")
        try:
            converted: T = msgspec.convert(values, section, dec_hook=hook)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{source}: {_explain(str(error), key, section)}") from None
    return converted


def in_home(path: str) -> Path:
    """The path with its `~` or `~user` expanded."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{path.partition('/')[0]} is the home folder of no user") from None


def _lookalike(text: str, error: str) -> str:
    """Names a non-ASCII character at the error's place, such as a curly quote, which looks right in an editor."""
    if (place := _PLACE.search(error)) is None:
        return ""
    line, column = text.split("\n")[int(place[1]) - 1].rstrip("\r"), int(place[2])
    if (header := _UNQUOTED.match(line)) and line.isascii():
        return f'. A name with such a character in it needs quotes: [{header[1]}."{header[2]}"]'
    # A string that ends in a curly quote fails only at the end of its line.
    found = line[column - 1 : column] or line.rstrip()[-1:]
    if found.isascii():
        return ""
    return f". That line has U+{ord(found):04X} {unicodedata.name(found, '')}: retype it in plain ASCII"


def _tables(value: Any, kind: Any, key: str) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        yield from _tables(value, arguments[0], key)
    elif origin is dict and isinstance(value, dict):
        for name, item in value.items():
            yield from _tables(item, arguments[1], _join(key, name))
    elif origin in (tuple, list) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _tables(item, arguments[0], f"{key}[{index}]")
    elif isinstance(kind, type) and issubclass(kind, msgspec.Struct) and isinstance(value, dict):
        for field in msgspec.structs.fields(kind):
            yield from _tables(value.get(field.encode_name), field.type, _join(key, field.encode_name))
        yield key, kind, value


def _explain(error: str, key: str, section: Any) -> str:
    problem, _, path = error.partition(" - at `$.")
    field = path.removesuffix("`")
    if problem.startswith("Invalid enum value"):
        kind = next(each.type for each in msgspec.structs.fields(section) if each.encode_name == field)
        problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {', '.join(typing.get_args(kind))}"
    problem = re.sub(r"`(\w+)(?: \| null)?`", lambda match: _TOML_WORDS.get(match[1], match[1]), problem)
    problem = problem.replace("Object missing required field", "missing key").replace("Expected", "expected")
    where = _join(key, field)
    if problem == "expected a list, got a table" and _holds_tables(section, field):
        problem += f". Write [[{where}]], with two brackets"
    return f"{where}: {problem}" if where else problem


def _holds_tables(section: Any, field: str) -> bool:
    kinds = [each.type for each in msgspec.structs.fields(section) if each.encode_name == field]
    return any(isinstance(item, msgspec.StructMeta) for kind in kinds for item in typing.get_args(kind))


def _suggestion(name: str, known: list[str]) -> str:
    return "".join(f"Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.7))


def _quoting(key: str, name: str, value: Any) -> str:
    """TOML reads [prices.gpt-4.1] as the table 1 within the table gpt-4."""
    table, _, start = key.partition(".")
    if not start or "[" in key or not isinstance(value, dict):
        return ""
    while len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
        name, value = f"{name}.{next(iter(value))}", inner
    return f'A name with a dot in it needs quotes: [{table}."{start}.{name}"]'


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key and name else key or name
