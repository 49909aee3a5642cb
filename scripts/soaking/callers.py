"""The fleet's calls. They go to the replicas in turn, as from a load balancer that makes no health checks."""

import asyncio
import itertools
import random
import time

import httptools
import msgspec

from scripts.soaking import upstream
from scripts.soaking.evidence import (
    ASKER,
    BUDGETS,
    DIRECTORY,
    FORGOTTEN,
    HOSTED,
    LIMITS,
    OUTPUT_TOKENS,
    PAGE,
    PAYER,
    REPLICAS,
    ROGUE,
    SPENDER,
    TARGET,
    Call,
)
from scripts.soaking.stamped import Connection, stamping_socket

CALLERS = 32
WORKERS = [f"worker-{number}" for number in range(200)]
AGENTS = [*WORKERS, SPENDER, ROGUE, TARGET, f"{TARGET}/helper#1", ASKER, FORGOTTEN, HOSTED, PAYER, *LIMITS]
PEER_CALLERS = 200
"""Agents that talk to one A2A agent share all their origins, and each message then costs more."""
PROBE_GAP_SECONDS, STDIO_GAP_SECONDS, PAY_GAP_SECONDS, RACE_GAP_SECONDS = 0.02, 0.2, 0.25, 0.5
RACERS = 2 * REPLICAS
IDLE_SECONDS = 5
"""As in httpx. Connections that were kept for good after a burst would pass for the gateway's own leak."""
LAST_REPLIES_SECONDS = 30
SPENDING_SHARE = 0.04
MIX = {
    ("mcp/tools", "whole"): 58,
    ("mcp/tools", "stream"): 2,
    ("a2a/peer", "whole"): 13,
    ("a2a/peer", "stream"): 2,
    ("model/llm", "whole"): 21,
    ("model/llm", "stream"): 4,
}
# Each way of being covered by a halt on the target: as the caller, as its sub-agent, and as the receiver.
PROBES = [(TARGET, "mcp/tools"), (f"{TARGET}/helper#1", "model/llm"), (WORKERS[0], f"a2a/{TARGET}")]
RACES = [
    (ASKER, "mcp/tools", "refund"),
    *((agent, "mcp/tools" if unit == "calls" else "model/llm", "lookup") for agent, (unit, *_) in LIMITS.items()),
]

_TEXT = b"soak-@-~ Please look up the order that the customer asked about, and say when it is due." + b" Thanks." * 25
_HEAD = (
    b"POST /%b HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer %b\r\ntraceparent: 00-%032x-0000000000000001-01\r\n"
    b"accept: application/json, text/event-stream\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
)
_TOOL = b'{"jsonrpc":"2.0","id":@,"method":"tools/call","params":{"name":"%b",%b}}'
_MESSAGE = (
    b'{"jsonrpc":"2.0","id":@,"method":"%b","params":{"message":{"messageId":"message-@","role":"ROLE_USER",'
    b'"parts":[{"text":"%b"}]}}}'
)
_CHAT = b'{"model":"soak","stream":%b,"max_tokens":%d,"messages":[{"role":"user","content":"%b"}]}'


def budget_for(calls):
    """Half of what is tried, so that the callers race for each budget's last calls."""
    return max(1, int(calls / BUDGETS * SPENDING_SHARE / 2))


def _tool_params(call):
    if call.under == ASKER:
        # Its number stays out of its arguments, which must be the same for all that race.
        return b'"arguments":{"ticket":%d},"_meta":{"progressToken":"soak-@-~"}' % call.ticket
    if call.source >= 0:
        return b'"arguments":{"account":"%b","text":"%b"}' % (upstream.ACCOUNT % call.source, _TEXT)
    return b'"arguments":{"text":"%b"}' % _TEXT + b',"_meta":{"progressToken":@}' * (call.under == HOSTED)


def _request(number, call, form, token):
    if call.route.startswith("mcp"):
        path, body = call.route, _TOOL % (call.tool.encode(), _tool_params(call))
    elif call.route.startswith("a2a"):
        path, body = call.route, _MESSAGE % (b"SendStreamingMessage" if call.streams else b"SendMessage", _TEXT)
    else:
        path = f"{call.route}/chat/completions"
        body = _CHAT % (b"true" if call.streams else b"false", OUTPUT_TOKENS, _TEXT)
    body = body.replace(b"@", b"%d" % number).replace(b"~", form.encode())
    return _HEAD % (path.encode(), token.encode(), number + 1, len(body), body)


class _Client(Connection):
    def __init__(self, sock):
        super().__init__(sock, httptools.HttpResponseParser)
        self._ended = None

    def send(self, call, request):
        self._call, self._ended = call, self._loop.create_future()
        self.write(request)
        return self._ended

    def on_header(self, name, value):
        if name == b"wake-halt":
            self._call.refused, self._call.refused_ns = value.decode(), self.received_ns

    def on_body(self, body):
        if upstream.MARK in body:
            self._call.content_ns = self.received_ns

    def on_message_complete(self):
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def close(self):
        super().close()
        self.on_message_complete()


