"""Reads a model's context into passages. A message that an earlier turn held is not read again."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import Raw

from wake_collector.content import prints, segments
from wake_collector.content.fingerprints import digest
from wake_collector.content.models.reader import model_speech
from wake_collector.content.segments import Segment, same_tool
from wake_collector.content.text import flatten, storable
from wake_gateway.brake.policy.flow import FlowRules
from wake_gateway.brake.policy.verdict import Prompt
from wake_gateway.brake.values.arguments import Value
from wake_gateway.brake.values.marks import marked_pieces
from wake_gateway.brake.values.memory import Began, Called, Memory, Request, Turn
from wake_gateway.brake.values.passages import (
    KEY_BYTES,
    SENT,
    Passage,
    Role,
    Source,
    disguised_passages,
    divided,
    json_in,
    passage,
    readable,
    result_prints,
    text_digest,
)
from wake_gateway.brake.values.prompts import UNCLEARED, PromptReader
from wake_gateway.brake.values.storage.interface import Storage
from wake_gateway.config.patterns import MAX_NAME_LENGTH
from wake_gateway.protocols import jsontext

MAX_UNANSWERED = 256
QUOTED_WORDS = 12
"""So many words of a result in the model's own message keep that result's origins in the context."""
DISTINCT_TEXT = 64
"""A result of this length is known by its text alone."""

# Clients move this from message to message. Its quotes can't stand inside a string, where they would be escaped.
_CACHE_CONTROL = re.compile(rb'"cache_control"\s*:\s*\{[^{}]*\}')

type _Read = tuple[tuple[Passage, ...], tuple[Request, ...]]


class Message(NamedTuple):
    """One message of a history. `history` is a digest of it and of all before it."""

    place: int
    digest: bytes
    history: bytes
    earlier: "Message | None"


class Outline(NamedTuple):
    """A prompt divided into messages. Those from `base` on are new."""

    prompt: Prompt
    texts: Sequence[Raw] | None
    """Where the context has not been divided."""
    last: Message | None

    def text(self, message: Message) -> Raw:
        return self.prompt.context.message(message.place) if self.texts is None else self.texts[message.place]

    def new_since(self, memory: Memory) -> tuple[Turn | None, list[Message]]:
        """The turn that this one continues, and the messages that it adds."""
        new, message = list[Message](), self.last
        while message is not None:
            alike = memory.by_history.get(message.history, ()) if new else ()
            # Conversations that began alike are told apart by the ids of the calls that their models asked for.
            for turn in reversed(alike):
                ids = [each.id.encode() for each in turn.reply.requests[:1]] if turn.reply else []
                if not ids or any(ids[0] in bytes(self.text(each)) for each in new[:-4:-1]):
                    return turn, new[::-1]
            new.append(message)
            message = message.earlier
        return None, new[::-1]

    def new_bytes(self, memory: Memory) -> int:
        others = sum(len(text) for _, text in _system_members(self.prompt)) // 16
        return others + sum(len(self.text(each)) + 256 for each in self.new_since(memory)[1])


def outline(prompt: Prompt) -> Outline:
    context = prompt.context
    if context.history_key is not None:
        first: Message | None = None
        return Outline(
            prompt, None, context.fold("values", None, first, lambda last, at: _after(last, at, context.message(at)))
        )
    texts, last = list[Raw](), None
    said = [key for key, role in prompt.roles.items() if role == segments.USER and key in context.members]
    for text in (context.members[key] for key in sorted(said, key=lambda key: key == "prompt")[:1]):
        texts += (jsontext.all_items(text) if jsontext.opener(text) == b"[" else None) or [text]
    for place, text in enumerate(texts):
        last = _after(last, place, text)
    return Outline(prompt, texts, last)


def call_fingerprint(agent: str, arguments: int) -> int:
    return digest(agent, str(arguments))


class ContextReader:
    """Reads one model call for one agent, and notes it in the agent's memory."""

    def __init__(
        self,
        agent: str,
        memory: Memory,
        storage: Storage,
        flow: FlowRules,
        route: str,
        now: float,
        *,
        is_delegate: bool,
    ) -> None:
        """A delegate's prompt was written by another agent."""
        self.local_requests: list[Value] = []
        """What the agent is now seen to have sent to tools of its own."""
        self._agent, self._memory, self._storage, self._flow, self._route = agent, memory, storage, flow, route
        self._is_delegate = is_delegate
        self._prompts = PromptReader(memory, flow, now, is_delegate=is_delegate)
        self._base: Turn | None = None
        self._sent: dict[Request, str] = {}

    def read(self, given: Outline) -> Turn:
        memory, prompt, added = self._memory, given.prompt, list[Passage]()
        if prompt.continues:
            base = next(filter(None, map(memory.by_handle.get, prompt.continues)), None)
            new, history = given.new_since(Memory())[1], b""
        else:
            (base, new), history = given.new_since(memory), given.last.history if given.last else b""
        self._base, waiting = base, base.requests if base else ()
        if base and base.reply:
            added += memory.among_passages(base.reply.read)
        if prompt.continues and base and base.reply and base.reply.requests:
            waiting = (*waiting, *base.reply.requests)
            added += _as_sent(memory, base)
        system = [each for key, text in _system_members(prompt) for each in self._once(key, _digest(text), text, ())[0]]
        for message in new:
            passages, waiting = self._once("messages", message.digest, given.text(message), waiting)
            added += passages
        turn = secrets.token_bytes(KEY_BYTES)
        is_whole = base is not None or not prompt.continues
        memory.note(
            Began(turn, base.id if base else None, history, memory.keep(added), memory.keep(system), waiting, is_whole)
        )
        return memory.turns[turn]

    def _once(self, member: str, key: bytes, text: Raw, waiting: tuple[Request, ...]) -> _Read:
        known = (member, key, waiting, self._is_delegate)
        if (found := self._memory.messages.get(known)) is None:
            found = self._message(member, text, waiting)
            self._memory.messages.put(known, found)
        return found

    def _message(self, member: str, text: Raw, waiting: tuple[Request, ...]) -> _Read:
        value = readable(text)
        found = list[Passage]()
        if isinstance(value, str) and jsontext.opener(text) != b'"':
            # It can't be told who says what in it.
            pieces = self._memory.copies.pieces(given := prints.prose(value))
            return tuple(divided(passage(UNCLEARED, given), pieces)), waiting
        for segment in model_speech({member: [value] if member == "messages" else value}, None).sent:
            if segment.role == segments.REQUEST:
                request = request_of(segment)
                waiting = (*(each for each in waiting[1 - MAX_UNANSWERED :] if each != request or not each.id), request)
                self._sent[request] = segment.text
                found.append(passage(SENT, prints.prose(segment.text)))
            elif segment.role == segments.RESULT:
                place = next((at for at, each in enumerate(waiting) if segment.call in (each.id, "")), None)
                request, sent = self._referred_to(segment) if place is None else (waiting[place], [])
                waiting = waiting if place is None else (*waiting[:place], *waiting[place + 1 :])
                found += (*sent, *self._result(request, segment.text, value))
            elif segment.role == segments.SAID:
                found += self._quoted(segment.text)
            elif segment.text:
                found += self._noted(self._prompts.read(segment.text, self._base))
        return tuple(found), waiting

    def _referred_to(self, result: Segment) -> tuple[Request, list[Passage]]:
        """The request may be an item that the provider keeps."""
        for turn in reversed(self._memory.replied.values()):
            for request in turn.reply.requests if turn.reply and result.call else ():
                if request.id == result.call:
                    return request, _as_sent(self._memory, turn)
        return Request(result.call, "unknown", 0), []

    def _quoted(self, text: str) -> list[Passage]:
        if len(text) < QUOTED_WORDS * 2 or not any(map(self._matters, self._memory.sources)):
            return []
        given = prints.prose(text)
        return [
            passage(piece.source._replace(role=Role.DISGUISED), b"", piece.event)
            for piece in self._memory.copies.pieces(given)
            if piece.source.role is not Role.MODEL and self._matters(piece.source)
            if len(prints.words(given[piece.start : piece.end])) >= QUOTED_WORDS
        ]

    def _result(self, request: Request, text: str, message: object) -> list[Passage]:
        memory, hashed = self._memory, text_digest([text])
        alike = [each for each in memory.calls.get(request.arguments, ())[::-1] if same_tool(request.tool, each.tool)]
        if (called := self._called(request, hashed, len(text), alike)) is not None:
            return memory.among_passages(called.result)
        given = result_prints([_as_written(text, message)])
        source, event = Source(Role.RESULT, (self._route, f"tool:local:{request.tool}"[: MAX_NAME_LENGTH + 1])), None
        known = next((each for one in alike for each in memory.among_passages(one.result)), None)
        if known := known or self._reworded(request):
            source, event = known.source, known.event
        elif forgotten := self._forgotten(request):
            source = forgotten
        elif (sent := self._sent.get(request)) and not memory.was_tied(request.arguments):
            self.local_requests.append(Value("", sent))
        whole = passage(source, given, event)
        pieces = [each for each in memory.copies.pieces(given) if self._matters(each.source)]
        pieces = [each for each in pieces if each.whole or each.source != source]
        if self._storage.may_have_marks():
            pieces += marked_pieces(whole, prints.prose(self._sent.get(request, "")), self._storage.find_marks)
        hidden = disguised_passages(source, [text], event) if self._matters(source) else []
        return self._noted([*divided(whole, pieces), *hidden])

    def _called(self, request: Request, text: bytes, length: int, alike: Sequence[Called]) -> Called | None:
        """The call whose result this is, though a framework may have wrapped the text, or renamed the tool."""
        own = [each for each in alike if self._base and self._base.id in each.turns]
        if found := next((each for each in (*own, *alike) if each.text == text), None) or next(iter(own), None):
            return found
        found = self._memory.by_text.get(text)
        return found if found and (length >= DISTINCT_TEXT or same_tool(request.tool, found.tool)) else None

    def _reworded(self, request: Request) -> Passage | None:
        """A forbidden result, where a framework changed both the call's arguments and the result's text."""
        calls = self._memory.unasked_since(self._base, request.tool) if self._base else []
        results = (each for one in calls for each in self._memory.among_passages(one.result[:1]))
        return next((each for each in results if self._matters(each.source)), None)

    def _forgotten(self, request: Request) -> Source | None:
        """A call to a forbidden tool is remembered for longer than its result."""
        for mark in self._storage.find_call(call_fingerprint(self._agent, request.arguments)):
            if same_tool(request.tool, mark.call):
                return Source(Role.RESULT, mark.origins[0], mark.origins[1:])
        return None

    def _noted(self, passages: list[Passage]) -> list[Passage]:
        """At once, so that a later message of the same turn can be seen to copy them."""
        self._memory.keep(passages)
        return passages

    def _matters(self, source: Source) -> bool:
        return any(map(self._flow.matters, source.origins))


