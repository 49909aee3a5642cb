"""Runs the gateway, the collector and the indexer as child processes, for `wake up` and the demo."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Self

from wake_collector.errors import WakeError
from wake_gateway.config.file import Config

START_SECONDS = 120
STOP_SECONDS = 60
RESTART_SECONDS = 5
INDEXER_RESTART_SECONDS = 60


class ChildProcess:
    """A running `wake gateway`, `collector` or `indexer`. Its output goes to `show`, except for its ready line."""

    def __init__(self, name: str, config: Config, show: Callable[[str], None]) -> None:
        self.name = name
        self.started = time.monotonic()
        self._ready = threading.Event()
        self._lines: list[str] = []
        self._show = show
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "wake_gateway", "--supervised", name, "--config", str(config.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # Ctrl-C must reach the supervisor alone, or the collector would stop before the last events arrive.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        while not self._ready.wait(0.02):
            if self.process.poll() is not None:
                self._reader.join()
                told = [line.partition("wake: ")[2] for line in self._lines if "wake: " in line]
                raise WakeError(f"the {self.name} didn't start: " + "\n".join(told or self._lines))
            if time.monotonic() - self.started > START_SECONDS:
                raise WakeError("\n".join([f"the {self.name} isn't ready after {START_SECONDS} s", *self._lines]))

    def stop(self, seconds: float) -> None:
        self.process.terminate()
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._reader.join()

    def _read(self) -> None:
        for line in map(str.rstrip, self.process.stdout or ()):
            if self._ready.is_set():
                self._show(f"{self.name}: {line}")
            elif f"{self.name} ready" in line.lower() or "standing by" in line.lower():
                for earlier in self._lines:
                    if "Loading script" not in earlier:
                        self._show(f"{self.name}: {earlier}")
                self._ready.set()
            else:
                self._lines.append(line)


class Supervisor:
    """Starts the gateway and the collector. On exit it stops the gateway first, so that its last events are logged."""

    def __init__(self, config: Config, show: Callable[[str], None]) -> None:
        self._config = config
        self._show = show
        self._children: dict[str, ChildProcess] = {}

    def __enter__(self) -> Self:
        try:
            for name in ("gateway", "collector"):
                self._start(name)
            for child in self._children.values():
                child.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.stop(self._config.gateway.drain.seconds + STOP_SECONDS)

    def watch(self) -> None:
        """Runs until the gateway dies, and then raises. A collector or an indexer that dies is started again."""
        if self._config.log.background_index:
            self._start("indexer")
        while True:
            time.sleep(0.2)
            gateway, collector, *indexers = self._children.values()
            if (status := gateway.process.poll()) is not None:
                raise WakeError(f"the gateway ended with status {status}, so no agent's call goes through")
            if collector.process.poll() is not None and time.monotonic() - collector.started > RESTART_SECONDS:
                self._show("The collector ended. Starting it again; events wait in the spool.")
                self._start("collector")
            for indexer in indexers:
                if indexer.process.poll() is not None and time.monotonic() - indexer.started > INDEXER_RESTART_SECONDS:
                    self._show("The indexer ended. Starting it again; `wake why` works without it.")
                    self._start("indexer")

    def _start(self, name: str) -> None:
        self._children[name] = ChildProcess(name, self._config, self._show)


def stop_with_supervisor() -> None:
    """Runs on a thread of a child, and stops it when the supervisor dies. An orphan would keep its ports."""
    os.read(sys.stdin.fileno(), 1)
    # Nobody reads its output now, and a failed print must not interrupt its shutdown.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    os.kill(os.getpid(), signal.SIGTERM)
