"""Translates one server's entry into a route's table, with a variable in place of each secret."""

import base64
import io
import itertools
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from dotenv import dotenv_values

from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.importing.clients import Client, ClientFile, Scalar, Server
from wake_gateway.config.secrets import is_plain, is_plain_setting, split_arguments
from wake_gateway.config.toml import VARIABLE, ConfigError, convert, expand_variables, in_home, read_text

INHERITED = ("PATH", "HOME")
"""Every client gives its servers these, and programs such as npx need them."""
SERVER_KEYS = ("upstream", "headers", "command", "env", "cwd")

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_EDITOR_VARIABLE = re.compile(r"(?:config|command|workspaceFolder):.*|(?:relativeF|f)ile(?:[A-Z]\w*)?|selectedText")
_AROUND_A_SECRET = re.compile(r"(?i:bearer|basic|token) |[ /:=@,;?&-]{0,3}")
_PLAIN_PATH = re.compile(r"(?:[/._-]+(?:[a-z]{1,15}[0-9]?|[0-9]{1,4})?)*+")
_SCHEME = re.compile(r"(?i:bearer|basic|token) ")


class Skipped(Exception):
    """A server that can't be made a route. The message says why, and holds none of its values."""


class RouteDraft:
    """A route's table, and the secrets that its variables stand for. `is_taken` knows other routes' variables."""

    def __init__(self, name: str, entry: Any, file: ClientFile, folder: Path, is_taken: Callable[[str], bool]) -> None:
        self.secrets: dict[str, str] = {}
        self.inputs: dict[str, dict[str, Any]] = {}
        """Those of VS Code's inputs that it uses, by variable."""
        self.files: list[Path] = []
        """Those that it was read from, besides the client's."""
        self._name, self._file, self._folder, self._is_taken = name, file, folder, is_taken
        try:
            server = msgspec.convert(entry, Server)
            if entry.get("headersHelper") or entry.get("sandboxEnabled"):
                raise Skipped("Wake has nothing like its headersHelper or sandboxEnabled. Write its route by hand")
            if bool(server.command) == bool(server.url):
                raise Skipped("it needs either a command or a url")
            self.table: dict[str, Any] = {"kind": "mcp"} | (
                self._stdio(server) if server.command else self._http(server)
            )
            self._check()
        except (ValueError, ConfigError, msgspec.ValidationError) as error:
            raise Skipped(str(error).removeprefix(": ")) from None

    def _stdio(self, server: Server) -> dict[str, Any]:
        words = [(server.command or "").strip(), *map(_text, server.args or ())]
        if not server.args and " " in words[0] and not Path(self._sample(words[0])).is_absolute():
            # Cursor takes a whole command line here.
            words = shlex.split(words[0]) or words
        command = []
        judged = split_arguments([self._sample(word) for word in words])
        for number, (word, (start, _, is_secret)) in enumerate(zip(words, judged, strict=True)):
            start = start if word.startswith(start) else ""
            command.append(start + self._value(word.removeprefix(start), f"ARG{number}", is_secret))
        table = {"command": command, "env": self._environment(server)}
        if (given := self._value(server.cwd or ".", "CWD", False)).startswith(("${", "~")):
            return table | {"cwd": given}
        cwd = self._file.project / given
        cwd = cwd.relative_to(self._folder) if cwd.is_relative_to(self._folder) else cwd
        return table if cwd == Path() else table | {"cwd": str(cwd)}

    def _environment(self, server: Server) -> dict[str, str]:
        env = {name: f"${{{name}}}" for name in INHERITED}
        for passed in server.env_vars:
            name = passed if isinstance(passed, str) else passed.get("name", "")
            env[name] = f"${{{name}:-}}"
        given = dict(server.env or {})
        if server.env_file:
            self.files.append(path := self._file.project / in_home(self._sample(server.env_file)))
            text = read_text(path)
            for name, stored in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
                if stored is not None and name not in given:
                    env[name] = self._literal(stored, name, not is_plain_setting(name, stored))
        for name, value in given.items():
            if value is None:
                env.pop(name, None)
            else:
                env[name] = self._value(_text(value), name, not is_plain_setting(name, self._sample(_text(value))))
        return env

    def _http(self, server: Server) -> dict[str, Any]:
        url, given = (server.url or "").strip(), {**(server.headers or {}), **server.http_headers}
        if server.bearer_token:
            given["Authorization"] = f"Bearer {server.bearer_token}"
        if VARIABLE.search(url):
            upstream = self._value(url, "URL", not _is_plain_url(self._sample(url)))
        else:
            parts = urlsplit(url)
            if "@" in parts.netloc and "authorization" not in map(str.lower, given):
                login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
                given["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
            site = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            path = self._literal(parts.path[1:], "PATH", not _PLAIN_PATH.fullmatch(parts.path))
            query = "?" * bool(parts.query) + self._literal(parts.query, "QUERY", True)
            upstream = self._literal(site, "SITE", not is_plain(site)) + parts.path[:1] + path + query
        headers = {}
        for name, value in given.items():
            if value is None:
                continue
            scheme = found[0] if (found := _SCHEME.match(text := _text(value))) else ""
            headers[name] = scheme + self._value(text.removeprefix(scheme), name, True)
        headers |= {name: f"${{{variable}}}" for name, variable in server.env_http_headers.items()}
        if server.bearer_token_env_var:
            headers["Authorization"] = f"Bearer ${{{server.bearer_token_env_var}}}"
        return {"upstream": upstream, "headers": headers} if headers else {"upstream": upstream}

    def _check(self) -> None:
        table = expand_variables(self.table, "", variables=os.environ | self.secrets, is_strict=False)
        if "${" in table.get("upstream", ""):
            table["upstream"] = "https://example.org/"
        msgspec.json.encode(table)
        convert(table, RouteSettings, "")

    def _value(self, text: str, label: str, is_secret: bool) -> str:
        """A value of the client's as wake.toml must say it."""
        written, rest = "", 0
        for found in () if self._file.client is Client.CODEX else VARIABLE.finditer(text):
            name, default = found.groups()
            if (known := self._known(name)) is not None:
                own = self._literal(known, label, False)
            elif (variable := self._variable(name)) is None:
                continue
            elif default is None:
                own = f"${{{variable}}}"
            else:
                own = f"${{{variable}:-{self._value(default, label, is_secret)}}}"
            written += self._between(text[rest : found.start()], label, is_secret) + own
            rest = found.end()
        return written + (self._between if rest else self._literal)(text[rest:], label, is_secret)

    def _between(self, text: str, label: str, is_secret: bool) -> str:
        return self._literal(text, label, is_secret and not _AROUND_A_SECRET.fullmatch(text))

    def _literal(self, text: str, label: str, is_secret: bool) -> str:
        """wake.toml has no way to write `${` as it is, so such a text goes with the secrets too."""
        if not text or not (is_secret or "$" in text):
            return text
        base = "WAKE_SECRET_" + _variable_for(f"{self._name}_{label}")[:200]
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        name = next(each for each in names if not self._is_taken(each) and self.secrets.get(each, text) == text)
        self.secrets[name] = text
        return f"${{{name}}}"

    def _sample(self, text: str) -> str:
        """The text with each variable's default in its place, by which to judge all that the file itself says."""
        if self._file.client is Client.CODEX:
            return text
        return VARIABLE.sub(lambda found: self._known(found[1]) or self._stand_in(found), text)

    def _stand_in(self, found: re.Match[str]) -> str:
        return found[0] if self._variable(found[1]) is None else self._sample(found[2] or "x")

    def _known(self, name: str) -> str | None:
        """The variables that a client fills in by itself."""
        project = self._file.project
        if name in ("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"):
            return str(project)
        own = {"workspaceFolderBasename": project.name, "userHome": str(Path.home()), "pathSeparator": "/", "/": "/"}
        return own.get(name)

    def _variable(self, name: str) -> str | None:
        """None for text that only looks like a variable, such as a shell's `${name%.txt}`."""
        if name.startswith("input:"):
            variable = _variable_for(asked := name.removeprefix("input:"))
            self.inputs[variable] = self._file.inputs.get(asked, {"id": asked})
            return variable
        if self._file.client is Client.VS_CODE and _EDITOR_VARIABLE.fullmatch(name):
            raise Skipped(f"only VS Code knows the value of ${{{name}}}")
        return found[0] if (found := _NAME.fullmatch(name.removeprefix("env:"))) else None


def _text(value: Scalar) -> str:
    """As JavaScript, in which most clients are written, spells it."""
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _variable_for(words: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", words).upper()


def _is_plain_url(url: str) -> bool:
    return is_plain(url) and _PLAIN_PATH.fullmatch("/" + url.rpartition("://")[2].partition("/")[2]) is not None
