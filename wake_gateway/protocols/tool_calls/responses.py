"""Tool calls in OpenAI's Responses."""

from collections import defaultdict
from hashlib import sha256

from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, items, string
from wake_gateway.protocols.tool_calls.blocks import Block, BlockGate
from wake_gateway.protocols.tool_calls.gate import (
    OBJECT_BYTES,
    Event,
    ToolCall,
    encode,
    index_of,
    tool_call,
)

REASON_ID = "msg_wake_"
"""Starts the id of a message that stands in place of a refused call."""

# The member that holds each kind of call's input.
_INPUTS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "computer_call": "action",
    "tool_search_call": "arguments",
}
# The kinds whose input comes as text, with the name of its events.
_STREAMED = {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}
_OF_CALLS = tuple(f"response.{each}" for each in (*_STREAMED.values(), "apply_patch_call"))
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_RUNNING = ("queued", "in_progress")


class ResponsesGate(BlockGate):
    """A call is what its `output_item.done` says. The last event repeats it, and is made to agree."""

    index_key, moves_reasons = "output_index", False

    def __init__(self) -> None:
        super().__init__()
        self._passed: list[Block] = []
        self._repeats: dict[int, Block] = {}
        """The block of each call in the events that end the stream, by the identity of its item there."""
        self._sequence: int | None = None
        self._has_names = False

    def feed(self, event: Event) -> list[Event]:
        self._has_names = self._has_names or bool(event.name)
        if (passed := self._take(event)) and (number := index_of(event.value.get("sequence_number"))) is not None:
            self._sequence = number
        return passed

    def _take(self, event: Event) -> list[Event]:
        value = event.value
        kind, index = string(value.get("type")) or event.name, index_of(value.get(self.index_key))
        if isinstance(response := value.get("response"), dict):
            return self._take_response(event, response, is_last=kind in _ENDS)
        if isinstance(item := value.get("item"), dict):
            block = self._block_for(index, item, is_new=kind.endswith(".added"))
        elif self.index_key not in value and "item_id" not in value:
            return [] if kind.startswith(_OF_CALLS) else [event]
        elif (found := self._blocks.get(index)) is None:
            # A stream that is resumed can begin within an item, whose end then brings it whole.
            return [] if kind.startswith((*_OF_CALLS, "response.shell_call_command")) else [event]
        elif (block := found).kind == "call" and kind.endswith(".delta"):
            self._add_piece(block, string(value.get("delta")))
        if block.kind == "call" or kind.startswith(_OF_CALLS):
            return []
        return self._pass(block, event)

    def _block_for(self, index: int | None, item: Json, *, is_new: bool) -> Block:
        block, is_asked = self._blocks.get(index), is_call(item)
        is_same = block is not None and not is_new and block.source.get("type") == item.get("type")
        if block is not None and is_same and (block.kind == "call" or not is_asked):
            is_same = not block.is_closed or _name_of(block.source) == _name_of(item)
        else:
            is_same = False
        if block is None or not is_same:
            if is_asked and not self._held and self._passed:
                # Reasoning must keep the item that follows it.
                self._keeps_order = self._passed[-1].source.get("type") == "reasoning"
            block = self._open(
                index, "call" if is_asked else "text" if item.get("type") == "message" else "other", item
            )
            self._passed += [block] * (block.place is not None)
        if block.kind == "call" and not is_new:
            block.source, block.is_closed = item, True
            self.size += len(encode(item))
        return block

    def _take_response(self, event: Event, response: Json, *, is_last: bool) -> list[Event]:
        calls = list(filter(is_call, objects(response.get("output"))))
        if not is_last:
            if calls:
                response["output"], event.raw = [each for each in response["output"] if not is_call(each)], None
            return [event]
        waiting = defaultdict[str, list[Block]](list)
        for block in reversed(self._held):
            waiting[_name_of(block.source)] += [block] * (block.kind == "call")
        for item in calls:
            same = waiting[_name_of(item)]
            block = self._repeats[id(item)] = same.pop() if same else self._open(None, "call", item)
            if not block.is_closed:
                block.source, block.is_closed = item, True
            self.size += OBJECT_BYTES
        return self._end(event)

    def _call_of(self, block: Block) -> ToolCall | None:
        item = block.source
        if block.pieces and not block.is_closed and item["type"] in _STREAMED:
            item[_INPUTS[item["type"]]] = "".join(block.pieces)
        # Only its end may show that the provider ran it.
        return _read(item, is_whole=block.is_closed) if is_call(item) else None

    def release(self) -> list[Event]:
        events = super().release()
        places = {_name_of(block.source): block.place or 0 for block in (*self._passed, *self._held)}
        for event in self._ending:
            if output := objects(event.value["response"].get("output")):
                if all(_name_of(item) in places for item in output):
                    output.sort(key=lambda item: places[_name_of(item)])
                given = [_item_of(block) if (block := self._repeats.get(id(item))) else item for item in output]
                event.value["response"]["output"], event.raw = given, None
        for number, event in enumerate(events if self._sequence is not None else (), (self._sequence or 0) + 1):
            event.value["sequence_number"], event.raw = number, None
        return events

    def _events_of(self, block: Block) -> list[Event]:
        item = _item_of(block)
        start, steps = item | {"status": "in_progress"} if "status" in item else item, list[tuple[str, Json]]()
        if item["type"] == "message":
            [part], start = item["content"], start | {"content": []}
            steps = [
                ("content_part.added", {"content_index": 0, "part": part | {"text": ""}}),
                ("output_text.delta", {"content_index": 0, "delta": part["text"], "logprobs": []}),
                ("output_text.done", {"content_index": 0, "text": part["text"], "logprobs": []}),
                ("content_part.done", {"content_index": 0, "part": part}),
            ]
        elif (name := _STREAMED.get(item["type"])) and isinstance(text := item.get(key := _INPUTS[item["type"]]), str):
            named = {"name": item.get("name")} if key == "arguments" else {}
            start, steps = (
                start | {key: ""},
                [(f"{name}.delta", {"delta": text}), (f"{name}.done", {key: text} | named)],
            )
        return [
            self._event("output_item.added", {"item": start}),
            *(self._event(kind, {"item_id": item.get("id")} | members) for kind, members in steps),
            self._event("output_item.done", {"item": item}),
        ]

    def _edit_ending(self, value: Json, calls: list[ToolCall]) -> None:
        """`release` does it, since an ending must agree with the calls that pass too."""

    def _event(self, kind: str, members: Json) -> Event:
        return Event(f"response.{kind}" * self._has_names, {"type": f"response.{kind}", self.index_key: 0} | members)

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        listed = reply.get("data") if reply.get("object") == "list" else [reply]
        found = [_read(item) for item in filter(is_call, objects(reply.get("output")))]
        for call in found if reply.get("status") in _RUNNING else ():
            call.standing = "running"
        for item in filter(is_call, objects(listed)):
            found.append(call := _read(item))
            call.standing = "history"
        return found

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        if calls[0].source is reply:
            reason = _reason(calls[0])
            reply.clear()
            reply.update(reason)
            return
        key, kept = "data" if calls[0].standing == "history" else "output", []
        by_source, refused = {id(call.source): call for call in calls}, {call.id for call in calls if call.refusal}
        for item in items(reply[key]):
            if (call := by_source.get(id(item))) is None:
                # The output that Wake gave a refused call goes with it.
                kept += [item] * (fields(item).get("call_id") is None or string(item["call_id"]) not in refused)
            elif call.standing != "running":
                kept.append(_reason(call) if call.refusal else item)
        reply[key] = kept


