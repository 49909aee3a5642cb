"""Starts stdio servers so that an agent can't do through one what its sandbox forbids in its own folder.

npx, uv, `python -m` and many others run what they find in their folder or above it, so a server whose folder an agent
can write in starts in /, with whole paths as arguments. And a server such as the filesystem one writes what the agent
tells it to, so all run under bubblewrap, with the sandbox's guards on agents' folders, and all else as it is.
"""

import os
import shutil
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.config.file import Config
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.trust import MARK, marked_above, read_list
from wake_gateway.sandbox.files import credentials, guards, policy
from wake_gateway.sandbox.files.server_code import whole
from wake_gateway.sandbox.files.view import View
from wake_gateway.sandbox.process import find_bubblewrap


def kept_from_agents(config: Config, writable: Collection[Path] = ()) -> Config:
    """The configuration to start servers by. It is the same one where no agent has had a folder to write in."""
    servers = {name: route for name, route in config.routes.items() if route.command}
    marked = (each for route in servers.values() for each in marked_above(_cwd(route, config) / MARK))
    if not (servers and (folders := sorted(filter(Path.is_dir, {*writable, *marked})))):
        return config
    wrapper = _wrapper(config, folders)
    changed = {name: _wrapped(_moved(route, config), wrapper) for name, route in servers.items()}
    return msgspec.structs.replace(config, routes=config.routes | changed)


def _cwd(route: RouteSettings, config: Config) -> Path:
    return (route.cwd or config.path.parent).resolve()


def _moved(route: RouteSettings, config: Config) -> RouteSettings:
    cwd, (program, *arguments) = _cwd(route, config), route.command
    program = str(cwd / program) if "/" in program else program
    if not marked_above(cwd / MARK):
        return msgspec.structs.replace(route, command=(program, *arguments))
    env = {name: whole(value, cwd) for name, value in route.env.items()}
    command = (program, *(whole(each, cwd) for each in arguments))
    return msgspec.structs.replace(route, command=command, env=env, cwd=Path("/"))


def _wrapped(route: RouteSettings, wrapper: list[str]) -> RouteSettings:
    """A relative entry of PATH would be taken from the gateway's folder, which may be the agent's."""
    entries = filter(os.path.isabs, (route.env.get("PATH") or os.environ.get("PATH", "")).split(":"))
    program = shutil.which(route.command[0], path=":".join(entries)) or route.command[0]
    return msgspec.structs.replace(route, command=(*wrapper, program, *route.command[1:]))


def _wrapper(config: Config, folders: list[Path]) -> list[str]:
    """Empty without bubblewrap, where no agent can be in a sandbox either."""
    try:
        bubblewrap = find_bubblewrap(folders)
    except WakeError:
        return []
    view = _view(config, folders)
    # A file that is replaced loses its mount. With this the command then differs, so the server is started again.
    files = [str(_inode(path)) for path, access in sorted(view.mounts.items()) if access != "write"]
    version = f"WAKE_VIEW_{sha256(' '.join(files).encode()).hexdigest()[:16]}"
    mounts = [{"--bind": "--bind-try", "--ro-bind": "--ro-bind-try"}.get(each, each) for each in view.arguments()]
    own = ["--ro-bind-try", str(path := config.path.resolve()), str(path)] * (view.access(path) is None)
    own += ["--tmpfs", str(home := config.home.resolve())] * (view.access(home) is None)
    return [bubblewrap, "--cap-drop", "ALL", "--unsetenv", version, "--dev-bind", "/", "/", *mounts, *own, "--"]


def _view(config: Config, folders: list[Path]) -> View:
    view, known = View(), credentials.known_secrets(config)
    for folder in folders:
        view.open(folder, "write")
    required = guards.of_config(config) + guards.of_gateway()
    for folder in folders:
        policy.narrow(view, folder, known)
        view.restrict(folder / MARK, "read")
        for path in (folder / name for name in read_list(folder)):
            view.restrict(path, "read")
            view.restrict(path.with_name(".wake"), "hidden")
    for guard in required:
        path = Path(guard.path).resolve()
        # A server may need its own file of settings, credentials and all.
        if view.mounts.get(path) == "hidden" and path.is_file() and not guard.is_secret:
            view.mounts[path] = "read"
        view.restrict(path, "hidden" if guard.is_secret else "read")
    for entry in filter(os.path.isabs, os.environ.get("PATH", "").split(":")):
        view.restrict(Path(entry), "read")
    return view


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0
