"""One event in full, with its payload's values as they were signed."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from wake.schema import events
from wake_collector.console.marks import Mark, marks_in
from wake_collector.console.rows import EventRow, row_of
from wake_collector.provenance.ingest.indexed_events import FullEvent
from wake_collector.provenance.render.lines import erased_note

MAX_FIELDS = 1000
# The most values that are read in search of the passage to open at.
MAX_FIELDS_SOUGHT = 50_000
LABEL_LENGTH = 120

type _Value = tuple[str, str, Any]
"""A part, a label and what stands there. An object is a tuple of its members."""


class PayloadField(msgspec.Struct, frozen=True):
    """One value in a payload, as the text that was written: parsing would round a long number."""

    part: str
    label: str
    text: str
    marks: list[Mark]


class EventDetail(msgspec.Struct, frozen=True):
    """One event with its attributes and payload, for the inspector."""

    row: EventRow
    trace: str
    capture: str
    signer: str
    problem: str | None
    seconds: float
    redacted: tuple[str, ...]
    attributes: list[tuple[str, str]]
    fields: list[PayloadField]
    skipped: int
    has_more_fields: bool
    is_in_parts: bool
    payload_problem: str | None
    erased: str | None
    """When its payload was erased, by whom and why."""


def detail_of(
    record: FullEvent, payload: bytes | None, quotes: Sequence[str] = (), skip: int | None = None
) -> EventDetail:
    """With MAX_FIELDS of the payload's values: those after the first `skip`, or else those with the best mark."""
    values = iter(()) if payload is None else _values(_as_written(payload))
    if skip is None:
        skip, fields, has_more = _best_page(values, quotes)
    else:
        fields, has_more = _page(islice(values, skip, None), quotes), any(values)
    return EventDetail(
        row=row_of(record),
        trace=record.trace_id,
        capture=record.capture,
        signer=record.signer,
        problem=record.problem,
        seconds=(record.end_ns - record.start_ns) / 1e9,
        redacted=record.texts(events.PAYLOAD_REDACTED),
        attributes=[(key, _text(value)) for key, value in record.signed_attributes.items()],
        fields=fields,
        skipped=skip,
        has_more_fields=has_more,
        is_in_parts=events.PAYLOAD_FORMAT in record.attributes,
        payload_problem=record.payload_problem,
        erased=erased_note(record.erased) if record.erased else None,
    )


def _best_page(values: Iterator[_Value], quotes: Sequence[str]) -> tuple[int, list[PayloadField], bool]:
    """The first page that has the earliest of `quotes`, the values before it, and whether any come after it."""
    pages = [_page(values, quotes)]
    while quotes and len(pages[-1]) == MAX_FIELDS and len(pages) * MAX_FIELDS < MAX_FIELDS_SOUGHT:
        if not _rank(pages[-1], quotes):
            break
        pages.append(_page(values, quotes))
    best = min(range(len(pages)), key=lambda at: _rank(pages[at], quotes))
    return best * MAX_FIELDS, pages[best], any(pages[best + 1 :]) or any(values)


def _rank(page: Sequence[PayloadField], quotes: Sequence[str]) -> int:
    return min((mark.quote for field in page for mark in field.marks), default=len(quotes))


def _page(values: Iterator[_Value], quotes: Sequence[str]) -> list[PayloadField]:
    texts = ((part, label, _text(value)) for part, label, value in islice(values, MAX_FIELDS))
    return [PayloadField(part, label, text, marks_in(text, quotes)) for part, label, text in texts]


def _as_written(payload: bytes) -> object:
    """Numbers stay text, and a key that is repeated keeps each of its values."""
    text = payload.decode(errors="replace")
    try:
        return json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _values(payload: object) -> Iterator[_Value]:
    """Flattens a payload. A value's part is the top-level key of the object that holds it, if there is one."""
    stack = [iter([("", "", payload)])]
    while stack:
        if (found := next(stack[-1], None)) is None:
            stack.pop()
        elif found[2] and isinstance(found[2], tuple | list):
            stack.append(_inside(*found))
        else:
            yield found if found[2] != () else (*found[:2], {})


def _inside(part: str, label: str, value: Any) -> Iterator[_Value]:
    if isinstance(value, tuple) and not part and label:
        part, label = label, ""
    for key, each in value if isinstance(value, tuple) else enumerate(value):
        path = f"{label}[{key}]" if isinstance(value, list) else f"{label}.{key}" if label else str(key)
        yield part, path if len(path) <= LABEL_LENGTH else f"…{path[-LABEL_LENGTH:]}", each


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
