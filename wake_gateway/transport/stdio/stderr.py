"""Shows a server's stderr to the operator: redacted, as text, and at a rate that a person could read."""

import logging
import re

from wake_collector.redaction import redactor
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.secrets import is_plain_setting, split_arguments
from wake_gateway.core.limits.shares import TokenBucket
from wake_gateway.display import plain

MAX_LINE_BYTES = 2000
LINES_PER_SECOND, LINES_BURST = 20, 500
MIN_SECRET_CHARACTERS = 4
_READ_BYTES = MAX_LINE_BYTES + redactor.LOOKAHEAD_BYTES
_KEY_BEGINS, _KEY_LINE = (
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"),
    re.compile(rb"(?:^\s*[A-Za-z0-9+/=]*|[A-Za-z0-9+/=]{40})\r?\Z"),
)

logger = logging.getLogger("wake")


class StderrLog:
    """Takes one process's stderr in pieces, and logs it by the line."""

    def __init__(self, title: str, settings: RouteSettings) -> None:
        self.last_line = ""
        self._title = title
        self._secrets = _secrets_of(settings)
        self._line = b""
        self._is_in_key = False
        self._rate = TokenBucket()
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        lines = data.split(b"\n")
        lines[0] = self._line + lines[0]
        self._line = lines.pop()[:_READ_BYTES]
        lines = list(filter(bytes.strip, lines))
        for place, line in enumerate(lines):
            self._is_in_key = bool(_KEY_BEGINS.search(line) or (self._is_in_key and _KEY_LINE.search(line[-80:])))
            if place == LINES_BURST or not (self._is_in_key or self.show(line)):
                self._dropped += len(lines) - place - (place < LINES_BURST)
                # A key may have begun among the lines that are skipped.
                self._is_in_key = True
                return

    def show(self, line: bytes) -> bool:
        """False if it came too fast."""
        if self._rate.take(LINES_PER_SECOND, LINES_BURST):
            self._dropped += 1
            return False
        self._count_dropped()
        self.last_line = self.readable(line)
        logger.info("%s: %s", self._title, self.last_line)
        return True

    def close(self) -> None:
        self.feed(b"\n")
        self._count_dropped()

    def readable(self, line: bytes) -> str:
        """The start of a line of the server's, without secrets, and with nothing that could drive a terminal."""
        line = line[:_READ_BYTES].rstrip()
        for secret in self._secrets:
            line = line.replace(secret, b"[redacted secret]")
        return plain(redactor.redact(line, MAX_LINE_BYTES).text.decode(errors="replace").expandtabs())

    def _count_dropped(self) -> None:
        if self._dropped:
            logger.info("%s: (%d lines came too fast to show)", self._title, self._dropped)
            self._dropped = 0


def _secrets_of(settings: RouteSettings) -> list[bytes]:
    """Longest first, since one may hold another."""
    values = [value for name, value in settings.env.items() if not is_plain_setting(name, value)]
    values += [rest for _, rest, is_secret in split_arguments(settings.command[1:]) if is_secret]
    lines = {line.strip() for value in values for line in value.splitlines()}
    found = [line.encode(errors="replace") for line in lines if len(line) >= MIN_SECRET_CHARACTERS]
    return sorted(found, key=len, reverse=True)
