"""The files that a sandbox sees, as a table of mounts. Whatever no mount names is absent."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from wake_collector.errors import WakeError
from wake_gateway.sandbox.link import Guard

MAX_LINKS = 40

type Access = Literal["read", "write", "hidden", "private"]
"""A private folder is the sandbox's own: it starts empty, and is gone after the run."""


class View:
    """Paths are real ones, with no link in them. Of two mounts that hold a path, the deeper one decides."""

    def __init__(self) -> None:
        self.mounts: dict[Path, Access] = {}
        self.chosen: set[Path] = set()
        """The working folder, and what the operator opened by name."""
        self.required: set[Path] = set()
        """The mounts without which Wake is not safe."""
        self._links: dict[Path, Path] = {}

    def access(self, path: Path) -> Access | None:
        return next((self.mounts[each] for each in (path, *path.parents) if each in self.mounts), None)

    def is_shared(self, path: Path) -> bool:
        return self.access(path) in ("read", "write")

    def open(self, path: Path, access: Access) -> Path:
        real, links = follow(path)
        self.mounts[real] = access
        self.chosen.add(real)
        self._links |= links
        return real

    def show(self, path: Path) -> None:
        """Adds a path read-only, unless it is missing or can be seen already."""
        if os.path.exists(path):  # noqa: PTH110 (a folder that can't be entered is no error here)
            real, links = follow(path)
            self._links |= links
            if not self.is_shared(real) and real not in self.mounts:
                self.mounts[real] = "read"

    def restrict(self, path: Path, access: Access) -> None:
        """Narrows the access to a path that exists, unless the operator opened that very path."""
        real = Path(os.path.realpath(path))
        is_wider = self.is_shared(real) if access == "hidden" else self.access(real) == "write"
        if is_wider and real not in self.chosen and os.path.exists(real):  # noqa: PTH110
            self.mounts[real] = access

    def guard(self, guards: Iterable[Guard]) -> None:
        """Makes each path read-only or hidden. Raises if the agent could still change what it leads to."""
        # Outermost first, since a link or a missing file does no harm inside a folder that is guarded.
        located = sorted(((*follow(Path(each.path)), each) for each in guards), key=lambda each: len(each[0].parts))
        for real, _, guard in located:
            self._check_chosen(real, guard)
            if guard.is_made and self.access(real) == "write":
                real.mkdir(exist_ok=True)
            if guard.is_project and self.access(real) == "write":
                raise _refusal(guard, "it lies in the agent's folder, from which its tools would read settings")
            self.restrict(real, "hidden" if guard.is_secret else "read")
            self.required |= {real, *real.parents} if real in self.mounts else set()
        for real, links, guard in located:
            if link := next((each for each in links if self.access(each.parent) == "write"), None):
                raise _refusal(guard, f"the agent could point the link {link} elsewhere")
            if self.access(real) == "write" and not guard.is_optional:
                raise _refusal(guard, "it is missing, so the agent could create it")
            if self.access(real.parent) == "write" and real.is_file() and real.stat().st_nlink > 1:
                raise _refusal(guard, "it has another hard link, through which the agent might write it")

    def arguments(self) -> list[str]:
        """For bubblewrap."""
        # A mount point can't be renamed, but a folder above it could be, and a new one made in its place.
        for path in [each for each, access in self.mounts.items() if access != "write"]:
            self.mounts |= {each: "write" for each in path.parents if self.access(each) == "write"}
        arguments, sealed = [], []
        for path, access in sorted(self.mounts.items()):
            name = str(path)
            if access in ("read", "write"):
                arguments += ["--bind" if access == "write" else "--ro-bind", name, name]
            elif access == "private":
                arguments += [{"/proc": "--proc", "/dev": "--dev"}.get(name, "--tmpfs"), name]
            elif self.is_shared(path.parent):
                arguments += ["--tmpfs", name] if path.is_dir() else ["--ro-bind", os.devnull, name]
                sealed += ["--remount-ro", name] * path.is_dir()
        for link, target in self._links.items():
            arguments += [] if self.is_shared(link.parent) else ["--symlink", str(target), str(link)]
        return arguments + sealed

    def inner_mounts(self) -> Iterator[tuple[Path, Access]]:
        """Those on a file or folder of the host's, which are lost if somebody outside replaces it."""
        return ((path, access) for path, access in self.mounts.items() if path.name and self.is_shared(path.parent))

    def _check_chosen(self, real: Path, guard: Guard) -> None:
        for path in self.chosen:
            if path.is_relative_to(real) and (guard.is_secret or self.mounts[path] == "write"):
                raise _refusal(guard, f"the agent would get {path}")


def follow(path: Path) -> tuple[Path, dict[Path, Path]]:
    """The real path, and each link on the way with its target."""
    links: dict[Path, Path] = {}
    real, rest = Path("/"), list(reversed(path.absolute().parts))
    for _ in range(MAX_LINKS):
        while rest and not os.path.islink(real := Path(os.path.normpath(real / rest.pop()))):  # noqa: PTH114
            pass
        if not os.path.islink(real):  # noqa: PTH114
            return real, links
        links[real] = real.readlink()
        real, rest = real.parent, rest + list(reversed(links[real].parts))
    raise WakeError(f"{path} leads through too many links")


def _refusal(guard: Guard, why: str) -> WakeError:
    return WakeError(
        f"{guard.path} is {guard.what}, and {why}. What an agent writes must never run outside its sandbox or change "
        "Wake's rules. Move it, or run the agent in another folder: see docs/run.md"
    )
