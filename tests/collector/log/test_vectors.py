"""Public test data of transparency-dev/tessera and transparency-dev/merkle, read from beside the checkout."""

import json
from base64 import b64decode
from pathlib import Path

import pytest

from wake_collector.log.checkpoint import Checkpoint, open_checkpoint
from wake_collector.log.merkle import is_included
from wake_collector.log.note import NoteVerifier
from wake_collector.log.reader import LogReader
from wake_collector.log.storage import open_storage
from wake_collector.log.writer import LogWriter

VECTORS = Path(__file__).parents[4] / "shared" / "vectors"
LEAVES = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]

pytestmark = pytest.mark.skipif(not VECTORS.is_dir(), reason="the public test vectors are not beside the checkout")


def cases(kind):
    found = [json.loads(path.read_text()) for path in sorted(VECTORS.glob(f"merkle/{kind}-*.json"))]
    assert found
    return found


@pytest.fixture
def reference(storage, signer):
    """The tree of eight leaves that the merkle vectors speak of."""
    with LogWriter(storage, signer) as writer:
        checkpoints = [writer.checkpoint]
        for leaf in LEAVES:
            writer.append([bytes.fromhex(leaf)])
            checkpoints.append(writer.checkpoint)
    return LogReader(storage, signer.verifier), checkpoints


def test_tesseras_log_is_read_at_every_size_and_written_alike(storage, signer):
    theirs = VECTORS / "tessera-log"
    verifier = NoteVerifier.parse((theirs / "log.vkey").read_text())
    reader = LogReader(open_storage(theirs), verifier)
    with LogWriter(storage, signer) as writer:
        for size in range(16):
            checkpoint = open_checkpoint((theirs / f"checkpoint.{size}").read_bytes(), verifier)
            entries = [entry for _, entry in reader.entries(checkpoint)]
            writer.append(entries[writer.size :])
            assert (len(entries), writer.checkpoint.root) == (size, checkpoint.root)
            assert reader.extends(checkpoint, reader.checkpoint())

    def tiles(root):
        return {path.relative_to(root): path.read_bytes() for path in root.glob("tile/**/*") if path.is_file()}

    assert tiles(storage.root) == tiles(theirs)


def test_inclusion(reference):
    reader, checkpoints = reference
    for case in cases("inclusion"):
        path = [b64decode(each) for each in case["proof"] or []]
        index, size = case["leafIdx"], case["treeSize"]
        assert is_included(b64decode(case["leafHash"]), index, size, path, b64decode(case["root"])) != case["wantErr"]
        assert reader.tree(checkpoints[size]).inclusion_path(index) == path


def test_consistency(reference, signer):
    reader, _ = reference
    for case in cases("consistency"):
        old, new = (Checkpoint(signer.name, case[f"size{n}"], b64decode(case[f"root{n}"])) for n in (1, 2))
        assert reader.extends(old, new) != case["wantErr"]
        assert not reader.extends(Checkpoint(signer.name, old.size, old.root[::-1]), new)
