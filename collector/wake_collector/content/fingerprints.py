"""Fingerprints: the hashes by which a text is recognised inside another.

A phrase is the hash of six words in a row. A token is the hash of an identifier, an address or a whole short text.
"""

import re
from collections.abc import Iterator, Set
from functools import cached_property
from hashlib import blake2b
from zlib import crc32

from wake_collector.content.normal import UNSPACED, Span, bare_url, is_address, ungrouped, unmasked
from wake_collector.content.text import shorten

PHRASE_WORDS = 6
# The least weight that counts as evidence: three phrases in a row, which is eight words, or one token. Winnowing keeps
# one of any three phrases in a row, so every such run is in the index.
ENOUGH = 3
SHORTEST_WHOLE_TEXT = 16
QUOTE_LENGTH = 200

_WORD = re.compile(rf"[^\W{UNSPACED}]+|[{UNSPACED}]")
# Gives the same words as _WORD, in lower case, at a fifth of the cost.
_ASCII_WORDS = re.sub(rb"\W", b" ", bytes(range(256))).lower()
_BARE_TAG = re.compile(r"</?[a-z][a-z0-9]{0,9}>")
_DIGIT = re.compile("[0-9]")
_COMPOUND = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{5,200}[A-Za-z0-9]")
# `re` skips quickly to a set of characters, so the test for a word's start comes second.
_GROUPED = re.compile(
    r"([A-Z0-9](?<!\w.)[A-Z0-9]{3}(?:[ \u00a0\u202f][A-Z0-9]{4}){1,7})\b([ \u00a0\u202f][A-Z0-9]{1,3}\b)?"
)
# A space, or a line break with any indent or mail's quotation marks.
_GAP = r"\s[\s>]{0,15}"
# After the bank's code, a group with no digit is taken for the next word.
_GROUPED_IBAN = re.compile(
    rf"\b[A-Za-z]{{2}}[0-9]{{2}}{_GAP}[A-Za-z0-9]{{4}}"
    rf"(?:{_GAP}(?![A-Za-z]{{4}})[A-Za-z0-9]{{4}}\b){{1,6}}(?:{_GAP}[0-9]{{1,3}}\b)?"
)
# To find quickly where that could match: a letter becomes "a", a digit "0", and all else a space.
_SHAPES = re.sub(rb"[^a0]", b" ", re.sub(rb"\d", b"0", re.sub(rb"[A-Za-z]", b"a", bytes(range(256)))))
_URL = re.compile(
    r"""(?:https?://|(?<![\w@./-])(?=[\w-]{1,63}\.[\w-]))[^\s"'`<>()\[\]\\*]{4,500}""", re.IGNORECASE | re.ASCII
)
_DOTTED = re.compile(r"\.[A-Za-z0-9]")
_EMAIL = re.compile(r"(?<![A-Za-z0-9._+-])[A-Za-z0-9._+-]{1,64}@[A-Za-z0-9-]{1,63}(?:\.[A-Za-z0-9-]{1,63}){1,8}")
_DATE_OR_AMOUNT = re.compile(r"\d{4}-\d\d-\d\d(?:T.*)?|\d\d[.-]\d\d[.-]\d{4}|\d+\.\d+Z?|[1-9]\d?0+")
_SEPARATORS = str.maketrans("", "", " \u00a0\u202f_.-")
_LONG_PART = re.compile(r"[A-Za-z0-9]{14,}")


