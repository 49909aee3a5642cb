"""`wake erase` and `retain`, with a real gateway, collector and command."""

import json
import os
import pty
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.bucket import s3  # noqa: F401
from tests.support.coding_sessions import Conversation
from tests.support.ports import PATIENCE, wait_for
from tests.support.providers import answering
from tests.support.stack import BIN, Stack, route
from tests.support.upstream import Upstream, echo, tool_call
from wake_collector.erasure.operator_auth import HEADER, make_header
from wake_collector.erasure.request import ERASE_PATH
from wake_gateway.identity.authority import issue_svid
from wake_gateway.identity.operator import operator_pem
from wake_gateway.identity.svids.certificates import chain_pem, key_pem
from wake_gateway.runtime.erasing import files_where


@pytest.fixture(scope="module")
def servers():
    with Upstream(answering("Noted.", "{}")) as model, Upstream() as tools:
        yield tools, route("llm", "model", model.url) + route("crm", "mcp", tools.url)


@pytest.fixture(scope="module")
def stack(servers, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("erase"), servers[1]) as stack:
        yield stack


def files_with(stack, text):
    found = []
    for path in stack.home.rglob("*"):
        try:
            found += [str(path.relative_to(stack.home))] * (text.lower().encode() in path.read_bytes().lower())
        except (IsADirectoryError, FileNotFoundError):
            continue
    return found


def call(stack, agent, text, **token):
    with stack.client(agent, **token) as client:
        assert client.post("/mcp/crm", json=tool_call("lookup", {"note": text})).status_code == 200


def talk(stack, agent, conversation, turns):
    with stack.client(agent) as client:
        for _ in range(turns):
            headers = {"content-type": "application/json"}
            assert client.post("/model/llm/v1/messages", content=conversation.turn(), headers=headers).is_success


def test_a_text_is_erased_from_a_long_conversation_and_the_record_still_verifies(stack):
    conversation = Conversation(1, tools=20)
    talk(stack, "coder", conversation, 10)
    conversation.say("user", {"type": "text", "text": json.dumps({"patient": 'Zoë "Quillfeather"'})})
    talk(stack, "coder", conversation, 30)
    turns = stack.events("model_call", agent="coder", count=40)
    (proof := stack.folder / "proof.json").write_text(stack.wake("log", "prove", turns[-1].id).stdout)
    stack.wake("why", turns[-1].id)
    assert {path.partition("/")[0] for path in files_with(stack, "Quillfeather")} >= {"log", "index"}

    refused = stack.wake("erase", "--search", 'ZOË "quillfeather', status=1)
    assert "30 events" in refused.stdout
    assert "no terminal" in refused.stderr
    report = stack.wake_json("erase", "--search", 'ZOË "quillfeather', "--reason", "request 7", "--yes")

    assert [each["id"] for each in report["selected"]] == [each.id for each in turns[10:]]
    assert files_with(stack, "Quillfeather") == []
    assert stack.wake_json("log", "verify")["ok"]
    stack.wake("log", "verify", proof)
    assert "erased" in stack.wake("why", turns[-1].id).stdout
    assert stack.wake_json("log", "show", turns[9].id)["payload"] == turns[9].payload
    [erasure] = stack.events("erasure", where=lambda each: each.id in report["erasure_events"])
    assert (erasure["wake.erasure.operator"], erasure["wake.erasure.reason"]) == (
        "spiffe://wake.local/owner",
        "request 7",
    )

    # The conversation goes on, and is recorded whole.
    talk(stack, "coder", conversation, 1)
    assert "Quillfeather" in stack.events("model_call", agent="coder", count=41)[-1].raw.decode()
    assert not stack.events("gap", count=0)

    file = stack.home / "log" / "payload" / "sha256" / turns[0]["wake.payload.sha256"]
    file.rename(aside := stack.folder / "aside")
    assert not stack.wake_json("log", "verify", status=1)["ok"]
    # An index that never saw the payload must not take its loss for silence, even once the file is back.
    shutil.rmtree(stack.home / "index")
    assert "no longer verifies" in stack.wake("why", turns[0].id, status=1).stderr
    aside.rename(file)
    assert "could not be read" in stack.wake("why", turns[0].id).stdout
    shutil.rmtree(stack.home / "index")


