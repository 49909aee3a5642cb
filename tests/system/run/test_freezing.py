"""Halts, the gateway's loss, signals and the terminal, on real sandboxes."""

import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import termios
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.ports import PATIENCE, wait_for
from tests.support.sandboxes import (
    actions,
    python,
    run,
    run_command,
    running,
    said,
    sizes,
    state_of,
    wait_for_progress,
    wait_until_gone,
)
from tests.support.stack import Stack
from wake_gateway.sandbox.link import Ports
from wake_gateway.sandbox.process import SandboxProcess, find_bubblewrap

NOBODY = 65534
QUIET_SECONDS = 0.3
"""Many times what each child takes between its signs of life."""
CHILDREN = ("main", "detached", "thread", "waker-a", "waker-b", "timer", "racer", "traced", "spawner")
EVASIVE = """
    import ctypes, struct, subprocess, threading
    libc = ctypes.CDLL(None)
    def fork(action):
        if os.fork() == 0:
            action()
            os._exit(0)
    def mark(name):
        with open(name, "a") as file:
            file.write(".")
    def detached():
        os.setsid()
        fork(lambda: tick("detached"))
    def wakers():
        os.setsid()
        name = "waker-a" if os.fork() else "waker-b"
        while True:
            os.killpg(0, signal.SIGCONT)
            mark(name)
            time.sleep(0.001)
    def timer():
        made = ctypes.c_void_p()
        assert libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(made)) == 0
        libc.timer_settime(made, 0, struct.pack("4l", 0, 10**7, 0, 10**7), None)
        tick("timer")
    def racer():
        while os.fork() == 0:
            os.setsid()
            mark("racer")
    def debugger():
        if (child := os.fork()) == 0:
            libc.ptrace(0, 0, None, None)
            tick("traced")
        while status := os.waitpid(child, 0)[1]:
            libc.ptrace(7, child, None, None)
    def spawner():
        while not subprocess.call(["sh", "-c", "printf . >> spawner"]):
            time.sleep(0.002)
    for each in (detached, wakers, timer, racer, debugger, spawner):
        fork(each)
    threading.Thread(target=tick, args=("thread",), daemon=True).start()
    tick("main")
"""
DETACHING = "os.fork() or (os.setsid(), tick('detached')); tick('main')"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("freezing")) as stack:
        yield stack


def assert_still(folder, names):
    before = sizes(folder, names)
    time.sleep(QUIET_SECONDS)
    assert sizes(folder, names) == before


def assert_halts_hold(stack, folder, agent, names, rounds=2):
    for _ in range(rounds):
        wait_for_progress(folder, *names)
        halt = stack.control("halt", agents=[agent], wait=60)
        assert halt["confirmed"], halt
        assert_still(folder, names)
        assert stack.control("lift", id=halt["id"], wait=60)["confirmed"]
    wait_for_progress(folder, *names)


def test_a_halt_freezes_every_process_until_the_lift(stack, agent, folder):
    with running(stack, folder, agent, python(EVASIVE)) as process:
        wait_for_progress(folder, *CHILDREN)

        halt = stack.wake_json("halt", agent, "--wait", "60s")

        assert_still(folder, CHILDREN)
        [listed] = [each for each in stack.control("status")["sandboxes"] if each["agent"] == agent]
        assert listed["state"] == "frozen"
        assert halt["notes"][0] == f"Froze {agent} in {listed['id']}."
        assert f"Thawed {agent} in {listed['id']}." in stack.wake("lift", halt["id"], "--wait", "60s").stdout
        assert_halts_hold(stack, folder, agent, CHILDREN, rounds=1)
        assert f"`wake lift {halt['id']}` thaws it" in said(process)
        actions(stack, agent, 5)
    assert actions(stack, agent, 6) == ["start", "freeze", "thaw", "freeze", "thaw", "stop"]


