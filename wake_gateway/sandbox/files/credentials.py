"""Finds the files in an agent's folder that have a credential written in them."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from wake_collector.errors import WakeError
from wake_collector.redaction.redactor import redact_credentials
from wake_gateway.config.file import Config, read_secrets
from wake_gateway.config.toml import read_table
from wake_gateway.sandbox.providers import PROVIDERS

MAX_CHECKED_BYTES = 1 << 20
MIN_SECRET_LENGTH = 8
SUBFOLDER_DEPTH = 2
"""Enough for `apps/web/.env`. Walking a whole project would delay each start."""

_SETTINGS = """.mcp.json .cursor/mcp.json .vscode/mcp.json .claude/settings.json .claude/settings.local.json
    .codex/config.toml"""
_IN_SUBFOLDERS = ".env .env.local .env.development .env.production .envrc .mcp.json"
_SAMPLES = (".example", ".sample", ".template", ".dist")
_WITH_VARIABLE = re.compile(rb'"(?:\w+ )?\$\{[\w:]+\}"')


def known_secrets(config: Config) -> list[bytes]:
    """The providers' keys in this process's environment, and what `wake import` took from clients' files."""
    values = [os.environ.get(name, "") for provider in PROVIDERS.values() for name in provider.keys]
    with suppress(OSError, WakeError):
        values += read_secrets(config.home).values()
    return [os.fsencode(each) for each in values if len(each) >= MIN_SECRET_LENGTH]


def files_with_secrets(folder: Path, known: Collection[bytes]) -> Iterator[Path]:
    """It looks only where credentials are commonly kept."""
    below = (each / name for each in subfolders(folder) for name in _IN_SUBFOLDERS.split())
    for path in (*(folder / name for name in _SETTINGS.split()), *sorted(folder.glob(".env*")), *below):
        if path.suffix not in _SAMPLES and holds_secret(path, known):
            yield path


def subfolders(folder: Path, depth: int = SUBFOLDER_DEPTH) -> Iterator[Path]:
    """Those that may be projects of their own. No link is followed."""
    names = []
    with suppress(OSError):
        # A folder with two links has no subfolder, which spares listing one that is full of data.
        if depth and folder.stat().st_nlink != 2:
            with os.scandir(folder) as entries:
                names = sorted(each.name for each in entries if each.is_dir(follow_symlinks=False))
    for name in names:
        if not name.startswith(".") and name != "node_modules":
            yield folder / name
            yield from subfolders(folder / name, depth - 1)


def holds_secret(path: Path, known: Collection[bytes] = ()) -> bool:
    """Whether a file of settings has a credential written in it, rather than the name of a variable."""
    with suppress(OSError, WakeError):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            text = _WITH_VARIABLE.sub(b'""', file.read(MAX_CHECKED_BYTES))
        if any(each in text for each in known) or redact_credentials(text).kinds:
            return True
        return path.suffix == ".toml" and _has_literal_header(read_table(path))
    return False


def _has_literal_header(table: dict[str, object], is_headers: bool = False) -> bool:
    return any(
        _has_literal_header(value, key.endswith("headers")) if isinstance(value, dict) else "${" not in str(value)
        for key, value in table.items()
        if is_headers or isinstance(value, dict)
    )
