"""Tool calls in Bedrock's Converse, which Amazon's own models also speak through InvokeModel."""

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

_BLOCK_EVENTS = ("contentBlockStart", "contentBlockDelta", "contentBlockStop")
_EVENTS = (*_BLOCK_EVENTS, "messageStop", "metadata")


class ConverseGate(BlockGate):
    """A frame names its event. Through InvokeModel, the event stands under its name instead."""

    index_key = "contentBlockIndex"
    _is_wrapped = False

    def feed(self, event: Event) -> list[Event]:
        name, body = _unwrapped(event)
        if name not in _BLOCK_EVENTS:
            return self._end(event) if name in _EVENTS else [event]
        self._is_wrapped, index = not event.name, index_of(body.get(self.index_key))
        start, delta, block = fields(body.get("start")), fields(body.get("delta")), self._blocks.get(index)
        if start or block is None:
            # Only some blocks have an event that starts them.
            is_call = _is_call(start) or (not start and "toolUse" in delta)
            block = self._open(index, "call" if is_call else "other" if start or "text" not in delta else "text", body)
        if block.kind != "call":
            if "toolUse" in delta and "toolUse" not in fields(block.source.get("start")):
                raise unreadable("it gives input to a call that has not begun")
            return self._pass(block, event)
        self._add_piece(block, string(fields(delta.get("toolUse")).get("input")))
        block.is_closed = name == "contentBlockStop"
        return []

    def _call_of(self, block: Block) -> ToolCall:
        use = dict(fields(fields(block.source.get("start")).get("toolUse")))
        given = "".join(block.pieces) or use.get("input")
        is_whole = block.is_closed or bool(self._ending)
        return tool_call(block.source, use.get("name"), use.get("toolUseId"), given, is_whole=is_whole)

    def _events_of(self, block: Block) -> list[Event]:
        assert block.call is not None
        if block.call.refusal:
            events = [self._event("contentBlockDelta", delta={"text": block.call.refusal})]
        else:
            use = block.source["start"]["toolUse"]
            given = use.pop("input", None)
            text = "".join(block.pieces) or encode(given or {}).decode()
            events = [self._event("contentBlockStart", start={"toolUse": use})]
            events.append(self._event("contentBlockDelta", delta={"toolUse": {"input": text}}))
        return [*events, self._event("contentBlockStop")]

    def _edit_ending(self, value: Json, calls: list[ToolCall]) -> None:
        _end_turn(value.get("messageStop", value), calls)

    def _body_of(self, event: Event) -> Json:
        return _unwrapped(event)[1]

    def _event(self, name: str, **members: object) -> Event:
        body = {self.index_key: 0, **members}
        return Event("", {name: body}) if self._is_wrapped else Event(name, body)

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        blocks = objects(fields(fields(reply.get("output")).get("message")).get("content"))
        uses = ((block, fields(block["toolUse"])) for block in blocks if _is_call(block))
        return [tool_call(block, use.get("name"), use.get("toolUseId"), use.get("input")) for block, use in uses]

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        message = reply["output"]["message"]
        message["content"] = rewritten(items(message["content"]), calls, lambda call: {"text": call.refusal})
        _end_turn(reply, calls)


def _unwrapped(event: Event) -> tuple[str, Json]:
    if event.name:
        return event.name, event.value
    found = [name for name in _EVENTS if isinstance(event.value.get(name), dict)]
    if len(found) > 1 and found[0] in _BLOCK_EVENTS:
        raise unreadable("one event is of several kinds")
    return (found[0], event.value[found[0]]) if found else ("", event.value)


def _is_call(block: object) -> bool:
    use = fields(block).get("toolUse")
    return use is not None and fields(use).get("type") != "server_tool_use"


def _end_turn(ending: object, calls: list[ToolCall]) -> None:
    if isinstance(ending, dict) and ending.get("stopReason") == "tool_use" and are_all_refused(calls):
        ending["stopReason"] = "end_turn"
