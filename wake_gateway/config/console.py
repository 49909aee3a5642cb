"""The [console] table."""

from wake_gateway.config.values import Address, Section


class ConsoleSettings(Section, frozen=True):
    """Where `wake ui` listens. With an address, notices link to it."""

    listen: Address | None = None

    def __post_init__(self) -> None:
        if self.listen is not None and self.listen.host != "127.0.0.1":
            raise ValueError('listen: the console listens on 127.0.0.1 alone, so write it as "127.0.0.1:8900"')

    @property
    def url(self) -> str | None:
        return f"http://{self.listen}/" if self.listen else None