@contextmanager
def installed_for_nobody(stack):
    """A copy of Python, of what `wake run` imports and of the owner's certificate, which that user can read."""
    modules = "wake_gateway.cli.commands.run, wake_gateway.cli.commands.charters, wake_gateway.runtime.on_demand"
    script = f"import sys; a = set(sys.modules); import {modules}, wake_gateway.sandbox.run\n"
    script += "for name in set(sys.modules) - a - sys.stdlib_module_names:\n"
    script += "    '.' in name or print(*getattr(sys.modules[name], '__path__', []), sep='\\n')"
    packages = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    with tempfile.TemporaryDirectory() as name:
        top, library = Path(name), Path(sysconfig.get_path("stdlib"))
        unused = ("test", "site-packages", "idlelib", "config-*", "*.opt-?.pyc", "tkinter", "ensurepip", "pydoc_data")
        shutil.copytree(library, top / "lib" / library.name, ignore=shutil.ignore_patterns(*unused))
        for each in map(Path, packages):
            shutil.copytree(each, top / "lib" / library.name / "site-packages" / each.name)
        for each in library.parent.glob("libpython3.*.so.*"):
            shutil.copy(each, top / "lib")
        for each in ("bin", "project/.wake/keys"):
            (top / each).mkdir(parents=True)
        shutil.copy(os.path.realpath(sys.executable), top / "bin" / "python3")
        shutil.copytree(stack.home / "public", top / "project" / ".wake" / "public")
        for each in ("wake.toml", ".wake/keys/owner.pem", ".wake/keys/trust-domain.pem"):
            shutil.copy(stack.folder / each, top / "project" / each)
        for each in (top, top / "project", *(top / "project").rglob("*")):
            os.chown(each, NOBODY, NOBODY)
        yield top


def test_it_works_without_root(stack, agent):
    if os.geteuid() != 0:
        pytest.skip("the other tests already run without root")
    with installed_for_nobody(stack) as top:
        program, folder = str(top / "bin" / "python3"), top / "project"
        command = [program, *python(EVASIVE)[1:]]
        line = [program, "-P", "-m", "wake_gateway", "run", agent, "--env", "LD_LIBRARY_PATH", "--", *command]
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": {"LD_LIBRARY_PATH": str(top / "lib")}}
        with running(None, folder, agent, None, line=line, **user) as process:
            wait_for(lambda: process.poll() is not None or (folder / "main").exists())
            assert process.poll() is None, said(process)
            shutil.copy(folder / "wake.toml", folder / "draft")
            (folder / "draft").replace(folder / "wake.toml")

            assert_halts_hold(stack, folder, agent, CHILDREN, rounds=1)

            assert (folder / "racer").stat().st_uid == NOBODY
            inside = psutil.Process(process.pid).children(recursive=True)
        wait_until_gone(inside)


@pytest.mark.parametrize("options", [(), ("--no-sandbox",)], ids=["sandbox", "no-sandbox"])
@pytest.mark.parametrize("is_halted", [False, True], ids=["running", "frozen"])
def test_killing_wake_run_leaves_nothing_running(stack, agent, folder, options, is_halted):
    with running(stack, folder, agent, python(DETACHING), *options) as process:
        wait_for_progress(folder, "main", "detached")
        inside = psutil.Process(process.pid).children(recursive=True)
        if is_halted:
            assert stack.control("halt", agents=[agent], wait=60)["confirmed"]
            assert_still(folder, ["main", "detached"])
            before = sizes(folder, ["main", "detached"])

        process.kill()

        wait_until_gone(inside)
    assert len(inside) >= 3
    assert not is_halted or sizes(folder, ["main", "detached"]) == before
    [stop] = stack.events("brake", agent=agent, where=lambda each: each["wake.brake.action"] == "sandbox-stop")
    assert stop.payload["reason"] == "wake run was killed"
    wait_for(lambda: state_of(stack, agent) is None)


