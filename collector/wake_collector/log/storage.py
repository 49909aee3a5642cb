"""Where a log is kept: a folder, a web server or a bucket."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from wake_collector.log.checkpoint import Checkpoint
from wake_collector.log.errors import LogError
from wake_collector.log.note import NoteVerifier
from wake_collector.log.tiles import Tile


class Claim(Protocol):
    """The right to write, which one writer has at a time."""

    # The newest checkpoint that any writer committed, or None in a place that holds no log yet.
    head: Checkpoint | None

    def recover(self) -> None:
        """Finishes or clears away an append that was interrupted. Called once `head` is known to be sound."""

    def commit(self, payloads: Mapping[str, bytes], tiles: Mapping[Tile, bytes], checkpoint: Checkpoint) -> None:
        """Makes the files durable, and only then the checkpoint, which becomes `head`."""

    def close(self) -> None: ...


class Storage(Protocol):
    """Hands out bytes that nobody has checked yet. It may be shared among threads."""

    # What `open_storage` takes to open it again. It may hold a password, which `str(storage)` leaves out.
    location: str

    def read(self, path: str, limit: int) -> bytes | None:
        """The file, cut one byte past `limit`, or None when it is absent."""

    def versions(self, path: str, limit: int) -> Iterator[bytes]:
        """What overwrites and deletions have hidden at `path`, where the storage keeps that."""

    def partials(self, tile: Tile) -> list[Tile]:
        """The partial forms of `tile`, where the storage can vouch that failed appends left none among them."""

    def head(self, verifier: NoteVerifier) -> Checkpoint | None:
        """The newest published checkpoint, or None when there is none. Raises LogDamaged."""

    def claim(self, verifier: NoteVerifier) -> Claim:
        """Raises LogBusy while another writer has the log."""


def open_storage(location: str | Path) -> Storage:
    scheme, is_url, _ = str(location).partition("://")
    if not is_url:
        from wake_collector.log.folder import Folder

        return Folder(Path(location))
    if scheme.lower() in ("http", "https"):
        from wake_collector.log.web import Web

        return Web(str(location))
    raise LogError(f"a log can't be kept at a {scheme}:// address: give a folder, or an http, https or s3 URL")
