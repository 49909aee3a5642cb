"""One replica on PostgreSQL that holds as many TLS connections as it will, each from an agent of its own."""

import asyncio
import gc
import multiprocessing
import socket
import statistics
import time

import httptools

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import Bench
from tests.support.postgres import Postgres
from wake_gateway.core.limits.shares import MAX_CONNECTIONS
from wake_gateway.identity.authority import issue_token
from wake_gateway.runtime.app import SPARE_FILES
from wake_gateway.runtime.tuning import allow_open_files, share_tls_buffers

CALLS_PER_SECOND = 333
HALTS = 20
PROBE_SECONDS = 0.02


class Agent(asyncio.Protocol):
    def __init__(self):
        self.reply, self.body = asyncio.get_running_loop().create_future(), b""
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def call(self, request):
        self.reply, self.body = asyncio.get_running_loop().create_future(), b""
        self._transport.write(request)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self.body += body[:300]

    def on_message_complete(self):
        self.reply.set_result(self.body)


def rows(quick):
    # A gateway keeps a file for each connection's upstream too, and holds fewer connections if the system allows fewer.
    most = min(MAX_CONNECTIONS, (allow_open_files(2 * MAX_CONNECTIONS + SPARE_FILES) - SPARE_FILES) // 2)
    with Postgres() as postgres, Bench() as bench:
        wake = bench.wake("tls = true", agents="", more=f'[state]\nurl = "{postgres.database()}"', policies=())
        processes = multiprocessing.get_context("fork")
        longest = processes.Value("d")
        (prober := processes.Process(target=probe, args=(wake, longest), daemon=True)).start()
        # The prober holds one connection.
        yield from asyncio.run(measure(wake, 1000 if quick else most - 1))
        assert prober.is_alive()
        prober.kill()
        yield Row("  the longest pause, from the first connection on", longest.value * 1e3, "ms", at_most=50)


def probe(wake, longest):
    """Notes the longest wait for a call. It is a process of its own, so that the callers' pauses don't count."""
    gc.disable()
    request = load.request("/mcp/mcp1024", texts.tool_call(1024), wake.token)
    with load.trusting().wrap_socket(socket.create_connection(("127.0.0.1", wake.port))) as connection:
        while True:
            asked = time.perf_counter()
            connection.sendall(request)
            assert b"REAL" in connection.recv(1 << 14)
            longest.value = max(longest.value, time.perf_counter() - asked)
            time.sleep(PROBE_SECONDS)


async def measure(wake, count):
    config, body = wake.stack.config, texts.tool_call(1024)
    requests = [load.request("/mcp/mcp1024", body, issue_token(config, f"agent-{n}").text) for n in range(count)]
    tls = load.trusting()

    async def connect():
        return (await asyncio.get_running_loop().create_connection(Agent, "127.0.0.1", wake.port, ssl=tls))[1]

    share_tls_buffers()
    empty, idle, agents = wake.process.memory_info().rss, wake.cpu_seconds(), []
    for request in requests:
        agents.append(await connect())
        agents[-1].call(request)
        assert b"REAL" in (reply := await agents[-1].reply), reply
    if count + 1 == MAX_CONNECTIONS:
        assert b"as many as it can" in await (await connect()).reply

    await asyncio.to_thread(wake.stack.flush)
    before, start, waits = wake.cpu_seconds(), time.monotonic(), []
    for number, (agent, request) in enumerate(zip(agents, requests, strict=True)):
        await asyncio.sleep(start + number / CALLS_PER_SECOND - time.monotonic())
        agent.call(request)
        if number % (count // HALTS) == 0:
            waits.append(asyncio.create_task(asyncio.to_thread(timed_halt, wake, f"idle-{number}")))
    assert all([b"REAL" in await agent.reply for agent in agents])
    await asyncio.to_thread(wake.stack.flush)
    cpu, memory = wake.cpu_seconds() - before, wake.process.memory_info().rss
    probes = (time.monotonic() - start) / PROBE_SECONDS
    took = await asyncio.gather(*waits)
    return [
        Row(f"{count:,} agents, {CALLS_PER_SECOND} calls a second: CPU per call", cpu / (count + probes) * 1e6, "µs"),
        Row("  CPU for an agent's handshake and first call", (before - idle) / count * 1e6, "µs"),
        Row("  memory with none", empty / 2**20, "MiB"),
        Row("  memory for each agent, with its connection", (memory - empty) / count / 2**10, "KiB"),
        Row(f"  median of {HALTS} halts", statistics.median(took), "ms", at_most=100),
        Row("  the slowest", max(took), "ms"),
    ]


def timed_halt(wake, agent):
    asked = time.perf_counter()
    assert wake.stack.control("halt", agents=[agent], force=True)["confirmed"]
    return (time.perf_counter() - asked) * 1e3
