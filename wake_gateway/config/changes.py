"""What an edit to wake.toml changes, and whether a running gateway can take it."""

from hashlib import sha256
from operator import attrgetter
from typing import Any

import msgspec

from wake_gateway.config.file import Config, load_config
from wake_gateway.config.toml import ConfigError, UnsetVariable

_RELOADED_LIMITS = ("agent_calls_per_second", "agent_open_calls", "max_buffer_bytes", "max_servers", "drain")
_RELOADED_NETWORK = ("public_url", "allow_hosts", "allow_browsers", "outbound_proxy")
_RELOADED = {f"gateway.{key}" for key in (*_RELOADED_LIMITS, *_RELOADED_NETWORK)}
_FIXED_TABLES = ("data_dir", "gateway", "collector", "spool", "log", "state")


def load_edited(old: Config) -> Config:
    """Loads the file again. Raises ConfigError if it is invalid, or has a change that needs a restart."""
    try:
        new = load_config(old.path, serving=True)
    except UnsetVariable as error:
        raise ConfigError(
            f"{error.use}, which was not set when the gateway started. A reload can't see your shell's variables, so "
            f"the gateway needs a restart with it set. Nothing was reloaded. {error.hint}".strip()
        ) from None
    fixed = [key for key in describe_changes(old, new) if key.startswith(_FIXED_TABLES) and key not in _RELOADED]
    if fixed:
        raise ConfigError(f"{new.path}: a change to {', '.join(fixed)} needs a restart, so nothing was reloaded")
    return new


def describe_changes(old: Config, new: Config) -> list[str]:
    """The keys that differ, and none of their values: a route's may be secret."""
    before, after = _by_key(old), _by_key(new)
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


def describe_rules(config: Config) -> Any:
    return msgspec.to_builtins({"rules": config.rules, "flow": config.flow}, enc_hook=str)


def policy_of(config: Config) -> str:
    """A digest of the settings that decide verdicts. All replicas should have the same one."""
    routes = {name: (route.kind, route.agent, route.callers, route.paths) for name, route in config.routes.items()}
    policy = (config.flow.window.seconds, config.flow.rules, config.agents, routes, config.gateway.allow_hosts)
    pinned = sorted(name for name, route in config.routes.items() if route.pin_tools)
    policies = (policy, config.rules, config.limits, config.prices, config.breakers, pinned)
    return sha256(msgspec.json.encode(policies, order="deterministic", enc_hook=attrgetter("seconds"))).hexdigest()[:16]


def _by_key(config: Config) -> dict[str, Any]:
    tables = {name: table for name, table in msgspec.structs.asdict(config).items() if name not in ("path", "data_dir")}
    tables["rules"] = {rule.id: rule for rule in config.rules}
    tables["limits"] = {limit.id: limit for limit in config.limits}
    arrays = {name: tables.pop(name) for name, table in list(tables.items()) if isinstance(table, tuple)}
    return {"data_dir": config.home, **arrays} | {
        f"{name}.{key}": value
        for name, table in tables.items()
        for key, value in (table if isinstance(table, dict) else msgspec.structs.asdict(table)).items()
    }
