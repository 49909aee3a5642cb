"""The small types that users write in wake.toml and in charters, and the form in which they read times."""

import ipaddress
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import unquote, urlsplit

import msgspec

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
Positive = Annotated[int, msgspec.Meta(gt=0)]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The base class of every TOML table. A ValueError from `__post_init__` is reported with the table's name."""


class Listening(Section, frozen=True):
    """The base class of a table whose listeners may speak TLS."""

    tls: bool | None = None
    certificate: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("certificate and key go together: set both or neither")

    def speaks_tls(self, address: "Address") -> bool:
        return bool(self.certificate or not address.is_loopback) if self.tls is None else self.tls

    def url_of(self, address: "Address") -> str:
        return f"{'https' if self.speaks_tls(address) else 'http'}://{address.dialled()}"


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
    """The host and port that a listener binds."""

    def __init__(self, text: str) -> None:
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None or not 0 < int(match[3]) < 65536:
            raise ValueError(f'{text!r} is not an address: write a host and a port, as "127.0.0.1:8080"')
        self.host: str = match[1] or match[2]
        self.port = int(match[3])

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def dialled(self) -> Self:
        """The address at which a process on the same machine reaches this listener."""
        host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(self.host)
        return type(self)(f"{host}:{self.port}") if host else self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_time(unix_seconds: float) -> str:
    return f"{datetime.fromtimestamp(unix_seconds, UTC):%F %TZ}"


def check_url(key: str, url: str, example: str) -> None:
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError(f"{key} holds a user name or password: send credentials in headers instead")
    plain = url.isascii() and url.isprintable() and " " not in url
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not plain:
        raise ValueError(f'{key} must be an http or https URL, such as "{example}"')
    if {".", ".."} & set(unquote(parts.path).split("/")):
        raise ValueError(f"{key} has a . or .. in its path: write the path that it stands for")


def check_proxy_url(key: str, url: str) -> None:
    """The message holds no part of the URL, which may have a password in it."""
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme == "http" and parts.hostname and parts.port != 0 and parts.path in ("", "/")
    except ValueError:
        is_sound = False
    if not (is_sound and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f'{key} must be an HTTP proxy\'s URL, such as "http://user:password@proxy.example.org:3128"')
