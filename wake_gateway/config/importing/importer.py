"""Adds a client's servers to wake.toml, and their secrets to the data folder."""

import itertools
import os
import re
import stat
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from tomlkit.exceptions import TOMLKitError

from wake_collector.durable import create_once, replace_durably
from wake_gateway.config.file import ROUTE_NAME, SECRETS_FILE, config_from, read_secrets
from wake_gateway.config.importing.clients import Client, ClientFile, read_client_file
from wake_gateway.config.importing.routes import SERVER_KEYS, RouteDraft, Skipped
from wake_gateway.config.template import template_text
from wake_gateway.config.toml import VARIABLE, ConfigError, read_text, table_of
from wake_gateway.config.trust import marked_above, read_trusted, trust

MAX_SERVERS = 2000
_SECRETS_HEADING = "# The values of routes' variables. One that is set in the gateway's environment goes first.\n"

type Ask = Callable[[str, bool], str | None]
"""Asks the user a question, hiding the answer if told to. None when there is nobody to ask."""


class Outcome(msgspec.Struct, frozen=True):
    """What became of one server."""

    server: str
    route: str | None
    state: str
    """`added`, `replaced`, `unchanged`, `disabled` or `failed`."""
    reason: str | None = None


class Report(msgspec.Struct, frozen=True):
    """What `wake import` did. It names secrets, and holds none."""

    client: Client
    config: str
    servers: list[Outcome]
    secrets_file: str
    secrets: list[str]
    unset: list[str]
    """The variables that the routes need, and that have no value yet."""
    configuration: str
    """What the client's file should now say of the imported servers."""


