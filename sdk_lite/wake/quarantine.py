"""The brake's rules, kept current in this process by a long poll of the gateway's rules port."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from typing import Final, NamedTuple
from urllib.parse import urlencode

import msgspec

from wake import process
from wake.endpoint import Endpoint, Unreachable
from wake.rules import RULES_FORMAT, RULES_PATH, Rules

STALE_RULES: Final = "stale-rules"

FIRST_FETCH_SECONDS: Final = 1.0
MAX_POLL_SECONDS: Final = 10.0
ANSWER_SECONDS: Final = 5.0
RETRY_SECONDS: Final = 0.25
# Names beyond these are enforced all the same, but `wake halt` doesn't wait for this process on their account.
MAX_NAMES: Final = 64
MAX_NAMES_BYTES: Final = 6000

log = logging.getLogger("wake")


class RulesHealth(NamedTuple):
    """`age` is the seconds since the gateway last answered, if it ever has."""

    fresh: bool
    age: float | None
    last_error: str | None


class _Format(msgspec.Struct):
    format: int = RULES_FORMAT


class Quarantine:
    """Holds the halts and quarantines in force. Rules older than `ttl` seconds refuse everything."""

    _held: tuple[Rules | None, float]

    def __init__(
        self, url: str, agent: str, ttl: float = 30.0, *, ca_file: str | os.PathLike[str] | None = None
    ) -> None:
        if not agent or not isinstance(agent, str):
            raise ValueError("a Quarantine needs its agent's name")
        if not ttl > 0:
            raise ValueError(f"ttl must be a positive number of seconds, not {ttl!r}")
        self.agent = agent
        self.ttl = ttl
        self._endpoint = Endpoint(url, RULES_PATH, ca_file)
        self._farewell = Endpoint(url, RULES_PATH, ca_file)
        self._names: tuple[str, ...] = (agent,)
        self._closed = threading.Event()
        self._reset()
        self._start()

    def rules(self) -> Rules | str:
        """The current rules, or else the id under which everything must be refused."""
        if not self._started.is_set():
            self._start()
        rules, fetched = self._held
        if rules is None or time.monotonic() - fetched > self.ttl:
            return STALE_RULES
        return rules.hidden_by or rules

    def watch(self, name: str) -> None:
        """Tells the gateway that this process also runs the agent `name`, so that a halt on it waits for this one."""
        if name in self._names or len(self._names) >= MAX_NAMES:
            return
        with self._lock:
            names = (*self._names, name)
            if name not in self._names and len(_query([("agent", each) for each in names])) <= MAX_NAMES_BYTES:
                self._names = names
                self._endpoint.interrupt()

    def health(self) -> RulesHealth:
        fresh = self.rules() != STALE_RULES
        rules, fetched = self._held
        return RulesHealth(fresh, None if rules is None else time.monotonic() - fetched, self._last_error)

    def close(self) -> None:
        """Stops polling and tells the gateway not to wait for this process. Everything is refused from then on."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._held = (None, 0.0)
        if self._thread is None:
            return
        self._endpoint.interrupt()
        self._thread.join(FIRST_FETCH_SECONDS)
        with contextlib.suppress(Unreachable):
            self._farewell.get(_query([*self._identity(self._names), ("leaving", "1")]), FIRST_FETCH_SECONDS)
        self._farewell.close()

    def exiting(self, seconds: float) -> None:
        self.close()

    def __enter__(self) -> Quarantine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def forked(self) -> None:
        """The parent's rules go too: a halt may be confirmed before the gateway has heard of this process."""
        self._endpoint.forked()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._started = threading.Event()
        self._thread: threading.Thread | None = None
        self._held = (None, 0.0)
        self._last_error: str | None = None
        self._process = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"

    def _start(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            if self._thread is None:
                process.reside(self)
                thread = threading.Thread(target=self._poll, name="wake-rules", daemon=True)
                thread.start()
                self._thread = thread
        self._started.wait(FIRST_FETCH_SECONDS)
        self._started.set()

    def _poll(self) -> None:
        told: tuple[str, ...] = ()
        warned = False
        while not self._closed.is_set():
            names = self._names
            try:
                # After a failure or with a new name, ask for an answer at once.
                self._fetch(names, min(self.ttl / 3, MAX_POLL_SECONDS) if names is told else 0)
            except Exception as error:
                told = ()
                if names is self._names and not self._closed.is_set():
                    self._last_error = str(error)
                    self._started.set()
                    if not warned and self.rules() == STALE_RULES:
                        warned = True
                        log.warning("Wake has no current rules, so it refuses what they govern: %s", error)
                    self._closed.wait(RETRY_SECONDS)
            else:
                told, self._last_error = names, None
                self._started.set()
                if warned:
                    warned = False
                    log.warning("Wake has current rules again")
        self._endpoint.close()

    def _fetch(self, names: tuple[str, ...], wait: float) -> None:
        fields = self._identity(names)
        if held := self._held[0]:
            fields += [("have", held.version), ("wait", f"{wait:g}")]
        asked = time.monotonic()
        answer = self._endpoint.get(_query(fields), wait + ANSWER_SECONDS)
        if answer.status != 200:
            raise ValueError(f"{self._endpoint.address} answered {answer}; is it the gateway's rules port?")
        if (found := msgspec.json.decode(answer.body, type=_Format).format) > RULES_FORMAT:
            raise ValueError(f"the gateway's rules have format {found}, which needs a newer wake-sdk-lite")
        rules = msgspec.json.decode(answer.body, type=Rules)
        with self._lock:
            if not self._closed.is_set():
                self._held = (rules, time.monotonic())
        if rules == held:
            # Something between here and the gateway may answer at once, and the poll must not spin.
            self._closed.wait(asked + min(wait, RETRY_SECONDS) - time.monotonic())

    def _identity(self, names: tuple[str, ...]) -> list[tuple[str, str]]:
        return [("process", self._process), *(("agent", name) for name in names)]


def _query(fields: list[tuple[str, str]]) -> str:
    return urlencode(fields, errors="replace")
