"""Turns what an operator types into a filter on agents or tools, and offers the names that are known."""

from collections.abc import Sequence

MAX_OFFERED = 50


def offered(typed: str, known: Sequence[str]) -> list[str]:
    return _alike(typed, known)[:MAX_OFFERED]


def meant(typed: str, known: Sequence[str]) -> tuple[str, ...]:
    """A known name stands for itself and its sub-agents. Anything else stands for every name that is like it."""
    for name in (typed, typed.strip()):
        if exact := tuple(each for each in known if each == name or each.startswith((f"{name}/", f"{name}#"))):
            return exact
    return tuple(_alike(typed, known))


def _alike(typed: str, known: Sequence[str]) -> list[str]:
    part = typed.strip().casefold()
    if part.endswith("*"):
        return [each for each in known if each.casefold().startswith(part[:-1])]
    return [each for each in known if part in each.casefold()]
