"""Passes a model's reply, whole or streamed, through the gate of its API."""

import base64
import codecs
from typing import Any

from wake_collector.content.models.api import Framing, ModelApi
from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.models.registry import APIS
from wake_collector.content.text import items
from wake_gateway.protocols import frames, sse
from wake_gateway.protocols.http import MAX_BODY_BYTES, size_in_words
from wake_gateway.protocols.sse import SseEvent
from wake_gateway.protocols.tool_calls.anthropic import MessagesGate
from wake_gateway.protocols.tool_calls.chat import ChatGate
from wake_gateway.protocols.tool_calls.converse import ConverseGate
from wake_gateway.protocols.tool_calls.gate import Event, Gate, ToolCall, decode, encode, unreadable
from wake_gateway.protocols.tool_calls.gemini import GeminiGate
from wake_gateway.protocols.tool_calls.ollama import OllamaGate
from wake_gateway.protocols.tool_calls.responses import ResponsesGate

MAX_CALLS = 1024
GATES: dict[str, type[Gate]] = {
    "openai.chat": ChatGate,
    "openai.responses": ResponsesGate,
    "anthropic.messages": MessagesGate,
    "gemini.generate_content": GeminiGate,
    "bedrock.converse": ConverseGate,
    "ollama.chat": OllamaGate,
}

_BLOCK_LISTS = ("content", "output")
_EVENT_ENDS = (b"\n\n", b"\r\r", b"\n\r", b"\r\n\r\n")
_STREAM_STARTS = (b"{", b":", b"data:", b"event:", b"id:", b"retry:")
_AWS_EVENT = {":message-type": "event", ":content-type": "application/json"}


class WholeReply:
    """A reply that came in one piece. Gateways answer in other APIs' shapes, so it is read in each."""

    def __init__(self, value: Json, *, is_ambiguous: bool = False) -> None:
        if any(isinstance(each, list) for key in _BLOCK_LISTS for each in items(value.get(key))):
            raise unreadable("it has a list where a block belongs")
        self._value, self._is_ambiguous = value, is_ambiguous
        self._found = [(gate, calls) for gate in GATES.values() if (calls := gate.calls_in(value))]
        self.calls = [call for _, calls in self._found for call in calls]

    def edited(self) -> bytes | None:
        """None if it may pass as it came."""
        is_changed = self._is_ambiguous
        for gate, calls in self._found:
            if any(call.refusal or call.standing == "running" for call in calls):
                gate.edit(self._value, calls)
                is_changed = True
        return encode(self._value) if is_changed else None


