"""The gateway beside a heavy caller, with a full brake, and halting many streams."""

import asyncio
import multiprocessing
import statistics
import time

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import Bench, side_by_side
from wake_gateway.identity.authority import issue_token

STREAMS = 1000


def rows(quick):
    rounds = 1 if quick else 3
    yield from beside_large_bodies(rounds)
    yield from with_a_full_brake(rounds, 2000 if quick else 10_000)
    with Bench() as bench:
        yield from asyncio.run(halt_streams(bench.wake()))


def send_large_bodies(port, request, stop, sent):
    def requests():
        while not stop.is_set():
            yield request
            sent.value += 1

    asyncio.run(load.call(port, requests(), 1))


def beside_large_bodies(rounds):
    processes = multiprocessing.get_context("fork")
    with Bench() as bench:
        wake = bench.wake()
        small = [load.request("/mcp/mcp1024", texts.tool_call(1024), wake.token)]
        large = load.request(f"/mcp/mcp{4 << 20}", texts.tool_call(4 << 20), wake.token)

        def alone():
            wake.stack.flush()
            return statistics.quantiles(load.run(wake.port, small, 6000), n=100)[98] * 1e3

        def beside():
            wake.stack.flush()
            stop, sent = processes.Event(), processes.Value("i")
            heavy = processes.Process(target=send_large_bodies, args=(wake.port, large, stop, sent))
            heavy.start()
            p99 = statistics.quantiles(load.run(wake.port, small, 6000), n=100)[98] * 1e3
            stop.set()
            heavy.join()
            assert heavy.exitcode == 0
            assert sent.value > 3
            return p99

        p99, baseline = side_by_side(rounds, beside, alone)
        yield Row("Small calls' p99 beside a caller of 4 MiB bodies", p99, "ms", baseline, "alone", at_most=3)


def with_a_full_brake(rounds, callers):
    body = texts.tool_call(1024)
    with Bench() as bench:
        plain, full = bench.wake(), bench.wake(halts=1000, rules=100, charters=100)
        config = full.stack.config
        tokens = [issue_token(config, f"support/researcher#{n}", "user-1", ["support"]).text for n in range(callers)]
        crowd = [load.request("/mcp/mcp1024", body, token) for token in tokens]
        cost, baseline = side_by_side(
            rounds,
            lambda: full.cost(crowd, callers),
            lambda: plain.cost([load.request("/mcp/mcp1024", body, plain.token)], callers),
        )
        work = f"1,000 halts, 100 rules, 100 charters, {callers:,} callers, CPU per call"
        yield Row(work, cost, "µs", baseline, "one of each", at_most=1.2)


class Stream(asyncio.Protocol):
    def __init__(self):
        self.events, self.ended = 0, None

    def data_received(self, data):
        self.events += data.count(b"REAL")
        if b"Wake refused" in data and data.endswith(b"0\r\n\r\n"):
            self.ended = time.perf_counter()


async def halt_streams(wake):
    loop, request = (
        asyncio.get_running_loop(),
        load.request("/model/endless/chat/completions", texts.chat(1024), wake.token),
    )
    streams = []
    for _ in range(STREAMS):
        transport, stream = await loop.create_connection(Stream, "127.0.0.1", wake.port)
        transport.write(request)
        streams.append(stream)
    async with asyncio.timeout(load.PATIENCE_SECONDS):
        while min(stream.events for stream in streams) < 3:
            await asyncio.sleep(0.05)
    memory = wake.process.memory_info().rss / 1e6
    asked = time.perf_counter()
    halt = await asyncio.to_thread(wake.stack.control, "halt", agents=["support"])
    # One turn of the loop reads what had already arrived when the acknowledgement did.
    await asyncio.sleep(0.001)
    events = sum(stream.events for stream in streams)
    await asyncio.sleep(1.5)
    assert halt["cut"] == STREAMS
    assert all(stream.ended for stream in streams)
    return [
        Row(f"Gateway memory with {STREAMS:,} open streams", memory, "MB", at_most=200),
        Row("Halting them: all closed after", (max(each.ended for each in streams) - asked) * 1e3, "ms", at_most=200),
        Row(
            "Halting them: events after the acknowledgement",
            sum(each.events for each in streams) - events,
            "events",
            at_most=0,
        ),
    ]
