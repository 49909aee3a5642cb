"""Git's settings in a sandbox, which doesn't see the operator's own."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

CONFIG_FILE, _IGNORE_FILE, _ATTRIBUTES_FILE = (f"/run/wake/git{each}" for each in ("config", "ignore", "attributes"))
_CONFIG = f"""[include]
path = /etc/gitconfig
[core]
excludesFile = {_IGNORE_FILE}
attributesFile = {_ATTRIBUTES_FILE}
[filter "wake-hidden"]
clean = git cat-file blob :%f
[user]
"""
_SPECIAL = re.compile(r"[^\w/.-]")


def files(hidden: Iterable[Path]) -> dict[str, bytes]:
    """Commits keep their author. A hidden file looks empty, so Git ignores it or, if it is tracked, sees no change."""
    patterns = ["/" + _SPECIAL.sub("?", str(path)) for path in hidden]
    author = ((key, re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ")) for key, value in _author())
    texts = {
        CONFIG_FILE: _CONFIG + "".join(f'{key} = "{value}"\n' for key, value in author),
        _IGNORE_FILE: "".join(f"{each}\n" for each in patterns),
        _ATTRIBUTES_FILE: "".join(f"{each} filter=wake-hidden\n" for each in patterns),
    }
    return {path: os.fsencode(text) for path, text in texts.items()}


def _author() -> list[tuple[str, str]]:
    """Only the system's Git is asked, and away from the agent's repository."""
    if not (git := shutil.which("git", path=os.defpath)):
        return []
    command = [git, "config", "--global", "--includes", "--null", "--get-regexp", r"^user\.(name|email)$"]
    said = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    return [each.removeprefix("user.").partition("\n")[::2] for each in os.fsdecode(said).split("\0") if each]
