"""Ports and waiting, for tests that run side by side."""

import fcntl
import socket
import tempfile
import time
from pathlib import Path

# Below the range from which the kernel picks clients' ports, so that none is taken between here and the bind.
FIRST, COUNT = 12000, 18000
PATIENCE = 90


def free_port():
    """A loopback port that no other test process on this machine is given for a long while."""
    with (Path(tempfile.gettempdir()) / f"wake-test-ports-{Path.home().name}").open("a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0)
        turn = int(counter.read() or 0)
        while True:
            turn = (turn + 1) % COUNT
            with socket.socket() as probe:
                try:
                    probe.bind(("127.0.0.1", FIRST + turn))
                except OSError:
                    continue
            counter.truncate(0)
            counter.write(str(turn))
            return FIRST + turn


def wait_for(condition, what="the condition", patience=PATIENCE):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
