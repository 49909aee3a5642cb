"""One server's process: lines in, lines out, and an end that takes its descendants with it."""

import asyncio
import marshal
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol, cast

from wake_gateway.config.gateway import RouteSettings
from wake_gateway.protocols.http import MAX_BODY_BYTES, size_in_words
from wake_gateway.transport.stdio.stderr import StderrLog

GRACE_SECONDS = 1
"""A server that is asked to stop has this long after its stdin closes, and again after SIGTERM."""
_KEEPER = str(Path(__file__).with_name("keeper.py"))
_NOT_STARTED, _SIGNALLED = 127, 128
_STDIN, _STDOUT = 0, 1


class Listener(Protocol):
    """Takes what a process says and does, until it is told to stop."""

    def lines_received(self, lines: list[bytes]) -> None: ...

    def fail(self, reason: str) -> None: ...


class ServerProcess(asyncio.SubprocessProtocol):
    """A server under its keeper (`keeper.py`), in a process group of their own. It starts after `delay` seconds."""

    def __init__(self, settings: RouteSettings, stderr: StderrLog, listener: Listener, delay: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._stderr = stderr
        self._listener: Listener | None = listener
        self._transport: asyncio.SubprocessTransport | None = None
        self._stdin: asyncio.WriteTransport | None = None
        self._lifeline: int | None = None
        self._unsent = bytearray()
        self._partial = bytearray()
        self._starting = self._loop.create_task(self._start(settings, delay))

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent) if self._stdin is None else self._stdin.get_write_buffer_size()

    def write(self, line: bytes) -> None:
        if self._stdin is None:
            self._unsent += line
        elif not self._stdin.is_closing():
            self._stdin.write(line)

    def set_reading(self, is_reading: bool) -> None:
        if self._transport is not None:
            stdout = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(_STDOUT))
            stdout.resume_reading() if is_reading else stdout.pause_reading()

    def stop(self) -> None:
        """In the order that MCP asks for, so that the server can save its work."""
        if self._stdin is None:
            self.kill()
            return
        self._stop_listening()
        self._stdin.close()
        self._loop.call_later(GRACE_SECONDS, self._signal_group, signal.SIGTERM)
        self._loop.call_later(2 * GRACE_SECONDS, self.kill)

    def kill(self) -> None:
        """The group is frozen before this returns. Only its keeper goes on, to find every descendant and kill it."""
        self._stop_listening()
        if self._transport is not None and self._transport.get_returncode() is None and self._lifeline is not None:
            self._signal_group(signal.SIGSTOP)
            with suppress(OSError):
                os.kill(self._transport.get_pid(), signal.SIGCONT)
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    async def _start(self, settings: RouteSettings, delay: float) -> None:
        await asyncio.sleep(delay)
        if self._listener is None:
            self._end()
            return
        path = settings.env.get("PATH", os.environ.get("PATH", os.defpath))
        self._unsent[:0] = launch = marshal.dumps((settings.command, settings.env, str(settings.cwd or "."), path))
        try:
            watched, self._lifeline = os.pipe()
            command = (sys.executable, "-I", "-S", "-X", "utf8", _KEEPER, str(watched), str(len(launch)))
            try:
                await self._loop.subprocess_exec(
                    lambda: self, *command, pass_fds=[watched], start_new_session=True, env={}
                )
            finally:
                os.close(watched)
        except OSError as error:
            self._fail(f"the server could not be started ({error.strerror})")
            self._end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(_STDIN))
        unsent, self._unsent = self._unsent, bytearray()
        self.write(bytes(unsent)) if self._listener else self._stdin.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self._stderr.feed(data)
        elif self._listener is not None:
            lines = data.split(b"\n")
            rest = lines.pop()
            if lines and self._partial:
                lines[0], self._partial = b"".join((self._partial, lines[0])), bytearray()
            self._partial += rest
            if len(self._partial) > MAX_BODY_BYTES:
                self._fail(f"the server printed a line longer than {size_in_words(MAX_BODY_BYTES)}")
            elif lines:
                self._listener.lines_received(lines)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd in (_STDIN, _STDOUT):
            # Most often it has exited, and its status will say more.
            closed = "stdout" if fd == _STDOUT else "stdin"
            self._loop.call_later(2 * GRACE_SECONDS, self._fail, f"the server closed its {closed}")

    def process_exited(self) -> None:
        """Its last output may still be in the pipes. If the keeper was killed, so may the server be alive."""
        assert self._transport is not None
        with suppress(OSError):
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
        self.set_reading(True)
        self._loop.call_later(GRACE_SECONDS, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        assert self._transport is not None
        self._transport.close()
        self._stderr.close()
        if self._partial and self._listener is not None:
            self._listener.lines_received([bytes(self._partial)])
        self._fail(_in_words(self._transport.get_returncode() or 0))
        self._end()

    def _signal_group(self, number: int) -> None:
        if self._transport is not None and self._transport.get_returncode() is None:
            with suppress(OSError):
                os.killpg(self._transport.get_pid(), number)

    def _stop_listening(self) -> None:
        self._listener, self._partial = None, bytearray()
        self.set_reading(True)

    def _fail(self, reason: str) -> None:
        if self._listener is not None:
            self._listener.fail(reason)

    def _end(self) -> None:
        self.kill()
        self.ended.set_result(None)


def _in_words(status: int) -> str:
    if status == _NOT_STARTED:
        return "the server's command, or a program that it needs, could not be run. Check its route's command and PATH"
    if status < 0 or _SIGNALLED < status < _SIGNALLED + signal.NSIG:
        return f"the server was ended by signal {-status if status < 0 else status - _SIGNALLED}"
    return f"the server exited with status {status}"
