"""The files in which Claude Code, Claude Desktop, Cursor, VS Code and Codex list their MCP servers."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec
import pyjson5
import tomlkit

from wake_gateway.config.toml import ConfigError, read_table, read_text

MAX_FILE_BYTES = 64 << 20
"""Claude Code keeps much else in ~/.claude.json."""
MAX_DEPTH = 100
_OFFSET = re.compile(r" near (\d+)")
_BYTES, _CHARACTER = re.compile(r"\bb'(.*?)'"), re.compile(r"U\+([0-9A-Fa-f]{4,5})\b")
_CLIENT_FOLDERS = (".vscode", ".cursor", ".codex")
_PIPE_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
"""Where a file seems to lie when it is /dev/stdin, or a shell's `<(command)`."""
_OAUTH_KEYS = frozenset(("oauth", "auth", "scopes", "oauth_resource"))

type Scalar = str | int | float | bool


class Client(StrEnum):
    """A program whose file can be imported."""

    CLAUDE_CODE = "Claude Code"
    CLAUDE_DESKTOP = "Claude Desktop"
    CURSOR = "Cursor"
    VS_CODE = "VS Code"
    CODEX = "Codex"


class Server(msgspec.Struct, frozen=True):
    """The keys of a server's entry that say how to reach it, in any of the clients. The rest stay with the client."""

    type: str | None = None
    command: str | None = None
    args: list[Scalar] | None = None
    env: dict[str, Scalar | None] | None = None
    env_file: str | None = msgspec.field(name="envFile", default=None)
    env_vars: list[str | dict[str, str]] = []
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, Scalar | None] | None = None
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token: str | None = None
    bearer_token_env_var: str | None = None


_SERVER_KEYS = frozenset(Server.__struct_encode_fields__)


class ClientFile(msgspec.Struct, frozen=True):
    """A client's servers by name, each as it was written."""

    client: Client
    place: tuple[str, ...]
    """The keys that lead to the servers."""
    entries: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    """VS Code's, by id."""
    project: Path
    """The folder in which the client would run its servers."""

    def entry_for(self, name: str, url: str, bridge: list[str]) -> dict[str, Any]:
        """The server's entry once it is behind Wake. `bridge` is the command for a client that speaks only stdio."""
        entry = self.entries[name]
        kept = {key: value for key, value in entry.items() if key not in _SERVER_KEYS and key != "dev"}
        if self.client is Client.CLAUDE_DESKTOP:
            return {"command": bridge[0], "args": bridge[1:], **kept}
        if self.client is Client.CODEX:
            return {"url": url, "bearer_token_env_var": "WAKE_TOKEN", **kept}
        # A client that signs in to the server by OAuth needs Authorization for itself.
        header = "Proxy-Authorization" if _OAUTH_KEYS & kept.keys() else "Authorization"
        token = "${WAKE_TOKEN}" if self.client is Client.CLAUDE_CODE else "${env:WAKE_TOKEN}"
        kind = "sse" if entry.get("type") == "sse" else "http"
        return {"type": kind, "url": url, "headers": {header: f"Bearer {token}"}, **kept}

    def text_with(self, entries: dict[str, Any]) -> str:
        """That part of the client's file which lists these servers."""
        for key in reversed(self.place):
            entries = {key: entries}
        return tomlkit.dumps(entries).rstrip() if self.client is Client.CODEX else json.dumps(entries, indent=2)


def read_client_file(path: Path, folder: Path) -> ClientFile:
    """`folder` is that of wake.toml, which stands for the project when the file is a user's own."""
    top = read_table(path) if path.suffix.lower() == ".toml" else _read_json(path)
    top = top if isinstance(top, dict) else {}
    places = [("mcp_servers",), ("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp.servers",)]
    places += [("settings", "mcp", "servers"), ("projects", str(folder), "mcpServers")]
    if not (found := [place for place in places if _table_at(top, place)]):
        raise ConfigError(f"{path} lists no MCP servers: it has none under mcpServers, servers or mcp_servers")
    entries = {name: entry for place in found for name, entry in _table_at(top, place).items()}
    inputs = _table_at(top, found[0][:-1]).get("inputs") or top.get("mcp.inputs")
    listed = [each for each in inputs if isinstance(each, dict)] if isinstance(inputs, list) else []
    client = _client_of(path, found[0])
    project = path.parent.parent if path.parent.name in _CLIENT_FOLDERS else path.parent
    if project in (Path.home(), *_PIPE_FOLDERS) or client is Client.CLAUDE_DESKTOP or path.parent.name == "User":
        project = folder
    return ClientFile(client, found[-1], entries, {str(each.get("id")): each for each in listed}, project)


def _read_json(path: Path) -> Any:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return pyjson5.decode(text, MAX_DEPTH)
    except pyjson5.Json5DecoderException as error:
        problem = _OFFSET.sub(lambda at: f" on line {text.count('\n', 0, int(at[1])) + 1}", str(error.message))
        problem = _CHARACTER.sub(lambda code: repr(chr(int(code[1], 16))), _BYTES.sub(r"\1", problem))
        problem = problem[:1].lower() + problem[1:].replace("JSON5Value", "a value")
        raise ConfigError(f"{path} is not valid JSON: {problem}") from None


def _table_at(value: Any, place: tuple[str, ...]) -> dict[str, Any]:
    for key in place:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _client_of(path: Path, place: tuple[str, ...]) -> Client:
    if place[-1] != "mcpServers":
        return Client.CODEX if place == ("mcp_servers",) else Client.VS_CODE
    if "claude_desktop" in path.name:
        return Client.CLAUDE_DESKTOP
    return Client.CURSOR if path.parent.name == ".cursor" else Client.CLAUDE_CODE
