"""Reads from a stdio server's command line where it loads code from, since it runs outside the sandbox."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from wake_gateway.config.file import Config
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.sandbox.link import Guard

MAX_PATH_LENGTH = 4096

_NODE = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
_SCRIPTS = (*_NODE, ".py", ".pyz", ".sh", ".rb", ".pl", ".php", ".lua", ".go", ".jar", ".dll")
_SETTINGS = (".toml", ".yaml", ".yml", ".ini", ".conf", ".env", "requirements.txt", ".whl", ".tgz")
_DATA = (".json", ".jsonl", ".db", ".sqlite", ".sqlite3", ".csv")
_PROJECT_OPTIONS = ("--directory", "--project", "--prefix", "--from", "--with", "--with-editable", "-C", "--cwd", "cd")
_RUNNERS = re.compile(r"(python|node|deno|bun|tsx|ruby|perl|php|npx|bunx|uvx|run|[a-z]*sh)[\d.]*")
_CODE_VARIABLES = re.compile(r"PATH|(PYTHON|CLASS)PATH|NODE_(PATH|OPTIONS)|LD_.*|PYTHONHOME|(npm|NPM|UV)_.*")
_CODE_IN_HOME = ".npm .npmrc .node_modules .bun .cache/uv .config/uv .local/lib .local/share/uv .gitconfig"
_SEPARATORS = re.compile(r"""[\s=:;&|'"]+""")


def guards_of(name: str, route: RouteSettings, config: Config) -> Iterator[Guard]:
    """Where the route's server may load code from, as far as its command line and environment show."""
    if not route.command:
        return
    cwd, server = route.cwd or config.path.parent, f"the stdio server {name}"
    search_path = route.env.get("PATH") or os.environ.get("PATH", "")
    if cwd.resolve() != config.path.parent.resolve():
        yield Guard(str(cwd), f"the cwd of {server}", is_project=True)
    for entry in filter(os.path.isabs, search_path.split(":")):
        yield Guard(entry, f"on the PATH of {server}")
    program = cwd / route.command[0] if "/" in route.command[0] else shutil.which(route.command[0], path=search_path)
    if program:
        yield from _guards_of_script(Path(program).absolute(), server)
    words = [*route.command, "", *(word for each in route.command for word in _SEPARATORS.split(each) if word)]
    for before, word in pairwise(words):
        if word and len(word) < MAX_PATH_LENGTH:
            yield from _guards_of_word(before, word, cwd, server)
    # Not all of it, since most projects lie in the home folder.
    for each in _CODE_IN_HOME.split() if "HOME" in route.env else ():
        yield Guard(str(cwd / route.env["HOME"] / each), f"in $HOME of {server}")
    for variable in filter(_CODE_VARIABLES.fullmatch, route.env):
        for word in _SEPARATORS.split(route.env[variable]):
            if word.startswith(("/", ".")):
                yield Guard(str(cwd / word), f"in ${variable} of {server}")


def _guards_of_word(before: str, word: str, cwd: Path, server: str) -> Iterator[Guard]:
    path, is_run = cwd / word, _RUNNERS.fullmatch(Path(before).name) is not None
    is_path = word.startswith(("/", "./", "../")) or word == "."
    is_name = not _SEPARATORS.search(word) and not word.startswith(("-", "@"))
    if is_path and (before in _PROJECT_OPTIONS or (is_run and os.path.isdir(path))):  # noqa: PTH112
        yield Guard(str(path), f"the project of {server}", is_project=True)
    elif (is_run and is_path) or (is_name and word.endswith(_SCRIPTS)):
        yield from _guards_of_script(path, server)
    elif (is_path or is_name) and (word.endswith(_SETTINGS) or (word.endswith(".json") and "conf" in before + word)):
        yield Guard(str(path), f"a file of settings for {server}")


def _guards_of_script(script: Path, server: str) -> Iterator[Guard]:
    real, what = script.resolve(), f"where {server} loads code from"
    for path in (script, script.parent, real.parent):
        yield Guard(str(path), what)
    for folder in {script.parent.parent, *real.parents}:
        if (folder / "pyvenv.cfg").exists() or folder.name == "node_modules":
            yield Guard(str(folder), what)
    # Node looks for packages in every folder above a script.
    if real.suffix in _NODE or "node_modules" in real.parts:
        for folder in real.parents:
            yield Guard(str(folder / "node_modules"), what, is_made=True)
            yield Guard(str(folder / "package.json"), what, is_optional=True)


def whole(argument: str, cwd: Path) -> str:
    """With a relative path made whole. A bare word may be a package's name, and the agent could make such a folder."""
    option, equals, value = argument.rpartition("=") if argument.startswith("-") else ("", "", argument)
    is_name = not _SEPARATORS.search(value) and not value.startswith(("-", "@"))
    is_path = value in (".", "..") or value.startswith(("./", "../"))
    if is_path or (is_name and value.endswith((*_SCRIPTS, *_SETTINGS, *_DATA))):
        return f"{option}{equals}{os.path.normpath(cwd / value)}"
    return argument
