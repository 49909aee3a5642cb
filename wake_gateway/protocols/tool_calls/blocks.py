"""The gate of an API whose reply is a list of numbered blocks."""

from abc import abstractmethod
from typing import Literal

import msgspec

from wake_collector.content.models.reassembly import Json
from wake_gateway.protocols.tool_calls.gate import OBJECT_BYTES, Event, Gate, ToolCall, encode, reasons_first

type Kind = Literal["text", "call", "other"]

_PIECE_BYTES = 64


class Block(msgspec.Struct, eq=False):
    """One block of a streamed reply."""

    kind: Kind
    source: Json
    """What its first event said of it."""
    place: int | None = None
    """Its index as the agent sees it. None while it is held."""
    events: list[Event] = []
    pieces: list[str] = []
    """Of a call's input."""
    is_closed: bool = False
    call: ToolCall | None = None


class BlockGate(Gate):
    """Text overtakes a held call. Any other block waits behind it, since signatures depend on the order.

    Clients take a block's index for its position, so blocks are numbered in the order in which they go on.
    """

    index_key: str
    moves_reasons = True
    """Whether a reason goes before the calls next to it."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[int | None, Block] = {}
        """By the provider's index. An event with none is about the latest."""
        self._held: list[Block] = []
        self._next_place = 0
        self._keeps_order = False

    def calls(self) -> list[ToolCall]:
        for block in self._held:
            block.call = self._call_of(block) if block.kind == "call" else None
        return [block.call for block in self._held if block.call]

    def release(self) -> list[Event]:
        events = []
        for block in reasons_first(self._held, lambda block: block.call) if self.moves_reasons else self._held:
            block.place, self._next_place = self._next_place, self._next_place + 1
            own = self._events_of(block) if block.kind == "call" else block.events
            events += [self._at(block.place, event) for event in own]
        calls = [block.call for block in self._held if block.call]
        for event in self._ending if any(call.refusal for call in calls) else ():
            self._edit_ending(event.value, calls)
            event.raw = None
        return events + self._ending

    @abstractmethod
    def _call_of(self, block: Block) -> ToolCall | None: ...

    @abstractmethod
    def _events_of(self, block: Block) -> list[Event]:
        """Those of a judged call, or of the reason in its place. Their index is set afterwards."""

    @abstractmethod
    def _edit_ending(self, value: Json, calls: list[ToolCall]) -> None: ...

    def _open(self, index: int | None, kind: Kind, source: Json) -> Block:
        block = self._blocks[index] = self._blocks[None] = Block(kind, source)
        self.size += OBJECT_BYTES + len(encode(source))
        if kind == "call" or (self._held and (kind == "other" or self._keeps_order)):
            self._held.append(block)
            self.is_holding, self._keeps_order = True, self._keeps_order or kind == "other"
        else:
            block.place = self._next_place if self._held or index is None else index
            self._next_place = max(self._next_place, block.place + 1)
        return block

    def _add_piece(self, block: Block, piece: str) -> None:
        block.pieces.append(piece)
        self.size += _PIECE_BYTES + len(piece)

    def _pass(self, block: Block, event: Event) -> list[Event]:
        """For an event of any block but a call."""
        return self._hold(event, block.events) if block.place is None else [self._at(block.place, event)]

    def _end(self, event: Event) -> list[Event]:
        return self._hold(event, self._ending) if self.is_holding else [event]

    def _at(self, place: int, event: Event) -> Event:
        if (body := self._body_of(event)).get(self.index_key, place) != place:
            body[self.index_key], event.raw = place, None
        return event

    def _body_of(self, event: Event) -> Json:
        return event.value
