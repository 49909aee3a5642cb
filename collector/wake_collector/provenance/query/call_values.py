"""The values and words by which a call is recognised in the text that led to it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Final

import msgspec

from wake_collector.content.fingerprints import QUOTE_LENGTH, words_of
from wake_collector.content.normal import addresses, spellings, unmasked
from wake_collector.content.text import values_by_line
from wake_collector.provenance.derive.fragments import LOOKS_LIKE_CODE

DESTINATION: Final = "destination"
"""An argument that is an address and nothing else."""
ADDRESS: Final = "address"
"""An address within a longer argument."""
CODE: Final = "code"
"""A command or a path."""
PHRASE: Final = "phrase"
"""A name or a title."""
SHORT: Final = "short"
"""A number or a single word, which a text may hold by chance."""

MAX_VALUES = 64
MAX_LINES = 4096
MAX_PHRASE_WORDS = 12
SHORTEST_PHRASE = 6
MAX_URL_PREFIXES = 6
# Words are compared by this many of their first letters, so that "reservation" matches "reserve".
STEM_LENGTH = 5

_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|_")
_URL_PART = re.compile(r"(?<![:/])[/?#]")
_NO_VALUE = frozenset({"true", "false", "none"})


class Spelling(msgspec.Struct, frozen=True):
    """A value's terms, with a space on each side of each. A text that lacks `hint` need not be split into terms."""

    terms: str
    hint: str


class CallValue(msgspec.Struct, frozen=True):
    """A value in a call, as it was written. `forms` has the spellings of the whole, then of ever less of a URL."""

    written: str
    kind: str
    forms: tuple[tuple[Spelling, ...], ...]


def call_values(text: str) -> list[CallValue]:
    """`text` has a line for each argument. When there are too many, those that tell most are kept."""
    found: dict[str, str] = {}
    for written, kind in _values(text):
        if found.get(written, ADDRESS) == ADDRESS:
            found[written] = kind
    order = (DESTINATION, CODE, PHRASE, SHORT, ADDRESS)
    kept = sorted(found.items(), key=lambda each: order.index(each[1]))[:MAX_VALUES]
    return [CallValue(written, kind, _forms(written, kind)) for written, kind in kept]


def stems(text: str) -> set[str]:
    """Splits names such as deleteFile and delete_file too. Words of one or two letters say nothing."""
    words = words_of(_CAMEL_CASE.sub(" ", text))
    return {word.removesuffix("s").removesuffix("e")[:STEM_LENGTH] for word in words if len(word) > 2}


def _values(text: str) -> Iterator[tuple[str, str]]:
    in_text = False
    for line, value in islice(zip(text.split("\n"), values_by_line(text), strict=True), MAX_LINES):
        is_labelled = len(value) < len(line.strip())
        held = [span for _, span in addresses(unmasked(value[: 20 * QUOTE_LENGTH]))]
        words = len(words_of(value[: 2 * QUOTE_LENGTH]))
        # The lines after a blank or long one belong to the same argument, until the next name.
        in_text = in_text and not (is_labelled and line[0].islower())
        if held and _is_whole(held, unmasked(value)):
            yield value, ADDRESS if in_text else DESTINATION
            continue
        yield from ((unmasked(value[: 20 * QUOTE_LENGTH])[slice(*span)], ADDRESS) for span in held)
        if not value or words > MAX_PHRASE_WORDS or len(value) > QUOTE_LENGTH:
            in_text = True
        elif words and not in_text and value.lower() not in _NO_VALUE:
            is_short = len(value) < SHORTEST_PHRASE or value.isalpha() or not any(map(str.isalpha, value))
            yield value, SHORT if is_short else CODE if LOOKS_LIKE_CODE.search(value) else PHRASE


def _is_whole(held: list[tuple[int, int]], value: str) -> bool:
    """A URL may have any text after it, since that is how data is smuggled out."""
    return any(start == 0 and (end >= len(value) - 1 or "?" in value[: end + 1]) for start, end in held)


def _forms(written: str, kind: str) -> tuple[tuple[Spelling, ...], ...]:
    written = unmasked(written)[: 4 * QUOTE_LENGTH]
    ends = [found.start() for found in _URL_PART.finditer(written)] if kind in (DESTINATION, ADDRESS) else []
    forms = [written, *(written[:end] for end in reversed(ends[:MAX_URL_PREFIXES]))]
    return tuple(tuple(map(_spelling, spellings(form))) for form in forms)


def _spelling(terms: list[str]) -> Spelling:
    return Spelling(f" {' '.join(terms)} ", max(terms, key=len))
