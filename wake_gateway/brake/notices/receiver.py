"""Delivers notices to the receiver of one [[notify]] table."""

import asyncio
import logging
import os
import secrets
import time
from collections import Counter
from hashlib import sha256

import aiohttp

from wake_gateway.brake.notices.formats import Message, Notice, body_of, headers_of
from wake_gateway.config.gateway import proxy_for
from wake_gateway.config.policies.notify import NotifySettings

MAX_LISTED = 20
"""A message lists this many notices, and only counts the rest."""
TIMEOUT_SECONDS = 10
PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1.0, 60.0
"""The pause after a message doubles for as long as it fails, or more notices keep coming."""

logger = logging.getLogger(__name__)


class Receiver:
    """Sends each kind of notice in its own task, so that a flood of one kind delays no other."""

    def __init__(self, settings: NotifySettings, gateway: str) -> None:
        self.settings = settings
        self.key = sha256(f"{settings.url} {settings.routing_key}".encode()).hexdigest()
        """Names it in the store, which must not hold its secrets."""
        self.outbound_proxy: str | None = None
        self.console: str | None = None
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self.undelivered: Counter[str] = Counter()
        self._gateway = gateway
        self._waiting: dict[str, list[Notice]] = {}
        self._sending: dict[str, list[Notice]] = {}
        self._failure = ""

    def listed(self) -> list[Notice]:
        """The undelivered notices, but for those that are only counted."""
        return [each for notices in (*self._sending.values(), *self._waiting.values()) for each in notices]

    def add(self, notice: Notice) -> None:
        self.undelivered[notice.kind] += 1
        if len(listed := self._waiting.setdefault(notice.kind, [])) < MAX_LISTED:
            listed.append(notice)
        if notice.kind not in self.tasks:
            self.tasks[notice.kind] = asyncio.create_task(self._send_all(notice.kind))

    def problem(self) -> str | None:
        if not (self._failure and (count := self.undelivered.total())):
            return None
        return f"notices can't be delivered to {self.settings.host}: {self._failure}. Waiting: {count:,}"

    async def _send_all(self, kind: str) -> None:
        pause = PAUSE_SECONDS
        while notices := self._waiting.pop(kind, None):
            message = Message(f"msg_{secrets.token_hex(12)}", notices, self.undelivered[kind])
            self._sending[kind] = notices
            await self._deliver(message)
            del self._sending[kind]
            self.undelivered[kind] -= message.count
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        del self.tasks[kind]

    async def _deliver(self, message: Message) -> None:
        pause = PAUSE_SECONDS
        while failure := await self._post(message):
            if failure != self._failure:
                logger.warning("Wake can't deliver a notice to %s, and will retry: %s", self.settings.host, failure)
            self._failure = failure
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        self._failure = ""

    async def _post(self, message: Message) -> str | None:
        """Why it failed, if it did. aiohttp's own messages quote the URL, so they are not used."""
        settings, body = self.settings, body_of(message, self.settings, self._gateway, self.console)
        headers, proxy = headers_of(message, body, settings, time.time()), proxy_for(settings.host, self.outbound_proxy)
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session,
                session.post(settings.url, data=body, headers=headers, proxy=proxy, allow_redirects=False) as reply,
            ):
                return None if 200 <= reply.status < 300 else f"it answers {reply.status}"
        except TimeoutError:
            return f"no answer in {TIMEOUT_SECONDS} seconds"
        except aiohttp.ClientHttpProxyError as error:
            return f"the outbound proxy answers {error.status}"
        except (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError) as error:
            return "its TLS can't be verified" if isinstance(error, aiohttp.ClientSSLError) else "no such host is known"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return os.strerror(number) if (number := getattr(error, "errno", None)) else type(error).__name__
