"""Replaces credentials with placeholders, for both signers, in time linear in the text."""

import base64
import re
from binascii import a2b_base64, hexlify
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
import re2

from wake_collector.record.credentials import KINDS, PLACEHOLDER, UNFINISHED, WORD_START, Kind

LOOKAHEAD_BYTES = 8 << 10
"""How far past a cut redaction reads, to know a credential that lies across it."""
MAX_PLACEHOLDER_BYTES = 200

_UNANCHORED = re2._Anchor.UNANCHORED  # type: ignore[attr-defined]
# After any of these bytes a word starts, whatever came before.
_PLAIN_WORD_STARTS = frozenset(re.sub(rb"[\w\\\]]", b"", bytes(range(256))))
_PLACEHOLDER = re.compile(PLACEHOLDER)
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


_decode_claims = msgspec.json.Decoder(_Claims).decode


def _options() -> re2.Options:
    options = re2.Options()
    # Payloads need not be UTF-8, and a credential next to a stray byte is still one.
    options.encoding = re2.Options.Encoding.LATIN1  # type: ignore[attr-defined]
    options.log_errors = False
    return options


def _pattern(kind: Kind) -> bytes:
    return b"%b(?:%b)%b" % (kind.before, kind.secret, kind.after)


class _Finder:
    """A text may hold a credential every 8 bytes, so each step that is taken for a match counts."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        # The wrapper's generator and match objects cost more than a search does.
        self._match = re2.compile(_pattern(kind), _options())._regexp.Match  # type: ignore[attr-defined]
        # A capture group would take RE2 off its fastest engine, so what comes before a secret is measured apart.
        self._before = re.compile(kind.before).match
        self._plain_starts = _PLAIN_WORD_STARTS if kind.before is WORD_START else frozenset()
        self._holds = _CHECKS.get(kind.name)

    def replace(self, text: bytes, mark: int) -> tuple[bytes, int, bool]:
        """The new text, where `mark` now is, and whether anything before it was replaced."""
        match, plain_starts, holds = self._match, self._plain_starts, self._holds
        form = b"[redacted %b sha256:%%b%%b]" % self._kind.name.encode()
        after, has_id = len(self._kind.after), self._kind.name == "jwt"
        replaced, size = bytearray(), len(text)
        done = position = reach = shift = 0
        while (span := match(_UNANCHORED, text, position, size)[0])[0] >= 0:
            first, last = span
            end = last - after
            if text[first] in plain_starts:
                start, is_word = first + 1, True
            else:
                start = before.end() if (before := self._before(text, first, last)) else first
                is_word = not plain_starts or _starts_word(text, first, start)
            if not is_word or (holds and not holds(text, start, end)):
                position = max(start, first + 1)
                continue
            secret = text[start:end]
            replaced += text[done:start]
            replaced += form % (hexlify(sha256(secret).digest()[:6]), _token_id(secret) if has_id else b"")
            done = position = end
            if start < mark:
                reach, shift = end, len(replaced) - end
        if not replaced:
            return text, mark, False
        replaced += memoryview(text)[done:]
        return bytes(replaced), max(mark, reach) + shift, reach > 0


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
        text, mark, is_placed = _finder(index).replace(text, mark)
        if is_placed:
            kinds.add(KINDS[index].name)
    return text, tuple(sorted(kinds)), mark


def _token_id(token: bytes) -> bytes:
    """What a JWT's placeholder says of its `jti`."""
    try:
        jti = _decode_claims(base64.urlsafe_b64decode(token.split(b".")[1] + b"==")).jti
    except (ValueError, msgspec.DecodeError, RecursionError):
        return b""
    return f" jti:{jti}".encode() if _PLAIN_ID.fullmatch(jti) and redact_text(jti) == jti else b""


def _starts_word(text: bytes, first: int, start: int) -> bool:
    if text[first:start] == b"]":
        opening = text.rfind(b"[", max(0, start - MAX_PLACEHOLDER_BYTES), start)
        return opening < 0 or not _PLACEHOLDER.fullmatch(text, opening, start)
    # In `\bearer …` and `\rk_live_…`, the first letter belongs to the escape.
    return start - first != 2 or not text.startswith((b"earer", b"asic", b"k_live"), start)


def _is_password(text: bytes, start: int, end: int) -> bool:
    return not _NO_PASSWORD.match(text, start, end)


def _is_no_number(text: bytes, start: int, end: int) -> bool:
    """Forty digits may be a JSON number, where a placeholder would be no JSON at all."""
    return text[start - 1] not in b": \t" or not _NUMBER.fullmatch(text, start, end)


def _is_user_and_password(text: bytes, start: int, end: int) -> bool:
    encoded = text[start:end].split()[1]
    if b"\\" in encoded:
        encoded = _ESCAPE.sub(lambda escape: bytes.fromhex((escape[1] or b"").decode()), encoded)
    try:
        return ":" in a2b_base64(encoded.rstrip(b"=") + b"==").decode()
    except ValueError:
        return False


_CHECKS = {"url_password": _is_password, "aws_secret_key": _is_no_number, "basic_auth": _is_user_and_password}
"""What a pattern alone can't tell."""