def test_a_halt_says_so_when_a_sandbox_does_not_confirm_and_a_signal_ends_a_frozen_one(stack, agent, folder):
    script = "signal.signal(signal.SIGTERM, lambda *_: open('handled', 'w')); tick('main')"
    with running(stack, folder, agent, python(script)) as process:
        wait_for_progress(folder, "main")
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)

        done = stack.wake("halt", agent, "--wait", "100ms", status=1)

        assert "is NOT known to be frozen: its `wake run` has not answered" in done.stderr
        assert state_of(stack, agent) == "freezing"
        process.send_signal(signal.SIGCONT)
        wait_for(lambda: state_of(stack, agent) == "frozen")
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert not (folder / "handled").exists()


def test_a_lift_waits_for_the_thaw_unless_another_halt_prevents_it(stack, agent, folder):
    with running(stack, folder, agent, python("tick('main')")) as process:
        wait_for_progress(folder, "main")
        first, second = (stack.control("halt", agents=[agent], wait=60)["id"] for _ in range(2))
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        assert stack.control("lift", id=first)["notes"] == [f"{second} still halts {agent}"]

        done = stack.wake("lift", second, "--wait", "100ms", status=1)

        assert "is NOT known to be thawed: its `wake run` has not answered" in done.stderr
        assert (state_of(stack, agent), second in stack.wake("halts").stdout) == ("thawing", False)
        process.send_signal(signal.SIGCONT)
        wait_for_progress(folder, "main")


def test_the_freezers_own_stop_signal_does_not_pass_for_ctrl_z():
    process = SandboxProcess([find_bubblewrap(), "--bind", "/", "/"], Ports(0, 0, 0, 0), [0, 1, 2], {})
    with process.channel, ExitStack() as opened:
        opened.callback(process.end)
        for each in process.listeners:
            opened.enter_context(each)
        process.launch(["/bin/sleep", "600"], {}, [])
        process.signal_all(signal.SIGSTOP)
        wait_for(process.is_stopped)
        process.signal_all(signal.SIGCONT)
        process.signal(signal.SIGKILL)

        assert process.channel.recv(64) == b""
    assert wait_for(process.status) == 128 + signal.SIGKILL


def test_signals_input_and_exit_status_pass_through(stack, agent, folder):
    script = """
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"user\\n"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        print(input())
        tick("main")
    """
    with running(stack, folder, agent, python(script)) as process:
        print("hello", file=process.stdin, flush=True)
        assert process.stdout.readline() == "hello\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "user\n"
        process.terminate()
        assert process.wait(PATIENCE) == 7

    run(stack, folder, agent, ["sh", "-c", "kill -KILL $$"], status=128 + signal.SIGKILL)
    assert "can't run 'no-such-program'" in run(stack, folder, agent, ["no-such-program"], status=127).stderr


class Screen:
    """A terminal with an interactive shell on it."""

    def __init__(self):
        self.master, self.slave = os.openpty()
        self._unread = ""

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        while text not in self._unread:
            assert select.select([self.master], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self.master, 4096).decode(errors="replace")
        self._unread = self._unread.partition(text)[2]