def is_call(item: object) -> bool:
    """Whether the agent is to run it. The provider runs a shell in a container, and most searches for tools."""
    given = fields(item)
    if (kind := string(given.get("type"))) == "shell_call":
        return string(fields(given.get("environment")).get("type")) in ("", "local")
    return kind in _INPUTS and (kind != "tool_search_call" or given.get("execution") == "client")


def _name_of(item: Json) -> str:
    return string(item.get("call_id")) or string(item.get("id"))


def _read(item: Json, *, is_whole: bool = True) -> ToolCall:
    kind = item["type"]
    name, given = item.get("name") if kind in _STREAMED else kind.removesuffix("_call"), item.get(_INPUTS[kind])
    if kind == "custom_tool_call":
        given = {"input": given}
    elif kind == "computer_call":
        given = {"actions": [*filter(None, [given]), *items(item.get("actions"))]}
    if (space := string(item.get("namespace"))).startswith("mcp__") and isinstance(name, str):
        name = f"{space.removesuffix('__')}__{name}"
    return tool_call(item, name, item.get("call_id"), given, is_whole=is_whole and item.get("status") != "incomplete")


def _item_of(block: Block) -> Json:
    return _reason(block.call) if block.call and block.call.refusal else block.source


def _reason(call: ToolCall) -> Json:
    """Its id is the same whenever the response is fetched."""
    name = REASON_ID + sha256(_name_of(call.source).encode() + call.arguments).hexdigest()[:32]
    part: Json = {"type": "output_text", "text": call.refusal, "annotations": [], "logprobs": []}
    return {"type": "message", "id": name, "role": "assistant", "status": "completed", "content": [part]}
