"""Keys, notes, checkpoints and tiles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wake_collector.log.checkpoint import checkpoint_or_none, open_checkpoint, sign_checkpoint
from wake_collector.log.errors import LogDamaged, LogError
from wake_collector.log.note import NoteError, NoteSigner, NoteVerifier
from wake_collector.log.tiles import ENTRIES, Tile, edge_tiles, join_bundle, payload_path, split_bundle

SIGNER = NoteSigner.generate("example.org/log")
CHECKPOINT = sign_checkpoint(SIGNER, 1234, bytes(range(32)))


@given(st.text(st.characters(categories=["L", "N", "P"]), min_size=1))
def test_keys_survive_being_written_down(name):
    signer = NoteSigner.generate(name)
    verifier = NoteVerifier.parse(f" {signer.verifier.encode()}\r\n")
    signature = NoteSigner.parse(signer.encode() + "\n").sign(b"said")
    assert verifier.name == name
    assert verifier.verify(b"said", signature)
    assert not verifier.verify(b"other", signature)


@given(st.text() | st.from_regex(r"(PRIVATE\+KEY\+)?a\+[0-9a-f]{8}\+[A-Za-z0-9+/=]{43,45}", fullmatch=True))
def test_other_text_is_no_key(text):
    for kind in (NoteVerifier, NoteSigner):
        with pytest.raises(NoteError):
            kind.parse(text)


def test_a_private_key_in_the_wrong_place_is_not_echoed():
    with pytest.raises(NoteError, match="private key") as raised:
        NoteVerifier.parse(SIGNER.encode())
    assert SIGNER.encode()[-20:] not in str(raised.value)


@given(st.integers(0, 2**63), st.binary(min_size=32, max_size=32))
def test_a_checkpoint_reads_back(size, root):
    checkpoint = sign_checkpoint(SIGNER, size, root)
    assert open_checkpoint(checkpoint.note, SIGNER.verifier) == checkpoint


def test_no_bit_of_a_checkpoint_can_change():
    for bit in range(8 * len(CHECKPOINT.note)):
        changed = (int.from_bytes(CHECKPOINT.note) ^ 1 << bit).to_bytes(len(CHECKPOINT.note))
        assert checkpoint_or_none(changed, SIGNER.verifier) is None


@given(st.integers(0, len(CHECKPOINT.note) - 1), st.binary())
def test_a_torn_checkpoint_is_damage(kept, rest):
    with pytest.raises(LogDamaged):
        open_checkpoint(CHECKPOINT.note[:kept] + rest + b"?", SIGNER.verifier)


def test_a_witness_signature_and_extension_lines_are_allowed():
    text = SIGNER.verifier.open_note(CHECKPOINT.note) + "an extension\n"
    witness = NoteSigner.generate("witness").sign_note(text).rpartition(b"\n\n")[2]
    assert open_checkpoint(SIGNER.sign_note(text) + witness, SIGNER.verifier).size == 1234


@pytest.mark.parametrize("text", ["other.org\n1\n{}\n", "example.org/log\n01\n{}\n", "example.org/log\n-1\n{}\n"])
def test_a_signed_note_that_is_not_this_logs_checkpoint_is_refused(text):
    with pytest.raises(LogDamaged):
        open_checkpoint(SIGNER.sign_note(text.format("A" * 43 + "=")), SIGNER.verifier)


def test_paths():
    assert Tile(0, 1234067).path == "tile/0/x001/x234/067"
    assert Tile(ENTRIES, 1000, 7).path == "tile/entries/x001/000.p/7"
    assert [tile.path for tile in edge_tiles(256) if tile.width] == ["tile/1/000.p/1"]
    assert [tile.path for tile in edge_tiles(70_000)] == ["tile/0/273.p/112", "tile/1/001.p/17", "tile/2/000.p/1"]


@pytest.mark.parametrize("digest", ["../../keys/log.key", "A" * 64, "a" * 64 + "\n", ""])
def test_only_a_digest_names_a_payload(digest):
    with pytest.raises(LogError):
        payload_path(digest)


@given(st.lists(st.binary(max_size=300), max_size=256))
def test_a_bundle_reads_back(entries):
    assert split_bundle(join_bundle(entries)) == entries


@given(st.binary())
def test_any_bytes_split_into_a_start_of_themselves(content):
    assert content.startswith(join_bundle(split_bundle(content)))
