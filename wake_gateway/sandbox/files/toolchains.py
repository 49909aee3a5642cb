"""Finds the programs that the command may need outside the system's folders, such as in ~/.local or ~/.nvm."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from wake_gateway.config.trust import marked_above

# Never the whole prefix: ~/.cargo and ~/.local hold credentials too.
_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_PARTS_BESIDE_SHIMS = ("bin", "libexec", "versions", "version", "installs", "pyenv.d", "plugins")


def paths_for(program: str, search_path: str) -> Iterator[Path]:
    """What to show read-only: PATH, the command, the Python that Wake runs on, and Wake's own code."""
    for entry in map(Path, filter(os.path.isabs, search_path.split(":"))):
        # An agent may have made it a link to any folder.
        if not (marked_above(entry) and entry.resolve() != entry):
            yield from _around(entry)
        yield from _program(entry / "python3")
    yield from _program(Path(sys.executable))
    if found := shutil.which(program, path=search_path):
        yield from _program(Path(found).absolute())
    # An editable installation keeps these outside Python's own folders.
    for package in ("wake", "wake_collector", "wake_gateway"):
        yield Path(sys.modules[package].__path__[0])


def _program(path: Path) -> Iterator[Path]:
    if not (os.access(path, os.X_OK) and path.is_file()):
        return
    real = path.resolve()
    yield path
    if modules := [each for each in real.parents if each.name == "node_modules"]:
        yield modules[-1]
    for folder in {path.parent.resolve(), real.parent}:
        if folder.name == "bin":
            yield from _around(folder)
            if path.name != "python3":
                yield from _program(folder / "python3")


def _around(folder: Path) -> Iterator[Path]:
    yield folder
    for part in {"bin": _PARTS, "shims": _PARTS_BESIDE_SHIMS}.get(folder.name, ()):
        if not ((path := folder.parent / part).is_symlink() and marked_above(path)):
            yield path
