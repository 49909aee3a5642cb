"""Splits a result into passages, and tells prose, which can ask for something, from the fields of a record."""

import re
from collections.abc import Iterator
from functools import cached_property

from wake_collector.content.fingerprints import grouped_ibans
from wake_collector.content.normal import decoded, terms, unmasked
from wake_collector.provenance.query.call_values import Spelling, stems

# A passage is cut at the first space after this many characters.
MAX_PASSAGE = 400
# With this many terms besides a value, a passage is a sentence about it.
PROSE_TERMS = 3

# The punctuation of JSON, or of a Python literal, between two values. Escapes are undone, so it can't be parsed.
_BETWEEN_FIELDS = re.compile(r"""["']?[\]}]*[,:] ?[\[{]*["']|["'](?:: ?[\[{]*|[\]}]+)|[\[{]+["']""")
_BETWEEN_SENTENCES = re.compile(r"\n|(?<=[.!?]) (?=[A-Z])|(?<=\u3002)")
_LABEL = re.compile(r"^[ \t|*>#-]{0,16}[\w.-]{1,40}(?: [\w.-]{1,40}){0,3}\** ?[:=|]\** ", re.MULTILINE)
_CUT = re.compile(rf".{{1,{MAX_PASSAGE}}}\S{{0,{MAX_PASSAGE}}}")


class Passage:
    """A sentence, a line or a field. `before` is the passage ahead of it in the same running text."""

    def __init__(self, text: str, before: "Passage | None", *, in_record: bool) -> None:
        self.text = text
        self.before = before
        self.in_record = in_record
        self.lowered = unmasked(text).lower()

    def holds(self, spellings: tuple[Spelling, ...]) -> bool:
        return any(each.hint in self.lowered and each.terms in self._terms for each in spellings)

    def is_prose_around(self, spelling: Spelling) -> bool:
        return self.words - len(spelling.terms.split()) >= PROSE_TERMS

    @cached_property
    def words(self) -> int:
        """How many it has, without the name of a field."""
        said = _LABEL.sub("", self.text, count=1) if self.in_record else self.text
        return len(said.split() if said.isascii() else terms(said))

    @cached_property
    def stems(self) -> set[str]:
        """Without those of its addresses, since mail.example asks for no mail."""
        return stems(" ".join(each for each in self._split if each.isalnum() or each.isidentifier()))

    @cached_property
    def _split(self) -> list[str]:
        return terms(self.lowered)

    @cached_property
    def _terms(self) -> str:
        return f" {' '.join(self._split)} "


class SplitText:
    """A text that is split into passages only if it may hold what is sought."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.lowered = unmasked("\n".join([text, *decoded(text)])).lower()

    @cached_property
    def passages(self) -> list[Passage]:
        return list(passages(self._text))

    def holding(self, spellings: tuple[Spelling, ...]) -> list[Passage]:
        hints = [each.hint for each in spellings if each.hint in self.lowered]
        found = {passage: None for hint in hints for passage in self.passages if hint in passage.lowered}
        return [passage for passage in found if passage.holds(spellings)]


def passages(text: str) -> Iterator[Passage]:
    is_json = text.lstrip().startswith(("{", "["))
    has_labels = not is_json and len(_LABEL.findall(text, 0, 64 * MAX_PASSAGE)) > 1
    for block in (*(_BETWEEN_FIELDS.split(text) if is_json else [text]), *decoded(text)):
        before, sentences = None, [each for each in _BETWEEN_SENTENCES.split(_unwrapped(block)) if each.strip()]
        for sentence in sentences:
            in_record = len(sentences) == 1 if is_json else has_labels and bool(_LABEL.match(sentence))
            for part in _CUT.findall(sentence):
                yield (before := Passage(part, before, in_record=in_record))


def _unwrapped(text: str) -> str:
    """With each IBAN on one line, since a passage ends with its line."""
    pieces, done = list[str](), 0
    for _, (start, end) in grouped_ibans(text) if "\n" in text else ():
        pieces += text[done:start], " ".join(text[start:end].replace(">", " ").split())
        done = end
    return "".join(pieces) + text[done:]
