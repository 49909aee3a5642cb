"""A call's arguments as a list of values, each with its prints."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from wake_collector.content import normal, prints
from wake_collector.content.prints import BREAK, IDENTIFIER
from wake_collector.content.segments import digest_of_arguments
from wake_collector.content.text import unescaped
from wake_gateway.brake.policy.arguments import Ambiguous, ArgumentReader
from wake_gateway.brake.values.passages import undisguised
from wake_gateway.config.policies.conditions import Undecided

MAX_SPELLED_LENGTH = 64

_NUMBER = re.compile(r"\d{1,15}(?:\.\d{1,2})?")
_LIST_SEPARATOR = re.compile(r"[,;]")
_NAMED_MAILBOX = re.compile(r"[^<>@]*<([^<>]+)>")
_QUOTED_NAME = re.compile(r'"[^"<>@]{0,100}" ?(?=<)')
_LIST_ITEM = re.compile(r"""[^\s"\[\]]+""")
_PREFIX = re.compile(r"https?://|mailto:|tel:|[#@](?=[^\W\d][\w-]*$)", re.IGNORECASE)
_PORT_OR_FRAGMENT = re.compile(r"[\w.-]+(?::\d|/[^\s#]*#)\S*")
# Seconds or finer since 1970, a date and time in digits alone, or a round sum.
_TIME_OR_SUM = re.compile(r"1\d{9}(?:\d{3}){0,3}|20\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d(?:[0-5]\d)?|[1-9]\d{0,3}0{5,}")
_reader = ArgumentReader()


class Value:
    """One string or number among the arguments. `path` is dotted, and leaves out places in lists."""

    def __init__(self, path: str, text: str, within: "Value | None" = None) -> None:
        self.path, self.text, self.within = path, text, within
        self.prints = prints.prints_of(text)

    @cached_property
    def spellings(self) -> list[bytes]:
        """The prints of each way to write it that means the same."""
        found = [self.prints]
        if prefix := _PREFIX.match(text := self.text):
            found.append(prints.prints_of(text[prefix.end() :]) or self.prints)
        elif _PORT_OR_FRAGMENT.fullmatch(text):
            # Only after a scheme are these part of one term.
            found.append(prints.prints_of(f"http://{text}"))
        if len(text) <= MAX_SPELLED_LENGTH:
            found += map(prints.prints_of_terms, normal.spellings(text)[1:])
            if _NUMBER.fullmatch(text) and (text[0] != "0" or text.startswith("0.")):
                number = float(text)
                written = [f"{number}", f"{number:.2f}", f"{number:,.2f}"]
                found += map(prints.prints_of, written + [f"{number:.0f}", f"{number:,.0f}"] * number.is_integer())
        return list(dict.fromkeys(found))

    @cached_property
    def unusual(self) -> str:
        """The text without its plain words, which are most of it and hold no address or identifier."""
        text = normal.ungrouped(unescaped(self.text))
        return " ".join([each for each in text.split() if len(each) > 15 or not (each[:-1].isalpha() or len(each) < 4)])

    @cached_property
    def addresses(self) -> list["Value"]:
        """The URLs, email addresses and accounts in it, in disguise or not."""
        if IDENTIFIER not in prints.kinds(self.prints) and self.text.isascii():
            return []
        text = self.unusual
        found = {each[slice(*span)]: None for each in (text, undisguised(text)) for _, span in normal.addresses(each)}
        return [self if written == self.text else Value(self.path, written, self) for written in found]

    @cached_property
    def is_address(self) -> bool:
        return any(each.prints == self.prints for each in self.addresses)

    @property
    def may_be_worked_out(self) -> bool:
        """Whether it has the shape of a time or a sum, though it is as long as an account number."""
        return _TIME_OR_SUM.fullmatch(self.text) is not None

    @cached_property
    def host(self) -> bytes:
        """The print of a URL's host. Empty for all else, and for a URL that servers may read in different ways."""
        if not self.is_address or "\\" in self.text:
            return b""
        try:
            host = urlsplit(f"//{normal.bare_url(self.text.strip())}").netloc
        except ValueError:
            return b""
        return prints.print_of(host) if "." in host and "@" not in host else b""

    @cached_property
    def members(self) -> list["Value"]:
        """The addresses of a list such as `Ann <ann@a.com>, bob@a.com`. Empty for any other text."""
        if not self.addresses or self.is_address:
            return []
        found = []
        for part in map(str.strip, _LIST_SEPARATOR.split(_QUOTED_NAME.sub("", self.text))):
            whole = Value(self.path, named[1] if (named := _NAMED_MAILBOX.fullmatch(part)) else part)
            found += [whole] if whole.is_address else [Value(self.path, each) for each in _LIST_ITEM.findall(part)]
        return found if all(each.is_address for each in found) else []


class Arguments:
    """The arguments of one call. If they can't be read as JSON, `problem` says why, and they are one value."""

    def __init__(self, sent: bytes, url: str = "") -> None:
        """The parameters in the `url` of a plain HTTP request count too, and so does the URL where a rule names it."""
        self._url = url
        self.problem: Ambiguous | Undecided | None = None
        try:
            self._given: Any = _reader.read(sent)
        except (Ambiguous, Undecided) as problem:
            self._given, self.problem = sent.decode(errors="replace"), problem.with_traceback(None)
        self.digest = digest_of_arguments(self._given)
        """The same as that of the model's request for this call."""

    @cached_property
    def values(self) -> list[Value]:
        found = (Value(*each) for each in (*_leaves(self._given, ""), *parse_qsl(self._url.partition("?")[2])))
        return [each for each in found if each.prints]

    @cached_property
    def prints(self) -> bytes:
        return BREAK.join((b"", *(each.prints for each in self.values), b""))

    @cached_property
    def sites(self) -> bytes:
        return (Value("url", self._url).host if self._url else b"") + b"".join(
            each.host for each in self.values if len(each.prints) == prints.SIZE
        )

    def beneath(self, paths: Sequence[str]) -> list[Value]:
        """Some servers ignore the case of keys, and some take an object as a string that holds JSON."""
        named = [f"{path.casefold()}." for path in paths]
        return [
            value
            for value in ([*self.values, Value("url", self._url)] if self._url else self.values)
            if any((own := f"{value.path.casefold()}.").startswith(path) or path.startswith(own) for path in named)
            or (named and not value.path)
        ]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        # A word that names a sibling only says what kind of object this is, as in {"kind": "image", "image_url": ...}.
        kinds = {key.partition("_")[0] for key in value} if path else ()
        for key, each in value.items():
            # An object may list payees or recipients by its keys.
            if not key.isalpha() and normal.is_address(key):
                yield path or key, key
            if not (isinstance(each, str) and each in kinds and each.isalpha()):
                yield from _leaves(each, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path)
    elif value is not None and not isinstance(value, bool):
        yield path, str(value)
