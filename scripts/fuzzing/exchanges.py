"""Whole exchanges through the core, with a real brake and identity, and no socket.

Three request headers steer the rig: `x-proxy` sends the request to the forward proxy, `x-cut` cuts it half way through
its reply, and `x-hold` keeps the second half of its reply until the later exchanges are over.
"""

import asyncio
import logging
from collections import Counter

from scripts.fuzzing.conversations import NEXT, REPLY, SEEDS
from scripts.fuzzing.readers import require_json, tools_called
from tests.support import brakes
from tests.support.stack import route
from wake import events
from wake_gateway.brake.verdict import Denial
from wake_gateway.core.exchange import Exchange
from wake_gateway.core.gateway import Gateway
from wake_gateway.core.mcp_sessions import Sessions
from wake_gateway.core.ports import Peer
from wake_gateway.core.routes import Site
from wake_gateway.home import create_home
from wake_gateway.identity.authority import issue_token
from wake_gateway.identity.service import Identity
from wake_gateway.protocols.http import Head, Reply, index

__all__ = ["SEEDS", "Rig"]

MAX_EXCHANGES = 4
CONFIG = (
    '[gateway]\nallow_hosts = ["web.test"]\n'
    + route("crm", "mcp", "http://upstream.test/mcp")
    + route("billing", "a2a", "http://upstream.test/a2a")
    + route("llm", "model", "http://upstream.test/v1")
)
CHARTER = """
id = "no-wipe"
agents = ["fleet"]
expires_in = "24h"
never = 'forbid(principal, action, resource == Wake::Tool::"wipe");'
"""


def read_message(text):
    head, _, body = text.partition(b"\n\n")
    first, *lines = head.split(b"\n")
    fields = [(name, value.strip()) for name, _, value in (line.partition(b":") for line in lines)]
    return first.decode("latin-1"), fields, body


class Surroundings(logging.Handler):
    """The spool, the network, the caller's connection and the operator's log, as one input sees them."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.begun, self.finished, self.payloads, self.faults = [], [], [], []
        self.reply = Reply(404, [])

    def emit(self, record):
        self.faults.append(self.format(record))

    def begin(self, event):
        self.begun.append(event)
        self.payloads.append(event.payload)

    def put(self, event):
        self.finished.append(event)
        self.payloads.append(event.payload)

    def end(self, ending):
        assert ending.reply.body or ending.reply.status != 200, "an ending says nothing"

    def inject(self, frame):
        assert frame.endswith(b"\n\n"), "a frame is unfinished"

    async def fetch(self, outgoing):
        return self.reply

    def send(self, outgoing):
        require_json(outgoing.body)

    async def resolve(self, host):
        return ["192.0.2.1"]

    def is_local(self, address):
        return False


class Rig:
    def __init__(self, folder):
        self._loop = asyncio.new_event_loop()
        self._admitted = []
        self._loop.run_until_complete(self._start(brakes.configure(folder, CONFIG)))

    async def _start(self, config):
        create_home(config)
        running = await brakes.Gateway(config).__aenter__()
        await running.charter(CHARTER)
        identity = Identity(config, running.brake.claim_proof)
        await identity.start()
        self._credential = (b"proxy-authorization", b"Bearer " + issue_token(config, "fleet/fuzz").text.encode())
        self._gateway = Gateway(config, identity, running.brake, None, None)
        admit = running.brake.admit

        async def admit_and_note(calls):
            verdict = await admit(calls)
            self._admitted = list(calls) if verdict.denial is None else []
            return verdict

        running.brake.admit = admit_and_note

    def check(self, data):
        gateway, around = self._gateway, Surroundings()
        gateway.sink, gateway.network, gateway.sessions = around, around, Sessions()
        gateway.discovery = type(gateway.discovery)(gateway.routes, around)
        logging.getLogger("wake").handlers = [around]
        self._loop.run_until_complete(self._play(data.split(NEXT)[:MAX_EXCHANGES], around))
        gateway.sessions.give_up(float("inf"))

        assert not around.faults, around.faults[0]
        assert not gateway.exchanges, "an exchange is still tracked"
        recorded = Counter(event.attributes[events.EVENT_ID] for event in around.finished)
        assert set(recorded.values()) <= {1}, "an event was recorded twice"
        assert all(event.attributes[events.EVENT_ID] in recorded for event in around.begun), "a call was never finished"
        for payload in around.payloads:
            require_json(payload)
        return around.finished

    async def _play(self, script, around):
        if not script:
            return
        request, _, reply = script[0].partition(REPLY)
        line, fields, body = read_message(request)
        status, reply_fields, reply_body = read_message(reply)
        around.reply = Reply(int(status) if status.isdecimal() and len(status) == 3 else 200, reply_fields, reply_body)
        method, _, target = line.replace("TOKEN", next(iter(self._gateway.sessions.endpoints), "")).partition(" ")
        fields += [(b"host", b"web.test"), self._credential]
        head = Head(method, target, fields, index(fields))
        site = Site("http", "web.test", 80) if b"x-proxy" in head.headers else None
        exchange, later = Exchange(self._gateway, head, Peer(site=site), around), script[1:]
        if await self._request(exchange, body, around):
            exchange.reply_head(around.reply.status, reply_fields)
            half = len(reply_body) // 2
            exchange.reply_data(reply_body[:half])
            if b"x-hold" in head.headers:
                await self._play(later, around)
                later = []
            if b"x-cut" in head.headers:
                exchange.cut(Denial(("halt-1",), "Halted."))
            exchange.reply_data(reply_body[half:])
            exchange.reply_end()
            await exchange.settle()
        exchange.close()
        await self._play(later, around)

    async def _request(self, exchange, body, around):
        """Whether it went upstream."""
        self._admitted, before = [], len(around.begun) + len(around.finished)
        begun_before = len(around.begun)
        await exchange.open()
        if exchange.is_over or (outgoing := await exchange.decide(body)) is None:
            return False
        assert self._admitted, "a request was forwarded without a verdict"
        assert outgoing.body == body or b"content-encoding" in exchange.head.headers, "a body was changed"
        assert self._credential not in outgoing.fields, "the credential was forwarded"
        if outgoing.route.kind in ("mcp", "http"):
            assert "wipe" not in tools_called(outgoing.body), "a forbidden tool was forwarded"
        tools = sum(call.tool is not None and not call.incidental for call in self._admitted)
        begun = sum(event.attributes.get(events.TOOL_NAME) is not None for event in around.begun[begun_before:])
        assert begun >= tools, "a tool call went upstream unrecorded"
        if any(call.is_message for call in self._admitted):
            assert len(around.begun) + len(around.finished) == before + 1, "a message went upstream unrecorded"
        return True
