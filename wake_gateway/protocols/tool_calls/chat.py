"""Tool calls in OpenAI's Chat Completions, with the older `function_call`."""

from wake_collector.content.models.openai_chat import ChatStream
from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, string
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import MAX_BODY_BYTES
from wake_gateway.protocols.tool_calls.gate import (
    Event,
    Gate,
    ToolCall,
    are_all_refused,
    encode,
    index_of,
    paragraphs,
    repeats_a_key,
    tool_call,
    unreadable,
)

_CALLS = ("tool_calls", "function_call")
_ENDINGS = ("finish_reason", "stop_reason")
# These spell a call out again, token by token.
_TOKEN_LISTS = ("logprobs", "token_ids")


class ChatGate(Gate):
    """Takes the calls out of each chunk, and joins them as the record does."""

    streams_whole_shape = True

    def __init__(self) -> None:
        super().__init__()
        self._joined = ChatStream(MAX_BODY_BYTES, jsontext.value_of)
        self._head: Json = {}
        self._key = "delta"
        self._in_messages: dict[int, Json] = {}
        """Some servers send each choice's message so far, beside its delta or in place of one."""
        self._calls: dict[int, list[ToolCall]] = {}
        self._is_ambiguous = False

    def feed(self, event: Event) -> list[Event]:
        value, choices = event.value, objects(event.value.get("choices"))
        if has_calls := sum(map(self._take_calls, choices)):
            self._head = {key: each for key, each in value.items() if key not in ("choices", "usage", "error")}
            self.is_holding, event.raw = True, None
        if not self.is_holding or value.get("error"):
            return [event]
        if choices and not any(choice.get(key) for choice in choices for key in _ENDINGS):
            return [event] if not has_calls or any(map(_says_more, choices)) else []
        # What the last chunk still says goes on before the calls.
        said = [{"index": each.get("index", 0), "delta": each["delta"]} for each in choices if _has_delta(each)]
        for choice in filter(_has_delta, choices):
            choice["delta"], event.raw = {}, None
        self._hold(event, self._ending)
        return [Event(event.name, self._head | {"choices": said})] if said else []

    def _take_calls(self, choice: Json) -> bool:
        index, found = index_of(choice.get("index")) or 0, False
        for key in ("delta", "message"):
            said = choice.get(key)
            if not isinstance(said, dict) or not (taken := {each: said.pop(each) for each in _CALLS if said.get(each)}):
                continue
            found, self._is_ambiguous = True, self._is_ambiguous or repeats_a_key(taken)
            for function in objects([_function_of(call) for call in _calls_of(taken)]):
                if not isinstance(function.get("arguments"), str | None):
                    function["arguments"] = encode(function["arguments"]).decode()
            if key == "message" and "delta" in choice:
                self.size += len(encode(taken)) * (index not in self._in_messages)
                self._in_messages[index] = taken
            else:
                self._key, before = key, self._joined.size
                self._joined.join("", {"choices": [{"index": index, "delta": taken}]})
                self.size += self._joined.size - before
        if self._joined.is_truncated:
            raise unreadable("its calls are too large")
        if found:
            _drop_tokens(choice)
        return found

    def calls(self) -> list[ToolCall]:
        joined = {each["index"]: each["message"] for each in objects(self._joined.output().get("choices"))}
        ended = {
            index_of(choice.get("index")) or 0
            for event in self._ending
            for choice in objects(event.value.get("choices"))
            if _has_ended(choice)
        }
        for index, message in (self._in_messages | joined).items():
            self._calls[index] = _read(message, is_whole=index in ended)
        found = [call for calls in self._calls.values() for call in calls]
        for call in found if self._is_ambiguous else ():
            call.fault = "it is ambiguous, since it repeats a key"
        return found

    def release(self) -> list[Event]:
        events = []
        for index, calls in self._calls.items():
            deltas: list[Json] = [{"content": text}] if (text := paragraphs(calls)) else []
            for place, source in enumerate(_passing(calls)):
                is_older = "function" not in source and "custom" not in source
                deltas.append({"function_call": source} if is_older else {"tool_calls": [source | {"index": place}]})
            choices = ({"index": index, self._key: delta, "finish_reason": None} for delta in deltas)
            events += [Event("", self._head | {"choices": [choice]}) for choice in choices]
        for event in self._ending:
            for choice in objects(event.value.get("choices")):
                if paragraphs(calls := self._calls.get(index_of(choice.get("index")) or 0, [])):
                    _stop(choice, calls)
                    event.raw = None
        return events + self._ending

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        choices = objects(reply.get("choices"))
        return [call for each in choices for said in _said_in(each) for call in _read(said, is_whole=not _is_cut(each))]

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        by_source = {id(call.source): call for call in calls}
        for choice in objects(reply.get("choices")):
            for message in _said_in(choice):
                own = [by_source[id(source)] for source in _calls_of(message)]
                if text := paragraphs(own):
                    _edit_message(message, own, text)
                    _stop(choice, own)


def _edit_message(message: Json, calls: list[ToolCall], text: str) -> None:
    older, passing = message.pop("function_call", None), _passing(calls)
    message.pop("tool_calls", None)
    for source in passing:
        if source is older:
            message["function_call"] = source
        else:
            message.setdefault("tool_calls", []).append(source)
    if isinstance(said := message.get("content"), list):
        said.append({"type": "text", "text": text})
    else:
        message["content"] = string(said) + text if said else text.lstrip()


def _said_in(choice: Json) -> list[Json]:
    return objects([choice.get("message"), choice.get("delta")])


def _calls_of(message: Json) -> list[Json]:
    given = [
        message.get("function_call") or None,
        *(calls if isinstance(calls := message.get("tool_calls"), list) else [calls or None]),
    ]
    if not all(isinstance(each, dict | None) for each in given) or (calls and not isinstance(calls, list)):
        raise unreadable("its calls are not a list of objects")
    return objects(given)


def _function_of(call: Json) -> object:
    return call.get("function") or call.get("custom") or call


def _read(message: Json, *, is_whole: bool) -> list[ToolCall]:
    found = []
    for source in _calls_of(message):
        function = fields(_function_of(source))
        name = None if source.get("function") and source.get("custom") else function.get("name")
        given = {"input": function.get("input")} if source.get("custom") else function.get("arguments")
        found.append(tool_call(source, name, source.get("id"), given, is_whole=is_whole))
    return found


def _passing(calls: list[ToolCall]) -> list[Json]:
    """Gemini's models put a thought signature on the first call, and want it back on the first."""
    passing = [call.source for call in calls if not call.refusal]
    if passing and (signed := calls[0].source.get("extra_content")):
        passing[0].setdefault("extra_content", signed)
    return passing


def _has_delta(choice: Json) -> bool:
    return any(fields(choice.get("delta")).values())


def _says_more(choice: Json) -> bool:
    return any(any(said.values()) for said in _said_in(choice))


def _is_cut(choice: Json) -> bool:
    return choice.get("finish_reason") in ("length", "content_filter", "error")


def _has_ended(choice: Json) -> bool:
    return any(map(choice.get, _ENDINGS)) and not _is_cut(choice)


def _drop_tokens(choice: Json) -> None:
    choice.update({key: None for key in _TOKEN_LISTS if choice.get(key)})


def _stop(choice: Json, calls: list[ToolCall]) -> None:
    _drop_tokens(choice)
    if are_all_refused(calls):
        choice.update({key: "stop" for key in _ENDINGS if choice.get(key) in _CALLS})
