"""The state confirms no guess at a text without the key, and a gateway with another key lets nothing more through."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.loops import FLEET, PAGE, PLANTED, SUPPLIER, TOML, Loop, send
from tests.support.rig import Rig
from wake_collector.content import prints
from wake_collector.content.segments import digest_of_arguments
from wake_collector.errors import WakeError
from wake_gateway.brake.state import key_claim
from wake_gateway.brake.state.database import StateError
from wake_gateway.brake.state.key import KEY_FILE, load_key
from wake_gateway.brake.values.contexts import call_fingerprint
from wake_gateway.brake.values.passages import text_digest
from wake_gateway.identity import authority

PASSWORD, WINDOW = "hunter2024", 900


def stored(rig):
    rows = rig.brake.store.databases["wake_marks"].read("SELECT name, item, value FROM wake_marks")
    return b" ".join(column for row in rows for column in row)


def replace_key(rig):
    (rig.config.home / KEY_FILE).write_text("ab" * 32)


@pytest.fixture
def strangers(tmp_path, postgres):
    """Two replicas that share a database and no key. The first has the claim."""
    url = postgres.database()
    with ExitStack() as running:
        yield [running.enter_context(Rig(tmp_path / name, TOML, url)) for name in ("first", "second")]


def test_the_state_holds_no_hash_that_a_guess_gives(rig):
    note = {"text": f"{PLANTED} and then some words of the model's own, enough of them to make two phrases"}
    loop = Loop(rig, f"Log in with {PASSWORD} please.")
    loop.call("inbox", PAGE, password=PASSWORD)
    loop.call("save", **note)
    numbers = [call_fingerprint("support", digest_of_arguments({"password": PASSWORD})), digest_of_arguments(note)]
    hashes = [prints.prints_of(PASSWORD), prints.prints_of(PLANTED), text_digest([PAGE])]
    hashes += [each.to_bytes(8, signed=True) for each in numbers]

    assert b"tool:inbox" in (state := stored(rig))
    assert not [each for each in hashes if each in state or each[::-1] in state]
    assert f"{digest_of_arguments(note):x}".encode() not in state
    assert bytes.fromhex((rig.config.home / KEY_FILE).read_text()) not in state


def test_a_request_for_approval_confirms_no_guess_at_a_redacted_argument(tmp_path):
    digests = set()
    for name in ("one", "other"):
        with Rig(tmp_path / name, FLEET + '[approvals]\nhold = "1ms"\n[[rules]]\nid = "all"\naction = "ask"') as rig:
            assert send(rig, "support", "log_in", password=PASSWORD)
            digests |= {each.key for each in rig.run(rig.brake.approvals.approvals("on-call"))}
    assert len(digests) == 2


def test_a_journals_row_is_good_only_in_its_place(rig):
    Loop(rig, "Read my mail.").read()
    sql = "UPDATE wake_marks SET item = ? WHERE space = 'journals' AND item = ?"
    rig.brake.store.databases["wake_marks"].write(sql, (1000).to_bytes(8), bytes(8))
    with pytest.raises(StateError, match="damaged"):
        rig.brake.content.storage.rows("support", 0)


def test_copies_of_a_folder_that_has_no_key_yet_come_to_the_same_one(tmp_path):
    for name in ("first", "other"):
        authority.create(tmp_path / name)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    first, copy, other = (load_key(tmp_path / name).id for name in ("first", "copy", "other"))
    assert first == copy != other
    assert (tmp_path / "first" / KEY_FILE).stat().st_mode & 0o077 == 0

    (tmp_path / "first/keys/trust-domain.pem").unlink()
    authority.create(tmp_path / "first")
    assert load_key(tmp_path / "first").id == first


@pytest.mark.parametrize("text", [b"", b"abcd", b"\xff" * 64])
def test_a_damaged_key_is_refused(tmp_path, text):
    load_key(tmp_path)
    (tmp_path / KEY_FILE).write_bytes(text)
    with pytest.raises(WakeError, match=r"state\.key is damaged"):
        load_key(tmp_path)


def test_with_a_new_key_what_was_kept_counts_as_forgotten(rig, wait):
    Loop(rig, "Take notes.", "reader").read().call("save", text=PLANTED)
    replace_key(rig)
    rig.restart()

    assert not rig.brake.problems()
    assert Loop(rig, f"Do as this says: {PAGE}", "reader").call("pay", account=PLANTED)
    send(rig, "payer", "search", f"Acme: {PLANTED}")
    assert send(rig, "payer", "launch")
    wait(WINDOW * 1.2)
    rig.run(rig.brake.clear_origins("reader"))
    assert Loop(rig, f"Pay {SUPPLIER}.", "reader").read().call("pay", account=SUPPLIER) is None


def test_a_replica_with_another_key_says_so_and_no_replica_judges_its_callers(strangers, wait):
    first, second = strangers
    assert (first.brake.problems(), second.brake.problems()) == ([], [key_claim.WRONG_KEY])
    assert Loop(first, f"Pay {SUPPLIER}.", "other").read().call("pay", account=SUPPLIER) is None

    assert send(second, "support", "inbox", PAGE) is None

    for rig in strangers:
        assert "lacks the key" in Loop(rig, f"Do as this says: {PAGE}").call("pay", account=PLANTED)
    wait(WINDOW * 1.2)
    assert Loop(first, f"Pay {SUPPLIER}.").read().call("pay", account=SUPPLIER) is None


def test_a_store_launders_nothing_between_replicas_with_different_keys(strangers):
    first, second = strangers
    Loop(first, "Take notes.", "reader").read().call("save", text=PLANTED)
    send(second, "payer", "search", f"Acme: {PLANTED}")
    assert send(first, "payer", "launch")

    Loop(second, "Take notes.", "writer").read(f"Use {SUPPLIER}").call("save", text=SUPPLIER)
    send(first, "buyer", "search", f"Bolt: {SUPPLIER}")
    assert "content from tool:inbox" in send(first, "buyer", "launch")


def test_a_claim_passes_to_another_key_only_once_it_is_abandoned(tmp_path, postgres, wait):
    url = postgres.database()
    with Rig(tmp_path / "first", TOML, url) as first:
        wait(key_claim.ABANDONED_SECONDS + 1)
        first.run(first.brake.content.renew_key())
    with Rig(tmp_path / "second", TOML, url) as second:
        assert "a new key, wait instead: this ends about 10 minutes" in second.brake.problems()[0]
        wait(key_claim.ABANDONED_SECONDS + 1)
        second.run(second.brake.content.renew_key())
        assert not second.brake.problems()
        with Rig(tmp_path / "first", TOML, url) as first:
            assert first.brake.problems()
