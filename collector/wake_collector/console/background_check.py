"""Checks that read the whole log. Each runs as a `wake` command of its own, so that the page never waits for it."""

import asyncio
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Any

import msgspec

# Between two runs, a check rests for this many times as long as the last run took, and at least for the seconds below.
REST_FACTOR = 10
REST_SECONDS = 5
UNCHANGED_REST_SECONDS = 300
MAX_FINDINGS = 500


class CheckResult(msgspec.Struct, frozen=True):
    """One finished run of a check. `report` is the command's JSON. When the command gave none, `error` says why."""

    report: dict[str, Any] | None = None
    error: str | None = None
    findings: int = 0
    size: int = 0
    """The number of entries in the log when the run began."""
    finished: float = 0
    seconds: float = 0


class BackgroundCheck:
    """Runs one command in the background, again and again, and keeps its latest result."""

    def __init__(self, command: Sequence[str], niceness: int = 0) -> None:
        self.last: CheckResult | None = None
        self._command = command
        self._niceness = niceness
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, size: int) -> None:
        if not self.is_running:
            self._task = asyncio.create_task(self._run(size))

    def start_if_due(self, size: int, *, is_urgent: bool = False) -> None:
        if last := self.last:
            least = UNCHANGED_REST_SECONDS if size == last.size and not is_urgent else REST_SECONDS
            if time.time() < last.finished + max(least, REST_FACTOR * last.seconds):
                return
        self.start(size)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self, size: int) -> None:
        began = time.monotonic()
        try:
            result = _read(*await self._output())
        except OSError as error:
            result = CheckResult(error=str(error))
        self.last = msgspec.structs.replace(result, size=size, finished=time.time(), seconds=time.monotonic() - began)

    async def _output(self) -> tuple[bytes, bytes]:
        process = await asyncio.create_subprocess_exec(*self._command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
        try:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + self._niceness)
            return await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _read(output: bytes, errors: bytes) -> CheckResult:
    try:
        report = json.loads(output)
    except ValueError:
        lines = errors.decode(errors="replace").strip().splitlines() or ["the check ended without an answer"]
        return CheckResult(error=lines[-1].removeprefix("wake: "))
    findings = report["findings"]
    return CheckResult(report | {"findings": findings[:MAX_FINDINGS]}, findings=len(findings))
