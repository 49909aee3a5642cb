"""An upstream that sends exactly the bytes that a test tells it to, and remembers what reached it."""

import json
import select
import socket
import socketserver
import threading
from contextlib import suppress

import httptools

from tests.support.ports import PATIENCE, free_port


class Received:
    """One request, and the means to answer it."""

    def __init__(self, connection):
        self.connection = connection
        self.target, self.fields, self.body, self.is_complete = "", [], b"", False
        self.hung_up = threading.Event()
        self._chunks = []
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, piece):
        self.target += piece.decode()

    def on_header(self, name, value):
        self.fields.append((name.decode("latin-1").lower(), value.decode("latin-1")))

    def on_body(self, chunk):
        self._chunks.append(chunk)

    def on_message_complete(self):
        self.method, self.headers = self.parser.get_method().decode(), dict(self.fields)
        self.body, self.is_complete = b"".join(self._chunks), True

    @property
    def json(self):
        return json.loads(self.body)

    def send(self, data):
        self.connection.sendall(data)

    def reply(self, body=b"", status=200, **headers):
        """A body that isn't bytes is sent as JSON. Underscores in a header's name stand for hyphens."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send(_head(status, {"content_type": "application/json", "content_length": len(body)} | headers) + body)

    def result(self, result, **headers):
        self.reply({"jsonrpc": "2.0", "id": self.json.get("id"), "result": result}, **headers)

    def begin(self, status=200, **headers):
        self.send(_head(status, {"content_type": "text/event-stream", "transfer_encoding": "chunked"} | headers))

    def chunk(self, data):
        self.send(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, data, name=None, id=None):
        lines = [f"event: {name}"] * bool(name) + [f"id: {id}"] * bool(id)
        self.chunk("\n".join([*lines, f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"]).encode())

    def end(self):
        self.send(b"0\r\n\r\n")

    def hold(self, until=None):
        """Waits for the gateway to hang up, or for `until` to be set. True in the second case."""
        for _ in range(PATIENCE * 50):
            if until is not None and until.is_set():
                return True
            if select.select([self.connection], [], [], 0.02)[0]:
                break
        self.hung_up.set()
        return False


def echo(request):
    """Answers any JSON-RPC request with a tool result that holds its params."""
    if not request.body or "id" not in request.json:
        return request.reply(status=202)
    return request.result({"content": [{"type": "text", "text": json.dumps(request.json.get("params"))}]})


class Upstream(socketserver.ThreadingTCPServer):
    """Set `script` at any time. It is called on a thread of its own with each `Received`."""

    daemon_threads, allow_reuse_address, block_on_close, request_queue_size = True, True, False, 1024

    def __init__(self, script=echo, tls=None, host="127.0.0.1"):
        self.script, self.tls, self.received, self.connections = script, tls, [], 0
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        super().__init__((host, self.port), None)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, connection, _):
        self.connections += 1
        request = None
        with suppress(OSError, httptools.HttpParserError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self.tls.wrap_socket(connection, server_side=True) if self.tls else connection as stream:
                while True:
                    request = Received(stream)
                    while not request.is_complete:
                        if not (data := stream.recv(1 << 18)):
                            return
                        request.parser.feed_data(data)
                    self.received.append(request)
                    self.script(request)
        if request is not None:
            request.hung_up.set()


def tool_call(name="lookup", arguments=None, id=1, **params):
    return {
        "jsonrpc": "2.0",
        "id": id,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments or {}} | params,
    }


def a2a_message(text="hello", method="SendMessage", id=1, **message):
    said = {"messageId": "m-1", "role": "ROLE_USER", "parts": [{"text": text}]} | message
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": {"message": said}}


def sse_data(response):
    """The JSON of each event of an httpx stream, as it comes."""
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:") and "[DONE]" not in line)


def _head(status, headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items() if value is not None]
    return f"HTTP/1.1 {status} X\r\n{''.join(lines)}\r\n".encode("latin-1")
