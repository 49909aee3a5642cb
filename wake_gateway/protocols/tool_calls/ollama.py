"""Tool calls in Ollama's own API, each of which comes whole."""

from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, string
from wake_gateway.protocols.tool_calls.gate import (
    OBJECT_BYTES,
    Event,
    Gate,
    ToolCall,
    paragraphs,
    tool_call,
    unreadable,
)

_IN_EVERY_LINE = ("model", "created_at")


class OllamaGate(Gate):
    """Takes the calls out of each line, and gives them in one line before the last."""

    streams_whole_shape = True

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[ToolCall] = []
        self._head: Json = {}

    def feed(self, event: Event) -> list[Event]:
        value = event.value
        if calls := self.calls_in(value):
            self._calls += calls
            self.size += sum(OBJECT_BYTES + 2 * len(call.arguments) for call in calls)
            self._head = {key: value[key] for key in _IN_EVERY_LINE if key in value} | {"done": False}
            self.is_holding, event.raw = True, None
            _holder(value).pop("tool_calls")
            value.pop("logprobs", None)
        if not (self.is_holding and value.get("done")):
            return [event]
        said = {key: each for key, each in fields(value.get("message")).items() if each and key != "role"}
        if said:
            value["message"], event.raw = {"role": "assistant", "content": ""}, None
        self._hold(event, self._ending)
        return [self._line(said)] if said else []

    def calls(self) -> list[ToolCall]:
        return self._calls

    def release(self) -> list[Event]:
        said: Json = {"content": paragraphs(self._calls)}
        if passing := _passing(self._calls):
            said["tool_calls"] = passing
        return [self._line(said), *self._ending]

    def _line(self, said: Json) -> Event:
        return Event("", self._head | {"message": {"role": "assistant", "content": ""} | said})

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        if not (given := _holder(reply).get("tool_calls")):
            return []
        if len(sources := objects(given)) != (len(given) if isinstance(given, list) else -1):
            raise unreadable("its calls are not a list of objects")
        functions = ((source, fields(source.get("function"))) for source in sources)
        return [
            tool_call(source, each.get("name"), source.get("id"), each.get("arguments")) for source, each in functions
        ]

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        holder = _holder(reply)
        key = "response" if holder is reply else "content"
        holder[key] = string(holder.get(key)) + paragraphs(calls) if holder.get(key) else paragraphs(calls).lstrip()
        del holder["tool_calls"]
        if passing := _passing(calls):
            holder["tool_calls"] = passing
        reply.pop("logprobs", None)


def _holder(reply: Json) -> Json:
    """`/api/generate` has no message."""
    return message if isinstance(message := reply.get("message"), dict) else reply if "response" in reply else {}


def _passing(calls: list[ToolCall]) -> list[Json]:
    passing = [call.source for call in calls if not call.refusal]
    for place, source in enumerate(passing if len(passing) < len(calls) else ()):
        if "index" in source["function"]:
            source["function"]["index"] = place
    return passing
