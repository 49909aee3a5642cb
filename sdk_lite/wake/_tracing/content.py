"""Parents by content: which earlier outputs of a trace appear in a new input.

The latest outputs are searched for directly. Older ones are filed under a pair of words from their middle, and only
those whose pair is in the input are searched for, so a step's cost follows its input and not the length of the run.
"""

import json
import re
import string
from collections import OrderedDict
from itertools import filterfalse, islice, pairwise
from typing import Any, Final

from wake._export.process import state_lock
from wake._tracing.payloads import plain
from wake._tracing.steps import Place, Step

MIN_OUTPUT_CHARACTERS: Final = 24
MIN_ARGUMENT_CHARACTERS: Final = 12
RECENT_TEXTS: Final = 32
MAX_TEXTS: Final = 16_384
MAX_CHARACTERS: Final = 32 << 20
MAX_TEXT_CHARACTERS: Final = 1 << 20
MAX_TEXTS_PER_PAIR: Final = 32
MAX_RUNS_PER_TEXT: Final = 1024
MAX_VALUES: Final = 10_000
MAX_TEXTS_PER_OUTPUT: Final = 16
ANCHOR_CHARACTERS: Final = 400

_Pair = tuple[bytes, bytes]
_NO_PAIR: Final = (b"", b"")
# Words end at ASCII punctuation, and at two bytes that are in the UTF-8 of the punctuation of scripts without spaces.
_BREAKS: Final = string.punctuation.encode() + b"\x00\x80\xbc"
_SPACED: Final = bytes.maketrans(_BREAKS, b" " * len(_BREAKS))
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|[nrt"'\\])""")
_ESCAPED: Final = {"n": "\n", "r": "\r", "t": "\t"}


def texts_in(value: object) -> list[str]:
    """The strings inside a value."""
    if type(value) is str:
        return [value]
    texts: list[str] = []
    values: list[Any] = [value]
    for item in islice(values, MAX_VALUES):
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict):
            values += item.values()
        elif isinstance(item, (list, tuple)):
            values += item
        elif item is not None and not isinstance(item, (int, float, bytes)):
            values.append(plain(getattr(item, "__dict__", item)))
    return texts


class OutputIndex:
    """The outputs of a trace's steps, indexed so that they can be found inside later inputs."""

    def __init__(self) -> None:
        # The latest step of each run that gave a text, for the texts in the order of their last use.
        self._steps: OrderedDict[str, dict[Place, Step]] = OrderedDict()
        self._characters = 0
        # Filing waits for a search, so a run that is linked by ids never pays for it.
        self._unfiled: OrderedDict[str, None] = OrderedDict()
        self._pairs: dict[str, _Pair] = {}
        self._by_pair: dict[_Pair, list[str]] = {}

    def add(self, step: Step, output: object) -> None:
        for text in (output.strip(),) if type(output) is str else _output_texts(output):
            if len(text) < MIN_OUTPUT_CHARACTERS:
                continue
            # Its start stands for a huge output, which would otherwise push out all the rest.
            text = text[:MAX_TEXT_CHARACTERS]
            with state_lock:
                if steps := self._steps.get(text):
                    steps[step.place] = step
                    self._steps.move_to_end(text)
                    if len(steps) > MAX_RUNS_PER_TEXT:
                        del steps[next(iter(steps))]
                    continue
                self._steps[text] = {step.place: step}
                self._unfiled[text] = None
                self._characters += len(text)
                while len(self._steps) > MAX_TEXTS or self._characters > MAX_CHARACTERS:
                    self._forget(next(iter(self._steps)))

    def within(self, texts: list[str], place: Place) -> list[Step]:
        """The steps whose output is in one of the texts."""
        whole = "\0".join(texts)
        if len(whole) < MIN_OUTPUT_CHARACTERS or not self._steps:
            return []
        if "\\" in whole:
            # An output that was put in a prompt as JSON, or by repr.
            whole += "\0" + _ESCAPE.sub(_unescape, whole)
        with state_lock:
            while len(self._unfiled) > RECENT_TEXTS:
                self._file(self._unfiled.popitem(last=False)[0])
            candidates = list(self._unfiled)
            if self._by_pair:
                for pair in dict.fromkeys(filter(self._by_pair.__contains__, (_NO_PAIR, *pairwise(_words(whole))))):
                    candidates += self._by_pair[pair]
            return [step for text in candidates if text in whole for step in self._visible(text, place)]

    def around(self, texts: list[str], place: Place) -> list[Step]:
        """The latest step whose output holds every one of the texts, as a plan holds a tool's arguments."""
        longest = texts[0] if len(texts) == 1 else max(texts, key=len, default="")
        if len(longest) < MIN_ARGUMENT_CHARACTERS and sum(map(len, texts)) < MIN_ARGUMENT_CHARACTERS:
            return []
        with state_lock:
            for output in islice(reversed(self._steps), RECENT_TEXTS):
                if longest in output and all(map(output.__contains__, texts)):
                    steps = self._visible(output, place)
                    if len(steps) == 1:
                        # A plan stays recent for as long as calls come from it.
                        self._steps.move_to_end(output)
                        return steps
        return []

    def _visible(self, text: str, place: Place) -> list[Step]:
        """When several runs gave the same text, the run's own is the one that it read."""
        steps = self._steps[text]
        if own := steps.get(place):
            return [own]
        return [step for step in steps.values() if step.visible_from(place)]

    def _file(self, text: str) -> None:
        pair = self._pairs[text] = self._rarest_pair(text)
        texts = self._by_pair.setdefault(pair, [])
        texts.append(text)
        if len(texts) > MAX_TEXTS_PER_PAIR:
            self._forget(texts[0])

    def _rarest_pair(self, text: str) -> _Pair:
        start = max(0, (len(text) - ANCHOR_CHARACTERS) // 2)
        # The first and last words may run into their neighbours in a prompt.
        words = _words(text[start : start + ANCHOR_CHARACTERS])[1:-1]
        unused = next(filterfalse(self._by_pair.__contains__, pairwise(words)), None)
        return unused or min(pairwise(words), key=lambda pair: len(self._by_pair[pair]), default=_NO_PAIR)

    def _forget(self, text: str) -> None:
        del self._steps[text]
        self._characters -= len(text)
        self._unfiled.pop(text, None)
        if pair := self._pairs.pop(text, None):
            self._by_pair[pair].remove(text)
            if not self._by_pair[pair]:
                del self._by_pair[pair]


def _words(text: str) -> list[bytes]:
    return text.encode(errors="replace").translate(_SPACED).split()


def _output_texts(output: object) -> list[str]:
    texts = [text.strip() for text in texts_in(output) if len(text) >= MIN_OUTPUT_CHARACTERS]
    if not texts and output and isinstance(output, (dict, list)):
        # A record of short fields is long enough only as a whole, in the forms that a prompt gives it.
        try:
            return [repr(output), json.dumps(output)]
        except Exception:
            return []
    return sorted(texts, key=len)[-MAX_TEXTS_PER_OUTPUT:]


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, code)
