"""Reads a model's reply, whole or streamed, for the record."""

import re
from collections.abc import Container, Iterator
from typing import Any

import msgspec

from wake.schema import events
from wake_collector.content.models.api import ModelApi, Use
from wake_collector.content.models.reassembly import Json, Reassembly
from wake_collector.content.models.registry import api_of
from wake_collector.content.models.usage import Usage, estimate_output
from wake_collector.redaction.redactor import redact
from wake_gateway.capture.events import label
from wake_gateway.capture.payloads import Payload, body_payload, marked_truncated, value_payload
from wake_gateway.protocols import jsontext, sse
from wake_gateway.protocols.deltas import DeltaRun
from wake_gateway.protocols.sse import SseEvent

# These spell the text out again, token by token, where redaction can't see it.
_OF_THE_PROMPT = frozenset(("context", "prompt_token_ids", "prompt_logprobs"))
_TOKEN_LISTS = frozenset(("logprobs", "logprobsResult", "token_ids", "prompt_token_ids", "prompt_logprobs"))
_MAX_PIECES = 100_000
_MAX_ATTEMPTS = 32
_DATE = re.compile(r"-\d{8}$")


class ModelReply:
    """What has come of a model's reply. It keeps about `limit` bytes of a stream."""

    __slots__ = ("_added_bytes", "_body", "_limit", "_run", "_whole", "api", "header_usage", "stream")

    def __init__(self, api: ModelApi, limit: int) -> None:
        self.api = api
        """The one whose shape the reply turns out to have."""
        self.stream: Reassembly | None = None
        self.header_usage: Usage | None = None
        self._limit = limit
        self._body: Payload | None = None
        self._whole: Json | None = None
        self._run: DeltaRun | None = None
        self._added_bytes = 0

    def add_event(self, event: SseEvent) -> Iterator[Json]:
        """Yields each object that the event holds, and then adds it."""
        if self._run is not None:
            self._end_run()
        name, self._added_bytes = event.name.decode("latin-1"), 0
        for data in _texts_in(event) if event.other else (event.data,):
            if data.startswith(b"[DONE]"):
                if self.stream is not None:
                    self.stream.finished = True
            elif data:
                value = jsontext.value_of(data)
                value = value if type(value) is dict else {"data": data.decode(errors="replace")}
                if (stream := self.stream) is None:
                    self.api = api_of(name, value, self.api)
                    stream = self.stream = self.api.reassembly(self._limit, jsontext.value_of)
                yield value
                size = stream.size
                stream.add(name, value, data)
                self._added_bytes = stream.size - size
                if len(data) > jsontext.MAX_VALUES and jsontext.is_crowded(data):
                    stream.is_truncated = True

    def run_after(self, event: SseEvent, passed: bytes) -> DeltaRun | None:
        """Just after `add_event`. What is added to the run becomes part of the reply, in its place."""
        self._run = DeltaRun.after(event, self._added_bytes, passed)
        return self._run

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None and (joined := run.joined()) is not None:
            list(self.add_event(joined))

    def add_body(self, body: bytes, *, is_whole: bool, may_be_stream: bool) -> Iterator[Json]:
        """As `add_event`. A body may turn out to be a stream's events, or an array of them."""
        value = jsontext.value_of(body) if is_whole else None
        if isinstance(value, dict):
            self.api, self._whole = api_of("", value, self.api), value
            yield value
        elif is_whole and may_be_stream and (found := _events_in(body, value, self.api)):
            for event in found:
                yield from self.add_event(event)
            return
        self._body = body_payload(body) if is_whole else marked_truncated(body_payload(body))

    def output(self, request: Payload) -> Payload | None:
        """Call it once, and before `usage`."""
        self._end_run()
        part = self._body
        if self.stream is not None:
            self._whole = self.stream.output()
            part = value_payload(self._whole)
        # A large value is redacted later, so it may hold a secret that `kinds` doesn't show yet.
        is_suspect = part and (part.pieces or ((part.kinds or request.kinds or request.pieces) and _may_spell(part)))
        if is_suspect and self._whole:
            part = _without_spelt_secrets(self._whole, bool(request.kinds or request.pieces)) or part
        return marked_truncated(part) if part and self.stream and self.stream.is_truncated else part

    @property
    def went_well(self) -> bool | None:
        if self.stream is not None:
            return not self.stream.failed if self.stream.finished else None
        return None if self._whole is None else not self._whole.get("error")

    @property
    def answer(self) -> Json | None:
        """After `output`: the whole reply, unless it was cut short or failed."""
        return self._whole if self.went_well else None

    @property
    def model(self) -> str | None:
        return jsontext.text_at(self._whole, "model") or jsontext.text_at(self._whole, "modelVersion")

    def usage(self, use: Use, input_estimate: int) -> dict[str, Any]:
        """The attributes of its tokens. What the provider didn't count, or hadn't finished counting, is estimated."""
        whole, stream = self._whole or {}, self.stream
        usage = self.api.usage(whole)
        if (given := self.header_usage) and stream is None:
            if not usage.input:
                usage.input, usage.cache_read, usage.cache_write = given.input, given.cache_read, given.cache_write
            usage.output = usage.output or given.output
        is_cut = stream is not None and not (stream.has_last_usage or (stream.finished and not stream.failed))
        is_estimated = is_cut or not usage.input
        if use is not Use.EMBEDDING and (is_cut or not usage.output):
            estimate = estimate_output(whole, stream.unkept_bytes if stream else 0)
            usage.output, is_estimated = max(usage.output, estimate), is_estimated or estimate > 0
        found: dict[str, Any] = {events.INPUT_TOKENS: usage.input or input_estimate}
        if use is not Use.EMBEDDING:
            found[events.OUTPUT_TOKENS] = usage.output
        if usage.cache_read:
            found[events.CACHE_READ_TOKENS] = usage.cache_read
        if usage.cache_write:
            found[events.CACHE_WRITE_TOKENS] = usage.cache_write
        if usage.reasoning:
            found[events.REASONING_TOKENS] = usage.reasoning
        if is_estimated:
            found[events.USAGE_ESTIMATED] = True
        return found

    def by_model(self, total: Usage, asked_for: Container[str | None]) -> list[str]:
        """The attribute that divides a call's tokens among its models. Prices go by the names that were asked for."""
        attempts = self.api.attempts(self._whole or {})[-_MAX_ATTEMPTS:]
        found = []
        for model, used in attempts or ([(self.model, total)] if self.model else []):
            name = alias if model not in asked_for and (alias := _DATE.sub("", model)) in asked_for else model
            found.append(f"{used.input} {used.output} {used.cache_read} {used.cache_write} {label(name[:256])}")
        return found


