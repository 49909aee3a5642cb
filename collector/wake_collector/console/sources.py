"""The console's dependencies, and how it calls them without blocking."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec

from wake_collector.console.reports import Reports
from wake_collector.errors import WakeError
from wake_collector.log.reader import NoLog

ANSWER_SECONDS = 8


class GatewayUnreachable(WakeError):
    """The request never got to the gateway, so it changed nothing."""


class NoParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of an endpoint's parameters."""


class Lookup(msgspec.Struct, frozen=True):
    """A value, or the `problem` that kept it from being fetched. The page must not show a problem as empty."""

    value: Any = None
    problem: str | None = None


class Sources(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that the console reads or calls. The command line supplies it."""

    home: Path
    log: str
    control: Callable[..., Any]
    """Calls a method of the control API, and raises GatewayUnreachable or another WakeError."""
    gateway_health: Callable[[], object]
    collector_health: Callable[[], object]
    reports: Reports
    wake: Sequence[str]
    """The start of a command line that runs `wake` with this configuration."""


async def in_thread[T](work: Callable[[], T]) -> T:
    """Uses a new thread and not a pool, so a halt never queues behind slow queries and Ctrl-C never waits for one."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def look_up(ask: Callable[[], object], seconds: float | None = ANSWER_SECONDS) -> Lookup:
    try:
        return Lookup(await asyncio.wait_for(in_thread(ask), seconds))
    except TimeoutError:
        return Lookup(problem=f"no answer in {seconds} seconds")
    except NoLog:
        return Lookup()
    except (WakeError, OSError) as error:
        return Lookup(problem=str(error))
