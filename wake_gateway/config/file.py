"""Finds wake.toml and loads it as a Config."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from wake_gateway.config.brake import FlowSettings, Rule, StateSettings, check_rules
from wake_gateway.config.collector import CollectorSettings, LogSettings, RedactSettings, SpoolSettings
from wake_gateway.config.console import ConsoleSettings
from wake_gateway.config.gateway import GatewaySettings, RouteSettings
from wake_gateway.config.identity import AgentSettings, IdentitySettings, check_roles_agree, require_boto3
from wake_gateway.config.policies.approvals import ApprovalSettings
from wake_gateway.config.policies.breakers import BreakerSettings, check_breakers
from wake_gateway.config.policies.notify import NotifySettings
from wake_gateway.config.policies.spend import LimitSettings, PriceSettings, check_limits, check_prices
from wake_gateway.config.toml import ConfigError, convert, expand_variables, read_table, table_of
from wake_gateway.config.trust import read_trusted
from wake_gateway.config.values import Address, Section

ROUTES_VARIABLE = "WAKE_UP_ROUTES"
"""How `wake up` hands its gateway the routes that were given for one run."""
SECRETS_FILE = "secrets.toml"
UNKNOWN_UPSTREAM = "https://unknown.invalid/"
"""What a command that serves no route takes for an upstream whose variable it lacks."""

_SERVED_KEYS = ("upstream", "headers", "proxy", "command", "env", "cwd")
ROUTE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")


class Settings(Section, frozen=True):
    """All the tables of wake.toml."""

    data_dir: Path | None = None
    gateway: GatewaySettings = GatewaySettings()
    collector: CollectorSettings = CollectorSettings()
    spool: SpoolSettings = SpoolSettings()
    log: LogSettings = LogSettings()
    console: ConsoleSettings = ConsoleSettings()
    redact: RedactSettings = RedactSettings()
    identity: IdentitySettings = IdentitySettings()
    agents: dict[str, AgentSettings] = {}  # noqa: RUF012 (msgspec copies it)
    routes: dict[str, RouteSettings] = {}  # noqa: RUF012
    rules: tuple[Rule, ...] = ()
    approvals: ApprovalSettings = ApprovalSettings()
    flow: FlowSettings = FlowSettings()
    state: StateSettings = StateSettings()
    breakers: tuple[BreakerSettings, ...] = ()
    notify: tuple[NotifySettings, ...] = ()
    limits: tuple[LimitSettings, ...] = ()
    prices: dict[str, PriceSettings] = {}  # noqa: RUF012

    def listeners(self) -> dict[str, Address]:
        """Every address that Wake listens on, by its key."""
        tables = {"gateway": self.gateway, "collector": self.collector}
        return {
            f"{name}.{key}": value
            for name, table in tables.items()
            for key, value in msgspec.structs.asdict(table).items()
            if isinstance(value, Address)
        }

    def __post_init__(self) -> None:
        taken: dict[Address, str] = {}
        for key, address in self.listeners().items():
            if taken.setdefault(address, key) != key:
                raise ValueError(f"{taken[address]} and {key} are both {address}: give each a port of its own")
        self.flow.check_routes(self.routes)
        check_rules(self.rules, self.flow, self.routes)
        check_prices(self.prices)
        check_limits(self.limits, self.routes, [name for name, route in self.routes.items() if route.kind == "model"])
        check_breakers(self.breakers, self.routes)
        check_roles_agree(self.agents)
        for name in self.routes:
            if not ROUTE_NAME.fullmatch(name):
                raise ValueError(f"routes: {name!r} goes in a URL, so it may hold only letters, digits, - _ and .")


class Config(Settings, frozen=True, kw_only=True):
    """The settings, with the path of the file that they came from."""

    path: Path

    @property
    def home(self) -> Path:
        return self.data_dir or self.path.parent / ".wake"

    @property
    def has_home(self) -> bool:
        """Whether the data folder has been set up. An empty one, such as a new volume, has not."""
        return any((self.home / name).exists() for name in ("keys", "public", "state", "state.made", "log"))


def find_config(given: str | Path | None = None) -> Path:
    return Path(given or os.environ.get("WAKE_CONFIG") or "wake.toml").expanduser().absolute()


def load_config(given: str | Path | None = None, *, serving: bool = False) -> Config:
    """Routes' variables must be set only with `serving`, so that halting an agent never needs an API key."""
    path = find_config(given)
    if not path.exists():
        raise ConfigError(f"there is no {path}. Run `wake init` to make one, or name another with --config")
    return config_from(table_of(read_trusted(path), path), path, serving=serving)


def config_from(table: dict[str, Any], path: Path, *, serving: bool = False) -> Config:
    """Takes `table` apart as it reads it."""
    routes = table.pop("routes", {})
    if serving and isinstance(routes, dict):
        for name, given in json.loads(os.environ.get(ROUTES_VARIABLE, "{}")).items():
            routes[name] = routes.get(name, {}) | given
    if not serving and isinstance(gateway := table.get("gateway"), dict) and "${" in str(gateway.get("outbound_proxy")):
        # It may hold a password, and the only other command that needs it is `wake collector`.
        with suppress(ConfigError):
            gateway["outbound_proxy"] = expand_variables(gateway.pop("outbound_proxy"), str(path))
    if not serving and "${" in str(table.get("notify")):
        # Only the gateway sends notices, so only it needs their secrets.
        del table["notify"]
    if isinstance(collector := table.get("collector"), dict):
        # The collector reads these for itself.
        collector.pop("forward_headers", None)
    # Whoever opens the state expands its URL, so a collector's machine need not have the password.
    url = state.pop("url", None) if isinstance(state := table.get("state"), dict) else None
    table = expand_variables(table, str(path))
    if url is not None:
        table["state"]["url"] = url
    home = path.parent / Path(str(table.get("data_dir", ".wake"))).expanduser()
    table["routes"] = _expand_routes(routes, path, home, serving) if isinstance(routes, dict) else routes
    settings = convert(table, Settings, str(path), path.parent)
    if serving:
        require_boto3(settings.agents, path)
    return Config(path=path, **msgspec.structs.asdict(settings))


def read_secrets(home: Path) -> dict[str, str]:
    """The values that routes' variables have where the environment gives none."""
    if not (path := home / SECRETS_FILE).exists():
        return {}
    secrets = read_table(path)
    for name, value in secrets.items():
        if not isinstance(value, str):
            raise ConfigError(f"{path}: {name}: expected a quoted string")
    return secrets


def _expand_routes(routes: dict[str, Any], path: Path, home: Path, serving: bool) -> dict[str, Any]:
    variables = dict(os.environ)
    with suppress(*() if serving else (ConfigError, OSError)):
        variables = read_secrets(home) | variables
    expand = partial(expand_variables, source=str(path), variables=variables)
    expanded = {}
    for name, route in routes.items():
        optional: dict[str, Any] = {}
        if isinstance(route, dict) and "command" in route:
            route.setdefault("cwd", ".")
        if isinstance(route, dict) and not serving:
            optional = {key: route.pop(key) for key in _SERVED_KEYS if key in route}
            optional = expand({key: optional[key] for key in optional.keys() - {"headers", "proxy"}}, is_strict=False)
            if "${" in str(optional.get("upstream")):
                optional["upstream"] = UNKNOWN_UPSTREAM
        route = expand(route, key=f"routes.{name}")
        expanded[name] = route | optional if optional else route
    return expanded
