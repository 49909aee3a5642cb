"""Redacts large JSON and splits it into parts. The same text always gives the same parts, on any gateway.

Cuts fall between JSON values, so that each can be redacted alone, and only once. A context's messages are grouped into
a tree whose shape depends on their content and not on their position. A turn that adds, changes or drops a few
messages therefore makes only a few new lists.
"""

import base64
import re
import secrets
import string
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from hashlib import sha256
from itertools import chain, starmap
from operator import attrgetter
from zlib import crc32

import msgspec
from msgspec import Raw

from wake_collector.record.parts import Upload, assemble
from wake_collector.redaction.redactor import is_clean, redact
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.contexts import ModelContext

CONTEXT_PART_BYTES = 1 << 10
"""In a model's context, a value of this size is a part of its own."""
OTHER_PART_BYTES = 16 << 10
"""Other payloads seldom come again with small changes, so they aren't worth as many files."""
MAX_PART_BYTES = 1 << 20
MAX_INLINE_BYTES = 64 << 10
GROUP_BYTES = 768
"""About how much a list of messages, or of other such lists, holds."""
MAX_ROOT_BYTES = 8 << 10
"""A file takes a block of the disk, so what changes on every turn stays in the payload's own file."""
MAX_QUICK_BYTES, MAX_QUICK_STRINGS = 32 << 10, 128
MIN_MEAN_ITEM_BYTES = 24
MAX_DEPTH = 12
STEP_BYTES, SUSPECT_FACTOR = 2 << 10, 16
"""Work is counted in bytes of clean new text. These are the cost of a value, and of text that may hold secrets."""

# Stands for a large value while the text around it is redacted. Nobody can guess it, and it is never stored.
_MARKER = "".join(secrets.choice(string.ascii_letters) for _ in range(24)).encode()
_STAND_INS = {b"{": b'{"a":"%b"}' % _MARKER, b"[": b'["%b"]' % _MARKER}
_encode = msgspec.json.Encoder().encode
_split_strings = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")').split
_NONE = frozenset[str]()
_pieces, _size, _kinds = map(attrgetter, ("pieces", "size", "kinds"))


class Fragment(msgspec.Struct, frozen=True, gc=False):
    """Pieces of a list, with commas between them. `size` is that of the text that they stand for."""

    pieces: bytes
    size: int
    kinds: frozenset[str] = frozenset()
    """The kinds of secret that were redacted from it."""


class _Level(msgspec.Struct, frozen=True, gc=False):
    """The fragments at one height of a history's tree that are in no list yet, and the levels above."""

    fragments: tuple[Fragment, ...] = ()
    size: int = 0
    above: "_Level | None" = None


class TooMuchWork(Exception):
    """Splitting this would hold the event loop for too long."""


