"""Finds and drops bytes that are written to a socket but not yet sent, since a halt must stop those too."""

import asyncio
import fcntl
import os
import select
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

POLL_SECONDS = 0.05

_SIOCOUTQNSD = 0x894B
_NONE = bytes(4)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def is_loop_busy() -> bool:
    """If so, a write should wait for the loop's next turn. Writes made together wake their readers less often."""
    return len(getattr(asyncio.get_running_loop(), "_ready", ())) > 1


def has_unsent(transport: asyncio.WriteTransport) -> bool:
    """Linux tells what its own buffer holds. Elsewhere, only ours is known."""
    try:
        # asyncio's TLS transport doesn't count what it has handed to the one beneath it.
        layer: Any = transport
        while not layer.get_write_buffer_size():
            if (tls := getattr(layer, "_ssl_protocol", None)) is None:
                break
            layer = tls._transport
        else:
            return True
        if sys.platform != "linux":
            return False
        return fcntl.ioctl(transport.get_extra_info("socket"), _SIOCOUTQNSD, _NONE) != _NONE
    except (OSError, ValueError, TypeError, AttributeError):
        # It is closed already, which each kind of transport shows in its own way.
        return False


def has_hung_up(transport: asyncio.BaseTransport) -> bool:
    """For a connection that isn't being read, whose end asyncio doesn't see."""
    poll = select.poll()
    try:
        poll.register(transport.get_extra_info("socket"), getattr(select, "POLLRDHUP", select.POLLHUP))
    except (ValueError, TypeError):
        return True
    return bool(poll.poll(0))


def drop(transport: asyncio.WriteTransport) -> None:
    """Closes at once. The kernel would go on sending what it holds after a plain close."""
    if has_unsent(transport):
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    transport.abort()


def when_sent(transport: asyncio.WriteTransport, then: Callable[[], None]) -> None:
    if has_unsent(transport):
        asyncio.get_running_loop().call_later(POLL_SECONDS, when_sent, transport, then)
    else:
        then()


def reason_for(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it didn't answer in time"
    if words := getattr(error, "verify_message", None):
        return f"its certificate was refused ({words})"
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0).lower()
    return getattr(error, "strerror", None) or str(error) or "it closed the connection"
