"""A 1 KB tools/call to a stdio server through Wake with everything on, beside one on HTTP, and beside mcp-proxy.

Run as a script, this is that server.
"""

import sys

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts, upstream
from scripts.benchmarks.traffic.proxies import Bench, process, side_by_side
from tests.support.ports import free_port
from tests.support.stack import ROOT
from tests.support.stdio_server import stdio_route

SERVER = [sys.executable, "-m", "scripts.benchmarks.stdio"]


def rows(quick):
    rounds, count, body = *((1, 1000) if quick else (5, 6000)), texts.tool_call(1024)
    with Bench() as bench:
        wake, port = bench.wake(more=stdio_route("piped", SERVER, f'cwd = "{ROOT}"')), free_port()
        command = [ROOT / ".venv-bridge/bin/mcp-proxy", "--stateless", "--log-level", "ERROR", "--port", str(port)]
        bridge = bench.enter_context(process([*command, "--", *SERVER], port))
        piped, on_http = ([load.request(f"/mcp/{name}", body, wake.token)] for name in ("piped", "mcp1024"))
        cost, http_cost, bridge_cost, lone_cost, lone_http_cost = side_by_side(
            rounds,
            lambda: wake.cost(piped, count),
            lambda: wake.cost(on_http, count),
            lambda: bridge.cost([load.request("/mcp", body, host=f"127.0.0.1:{port}")], count // 10),
            lambda: wake.cost(piped, count // 3, connections=1),
            lambda: wake.cost(on_http, count // 3, connections=1),
        )
    work = "1 KB tools/call on a stdio route, 32 connections, CPU per call"
    yield Row(work, cost, "µs", http_cost, "a route on HTTP", at_most=1)
    yield Row(work, cost, "µs", bridge_cost, "mcp-proxy", at_most=0.5)
    yield Row("The same, one connection", lone_cost, "µs", lone_http_cost, "a route on HTTP", at_most=1)


def serve():
    """It answers as the upstream on HTTP does."""
    for line in sys.stdin.buffer:
        if found := upstream.find_id(line):
            method = upstream.find_method(line)[1]
            if method == b"tools/call":
                result = texts.renewed(upstream.result_of(b"mcp", 1024))
            else:
                result = texts.encoded(upstream.HANDSHAKE.get(method, {}))
            sys.stdout.buffer.write(b'{"jsonrpc":"2.0","id":%b,"result":%b}\n' % (found[1], result))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
