"""Runs the real `wake run`, with real bubblewrap."""

import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.ports import PATIENCE, wait_for
from tests.support.stack import BIN

# `tick(name)` adds a byte to that file for ever, as a sign of life.
PRELUDE = """
import json, os, signal, socket, sys, time
def tick(name):
    out = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    while True:
        os.write(out, b".")
        time.sleep(0.005)
def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
"""


@functools.cache
def _why_no_sandbox():
    if not shutil.which("bwrap"):
        return "needs bwrap: install bubblewrap"
    trial = ["bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--ro-bind", "/", "/", "--proc", "/proc"]
    done = subprocess.run([*trial, "true"], capture_output=True, text=True)
    return done.returncode and f"bubblewrap can't make a sandbox here: {done.stderr.strip()}"


def require_sandbox():
    if why := _why_no_sandbox():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)


def python(script, *arguments, isolated=True):
    """A command that runs this script, after the prelude."""
    options = ["-S"] * isolated
    return [sys.executable, *options, "-u", "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)]


def environment(folder, **variables):
    """With none of this machine's own variables, and a home of its own."""
    home = Path(folder).with_name(f"{Path(folder).name}-home")
    home.mkdir(exist_ok=True)
    return {"PATH": f"{BIN}:{os.defpath}", "HOME": str(home), "LANG": "C.UTF-8"} | variables


def run_command(stack, agent, command, options=()):
    config = ["--config", stack.path] if stack else []
    return [str(each) for each in (BIN / "wake", "run", agent, *config, *options, "--", *command)]


def run(stack, folder, agent, command, *options, status=0, env=None, input=""):
    """Runs it to its end. With no `stack`, it goes by the folder's wake.toml."""
    done = subprocess.run(
        run_command(stack, agent, command, options),
        cwd=folder,
        env=environment(folder, **env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "wake_gateway" not in done.stderr, done.stderr
    return done


def result(*arguments, **options):
    return json.loads(run(*arguments, **options).stdout)


@contextmanager
def running(stack, folder, agent, command, *options, env=None, **popen):
    """Its stderr goes to `said(process)`."""
    output = Path(folder).with_name(f"{Path(folder).name}-{os.urandom(3).hex()}.err")
    with output.open("w") as stderr:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        line = popen.pop("line", None) or run_command(stack, agent, command, options)
        process = subprocess.Popen(line, cwd=folder, env=environment(folder, **env or {}), **streams | popen)
    process.output = output
    with process:
        try:
            yield process
        finally:
            process.kill()
            print(said(process))


def said(process):
    return process.output.read_text()


def ask(process, line=""):
    """Sends the command a line, and gives the JSON of the line that it answers."""
    print(line, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def sizes(folder, names):
    return [path.stat().st_size if (path := folder / name).exists() else 0 for name in names]


def wait_for_progress(folder, *names):
    before = sizes(folder, names)
    wait_for(lambda: all(map(int.__lt__, before, sizes(folder, names))), f"progress in {names}")


def state_of(stack, agent):
    return next((each["state"] for each in stack.control("status")["sandboxes"] if each["agent"] == agent), None)


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)), "the end of the sandbox's processes")


def actions(stack, agent, count):
    """What the log says that the agent's sandboxes did."""
    found = stack.events("brake", agent=agent, count=count)
    assert all(each.entry.valid for each in found)
    return [each["wake.brake.action"].removeprefix("sandbox-") for each in found]
