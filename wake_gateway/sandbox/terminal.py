"""Gives the sandbox a terminal of its own, and copies between that and the operator's.

The agent never holds the operator's terminal, so it can't type into it with TIOCSTI, read it after the run, or signal
the jobs on it.
"""

import asyncio
import os
import select
import termios
import threading
import tty
from contextlib import suppress

READ_BYTES = 64 << 10


class Terminal:
    """The standard streams for the sandbox. Those that are no terminal pass as they are."""

    def __init__(self) -> None:
        outer = [each for each in range(3) if os.isatty(each)]
        self.streams = [0, 1, 2]
        self.is_present = bool(outer)
        self.is_interactive = {0, 1} <= set(outer)
        """Otherwise the operator's terminal goes on editing lines, as other programs of a pipeline expect."""
        self.is_raw = self._is_reading = False
        self.has_lent_keys = False
        """Whether a command that reads a pipe has been given the keys, Ctrl-Z among them."""
        if not outer:
            return
        self._outer = next((each for each in outer if each), 0)
        self._keys = 0 if 0 in outer else self._outer
        self._master, self._slave = os.openpty()
        self.streams = [self._slave if each in outer else each for each in range(3)]
        self._mode = termios.tcgetattr(self._outer)
        mode = termios.tcgetattr(self._outer if self._is_foreground() else self._slave)
        if not self.is_interactive:
            mode[tty.OFLAG] &= ~termios.OPOST
            mode[tty.LFLAG] &= ~termios.ECHO
        if 0 not in outer:
            # A line editor may hold the operator's terminal, and its mode must not pass for the command's.
            mode[tty.LFLAG] |= termios.ICANON
        termios.tcsetattr(self._slave, termios.TCSANOW, mode)
        self.resize()
        os.set_blocking(self._master, False)
        # A terminal that is slow to take output must not delay a freeze.
        self._output = threading.Thread(target=self._copy_output, daemon=True)
        self._output.start()

    def resize(self) -> None:
        if self.is_present:
            with suppress(termios.error):
                termios.tcsetwinsize(self._master, termios.tcgetwinsize(self._outer))

    def take(self) -> None:
        """Starts to pass the operator's keys on, unless this job is in the background."""
        is_piped = self.streams[0] == 0
        if is_piped and not self._wants_keys():
            self.release()
            return
        if self._is_reading or not self._is_foreground():
            return
        if self.is_interactive or is_piped:
            with suppress(termios.error):
                self._mode, self.is_raw = tty.setraw(self._keys, termios.TCSANOW), True
                if is_piped:
                    self.has_lent_keys = True
                    # The sandbox's terminal still leaves line ends to this one.
                    mode = termios.tcgetattr(self._keys)
                    mode[tty.OFLAG] = self._mode[tty.OFLAG]
                    termios.tcsetattr(self._keys, termios.TCSANOW, mode)
        self._is_reading = True
        asyncio.get_running_loop().add_reader(self._keys, self._copy_input)
        self.resize()

    def release(self) -> None:
        """Gives the terminal back as it was. Ctrl-C then reaches `wake run` itself."""
        if self._is_reading:
            self._is_reading = False
            asyncio.get_running_loop().remove_reader(self._keys)
        if self.is_raw:
            self.is_raw = False
            with suppress(termios.error):
                termios.tcsetattr(self._keys, termios.TCSANOW, self._mode)

    def close(self) -> None:
        """Call it once the sandbox has ended. It waits until the last output is shown."""
        if self.is_present:
            os.close(self._slave)
            self._output.join()
            self.release()

    def _wants_keys(self) -> bool:
        """Whether the last program of a pipeline reads keys from /dev/tty, as `less` and `claude` do."""
        return self.streams[1] != 1 and not termios.tcgetattr(self._slave)[tty.LFLAG] & termios.ICANON

    def _is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._outer) == os.getpgrp()
        except OSError:
            # It is not this process's controlling terminal, so it has no background.
            return True

    def _copy_input(self) -> None:
        try:
            data = os.read(self._keys, READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            self.release()
            return
        if not data and self.is_raw:
            self.release()
        else:
            self._type(data or self._mode[tty.CC][termios.VEOF])

    def _type(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        with suppress(BlockingIOError):
            data = data[os.write(self._master, data) :]
        if data:
            loop.remove_reader(self._keys)
            loop.add_writer(self._master, self._type, data)
        elif loop.remove_writer(self._master) and self._is_reading:
            loop.add_reader(self._keys, self._copy_input)

    def _copy_output(self) -> None:
        while select.select([self._master], [], []):
            try:
                data = os.read(self._master, READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return
            with suppress(OSError):
                while data and select.select([], [self._outer], []):
                    with suppress(BlockingIOError):
                        data = data[os.write(self._outer, data) :]
