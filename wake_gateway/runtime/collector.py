"""Runs a collector as wake.toml describes it. It is here since its configuration and identity are the gateway's."""

import asyncio
import contextlib
import gc
import logging
import signal
import ssl

from aiohttp import web
from aiohttp.typedefs import Handler

from wake.schema.otlp import TRACES_PATH
from wake_collector import keys
from wake_collector.erasure.eraser import Eraser
from wake_collector.erasure.port import erase_route
from wake_collector.intake.appender import Appender
from wake_collector.intake.forward import Forwarder
from wake_collector.intake.live_trust import LiveTrust
from wake_collector.intake.port import OtlpPort
from wake_collector.intake.rates import Rates
from wake_collector.intake.senders import Authenticate, RequestRefused, Senders
from wake_collector.log.reader import LogReader
from wake_collector.log.storage import open_storage
from wake_collector.record.payloads import PayloadReader
from wake_collector.record.trust import COLLECTOR_VKEY, TrustError
from wake_collector.redaction import redactor
from wake_gateway.config.collector import CollectorSettings
from wake_gateway.config.file import Config, load_config
from wake_gateway.config.toml import ConfigError, convert, expand_variables, read_table
from wake_gateway.config.trust import Untrusted
from wake_gateway.identity.caller import Presented, Unidentified
from wake_gateway.identity.service import Identity
from wake_gateway.identity.svids.tls import peer_chain
from wake_gateway.protocols.http import index
from wake_gateway.runtime import tuning
from wake_gateway.transport.service_ports import metrics_app, serve

FOLLOW_SECONDS = 2.0
"""How often it looks for changes to the public folder and to wake.toml."""

_log = logging.getLogger("wake.collector")


async def run_collector(config: Config, *, standby: bool) -> None:
    """Returns after SIGINT or SIGTERM, once every request under way is answered."""
    settings, location = config.collector, config.log.location(config.home)
    redactor.configure(config.redact.patterns, config.redact.fields)
    key = keys.collector_signer(config.home)
    storage, log_key = open_storage(location), keys.log_signer(config.home)
    appender = Appender(storage, log_key, config.home)
    trust = LiveTrust(config.home / "public")
    if not trust.current.knows(key.verifier):
        raise TrustError(f"{config.home / 'public' / COLLECTOR_VKEY} lacks this collector's key. Run `wake init`")
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async with contextlib.AsyncExitStack() as running:
        identity = Identity(config, role="collector")
        await identity.start()
        running.push_async_callback(identity.stop)
        if forwarder := _forwarder(config, LogReader(storage, log_key.verifier)):
            running.push_async_callback(forwarder.stop)
        await appender.open(standby=standby or "://" in location)
        writing = asyncio.create_task(appender.run())
        writing.add_done_callback(lambda _: stopping.set())
        running.push_async_callback(lambda: writing)
        running.callback(appender.close)
        eraser = Eraser(appender, storage, config.home, config.log.retain.seconds if config.log.retain else None)

        rates = Rates(settings.sender_events_per_second, settings.sender_bytes_per_second)
        senders = Senders(trust, _authenticator(identity, settings) if settings.asks_credentials else None, rates)
        tls = (
            identity.listener_context(settings.certificate, settings.key)
            if settings.speaks_tls(settings.listen)
            else None
        )
        if settings.metrics_listen:
            runner = await serve(metrics_app(), "collector.metrics_listen", settings.metrics_listen, None)
            running.push_async_callback(runner.cleanup)
        # In a bucket each file costs a request, so small payloads get their own only when they are to be erased.
        inline = "://" in location and config.log.retain is None
        follower = _ConfigFollower(config, identity)
        app = OtlpPort(appender, key, trust, senders, forwarder, inline=inline).app()
        app.add_routes([erase_route(eraser, identity.operator)])
        app.middlewares.append(follower.before_request)
        runner = await serve(app, "collector.listen", settings.listen, tls)
        running.push_async_callback(runner.cleanup)
        eraser.start()
        running.push_async_callback(eraser.stop)
        appender.announce(settings.url_of(settings.listen))

        # What start-up made lasts for good, and each full collection would walk it all again.
        gc.freeze()
        for chore in (_follow(follower, trust), tuning.return_freed_memory()):
            running.callback(asyncio.create_task(chore).cancel)
        await stopping.wait()


def _forwarder(config: Config, reader: LogReader) -> Forwarder | None:
    if (endpoint := config.collector.forward_endpoint) is None:
        return None
    # No other command may need the variables in forward_headers, so the table is read again with them.
    table = expand_variables(read_table(config.path).get("collector", {}), str(config.path), "collector")
    settings = convert(table, CollectorSettings, str(config.path), config.path.parent)
    try:
        tls = ssl.create_default_context(cafile=settings.forward_ca)
    except OSError as error:
        raise ConfigError(
            f"collector.forward_ca: can't read certificates from {settings.forward_ca}: {error}"
        ) from None
    return Forwarder(endpoint + TRACES_PATH, settings.forward_headers, tls, PayloadReader(reader))


def _authenticator(identity: Identity, settings: CollectorSettings) -> Authenticate:
    async def authenticate(request: web.Request) -> str:
        headers, tls = index(list(request.raw_headers)), request.get_extra_info("ssl_object")
        presented = Presented(request.method, settings.endpoint + TRACES_PATH, headers, peer_chain(tls) if tls else ())
        try:
            caller = await identity.identify(presented)
        except Unidentified as error:
            raise RequestRefused(401, f"{error}. The collector takes the credentials that the gateway takes") from None
        if not caller.admitted:
            raise RequestRefused(403, f"{caller.name} is not among the [agents] of wake.toml")
        return caller.name

    return authenticate


class _ConfigFollower:
    """Applies edits to wake.toml's agents, issuers and [redact], which hold for the SDKs' events too."""

    def __init__(self, config: Config, identity: Identity) -> None:
        self._config = config
        self._identity = identity
        self._stamp: tuple[int, int, int] | None = None
        self._problem = ""

    def refresh(self, *, retries: bool = False) -> None:
        """With `retries`, an edit that failed is read again, since a file that it names may have come."""
        try:
            # An editor can empty the file and fill it within one tick of the clock, so the time alone won't do.
            stat = self._config.path.stat()
            if self._stamp == (stamp := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) and not (
                retries and self._problem
            ):
                return
            self._stamp = stamp
            config = load_config(self._config.path)
            if config.redact != self._config.redact:
                redactor.configure(config.redact.patterns, config.redact.fields)
            self._config = config
            self._identity.reload(config)
            self._problem = ""
        except FileNotFoundError:
            return
        except Exception as error:
            if isinstance(error, Untrusted):
                # Trusting the file doesn't touch it.
                self._stamp = None
            if str(error) != self._problem:
                _log.warning("Keeping the agents, issuers and [redact] that were last read: %s", error)
            self._problem = str(error)

    @web.middleware
    async def before_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """An event that is sent straight after `wake reload` must not be logged under the old [redact]."""
        self.refresh()
        return await handler(request)


async def _follow(follower: _ConfigFollower, trust: LiveTrust) -> None:
    while True:
        await asyncio.sleep(FOLLOW_SECONDS)
        await asyncio.to_thread(trust.refresh)
        follower.refresh(retries=True)
