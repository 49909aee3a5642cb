"""An upstream that costs next to nothing. A path is /<what>/<size of the reply>, and may go on."""

import asyncio
import itertools
import re
import ssl
import sys
from functools import cache

import httptools

from scripts.benchmarks.traffic import texts

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
EVENT_GAP_SECONDS = 0.002
# What FastMCP asks before it passes a call on.
HANDSHAKE = {
    b"initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "u", "version": "1"},
    },
    b"tools/list": {"tools": [{"name": "lookup", "inputSchema": {"type": "object"}}]},
}
find_id, find_method = re.compile(rb'"id": ?("[^"]*"|\d+)').search, re.compile(rb'"method": ?"([^"]*)"').search


@cache
def result_of(what, size):
    if what == b"plain":
        return b'{"content":["%b"]}' % (b"x" * size)
    return texts.encoded(texts.message_result(size) if what == b"a2a" else texts.tool_result(size))


completion = cache(texts.completion)


def chunk(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Server(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.start = transport, httptools.HttpRequestParser(self), b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        _, self.what, size, *_ = url.split(b"/")
        self.size = int(size)
        if self.what == b"deaf":
            self.transport.pause_reading()

    def on_body(self, body):
        self.start = self.start or body[:2000]

    def on_message_complete(self):
        start, self.start = self.start, b""
        if self.what == b"model":
            self.send(texts.renewed(completion(self.size)))
        elif self.what in (b"events", b"calling", b"endless"):
            self.transport.write(STREAM)
            self.stream(self.size)
        elif not (found := find_id(start)):
            status = b"202 Accepted" if start else b"405 Method Not Allowed"
            self.transport.write(b"HTTP/1.1 %b\r\ncontent-length: 0\r\n\r\n" % status)
        elif self.what == b"resumable":
            answer = b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (found[1], result_of(self.what, self.size))
            self.transport.write(STREAM + chunk(answer + b"\nid: " + found[1]) + b"0\r\n\r\n")
        elif (method := find_method(start)[1]) in (b"tools/call", b"SendMessage"):
            # A breaker would stop an agent that got the same answer to the same call over and over.
            result = result_of(self.what, self.size)
            result = result if self.what == b"same" else texts.renewed(result)
            self.send(b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (found[1], result))
        else:
            answer = (
                {"result": HANDSHAKE[method]} if method in HANDSHAKE else {"error": {"code": -32601, "message": "no"}}
            )
            self.send(b'{"jsonrpc":"2.0","id":%b,%b' % (found[1], texts.encoded(answer)[1:]))

    def send(self, body):
        self.transport.write(HEAD % len(body) + body)

    def stream(self, left):
        """/events sends that many events, each alone. /endless sends one every so many milliseconds.

        /calling is as /events, but the second half is one call to a tool.
        """
        if self.transport.is_closing():
            return
        if not left:
            self.transport.write(chunk(b"[DONE]") + b"0\r\n\r\n")
            return
        is_call = self.what == b"calling" and left <= self.size // 2
        self.transport.write(call_event(left, self.size // 2) if is_call else next(EVENTS))
        gap, left = (left / 1000, left) if self.what == b"endless" else (EVENT_GAP_SECONDS, left - 1)
        asyncio.get_running_loop().call_later(gap, self.stream, left)


EVENTS = itertools.cycle([chunk(texts.chat_chunk(word)) for word in texts.WORDS])


@cache
def call_event(left, count):
    call = {"index": 0, "function": {"arguments": '"}' if left == 1 else " word"}}
    if left == count:
        call |= {"id": "call_1", "type": "function", "function": {"name": "Bash", "arguments": '{"command":"echo'}}
    choice = {"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls" if left == 1 else None}
    return chunk(texts.encoded({"id": "c", "object": "chat.completion.chunk", "model": "m-1", "choices": [choice]}))


async def main(port, certificate=None):
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", int(port), backlog=4096, ssl=tls)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