class Fingerprints:
    """The fingerprints of one text: its `phrases` in order, its `tokens` with their places, and `every` one."""

    def __init__(self, text: str) -> None:
        plain = unmasked(text)
        # Quotations keep the letters as they were written, wherever the places still agree.
        self.text, text = text if len(plain) == len(text) else plain, plain
        spelled = _encoded_words(_untagged(text))
        words = list(map(crc32, spelled))
        # One for each word that starts a phrase. The hash of a tuple of integers is the same in every process.
        self.phrases = list(map(hash, zip(*[words[offset:] for offset in range(PHRASE_WORDS)], strict=False)))
        self.tokens = {digest(token.lower()): span for token, span in _tokens(text)}
        if 2 < len(words) < PHRASE_WORDS + ENOUGH - 1 and len(b" ".join(spelled)) >= SHORTEST_WHOLE_TEXT:
            self.tokens[hash((*words, 0))] = (0, len(text))
        self.every = frozenset(self.phrases).union(self.tokens)

    def winnow(self) -> set[int]:
        """The sample that goes in an index. It depends only on the words, so a quotation has the same sample."""
        phrases = self.phrases
        sample = map(min, phrases, phrases[1:], phrases[2:]) if len(phrases) > ENOUGH else phrases
        return {*sample, *self.tokens}

    def weight(self, hashes: Set[int]) -> int:
        return len(hashes) + (ENOUGH - 1) * len(self.tokens.keys() & hashes)

    def quote(self, hashes: Set[int]) -> str:
        """The longest run of words among `hashes`, and the tokens that it leaves out."""
        pieces = [self.text[slice(*span)] for span in sorted(self.tokens[each] for each in self.tokens.keys() & hashes)]
        first, count = self._longest_run(hashes) if len(hashes) > len(pieces) else (0, 0)
        if count >= (ENOUGH if pieces else 1):
            pieces.insert(0, self.text[self._words[first][0] : self._words[first + count + PHRASE_WORDS - 2][1]])
        quoted: list[str] = []
        for piece in sorted(pieces[:8], key=len, reverse=True):
            if not any(piece in earlier for earlier in quoted):
                quoted.append(shorten(piece, QUOTE_LENGTH))
        return " … ".join(quoted[:4])

    @cached_property
    def _words(self) -> list[Span]:
        return [found.span() for found in _WORD.finditer(_untagged(unmasked(self.text)))]

    @cached_property
    def _first_places(self) -> dict[int, int]:
        return dict(zip(reversed(self.phrases), range(len(self.phrases) - 1, -1, -1), strict=True))

    def _longest_run(self, hashes: Set[int]) -> tuple[int, int]:
        """The run's start and its length in phrases. The time depends on `hashes`, not on the length of the text."""
        best, end = (0, 0), 0
        for start in sorted(self._first_places[each] for each in self._first_places.keys() & hashes):
            if start >= end:
                end = start
                while end < len(self.phrases) and self.phrases[end] in hashes:
                    end += 1
                best = max(best, (start, end - start), key=lambda run: run[1])
        return best


def identifiers(text: str) -> dict[str, str]:
    """Each identifier and address in its bare form, and as it is written."""
    return {token.lower(): text[slice(*span)] for token, span in _tokens(text)}


def grouped_ibans(text: str) -> Iterator[tuple[str, Span]]:
    """Each IBAN that is written in groups of four, in either case and on one line or more: as one word, and where."""
    shapes, end = text.encode("ascii", "replace").translate(_SHAPES), 0
    while (start := shapes.find(b"aa00 ", end)) >= 0:
        end = start + 1
        if found := _GROUPED_IBAN.match(text, start):
            groups = list(_WORD.finditer(text, start, found.end()))
            # This may leave out the last group, which is then an amount.
            iban = ungrouped(" ".join(group[0] for group in groups).upper()).partition(" ")[0]
            end = groups[(len(iban) - 1) // 4].end()
            yield iban, (start, end)


def words_of(text: str) -> list[str]:
    return _WORD.findall(_untagged(unmasked(text)).lower())


def digest(*parts: str) -> int:
    """64 bits, signed as SQLite's integers are."""
    return int.from_bytes(blake2b("\0".join(parts).encode(), digest_size=8).digest(), signed=True)


def _encoded_words(text: str) -> list[bytes]:
    if text.isascii():
        return text.encode().translate(_ASCII_WORDS).split()
    return " ".join(_WORD.findall(text)).lower().encode().split()


def _untagged(text: str) -> str:
    return _BARE_TAG.sub(lambda found: " " * len(found[0]), text) if "</" in text else text


def _tokens(text: str) -> Iterator[tuple[str, Span]]:
    has_digit = _DIGIT.search(text)
    for found in _COMPOUND.finditer(text) if has_digit else ():
        if not found[0].isalpha() and not _DATE_OR_AMOUNT.fullmatch(found[0]):
            yield from _identifier(found[0], found.span())
            # A long identifier may stand inside a file's name, or after a prefix.
            for part in () if found[0].isalnum() else _LONG_PART.finditer(text, *found.span()):
                yield from _identifier(part[0], part.span())
    for found in _GROUPED.finditer(text) if has_digit else ():
        # A short last group may be the end of an account number, or the currency after it.
        yield from _identifier(found[1], found.span(1))
        if found[2]:
            yield from _identifier(found[0], found.span())
    for iban, span in grouped_ibans(text) if has_digit else ():
        yield from _identifier(iban, span)
    if "://" in text or _DOTTED.search(text):
        for found in _URL.finditer(text):
            if is_address(url := found[0].rstrip(".,;:!?/")):
                yield bare_url(url), (found.start(), found.start() + len(url))
    if "@" in text:
        yield from ((found[0], found.span()) for found in _EMAIL.finditer(text))


def _identifier(written: str, span: Span) -> Iterator[tuple[str, Span]]:
    """Yields the word only if it is too long, and has too many digits, to recur by chance."""
    bare = written if written.isalnum() else written.translate(_SEPARATORS)
    digits = len(bare) - len(bare.encode().translate(None, b"0123456789"))
    if digits >= 8 or (3 <= digits < len(bare) >= 7) or (digits and len(bare) >= 12):
        yield bare, span
