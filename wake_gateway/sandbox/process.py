"""Starts bubblewrap and the sandbox's first process, and signals the command through it."""

import marshal
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from wake_collector.errors import WakeError
from wake_gateway.config.trust import marked_above
from wake_gateway.sandbox.freezer import children_of, is_stopped
from wake_gateway.sandbox.init import TO_ALL
from wake_gateway.sandbox.link import Ports

# With namespaces of its own, the agent could keep a view of the folder that no guard covers.
_ISOLATION = "--unshare-all --unshare-user --disable-userns --cap-drop ALL --die-with-parent --as-pid-1"
_SYSTEM_PATH = "/usr/bin:/bin:/usr/local/bin"
_ALTERNATIVE = "To run the command with nothing to keep it from going around Wake, add --no-sandbox"


def find_bubblewrap(writable: Sequence[Path] = ()) -> str:
    """Never one that an agent could have put on PATH."""
    if sys.platform != "linux":
        raise WakeError("`wake run` needs Linux. Here, give the agent a token and Wake's URLs: see docs/clients.md")
    for folder in map(Path, f"{_SYSTEM_PATH}:{os.environ.get('PATH', '')}".split(":")):
        if folder.is_absolute() and (found := shutil.which("bwrap", path=folder)):
            path = Path(found).resolve()
            if not (marked_above(path) or any(map(path.is_relative_to, writable))):
                return str(path)
    raise WakeError(f"can't make a sandbox, since bubblewrap is missing: `apt install bubblewrap`. {_ALTERNATIVE}")


def _in_memory(data: bytes) -> int:
    descriptor = os.memfd_create("wake")
    os.pwrite(descriptor, data, 0)
    return descriptor


class SandboxProcess:
    """A sandbox that is ready for its command. With no `bubblewrap` command line, it confines nothing."""

    def __init__(
        self, bubblewrap: Sequence[str], ports: Ports, streams: Sequence[int], files: Mapping[str, bytes]
    ) -> None:
        self.channel, theirs = socket.socketpair()
        stderr = os.dup(streams[2])
        script = Path(__file__).with_name("init.py").read_text(encoding="utf-8")
        init = [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", "import os;exec(os.environ['INIT'])"]
        # The parent's environment would be readable in /proc.
        environment = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}} | {"INIT": script}
        contents = {path: _in_memory(data) for path, data in files.items()}
        copies = [part for path, descriptor in contents.items() for part in ("--file", str(descriptor), path)]
        wrapper = [bubblewrap[0], *_ISOLATION.split(), *bubblewrap[1:], *copies, "--"] if bubblewrap else []
        with theirs:
            self._process = subprocess.Popen(
                [*wrapper, *init, *map(str, (theirs.fileno(), stderr, *ports))],
                stdin=streams[0],
                stdout=streams[1],
                stderr=subprocess.PIPE,
                pass_fds=(theirs.fileno(), stderr, *contents.values()),
                env=environment,
                start_new_session=True,
            )
        for descriptor in (stderr, *contents.values()):
            os.close(descriptor)
        self.listeners = [socket.socket(fileno=each) for each in socket.recv_fds(self.channel, 1, len(ports))[1]]
        if not self.listeners:
            said = self._process.communicate()[1].decode(errors="replace").strip().rstrip(".")
            raise WakeError(f"can't make a sandbox here: {said}. See docs/run.md for what it needs. {_ALTERNATIVE}")
        for each in self.listeners:
            each.set_inheritable(False)
        self.ports = Ports(*(each.getsockname()[1] for each in self.listeners))
        pid = self._process.pid
        if not Path(f"/proc/{pid}/task/{pid}/children").exists():
            self.end()
            raise WakeError("no halt could freeze the command, since this kernel lacks CONFIG_PROC_CHILDREN")
        self.init_pid = children_of(pid, pid)[0] if bubblewrap else pid

    def launch(self, command: Sequence[str], environment: Mapping[str, str], host_sockets: Sequence[str]) -> None:
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        message = marshal.dumps((list(command), encoded, list(host_sockets)))
        with suppress(OSError):
            self.channel.sendall(len(message).to_bytes(4) + message)

    def signal(self, number: int) -> None:
        with suppress(OSError):
            self.channel.send(bytes([number]), socket.MSG_DONTWAIT)

    def signal_all(self, number: int) -> None:
        self.signal(TO_ALL + number)

    def is_stopped(self) -> bool:
        return any(map(is_stopped, self._command()))

    def resume(self) -> None:
        """Undoes Ctrl-Z before this returns."""
        for pid in self._command():
            with suppress(OSError):
                os.killpg(os.getpgid(pid), signal.SIGCONT)

    def _command(self) -> list[int]:
        return children_of(self.init_pid, self.init_pid)[:1]

    def end(self) -> None:
        """The first process exits when its channel closes, and takes all the others with it."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_WR)

    def status(self) -> int | None:
        """None until every process has gone."""
        status = self._process.poll()
        return 128 - status if status and status < 0 else status