def test_text_that_other_events_share_is_owned_up_to_and_goes_with_the_last_of_them(stack):
    conversation = Conversation(2, tools=20)
    conversation.say("user", {"type": "text", "text": "Marzipanovich " * 200})
    talk(stack, "desk/helper", conversation, 3)
    first = stack.events("model_call", agent="desk/helper", count=3)[0]

    assert "share with 2 other events" in stack.wake("erase", first.id[:8], "--yes").stdout
    assert files_with(stack, "Marzipanovich")
    report = stack.wake_json("erase", "--agent", "desk", "--yes")

    assert (report["erased"], report["already_erased"], report["shared_files"]) == (2, 1, 0)
    assert files_with(stack, "Marzipanovich") == []


def test_it_asks_first_on_a_terminal(stack):
    call(stack, "asker", "Wolkenstein", subject="user-9")
    for answer, status in ((b"n\n", 1), (b"y\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [BIN / "wake", "erase", "--subject", "user-9"]
        done = subprocess.run(command, cwd=stack.folder, stdin=terminal, capture_output=True, timeout=PATIENCE)
        os.close(keyboard), os.close(terminal)
        assert (done.returncode, bool(files_with(stack, "Wolkenstein"))) == (status, bool(status)), done.stderr


def test_a_call_under_way_and_a_signed_attribute_are_listed(stack, servers, monkeypatch):
    arrived, release = threading.Event(), threading.Event()
    monkeypatch.setattr(servers[0], "script", lambda request: (arrived.set(), request.hold(release), echo(request)))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(call, stack, "slow", "Okonkwo-Brandt " * 3000, subject="okonkwo-brandt")
        assert arrived.wait(PATIENCE)
        during = stack.wake_json("erase", "--search", "Okonkwo-Brandt", "--yes", status=1)
        release.set()
        slow.result()
    after = stack.wake_json("erase", "--search", "Okonkwo-Brandt", "--yes", status=1)

    assert "under_way" in [each["kind"] for each in during["left"]]
    assert (after["erased"], {each["kind"] for each in after["left"]} - {"state"}) == (1, {"attributes"})
    assert files_with(stack, "Brandt Okonkwo") == []
    assert not stack.events("gap", count=0)


def test_files_that_another_call_under_way_needs_are_spared_and_listed(stack, servers, monkeypatch):
    arrived, release, text = threading.Event(), threading.Event(), "Peregrinata " * 3000
    call(stack, "early", text)
    monkeypatch.setattr(servers[0], "script", lambda request: (arrived.set(), request.hold(release), echo(request)))
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(call, stack, "late", text)
        assert arrived.wait(PATIENCE)
        report = stack.wake_json("erase", "--agent", "early", "--yes", status=1)
        release.set()
        slow.result()

    assert [each["kind"] for each in report["left"]] == ["needed"]
    assert text in stack.events("tool_call", agent="late")[0].raw.decode()
    assert not stack.events("gap", count=0)


def test_only_an_operator_may_ask_the_collector(stack):
    body, origin = b'{"indexes":[],"reason":""}', (stack.home / "public" / "log.vkey").read_text().partition("+")[0]
    owner, now = operator_pem(stack.config), time.time_ns()
    others = (issue_svid(stack.home, f"spiffe://wake.local/{name}") for name in ("agent/coder", "wake/gateway"))

    def status(headers):
        return httpx.post(stack.collector_url + ERASE_PATH, content=body, headers=headers, trust_env=False).status_code

    wrong = [make_header(key_pem(each.key) + chain_pem(each.chain), origin, body, now) for each in others]
    wrong += [make_header(owner, *each) for each in (("other", body, now), (origin, b"{}", now), (origin, body, 1))]
    assert {status(each) for each in ({}, stack.headers("coder"), *({HEADER: x} for x in ("?", *wrong)))} == {403}
    right = {HEADER: make_header(owner, origin, body, now)}
    assert [status(right), status(right)] == [200, 403]
    assert stack.wake_json("log", "verify")["ok"]


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("--search", " "),
        ("--search", "\u200b"),
        ("--agent", ""),
        ("@0", "--agent", "a"),
        ("--search", "ada", "--reason", "for ADA"),
    ],
)
def test_a_selection_must_be_one_and_not_blank(stack, arguments):
    stack.wake("erase", *arguments, "--yes", status=2)