class GatedReply:
    """Give it a reply by `add_event` or `add_body`. Then set the `refusal` of any of its `calls`, and `release` it.

    What it can't read may hide a call, so it raises Refused.
    """

    def __init__(self, api: ModelApi) -> None:
        self.framing: Framing | None = None
        """Of a reply that comes by `add_event`."""
        self._api = api
        self._gate = GATES[api.name]()
        self._expected: Gate | None = None
        """The gate of the API that was called, if the stream turns out to have another's shape."""
        self._has_shape = self._has_failed = False
        self._whole: WholeReply | None = None
        self._whole_text = b""
        self._whole_name: str | None = None
        self._done = b""
        self._array: list[Event] | None = None
        self._before = b""
        """Of a body that turned out to be a stream: what has passed the gate."""

    @property
    def is_holding(self) -> bool:
        return self._gate.is_holding or self._whole is not None

    @property
    def size(self) -> int:
        return self._gate.size + 2 * len(self._whole_text)

    def add_event(self, given: SseEvent) -> bytes:
        """The bytes that may go on now."""
        if given.other and b"{" in given.other:
            return self._add_bare(given.other) + self.add_event(_event_of(given.data, given.name))
        if not (data := given.data.strip()):
            return b"" if self.framing is Framing.LINES else given.raw
        if data == b"[DONE]":
            self._done = given.raw if self.is_holding else b""
            return b"" if self.is_holding else given.raw
        value, is_ambiguous = _decoded(data)
        if not isinstance(value, dict):
            raise unreadable("an event is not a JSON object")
        raw = None if is_ambiguous else data + b"\n" if self.framing is Framing.LINES else given.raw
        event = Event(given.name.decode("latin-1"), value, raw)
        self._choose_gate(event)
        if not self._gate.streams_whole_shape and ("content" in value or "output" in value):
            whole = WholeReply(value, is_ambiguous=is_ambiguous)
            if whole.calls:
                return self._hold_whole(whole, data, event.name)
        return b"".join(map(self._framed, self._feed(event)))

    def add_body(self, body: bytes) -> None:
        """A body may turn out to be a stream's events, or an array of them."""
        text = body.removeprefix(codecs.BOM_UTF8).strip()
        try:
            value, is_ambiguous = decode(text)
        except ValueError as error:
            if text.startswith(b"[") or b"\0" in text[:4]:
                raise unreadable(str(error)) from None
            if not text.startswith(_STREAM_STARTS):
                return
            self.framing = Framing.LINES if self._api.framing is Framing.LINES else Framing.SSE
            splitter = frames.LineSplitter() if self.framing is Framing.LINES else sse.SseSplitter()
            self._before = b"".join(map(self.add_event, splitter.feed(text + b"\n\n")))
            return
        if isinstance(value, dict):
            self._whole = WholeReply(value, is_ambiguous=is_ambiguous)
        elif isinstance(value, list):
            passed = []
            for event in (Event("", each) for each in objects(value)):
                self._choose_gate(event)
                passed += self._feed(event)
            self._array = passed if self.is_holding or is_ambiguous else None

    def calls(self) -> list[ToolCall]:
        """Call it once, when the reply has ended."""
        found = (self._whole.calls if self._whole else []) + (self._gate.calls() if self._gate.is_holding else [])
        if sum(call.standing == "new" for call in found) > MAX_CALLS:
            raise unreadable(f"it makes more than {MAX_CALLS:,} calls")
        for call in found if self._has_failed else ():
            call.fault = call.fault or "its reply ended in an error"
        return found

    def release(self) -> bytes | None:
        """The rest of a stream, or what replaces a body. None if a body may pass as it came."""
        rest = self._gate.release() if self._gate.is_holding else []
        edited = self._whole.edited() if self._whole else None
        if self._array is not None:
            return encode([event.value for event in self._array + rest])
        if self.framing is None:
            return edited
        whole = edited or self._whole_text
        if whole and self._whole_name is not None:
            whole = self._frame(self._whole_name, encode(decode(whole)[0]))
        return b"".join((self._before, whole, *map(self._framed, rest), self._done))

    def keep_alive(self) -> bytes:
        """Bytes that a client of this stream skips."""
        if self.framing is Framing.AWS:
            return frames.aws_frame(_AWS_EVENT | {":event-type": "ping"}, b"{}")
        if self.framing is Framing.LINES:
            return b'{"message":{"role":"assistant","content":""},"done":false}\n'
        if isinstance(self._gate, MessagesGate):
            return sse.frame(b'{"type":"ping"}', b"ping")
        # Gemini's client would read a comment as JSON.
        return b"\n\n" if isinstance(self._gate, GeminiGate) or self._whole else b": held by Wake\n\n"

    def _add_bare(self, text: bytes) -> bytes:
        """Gemini's clients take bare JSON among a stream's lines, and some servers answer with nothing else."""
        try:
            value, is_ambiguous = decode(text)
        except ValueError as error:
            if b"\n" not in text:
                raise unreadable(str(error)) from None
            return b"".join(self.add_event(_event_of(line)) for line in text.split(b"\n"))
        if not isinstance(value, dict) or isinstance(self._gate, GeminiGate):
            chunks = value if isinstance(value, list) else [value]
            return b"".join(self.add_event(_event_of(encode(chunk))) for chunk in chunks)
        if (whole := WholeReply(value, is_ambiguous=is_ambiguous)).calls:
            return self._hold_whole(whole, text, None)
        passed = self._feed(Event("", value))
        return b"".join(encode(event.value) + b"\n\n" for event in passed)

    def _hold_whole(self, whole: WholeReply, text: bytes, name: str | None) -> bytes:
        """`name` is that of its event, or None if it came bare."""
        if self._whole is not None:
            raise unreadable("it is several whole replies")
        self._whole, self._whole_text, self._whole_name = whole, text, name
        return b""

    def _choose_gate(self, event: Event) -> None:
        if self._has_shape:
            return
        api = next(
            (api for api in (self._api, *APIS) if api.name in GATES and api.recognises(event.name, event.value)), None
        )
        self._has_shape = api is not None
        if api is not None and api.name != self._api.name:
            self._expected, self._gate = self._gate, GATES[api.name]()

    def _feed(self, event: Event) -> list[Event]:
        if self._expected is not None:
            self._expected.feed(event)
            if self._expected.is_holding:
                raise unreadable("it has the shapes of two APIs")
        self._has_failed |= event.name == "error" or bool(event.value.get("error"))
        passed = self._gate.feed(event)
        if self._gate.size > MAX_BODY_BYTES:
            raise unreadable(f"its calls are larger than {size_in_words(MAX_BODY_BYTES)}")
        return passed

    def _framed(self, event: Event) -> bytes:
        if event.raw is None:
            return self._frame(event.name, encode(event.value))
        # A last event may lack its blank line, and must not run into one that follows it now.
        is_open = self.framing is Framing.SSE and self.is_holding and not event.raw.endswith(_EVENT_ENDS)
        return event.raw + b"\n\n" if is_open else event.raw

    def _frame(self, name: str, data: bytes) -> bytes:
        if self.framing is Framing.LINES:
            return data + b"\n"
        if self.framing is not Framing.AWS:
            return sse.frame(data, name.encode("latin-1"))
        payload = data if name else b'{"bytes":"%b"}' % base64.b64encode(data)
        return frames.aws_frame(_AWS_EVENT | {":event-type": name or "chunk"}, payload)


def _event_of(data: bytes, name: bytes = b"") -> SseEvent:
    line = data.replace(b"\n", b" ")
    return SseEvent(sse.frame(line, name) if data else b"", name, line)


def _decoded(data: bytes) -> tuple[Any, bool]:
    try:
        return decode(data)
    except ValueError as error:
        raise unreadable(str(error)) from None
