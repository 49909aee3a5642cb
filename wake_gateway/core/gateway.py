"""What all exchanges share."""

from contextlib import suppress
from functools import partial

from wake_gateway.brake.service import Brake
from wake_gateway.capture.events import Sink
from wake_gateway.config.file import Config
from wake_gateway.core import metrics
from wake_gateway.core.discovery import Discovery
from wake_gateway.core.door import Door
from wake_gateway.core.exchange import STOPPING, Exchange
from wake_gateway.core.mcp_endpoints import answer_stray
from wake_gateway.core.mcp_sessions import Sessions
from wake_gateway.core.pace import Pace
from wake_gateway.core.ports import Network
from wake_gateway.core.routes import Routes, Site
from wake_gateway.identity.service import Identity


class Gateway:
    def __init__(self, config: Config, identity: Identity, brake: Brake, sink: Sink, network: Network) -> None:
        self.identity = identity
        self.brake = brake
        self.sink = sink
        self.network = network
        self.pace = Pace()
        self.door = Door(self)
        self.sessions = Sessions()
        brake.strays.heard = partial(answer_stray, self.sessions.endpoints)
        self.exchanges: set[Exchange] = set()
        self.is_draining = self.is_closed = False
        self.apply(config, Routes(config.routes))
        metrics.OPEN.set_function(self.exchanges.__len__)

    def apply(self, config: Config, routes: Routes) -> None:
        """Exchanges under way keep the routes that they began with."""
        self.routes = routes
        self.discovery = Discovery(routes, self.network)
        self.public_url = (config.gateway.public_url or "").rstrip("/")
        self.allow_hosts = config.gateway.allow_hosts
        self._listeners = [(address.host, address.port) for address in config.listeners().values()]
        self._listeners += [(site.host, site.port) for site in map(Site.of, config.collector.endpoints)]

    def is_ready(self) -> bool:
        return not self.is_draining and not self.brake.problems()

    def track(self, exchange: Exchange) -> None:
        self.exchanges.add(exchange)
        self.brake.track(exchange)

    def untrack(self, exchange: Exchange) -> None:
        if exchange in self.exchanges:
            self.exchanges.remove(exchange)
            self.brake.untrack(exchange)

    async def own_ports(self, candidates: list[str]) -> list[tuple[str, int]]:
        """Where Wake listens. A listener on every interface is at whichever of `candidates` are this machine's."""
        ours = []
        for host, port in self._listeners:
            if host in ("0.0.0.0", "::"):
                ours += [(address, port) for address in candidates if self.network.is_local(address)]
            else:
                with suppress(OSError):
                    ours += [(address, port) for address in await self.network.resolve(host)]
        return ours

    def close(self) -> None:
        self.is_closed = True
        for exchange in list(self.exchanges):
            exchange.fail(STOPPING)
        self.sessions.give_up(float("inf"))
