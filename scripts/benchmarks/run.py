"""What `wake run` adds to the start of a command, when Wake is up."""

import subprocess
import time

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic.proxies import Bench, side_by_side
from tests.support.sandboxes import environment, run_command
from tests.support.stdio_server import stdio_route

COMMAND = ["date", "+%s.%N"]


def rows(quick):
    with Bench() as bench:
        stack = bench.wake(more=stdio_route("piped", ["cat"])).stack
        (folder := bench.folder / "project").mkdir()
        line, env = run_command(stack, "support", COMMAND), environment(folder)

        def until_start(command):
            began = time.time()
            return float(subprocess.check_output(command, cwd=folder, env=env, stdin=subprocess.DEVNULL)) - began

        def until_exit(command):
            began = time.perf_counter()
            until_start(command)
            return time.perf_counter() - began

        start, whole = side_by_side(
            2 if quick else 15,
            lambda: until_start(line) - until_start(COMMAND),
            lambda: until_exit(line) - until_exit(COMMAND),
        )
    yield Row("`wake run` with Wake up, time added before the command starts", start, "s", at_most=1)
    yield Row("The same, with its exit and the last event", whole, "s")
