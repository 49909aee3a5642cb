"""Prints: a text as one hash for each of its terms, in order. A value is in a text if its prints are in the text's.

The hash is cryptographic, since planted text must not be able to name an address that passes for the user's.
"""

import re
import secrets
from array import array
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import compress

from wake_collector.content.normal import terms, ungrouped
from wake_collector.content.text import unescaped

SIZE = 8
"""The bytes of one print. The last two bits of its first byte are its kind."""
SIGN, WORD, IDENTIFIER, _FIRST_GROUP = range(4)
FIELD = bytes(SIZE)
"""Stands on both sides of each whole field of a JSON text."""
BREAK = bytes(SIZE - 1) + b"\1"
"""Stands on both sides of any other piece of text."""
CACHED_CHUNKS, MAX_CACHED_LENGTH = 1 << 17, 80

_KINDS = bytes(byte & 3 for byte in range(256))
_FIRST = re.compile(r"[a-z]{2}\d\d")
_PHONE_START = re.compile(r"\+\d")
# Stands between fields while they are read as one text. Nobody can guess it.
_BETWEEN = secrets.token_hex(8)


class _Chunks(dict[str, bytes]):
    """The prints of what stands between two spaces. Most of any text is words that have been seen before."""

    def __missing__(self, chunk: str) -> bytes:
        if chunk == _BETWEEN:
            return self.setdefault(chunk, FIELD)
        found = print_of(chunk.lower()) if chunk.isascii() and chunk.isalnum() else prints_of_terms(terms(chunk))
        if len(chunk) <= MAX_CACHED_LENGTH:
            if len(self) >= CACHED_CHUNKS:
                self.clear()
            self[chunk] = found
        return found


_chunk = _Chunks().__getitem__


def prints_of(text: str) -> bytes:
    """Escapes are undone first, and the groups of an account or phone number are joined."""
    found = b"".join(map(_chunk, (text := unescaped(text)).split()))
    if (_FIRST_GROUP in kinds(found) or _PHONE_START.search(text)) and (joined := ungrouped(text)) != text:
        return b"".join(map(_chunk, joined.split()))
    return found


def prose(text: str) -> bytes:
    return BREAK + prints_of(text) + BREAK


def whole_fields(texts: Iterable[str]) -> bytes:
    return FIELD + prints_of(f" {_BETWEEN} ".join(texts)) + FIELD


def prints_of_terms(normal: Iterable[str]) -> bytes:
    return b"".join(map(print_of, normal))


def print_of(term: str) -> bytes:
    """`term` is in normal form."""
    hashed = bytearray(blake2b(term.encode(errors="surrogatepass"), digest_size=SIZE).digest())
    if len(term) == 1:
        kind = WORD if term.isalnum() else SIGN
    elif term.isalpha():
        kind = WORD
    else:
        kind = IDENTIFIER if len(term) >= 6 else _FIRST_GROUP if _FIRST.fullmatch(term) else WORD
    hashed[0] = hashed[0] & ~3 | kind
    return bytes(hashed)


def kinds(prints: bytes) -> bytes:
    """One byte for each term. A separator is a SIGN."""
    return prints[::SIZE].translate(_KINDS)


def numbers(prints: bytes) -> Sequence[int]:
    """One integer for each term."""
    return array("q", prints)


def of_number(number: int) -> bytes:
    """The print that `numbers` gives this integer for."""
    return array("q", [number]).tobytes()


def words(prints: bytes) -> list[int]:
    """As `numbers`, without signs and separators, so that quoting and layout make no difference."""
    return list(compress(numbers(prints), kinds(prints)))


def word_offsets(prints: bytes) -> list[int]:
    """Where each of `words` starts."""
    return list(compress(range(0, len(prints), SIZE), kinds(prints)))


def runs(given: Sequence[int], length: int, step: int = 1) -> Iterator[int]:
    """A hash of `length` words in a row, for every `step`th place. It is the same in every process."""
    return map(hash, zip(*(given[offset::step] for offset in range(length)), strict=False))


def offsets(sought: bytes, prints: bytes, start: int = 0, end: int | None = None) -> Iterator[int]:
    at = prints.find(sought, start, end)
    while at >= 0:
        if at % SIZE == 0:
            yield at
        at = prints.find(sought, at + 1, end)


def is_whole(prints: bytes, start: int, end: int, separators: Sequence[bytes] = (FIELD,)) -> bool:
    """Whether these prints stand between two separators."""
    return prints[start - SIZE : start] in separators and prints[end : end + SIZE] in separators
