"""Git's settings in a sandbox, which doesn't see the operator's own."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

CONFIG_FILE, _IGNORE_FILE = "/run/wake/gitconfig", "/run/wake/gitignore"


def files(hidden: Iterable[Path]) -> dict[str, bytes]:
    """Commits keep their author, and `git add -A` passes over the hidden files, on which it would fail."""
    lines = ["[include]", "path = /etc/gitconfig", "[core]", f"excludesFile = {_IGNORE_FILE}", "[user]"]
    for key, value in _author():
        lines.append('{} = "{}"'.format(key, re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ")))
    ignored = [f"/{path}" for path in hidden]
    return {CONFIG_FILE: os.fsencode("\n".join(lines) + "\n"), _IGNORE_FILE: os.fsencode("\n".join(ignored) + "\n")}


def _author() -> list[tuple[str, str]]:
    """Only the system's Git is asked, and away from the agent's repository."""
    if not (git := shutil.which("git", path=os.defpath)):
        return []
    command = [git, "config", "--global", "--includes", "--null", "--get-regexp", r"^user\.(name|email)$"]
    said = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    return [each.removeprefix("user.").partition("\n")[::2] for each in os.fsdecode(said).split("\0") if each]
