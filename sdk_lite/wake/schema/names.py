"""Which names a halt covers, and which agent a name belongs to, for the gateway and the SDK alike."""

import re
from collections.abc import Iterable
from functools import lru_cache

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_SEPARATOR = re.compile(r"[/#]")
# Issuers build these from paths and branches, which other people choose: `main#x` is no instance of `main`.
_COMPOSED = re.compile(
    r"""
    [^/\#:]*:.*:  # Keys and values, as from GitHub Actions, GitLab, Buildkite, Kubernetes and AWS.
    | (?:repo|repository|project_path|environment|ref|workflow_ref|job_workflow_ref):  # One key alone.
    | org/[0-9a-f-]{36}/project/  # CircleCI.
    | /  # A resource's path, as from Azure.
    """,
    re.VERBOSE,
)


def names_under(name: str) -> tuple[str, ...]:
    """The names that a call by `name` is under: itself and, unless it is a URI, each part ending before a / or #."""
    if _URI.match(name):
        return (name,)
    return (name, *(name[: found.start()] for found in _SEPARATOR.finditer(name, 1)))


def names_under_any(names: Iterable[str]) -> frozenset[str]:
    return frozenset(part for name in names for part in names_under(name))


def lineage(name: str) -> tuple[str, ...]:
    """`name`, and the agents whose sub-agent it is. An identity that an issuer composed is nobody's sub-agent.

    Whatever admits a caller or shares with it goes by this. What stops a caller goes by the wider `names_under`.
    """
    return (name,) if _COMPOSED.match(name) else names_under(name)


def lineage_of_any(names: Iterable[str]) -> frozenset[str]:
    return frozenset(each for name in names for each in lineage(name))


@lru_cache(4096)
def outermost(name: str) -> str:
    """The agent whose sub-agent `name` is, at whatever depth, or else `name` itself."""
    return min(lineage(name), key=len)
