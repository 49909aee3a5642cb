"""The names and patterns that operators write: a pattern is exact, or ends in `*`."""

import re
from collections.abc import Collection, Sequence

MAX_NAME_LENGTH = 1024
MAX_NAMES = 1000
LOCAL = "local:"
"""Starts the name of a local tool. No pattern matches one unless it starts with this too."""

# An id travels in the wake-halts header, which commas divide.
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")


def matches_any(pattern: str, names: Collection[str]) -> bool:
    return any(name.startswith(pattern[:-1]) for name in names) if pattern.endswith("*") else pattern in names


def check_id(text: str) -> None:
    if not _ID.fullmatch(text):
        raise ValueError(f"id: {text[:140]!r} must be 1 to 128 letters, digits and - _ . : and start with no sign")


def check_patterns(field: str, patterns: Sequence[str] | None) -> None:
    if len(patterns or ()) > MAX_NAMES:
        raise ValueError(f"{field}: at most {MAX_NAMES:,} entries fit")
    for pattern in patterns or ():
        if not pattern.strip():
            raise ValueError(f"{field}: a name is blank")
        if len(pattern) > MAX_NAME_LENGTH:
            raise ValueError(f"{field}: a name is longer than {MAX_NAME_LENGTH:,} characters")
        if pattern != pattern.strip() or not pattern.isprintable():
            raise ValueError(f"{field}: {pattern!a} has a space at one end, or an invisible character")
        if "*" in pattern[:-1]:
            raise ValueError(f"{field}: {pattern!r} may have * only at its end")


def check_names(field: str, names: Sequence[str] | None) -> None:
    for name in names or ():
        if "*" in name:
            raise ValueError(f"{field}: {name[:140]!r} must be exact, with no *. An agent's name covers its sub-agents")
    check_patterns(field, names)


def check_scope(agents: Sequence[str], tokens: Sequence[str]) -> None:
    """Refuses what looks like the scope of a halt or a charter, but would cover no call."""
    if any(token.startswith("eyJ") and token.count(".") == 2 for token in tokens):
        raise ValueError("tokens: give a token's id (its jti claim, and wake.token.id in the log), not the token")
    check_names("agents", agents)
    check_names("tokens", tokens)
    for name in agents:
        if name.endswith(("/", "#")) and "://" not in name:
            raise ValueError(f"agents: write {name!r} without its last {name[-1]}. A name covers its sub-agents")


def check_given(**fields: Sequence[str] | None) -> None:
    """Refuses an empty list, which one reader takes for everything and another for nothing."""
    for field, patterns in fields.items():
        if patterns is not None and not patterns:
            raise ValueError(f"{field}: an empty list matches nothing. Name something, or leave {field} out")
        check_patterns(field, patterns)
