"""Tool calls in Google's Gemini."""

from wake_collector.content.models.gemini import GeminiStream
from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, items
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import MAX_BODY_BYTES
from wake_gateway.protocols.tool_calls.gate import (
    CUT_SHORT,
    Event,
    Gate,
    ToolCall,
    index_of,
    paragraphs,
    repeats_a_key,
    rewritten,
    tool_call,
    unreadable,
)

_SIGNATURE = "thoughtSignature"


class GeminiGate(Gate):
    """Takes the calls out of each chunk, and gives them in the one that ends their candidate.

    The official client forgets a whole turn if one of its chunks has no parts, so none is left without.
    """

    streams_whole_shape = True

    def __init__(self) -> None:
        super().__init__()
        self._joined = GeminiStream(MAX_BODY_BYTES, jsontext.value_of)
        self._head: Json = {}
        self._unfinished: set[int] = set()
        """The candidates whose last call has more arguments to come."""
        self._calls: dict[int, list[ToolCall]] = {}

    def feed(self, event: Event) -> list[Event]:
        value, candidates = event.value, objects(event.value.get("candidates"))
        if has_calls := sum(map(self._take_calls, candidates)):
            self._head = {key: each for key, each in value.items() if key not in ("candidates", "error")}
            self.is_holding, event.raw = True, None
        if not self.is_holding or value.get("error"):
            return [event]
        is_ending = not candidates or any(each.get("finishReason") for each in candidates)
        if not (has_calls or is_ending):
            return [event]
        said = [_candidate(_index(each), parts) for each in candidates if (parts := _take_said(each))]
        if is_ending:
            event.raw = None if said else event.raw
            self._hold(event, self._ending)
        return [Event(event.name, self._head | {"candidates": said})] if said else []

    def _take_calls(self, candidate: Json) -> bool:
        if not (taken := list(filter(_is_call, _parts(candidate)))):
            return False
        candidate["content"]["parts"] = [part for part in _parts(candidate) if not _is_call(part)]
        candidate.pop("logprobsResult", None)
        for part in taken:
            call = _function(part)
            if repeats_a_key([part, call]) and not repeats_a_key(call.get("args")):
                raise unreadable("a call repeats a key")
            part.pop("function_call", None)
            part["functionCall"] = call
            (self._unfinished.add if call.get("willContinue") else self._unfinished.discard)(_index(candidate))
        before = self._joined.size
        self._joined.join("", {"candidates": [_candidate(_index(candidate), taken)]})
        self.size += self._joined.size - before
        if self._joined.is_truncated:
            raise unreadable("its calls are too large")
        return True

    def calls(self) -> list[ToolCall]:
        for candidate in objects(self._joined.output().get("candidates")):
            calls = self._calls[candidate["index"]] = _read(candidate)
            if calls and candidate["index"] in self._unfinished:
                calls[-1].fault = CUT_SHORT
        return [call for calls in self._calls.values() for call in calls]

    def release(self) -> list[Event]:
        parts = {index: _edited([call.source for call in calls], calls) for index, calls in self._calls.items()}
        for event in self._ending:
            for candidate in objects(event.value.get("candidates")):
                if given := parts.pop(_index(candidate), None):
                    candidate["content"], event.raw = {"role": "model", "parts": given + _parts(candidate)}, None
                    candidate.pop("logprobsResult", None)
        rest = [Event("", self._head | {"candidates": [_candidate(*each)]}) for each in parts.items()]
        return rest + self._ending

    @staticmethod
    def calls_in(reply: Json) -> list[ToolCall]:
        return [call for candidate in objects(reply.get("candidates")) for call in _read(candidate)]

    @staticmethod
    def edit(reply: Json, calls: list[ToolCall]) -> None:
        by_source = {id(call.source): call for call in calls}
        for candidate in objects(reply.get("candidates")):
            if paragraphs(own := [by_source[id(part)] for part in _parts(candidate) if _is_call(part)]):
                candidate["content"]["parts"] = _edited(_parts(candidate), own)
                candidate.pop("logprobsResult", None)


def _edited(parts: list[Json], calls: list[ToolCall]) -> list[Json]:
    """A model signs its first call, and wants the signature back on the first. With no call left, it stays in place."""
    passing = next((call.source for call in calls if not call.refusal), None)
    signature = next(filter(None, (call.source.get(_SIGNATURE) for call in calls)), None)
    if passing is not None and signature:
        passing.setdefault(_SIGNATURE, signature)

    def reason(call: ToolCall) -> Json:
        kept = {_SIGNATURE: call.source[_SIGNATURE]} if passing is None and _SIGNATURE in call.source else {}
        return {"text": paragraphs([call])} | kept

    return rewritten(parts, calls, reason)


def _read(candidate: Json) -> list[ToolCall]:
    found = []
    for part in filter(_is_call, _parts(candidate)):
        call = _function(part)
        is_whole = not (call.get("willContinue") or call.get("partialArgs"))
        found.append(tool_call(part, call.get("name"), call.get("id"), call.get("args"), is_whole=is_whole))
    return found


def _is_call(part: Json) -> bool:
    return part.get("functionCall") is not None or part.get("function_call") is not None


def _function(part: Json) -> Json:
    """The official client takes either spelling."""
    given = [part[key] for key in ("functionCall", "function_call") if part.get(key) is not None]
    if len(given) > 1 or not isinstance(given[0], dict):
        raise unreadable("a call is not one object")
    return given[0]


def _parts(candidate: Json) -> list[Json]:
    given = fields(candidate.get("content")).get("parts")
    if len(parts := objects(given)) != len(items(given)) or isinstance(given, dict):
        raise unreadable("its parts are not a list of objects")
    return parts


def _take_said(candidate: Json) -> list[Json]:
    """Leaves behind the empty text that ends a reply, with any signature on it."""
    said = [part for part in _parts(candidate) if part.get("text") != ""]
    if said:
        candidate["content"]["parts"] = [part for part in _parts(candidate) if part.get("text") == ""]
    return said


def _index(candidate: Json) -> int:
    return index_of(candidate.get("index")) or 0


def _candidate(index: int, parts: list[Json]) -> Json:
    return {"index": index, "content": {"role": "model", "parts": parts}}
