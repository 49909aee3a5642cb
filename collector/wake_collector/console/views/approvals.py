"""The requests for approval, where their values came from, and the answers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from wake_collector.console.marks import MAX_MARKS, passages_in, utf16_length
from wake_collector.console.rows import EventRow, row_of
from wake_collector.console.sources import Lookup, NoParams, Sources, in_thread, look_up
from wake_collector.console.views.arguments import named_arguments
from wake_collector.content.extract import extract_text
from wake_collector.content.normal import Span, decoded, places
from wake_collector.content.segments import REQUEST, RESULT
from wake_collector.provenance.index import Index
from wake_collector.provenance.render.lines import erased_note

MAX_MATCHED = 200_000
"""The brake's own matcher is too slow for a longer text, which is searched as the log is."""


class _RequestParams(NoParams, frozen=True):
    id: str


class _AnswerParams(_RequestParams, frozen=True):
    reason: str = ""


class _PassageParams(NoParams, frozen=True):
    event: str
    value: str


class Passage(msgspec.Struct, frozen=True):
    """The text that a value came from, and the value's places in it. With no text, `missing` says why."""

    row: EventRow
    text: str = ""
    marks: list[Span] = []
    missing: str | None = None


class ApprovalsApi:
    """The endpoints of the inbox. Only a passage needs the log, so an answer never waits for it."""

    def __init__(self, sources: Sources, index: Index) -> None:
        self._control, self._index = sources.control, index

    async def approvals(self, _: NoParams) -> Lookup:
        return await look_up(partial(self._control, "requests"))

    async def request(self, params: _RequestParams) -> dict[str, Any] | None:
        """None once it is not open, since the brake then drops its arguments."""
        for request in await in_thread(partial(self._control, "approvals")):
            if request["id"] == params.id:
                return {**request, "named": named_arguments(request["arguments"])}
        return None

    async def approve(self, params: _AnswerParams) -> Any:
        return await in_thread(partial(self._control, "approve", id=params.id, reason=params.reason))

    async def deny(self, params: _AnswerParams) -> Any:
        return await in_thread(partial(self._control, "deny", id=params.id, reason=params.reason, withdraw=False))

    async def passage(self, params: _PassageParams) -> Passage:
        return await in_thread(lambda: self._passage(params))

    def _passage(self, params: _PassageParams) -> Passage:
        record = self._index.record(params.event)
        row = row_of(record)
        if record.erased or record.payload is None:
            why = f"was {erased_note(record.erased)}" if record.erased else f"is lost: {record.payload_problem}"
            return Passage(row, missing=f"Its payload {why}")
        texts = extract_text(record.attributes, None, record.payload)
        # A local tool's result is in the context of a model call, where the newest is last.
        results = [each for each in reversed(texts.sent) if each.role == RESULT]
        candidates = [each.text for each in (*results, *texts.received, *reversed(texts.sent)) if each.role != REQUEST]
        for find in (_exactly, _loosely, _encoded):
            for text in candidates:
                if marks := find(params.value, text):
                    return Passage(row, text, marks)
        return Passage(row, missing="Its payload doesn't show this value. It may be redacted, withheld or cut short.")


def _exactly(value: str, text: str) -> list[Span]:
    return [] if len(text) > MAX_MATCHED else list(_in_utf16(text, places(value, text)[:MAX_MARKS]))


def _loosely(value: str, text: str) -> list[Span]:
    return passages_in(text, [value])


def _encoded(value: str, text: str) -> list[Span]:
    words = (word for word in text.split() if len(word) >= len(value))
    return passages_in(text, [word for word in words if any(passages_in(each, [value]) for each in decoded(word))])


def _in_utf16(text: str, spans: list[Span]) -> Iterator[Span]:
    """As a browser counts them, and without those that overlap."""
    last = 0
    for start, end in spans:
        if start >= last:
            yield utf16_length(text[:start]), utf16_length(text[:end])
            last = end
