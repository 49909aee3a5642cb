"""A client that sends exactly the bytes that a test gives it."""

import json
import socket
from contextlib import suppress

import httptools

from tests.support.ports import PATIENCE


def request(target, body=b"", method="POST", version="1.1", **headers):
    """A header whose value is None is left out. Underscores in its name stand for hyphens."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"host": "wake.test", "content_length": len(body)} | headers
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"{method} {target} HTTP/{version}\r\n{''.join(lines)}\r\n".encode("latin-1") + body


class Answer:
    def __init__(self):
        self.status, self.headers, self.body = 0, {}, b""


class Wire:
    def __init__(self, port, receive_buffer=None):
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(("127.0.0.1", port))
        self.current, self._answers = Answer(), []
        self._parser = httptools.HttpResponseParser(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *writes):
        with suppress(ConnectionError):
            for data in writes:
                self.socket.sendall(data)
        return self

    def answer(self):
        """The next whole reply, or None if the connection ends first."""
        while not self._answers:
            if not self.read():
                return None
        return self._answers.pop(0)

    def read(self):
        try:
            data = self.socket.recv(1 << 20)
        except ConnectionError:
            return b""
        self._parser.feed_data(data)
        return data

    def tunnel(self, authority, **headers):
        self.send(request(authority, method="CONNECT", host=authority, content_length=None, **headers))
        return self.socket.recv(1 << 16)

    def on_header(self, name, value):
        self.current.headers[name.decode().lower()] = value.decode("latin-1")

    def on_headers_complete(self):
        self.current.status = self._parser.get_status_code()

    def on_body(self, chunk):
        self.current.body += chunk

    def on_message_complete(self):
        self._answers.append(self.current)
        self.current = Answer()