class Load:
    def __init__(self, ports, tokens, wanted, rate, forwarded):
        self.calls, self.is_over = [], False
        self._ports, self._tokens, self._rate, self._forwarded = ports, tokens, rate, forwarded
        self._idle = [[] for _ in ports]
        self._turns = itertools.cycle(range(REPLICAS))
        self._chance, self._mix = random.Random(0), [shape for shape, share in MIX.items() for _ in range(share)]
        self._drawn, self._per_budget, self._next_at = 0, max(wanted // BUDGETS, 50), 0.0

    def arrived(self, number, at_ns):
        self.calls[number].arrivals.append(at_ns)
        self._forwarded.value += 1

    async def work(self):
        while not self.is_over:
            now = time.monotonic()
            self._next_at = max(self._next_at, now - 0.05) + 1 / self._rate
            if self._next_at > now:
                await asyncio.sleep(self._next_at - now)
            await self._send(*self._draw(), next(self._turns))

    async def probe(self, under, probes, gap, replica, form):
        """Keeps covered calls coming at one replica, whatever state it is in."""
        for agent, route in itertools.cycle(probes):
            if self.is_over:
                return
            await self._send(agent, Call(route, "lookup", under, form != "whole"), form, replica)
            await asyncio.sleep(gap)

    async def race(self, agent, route, tool):
        """Sends the same call to every replica at once, over and over."""
        for ticket in itertools.count():
            if self.is_over:
                return
            calls = [Call(route, tool, agent, False, ticket=ticket) for _ in range(RACERS)]
            await asyncio.gather(*(self._send(agent, call, "whole", next(self._turns)) for call in calls))
            await asyncio.sleep(RACE_GAP_SECONDS)

    async def pay(self):
        """Reads an account through one replica, and pays it through the next."""
        turns = itertools.cycle(range(REPLICAS))
        for tool in itertools.cycle((PAGE, DIRECTORY)):
            if self.is_over:
                return
            read = Call("mcp/tools", tool, PAYER, False)
            number = await self._send(PAYER, read, "account", next(turns))
            if read.content_ns:
                await self._send(
                    PAYER, Call("mcp/tools", "transfer", PAYER, False, source=number), "whole", next(turns)
                )
            await asyncio.sleep(PAY_GAP_SECONDS)

    def _draw(self):
        budget, place = divmod(self._drawn, self._per_budget)
        self._drawn += 1
        if place < self._per_budget * SPENDING_SHARE:
            return SPENDER, Call("mcp/tools", f"pay-{budget % BUDGETS}", SPENDER, False), "whole"
        if self._drawn % 23 == 0:
            return FORGOTTEN, Call("mcp/tools", "lookup", FORGOTTEN, False), "whole"
        route, form = self._chance.choice(self._mix)
        callers = WORKERS[:PEER_CALLERS] if route.startswith("a2a") else WORKERS
        agent = ROGUE if self._drawn % 199 == 0 else self._chance.choice(callers)
        return agent, Call(route, "lookup", agent, form != "whole"), form

    async def _send(self, agent, call, form, replica):
        """Gives the call's number, or None if the replica took no connection."""
        if (client := await self._client(replica)) is None:
            return None
        number, call.caller, call.replica, call.sent_ns = len(self.calls), agent, replica, time.time_ns()
        self.calls.append(call)
        await client.send(call, _request(number, call, form, self._tokens[agent]))
        self._idle[replica].append((time.monotonic(), client))
        return number

    async def _client(self, replica):
        idle = self._idle[replica]
        while idle and idle[0][0] < time.monotonic() - IDLE_SECONDS:
            idle.pop(0)[1].close()
        while idle:
            if (client := idle.pop()[1]).is_open:
                return client
        sock = stamping_socket()
        try:
            await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self._ports[replica]))
        except OSError:
            sock.close()
            return None
        return _Client(sock)


def generate(upstream_port, stop, path, *settings):
    """A process's whole job: makes and serves calls until `stop` is set, then saves them at `path`."""
    load = Load(*settings)

    async def run():
        server = asyncio.create_task(upstream.serve(upstream_port, load.arrived))
        jobs = [load.work() for _ in range(CALLERS)] + [load.race(*each) for each in RACES] + [load.pay()]
        for place in itertools.product(range(REPLICAS), ("whole", "endless")):
            jobs.append(load.probe(TARGET, PROBES, PROBE_GAP_SECONDS, *place))
            jobs.append(load.probe(HOSTED, [(HOSTED, "mcp/hosted")], STDIO_GAP_SECONDS, *place))
        tasks = [asyncio.create_task(each) for each in jobs]
        await asyncio.to_thread(stop.wait)
        load.is_over = True
        await asyncio.wait_for(asyncio.gather(*tasks), LAST_REPLIES_SECONDS)
        server.cancel()

    asyncio.run(run())
    path.write_bytes(msgspec.msgpack.encode(load.calls))
