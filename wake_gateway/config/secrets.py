"""Which parts of a server's settings may be secret. Whatever is not plainly harmless counts as one."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from wake_collector.redaction.redactor import redact_text

MAX_PATH_CHARACTERS = 4096

_SECRET_NAME = re.compile(r"(?i)key|token|secret|pass|pw|auth|cred|cookie|session|header|bearer|dsn|\bp(?:at|in)\b")
_SECRET_FLAGS = ("-p", "-P", "-k", "-t", "-a", "-H", "--user")
_PLAIN_NAME = re.compile(
    r"(?i)(?:.*[_-])?(?:\w*path|dir|directory|file|home|root|level|env|debug|port|region|lang|tz|mode|transport)"
)
_PLAIN_TEXT = re.compile(r"[\w@./:~+,=*\\-]*|(?:~?/|\.\.?/|[A-Za-z]:\\)[\w@./:~+,*\\ ()'-]*")
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|[0-9]{0,3}")
_PASSWORD = re.compile(r":[^/@]*@|://.*@")
_RANDOM = re.compile(r"[A-Za-z0-9+_]{12,}|[0-9a-fA-F]{8}-[0-9a-fA-F-]{27}")
_WORDS = re.compile(r"(?:_|[A-Z]?[a-z]{2,15}+|(?<=_)[0-9]{1,4}+)++[0-9]{0,4}|[A-Z]{2,15}(?:_[A-Z]{2,15})+")
_ASSIGNMENT = re.compile(r"(-{0,2}[A-Za-z][\w.-]{0,64})=")


def is_plain(text: str) -> bool:
    """Whether the text reads as a word, a number, a path, a package's name or a URL with no credential."""
    if text.startswith("/") and len(text) <= MAX_PATH_CHARACTERS:
        # The part of a path that exists is no secret, whatever it looks like.
        known = next(each for each in (Path(text), *Path(text).parents) if os.path.lexists(each))
        text = f"/{Path(text).relative_to(known)}"
    return (
        _PLAIN_TEXT.fullmatch(text) is not None
        and not _PASSWORD.search(text)
        and all(map(_WORDS.fullmatch, _RANDOM.findall(text)))
        and redact_text(text) == text
    )


def is_plain_setting(name: str, value: str) -> bool:
    """For an environment variable, whose name must also show that it holds no secret."""
    return _SWITCH.fullmatch(value) is not None or (_PLAIN_NAME.fullmatch(name) is not None and is_plain(value))


def split_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    """Each argument as the `NAME=` that it starts with, if any, the rest, and whether that may be a secret."""
    for before, argument in zip(("", *arguments), arguments, strict=False):
        named = _ASSIGNMENT.match(argument)
        start, rest = (named[0], argument[named.end() :]) if named else ("", argument)
        if _is_secret_flag(before) and not argument.startswith("--") and argument != "stdio":
            yield "", argument, True
        elif named is None:
            yield "", argument, not is_plain(argument) or argument[:2] == "-p" != argument
        elif not is_plain(named[1]) or not rest.strip("="):
            yield "", argument, True
        elif start.startswith("-"):
            yield start, rest, _is_secret_flag(named[1]) or "=" in rest or not is_plain(rest)
        else:
            yield start, rest, not is_plain_setting(named[1], rest)


def _is_secret_flag(flag: str) -> bool:
    return flag in _SECRET_FLAGS or (flag.startswith("-") and "=" not in flag and bool(_SECRET_NAME.search(flag)))
