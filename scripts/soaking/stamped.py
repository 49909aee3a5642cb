"""HTTP connections that know when the kernel received each byte, so a reader that runs late accuses nobody."""

import asyncio
import socket
import struct
import time

import httptools

SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")


class Connection:
    """A subclass takes httptools' callbacks, during which `received_ns` is the time of the bytes in hand."""

    def __init__(self, sock, parser):
        self.is_open, self.received_ns = True, 0
        self._socket, self._parser, self._loop = sock, parser(self), asyncio.get_running_loop()
        # Writes are small and never fill the socket, so they may block.
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop.add_reader(sock.fileno(), self._read)

    def write(self, data):
        try:
            self._socket.sendall(data)
        except OSError:
            self.close()

    def close(self):
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _read(self):
        try:
            data, stamps, _, _ = self._socket.recvmsg(1 << 16, 64, socket.MSG_DONTWAIT)
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2]) if stamps else (0, time.time_ns())
            self.received_ns = seconds * 10**9 + nanoseconds
            self._parser.feed_data(data)
        except BlockingIOError:
            return
        except (OSError, httptools.HttpParserError):
            data = b""
        if not data:
            self.close()


def stamping_socket():
    """Connections that it accepts inherit the option."""
    sock = socket.socket()
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    return sock