def _texts_in(event: SseEvent) -> list[bytes]:
    """Gemini's clients take bare JSON among a stream's lines, and some servers answer with nothing else."""
    if (value := jsontext.value_of(event.other)) is None:
        return [*event.other.split(b"\n", _MAX_PIECES), event.data]
    items = jsontext.all_items(event.other) if isinstance(value, list) else None
    return [*(map(bytes, items) if items else [event.other]), event.data]


def _events_in(body: bytes, value: object, api: ModelApi) -> list[SseEvent]:
    if isinstance(value, list) and value and isinstance(value[0], dict) and api.recognises("", value[0]):
        return [SseEvent(b"", other=body)]
    looks_like_events = value is None and body.lstrip()[:6].startswith((b"data:", b"event:", b"{"))
    return sse.split(body) if looks_like_events and 0 < body.count(b"\n") < _MAX_PIECES else []


def _may_spell(reply: Payload) -> bool:
    """A quick look for the keys of lists of tokens, which may be escaped."""
    text = reply.json.replace(b'"logprobs":null', b"")
    return b"logprobs" in text or b"token_ids" in text or b'"context"' in text or rb"\u00" in text


def _without_spelt_secrets(reply: Json, is_prompt_suspect: bool) -> Payload | None:
    """The reply without its lists of tokens, if it has some that could spell a secret."""
    dropped, waiting = set[str](), list[Any]([reply])
    if isinstance(reply.get("context"), list) and reply.pop("context"):
        dropped.add("context")
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            dropped.update(key for key in value.keys() & _TOKEN_LISTS if value[key] and value.pop(key))
            waiting += [each for key, each in value.items() if key not in ("input", "args", "arguments")]
        elif isinstance(value, list):
            waiting += value
    if not dropped:
        return None
    rest = value_payload(reply)
    is_spelt = rest.kinds or (is_prompt_suspect and dropped & _OF_THE_PROMPT)
    return marked_truncated(rest) if is_spelt or (rest.pieces and redact(msgspec.json.encode(reply)).kinds) else None
