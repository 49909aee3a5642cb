"""Gets the health of the gateway and the collector, for `wake status`."""

import ssl
from concurrent.futures import ThreadPoolExecutor

import msgspec

from wake_collector.errors import WakeError
from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import LastSeen, ReplicaStanding, RoleReport
from wake_gateway.capture.spool.health import SpoolHealth
from wake_gateway.config.file import Config
from wake_gateway.transport.stdio.status import ServerStatus

COLLECTOR_SECONDS = 5


class SandboxHealth(msgspec.Struct, frozen=True):
    """One sandbox of `wake run`, and when it came to be in that state."""

    agent: str
    id: str
    state: str
    """`starting`, `running`, `freezing`, `frozen`, `thawing` or `suspended`."""
    since: float


class GatewayHealth(msgspec.Struct, frozen=True, kw_only=True):
    """A gateway's status, as its control API reports it."""

    healthy: bool = False
    problems: list[str]
    url: str | None = None
    version: str | None = None
    pid: int | None = None
    started: float | None = None
    adapter: str | None = None
    routes: list[str] = []
    open_exchanges: int = 0
    halts: int | None = None
    spool: SpoolHealth | None = None
    state: str | None = None
    replicas: list[ReplicaStanding] = []
    sandboxes: list[SandboxHealth] = []
    servers: list[ServerStatus] = []
    aws_roles: list[RoleReport] = []
    expired: list[LastSeen] = []
    """Callers that are refused for an expired credential, which is no fault of the gateway's."""


class CollectorHealth(msgspec.Struct, frozen=True):
    """Whether a collector holds the log and can write it."""

    healthy: bool
    url: str
    problems: list[str]
    others: list[str] = []
    """What the other listed collectors answered, while one holds the log."""


def gateway_health(control: Control) -> GatewayHealth:
    try:
        health = control.ask(GatewayHealth, "status", probe=True)
    except WakeError as error:
        return GatewayHealth(problems=[str(error)])
    problems = list(health.problems)
    if health.spool and health.spool.collector_error:
        problems.append(f"its events wait in the spool: {health.spool.collector_error}")
    if health.spool and health.spool.lost:
        problems.append(f"it has lost {health.spool.lost:,} events since it started; the log shows the gaps")
    problems += [
        f"the replica {each.name} has other agents, routes or rules. Give all one wake.toml, and run `wake reload`"
        for each in health.replicas
        if each.has_lease and not each.agrees
    ]
    return msgspec.structs.replace(health, healthy=not problems, problems=problems)


def collector_health(config: Config) -> CollectorHealth:
    """Asks every listed collector, and reports on the one that holds the log."""
    urls = config.collector.endpoints
    with ThreadPoolExecutor() as threads:
        answers = dict(zip(urls, threads.map(_problem_at, urls), strict=True))
    problems = [problem for problem in answers.values() if problem]
    writer = next((url for url, problem in answers.items() if problem is None), None)
    return CollectorHealth(True, writer, [], problems) if writer else CollectorHealth(False, urls[0], problems)


def _problem_at(url: str) -> str | None:
    # The gateway imports this module for its types, and has no use for httpx's load time.
    import httpx

    # No secret is sent, so the certificate isn't checked here. The gateway checks it, and reports a failure.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        reply = httpx.get(f"{url}/healthz", verify=tls, trust_env=False, timeout=COLLECTOR_SECONDS)
    except httpx.HTTPError as error:
        return f"nothing answers at {url} ({error}). Start it with `wake up` or `wake collector`"
    return None if reply.status_code == 200 else f"{url} answers {reply.status_code}: {reply.text.strip()[:300]}"
