"""One server's process: lines in, lines out, and an end that takes its descendants with it."""

import asyncio
import marshal
import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Protocol, cast

from wake_gateway.config.gateway import RouteSettings
from wake_gateway.protocols.http import MAX_BODY_BYTES, size_in_words
from wake_gateway.transport.stdio import keeper
from wake_gateway.transport.stdio.stderr import StderrLog

GRACE_SECONDS = 1
"""A server that is asked to stop has this long after its stdin closes, and again after SIGTERM."""
STDERR_BYTES_PER_SECOND = 4 << 20
"""A server that writes more than this to stderr has to wait, so that the gateway keeps its time for calls."""
_PIPE_BYTES, _LARGEST_PIPE_BYTES = 64 << 10, 1 << 20
_STDIN, _STDERR = 0, 2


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
        self._stdout: int | None = None
        """Read here, since asyncio would take a second turn of the loop to hand over each answer."""
        self._lifeline: int | None = None
        self._unsent = bytearray()
        self._partial = bytearray()
        self._starting = self._loop.create_task(self._start(settings, delay))

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent) + (0 if self._stdin is None else self._stdin.get_write_buffer_size())

    def write(self, line: bytes, may_wait: bool = False) -> None:
        """With `may_wait`, the lines of one turn of the loop share a system call."""
        if self._stdin is None or self._unsent:
            self._unsent += line
        elif may_wait:
            self._unsent += line
            self._loop.call_soon(self._flush)
        elif not self._stdin.is_closing():
            self._stdin.write(line)

    def set_reading(self, is_reading: bool) -> None:
        if self._stdout is None:
            return
        if is_reading:
            self._loop.add_reader(self._stdout, self._read)
        else:
            self._loop.remove_reader(self._stdout)

    def stop(self) -> None:
        """In the order that MCP asks for, so that the server can save its work."""
        if self._stdin is None:
            self.kill()
            return
        self._flush()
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
            with ExitStack() as theirs:
                watched, self._lifeline = os.pipe()
                theirs.callback(os.close, watched)
                self._stdout, stdout = os.pipe()
                theirs.callback(os.close, stdout)
                os.set_blocking(self._stdout, False)
                command = (sys.executable, "-I", "-S", "-X", "utf8", keeper.__file__, str(watched), str(len(launch)))
                await self._loop.subprocess_exec(
                    lambda: self, *command, stdout=stdout, pass_fds=[watched], start_new_session=True, env={}
                )
        except OSError as error:
            self._fail(f"the server could not be started ({error.strerror})")
            self._end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(_STDIN))
        self.set_reading(True)
        self._flush() if self._listener else self._stdin.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        assert self._transport is not None
        self._stderr.feed(data)
        stderr = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(_STDERR))
        stderr.pause_reading()
        self._loop.call_later(len(data) / STDERR_BYTES_PER_SECOND, stderr.resume_reading)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        if unsent and self._listener is not None:
            self.write(bytes(unsent))

    def _read(self) -> None:
        if self._stdout is None:
            return
        try:
            data = os.read(self._stdout, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._close_stdout()
            self._fail_unless_it_exits("the server closed its stdout")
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
        if fd == _STDIN:
            self._fail_unless_it_exits("the server closed its stdin")

    def process_exited(self) -> None:
        """Its last output may still be in the pipes. If the keeper was killed, so may the server be alive."""
        assert self._transport is not None
        with suppress(OSError):
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
        self._loop.call_later(GRACE_SECONDS, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        assert self._transport is not None
        self._transport.close()
        self._stderr.close()
        for _ in range(_LARGEST_PIPE_BYTES // _PIPE_BYTES):
            self._read()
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

    def _fail_unless_it_exits(self, reason: str) -> None:
        """Most often it has exited, and its status will say more."""
        self._loop.call_later(2 * GRACE_SECONDS, self._fail, reason)

    def _close_stdout(self) -> None:
        if self._stdout is not None:
            self._loop.remove_reader(self._stdout)
            os.close(self._stdout)
            self._stdout = None

    def _end(self) -> None:
        self._close_stdout()
        self.kill()
        self.ended.set_result(None)


def _in_words(status: int) -> str:
    if status == keeper.NOT_STARTED:
        return "the server's command, or a program that it needs, could not be run. Check its route's command and PATH"
    if status < 0 or keeper.SIGNALLED < status < keeper.SIGNALLED + signal.NSIG:
        return f"the server was ended by signal {-status if status < 0 else status - keeper.SIGNALLED}"
    return f"the server exited with status {status}"