def request_of(segment: Segment) -> Request:
    return Request(segment.call[:256], storable(segment.name[:MAX_NAME_LENGTH]), segment.arguments)


def _as_sent(memory: Memory, turn: Turn) -> list[Passage]:
    said = memory.among_passages([turn.reply.said] if turn.reply and turn.reply.said else [])
    return [passage(SENT, each.prints) for each in said]


def _after(earlier: Message | None, place: int, text: Raw) -> Message:
    own = _digest(text)
    return Message(place, own, sha256(own + (earlier.history if earlier else b"")).digest()[:16], earlier)


def _digest(text: Raw) -> bytes:
    """The same wherever `cache_control` has been put."""
    parts = _CACHE_CONTROL.split(text)
    if len(parts) == 1:
        return sha256(text).digest()[:16]
    joined = b""
    for part in map(bytes, parts):
        joined = (
            joined.rstrip()[:-1] + part
            if joined.rstrip().endswith(b",")
            else joined + part.lstrip(b", " if joined else b"")
        )
    return sha256(joined).digest()[:16]


def _system_members(prompt: Prompt) -> Iterable[tuple[str, Raw]]:
    members = prompt.context.members
    return [(key, members[key]) for key, role in prompt.roles.items() if role == segments.SYSTEM and key in members]


def _as_written(text: str, message: object) -> str:
    """Reading a message undoes escapes, after which a quote in a field could pass for the end of that field."""
    if text.lstrip().startswith(("{", "[")):
        for written in _strings(message):
            if json_in(written) is not None and flatten(written) == text:
                return written
    return f". {text}" if json_in(text) is not None else text


def _strings(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), str):
            yield each
        elif isinstance(each, dict | list):
            waiting += each.values() if isinstance(each, dict) else each
