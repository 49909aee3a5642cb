"""The tables that follow an event from the gateway to the log: [redact], [spool], [collector] and [log]."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from wake_gateway.config.values import Address, Duration, Listening, Name, Positive, Section, check_url

MIN_SPOOL_BYTES = 16 << 10
MAX_REDACT_RULES = 200
MAX_FIELD_LENGTH = 64

_HEADER = re.compile(r"[A-Za-z0-9_.-]+: [!-~](?:[ -~]*[!-~])?")

RedactRules = Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_REDACT_RULES)]


class RedactSettings(Section, frozen=True):
    """The [redact] table: RE2 patterns and arguments' names to redact, besides credentials."""

    patterns: RedactRules = ()
    fields: RedactRules = ()

    def __post_init__(self) -> None:
        for field in self.fields:
            is_name = field == field.strip() and "".join(each for each in field if each not in "_- ").isalnum()
            if len(field) > MAX_FIELD_LENGTH or not is_name:
                raise ValueError(
                    f"fields: {field!r} is not an argument's name. Give up to {MAX_FIELD_LENGTH} letters, digits, _ "
                    "and -, with no path or wildcard: the name counts at any depth"
                )
        for pattern in self.patterns:
            if "\b" in pattern:
                raise ValueError(f"patterns: {pattern!r} holds a backspace. Write \\b between 'single quotes'")
        if self.patterns:
            # Most commands never need RE2.
            from wake_collector.redaction.patterns import Patterns

            try:
                Patterns(self.patterns)
            except ValueError as error:
                raise ValueError(f"patterns: {error}") from None


class CollectorSettings(Listening, frozen=True):
    """The [collector] table: where the collector listens, what senders may send, and where it forwards events."""

    listen: Address = Address("127.0.0.1:4318")
    url: str | tuple[str, ...] | None = None
    metrics_listen: Address | None = None
    authenticate: bool = False
    sender_events_per_second: Positive = 1000
    sender_bytes_per_second: Positive = 8 << 20
    forward_url: str | None = None
    forward_headers: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    forward_ca: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for url in self.endpoints:
            check_url("url", url, "https://wake.example.org:4318")
        if self.forward_url is not None:
            check_url("forward_url", self.forward_url, "https://traces.example.org:4318")
            if self.forward_endpoint in self.endpoints:
                raise ValueError("forward_url is the collector's own address")
        for name, value in self.forward_headers.items():
            if not _HEADER.fullmatch(f"{name}: {value}"):
                raise ValueError(f"forward_headers: {name!r} must be a header's name, with plain ASCII as its value")

    @property
    def asks_credentials(self) -> bool:
        return self.authenticate or not self.listen.is_loopback

    @property
    def forward_endpoint(self) -> str | None:
        return self.forward_url and _base(self.forward_url)

    @property
    def endpoints(self) -> tuple[str, ...]:
        """The URLs of the collectors. The gateway sends its events to the one that holds the log."""
        urls = (self.url,) if isinstance(self.url, str) else self.url or (self.url_of(self.listen),)
        return tuple(map(_base, urls))

    @property
    def endpoint(self) -> str:
        return self.endpoints[0]


class SpoolSettings(Section, frozen=True):
    """The [spool] table: how much disk each gateway's unsent events may take."""

    max_bytes: Annotated[int, msgspec.Meta(ge=MIN_SPOOL_BYTES)] = 1 << 30


class LogSettings(Section, frozen=True):
    """The [log] table: the folder or bucket that holds the log, how long it keeps payloads, and who indexes it."""

    url: Name | None = None
    retain: Duration | None = None
    background_index: bool = True

    def location(self, home: Path) -> str:
        """A relative folder starts beside wake.toml, wherever the command was run."""
        if self.url is None:
            return str(home / "log")
        return self.url if "://" in self.url else str(home.parent / Path(self.url).expanduser())


def _base(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1/traces")
