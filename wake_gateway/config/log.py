"""The [log] table."""

from pathlib import Path

from wake_gateway.config.values import Name, Section


class LogSettings(Section, frozen=True):
    url: Name | None = None

    def location(self, home: Path) -> str:
        """A relative folder starts beside wake.toml, wherever the command was run."""
        if self.url is None:
            return str(home / "log")
        return self.url if "://" in self.url else str(home.parent / Path(self.url).expanduser())
