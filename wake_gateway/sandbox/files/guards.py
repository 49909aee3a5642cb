"""Lists the files that Wake reads or runs outside the sandbox."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.config.file import Config
from wake_gateway.sandbox.files import server_code
from wake_gateway.sandbox.link import Guard, SandboxSpec

_SECRET_KEYS = ("key", "token_file", "data_dir")
_CODE_VARIABLES = (
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHONPYCACHEPREFIX",
    "OPENSSL_CONF",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)
_SECRET_VARIABLES = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "PGPASSFILE")


def of_config(config: Config) -> list[Guard]:
    guards = [Guard(str(config.path), "Wake's configuration"), Guard(str(config.home), "Wake's data", is_secret=True)]
    if "://" not in (log := config.log.location(config.home)):
        guards.append(Guard(log, "Wake's log", is_secret=True))
    if workload_api := config.identity.workload_api:
        guards.append(Guard("/" + workload_api.removeprefix("unix:").lstrip("/"), "SPIRE's socket", is_secret=True))
    for key, path in _paths_in(config, ""):
        if key != "path" and not key.endswith(".cwd"):
            guards.append(Guard(str(path), f"wake.toml's {key}", key.rpartition(".")[2] in _SECRET_KEYS))
    for name, route in config.routes.items():
        guards += server_code.guards_of(name, route, config)
    return guards


def of_python() -> list[Guard]:
    """Where this process loads code from."""
    program = Path(sys.executable)
    paths = [str(program), str(program.parent), *sys.path, *([sys.prefix] if sys.prefix != sys.base_prefix else [])]
    guards = [Guard(str(Path(each).absolute()), "where Wake's Python loads code from") for each in paths]
    for name in (*_CODE_VARIABLES, *_SECRET_VARIABLES):
        for entry in filter(None, os.environ.get(name, "").split(":")):
            guards.append(Guard(str(Path(entry).absolute()), f"named in Wake's ${name}", name in _SECRET_VARIABLES))
    return guards


def of_gateway() -> list[Guard]:
    """Call it in the gateway's process."""
    guards = [Guard(str(Path.home() / ".mitmproxy"), "mitmproxy's configuration, which can load scripts", True)]
    for option, value in pairwise(sys.argv):
        if option in ("-s", "--scripts") or value.startswith("confdir="):
            # An addon can import from its own folder.
            path = Path(value.removeprefix("confdir=")).expanduser().absolute()
            guards.append(Guard(str(path if path.is_dir() else path.parent), "where mitmproxy loads scripts from"))
    return guards + of_python()


def require_guarded(guards: Iterable[Guard], spec: SandboxSpec) -> None:
    for guard in guards if spec.is_confined else ():
        path = Path(guard.path).resolve()
        is_open = any(map(path.is_relative_to, spec.writable)) and not any(map(path.is_relative_to, spec.guarded))
        if is_open and (path.exists() or not guard.is_optional):
            raise WakeError(
                f"{guard.path} is {guard.what}, and {spec.agent} can write there from {spec.id}. Nothing was reloaded. "
                "End that run and check what is there, or move it out of the agent's folder"
            )


def _paths_in(value: object, key: str) -> Iterator[tuple[str, Path]]:
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, msgspec.Struct | dict):
        for name, each in (value if isinstance(value, dict) else msgspec.structs.asdict(value)).items():
            yield from _paths_in(each, f"{key}.{name}" if key else name)
    elif isinstance(value, tuple):
        for each in value:
            yield from _paths_in(each, key)
