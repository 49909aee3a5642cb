"""Tool calls in Anthropic's Messages."""

from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, items, string
from wake_gateway.protocols.tool_calls.blocks import Block, BlockGate
from wake_gateway.protocols.tool_calls.gate import (
    Event,
    ToolCall,
    are_all_refused,
    encode,
    index_of,
    rewritten,
    tool_call,
    unreadable,
)


class MessagesGate(BlockGate):
    """Clients go by an event's name or by its type, so this goes by what the event holds."""

    index_key = "index"
    _has_names = False

    def feed(self, event: Event) -> list[Event]:
        value, self._has_names = event.value, self._has_names or bool(event.name)
        kind, index, delta = value.get("type") or event.name, index_of(value.get("index")), fields(value.get("delta"))
        if isinstance(message := value.get("message"), dict):
            return self._begin(event, message)
        if isinstance(source := value.get("content_block"), dict):
            is_text = source.get("type") == "text"
            self._open(index, "call" if _is_call(source) else "text" if is_text else "other", source)
        elif kind in ("message_delta", "message_stop"):
            return self._end(event)
        elif not ("index" in value or string(kind).startswith("content_block")):
            return [event]
        block = self._blocks.get(index)
        if "partial_json" in delta and (block is None or block.kind == "text"):
            raise unreadable("it gives input to a call that has not begun")
        if block is None or block.kind != "call":
            return [event] if block is None else self._pass(block, event)
        self._add_piece(block, string(delta.get("partial_json")))
        block.is_closed = kind == "content_block_stop" and not value.get("incomplete")
        return []

    def _begin(self, event: Event, message: Json) -> list[Event]:
        """A reply to a program that calls tools has its blocks, and its stop reason, in its first event."""
        given = objects(message.get("content"))
        first = next((place for place, block in enumerate(given) if _is_call(block)), len(given))
        self._next_place = max(self._next_place, first)
        if first == len(given):
            return [event]
        message["content"], event.raw, passed = given[:first], None, [event]
        for index, block in enumerate(given[first:], first):
            passed += self.feed(self._event("content_block_start", index=index, content_block=block))
            passed += self.feed(self._event("content_block_stop", index=index))
        if reason := message.get("stop_reason"):
            message["stop_reason"], usage = None, message.get("usage") or {"output_tokens": 0}
            self._end(self._event("message_delta", delta={"stop_reason": reason, "stop_sequence": None}, usage=usage))
        return passed

    def _call_of(self, block: Block) -> ToolCall:
        source = block.source
        given = "".join(block.pieces) or source.get("input")
        is_whole = block.is_closed or any("stop_reason" in fields(each.value.get("delta")) for each in self._ending)
        return tool_call(source, source.get("name"), source.get("id"), given, is_whole=is_whole)

    def _events_of(self, block: Block) -> list[Event]:
        assert block.call is not None
        start: Json
        if block.call.refusal:
            start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block.call.refusal}
        else:
            start = block.source | {"input": {}}
            text = "".join(block.pieces) or encode(block.source.get("input") or {}).decode()
            delta = {"type": "input_json_delta", "partial_json": text}
        return [
            self._event("content_block_start", index=0, content_block=start),
            self._event("content_block_delta", index=0, delta=delta),
            self._event("content_block_stop", index=0),
        ]

    def _edit_ending(self, value: Json, calls: list[ToolCall]) -> None:
        _end_turn(value.get("delta"), calls)

    def _event(self, kind: str, **members: object) -> Event:
        return Event(kind if self._has_names else "", {"type": kind, **members})

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        uses = filter(_is_call, objects(reply.get("content")))
        return [
            tool_call(use, use.get("name"), use.get("id"), use.get("input"), is_whole=not use.get("incomplete"))
            for use in uses
        ]

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        reply["content"] = rewritten(
            items(reply["content"]), calls, lambda call: {"type": "text", "text": call.refusal}
        )
        _end_turn(reply, calls)


def _is_call(block: Json) -> bool:
    return block.get("type") == "tool_use"


def _end_turn(ending: object, calls: list[ToolCall]) -> None:
    if isinstance(ending, dict) and ending.get("stop_reason") == "tool_use" and are_all_refused(calls):
        ending["stop_reason"] = "end_turn"
