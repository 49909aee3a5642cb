"""A model call as a transcript, a page at a time, and what became of the tool calls in it."""

import binascii
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated

import msgspec

from wake.schema import events
from wake_collector.console.rows import EventRow, row_of
from wake_collector.console.sources import NoParams, in_thread
from wake_collector.console.views.arguments import as_text, named_arguments, parse_exactly
from wake_collector.console.views.transcript import Said, turns_of
from wake_collector.content.models.registry import APIS
from wake_collector.content.text import fields
from wake_collector.errors import WakeError
from wake_collector.provenance.derive.steps import LOCAL
from wake_collector.provenance.index import Index
from wake_collector.provenance.ingest.entries import WAS_CUT
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_collector.provenance.render.lines import erased_note

PAGE_BLOCKS = 40
PAGE_CHARACTERS = 2 << 20
MAX_IMAGE_CHARACTERS = 32 << 20

# Told by the bytes, whatever the sender says they are. None of these can hold a script or a link.
_IMAGE = re.compile(rb"(?s)(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_URL_SAFE = str.maketrans("-_", "+/")

type Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]


class _PageParams(NoParams, frozen=True):
    id: str
    turn: Count | None = None
    skip: Count = 0


class _VerdictParams(NoParams, frozen=True):
    id: str
    back: Count = 0
    count: Annotated[int, msgspec.Meta(ge=1, le=PAGE_BLOCKS)] = 1


class Block(msgspec.Struct, kw_only=True):
    """One piece of a message. `name` and `call` are those of a tool call, or of the call that a result answers."""

    turn: int
    role: str
    kind: str
    name: str
    call: str
    is_error: bool
    label: str = ""
    text: str = ""
    arguments: list[tuple[str, str]] = []
    image: tuple[str, str] | None = None
    """Its media type and its base64."""


class Page(msgspec.Struct, kw_only=True):
    """Part of a transcript. Turns run from the newest to the first, and then to turn 0, the instructions."""

    row: EventRow
    facts: dict[str, str | int]
    notes: list[str] = []
    gone: tuple[str, str] | None = None
    """`erased`, `lost` or `withheld`, and what more is known."""
    turns: int = 0
    has_instructions: bool = False
    blocks: list[Block] = []
    next: tuple[int, int] | None = None
    """The `turn` and `skip` of the next page."""


class CallVerdict(msgspec.Struct, frozen=True):
    """What the gateway did with one tool call that a model asked for."""

    call: str
    tool: str
    verdict: str
    row: EventRow


class TurnVerdicts(msgspec.Struct, frozen=True):
    """One turn's own model call, and its tool calls."""

    row: EventRow
    calls: list[CallVerdict]


class ConversationApi:
    """The endpoints of a conversation. Verdicts have their own, since they wait for the index to derive edges."""

    def __init__(self, index: Index) -> None:
        self._index = index

    async def conversation(self, params: _PageParams) -> Page:
        return await in_thread(lambda: self._page(params))

    async def verdicts(self, params: _VerdictParams) -> list[TurnVerdicts]:
        turns = await in_thread(lambda: self._index.turns(params.id, params.back, params.count))
        return [TurnVerdicts(row_of(turn.call), [_verdict(*each) for each in turn.asked]) for turn in turns]

    def _page(self, params: _PageParams) -> Page:
        event = self._index.event(params.id)
        if event.kind != events.MODEL_CALL:
            raise WakeError("this event is not a model call, so it has no conversation")
        page = Page(row=row_of(event), facts=_facts(event))
        if (payload := self._index.payload_reader()(event)) is None:
            record = self._index.record(f"@{event.index}")
            lost = record.payload_problem or "The event has none."
            page.gone = ("erased", erased_note(record.erased)) if record.erased else ("lost", lost)
            return page
        try:
            body = parse_exactly(payload)
            _fill(page, body, params)
        except (ValueError, RecursionError):
            raise WakeError("its payload is not JSON, or is nested too deeply. Why shows it as it is") from None
        if redacted := event.texts(events.PAYLOAD_REDACTED):
            page.notes.append(f"Redacted before logging: {', '.join(redacted)}.")
        return page


