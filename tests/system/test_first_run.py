"""What a newcomer does: the demo, and `wake up` from the checkout, a wheel and a git URL."""

import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.support.ports import PATIENCE, is_listening, wait_for
from tests.support.stack import ADDON, BIN, ROOT, Stack
from tests.support.upstream import Upstream, tool_call


def run(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def up(folder, wake, *arguments):
    with (folder / "up.out").open("w") as out:
        process = subprocess.Popen([wake, "up", *arguments], cwd=folder, stdout=out, stderr=out, start_new_session=True)
    try:
        wait_for(lambda: "Ctrl-C" in (folder / "up.out").read_text() or process.poll() is not None)
        assert process.poll() is None, (folder / "up.out").read_text()
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
        process.wait(PATIENCE)


def serve_one_call(folder, wake):
    """Only the ports are configured, so that this can run beside other tests."""
    stack = Stack(folder)
    with Upstream() as upstream, up(folder, wake, "--mcp", f"crm={upstream.url}/mcp") as process:
        assert stack.url("mcp", "crm") in (folder / "up.out").read_text()
        token = subprocess.check_output([wake, "token", "support"], cwd=folder, text=True).strip()
        run(folder, wake, "status")
        headers = {"authorization": f"Bearer {token}"}
        reply = httpx.post(
            stack.url("mcp", "crm"), json=tool_call(), headers=headers, trust_env=False, timeout=PATIENCE
        )
        assert reply.json()["result"]["content"]

    assert process.returncode == 0
    assert [event.kind for event in stack.logged()] == ["tool_call"]
    assert "intact" in run(folder, wake, "log", "verify")
    assert "NOT HEALTHY" in run(folder, wake, "status", status=1)


def test_the_demo_tells_its_story_from_a_real_log(tmp_path):
    told = run(tmp_path, BIN / "wake", "demo", "--keep", "kept")

    assert re.search(r"Paid 4800.*Halted billing. Cut 2.*cancelled.*has shipped.*tool:fetch_page.*Verified", told, re.S)
    assert re.search(r'big-refunds.*"euros":900.*Approved.*Refunded 900', told, re.S)
    ending = " ".join(told.rpartition("The next page")[2].split())
    assert re.search(r"Paid 1200 EUR to DE89.*account GB33\w+ came from fetch_page.*Denied", ending)
    assert "9000 EUR to" not in ending.rpartition("books")[2]
    logged = [
        json.loads(line)
        for line in run(tmp_path / "kept", BIN / "wake", "log", "tail", "--json", "-n", "99").splitlines()
    ]
    assert 0 < int(re.search(r"with (\d+) entries", told)[1]) < len(logged)
    assert {event["kind"] for event in logged} >= {"tool_call", "agent_message", "model_call", "denied", "brake"}


def test_up_serves_a_call_and_ctrl_c_leaves_it_in_the_log(tmp_path):
    serve_one_call(tmp_path, BIN / "wake")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(tmp_path, source):
    copy, python = tmp_path / "copy", tmp_path / "env" / "bin" / "python"
    for name in subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    ).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(copy, BIN / "uv", "build", "--quiet", "--python", sys.executable)
        [package] = (copy / "dist").glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm copy"):
            run(copy, "git", *step.split())
        package = f"git+file://{copy}"
    run(tmp_path, BIN / "uv", "venv", "--quiet", "--python", sys.executable, "env")
    run(tmp_path, BIN / "uv", "pip", "install", "--quiet", "-p", python, "-c", ROOT / "scripts/pins/run.txt", package)
    shutil.rmtree(copy)

    serve_one_call(tmp_path / "elsewhere", python.with_name("wake"))
    assert "extra `demo`" in run(tmp_path, python.with_name("wake"), "demo", status=1)


def test_up_starts_a_dead_collector_again(tmp_path):
    stack = Stack(tmp_path)
    with up(tmp_path, BIN / "wake") as process:
        [collector] = [child for child in psutil.Process(process.pid).children() if "collector" in child.cmdline()]
        collector.kill()
        stack.wake("halt", "--fleet")

        assert stack.events("brake")


def test_the_parts_do_not_outlive_a_killed_up(tmp_path):
    stack = Stack(tmp_path)
    with up(tmp_path, BIN / "wake") as process:
        process.kill()

    wait_for(lambda: not any(map(is_listening, stack.ports.values())))


def test_a_signal_leaves_no_half_made_home_in_a_new_volume(tmp_path):
    stack = Stack(tmp_path)
    stack.home.mkdir()
    with subprocess.Popen([BIN / "wake", "up"], cwd=tmp_path) as process:
        wait_for(lambda: any(stack.home.iterdir()) or process.poll() is not None)
        process.terminate()

    with up(tmp_path, BIN / "wake"):
        stack.wake("status")


def test_up_in_an_empty_folder_writes_its_routes_and_names_a_taken_port(tmp_path):
    with socket.socket() as taken:
        # If something else holds the default port, that does as well.
        with suppress(OSError):
            taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            taken.bind(("127.0.0.1", 9002))
            taken.listen()
        told = run(tmp_path, BIN / "wake", "up", "--mcp", "crm=http://127.0.0.1:9002/mcp", status=1)

    assert "Address already in use" in told
    assert '[routes.crm]\nkind = "mcp"' in (tmp_path / "wake.toml").read_text()


def test_init_overwrites_nothing_and_keeps_secrets_private(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and "state" not in path.parts}

    run(tmp_path, BIN / "wake", "init")
    first = contents()
    run(tmp_path, BIN / "wake", "init")

    assert contents() == first
    for folder in (tmp_path / ".wake").iterdir():
        if folder.is_dir() and folder.name not in ("log", "public"):
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700, folder
    assert not [path for path, data in first.items() if b"PRIVATE" in data and "keys" not in path.parts]


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        (None, "there is no"),
        ("[gatway]", "Did you mean gateway?"),
        ("[gateway]\nlisten = 8080", "gateway.listen"),
        ('[routes.x]\nkind = "model"\nupstream = "http://127.0.0.1"\nheaders = { a = "${WAKE_UNSET}" }', "WAKE_UNSET"),
        ("", "Run `wake init` first"),
    ],
)
def test_mitmdump_names_what_is_wrong_with_the_configuration(tmp_path, toml, cause):
    if toml is not None:
        (tmp_path / "wake.toml").write_text(toml)

    assert cause in run(tmp_path, BIN / "mitmdump", "-s", ADDON, status=1)


@pytest.mark.parametrize("route", ["crm", "http://127.0.0.1:1/mcp?a=b", "crm=127.0.0.1:7001", "a b=http://127.0.0.1:1"])
def test_a_malformed_route_is_wrong_usage_and_makes_nothing(tmp_path, route):
    run(tmp_path, BIN / "wake", "up", "--mcp", route, status=2)

    assert not list(tmp_path.iterdir())
