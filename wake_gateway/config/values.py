"""The small types that users write in wake.toml and in charters."""

import ipaddress
import re
from typing import Annotated, Any, Self

import msgspec

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A TOML table. A ValueError from `__post_init__` is reported with the table's name."""


class Duration:
    """A length of time, always written with its unit so that milliseconds can't pass for seconds."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text.strip() or _SPAN.sub("", text.strip()):
            raise ValueError(f'{text!r} is not a length of time: write it with a unit, as "90s", "15m", "24h" or "7d"')
        self.text = text.strip()
        self.seconds: float = sum(float(amount) * _UNITS[unit] for amount, unit in _SPAN.findall(text))
        if self.seconds <= 0:
            raise ValueError(f"{text!r} is no time at all")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Duration) and other.seconds == self.seconds

    def __hash__(self) -> int:
        return hash(self.seconds)

    def __str__(self) -> str:
        return self.text


class Address:
    """Where a listener binds."""

    def __init__(self, text: str) -> None:
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None or not 0 < int(match[3]) < 65536:
            raise ValueError(f'{text!r} is not an address: write a host and a port, as "127.0.0.1:8080"')
        self.host: str = match[1] or match[2]
        self.port = int(match[3])

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def dialled(self) -> Self:
        """The address at which a process on the same machine reaches this listener."""
        host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(self.host)
        return type(self)(f"{host}:{self.port}") if host else self

    def speaks_tls(self, configured: bool | None) -> bool:
        return not self.is_loopback if configured is None else configured

    def url(self, configured_tls: bool | None) -> str:
        return f"{'https' if self.speaks_tls(configured_tls) else 'http'}://{self.dialled()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def build(kind: type, value: Any) -> Any:
    """msgspec's `dec_hook` for the types above."""
    return kind(value)
