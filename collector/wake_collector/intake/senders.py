"""Who sent a request, and whether they may send now."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from wake_collector.errors import WakeError
from wake_collector.intake.live_trust import LiveTrust
from wake_collector.intake.rates import Rates
from wake_collector.record import gateway_auth
from wake_collector.record.certificates import Untrusted

type Authenticate = Callable[[web.Request], Awaitable[str]]
"""Gives the name of the agent that a request proves to come from, or raises RequestRefused."""


class RequestRefused(WakeError):
    """A whole request is refused, and nothing in it is logged."""

    def __init__(self, status: int, message: str, retry_seconds: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {} if retry_seconds is None else {"retry-after": str(math.ceil(retry_seconds))}
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"


class Sender(msgspec.Struct, frozen=True):
    """The sender of a request. Only on loopback can it have no name."""

    name: str | None
    is_gateway: bool = False


class Senders:
    """Authenticates senders and limits the rate of all but gateways. With no `authenticate`, anyone may send freely."""

    def __init__(self, trust: LiveTrust, authenticate: Authenticate | None, rates: Rates) -> None:
        self._trust = trust
        self._authenticate = authenticate
        self._rates = rates

    async def admit(self, request: web.Request) -> Sender:
        if header := request.headers.get(gateway_auth.HEADER):
            return Sender(await self._gateway(header), is_gateway=True)
        if self._authenticate is None:
            return Sender(None)
        sender = Sender(await self._authenticate(request))
        self.check_rate(sender)
        return sender

    def check_rate(self, sender: Sender) -> None:
        rates = self._rates
        if sender.name and not sender.is_gateway and (wait := rates.wait(sender.name, time.monotonic())):
            rate = f"{rates.events_per_second:,} spans or {rates.bytes_per_second:,} bytes a second"
            raise RequestRefused(429, f"{sender.name} is past its rate of {rate}", wait)

    def charge(self, sender: Sender, *, events: int = 0, size: int = 0) -> None:
        if sender.name and not sender.is_gateway:
            self._rates.charge(sender.name, time.monotonic(), events=events, size=size)

    async def _gateway(self, header: str) -> str:
        try:
            return gateway_auth.verify_header(header, self._trust.current, time.time_ns())
        except Untrusted:
            await asyncio.to_thread(self._trust.refresh)
        try:
            return gateway_auth.verify_header(header, self._trust.current, time.time_ns())
        except Untrusted as error:
            advice = "See docs/collector.md for how a collector comes to trust a gateway on another machine"
            raise RequestRefused(403, f"the collector does not trust this gateway: {error}. {advice}") from None
