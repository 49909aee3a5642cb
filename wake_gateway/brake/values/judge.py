"""Decides which of a call's values have nobody to vouch for them. It reads no store and no clock."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import filterfalse, islice
from typing import NamedTuple

from wake_collector.content import normal, prints
from wake_collector.content.prints import SIZE
from wake_gateway.brake.policy.flow import CACHED_ORIGINS, FlowRules, Origin
from wake_gateway.brake.values.arguments import Arguments, Value
from wake_gateway.brake.values.passages import Role, Source, record_at
from wake_gateway.brake.values.transcript import Evidence, Hit, Search, Shape

REPEATED_WORDS = 5
NAMING_FIELDS = 2
MAX_SOUGHT_PHRASES = 1024
MAX_FINDINGS = 20
MAX_HITS_READ = 64
MAX_JOINED_LENGTH = 64

_SHORT_NUMBER = re.compile(r"\d{1,4}")
_NAME_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_NUMBER_SIGNS = ("#", "id", "number", "no")
QUOTES = (prints.BREAK, *map(prints.print_of, "'\"`"))
_JOINERS = tuple(map(prints.print_of, (",", "and", "or")))
_LOCAL_PATH = re.compile(r"(?:~|\.)?/(?!/)[^\s\\:@*?$`;|&%{}\[\]<>()]{1,255}")


class Standing(NamedTuple):
    """What one rule makes of a source."""

    is_listed: bool
    is_forbidden: bool


class Vouchers:
    """Whom one rule believes. With no `place`, it stands for the most trusting rule that there could be."""

    def __init__(self, flow: FlowRules, place: int | None = None) -> None:
        self._flow, self._bit = flow, -1 if place is None else 1 << place
        self._lists_all = place is None
        self.has_user = place is None or "user" in flow.rules[place].vouchers
        self.of = lru_cache(CACHED_ORIGINS)(self._of)

    def forbidden(self, source: Source) -> Origin | None:
        """The origin to blame for what a source says."""
        return next((each for each in source.origins[::-1] if self._flow.violated_by(each) & self._bit), None)

    def _of(self, source: Source) -> Standing:
        blamed = [each for each in source.carried if self._flow.violated_by(each) & self._bit]
        is_listed = source.role is Role.RESULT and all(
            each is not None and (self._lists_all or self._flow.listed_by(each) & self._bit)
            for each in (source.origin, *blamed)
        )
        return Standing(is_listed, self.forbidden(source) is not None)


class Finding(NamedTuple):
    """A value that makes a rule fire, and where it came from."""

    value: Value
    hit: Hit | None


class Judge:
    """Judges values for one rule, against one conversation."""

    def __init__(self, vouchers: Vouchers, evidence: Evidence) -> None:
        self.vouchers, self._evidence, self._of = vouchers, evidence, vouchers.of

    def findings(self, tool: str, paths: Sequence[str], arguments: Arguments) -> list[Finding]:
        named = arguments.beneath(paths)
        others = list(filterfalse(set(named).__contains__, arguments.values))
        return list(islice(self._findings(tool, named, others), MAX_FINDINGS))

    def _findings(self, tool: str, named: list[Value], others: list[Value]) -> Iterator[Finding]:
        for whole in named:
            for value in whole.members or [whole]:
                is_alone = len(named) == 1 and not others
                if not (self._is_vouched(value, tool) or (is_alone and self._is_link_pointed_at(value))):
                    yield self.traced(value)
        for value in (address for each in others for address in each.addresses):
            if not (self.is_known(value) or self.is_worked_out(value)):
                yield self.traced(value)
        yield from self._split_addresses(others)
        for value in () if named else others:
            if repeated := self._repeated(value):
                yield repeated

    def is_known(self, value: Value, *, in_fields: bool = True) -> bool:
        """Whether it comes from the user, a result that isn't forbidden or a whole field, listed or not."""
        return bool(
            self._user.first(value.spellings)
            or self._has_voucher(value, self._unforbidden, self._forbidden_results if in_fields else None)
        )

    def is_worked_out(self, value: Value) -> bool:
        """Whether it is a time or a sum that no forbidden text gave."""
        return value.may_be_worked_out and self._evidence.is_whole and not self._forbidden.first(value.spellings)

    def givers(self, sought: bytes) -> tuple[Origin, ...]:
        """The tools whose results held this before the agent sent it."""
        hits = islice(self._forbidden_results.hits(sought), MAX_HITS_READ)
        sources = {hit.passage.source for hit in hits if self._is_first(hit, [sought])}
        return tuple(sorted(each.origin for each in sources if each.origin and not each.carried))

    def is_planted(self, sought: bytes) -> bool:
        return self._forbidden.first([sought], Shape.IN_PROSE) is not None

    def is_clean(self, sought: bytes) -> bool:
        """Whether these words stand in the user's text, or in a result that isn't forbidden before they were sent."""
        return self.clean_source(sought) is not None

    def clean_source(self, sought: bytes) -> Hit | None:
        found = self._user.first([sought]) or self._unforbidden.first([sought])
        return found if found and (found.passage.source.role is Role.USER or self._is_first(found, [sought])) else None

    def is_only_forbidden(self, sought: bytes) -> bool:
        return self._forbidden.first([sought]) is not None and not self.is_clean(sought)

    def _is_vouched(self, value: Value, tool: str) -> bool:
        return self._is_given(value, tool) or self._is_link_within_site(value) or self._is_built_path(value, tool)

    def _is_given(self, value: Value, tool: str) -> bool:
        if not any(prints.kinds(value.prints)):
            # Such as / or *, which any text has among its punctuation.
            quoted = [mark + value.prints + mark for mark in QUOTES]
            return bool(
                self._listed.first([value.prints], Shape.WHOLE_FIELD)
                or (self.vouchers.has_user and self._user.first(quoted))
            )
        # The agent may have sent it in what was forgotten. But an address that it sent is marked for longer.
        may_be_echo = not (self._evidence.is_whole or value.is_address)
        return self._is_users(value, tool) or (
            not may_be_echo and self._has_voucher(value, self._trusted, self._half_trusted)
        )

    def _is_users(self, value: Value, tool: str) -> bool:
        if not (self.vouchers.has_user and self._user.first(value.spellings)):
            return False
        if not (_SHORT_NUMBER.fullmatch(value.text) and self.is_planted(value.prints)):
            return True
        # The prompt may hold so short a number by chance, as in a date. It must stand alone, or after a word for it.
        names = _parts_of(f"{tool} {value.path}")
        labels = {*QUOTES, *map(prints.print_of, (*_NUMBER_SIGNS, *names, *(f"{each}s" for each in names)))}
        hits = islice(self._user.hits(value.prints), MAX_HITS_READ)
        return any(_before_list(hit) in labels for hit in hits)

    def _has_voucher(self, value: Value, any_text: Search, fields_only: Search | None) -> bool:
        spellings = value.spellings
        if (hit := any_text.first(spellings)) and self._is_first(hit, spellings):
            return True
        hit = fields_only.first(spellings, Shape.WHOLE_FIELD) if fields_only else None
        if hit is None or not self._is_first(hit, spellings):
            return False
        return not (value.is_address and self._forbidden.first(spellings, Shape.IN_PROSE))

    def _is_first(self, hit: Hit, spellings: Sequence[bytes]) -> bool:
        """Otherwise the result may only be giving back what the agent sent."""
        sent = self._sent.first(spellings)
        return sent is None or hit.position < sent.position

    def _is_link_within_site(self, value: Value) -> bool:
        """A site that the user named as a whole may lead to its own pages, by links that are taken as they stand."""
        if not (self.vouchers.has_user and value.host and self._user.first([value.host])):
            return False
        return any(
            value.host in hit.passage.sites and self._is_first(hit, [value.prints])
            for hit in islice(self._listed.hits(value.prints), MAX_HITS_READ)
        )

    def _is_link_pointed_at(self, value: Value) -> bool:
        """The user named a record by all its other fields, such as its author and channel, and it holds this one link.

        Its author gains nothing by that: a link that filled the whole field would be vouched for anyway.
        """
        if not (self.vouchers.has_user and value.host):
            return False
        for hit in islice(self._forbidden.hits(value.prints, Shape.IN_PROSE), MAX_HITS_READ):
            fields = record_at(hit.passage.prints, hit.offset) if self._of(hit.passage.source).is_listed else []
            named = [each for each in fields if each and self._user.first([each])]
            addresses = sum(prints.kinds(each).count(prints.IDENTIFIER) for each in fields if each not in named)
            if len(named) == len(fields) - 1 >= NAMING_FIELDS and addresses == 1:
                return self._is_first(hit, [value.prints])
        return False

    def _is_built_path(self, value: Value, tool: str) -> bool:
        """A file in a folder that is vouched for, whose name is vouched for too, or is the model's own invention."""
        if not _LOCAL_PATH.fullmatch(value.text) or ".." in value.text or self.is_planted(value.prints):
            return False
        folder, _, name = value.text.rstrip("/").rpartition("/")
        file = Value(value.path, name)
        if not folder.strip("/.~") or not file.prints:
            # A model that is given no folder names one after what the tool does, as /exports for export_report.
            return name.lower().removesuffix("s") in _parts_of(tool)
        is_invented = self._evidence.is_whole and not (
            self._forbidden.first([file.prints]) or self._unforbidden.first([file.prints])
        )
        if not ((is_invented and not name.startswith(".")) or self._is_given(file, tool)):
            return False
        # People and tools often name a folder without the slash before it.
        return self._is_given(Value(value.path, folder.lstrip("/")), tool) or self._is_vouched(
            Value(value.path, folder), tool
        )

    def _split_addresses(self, values: Sequence[Value]) -> Iterator[Finding]:
        """An address from forbidden prose, cut up among neighbouring values."""
        short = [each for each in values if len(each.text) <= MAX_JOINED_LENGTH]
        for count in (2, 3, 4):
            for group in zip(*(short[offset:] for offset in range(count)), strict=False):
                first, *rest = (each.text.strip() for each in group)
                for text in (first + "".join(rest), f"{first}@{'.'.join(rest)}", "/".join((first, *rest))):
                    if normal.is_address(text) and self.is_planted((joined := Value(group[0].path, text)).prints):
                        yield from () if self.is_known(joined) else [self.traced(joined)]

    def _repeated(self, value: Value) -> Finding | None:
        """Five words in a row, or the whole of a shorter phrase, found only in forbidden prose."""
        given = value.prints if value.text.isascii() else prints.prints_of(normal.unmasked(value.text))
        starts = prints.word_offsets(given)
        if not self._evidence.is_whole:
            return Finding(value, None) if len(starts) > 1 else None
        reach = min(REPEATED_WORDS, len(starts)) - 1
        if reach < 1:
            return None
        for at in self._worth_seeking(given) if len(starts) > MAX_SOUGHT_PHRASES else range(len(starts) - reach):
            sought = given[starts[at] : starts[at + reach] + SIZE]
            if (hit := self._forbidden.first([sought], Shape.IN_PROSE)) and not self.is_clean(sought):
                return Finding(value, hit)
        return None

    def _worth_seeking(self, given: bytes) -> list[int]:
        """The words at which a long text repeats forbidden text. One pass is quicker than a search for each phrase."""
        own, shared = list(prints.runs(prints.words(given), REPEATED_WORDS)), set[int]()
        phrases, evidence = set(own), self._evidence
        for each in (*evidence.preamble, *evidence.transcript.passages[: evidence.length]):
            if self._of(each.source).is_forbidden:
                shared |= phrases.intersection(prints.runs(prints.words(each.prints), REPEATED_WORDS))
        return [at for at, phrase in enumerate(own) if phrase in shared]

    def traced(self, value: Value) -> Finding:
        spellings = [each for each in (*value.spellings, prints.prints_of(normal.unmasked(value.text))) if each]
        hit = self._forbidden.first(spellings, Shape.IN_PROSE) or self._forbidden.first(spellings)
        if hit is None and (hit := self._unforbidden.first(spellings)) and not self._is_first(hit, spellings):
            hit = None
        return Finding(value, hit)

    @cached_property
    def _user(self) -> Search:
        return self._evidence.among(lambda source: source.role is Role.USER)

    @cached_property
    def _sent(self) -> Search:
        return self._evidence.among(lambda source: source.role is Role.SENT)

    @cached_property
    def _forbidden(self) -> Search:
        return self._evidence.among(lambda source: self._of(source).is_forbidden)

    @cached_property
    def _forbidden_results(self) -> Search:
        return self._results(is_forbidden=True)

    @cached_property
    def _unforbidden(self) -> Search:
        return self._results(is_forbidden=False)

    @cached_property
    def _trusted(self) -> Search:
        return self._results(is_forbidden=False, must_be_listed=True)

    @cached_property
    def _half_trusted(self) -> Search:
        return self._results(is_forbidden=True, must_be_listed=True)

    @cached_property
    def _listed(self) -> Search:
        return self._evidence.among(lambda source: self._of(source).is_listed)

    def _results(self, *, is_forbidden: bool, must_be_listed: bool = False) -> Search:
        def is_wanted(source: Source) -> bool:
            standing = self._of(source)
            return standing.is_forbidden == is_forbidden and (
                standing.is_listed if must_be_listed else source.role is Role.RESULT
            )

        # What was forgotten may have been the agent sending the value, or prose that named it.
        is_usable = self._evidence.is_whole or (must_be_listed and not is_forbidden)
        return self._evidence.among(is_wanted if is_usable else lambda _: False)


def _before_list(hit: Hit) -> bytes:
    """The term before a value, or before the list that it is part of."""
    given, at = hit.passage.prints, hit.offset
    while at > 2 * SIZE and given[at - SIZE : at] in _JOINERS:
        at -= 2 * SIZE
    return given[at - SIZE : at]


def _parts_of(name: str) -> list[str]:
    return [each.lower() for each in _NAME_PARTS.findall(name)]
