"""Callers that cost next to nothing, and check every reply."""

import asyncio
import itertools
import socket
import ssl
import time

import httptools

PATIENCE_SECONDS = 120


def request(target, body, token="none", host="127.0.0.1", token_header="authorization"):
    head = (
        f"POST {target} HTTP/1.1\r\nhost: {host}\r\naccept: application/json, text/event-stream\r\n"
        f"accept-encoding: gzip, deflate\r\nconnection: keep-alive\r\nuser-agent: bench\r\n"
        f"{token_header}: Bearer {token}\r\n"
        f"content-type: application/json\r\nmcp-protocol-version: 2025-11-25\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class Caller(asyncio.Protocol):
    """Sends the next request as soon as it has a reply, until `requests` runs out."""

    def __init__(self, requests, latencies):
        self.requests, self.latencies = requests, latencies
        self.parser, self.done = httptools.HttpResponseParser(self), asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def send_next(self):
        if (data := next(self.requests, None)) is None:
            self.done.set_result(None)
            self.transport.close()
            return
        self.start, self.sent = b"", time.perf_counter()
        self.transport.write(data)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, body):
        if len(self.start) < 300:
            self.start += body[:300]

    def on_message_complete(self):
        self.latencies.append(time.perf_counter() - self.sent)
        if self.parser.get_status_code() == 200 and b"REAL" in self.start:
            self.send_next()
        else:
            self.done.set_exception(AssertionError(f"not the upstream's reply: {self.start}"))

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError(f"the connection closed: {error}"))


def tunnel(port, host, token):
    """A socket that a forward proxy has connected to `host`."""
    opened = socket.create_connection(("127.0.0.1", port))
    opened.sendall(f"CONNECT {host} HTTP/1.1\r\nhost: {host}\r\nproxy-authorization: Bearer {token}\r\n\r\n".encode())
    assert opened.recv(4096).startswith(b"HTTP/1.1 200")
    return opened


def trusting():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


async def call(port, requests, connections, tls=None, connect=None):
    """The latency of each of `requests`, in seconds. `connect` has a tunnel's host and token."""
    latencies, requests, loop = [], iter(requests), asyncio.get_running_loop()
    callers = [Caller(requests, latencies) for _ in range(connections)]
    for caller in callers:
        place = {"host": "127.0.0.1", "port": port}
        if connect:
            place = {"sock": tunnel(port, *connect), "server_hostname": "127.0.0.1"}
        await loop.create_connection(lambda caller=caller: caller, ssl=tls, **place)
    for caller in callers:
        caller.send_next()
    await asyncio.wait_for(asyncio.gather(*(caller.done for caller in callers)), PATIENCE_SECONDS)
    return latencies


def run(port, requests, count, connections=32, **options):
    return asyncio.run(call(port, itertools.islice(itertools.cycle(requests), count), connections, **options))
