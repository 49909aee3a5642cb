"""`wake run`'s end of its link to the gateway."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.brake.control.client import Control
from wake_gateway.sandbox import link
from wake_gateway.sandbox.link import Notice, Order, Report, SandboxSpec, Welcome


class Attachment:
    """One link. Making it blocks, and raises WakeError if the gateway is down or refuses."""

    def __init__(self, control: Control, spec: SandboxSpec) -> None:
        address, ticket = f"wake-run-{secrets.token_hex(16)}", secrets.token_hex(16)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"\0{address}")
            listener.listen()
            listener.setblocking(False)
            given = msgspec.to_builtins(spec)
            self.welcome = control.ask(Welcome, "attach_sandbox", spec=given, address=address, ticket=ticket)
            self.connection = _accept(listener, ticket.encode())

    def begin(self, spec: SandboxSpec, listeners: list[socket.socket]) -> None:
        """Hands the sandbox's ports to the gateway. If that has gone, `receive` says so."""
        with suppress(OSError):
            socket.send_fds(self.connection, [msgspec.json.encode(spec)], [each.fileno() for each in listeners])

    def send(self, report: Report) -> bool:
        try:
            return bool(self.connection.send(msgspec.json.encode(report)))
        except OSError:
            return False

    def receive(self) -> list[Order | Notice] | None:
        """All that is waiting, or None once the gateway has closed the link."""
        messages = []
        with suppress(OSError):
            try:
                while data := self.connection.recv(link.MAX_MESSAGE_BYTES):
                    messages.append(link.FROM_GATEWAY.decode(data))
            except BlockingIOError:
                return messages
        return messages or None


async def attach_in_background(attach: Callable[[], Attachment]) -> Attachment:
    """On a daemon thread, so that a gateway which never answers can't keep `wake run` from exiting."""
    result: Future[Attachment] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(attach())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


def _accept(listener: socket.socket, ticket: bytes) -> socket.socket:
    """Any local process can connect to an abstract socket, but only the gateway was told the ticket."""
    with suppress(BlockingIOError):
        while True:
            connection, _ = listener.accept()
            connection.setblocking(False)
            with suppress(OSError):
                if secrets.compare_digest(connection.recv(len(ticket)), ticket):
                    return connection
            connection.close()
    raise WakeError("the gateway took the sandbox, but didn't connect to it")