def _fill(page: Page, body: object, params: _PageParams) -> None:
    parts = fields(body)
    sent, received = parts.get("input", None if "output" in parts else body), parts.get("output", parts.get("error"))
    if True in (parts.get("withheld"), fields(sent).get("withheld")):
        page.gone = ("withheld", "Its route has payloads = false.")
    elif parts.get("lost") is True:
        page.gone = ("lost", "It never reached the log.")
    if page.gone:
        return
    if parts.get("truncated") is True:
        page.notes.append("The log has only part of this call.")
    if any(handle for api in APIS for handle in api.context_handles(fields(sent))):
        page.notes.append("The provider keeps the earlier turns, so this call holds only what is new.")
    if received is None:
        page.notes.append("The log has no reply to this call.")
    turns = turns_of(sent, received)
    page.turns, page.has_instructions = len(turns) - 1, bool(turns[0])
    room = PAGE_CHARACTERS
    for turn, place, said in _newest_first(turns, params):
        if len(page.blocks) == PAGE_BLOCKS or room < 0:
            page.next = (turn, place)
            return
        page.blocks.append(block := _block(turn, said, turns[max(turn - 1, 0)]))
        room -= sum(map(len, (block.text, *(block.image or ()), *(text for _, text in block.arguments))))


def _newest_first(turns: Sequence[list[Said]], params: _PageParams) -> Iterator[tuple[int, int, Said]]:
    first = len(turns) - 1 if params.turn is None else min(params.turn, len(turns) - 1)
    for turn in range(first, -1, -1):
        for place, said in islice(enumerate(turns[turn]), params.skip if turn == first else 0, None):
            yield turn, place, said


def _block(turn: int, said: Said, before: list[Said]) -> Block:
    role, call, name, is_error = said.speaker
    if said.kind == "call":
        name, call = said.name, said.call
    elif call and not name:
        name = next((each.name for each in before if each.call == call), "")
    block = Block(turn=turn, role=role, kind=said.kind, name=name, call=call, is_error=is_error)
    if said.kind == "call":
        block.arguments = named_arguments(said.value)
    elif said.kind == "image":
        _add_image(block, as_text(said.value))
    else:
        block.label, block.text = said.name, as_text(said.value)
    return block


def _add_image(block: Block, given: str) -> None:
    start = found.end() if (found := _DATA_URL.match(given)) else 0
    if not found and ":" in given[:32]:
        block.label, block.text = "An image at this address, which the console doesn't fetch", given
    elif len(given) > MAX_IMAGE_CHARACTERS:
        block.label = "An image that is too large to show"
    elif kind := _IMAGE.match(data := _decoded(given[start:])):
        block.image = (f"image/{kind.lastgroup}", b64encode(data).decode())
    else:
        block.label = "An image that is not shown, since it is no PNG, JPEG, GIF or WebP"


def _decoded(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text.translate(_URL_SAFE) + "==")
    except ValueError:
        return b""


def _facts(event: IndexedEvent) -> dict[str, str | int]:
    names = {"api": events.MODEL_API, "input": events.INPUT_TOKENS, "output": events.OUTPUT_TOKENS}
    names |= {"cached": events.CACHE_READ_TOKENS, "is_estimated": events.USAGE_ESTIMATED}
    return {name: value for name, key in names.items() if isinstance(value := event.attributes.get(key), str | int)}


def _verdict(call: str, event: IndexedEvent) -> CallVerdict:
    if event.kind != events.DENIED:
        approved, reported = events.APPROVAL in event.attributes, events.WOULD_DENY in event.attributes
        verdict = "approved" if approved else "reported" if reported else "allowed"
    elif WAS_CUT in event.attributes:
        verdict = "cut"
    else:
        verdict = "unapproved" if (event.refused_by or "").startswith("approval:") else "refused"
    return CallVerdict(call, event.name.removeprefix(LOCAL), verdict, row_of(event))
