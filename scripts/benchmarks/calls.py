"""A 1 KB tools/call through Wake with everything on, beside other proxies."""

import statistics

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts, threaded
from scripts.benchmarks.traffic.proxies import Bench, side_by_side
from tests.support.stack import route

BARE = "bare mitmdump"


def rows(quick):
    rounds, body = 1 if quick else 5, texts.tool_call(1024)
    with Bench() as bench:
        wake, stock, bare, fastmcp, nginx = (
            bench.wake(),
            bench.wake(adapter="stock"),
            bench.mitmdump(),
            bench.fastmcp(),
            bench.nginx(),
        )
        ours, theirs = [load.request("/mcp/mcp1024", body, wake.token)], [load.request("/mcp/1024", body)]
        on_hooks = [load.request("/mcp/mcp1024", body, stock.token)]
        cost, stock_cost, bare_cost, fastmcp_cost = side_by_side(
            rounds,
            lambda: wake.cost(ours, 6000),
            lambda: stock.cost(on_hooks, 1500),
            lambda: bare.cost(theirs, 1500),
            lambda: fastmcp.cost([load.request("/mcp", body, host=f"127.0.0.1:{fastmcp.port}")], 500),
        )
        work = "1 KB tools/call, 32 connections, CPU per call"
        yield Row(work, cost, "µs", bare_cost, BARE, at_most=0.3)
        yield Row(work, cost, "µs", fastmcp_cost, "tuned FastMCP", at_most=0.15)
        if nginx:
            yield Row(work, cost, "µs", nginx.cost(theirs, 30_000), "nginx")
        yield Row("The same on the stock adapter", stock_cost, "µs", bare_cost, BARE, at_most=1.5)

        def latency(proxy, requests):
            return statistics.median(load.run(proxy.port, requests, 1000, connections=1)) * 1e6

        medians = side_by_side(rounds, lambda: latency(wake, ours), lambda: latency(bare, theirs))
        yield Row("The same, one connection, median latency", medians[0], "µs", medians[1], BARE, at_most=0.7)
    with Bench() as bench:
        url = f"http://127.0.0.1:{bench.serve('threaded')}"
        wake, bare = bench.wake(more=route("slow", "mcp", f"{url}/mcp")), bench.mitmdump(mode=f"reverse:{url}")
        cost, bare_cost = side_by_side(
            rounds,
            lambda: wake.cost([load.request("/mcp/slow", body, wake.token)], 4000, run=threaded.run),
            lambda: bare.cost([load.request("/mcp", body)], 1500, run=threaded.run),
        )
        yield Row("The same with a slow, threaded upstream and threaded callers", cost, "µs", bare_cost, BARE, 0.4)
