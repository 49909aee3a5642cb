"""The [collector] and [spool] tables."""

from pathlib import Path

from wake_gateway.config.values import Address, Section


class CollectorSettings(Section, frozen=True):
    listen: Address = Address("127.0.0.1:4318")
    url: str | None = None
    tls: bool | None = None
    certificate: Path | None = None
    key: Path | None = None
    metrics_listen: Address | None = None

    @property
    def endpoint(self) -> str:
        """Where the gateway sends its events."""
        return (self.url or self.listen.url(self.tls)).rstrip("/")


class SpoolSettings(Section, frozen=True):
    max_bytes: int = 1 << 30
