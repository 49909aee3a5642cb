"""What all exchanges share."""

import math
import time
from typing import Protocol

from wake_gateway.brake.brake import Brake
from wake_gateway.brake.breakers.breakers import Breakers
from wake_gateway.capture.recent_contexts import RecentContexts
from wake_gateway.capture.recorder import Recorder, Sink
from wake_gateway.config.file import Config
from wake_gateway.core import metrics
from wake_gateway.core.applier import Applier
from wake_gateway.core.handlers.denials import short_payload
from wake_gateway.core.handlers.mcp.sessions import Sessions
from wake_gateway.core.interfaces import Network
from wake_gateway.core.limits.refusals import CountedRefusals
from wake_gateway.core.limits.shares import Shares
from wake_gateway.core.limits.throttle import Throttle
from wake_gateway.core.router import Router
from wake_gateway.identity.caller import Caller
from wake_gateway.identity.service import Identity
from wake_gateway.protocols.http import Problem

STOPPING = Problem(503, "Wake ended this call, because the gateway is shutting down.")
UNSENT = Problem(503, "Wake didn't pass this call on, because the gateway is shutting down. Make it again.")
EXPIRED = Problem(401, "Wake closed this stream, because the credential that opened it has expired. Open it again.")


class OpenExchange(Protocol):
    """An identified request that has not ended."""

    caller: Caller
    is_begun: bool

    @property
    def only_listens(self) -> bool: ...

    def end(self, why: Problem) -> None: ...


class Gateway:
    """The parts that an exchange works with, and the exchanges that are open."""

    def __init__(self, config: Config, identity: Identity, brake: Brake, sink: Sink, network: Network) -> None:
        self.brake = brake
        self.sink = sink
        self.recorder = Recorder(sink)
        self.contexts = RecentContexts()
        self.breakers = Breakers(brake, config)
        self.applier = Applier(brake, self.breakers, self.recorder, network)
        self.router = Router(config, identity, network)
        self.shares = Shares(config.gateway)
        self.throttle = Throttle(self.shares)
        self.refusals = CountedRefusals(self.applier.apply)
        self.sessions = Sessions(brake.tool_access)
        self.exchanges: set[OpenExchange] = set()
        self.is_draining = self.is_closed = False
        brake.misrouted.heard = lambda report: self.applier.apply(self.sessions.endpoints.answer_misrouted(report))
        metrics.OPEN.set_function(self.exchanges.__len__)

    def reload(self, config: Config, router: Router) -> None:
        """Exchanges under way keep the routes that they began with."""
        self.router, self.shares.settings = router, config.gateway
        self.breakers.configure(config)
        short_payload.cache_clear()
        self.recorder.forget()

    def is_ready(self) -> bool:
        return not self.is_draining and not self.brake.problems()

    def tick(self, now: float) -> None:
        """Call it every few seconds, with the monotonic time."""
        wall_clock = time.time()
        for exchange in [each for each in self.exchanges if each.caller.expires <= wall_clock and each.only_listens]:
            exchange.end(EXPIRED)
        self.refusals.flush()
        self.shares.forget_idle(now)
        self.contexts.forget_idle(now)
        self.applier.apply(self.sessions.give_up(now))

    def close(self) -> None:
        self.is_closed = True
        self.breakers.close()
        for exchange in list(self.exchanges):
            exchange.end(STOPPING if exchange.is_begun else UNSENT)
        self.refusals.flush()
        self.applier.apply(self.sessions.give_up(math.inf))
