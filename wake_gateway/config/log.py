"""The [log] table."""

from wake_gateway.config.values import Section


class LogSettings(Section, frozen=True):
    url: str | None = None