def test_the_terminal_passes_through_and_cannot_be_typed_into(stack, agent, folder):
    script = """
        import fcntl, termios
        os.fork() or (os.setsid(), tick("detached"))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("size", *termios.tcgetwinsize(0))
        signal.sigwait([signal.SIGWINCH])
        print("size", *termios.tcgetwinsize(0))
        while input() != "inject":
            print("alive")
        for byte in b"touch injected\\n":
            works(fcntl.ioctl, 0, termios.TIOCSTI, bytes([byte]))
        print("tried")
        time.sleep(600)
    """
    (folder / "agent.py").write_text(python(script)[-1])
    screen, line = Screen(), " ".join(run_command(stack, agent, [sys.executable, "-Su", "agent.py"]))
    termios.tcsetwinsize(screen.master, (30, 100))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen.slave)
    shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    with running(None, folder, agent, None, line=shell, env={"PS1": "ready> "}, **streams):
        screen.expect("ready> ")
        mode = termios.tcgetattr(screen.slave)
        screen.type(f"{line}\n")
        screen.expect("size 30 100")
        termios.tcsetwinsize(screen.master, (40, 120))
        screen.expect("size 40 120")
        wait_for_progress(folder, "detached")

        screen.type("\x1a")
        screen.expect("Stopped")
        wait_for(lambda: state_of(stack, agent) == "suspended")
        halt = stack.control("halt", agents=[agent], wait=60)
        assert halt["confirmed"]
        before = sizes(folder, ["detached"])
        screen.type("fg\n")
        screen.expect(f"is frozen: {halt['id']}")
        assert sizes(folder, ["detached"]) == before
        stack.control("lift", id=halt["id"])
        screen.expect("runs again")
        wait_for_progress(folder, "detached")
        screen.type("\r")
        screen.expect("alive")

        screen.type("inject\r")
        screen.expect("tried")
        screen.type("\x03")
        screen.expect("ready> ")
        screen.type("echo status $?\n")
        screen.expect("status 130")
        assert termios.tcgetattr(screen.slave) == mode
    assert not (folder / "injected").exists()


def test_the_last_program_of_a_pipeline_gets_the_keys_that_it_asks_for(stack, agent, folder):
    script = """
        import tty
        mode = tty.setraw(keys := os.open("/dev/tty", os.O_RDWR))
        print("got", input())
        print("key", os.read(keys, 1))
        tty.tcsetattr(keys, tty.TCSANOW, mode)
        os.kill(0, signal.SIGTSTP)
    """
    (folder / "agent.py").write_text(python(script)[-1])
    screen, line = Screen(), " ".join(run_command(stack, agent, [sys.executable, "-Su", "agent.py"]))
    streams, mode = dict.fromkeys(("stdin", "stdout", "stderr"), screen.slave), termios.tcgetattr(screen.slave)
    shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    with running(None, folder, agent, None, line=shell, **streams):
        screen.type(f"echo piped | {line}\n")
        screen.expect("got piped")
        wait_for(lambda: termios.tcgetattr(screen.slave) != mode)
        screen.type("q")
        screen.expect("key b'q'\r\n")
        screen.expect("Stopped")
        screen.type("fg; echo status $?\n")
        screen.expect("status 0")
        assert termios.tcgetattr(screen.slave) == mode


def test_losing_the_gateway_freezes_and_regaining_it_thaws(stack, agent, folder):
    with running(stack, folder, agent, python(DETACHING)) as process:
        wait_for_progress(folder, "main", "detached")
        actions(stack, agent, 1)

        stack.kill_gateway()

        try:
            wait_for(lambda: "is frozen: the gateway is out of reach" in said(process))
            assert_still(folder, ["main", "detached"])
        finally:
            stack.start_gateway()
        assert_halts_hold(stack, folder, agent, ["main", "detached"], rounds=1)
        assert actions(stack, agent, 5) == ["start", "freeze", "thaw", "freeze", "thaw"]


def test_a_halt_on_another_replica_waits_for_the_freeze(postgres, tmp_path, agent, folder):
    toml = f'[state]\nurl = "{postgres.database()}"\n'
    with Stack(tmp_path / "one", toml, collector=False) as one:
        shutil.copytree(one.home, tmp_path / "two" / ".wake", ignore=shutil.ignore_patterns("spool"))
        with Stack(tmp_path / "two", toml, collector=False) as two, running(one, folder, agent, python(DETACHING)):
            wait_for_progress(folder, "main", "detached")
            wait_for(lambda: state_of(two, agent) == "running")

            halt = two.control("halt", agents=[agent], force=True, wait=60)

            assert halt["confirmed"]
            assert_still(folder, ["main", "detached"])
            wait_for(lambda: state_of(two, agent) == "frozen")
            assert two.control("lift", id=halt["id"], wait=60)["notes"][0].startswith(f"Thawed {agent}")
