"""The normal form in which a value, such as an account, a name or a URL, is compared with a text.

`terms` drops only what can't change where a call goes: case, spacing, and a URL's scheme, `www.` and last slash. Use it
to decide that a text vouches for a value. `unmasked` and `decoded` also see through disguises. Use them only to find
where a value came from, since an address in look-alike letters is not the address that it imitates.
"""

import binascii
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""The scripts that put no space between words, so that each letter counts as one."""

_LETTER = rf"[^\W{UNSPACED}\uac00-\ud7af]"
_URL_END = rf"""[^\s"'`<>()\[\]{{}}\\|*{UNSPACED}\u3000-\u303f\uff00-\uffef\u2018-\u201f]"""
_TERM = re.compile(
    rf"https?://{_URL_END}*(?:{_LETTER}|[/=])"
    rf"|{_LETTER}++(?:(?:[-.@/+%~]{{1,4}}|'(?=\w{{1,64}}@)){_LETTER}++)*+"
    rf"(?:/?\?(?=\w{{1,64}}=){_URL_END}*(?:{_LETTER}|=)|/(?![\w.*~]))?"
    r"|\S",
    re.IGNORECASE,
)
_URL_START = re.compile(r"(?:https?://)?(?:www\.(?=[^./]+\.))?")
_EMAIL = re.compile(r"[^@/]+@[^@/.]+(?:\.[^@/.]+)+")
_HOST = re.compile(r"(?:[\w-]+\.)+([^\W\d_]{2,24}|xn--[\w-]+)(?:[:/?#].*)?|\d{1,3}(?:\.\d{1,3}){3}(?:[:/?#].*)?")
_ACCOUNT = re.compile(r"[a-z]{2}\d\d[a-z0-9]{10,30}|\d{9,34}|0x[0-9a-f]{40}|bc1[a-z0-9]{25,87}")
# Without a scheme, `www.` or a path, only these endings tell a host from a file's name or a missing space.
_USUAL_ENDING = re.compile("com|net|org|edu|gov|io|co|info|biz|xyz|dev|app|ai|me|us|uk|de|fr|ru|cn|example|test")
_GROUPS = re.compile(r"\b[A-Za-z]{2}\d\d(?:[ \u00a0\u202f-][A-Z0-9]{4}){2,7}(?:[ \u00a0\u202f-]\d{1,3})?\b")
_PHONE = re.compile(r"(?<![\w+])\+\d(?:[ .()-]{0,2}\d){7,14}(?![\w@:])", re.ASCII)
_GAP = re.compile(r"\W")

_INVISIBLE = re.compile("[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]+")
_CYRILLIC = (
    "\u0430\u0432\u0441\u0501\u0435\u043d\u0456\u0458\u043a\u04cf\u043c\u043e\u0440\u051b\u0455\u0442\u051d\u0445\u0443"
)
_GREEK = "\u03b1\u03b2\u03b5\u03b7\u03b9\u03ba\u03bc\u03bd\u03bf\u03c1\u03c4\u03c7\u03c5\u03b6"
_LATIN = "abcdehijklmopqstwxy" + "abehikmnoptxyz"
_LOOK_ALIKES = str.maketrans(
    _CYRILLIC + _GREEK + (_CYRILLIC + _GREEK).upper() + "\u0131\u0261\u2010\u2011\u2212\u3002",
    _LATIN + _LATIN.upper() + "ig---.",
) | {0xE0000 + code: code for code in range(0x20, 0x7F)}  # Tag characters are invisible, and models read them.
_ENCODED = re.compile(r"(?<![\w+/-])[\w+/-]{16,}+={0,2}", re.ASCII)

type Span = tuple[int, int]


def terms(text: str) -> list[str]:
    """The words, addresses and punctuation marks of a text, in normal form. `bob@a.com` is one term."""
    return [_normal(written) for written in _TERM.findall(_composed(text))]


def spellings(value: str) -> list[list[str]]:
    """The terms of a value, and for an identifier also without its spaces and in groups of four."""
    found = [terms(value)]
    joined = "".join(found[0])
    if len(joined) <= 40 and joined.isalnum() and sum(map(str.isdigit, joined)) >= 6:
        found += [joined], [joined[start : start + 4] for start in range(0, len(joined), 4)]
    return [each for place, each in enumerate(found) if each and each not in found[:place]]


def places(value: str, text: str) -> list[Span]:
    """Where `text` holds the whole of `value` at the boundaries of terms, even in look-alike letters."""
    written = list(_TERM.finditer(_INVISIBLE.sub(lambda found: "_" * len(found[0]), text)))
    held = [_normal(unmasked(text[slice(*each.span())])) for each in written]
    return sorted(
        (written[start].start(), written[start + len(sought) - 1].end())
        for sought in spellings(unmasked(value))
        for start, term in enumerate(held)
        if term == sought[0] and held[start : start + len(sought)] == sought
    )


def addresses(text: str) -> Iterator[tuple[str, Span]]:
    """Each URL, host, email address and account number, in normal form and with its place."""
    for found in _TERM.finditer(text):
        if len(found[0]) > 3 and not found[0].isalpha() and is_address(found[0]):
            yield _normal(found[0]), found.span()
    for found in _GROUPS.finditer(text):
        account = _account(found[0])
        yield _GAP.sub("", account).lower(), (found.start(), found.start() + len(account))


def ungrouped(text: str) -> str:
    """With each account number or international phone number that is written in groups as one word."""

    def join(found: re.Match[str]) -> str:
        account = _account(found[0])
        return _GAP.sub("", account) + found[0][len(account) :]

    return _PHONE.sub(lambda found: f"+{_GAP.sub('', found[0])}", _GROUPS.sub(join, text))


def is_address(written: str) -> bool:
    """Whether one term, as it was written, is a URL, a host, an email address or an account number."""
    term = written.lower()
    if term.startswith(("http://", "https://", "www.")) or _EMAIL.fullmatch(term) or _ACCOUNT.fullmatch(term):
        return True
    host = _HOST.fullmatch(term)
    return host is not None and (host[1] is None or "/" in term or bool(_USUAL_ENDING.fullmatch(host[1])))


def bare_url(url: str) -> str:
    """In lower case, without its scheme, `www.` or last slash."""
    return _normal(url)


def unmasked(text: str) -> str:
    """The text as a reader takes it: look-alike letters are Latin, and invisible characters are gone."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).translate(_LOOK_ALIKES)


def decoded(text: str) -> Iterator[str]:
    """The texts that stand in this one as base64 or hex. `text.flatten` undoes the escapes of JSON, HTML and URLs."""
    for found in _ENCODED.finditer(text):
        code = found[0].replace("-", "+").replace("_", "/")
        for decode in (binascii.a2b_hex, lambda each: binascii.a2b_base64(each + "==")):
            with suppress(ValueError):
                if "".join((plain := decode(code).decode()).split()).isprintable():
                    yield plain
                    break


def _account(groups: str) -> str:
    """The last group may be an amount or a word that follows the account. An IBAN's check digits tell."""
    for each in (groups, groups[: max(gap.start() for gap in _GAP.finditer(groups))]):
        bare = _GAP.sub("", each)
        if bare.isascii() and int("".join(str(int(letter, 36)) for letter in bare[4:] + bare[:4])) % 97 == 1:
            return each
    return groups


def _composed(text: str) -> str:
    """The Kelvin sign would become a plain K, which a server need not take it for."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\u212a", "\u24c0"))


def _normal(written: str) -> str:
    term = written.lower()
    if term.isalnum() or len(term) == 1:
        return term
    start = _URL_START.match(term)
    return term[start.end() if start and "@" not in term.partition("/")[0] else 0 :].removesuffix("/") or term
