"""Passages: the fingerprints of one text, with who said it. They are stored, so a field can't be renamed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from wake_collector.content import prints
from wake_collector.content.normal import decoded, unmasked
from wake_collector.content.prints import BREAK, FIELD, SIZE
from wake_collector.content.text import unescaped
from wake_collector.nesting import is_deeper
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.protocols import jsontext

KEY_BYTES = 12
MAX_DEPTH = 100
MAX_RECORD_BYTES = 256 * SIZE
MAX_MAILBOX_LENGTH = 200

# A name of up to three words, each with a capital unless it is the only one, so that a sentence is none.
_MAILBOX = re.compile(r"""("?(?:[^\s<>@"]+|[^\Wa-z][\w.',-]*(?: [^\Wa-z][\w.',-]*){1,2})"?) <([^\s<>@]+@[^\s<>@]+)>""")


class Role(IntEnum):
    """How a text came to an agent, or left it."""

    USER = 0
    RESULT = 1
    """A tool's result, or another agent's message."""
    DISGUISED = 2
    """What a result says in look-alike letters or an encoding. It vouches for nothing."""
    MODEL = 3
    SENT = 4
    """The arguments of a call."""


class Source(NamedTuple):
    """All that a rule needs to know of a passage to tell whether it vouches."""

    role: Role
    origin: Origin | None = None
    """The tool or agent that gave it."""
    carried: tuple[Origin, ...] = ()
    """The forbidden origins of whoever wrote it."""
    is_inherited: bool = False
    """Whether `carried` came by talk, which is no new entry of their content."""
    alongside: tuple[Origin, ...] = ()
    """Those that its sender handed on with a message. They last while it is in a context, and cast no doubt on it."""

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin, *self.carried) if self.origin else self.carried

    @property
    def is_message(self) -> bool:
        return self.origin is not None and self.origin[1].startswith("agent:")


class Passage(msgspec.Struct, frozen=True, array_like=True, tag="passage", gc=False):
    """One text, as prints. `key` is a digest of the rest."""

    key: bytes
    source: Source
    prints: bytes
    event: str | None
    sites: bytes
    """The prints of the hosts that its call was sent to."""


class Piece(NamedTuple):
    """A stretch of some prints that came from elsewhere."""

    start: int
    end: int
    source: Source
    event: str | None
    is_field: bool = False
    whole: Passage | None = None
    """The passage that it is a copy of, if it is nearly all of that."""


USER, SENT = Source(Role.USER), Source(Role.SENT)
REFUSAL = Source(Role.DISGUISED)
"""Wake's own words about a value."""


def passage(source: Source, given: bytes, event: str | None = None, sites: bytes = b"") -> Passage:
    key = sha256(msgspec.msgpack.encode((source, given, event, sites))).digest()[:KEY_BYTES]
    return Passage(key, source, given, event, sites)


def divided(whole: Passage, pieces: Sequence[Piece]) -> list[Passage]:
    """What is left of a passage without the pieces, and then a passage for each of their sources."""
    if not pieces:
        return [whole]
    rest, copied, end = list[bytes](), list[Passage](), 0
    moved: dict[tuple[Source, str | None], list[bytes]] = {}
    for piece in sorted(pieces, key=lambda each: each.start):
        rest.append(whole.prints[end : piece.start])
        end = max(end, piece.end)
        if piece.whole is not None:
            copied.append(piece.whole)
            continue
        edge = FIELD if piece.is_field else BREAK
        moved.setdefault((piece.source, piece.event), []).extend((edge, whole.prints[piece.start : piece.end], edge))
    left = passage(whole.source, BREAK.join((*rest, whole.prints[end:])), whole.event, whole.sites)
    return [
        left,
        *copied,
        *(passage(source, b"".join(parts), event, whole.sites) for (source, event), parts in moved.items()),
    ]


def entering(sources: Iterable[Source]) -> tuple[set[Origin], set[Origin]]:
    """The origins that enter anew with these sources' text, and those that came by talk and are only kept."""
    fresh, inherited = set[Origin](), set[Origin]()
    for source in sources:
        fresh.update([source.origin] if source.origin else ())
        (inherited if source.is_inherited else fresh).update(source.carried)
        inherited.update(source.alongside)
    return fresh, inherited - fresh


def text_digest(texts: Iterable[str]) -> bytes:
    """The same for a result as it passed the gateway and as a client puts it in a context."""
    return sha256(unescaped("\n".join(texts)).strip().encode(errors="replace")).digest()[:KEY_BYTES]


def disguised_passages(source: Source, texts: Iterable[str], event: str | None) -> list[Passage]:
    hidden = undisguised(unescaped("\n".join(texts)))
    return [passage(source._replace(role=Role.DISGUISED), prints.prose(hidden), event)] if hidden else []


def result_prints(texts: Iterable[str], structured: object = None) -> bytes:
    """JSON gives whole fields, and all else is prose. JSON inside a field stays prose, or text could forge a field."""
    found, repeated = [], set[str]()
    if structured is not None:
        repeated.update(scalars := list(_scalars(structured)))
        found.append(prints.whole_fields(scalars))
    for text in texts:
        if text not in repeated and ((value := json_in(text)) is None or value != structured):
            found.append(prints.prose(text) if value is None else prints.whole_fields(_scalars(value)))
    return b"".join(found)


def record_at(given: bytes, offset: int) -> list[bytes]:
    """The values of the small, flat JSON object around this place in a result's prints. Empty if there is none."""
    start = max(offset - MAX_RECORD_BYTES, 0)
    edges = list(prints.offsets(FIELD, given, start, offset + MAX_RECORD_BYTES))
    fields = [(left, given[left + SIZE : right]) for left, right in pairwise(edges)]
    before, after = (
        [at for at, each in fields if not each and at < offset],
        [at for at, each in fields if not each and at > offset],
    )
    inside = [each for at, each in fields if before[-1] < at < after[0]] if before and after else []
    return [] if len(inside) % 2 else inside[1::2]


def readable(text: bytes | Raw) -> Any:
    """Its JSON value. A text that can't be read as one is prose, so that nothing hides by being large or deep."""
    value = None if jsontext.is_crowded(text) else jsontext.value_of(text)
    is_prose = value is None or (len(text) > 2 * MAX_DEPTH and is_deeper(value, MAX_DEPTH))
    return bytes(text).decode(errors="replace") if is_prose else value


def json_in(text: str) -> Any:
    """The object or array that the whole of `text` is, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    data = text.encode(errors="replace")
    return None if jsontext.is_crowded(data) else jsontext.value_of(data)


def undisguised(text: str) -> str:
    """What the text says in look-alike letters and encodings, if anything."""
    plain = unmasked(text)
    was = [] if plain == text else text.split("\n")
    changed = [line for line, written in zip(plain.split("\n"), was, strict=False) if line != written]
    return "\n".join((*changed, *decoded(plain)))


def _scalars(value: object) -> Iterator[str]:
    """Keys too, since some results list things by name. An empty text stands on both sides of an object."""
    waiting = [value]
    while waiting:
        if type(each := waiting.pop()) is str:
            mailbox = each.endswith(">") and len(each) <= MAX_MAILBOX_LENGTH and _MAILBOX.fullmatch(each)
            # A mail's header is a record of its own: a name and an address. Three fields keep keys and values paired.
            yield from (mailbox[1], "<", mailbox[2]) if mailbox else (each,)
        elif isinstance(each, dict):
            waiting.append("")
            for member in reversed(each.items()):
                waiting += member[::-1]
            waiting.append("")
        elif isinstance(each, list):
            waiting += each[::-1]
        elif each is not None:
            yield str(each)
