"""The [identity] and [agents] tables."""

from pathlib import Path

from wake_gateway.config.values import Name, Section


class Agent(Section, frozen=True):
    identities: tuple[Name, ...] = ()


class IdentitySettings(Section, frozen=True):
    workload_api: str | None = None
    svid: Path | None = None
    key: Path | None = None
    bundle: Path | None = None
    operators: tuple[Name, ...] = ()
