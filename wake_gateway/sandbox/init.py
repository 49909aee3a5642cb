"""The first process of a sandbox. It opens the gateway's ports, starts the command, and signals it for `wake run`.

It runs as a script with only the standard library, and as process 1 it ignores the agent's signals. Its arguments are
the descriptors of its channel to `wake run` and of the command's stderr, and the ports to listen on. After the launch,
each byte from `wake run` is a signal's number, and each byte to it says that the command has stopped.
"""

import ctypes
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import sys
import termios
from contextlib import suppress
from typing import NoReturn

TO_ALL = 0x80
"""Added to a signal's number, sends it to every process in the sandbox."""
BACKLOG = 1024

_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT)
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219, "riscv64": 219}, 1
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_REFER, _RESOLVE_UNIX, _RESOLVE_UNIX_ABI = 1 << 13, 1 << 16, 9

_libc = ctypes.CDLL(None, use_errno=True)


def main() -> NoReturn:
    channel_fd, stderr, *ports = map(int, sys.argv[1:])
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The agent must not trace this process, which is what ends the sandbox when `wake run` dies.
    _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    listeners = [_listen(port) for port in ports]
    socket.send_fds(channel, [b"."], [each.fileno() for each in listeners])
    os.dup2(stderr, 2)
    os.close(stderr)
    try:
        size = int.from_bytes(channel.recv(4, socket.MSG_WAITALL))
        command, environment, host_sockets = marshal.loads(channel.recv(size, socket.MSG_WAITALL))
    except EOFError:
        sys.exit(1)
    if os.getpid() == 1:
        _leave_keyring()
        _refuse_host_sockets(host_sockets)
    wakeups, wake_up = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    terminal = _take_terminal()
    if (child := os.fork()) == 0:
        _become(command, environment, terminal)
    status = _supervise(child, channel, wakeups)
    if os.getpid() != 1:
        _kill_descendants()
    os._exit(status)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=BACKLOG)
    except OSError:
        return socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)


def _leave_keyring() -> None:
    """The login session's keyring may hold the user's credentials."""
    if number := _KEYCTL.get(os.uname().machine):
        _libc.syscall(number, _JOIN_SESSION_KEYRING, None)


def _refuse_host_sockets(allowed: list[str]) -> None:
    """Where Landlock can, refuses each Unix socket that was made outside, even in a shared folder."""
    if _libc.syscall(_LANDLOCK_CREATE, None, ctypes.c_size_t(0), 1) < _RESOLVE_UNIX_ABI:
        return
    rules = _checked(_libc.syscall(_LANDLOCK_CREATE, struct.pack("Q", _REFER | _RESOLVE_UNIX), ctypes.c_size_t(8), 0))
    # Any ruleset forbids moving files between folders, unless it says otherwise.
    for path, access in (("/", _REFER), *((each, _RESOLVE_UNIX) for each in allowed)):
        beneath = os.open(path, os.O_PATH)
        _checked(_libc.syscall(_LANDLOCK_ADD, rules, 1, struct.pack("=Qi", access, beneath), 0))
        os.close(beneath)
    _checked(_libc.syscall(_LANDLOCK_RESTRICT, rules, 0))
    os.close(rules)


def _checked(result: int) -> int:
    if result < 0:
        sys.exit(f"wake: can't shut the host's sockets out: {os.strerror(ctypes.get_errno())}")
    return result


def _take_terminal() -> int | None:
    """Any terminal among the standard streams is the sandbox's own."""
    with suppress(PermissionError):
        os.setsid()
    terminal = next(filter(os.isatty, range(3)), None)
    if terminal is not None:
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    return terminal


def _become(command: list[str], environment: dict[str, str], terminal: int | None) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if terminal is not None:
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(terminal, os.getpid())
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTOU, signal.SIGTTIN):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        advice = ". If it is outside the working folder, add --read PATH" * (is_missing and os.getppid() == 1)
        print(f"wake: can't run {command[0]!a}: {error.strerror}{advice}", file=sys.stderr, flush=True)
        os._exit(127 if is_missing else 126)
    finally:
        os._exit(126)


def _supervise(child: int, channel: socket.socket, wakeups: int) -> int:
    """Returns the command's exit status as a shell gives it, or 1 once `wake run` has gone."""
    is_freezing = False
    while True:
        ready = select.select([channel.fileno(), wakeups], [], [])[0]
        if wakeups in ready:
            os.read(wakeups, 4096)
        while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if changed[0] == child and not os.WIFSTOPPED(changed[1]):
                status = os.waitstatus_to_exitcode(changed[1])
                return status if status >= 0 else 128 - status
            # `wake run` would take the freezer's own SIGSTOP for Ctrl-Z, and suspend itself after the thaw.
            if changed[0] == child and not is_freezing:
                with suppress(OSError):
                    channel.send(b".", socket.MSG_DONTWAIT)
        if channel.fileno() in ready:
            numbers = b""
            with suppress(OSError):
                numbers = channel.recv(64)
            if not numbers:
                return 1
            for number in numbers:
                if number >= TO_ALL:
                    is_freezing = number - TO_ALL == signal.SIGSTOP
                _signal(child, number)


def _signal(child: int, number: int) -> None:
    with suppress(OSError):
        if number < TO_ALL:
            os.kill(-os.getpgid(child) if number in _TERMINAL_SIGNALS else child, number)
        # Outside a sandbox, this would reach every process of the user.
        elif os.getpid() == 1:
            os.kill(-1, number - TO_ALL)


def _kill_descendants() -> None:
    """With no sandbox to end them. Each one's orphans become this process's children in turn."""
    with suppress(ChildProcessError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as children:  # noqa: PTH123 (pathlib is slow to load)
                for each in children.read().split():
                    with suppress(PermissionError):
                        os.kill(int(each), signal.SIGKILL)
            os.wait()


if __name__ == "__main__":
    main()
