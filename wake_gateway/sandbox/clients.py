"""Gives Claude Code and Codex their MCP routes and model settings, on their command lines."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from wake_collector.content.text import fields, items
from wake_collector.errors import WakeError
from wake_gateway.config.toml import read_table
from wake_gateway.sandbox.environment import route_of
from wake_gateway.sandbox.link import PLACEHOLDER, RouteInfo

PROVIDER_OF_CLIENT = {"claude": "anthropic", "codex": "openai", "gemini": "gemini"}

QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "DISABLE_AUTOUPDATER": "1",
}
"""For every command, since a script or the Claude Agent SDK may start Claude Code. Its calls home would be refused."""

_QUIET_CODEX = dict.fromkeys(("check_for_update_on_startup", "analytics.enabled", "features.plugins"), False)
_PATIENT_CODEX = {"mcp_optional_startup_grace_ms": 0}
"""It would begin without the tools of a server that takes a second to start. With 0 it waits for each one's timeout."""
_CODEX_TOOL_LISTS = ("enabled_tools", "disabled_tools")
_CODEX_TIMEOUTS = ("startup_timeout_sec", "tool_timeout_sec")
_CODEX_STARTUP_SECONDS = 60
"""As long as the gateway gives a stdio server to start."""
_CLAUDE_KEY_DIGITS = 20


def configured(command: Sequence[str], url: str, routes: Sequence[RouteInfo], *, is_confined: bool) -> list[str]:
    """The command line. The user's own arguments come last, so they take precedence."""
    program, *arguments = command
    servers = {each.name: f"{url}/mcp/{each.name}" for each in routes if each.kind == "mcp"}
    if Path(program).name == "claude":
        listed = {"mcpServers": {name: {"type": "http", "url": address} for name, address in servers.items()}}
        # The first option takes every argument up to the next option, so the order matters.
        return [program, "--mcp-config", json.dumps(listed), "--strict-mcp-config", *arguments]
    if Path(program).name == "codex":
        settings = _codex_servers(servers, Path.cwd()) | _QUIET_CODEX | _PATIENT_CODEX
        if route := route_of("openai", routes):
            provider = {"name": "Wake", "base_url": f"{url}/model/{route.name}", "env_key": "OPENAI_API_KEY"}
            settings |= {"model_provider": "wake"} | {f"model_providers.wake.{k}": v for k, v in provider.items()}
        if is_confined:
            # Its own sandbox needs a user namespace, which Wake's forbids.
            settings["sandbox_mode"] = "danger-full-access"
        options = [part for key, value in settings.items() for part in ("-c", f"{key}={json.dumps(value)}")]
        return [program, *options, *arguments]
    return list(command)


def _codex_servers(servers: Mapping[str, str], folder: Path) -> dict[str, object]:
    """Codex merges these with the project's entries, key by key, and stops at one with both a command and a URL."""
    own: dict[str, object] = {}
    for each in (*reversed(folder.parents), folder):
        with suppress(OSError, WakeError):
            if (path := each / ".codex" / "config.toml").is_file():
                own |= fields(read_table(path).get("mcp_servers"))
    settings: dict[str, object] = {}
    for route, url in servers.items():
        # Codex splits a key at its dots, whatever the quotes.
        name = route.replace(".", "_")
        if "command" in (entry := fields(own.get(name))):
            settings |= {f"mcp_servers.{name}.command": "false", f"mcp_servers.{name}.enabled": False}
            name = f"wake_{name}"
        given: dict[str, object] = {key: list(map(str, items(entry[key]))) for key in _CODEX_TOOL_LISTS if key in entry}
        given |= {"startup_timeout_sec": _CODEX_STARTUP_SECONDS}
        given |= {key: entry[key] for key in _CODEX_TIMEOUTS if type(entry.get(key)) in (int, float)}
        for key, value in {"url": url, "bearer_token_env_var": "WAKE_TOKEN", **given}.items():
            settings[f"mcp_servers.{name}.{key}"] = value
    return settings


def prepare_home(home: Path) -> None:
    """Spares Claude Code its first-run questions, whose check of the network fails in a sandbox."""
    approved = {"approved": [PLACEHOLDER[-_CLAUDE_KEY_DIGITS:]], "rejected": []}
    state = json.dumps({"hasCompletedOnboarding": True, "customApiKeyResponses": approved})
    # The folder is the agent's, so nothing in it is followed or replaced.
    with (
        suppress(OSError),
        os.fdopen(os.open(home / ".claude.json", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
    ):
        file.write(state)
