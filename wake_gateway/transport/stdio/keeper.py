"""Runs one server, and kills it and all that it started when it exits, or when the gateway's pipe closes.

This file runs as a script, in a process of its own, so it still acts after the gateway was killed. It imports little,
since there is one for each server. Its arguments are the pipe's descriptor, and the size of the launch on its stdin.
"""

import ctypes
import marshal
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

NOT_STARTED = 127
SIGNALLED = 128
"""As in a shell, a server that a signal ended has this plus the signal's number for its status."""
_PR_SET_CHILD_SUBREAPER = 36


def main(lifeline: int, launch_bytes: int) -> int:
    launch = b""
    while len(launch) < launch_bytes:
        if not (more := os.read(0, launch_bytes - len(launch))):
            return NOT_STARTED
        launch += more
    command, env, cwd, path = marshal.loads(launch)
    if sys.platform == "linux":
        # A process that detaches itself then becomes a child of this one, and can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # These come to the whole process group, and are for the server.
        signal.signal(number, lambda *_: None)
    try:
        os.chdir(cwd)
        server = subprocess.Popen(command, env=env, executable=_program(command[0], path))
    except OSError as error:
        print(f"can't run {command[0]} in {cwd}: {error.strerror}", file=sys.stderr)
        return NOT_STARTED
    os.close(0)
    os.close(1)
    threading.Thread(target=_kill_when_closed, args=(lifeline, server.pid), daemon=True).start()
    while (ended := os.wait())[0] != server.pid:
        pass
    _kill_descendants()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else SIGNALLED - status


def _program(name: str, path: str) -> str:
    found = (os.path.join(folder, name) for folder in path.split(os.pathsep))  # noqa: PTH118 (pathlib loads slowly)
    programs = (each for each in found if os.access(each, os.X_OK) and not os.path.isdir(each))  # noqa: PTH112
    return name if os.sep in name else next(programs, name)


def _kill_when_closed(lifeline: int, server: int) -> None:
    os.read(lifeline, 1)
    with suppress(OSError):
        os.kill(server, signal.SIGKILL)


def _kill_descendants() -> None:
    """Each that dies leaves its own children to this process, so this goes on until none is left."""
    with suppress(ChildProcessError):
        while sys.platform == "linux":
            os.waitpid(-1, os.WNOHANG)
            children = [int(name) for name in os.listdir("/proc") if _is_child(name)]  # noqa: PTH208
            for child in children:
                with suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)


def _is_child(name: str) -> bool:
    with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
        return name.isdigit() and int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid()
    return False


if __name__ == "__main__":
    parent = os.getppid()
    status = main(*map(int, sys.argv[1:]))
    if os.getppid() != parent:
        # The gateway has gone. Where descendants can't be found, their process group is all that is left to go by.
        os.killpg(0, signal.SIGKILL)
    os._exit(status)
