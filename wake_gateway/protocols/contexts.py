"""A model request's members and messages. Each turn repeats the one before, so only what is new in it is parsed."""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Raw

from wake_collector.json_repair import as_unicode
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Unreadable

HISTORY_KEYS = ("messages", "input", "contents")
STANDING_KEYS = frozenset(("tools", "toolConfig", "system", "instructions", "systemInstruction"))
"""The large members that seldom change from one turn to the next."""
MAX_MESSAGES = 20_000
"""A longer history is taken as one value."""
KNOWN_MEMBER_BYTES = 4 << 10
"""A smaller member costs less to parse than to recognise."""

_BEFORE_MEMBER = re.compile(rb'\s*+[{,]\s*+"(?:[^"\\]|\\.)*+"\s*+:\s*+')
_BEFORE_ITEM = re.compile(rb"\s*+[\[,]\s*+")
_LIST_END = re.compile(rb"\s*+\]")
_PROBE_BYTES = 64
# Stands for known text while the rest is parsed. Nobody can guess it, and it never leaves this module.
_STAND_IN = b'"%b %%d"' % secrets.token_hex(16).encode()

type _Span = tuple[int, int]


class ModelContext:
    """One request's body and `members`. Once `divide` has run, it also knows each message under its `history_key`.

    `fold` and `remember` keep what was worked out from it, for the next turn of the same conversation.
    """

    __slots__ = ("_ends", "_folds", "_remembered", "_spans", "_starts", "body", "history_key", "members", "standing")

    def __init__(self, body: bytes, members: jsontext.Members) -> None:
        self.body, self.members = body, members
        self.history_key: str | None = None
        self.standing: dict[str, bytes] = {}
        """Once it is divided, the members under STANDING_KEYS. Turns share each one, so comparing it costs nothing."""
        self._spans: dict[str, _Span] = {}
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._folds: dict[str, tuple[object, list[Any]]] = {}
        self._remembered: dict[str, tuple[object, Any]] = {}

    @classmethod
    def read(cls, body: bytes, significant: frozenset[str]) -> "ModelContext":
        jsontext.require_utf8(body)
        return cls(body, jsontext.members(body, "its body", significant))

    @property
    def count(self) -> int:
        return len(self._ends)

    def message(self, place: int) -> Raw:
        return Raw(memoryview(self.body)[self._starts[place] : self._ends[place]])

    def start_of(self, place: int) -> int:
        return self._starts[place]

    def divide(self) -> "ModelContext":
        if not self._locate(self.members, None, {}):
            # The members were read from the repaired text.
            self.body = as_unicode(self.body)
            self._locate(self.members, None, {})
        return self

    def continued(self, body: bytes, shift: int, significant: frozenset[str]) -> "ModelContext | None":
        """What `read` and `divide` would give for `body`, if it repeats some of this one. None if it is unreadable.

        `shift` is how much later its history is thought to start.
        """
        shared = self._shared_messages(body, shift)
        pieces, stand_ins, end = list[bytes](), dict[str, bytes](), 0
        for key, start, stop in self._repeated(body, shift, shared):
            stand_ins[key] = _STAND_IN % len(stand_ins)
            pieces += (body[end:start], stand_ins[key])
            end = stop
        # A stand-in that is parsed as a value stands where a value may, so the whole text is JSON if the rest is.
        with suppress(Unreadable):
            rest = self.read(b"".join((*pieces, body[end:])), significant) if stand_ins else None
            found = ModelContext(body, {})
            found._starts, found._ends = self._starts[:shared], self._ends[:shared]
            if shift:
                found._starts, found._ends = ([at + shift for at in each] for each in (found._starts, found._ends))
            if rest is not None and found._locate(rest.members, self, stand_ins):
                found._folds = {name: (given, states[:shared]) for name, (given, states) in self._folds.items()}
                found._remembered = self._remembered.copy()
                return found
        return None

    def fold[T](self, name: str, given: object, state: T, step: Callable[[T, int], T]) -> T:
        """The state after `step` has taken each message's place in turn. It must depend only on `given` and on them.

        States are kept, so `step` must make a new one, which must not refer to the body.
        """
        was_given, states = self._folds.get(name, (given, []))
        states = states.copy() if was_given == given else []
        state = states[-1] if states else state
        for place in range(len(states), len(self._ends)):
            states.append(state := step(state, place))
        self._folds = self._folds | {name: (given, states)}
        return state

    def remember[T](self, name: str, given: object, make: Callable[[], T]) -> T:
        """What `make` gives, which must depend only on `given`."""
        if (known := self._remembered.get(name)) is None or known[0] != given:
            known = given, make()
            self._remembered = self._remembered | {name: known}
        made: T = known[1]
        return made

    def draft(self) -> "ModelContext":
        """A copy whose `fold` and `remember` reach later turns only once it is given to `keep`."""
        draft = ModelContext(self.body, self.members)
        draft.history_key, draft.standing = self.history_key, self.standing
        draft._starts, draft._ends, draft._spans = self._starts, self._ends, self._spans
        draft.keep(self)
        return draft

    def keep(self, draft: "ModelContext") -> None:
        self._folds, self._remembered = self._folds | draft._folds, self._remembered | draft._remembered

    def _shared_messages(self, body: bytes, shift: int) -> int:
        """A binary search that compares no byte twice once it has matched. Mostly, all but the last have."""
        if not self._ends or self._starts[0] + shift < 0:
            return 0
        own, matched, low, high = memoryview(self.body), self._starts[0], 0, len(self._ends)
        middle = max(high - 2, 0)
        while low < high:
            if body.startswith(own[matched : self._ends[middle]], matched + shift):
                matched, low = self._ends[middle], middle + 1
            else:
                high = middle
            middle = (low + high) // 2
        return low

    def _repeated(self, body: bytes, shift: int, shared: int) -> Iterator[tuple[str, int, int]]:
        """Where `body` holds the shared messages and the large members, in order."""
        own, end = memoryview(self.body), 0
        history_start = self._starts[0] + shift if shared else len(body)
        for key, (start, stop) in self._spans.items():
            if key == self.history_key:
                if shared:
                    yield key, history_start, (end := self._ends[shared - 1] + shift)
            elif stop - start >= KNOWN_MEMBER_BYTES:
                limit = history_start if end <= history_start else len(body)
                at = body.find(own[start : start + _PROBE_BYTES], end, limit)
                if at >= 0 and body.startswith(own[start:stop], at, limit):
                    yield key, at, (end := at + stop - start)

    def _locate(self, members: jsontext.Members, earlier: "ModelContext | None", stand_ins: dict[str, bytes]) -> bool:
        """Finds each member in the body. False if one is not where it should be, or a stand-in is out of place."""
        body, end, spans, standing = self.body, 0, {}, {}
        history_key = next((key for key in HISTORY_KEYS if key in members), None)
        if not stand_ins.keys() <= members.keys() or (earlier and earlier.history_key != history_key):
            return False
        for key, text in members.items():
            if (before := _BEFORE_MEMBER.match(body, end)) is None:
                return False
            start, stand_in = before.end(), stand_ins.get(key)
            if key == history_key and (items := _messages_in(text)):
                if stand_in is not None and (bytes(items.pop(0)) != stand_in or self.count + len(items) > MAX_MESSAGES):
                    return False
                end = self._locate_messages(items, start)
            elif earlier is not None and stand_in is not None:
                end = start + len(earlier.members[key]) if bytes(text) == stand_in and key != history_key else 0
            else:
                end = start + len(text) if body.startswith(text, start) else 0
            if not end:
                self._starts, self._ends = [], []
                return False
            spans[key] = (start, end)
            if key in STANDING_KEYS:
                standing[key] = earlier.standing[key] if earlier and stand_in else body[start:end]
        self._spans, self.standing, self.history_key = spans, standing, history_key if self._ends else None
        self.members = {key: Raw(memoryview(body)[start:end]) for key, (start, end) in spans.items()}
        return True

    def _locate_messages(self, items: list[Raw], start: int) -> int:
        """Where their list ends, or 0. They follow any that are known."""
        body, end = self.body, self._ends[-1] if self._ends else start
        for item in items:
            if (before := _BEFORE_ITEM.match(body, end)) is None or not body.startswith(item, before.end()):
                return 0
            self._starts.append(before.end())
            self._ends.append(end := before.end() + len(item))
        return closing.end() if (closing := _LIST_END.match(body, end)) else 0


def _messages_in(text: Raw) -> list[Raw]:
    """None unless it is a list of objects. Numbers and short strings, as in an embedding's input, are not messages."""
    items = (jsontext.all_items(text) or []) if jsontext.opener(text) == b"[" else []
    return items if len(items) <= MAX_MESSAGES and (len(items) < 2 or jsontext.opener(items[-1]) == b"{") else []