class Splitter:
    """Splits the values of one payload. It only reads what is known, so it may run on any thread."""

    def __init__(self, recall: Callable[[bytes], Fragment | None], allowance: float, scope: object = None) -> None:
        """`scope` stands for what `recall` knows. Splitters with equal scopes build on each other's contexts."""
        self.parts: dict[str, Upload] = {}
        """The files that are new, each before any list that names it."""
        self.learnt: dict[bytes, Fragment] = {}
        """What `recall` may give from now on, once `parts` are spooled."""
        self._recall = recall
        self._allowance = allowance
        self._scope = scope or object()
        self._drafts: list[tuple[ModelContext, ModelContext]] = []

    def note_spooled(self) -> None:
        """Lets the next turn of each context start from where this one ended."""
        for context, draft in self._drafts:
            context.keep(draft)

    def alone(self) -> "Splitter":
        """One that knows no earlier parts, so that `text_of` works, and whose own go nowhere."""
        return Splitter(lambda _: None, self._allowance)

    def text_of(self, fragment: Fragment) -> bytes:
        return assemble(b"[%b]" % fragment.pieces, fragment.size, lambda digest: self.parts[digest].data or b"")

    def context(self, context: ModelContext) -> Fragment:
        draft, members = context.draft(), context.members
        self._drafts.append((context, draft))

        def member(key: str, text: bytes | Raw) -> Fragment:
            if key == draft.history_key:
                tree = draft.fold("parts", self._scope, _Level(), lambda tree, at: self._grown(tree, draft.message(at)))
                return _unlisted(tree)
            if same := draft.standing.get(key):
                return draft.remember(f"parts of {key}", (self._scope, same), lambda: self._member(same))
            return self._member(text)

        large = {key: text for key, text in members.items() if len(text) >= CONTEXT_PART_BYTES}
        self._spend(STEP_BYTES * len(large) + len(members) * 256)
        stand_ins = list(map(_stand_in, large.values()))
        outline = _encode(members | dict(zip(large, map(Raw, stand_ins), strict=True)))
        around = draft.remember("outline", (self._scope, outline), lambda: self._around(outline, stand_ins))
        if around is None:
            return self._leaf(_encode(members))
        return self._bounded(_filled(around, starmap(member, large.items())), MAX_ROOT_BYTES)

    def value(self, text: bytes | Raw) -> Fragment:
        return self._value(text, OTHER_PART_BYTES, 0)

    def body(self, body: bytes) -> Fragment:
        """What may be JSON, other text or neither."""
        self._spend(len(body))
        if not is_binary(body):
            return self.value(jsontext.as_json(body))
        redacted = self._redacted(body)
        encoded = b'"%b"' % base64.b64encode(redacted[0])
        return join([literal(b'{"base64":'), self._file(encoded, redacted[1]), literal(b"}")])

    def _value(self, text: bytes | Raw, part_bytes: int, depth: int) -> Fragment:
        if len(text) < part_bytes:
            return literal(*self._redacted(valid_utf8(text)))
        leaves = list[bytes | Raw]()
        outline = self._outline(text, part_bytes, depth, leaves)
        around = self._around(outline, list(map(_stand_in, leaves))) if leaves[0] is not text else None
        return self._bounded(_filled(around, map(self._leaf, leaves)), part_bytes) if around else self._leaf(text)

    def _outline(self, text: bytes | Raw, part_bytes: int, depth: int, leaves: list[bytes | Raw]) -> bytes:
        """A large value with a stand-in for each of its `leaves`: the large values that hold no large value."""
        self._spend(len(text) // 4 + STEP_BYTES)
        opener, members = jsontext.opener(text), list[tuple[bytes, Raw]]()
        if depth < MAX_DEPTH and opener == b"{":
            members = [(_encode(str(key)) + b":", each) for key, each in jsontext.pairs(text) or ()]
        elif depth < MAX_DEPTH and opener == b"[":
            members = [(b"", each) for each in _items(text)]
        self._spend(len(members) * 256)
        count, texts = len(leaves), []
        for key, each in members:
            texts.append(key + (each if len(each) < part_bytes else self._outline(each, part_bytes, depth + 1, leaves)))
        if len(leaves) > count:
            return (b"{%b}" if opener == b"{" else b"[%b]") % b",".join(texts)
        leaves.append(text)
        return _stand_in(text)

    def _around(self, outline: bytes, stand_ins: Sequence[bytes]) -> list[Fragment] | None:
        """The text before, between and after them. None if there are none, or one must be redacted with its name."""
        rest, kinds = self._redacted(valid_utf8(outline)) if stand_ins else (b"", _NONE)
        if not stand_ins or rest.count(_MARKER) != len(stand_ins):
            return None
        texts, start = [], 0
        for stand_in in stand_ins:
            if (end := rest.find(stand_in, start)) < 0:
                return None
            texts.append(self._text(rest[start:end], kinds))
            start = end + len(stand_in)
        return [*texts, self._text(rest[start:], kinds)]

    def _member(self, text: bytes | Raw) -> Fragment:
        def split(same: bytes | Raw) -> Fragment:
            whole = _unlisted(reduce(self._grown, items, _Level())) if (items := _items(same)) else self._item(same)
            return self._bounded(whole, GROUP_BYTES // 8)

        return self._once(b"member", text, split)

    def _grown(self, tree: _Level, item: Raw) -> _Level:
        return self._with(tree, self._once(b"item", item, self._item))

    def _with(self, level: _Level, fragment: Fragment) -> _Level:
        """A run of fragments becomes a list where the last one's own checksum says so."""
        fragments, size = (*level.fragments, fragment), level.size + len(fragment.pieces)
        is_end = crc32(fragment.pieces) % GROUP_BYTES < len(fragment.pieces) and size > GROUP_BYTES // 2
        if is_end or size > 8 * GROUP_BYTES:
            return _Level(above=self._with(level.above or _Level(), self._list(join(fragments, b","))))
        return _Level(fragments, size, level.above)

    def _item(self, text: bytes | Raw) -> Fragment:
        is_middling = CONTEXT_PART_BYTES <= len(text) <= MAX_QUICK_BYTES
        return (is_middling and self._clean_item(bytes(text))) or self._value(text, CONTEXT_PART_BYTES, 2)

    def _clean_item(self, text: bytes) -> Fragment | None:
        """Most messages are one long string in a little JSON, with nothing to redact. None for any other."""
        self._spend(2 * len(text))
        longest = max(_split_strings(text, MAX_QUICK_STRINGS)[1::2], key=len, default=b"")
        if not len(text) - len(longest) < CONTEXT_PART_BYTES <= len(longest):
            return None
        (before, _, after), digest = text.partition(longest), sha256(longest).hexdigest()
        # A message comes again when its cache mark moves on.
        is_known = self._recall(_piece(digest, is_list=False)) is not None
        if not is_clean(b'%b"%b"%b' % (before, _MARKER, after) if is_known else text):
            return None
        part = self._store(longest, digest, is_list=False)
        return Fragment(b"%b,%b,%b" % (_encode(before.decode()), part, _encode(after.decode())), len(text))

    def _leaf(self, text: bytes | Raw) -> Fragment:
        """It is known by the digests of its slices, which also name its files unless it must be changed."""
        self._spend(len(text) // 8)
        digests = _digests(text)

        def make() -> Fragment:
            redacted, kinds = self._redacted(valid_utf8(whole := bytes(text)))
            return self._file(redacted, kinds, digests if redacted is whole else None)

        return self._known_as(b"leaf" + sha256("".join(digests).encode()).digest(), make)

    def _once(self, kind: bytes, text: bytes | Raw, make: Callable[[bytes | Raw], Fragment]) -> Fragment:
        self._spend(STEP_BYTES + len(text) // 8)
        return self._known_as(kind + sha256(text).digest(), lambda: make(text))

    def _known_as(self, key: bytes, make: Callable[[], Fragment]) -> Fragment:
        if (fragment := self.learnt.get(key) or self._recall(key)) is None:
            self._spend(STEP_BYTES)
            fragment = self.learnt[key] = make()
        return fragment

    def _redacted(self, text: bytes) -> tuple[bytes, frozenset[str]]:
        self._spend(len(text))
        if is_clean(text):
            return text, frozenset()
        self._spend(len(text) * SUSPECT_FACTOR)
        redacted = redact(text)
        return redacted.text, frozenset(redacted.kinds)

    def _text(self, text: bytes, kinds: frozenset[str]) -> Fragment:
        return literal(text, kinds) if len(text) <= MAX_INLINE_BYTES else self._file(text, kinds)

    def _file(self, text: bytes, kinds: frozenset[str], digests: list[str] | None = None) -> Fragment:
        slices = zip(range(0, len(text), MAX_PART_BYTES), digests or _digests(text), strict=True)
        pieces = [self._store(text[at : at + MAX_PART_BYTES], digest, is_list=False) for at, digest in slices]
        named = Fragment(b",".join(pieces), len(text), kinds)
        return named if len(pieces) == 1 else self._list(named)

    def _bounded(self, fragment: Fragment, limit: int) -> Fragment:
        return fragment if len(fragment.pieces) <= limit else self._list(fragment)

    def _list(self, fragment: Fragment) -> Fragment:
        data = b"[%b]" % fragment.pieces
        return Fragment(self._store(data, sha256(data).hexdigest(), is_list=True), fragment.size, fragment.kinds)

    def _store(self, data: bytes, digest: str, *, is_list: bool) -> bytes:
        """The piece that names the file."""
        piece = _piece(digest, is_list=is_list)
        if piece not in self.learnt and self._recall(piece) is None:
            self.parts[digest], self.learnt[piece] = Upload(digest, is_list, data), _SPOOLED
        return piece

    def _spend(self, work: int) -> None:
        self._allowance -= work
        if self._allowance < 0:
            raise TooMuchWork


_SPOOLED = Fragment(b"", 0)


def literal(text: bytes, kinds: frozenset[str] = frozenset()) -> Fragment:
    """`text` is UTF-8, and redacted."""
    return Fragment(_encode(text.decode()), len(text), kinds)


_OPEN, _CLOSE = literal(b"["), literal(b"]")


def join(fragments: Sequence[Fragment], separator: bytes = b"") -> Fragment:
    """Strings that meet become one. `separator` needs no escaping."""
    # JSON holds no NUL, so one can mark each joint.
    joined = (b'\0"%b"\0' % separator if separator else b"\0").join(map(_pieces, fragments))
    size = sum(map(_size, fragments)) + len(separator) * (len(fragments) - 1)
    return Fragment(joined.replace(b'"\0"', b"").replace(b"\0", b","), size, _NONE.union(*map(_kinds, fragments)))


def _piece(digest: str, *, is_list: bool) -> bytes:
    return b'{"%b":"%b"}' % (b"list" if is_list else b"part", digest.encode())


def _filled(around: Sequence[Fragment], leaves: Iterable[Fragment]) -> Fragment:
    return join([around[0], *chain.from_iterable(zip(leaves, around[1:], strict=True))])


def _stand_in(text: bytes | Raw) -> bytes:
    return _STAND_INS.get(jsontext.opener(text), b'"%b"' % _MARKER)


def _digests(text: bytes | Raw) -> list[str]:
    whole = memoryview(text)
    return [sha256(whole[at : at + MAX_PART_BYTES]).hexdigest() for at in range(0, len(whole), MAX_PART_BYTES)]


def _items(text: bytes | Raw) -> list[Raw]:
    """None unless it is an array. Numbers, such as an embedding's, are cheaper to take as one text."""
    items = (jsontext.all_items(text) or []) if jsontext.opener(text) == b"[" else []
    return items if len(text) >= len(items) * MIN_MEAN_ITEM_BYTES else []


def _unlisted(tree: _Level) -> Fragment:
    """The whole array that a tree stands for."""
    fragments, level = tree.fragments, tree.above
    while level is not None:
        fragments, level = level.fragments + fragments, level.above
    return join([_OPEN, join(fragments, b","), _CLOSE])


def valid_utf8(text: bytes | Raw) -> bytes:
    whole = bytes(text)
    if not whole.isascii() and "\ufffd" in (decoded := whole.decode(errors="replace")):
        return decoded.encode()
    return whole


def is_binary(body: bytes) -> bool:
    return b"\0" in body[:8192] and valid_utf8(body) is not body
