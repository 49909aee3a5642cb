"""Keeps an agent's files out of the stdio servers, which the gateway runs outside the sandbox."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.config.file import Config
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.trust import MARK, marked_above
from wake_gateway.sandbox.link import Guard
from wake_gateway.sandbox.process import find_bubblewrap

MAX_PATH_LENGTH = 4096

_NODE = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
_SCRIPTS = (*_NODE, ".py", ".pyz", ".sh", ".rb", ".pl", ".php", ".lua", ".go", ".jar", ".dll")
_SETTINGS = (".toml", ".yaml", ".yml", ".ini", ".conf", ".env", "requirements.txt", ".whl", ".tgz")
_DATA = (".json", ".jsonl", ".db", ".sqlite", ".sqlite3", ".csv")
_PROJECT_OPTIONS = ("--directory", "--project", "--prefix", "--from", "--with", "--with-editable", "-C", "--cwd", "cd")
_RUNNERS = re.compile(r"(python|node|deno|bun|tsx|ruby|perl|php|npx|bunx|uvx|run|[a-z]*sh)[\d.]*")
_CODE_VARIABLES = re.compile(r"PATH|HOME|(PYTHON|CLASS)PATH|NODE_(PATH|OPTIONS)|LD_.*|PYTHONHOME|(npm|NPM|UV)_.*")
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


def kept_from_agents(config: Config) -> Config:
    """The configuration to start servers by. It differs only for those whose folder an agent can write in.

    npx, uv, `python -m` and many others run what they find in their folder or above it, so such a server starts in /,
    with whole paths as arguments. One that is given Wake's own folder to work in can't reach Wake's files there.
    """
    routes = {name: _moved(route, config) if route.command else route for name, route in config.routes.items()}
    return msgspec.structs.replace(config, routes=routes)


def _moved(route: RouteSettings, config: Config) -> RouteSettings:
    cwd, own, home = (each.resolve() for each in (route.cwd or config.path.parent, config.path, config.home))
    if not (marks := marked_above(cwd / MARK)):
        return route
    program, *arguments = route.command
    command = (str(cwd / program) if "/" in program else program, *(_whole(each, cwd) for each in arguments))
    env = {name: _whole(value, cwd) for name, value in route.env.items()}
    values = (each.rpartition("=")[2] for each in (*command[1:], *env.values()))
    named = [os.path.realpath(each) for each in values if each.startswith("/")]
    if any(own.is_relative_to(each) or home.is_relative_to(each) for each in named):
        read_only = [own, *(each / name for each in marks for name in (MARK, ".git/hooks", ".git/config"))]
        mounts = [part for path in read_only for part in ("--ro-bind-try", str(path), str(path))]
        with suppress(WakeError):
            wrapper = (find_bubblewrap(), "--cap-drop", "ALL", "--dev-bind", "/", "/", *mounts, "--tmpfs", str(home))
            program = shutil.which(command[0], path=env.get("PATH")) or command[0]
            command = (*wrapper, "--", program, *command[1:])
    return msgspec.structs.replace(route, command=command, env=env, cwd=Path("/"))


def _whole(argument: str, cwd: Path) -> str:
    """Goes by spelling alone. A bare word may be a package's name, and the agent could make a folder of that name."""
    option, equals, value = argument.rpartition("=") if argument.startswith("-") else ("", "", argument)
    is_name = not _SEPARATORS.search(value) and not value.startswith(("-", "@"))
    is_path = value in (".", "..") or value.startswith(("./", "../"))
    if is_path or (is_name and value.endswith((*_SCRIPTS, *_SETTINGS, *_DATA))):
        return f"{option}{equals}{os.path.normpath(cwd / value)}"
    return argument