class Importer:
    """Works out every change first, and writes nothing unless the new wake.toml is valid."""

    def __init__(self, source: Path, path: Path, *, replaces: bool, trusts: bool, ask: Ask) -> None:
        self._source, self._path = source.absolute(), path
        self._replaces, self._trusts, self._ask = replaces, trusts, ask
        self._text = self._old_text = read_trusted(path) if path.exists() else template_text(own_ports=True)
        if not path.exists() and os.path.lexists(home := path.with_name(".wake")) and _agents_folder(home):
            raise ConfigError(f"an agent under `wake run` may have made {home}. Remove it, or run `wake init --trust`")
        self._file: ClientFile = read_client_file(self._source, path.parent)
        if len(self._file.entries) > MAX_SERVERS:
            raise ConfigError(f"{source} lists more than {MAX_SERVERS:,} servers")
        self._config = config_from(table_of(self._text, path), path)
        if self._config.has_home and not path.exists():
            # A new file would let Wake start with none of the lost one's rules.
            raise ConfigError(f"there is a {self._config.home} but no {path}. Restore it, or run `wake init`")
        self._routes: dict[str, Any] = tomllib.loads(self._text).get("routes", {})
        self._users: dict[str, set[str]] = {}
        """The routes that use each variable."""
        for name, route in self._routes.items():
            self._note_variables(name, route)
        self._stored = read_secrets(self._config.home)
        self._secrets: dict[str, str] = {}
        self._drafts: dict[str, RouteDraft] = {}
        self._replaced: list[str] = []

    def run(self) -> Report:
        outcomes = [self._take(server, entry) for server, entry in self._file.entries.items()]
        try:
            self._replace_routes()
            config_from(tomllib.loads(self._text), self._path)
        except (tomllib.TOMLDecodeError, TOMLKitError):
            raise ConfigError(f"{self._path} has its routes in an inline table. Write each as [routes.NAME]") from None
        unset = self._find_unset()
        self._write()
        entries = {each.server: self._entry_for(each.server, each.route) for each in outcomes if each.route}
        secrets_file, configuration = self._config.home / SECRETS_FILE, self._file.text_with(entries)
        return Report(
            self._file.client, str(self._path), outcomes, str(secrets_file), sorted(self._secrets), unset, configuration
        )

    def _take(self, server: str, entry: Any) -> Outcome:
        if isinstance(entry, dict) and (entry.get("disabled") is True or entry.get("enabled") is False):
            return Outcome(server, None, "disabled")
        name = server if ROUTE_NAME.fullmatch(server) else re.sub(r"[^A-Za-z0-9_.-]+", "-", server).strip(".-")
        try:
            if (own := self._route_behind(entry)) is not None:
                return Outcome(server, own, "unchanged")
            if not name or name in self._drafts or (name != server and name in self._file.entries):
                raise Skipped("give it a name of its own, in letters, digits, - _ and .")
            draft = RouteDraft(name, entry, self._file, self._path.parent, partial(self._is_taken, name))
            state = self._place(name, draft)
        except Skipped as why:
            return Outcome(server, None, "failed", str(why))
        self._drafts[name] = draft
        self._note_variables(name, draft.table)
        self._secrets |= {key: value for key, value in draft.secrets.items() if self._stored.get(key) != value}
        return Outcome(server, name, state)

    def _route_behind(self, entry: Any) -> str | None:
        """For an entry that already leads to Wake, as those that this command prints do."""
        match entry:
            case {"url": str(url)} if url.startswith(base := f"{self._config.gateway.url}/mcp/"):
                name = url.removeprefix(base).strip("/")
            case {"command": str(program), "args": ["stdio", str(name), *_]} if Path(program).name == "wake":
                pass
            case _:
                return None
        if name not in self._routes:
            raise Skipped("it leads to Wake itself, which has no such route")
        return name

    def _place(self, name: str, draft: RouteDraft) -> str:
        if (old := self._routes.get(name)) is None:
            self._require_users_own(draft)
            added = "\n" + tomlkit.dumps({"routes": {name: {key: _inline(each) for key, each in draft.table.items()}}})
            newline = "\r\n" if "\r\n" in self._old_text else "\n"
            self._text += newline * (not self._text.endswith("\n")) + added.replace("\n", newline)
            return "added"
        is_same = all(old.get(key) == draft.table.get(key) for key in ("kind", *SERVER_KEYS))
        if is_same and all(self._stored.get(key, value) == value for key, value in draft.secrets.items()):
            if draft.secrets.keys() - self._stored.keys() or self._lacking(draft) & draft.inputs.keys():
                self._require_users_own(draft)
            return "unchanged"
        if not self._replaces or old.get("kind") != "mcp":
            advice = "Pass --replace to take this file's" if old.get("kind") == "mcp" else "Rename one of them"
            raise Skipped(f"{self._path.name} has a route of that name, with other settings or secrets. {advice}")
        self._require_users_own(draft)
        self._replaced.append(name)
        return "replaced"

    def _require_users_own(self, draft: RouteDraft) -> None:
        """The gateway would run the route's command outside the sandbox, or send its own variables to the route."""
        for path in () if self._trusts else (self._source, *draft.files):
            if folder := _agents_folder(path):
                raise Skipped(
                    f"an agent under `wake run` could write in {folder}, so it may have written {path}. Read the "
                    "file. If it is yours, pass --trust"
                )

    def _replace_routes(self) -> None:
        if not self._replaced:
            return
        document: Any = tomlkit.parse(self._text)
        routes = document["routes"]
        for name, key in itertools.product(self._replaced, SERVER_KEYS):
            if (value := self._drafts[name].table.get(key)) is None:
                routes[name].pop(key, None)
            elif self._routes[name].get(key) != value:
                routes[name][key] = _inline(value)
        self._text = tomlkit.dumps(document)

    def _is_taken(self, route: str, variable: str) -> bool:
        return bool(self._users.get(variable, set()) - {route})

    def _lacking(self, draft: RouteDraft) -> set[str]:
        needed = (name for name, default in _variables_in(draft.table) if default is None)
        return {name for name in needed if not any(name in each for each in (self._stored, self._secrets, os.environ))}

    def _note_variables(self, name: str, route: Any) -> None:
        for variable in re.findall(r"\$\{(\w+)", str(route)):
            self._users.setdefault(variable, set()).add(name)

    def _find_unset(self) -> list[str]:
        """Asks for VS Code's inputs, as VS Code would."""
        unset = set[str]()
        for draft in self._drafts.values():
            for name in sorted(self._lacking(draft) - unset):
                asked, value = draft.inputs.get(name), None
                if asked is not None:
                    question = str(asked.get("description") or asked.get("id"))
                    value = self._ask(question, asked.get("password") is not False) or asked.get("default")
                if isinstance(value, str):
                    self._secrets[name] = value
                else:
                    unset.add(name)
        return sorted(unset)

    def _write(self) -> None:
        """Secrets first, so that a crash leaves no route without its own."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if self._secrets:
            (home := self._config.home).mkdir(mode=0o755, parents=True, exist_ok=True)
            create_once(home / ".gitignore", b"*\n", 0o644)
            path = home / SECRETS_FILE
            document = tomlkit.parse(read_text(path) if path.exists() else _SECRETS_HEADING)
            document.update(self._secrets)
            replace_durably(path, tomlkit.dumps(document).encode(), 0o600)
        if self._text != self._old_text:
            # A link that leads nowhere is replaced, since an agent may have left it.
            path = self._path.resolve() if self._path.exists() else self._path
            replace_durably(path, self._text.encode(), stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o644)
            trust(self._path, self._text.encode())

    def _entry_for(self, server: str, route: str) -> dict[str, Any]:
        agent = next(iter(self._config.agents), "claude-desktop")
        wake = str(Path(sys.executable).with_name("wake"))
        bridge = [
            wake if Path(wake).exists() else "wake",
            "stdio",
            route,
            "--agent",
            agent,
            "--config",
            str(self._path),
        ]
        return self._file.entry_for(server, f"{self._config.gateway.url}/mcp/{route}", bridge)


def _agents_folder(path: Path) -> Path | None:
    """A link counts both where it lies and where it leads."""
    places = (path, path.parent.resolve() / path.name, path.resolve())
    return next((folder for place in places for folder in marked_above(place)), None)


def _variables_in(table: dict[str, Any]) -> list[tuple[str, str | None]]:
    texts = [table.get("upstream", ""), table.get("cwd", ""), *table.get("command", ())]
    texts += [*table.get("env", {}).values(), *table.get("headers", {}).values()]
    return [(found[1], found[2]) for text in texts for found in VARIABLE.finditer(text)]


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
