"""An upstream and callers as the standard library makes them: a thread for each, and a head apart from its body."""

import http.client
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scripts.benchmarks.traffic import texts

WORK_SECONDS = 0.005
ANSWER = texts.encoded({"jsonrpc": "2.0", "id": 1, "result": texts.tool_result(1024)})


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(WORK_SECONDS)
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(ANSWER)))
        self.end_headers()
        self.wfile.write(texts.renewed(ANSWER))

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def run(port, requests, count, connections=32):
    """As `load.run`."""
    head, _, body = requests[0].partition(b"\r\n\r\n")
    first, *lines = head.decode().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)

    def call(calls):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for _ in calls:
            connection.request("POST", first.split()[1], body, headers)
            assert b"REAL" in connection.getresponse().read()
        connection.close()

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(call, (range(start, count, connections) for start in range(connections))))


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
