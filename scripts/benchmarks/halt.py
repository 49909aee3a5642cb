"""The whole `wake halt` process, against a running gateway, beside `mitmdump --version`."""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator

from scripts.benchmarks.row import Row
from tests.support.stack import BIN, Stack


def timed(stack, *command):
    began = time.perf_counter()
    done = subprocess.run(command, cwd=stack.folder, env=stack.env, capture_output=True, check=True)
    return (time.perf_counter() - began) * 1000, done.stdout


def rows(quick: bool) -> Iterator[Row]:
    halts, baselines, ids = [], [], []
    with tempfile.TemporaryDirectory() as folder, Stack(folder, "[agents.support]", quiet=True) as stack:
        for _ in range(3 if quick else 9):
            baselines.append(timed(stack, BIN / "mitmdump", "--version")[0])
            took, output = timed(stack, BIN / "wake", "halt", "support", "--json")
            halts.append(took)
            ids.append(json.loads(output)["id"])
        assert [halt["id"] for halt in stack.control("halts")] == ids
    median = statistics.median
    yield Row("wake halt, whole process", median(halts), "ms", median(baselines), "mitmdump --version", at_most=0.5)
