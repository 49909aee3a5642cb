"""The [collector] and [spool] tables."""

import re
from pathlib import Path
from typing import Annotated

import msgspec

from wake_gateway.config.values import Address, Listening, Section, check_url

MIN_SPOOL_BYTES = 16 << 10

_HEADER = re.compile(r"[A-Za-z0-9_.-]+: [!-~](?:[ -~]*[!-~])?")

Positive = Annotated[int, msgspec.Meta(gt=0)]


class CollectorSettings(Listening, frozen=True):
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
        """Where the gateway sends its events: to whichever of these holds the log."""
        urls = (self.url,) if isinstance(self.url, str) else self.url or (self.url_of(self.listen),)
        return tuple(map(_base, urls))

    @property
    def endpoint(self) -> str:
        return self.endpoints[0]


class SpoolSettings(Section, frozen=True):
    max_bytes: Annotated[int, msgspec.Meta(ge=MIN_SPOOL_BYTES)] = 1 << 30


def _base(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1/traces")
