"""Makes `.wake/` and a first wake.toml."""

import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from wake_collector import keys
from wake_collector.durable import create_once
from wake_collector.errors import WakeError
from wake_gateway.brake.state import setup
from wake_gateway.brake.state.key import load_key
from wake_gateway.config.file import Config
from wake_gateway.config.template import template_text
from wake_gateway.config.trust import trust
from wake_gateway.identity import authority
from wake_gateway.proxy import authority as proxy_authority


def create_config(path: Path, routes: Mapping[str, Mapping[str, Any]], *, own_ports: bool = False) -> bool:
    """False if there already is one."""
    text = template_text(own_ports=own_ports)
    for name, route in routes.items():
        lines = (f"{key} = {_toml(value)}\n" for key, value in route.items())
        text += "\n[routes.{}]\n{}".format(f'"{name}"' if "." in name else name, "".join(lines))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() or not create_once(path, text.encode(), 0o644):
        return False
    if not path.with_name(".wake").exists():
        trust(path, text.encode())
    return True


def _toml(value: str | Mapping[str, str]) -> str:
    if isinstance(value, str):
        return msgspec.json.encode(value).decode()
    return f"{{ {', '.join(f'{key} = {_toml(each)}' for key, each in value.items())} }}"


def create_home(config: Config, *, with_state: bool = True) -> None:
    """Makes only what was never there. Ctrl-C waits, since a half-made folder looks like one that lost its state."""
    if not config.has_home:
        _require_no_other_home(config)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        _create_keys(config.home)
        if with_state:
            setup.create(config)
            load_key(config.home)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _require_no_other_home(config: Config) -> None:
    """A `data_dir` that misses the existing data would start Wake with new keys and no halts."""
    for other in (config.path.with_name(".wake"), config.home / ".wake"):
        if msgspec.structs.replace(config, data_dir=other).has_home:
            raise WakeError(
                f"data_dir names {config.home}, but Wake's keys, halts and log are in {other}. "
                "Move what that folder holds there, or name that folder in data_dir"
            )


def _create_keys(home: Path) -> None:
    # Others may pass through to log/ and public/. Every other folder in it is private.
    home.mkdir(mode=0o755, parents=True, exist_ok=True)
    create_once(home / ".gitignore", b"*\n", 0o644)
    authority.create(home)
    keys.create(home)
    proxy_authority.create(home)
