"""Replaces credentials with placeholders, for both signers, in time linear in the text."""

import base64
import re
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
import re2

from wake_collector.record.credentials import KINDS, PLACEHOLDER, UNFINISHED, WORD_START, Kind

LOOKAHEAD_BYTES = 8 << 10
"""How far past a cut redaction reads, to know a credential that lies across it."""
MAX_PLACEHOLDER_BYTES = 200

_ENDS_IN_PLACEHOLDER = re.compile(PLACEHOLDER + rb"\Z")
_NO_PASSWORD = re.compile(rb"%b\Z|[0-9]*[?#]" % PLACEHOLDER)
_NUMBER = re.compile(rb"[0-9]+(?:[eE]\+?[0-9]*)?")
_ESCAPE = re.compile(rb"\\+(?:u00([0-9a-fA-F]{2}))?")
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class Redacted(msgspec.Struct, frozen=True, gc=False):
    """`kinds` are those that were replaced, sorted. `cut` says that `text` covers only the start of the input."""

    text: bytes
    kinds: tuple[str, ...] = ()
    cut: bool = False


class _Claims(msgspec.Struct):
    jti: str = ""


def _options() -> re2.Options:
    options = re2.Options()
    # Payloads need not be UTF-8, and a credential next to a stray byte is still one.
    options.encoding = re2.Options.Encoding.LATIN1  # type: ignore[attr-defined]
    options.log_errors = False
    return options


def _pattern(kind: Kind) -> bytes:
    return b"%b(?:%b)%b" % (kind.before, kind.secret, kind.after)


class _Finder:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self._search = re2.compile(_pattern(kind), _options()).search
        # A capture group would take RE2 off its fastest engine, so what comes before a secret is measured apart.
        self._before = re.compile(kind.before).match

    def spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        position = 0
        while found := self._search(text, position):
            first, last = found.span()
            before = self._before(text, first, last)
            start, end = before.end() if before else first, last - len(self.kind.after)
            if self._holds(text, first, start, end):
                yield start, end
                position = end
            else:
                position = max(start, first + 1)

    def _holds(self, text: bytes, first: int, start: int, end: int) -> bool:
        name = self.kind.name
        if name == "url_password":
            return not _NO_PASSWORD.match(text, start, end)
        if name == "aws_secret_key":
            # Forty digits may be a JSON number, where a placeholder would be no JSON at all.
            return text[start - 1] not in b": \t" or not _NUMBER.fullmatch(text, start, end)
        if self.kind.before is not WORD_START:
            return True
        before = text[first:start]
        if before == b"]" and _ENDS_IN_PLACEHOLDER.search(text, max(0, start - MAX_PLACEHOLDER_BYTES), start):
            return False
        # In `\bearer …` and `\rk_live_…`, the first letter belongs to the escape.
        if len(before) == 2 and text.startswith((b"earer", b"asic", b"k_live"), start):
            return False
        return name != "basic_auth" or _is_user_and_password(text[start:end])


@cache
def _finder(index: int) -> _Finder:
    return _Finder(KINDS[index])


@cache
def _unfinished() -> Any:
    return re2.compile(UNFINISHED, _options())


def _scanner() -> Any:
    """One pass that tells which kinds a text may hold."""
    scanner = re2.Set.SearchSet(_options())
    for kind in KINDS:
        scanner.Add(_pattern(kind))
    # RE2 reports a failed scan as no match. With a pattern that always matches, a failure can't pass for clean text.
    scanner.Add(b"$")
    scanner.Compile()
    return scanner


_scan: Callable[[bytes], list[int] | None] = _scanner().Match
_CLEAN = [len(KINDS)]


def redact(text: bytes, limit: int | None = None) -> Redacted:
    """With a `limit`, the result covers about that much of `text`, and holds no part of a credential at its end."""
    if limit is not None and len(text) > limit:
        return _redact_start(text, limit)
    suspects = _scan(text)
    if suspects == _CLEAN:
        return Redacted(text)
    text, placed, _ = _replace(text, suspects, len(text))
    return Redacted(text, placed)


def redact_text(text: str) -> str:
    data = text.encode(errors="replace")
    return text if _scan(data) == _CLEAN else redact(data).text.decode()


def redact_value(value: Any) -> Any:
    """An attribute's value with every text in it redacted, the keys of maps included."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, (list, tuple)):
        return [redact_value(item) for item in value]
    if isinstance(value, dict):
        return {redact_text(key): redact_value(item) for key, item in value.items()}
    return redact(value).text if isinstance(value, bytes) else value


def _redact_start(text: bytes, limit: int) -> Redacted:
    window = text[: limit + LOOKAHEAD_BYTES]
    more = len(window) < len(text)
    window, kinds, end = _replace(window, _scan(window), limit)
    if more and (unfinished := _unfinished().search(window)):
        end = min(end, unfinished.start())
    for _ in range(3):
        if 0 < end < len(window) and window[end] & 0xC0 == 0x80:
            end -= 1
    return Redacted(window[:end], kinds, cut=more or end < len(window))


def _replace(text: bytes, suspects: list[int] | None, mark: int) -> tuple[bytes, tuple[str, ...], int]:
    """The redacted text, the kinds replaced before `mark`, and where `mark` now is: never inside a new placeholder."""
    kinds: set[str] = set()
    for index in range(len(KINDS)):
        # A placeholder can complete a URL's user or password, so one replacement makes that kind a suspect too.
        if suspects and index not in suspects and not (kinds and KINDS[index].name == "url_password"):
            continue
        finder, replaced, done, shift = _finder(index), bytearray(), 0, 0
        for start, end in finder.spans(text):
            placeholder = _placeholder(finder.kind.name, text[start:end])
            replaced += text[done:start] + placeholder
            done = end
            if start < mark:
                kinds.add(finder.kind.name)
                mark = max(mark, end)
                shift += len(placeholder) - (end - start)
        if replaced:
            text = b"".join((replaced, text[done:]))
            mark += shift
    return text, tuple(sorted(kinds)), mark


def _placeholder(kind: str, secret: bytes) -> bytes:
    token_id = _token_id(secret) if kind == "jwt" else ""
    return f"[redacted {kind} sha256:{sha256(secret).hexdigest()[:12]}{token_id and ' jti:'}{token_id}]".encode()


def _token_id(token: bytes) -> str:
    try:
        jti = msgspec.json.decode(base64.urlsafe_b64decode(token.split(b".")[1] + b"=="), type=_Claims).jti
    except (ValueError, msgspec.DecodeError, RecursionError):
        return ""
    return jti if _PLAIN_ID.fullmatch(jti) and redact_text(jti) == jti else ""


def _is_user_and_password(credential: bytes) -> bool:
    encoded = _ESCAPE.sub(lambda escape: bytes.fromhex((escape[1] or b"").decode()), credential.split()[1])
    try:
        return ":" in base64.b64decode(encoded.rstrip(b"=") + b"==").decode()
    except ValueError:
        return False
