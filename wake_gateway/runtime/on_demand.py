"""Starts Wake for `wake run` if it isn't running, and stops it when the last such run has ended.

Three locks in `.wake/run/` see to that, even when a run is killed. Each run shares `runs.lock`, and a `wake up` that
was started for them stops once it can take that lock alone. It holds `up.lock` while it lives. `start.lock` lets one
run at a time look for Wake and start it.
"""

import fcntl
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from wake_collector.errors import WakeError
from wake_gateway.config.file import ROUTES_VARIABLE, Config, Settings, find_config, load_config
from wake_gateway.config.toml import convert
from wake_gateway.sandbox.providers import routes_for_keys

READY = "Wake is up"


@contextmanager
def running_wake(config_path: str | None, show: Callable[[str], None]) -> Iterator[Config]:
    config = _set_up(config_path, show)
    (config.home / "run").mkdir(mode=0o700, exist_ok=True)
    with _lock(config, "runs") as runs:
        try:
            with _lock(config, "start") as start:
                fcntl.flock(start, fcntl.LOCK_EX)
                fcntl.flock(runs, fcntl.LOCK_SH)
                if not _is_listening(config):
                    _start(config, show)
            yield config
        finally:
            # With no other run left, either this process or `wake up` gets the lock alone.
            is_last = _try(runs, fcntl.LOCK_EX) or not _try(runs, fcntl.LOCK_SH)
            fcntl.flock(runs, fcntl.LOCK_UN)
            if is_last:
                _wait_until_stopped(config)


def stop_after_last_run(config: Config) -> None:
    """Runs on a thread of `wake up`. It keeps the lock, so that a run which comes now waits and starts Wake anew."""
    fcntl.flock(os.open(config.home / "run" / "runs.lock", os.O_RDONLY), fcntl.LOCK_EX)
    os.kill(os.getpid(), signal.SIGTERM)


def _set_up(config_path: str | None, show: Callable[[str], None]) -> Config:
    path, is_named = find_config(config_path), config_path or os.environ.get("WAKE_CONFIG")
    # A misspelt path or a lost file must not start Wake with none of its rules.
    if not (path.exists() or is_named or path.with_name(".wake").exists()):
        from wake_gateway.runtime.home import create_config

        _require_no_project_above(path)
        routes = routes_for_keys(os.environ)
        convert({"routes": routes}, Settings, "a provider's base URL in the environment")
        if create_config(path, routes, own_ports=True):
            show(f"made {path}" + f", with a model route for {' and '.join(routes)}" * bool(routes))
    if not (config := load_config(path)).has_home:
        from wake_gateway.runtime.home import create_home

        create_home(config)
    return config


def _require_no_project_above(path: Path) -> None:
    """A second Wake in a project's subfolder would have none of its rules, and its halts would miss the run."""
    for folder in path.absolute().parent.parents:
        if folder != Path.home() and (above := folder / path.name).is_file():
            raise WakeError(
                f"this folder has no {path.name}, but {folder} has one. To run under its rules, add --config "
                f"{shlex.quote(os.path.relpath(above))}. For a separate Wake here, run `wake init` first"
            )


def _is_listening(config: Config) -> bool:
    address = config.gateway.control_listen.dialled()
    try:
        socket.create_connection((address.host, address.port), timeout=1).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    return True


def _start(config: Config, show: Callable[[str], None]) -> None:
    environment, routes, log = dict(os.environ), _missing_routes(config), config.home / "run" / "wake.log"
    if routes:
        environment[ROUTES_VARIABLE] = json.dumps(routes)
    with _lock(config, "up") as alive, log.open("w") as output:
        fcntl.flock(alive, fcntl.LOCK_SH)
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "wake_gateway", "up", "--for-runs", "--config", str(config.path)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[alive.fileno()],
            start_new_session=True,
        )
    while READY not in (said := log.read_text(errors="replace")):
        if process.poll() is not None:
            raise WakeError(f"Wake didn't start: {log.read_text(errors='replace').strip().removeprefix('wake: ')}")
        time.sleep(0.02)
    added = f", with a model route for {' and '.join(routes)}" * bool(routes)
    show(f"started Wake until this run ends{added}. Its output is in {log}")
    for line in said.partition(READY)[0].splitlines():
        show(line)


def _missing_routes(config: Config) -> dict[str, dict[str, Any]]:
    """For a wake.toml with no model route at all, such as one that `wake import` made."""
    if any(route.kind == "model" for route in config.routes.values()):
        return {}
    return {
        name: route
        for name, route in routes_for_keys(os.environ).items()
        if name not in config.routes and not route["upstream"].startswith(f"{config.gateway.url}/")
    }


def _wait_until_stopped(config: Config) -> None:
    """So that the log is whole when the command returns. A run that starts meanwhile keeps Wake going."""
    with _lock(config, "up") as alive, _lock(config, "runs") as runs:
        while not _try(alive, fcntl.LOCK_EX):
            time.sleep(0.05)
            has_runs = not _try(runs, fcntl.LOCK_EX) and _try(runs, fcntl.LOCK_SH)
            fcntl.flock(runs, fcntl.LOCK_UN)
            if has_runs:
                return


def _lock(config: Config, name: str) -> IO[bytes]:
    return Path(config.home / "run" / f"{name}.lock").open("ab")


def _try(lock: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
