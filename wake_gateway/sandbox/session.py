"""Runs one command to its end: it lets the sandbox run only while the gateway says so, and reports each change."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from wake.schema.events import new_event_id
from wake_collector.errors import WakeError
from wake_gateway.brake.control.client import GatewayDown
from wake_gateway.sandbox import link
from wake_gateway.sandbox.attachment import Attachment, attach_in_background
from wake_gateway.sandbox.files.watch import GuardWatch
from wake_gateway.sandbox.freezer import Freezer
from wake_gateway.sandbox.link import REPLACED, Change, Notice, Order, Report, SandboxSpec
from wake_gateway.sandbox.process import SandboxProcess
from wake_gateway.sandbox.terminal import Terminal

TICK_SECONDS = 0.5
RETRY_SECONDS = 0.25
LAST_REPORT_SECONDS = 10

LOST, SUSPENDED = "the gateway is out of reach", "suspended"

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (*_ENDING_SIGNALS, signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2)


class Session:
    """The life of one sandbox. `launch` starts its command, `attach` makes a new link, and `show` prints a line."""

    def __init__(
        self,
        spec: SandboxSpec,
        process: SandboxProcess,
        terminal: Terminal,
        watch: GuardWatch,
        *,
        launch: Callable[[], None],
        attach: Callable[[], Attachment],
        show: Callable[[str], None],
    ) -> None:
        self._spec, self._process, self._terminal, self._watch = spec, process, terminal, watch
        self._launch, self._attach, self._print = launch, attach, show
        self._freezer = Freezer(process.init_pid, process.signal_all)
        self._printer = ThreadPoolExecutor(1)
        self._notices: list[str] = []
        self._order: Order | None = None
        """The last one on the current link. There is none while the gateway is out of reach."""
        self._heard = time.monotonic()
        self._reattaching: asyncio.Task[None] | None = None
        self._changes: list[Change] = []
        self._count = 0
        self._reported: Report | None = None
        self._frozen_by: str | None = None
        self._problem = ""
        self._has_started = self._is_ending = self._has_ended = False
        self._expects_stop = self._may_have_stopped = self._is_suspended = self._is_resuming = False
        self._end_status: int | None = None
        self._stirred = asyncio.Event()

    async def run(self, attachment: Attachment) -> int:
        """Returns the command's exit status."""
        loop = asyncio.get_running_loop()
        self._handle_signals()
        loop.add_reader(self._process.channel, self._on_channel)
        self._watch.start(self._process.init_pid, self._settle)
        self._begin(attachment)
        try:
            while (status := self._process.status()) is None:
                await self._pause(TICK_SECONDS)
                self._tick()
        finally:
            self._is_ending = True
            self._process.end()
            self._terminal.release()
        status = self._end_status or status
        self._terminal.close()
        self._problem = ""
        await self._report_end(status)
        # A full-screen program will have drawn over them.
        for notice in self._notices if self._terminal.is_interactive else ():
            self._show(notice)
        self._printer.shutdown()
        return status

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stirred.wait(), seconds)
        self._stirred.clear()

    def _tick(self) -> None:
        if self._is_ending:
            self._freezer.collect_all()
            return
        self._freezer.collect()
        self._on_link()
        if self._reattaching is None and time.monotonic() - self._heard > link.SILENCE_SECONDS:
            self._reattach()
        self._settle()
        if self._may_have_stopped and not self._frozen_by:
            self._may_have_stopped = False
            terminal = self._terminal
            if (terminal.is_raw or terminal.has_lent_keys or self._expects_stop) and self._process.is_stopped():
                self._suspend()

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in _PASSED_SIGNALS:
            # One that is ignored, as under nohup, stays so.
            if signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._on_signal, number)
        loop.add_signal_handler(signal.SIGWINCH, self._terminal.resize)
        for number in (signal.SIGCHLD, signal.SIGCONT):
            loop.add_signal_handler(number, self._stirred.set)
        # A stopped `wake run` could not freeze its sandbox.
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)

    def _on_signal(self, number: int) -> None:
        if self._has_started and not self._frozen_by:
            self._expects_stop |= number == signal.SIGTSTP
            self._process.signal(number)
        elif number in _ENDING_SIGNALS:
            # It must not be thawed in order to handle the signal.
            self._end(128 + number)
        elif number == signal.SIGTSTP:
            self._suspend()

    def _on_channel(self) -> None:
        has_stopped = b""
        with suppress(OSError):
            has_stopped = self._process.channel.recv(64)
        if not has_stopped:
            asyncio.get_running_loop().remove_reader(self._process.channel)
            self._end(None)
        else:
            self._may_have_stopped = True
            self._stirred.set()

    def _end(self, status: int | None) -> None:
        self._is_ending, self._end_status = True, self._end_status or status
        self._process.end()
        self._stirred.set()

    def _suspend(self) -> None:
        """Ctrl-Z. A stopped `wake run` hears of no halt, so all is frozen until it has asked the gateway anew."""
        self._is_suspended, self._expects_stop = True, False
        self._settle()
        if not self._problem:
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            stops_job = self._terminal.is_interactive or self._terminal.has_lent_keys
            os.kill(0 if stops_job else os.getpid(), signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
        # It stays frozen, and will run when it is thawed.
        self._process.resume()
        self._is_suspended, self._is_resuming = False, True
        self._reattach()

    def _begin(self, attachment: Attachment) -> None:
        self._link, self._reported, self._heard = attachment, None, time.monotonic()
        attachment.begin(self._spec, self._process.listeners)
        asyncio.get_running_loop().add_reader(attachment.connection, self._on_link)

    def _on_link(self) -> None:
        if self._reattaching is not None:
            return
        if (messages := self._link.receive()) is None:
            if self._has_ended and not self._changes:
                # Attaching again would list a sandbox that has gone, and a halt would wait for it.
                asyncio.get_running_loop().remove_reader(self._link.connection)
                return
            self._reattach()
            messages = []
        for message in messages:
            if isinstance(message, Notice):
                self._notices.append(message.text)
                self._show(message.text)
            else:
                self._order, self._heard = message, time.monotonic()
                self._changes = [each for each in self._changes if each.number > message.recorded]
        if self._is_ending:
            self._stirred.set()
        elif messages or self._reattaching:
            self._settle()

    def _reattach(self) -> None:
        self._order = None
        if self._reattaching is None:
            asyncio.get_running_loop().remove_reader(self._link.connection)
            self._reattaching = asyncio.create_task(self._keep_attaching())

    async def _keep_attaching(self) -> None:
        """The old link stays open until then, or a gateway that was only slow would take the run for ended."""
        told = ""
        while True:
            try:
                attachment = await attach_in_background(self._attach)
                break
            except (WakeError, OSError) as error:
                if not isinstance(error, GatewayDown) and str(error) != told:
                    self._show(f"waiting for the gateway: {(told := str(error))}")
                self._is_resuming = False
                await asyncio.sleep(RETRY_SECONDS)
        self._link.connection.close()
        self._reattaching = None
        self._begin(attachment)

    def _cause(self) -> str | None:
        """Why the sandbox may not run."""
        if self._is_suspended or (self._order is None and self._is_resuming):
            return SUSPENDED
        return LOST if self._order is None else self._order.freeze

    def _settle(self) -> None:
        if self._is_ending:
            return
        cause = self._cause()
        if self._has_started and self._watch.is_disturbed():
            was_frozen = bool(self._frozen_by) and not self._problem
            self._freeze(cause or REPLACED)
            cause = cause or (None if self._mend(was_frozen) else REPLACED)
        if self._is_ending:
            return
        if cause is None:
            self._let_run()
        elif self._has_started:
            self._freeze(cause)
        self._report()

    def _mend(self, was_frozen: bool) -> bool:
        try:
            return not self._problem and self._watch.mend(self._show, was_frozen=was_frozen)
        except (WakeError, OSError) as error:
            self._show(f"ended {self._spec.agent}: {error}")
            self._end(1)
            return False

    def _freeze(self, cause: str) -> None:
        is_new = cause != self._frozen_by
        if self._frozen_by is None or self._problem or self._freezer.needs_checking:
            problem, self._problem = self._problem, self._freezer.freeze()
            if self._problem and not problem:
                self._show(f"{self._spec.agent} is not wholly frozen: {self._problem}")
        if cause != REPLACED:
            self._terminal.release()
        if self._frozen_by is None:
            self._note("freeze", cause)
        self._frozen_by = cause
        if is_new and cause not in (SUSPENDED, REPLACED):
            undo = (
                f"`wake lift {cause}` thaws it"
                if cause.startswith("halt-")
                else "It thaws once `wake status` is healthy"
            )
            self._show(f"{self._spec.agent} is frozen: {cause}. {undo}, and Ctrl-C ends it.")

    def _let_run(self) -> None:
        if self._frozen_by not in (None, SUSPENDED, REPLACED):
            self._show(f"{self._spec.agent} runs again.")
        self._terminal.take()
        if not self._has_started:
            self._has_started = True
            self._note("start", "")
            self._report()
            self._launch()
        if self._freezer.is_holding:
            self._freezer.thaw()
        if self._frozen_by:
            self._note("thaw", f"after: {self._frozen_by}")
        self._frozen_by, self._problem, self._is_resuming = None, "", False

    def _note(self, action: Literal["start", "stop", "freeze", "thaw"], reason: str) -> None:
        self._count += 1
        self._changes.append(Change(self._count, new_event_id(), action, time.time_ns(), reason))

    def _report(self) -> None:
        if self._order is None:
            return
        state: link.State = "suspended" if self._is_suspended else "frozen"
        if self._problem:
            state = "freezing"
        elif self._has_started and not self._frozen_by:
            state = "running"
        report = Report(self._order.serial, state, self._problem, self._changes[: link.MAX_CHANGES])
        if report != self._reported and self._link.send(report):
            self._reported = report

    async def _report_end(self, status: int) -> None:
        self._note("stop", f"exit status {status}")
        self._has_ended = True
        # A gateway that has gone is not waited for.
        deadline = time.monotonic() + (RETRY_SECONDS if self._reattaching else LAST_REPORT_SECONDS)
        while self._changes and time.monotonic() < deadline:
            self._report()
            await self._pause(RETRY_SECONDS)
        if self._changes:
            lost = ", ".join(each.action for each in self._changes)
            self._show(f"the gateway is out of reach, so the log lacks these events of {self._spec.id}: {lost}")

    def _show(self, text: str) -> None:
        self._printer.submit(self._print, text)