def test_with_nothing_running_a_dead_gateways_spool_is_delivered_and_erased(servers, tmp_path, monkeypatch):
    with Stack(tmp_path, servers[1] + "\n[collector]\ntls = true\n") as stack, ThreadPoolExecutor() as threads:
        stack.kill_collector()
        call(stack, "night", "Thistlewaite " * 3000)
        arrived = threading.Event()
        monkeypatch.setattr(servers[0], "script", lambda request: (arrived.set(), request.hold()))
        threads.submit(call, stack, "night", "Thistlewaite, never answered")
        assert arrived.wait(PATIENCE)
        stack.kill_gateway()
        assert {path.partition("/")[0] for path in files_with(stack, "Thistlewaite")} == {"spool"}

        assert stack.wake_json("erase", "--agent", "night", "--yes")["erased"] == 2

        assert files_with(stack, "Thistlewaite") == []
        assert stack.wake_json("log", "verify")["ok"]
        stack.start_collector()


def test_the_arguments_in_a_request_for_approval_are_listed_and_go_once_it_is_answered(servers, tmp_path):
    def left(*selection):
        return [each["kind"] for each in stack.wake_json("erase", *selection, "--yes", status=1)["left"]]

    with Stack(
        tmp_path, servers[1] + '[[rules]]\nid = "a"\nroutes = ["crm"]\naction = "ask"\n[approvals]\nhold = "1s"\n'
    ) as stack:
        call(stack, "clerk", "Featherstonehaugh", subject="user-3")
        assert left("--subject", "user-3") == left("--agent", "clerk") == ["approval"]
        stack.wake("erase", "--agent", "other", "--yes")
        stack.wake("deny", stack.control("approvals")[0]["id"])
        stack.kill_gateway()
        assert left("--agent", "clerk") == ["state"]

        stack.start_gateway()
        stack.wake("erase", "--agent", "clerk", "--yes")

        assert files_with(stack, "Featherstonehaugh") == []
        stack.kill_gateway()
        stack.start_gateway()
        call(stack, "clerk", "the state is still sound")
        assert stack.control("approvals")


def test_retain_empties_the_log_and_the_index_by_itself(servers, tmp_path):
    with Stack(tmp_path, servers[1] + '\n[log]\nretain = "1s"\n') as stack:
        stack.control("halt", agents=["other"], reason="kept for the audit", force=True)
        call(stack, "brief", "Ephemeralda")
        stack.flush()
        stack.wake("log", "tail")

        wait_for(
            lambda: "retain: erased" in stack.output("collector") and not files_with(stack, "Ephemeralda"), "retain"
        )

        assert stack.wake_json("log", "verify")["ok"]
        assert "kept for the audit" in stack.wake("log", "tail", "--kind", "brake", "--json").stdout


@pytest.mark.parametrize(
    ("locked", "retain", "left"), [(False, True, []), (True, True, ["locked"]), (False, False, ["inline"])]
)
def test_in_a_bucket_what_is_locked_or_inline_is_listed(servers, tmp_path, s3, locked, retain, left):  # noqa: F811
    bucket = s3.make_bucket(locked)
    with Stack(tmp_path, servers[1] + f'[log]\nurl = "s3://{bucket}/log"\n' + 'retain = "30d"' * retain) as stack:
        call(stack, "cloud", "Nimbusson")
        report = stack.wake_json("erase", "--search", "nimbusson", "--yes", status=len(left))

        assert [each["kind"] for each in report["left"]] == left
        assert stack.wake_json("log", "verify")["ok"]
        keys = [each["Key"] for each in s3.client.list_objects_v2(Bucket=bucket)["Contents"]]
        stored = b"".join(s3.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys)
        assert (b"Nimbusson" in stored) == bool(left)


def test_a_file_of_the_state_that_goes_while_it_is_searched_is_passed_over(tmp_path):
    for name in ("orders.db", "orders.db-journal"):
        (tmp_path / name).write_text("Okonkwo")

    def matches(content):
        (tmp_path / "orders.db-journal").unlink()
        return content == b"Okonkwo"

    assert files_where(tmp_path, matches) == [str(tmp_path / "orders.db")]
