"""The text of a first wake.toml."""

import random
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files

PORTS = range(30_000, 32_768)
"""Away from those that servers commonly take, and below those that the kernel gives to clients."""
_DEFAULT_LISTENER = re.compile(r'^# ((?:control_|rules_)?listen = "127.0.0.1:)\d+"', re.MULTILINE)


def template_text(*, own_ports: bool) -> str:
    """With `own_ports`, Wake listens on free ports in place of the default ones, so each project can run its own."""
    text, ports = files(__package__).joinpath("template.toml").read_text(encoding="utf-8"), _free_ports()
    return _DEFAULT_LISTENER.sub(lambda found: f'{found[1]}{next(ports)}" ', text) if own_ports else text


def _free_ports() -> Iterator[int]:
    for port in random.sample(PORTS, len(PORTS)):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port
