"""A writer's own memory of its last checkpoint, by which it notices that the log was rolled back."""

import os
from pathlib import Path

from wake_collector.log.checkpoint import MAX_CHECKPOINT_BYTES, Checkpoint, checkpoint_or_none
from wake_collector.log.note import NoteVerifier


def anchor_in(home: Path) -> Path:
    """Where a collector keeps it: outside the log, so that it outlives a log that is replaced."""
    return home / "collector" / "last-checkpoint"


def recall(anchor: Path, verifier: NoteVerifier) -> Checkpoint | None:
    if not anchor.is_file():
        return None
    with anchor.open("rb") as file:
        return checkpoint_or_none(file.read(MAX_CHECKPOINT_BYTES), verifier)


def remember(anchor: Path, checkpoint: Checkpoint) -> None:
    """Follows the commit, so it is never ahead of the log. Falling behind in a power cut is harmless: hence no sync."""
    with os.fdopen(os.open(anchor, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(checkpoint.note)
        file.truncate()
