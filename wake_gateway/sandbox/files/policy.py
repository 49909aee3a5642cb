"""Decides what a sandbox sees by default, and what stays out of reach in the folders that it shares."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from wake_collector.errors import WakeError
from wake_gateway.sandbox.files import credentials, toolchains
from wake_gateway.sandbox.files.view import View

CLIENT_FOLDERS = (".claude", ".codex")
"""A project's settings for these clients can name commands, which would run when the client is next started outside."""

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /etc /opt /nix/store /sys/devices/system/cpu"
_PRIVATE = "/proc /dev /tmp /var/tmp /run"
_CREDENTIALS = """.ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .npmrc .pypirc .pgpass .claude
    .claude.json .codex .gemini .config/gcloud .config/gh .cargo/credentials.toml .local/share/keyrings"""
_RUN_LATER = (*CLIENT_FOLDERS, ".mcp.json", ".cursor", ".vscode", ".gemini", ".envrc", ".git/hooks", ".git/config")


def chosen_view(folder: Path, read: Sequence[Path], write: Sequence[Path]) -> View:
    """The system's folders, and those that the operator chose."""
    if folder in (Path("/"), Path.home().resolve()):
        raise WakeError(f"the agent would get all of {folder}, credentials included. Start it in a project's folder")
    view = View()
    view.mounts |= dict.fromkeys((Path(each).resolve() for each in _PRIVATE.split()), "private")
    for each in _SYSTEM.split():
        view.show(Path(each))
    for path in (folder, *write):
        view.open(path, "write")
    for path in read:
        view.open(path, "read")
    return view


def complete(view: View, program: str, search_path: str) -> None:
    """Adds the command's toolchains, and takes away the host's credentials and sockets."""
    home = Path.home().resolve()
    view.restrict(home, "hidden")
    for path in dict.fromkeys(toolchains.paths_for(program, search_path)):
        if not home.is_relative_to(os.path.realpath(path)):
            view.show(path)
    secrets = [*(home / each for each in _CREDENTIALS.split()), *(each / ".wake" for each in view.chosen)]
    for path in (*secrets, *_private_files(Path("/etc")), *_host_sockets(view)):
        view.restrict(path, "hidden")
    # The operator's shell would find a `wake` or a `git` that was put there.
    for entry in filter(os.path.isabs, search_path.split(":")):
        view.restrict(Path(entry), "read")


def narrow(view: View, folder: Path, known: Collection[bytes]) -> list[Path]:
    """Hides the folder's files that hold a credential, and returns them. What would run outside later is read-only."""
    found = list(credentials.files_with_secrets(folder, known))
    for path in found:
        view.restrict(path, "hidden")
    # Another Wake's keys and secrets.
    for path in filter(os.path.lexists, (each / ".wake" for each in credentials.subfolders(folder))):
        view.restrict(path, "hidden")
    for name in (*_RUN_LATER, *([".git"] if (folder / ".git").is_file() else [])):
        view.restrict(folder / name, "read")
    return [each for each in found if view.access(each.resolve()) == "hidden"]


def _private_files(folder: Path) -> Iterator[Path]:
    """Those that others can't read and this user can, as root can /etc/shadow."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            try:
                mode = entry.stat(follow_symlinks=False).st_mode
            except OSError:
                # It has gone since the listing, and the others must still be found.
                continue
            if not (mode & stat.S_IROTH or stat.S_ISLNK(mode)):
                yield from [Path(entry)] * os.access(entry, os.R_OK)
            elif stat.S_ISDIR(mode):
                yield from _private_files(Path(entry))


def _host_sockets(view: View) -> Iterator[Path]:
    """The listening Unix sockets. On a kernel older than 7.1, hiding them is all that keeps them out of reach."""
    for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()[1:]:
        for name in line.split(maxsplit=7)[7:]:
            # A socket is listed by the name that it was bound with, which may be a relative one.
            for path in [Path(name)] if name.startswith("/") else [each / name for each in view.chosen]:
                with suppress(OSError):
                    yield from [path] * path.is_socket()
