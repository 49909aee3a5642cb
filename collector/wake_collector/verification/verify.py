"""Verifies a whole log with public keys alone."""

from collections.abc import Callable, Iterator
from pathlib import Path

from wake_collector.log.anchor import read_anchor
from wake_collector.log.checkpoint import CHECKPOINT, MAX_CHECKPOINT_BYTES, Checkpoint, open_checkpoint
from wake_collector.log.errors import LogDamaged, LogError
from wake_collector.log.folder import Folder
from wake_collector.log.interfaces import Storage
from wake_collector.log.note import NoteVerifier
from wake_collector.log.reader import LogReader, NoLog
from wake_collector.log.tiles import ENTRIES, Tile, edge_tiles, join_bundle
from wake_collector.log.tree import ProvenTree
from wake_collector.record.trust import Trust
from wake_collector.verification.checker import load_log_key
from wake_collector.verification.payload_audit import PayloadAudit
from wake_collector.verification.report import MAX_LISTED, LogFinding, Report
from wake_collector.verification.workers import check_all


def verify_log(
    storage: Storage,
    trust_folder: Path,
    since: Path | None = None,
    progress: Callable[[int, int], None] | None = None,
    anchor: Path | None = None,
) -> Report:
    """Raises LogError only when it can't tell: for damage, see the report.

    `since` is a checkpoint saved earlier, and `anchor` the writer's note of its last one, which may be absent.
    `progress` is told how many entries have been checked, and of how many.
    """
    verifier = load_log_key(trust_folder)
    # These are read before the log, which may be growing.
    earlier = earlier_checkpoints(storage, verifier, anchor)
    if since:
        earlier = {since: _read_saved(since, verifier)} | earlier
    report = Report(origin=verifier.name, since=earlier[since].size if since else None)
    reader = LogReader(storage, verifier)
    try:
        checkpoint = required_checkpoint(reader, storage, had_one=bool(earlier))
        report.size, report.root, report.checkpoint = checkpoint.size, checkpoint.root, checkpoint.note.decode()
        tree = reader.tree(checkpoint)
    except LogDamaged as damage:
        report.add(LogFinding.of(damage))
        return report

    restored = set[str]()
    payloads = PayloadAudit(reader, Trust.load(trust_folder), checkpoint)
    for done, checked in check_all(storage, trust_folder, checkpoint):
        payloads.finish(checked, report)
        if len(restored) < MAX_LISTED:
            restored.update(checked.restored)
        if progress:
            progress(done, checkpoint.size)
    report.restored = sorted(restored | reader.all_restored())[:MAX_LISTED]

    for finding in check_past(storage, tree, earlier):
        report.add(finding)
    return report


def earlier_checkpoints(storage: Storage, verifier: NoteVerifier, anchor: Path | None) -> dict[Path, Checkpoint]:
    """The writer's notes of its last checkpoint, by file. Read them before the log, which may be growing."""
    anchors = [anchor, storage.anchor if isinstance(storage, Folder) else None]
    return {path: last for path in anchors if path and (last := read_anchor(path, verifier))}


def check_past(storage: Storage, tree: ProvenTree, earlier: dict[Path, Checkpoint]) -> Iterator[LogFinding]:
    """Checks that the tree extends the earlier checkpoints, and that the files kept for their readers are true."""
    try:
        _check_history(tree, earlier)
        yield from _changed_partials(storage, tree)
    except LogDamaged as damage:
        yield LogFinding.of(damage)


def read_text_as_saved(path: Path, limit: int) -> str:
    """A checkpoint or a proof that an editor or a mail program may have given other line ends."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(min(limit, path.stat().st_size or limit)).strip() + "\n"


def _read_saved(path: Path, verifier: NoteVerifier) -> Checkpoint:
    try:
        return open_checkpoint(read_text_as_saved(path, MAX_CHECKPOINT_BYTES).encode(), verifier, str(path))
    except LogDamaged as error:
        # The fault is in what the auditor brought, and must not be reported as damage to the log.
        raise LogError(str(error)) from None


def required_checkpoint(reader: LogReader, storage: Storage, *, had_one: bool) -> Checkpoint:
    """Raises NoLog only for a log that has not begun."""
    try:
        return reader.checkpoint()
    except NoLog:
        if had_one or storage.read(Tile(0, 0).path, 0) or storage.partials(Tile(0, 0)):
            raise LogDamaged(f"{CHECKPOINT} is missing", CHECKPOINT) from None
        raise


def _check_history(tree: ProvenTree, earlier: dict[Path, Checkpoint]) -> None:
    size = tree.checkpoint.size
    for path, old in earlier.items():
        if old.size > size:
            raise LogDamaged(
                f"the log was shortened: it has {size:,} entries, and had {old.size:,} in {path}", CHECKPOINT
            )
        if tree.root_at(old.size) != old.root:
            raise LogDamaged(
                f"history was rewritten: the first {old.size:,} entries are not those in {path}", CHECKPOINT
            )


def _changed_partials(storage: Storage, tree: ProvenTree) -> Iterator[LogFinding]:
    """Superseded partial tiles prove nothing now, but a reader with an older checkpoint is served them."""
    size = tree.checkpoint.size
    for edge in [Tile.edge(ENTRIES, size), *edge_tiles(size)]:
        true = join_bundle(tree.bundle(edge.number)) if edge.level == ENTRIES else tree.edge[edge.level]
        for older in storage.partials(edge):
            stored = storage.read(older.path, older.max_bytes) if older.width < edge.width else None
            if stored is not None and stored != older.truncate(true):
                yield LogFinding("tampered", f"{older.path} was changed: it doesn't match the checkpoint", older.path)
