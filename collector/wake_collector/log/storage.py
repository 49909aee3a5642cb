"""Where a log is kept: a folder, a web server or a bucket."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from wake_collector.log.checkpoint import CHECKPOINT, MAX_CHECKPOINT_BYTES, Checkpoint, open_checkpoint
from wake_collector.log.errors import LogError
from wake_collector.log.note import NoteSigner, NoteVerifier
from wake_collector.log.tiles import Tile


class Claim(Protocol):
    """The right to write, which one writer has at a time."""

    # The newest checkpoint that any writer committed, or None in a place that holds no log yet.
    head: Checkpoint | None

    def recover(self, edge: Mapping[Tile, bytes]) -> None:
        """Finishes or clears away an interrupted append. `edge` is the partial tiles of `head`, proven to be sound."""

    def commit(self, payloads: Mapping[str, bytes], tiles: Mapping[Tile, bytes], checkpoint: Checkpoint) -> None:
        """Makes the files durable, and only then the checkpoint, which becomes `head`."""

    def close(self) -> None: ...


class Storage(Protocol):
    """Hands out bytes that nobody has checked yet. It may be shared among threads."""

    # What `open_storage` takes to open it again. It may hold a password, which `str(storage)` leaves out.
    location: str

    def __str__(self) -> str:
        return self.location

    def read(self, path: str, limit: int) -> bytes | None:
        """The file, cut one byte past `limit`, or None when it is absent."""

    def claim(self, signer: NoteSigner) -> Claim:
        """Raises LogBusy while another writer has the log."""

    def head(self, verifier: NoteVerifier) -> Checkpoint | None:
        """The newest checkpoint, or None when there is none. Raises LogDamaged."""
        note = self.read(CHECKPOINT, MAX_CHECKPOINT_BYTES)
        return None if note is None else open_checkpoint(note, verifier)

    def versions(self, path: str, limit: int) -> Iterator[bytes]:
        """What overwrites and deletions have hidden at `path`, where the storage keeps that."""
        return iter(())

    def rebuild(self, bundle: Tile, verifier: NoteVerifier) -> bytes | None:
        """A partial bundle from a second copy of its entries, where the storage keeps one."""
        return None

    def partials(self, tile: Tile) -> list[Tile]:
        """The partial forms of `tile`, where the storage can vouch that failed appends left none among them."""
        return []


def open_storage(location: str | Path) -> Storage:
    scheme, is_url, _ = str(location).partition("://")
    if not is_url:
        from wake_collector.log.folder import Folder

        return Folder(Path(location))
    if scheme.lower() in ("http", "https"):
        from wake_collector.log.web import Web

        return Web(str(location))
    if scheme.lower() == "s3":
        if importlib.util.find_spec("boto3") is None:
            raise LogError("a log in a bucket needs boto3: install Wake with its `s3` extra")
        from wake_collector.log.bucket.storage import Bucket

        return Bucket(str(location))
    raise LogError(f"a log can't be kept at a {scheme}:// address: give a folder, or an http, https or s3 URL")
