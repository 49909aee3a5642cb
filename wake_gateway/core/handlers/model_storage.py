"""What a provider keeps between calls: stored and background responses, their items, and conversations."""

from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from wake.schema import events
from wake.schema.events import Event
from wake_collector.content.models.api import Stored, StoredId
from wake_collector.content.models.reassembly import Json
from wake_gateway.capture.events import label, link_to
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers.effects import Effect, Remember, TaskRunning, TaskStopped
from wake_gateway.protocols.models import CONTINUED_KINDS
from wake_gateway.protocols.tool_calls.continuing import output_for
from wake_gateway.protocols.tool_calls.gate import ToolCall

MAX_GIVEN_IDS = 1024
MAX_ID_LENGTH = 4096
MAX_KEPT_REFUSALS = 64


class _Note(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored under a response's or a conversation's id."""

    origins: tuple[str, ...] = ()
    possible: tuple[str, ...] = ()
    """The origins of the tools that a background response may run, until a reply shows which it did run."""
    began: str = ""
    """The event that began it in the background."""
    input_estimate: int | None = None
    """Until its tokens have been counted."""
    verdicts: dict[str, str] = {}
    """By each call's id, the text that took its place, or "" if it passed. A stored call is judged only once."""
    owed: tuple[Json, ...] = ()
    """The outputs of refused calls, which the provider wants in the next request."""
    conversation: str = ""
    """The key of the conversation that a background response will be added to."""


_NO_NOTE = _Note()


class ModelStorage:
    """Keeps the ids of one call for its caller, and carries origins from a stored reply to the calls that use it."""

    def __init__(self, context: RequestContext, named: Sequence[StoredId], *, is_lookup: bool) -> None:
        """With `is_lookup`, the request reads or changes what is stored, and calls no model."""
        self.owned_ids = [context.owned_id(*each) for each in dict.fromkeys(named)]
        continued = {_key(context, each): each[0] for each in named if each[0] in CONTINUED_KINDS}
        self.continued_keys = list(continued)
        self._keys = {kind: key for key, kind in reversed(continued.items())}
        """The first of each kind. If a path and a body each name one, the provider goes by the path's."""
        self.is_running = self.has_just_ended = False
        """Of a background response. Only the first look after its end has its tokens counted."""
        self._context = context
        self.is_lookup = is_lookup
        self._known = set(self.owned_ids)
        self._reply_id: StoredId | None = None
        self._notes: dict[str, _Note] = {}
        self._background = _NO_NOTE

    @property
    def input_estimate(self) -> int:
        return self._background.input_estimate or 0

    @property
    def kept_keys(self) -> list[str]:
        """Those that a later request has among its `continued_keys`, if it goes on from this one."""
        found = [_key(self._context, self._reply_id)] if self._reply_id else []
        return found + [key for kind, key in self._keys.items() if kind == "conversation"]

    def recall(self, found: Mapping[str, bytes], *, sees_whole_reply: bool) -> list[str]:
        """The origins of what the request names."""
        self._notes = {key: msgspec.json.decode(text, type=_Note) for key, text in found.items()}
        origins = [origin for note in self._notes.values() for origin in note.origins]
        if self.is_lookup and (key := self._keys.get("response")):
            self._background = self._notes.get(key, self._background)
            if sees_whole_reply:
                return origins
        return origins + [origin for note in self._notes.values() for origin in note.possible]

    @property
    def verdicts(self) -> dict[str, str]:
        """After `recall`: those on the local calls in what the request names."""
        return {name: text for note in self._notes.values() for name, text in note.verdicts.items()}

    @property
    def owed(self) -> list[Json]:
        return [] if self.is_lookup else [output for note in self._notes.values() for output in note.owed]

    def note_verdicts(self, calls: Sequence[ToolCall], origins: Collection[str], out: list[Effect]) -> None:
        """Takes the calls of a response that have just been judged."""
        if self._reply_id is None or self._reply_id[0] != "response":
            return
        key = _key(self._context, self._reply_id)
        note, calls = self._notes.get(key, _NO_NOTE), [call for call in calls if call.id]
        owed = tuple(output_for(call) for call in calls if call.refusal)
        # A later response's input lists the earlier calls again, so refusals are handed down.
        earlier = [(name, text) for name, text in self.verdicts.items() if text][-MAX_KEPT_REFUSALS:]
        verdicts = dict(earlier) | note.verdicts | {call.id: call.refusal or "" for call in calls}
        conversation = self._keys.get("conversation") or note.conversation
        notes = {}
        if verdicts or (conversation and self.is_running):
            notes[key] = replace(note, verdicts=verdicts, owed=note.owed + owed, conversation=conversation)
        if conversation and (owed or self.owed):
            known = self._notes.get(conversation) or _Note(tuple(origins))
            refused = {name: text for name, text in verdicts.items() if text}
            notes[conversation] = replace(known, verdicts=refused, owed=owed)
        if changed := self._changed(notes):
            out.append(Remember(self._context, (), changed))

    def begin(self, event: Event, possible: Sequence[str], input_estimate: int, *, is_background: bool) -> None:
        if is_background:
            self._background = _Note((), tuple(possible), event.attributes[events.EVENT_ID], input_estimate)
        elif self._background.began:
            event.attributes[events.PARENTS] = [*event.attributes.get(events.PARENTS, ()), self._background.began]

    def note(self, stored: Stored | None, origins: Collection[str], event: Event, out: list[Effect]) -> None:
        """Takes a reply, or an event of one, before it goes on to the caller."""
        given = [*filter(None, [stored.reply_id]), *stored.ids][:MAX_GIVEN_IDS] if stored else []
        ids = {self._context.owned_id(*each) for each in given if len(each[1]) <= MAX_ID_LENGTH} - self._known
        ids = ids if len(self._known) < len(self.owned_ids) + MAX_GIVEN_IDS else set()
        self._known |= ids
        if (
            stored
            and stored.reply_id
            and stored.reply_id[0] in CONTINUED_KINDS
            and len(stored.reply_id[1]) <= MAX_ID_LENGTH
        ):
            self._note_reply(stored.reply_id, stored.is_running, event, out)
        changed = self._changed_notes(tuple(origins)) if origins or self._background.began else ()
        if ids or changed:
            out.append(Remember(self._context, tuple(ids), changed))

    def _note_reply(self, reply_id: StoredId, is_running: bool, event: Event, out: list[Effect]) -> None:
        is_first, self._reply_id = self._reply_id is None, reply_id
        if is_first:
            event.attributes[events.RESPONSE_ID] = label(reply_id[1])
        if self._background.input_estimate is None:
            return
        self.is_running, self.has_just_ended, key = is_running, not is_running, _key(self._context, reply_id)
        if not is_running:
            out.append(TaskStopped(key))
        elif is_first and not self.is_lookup:
            path, mark, query = self._context.target.partition("?")
            target = f"{path}/{quote(reply_id[1], safe='')}/cancel{mark}{query}"
            cancellation = self._context.outgoing(b"{}", target=target)
            out.append(TaskRunning(key, self._context, cancellation, label(reply_id[1]), link_to(event)))

    def _changed_notes(self, origins: tuple[str, ...]) -> tuple[tuple[str, bytes], ...]:
        background = self._background
        if self.has_just_ended:
            background = _Note(began=background.began)
        notes = {}
        if self._reply_id is not None:
            notes[_key(self._context, self._reply_id)] = replace(background, origins=origins)
        if key := self._keys.get("conversation"):
            notes[key] = _Note(origins, background.possible)
        for key, note in notes.items():
            known = self._notes.get(key, _NO_NOTE)
            notes[key] = replace(note, verdicts=known.verdicts, owed=known.owed, conversation=known.conversation)
        return self._changed(notes)

    def _changed(self, notes: Mapping[str, _Note]) -> tuple[tuple[str, bytes], ...]:
        changed = {key: note for key, note in notes.items() if note != self._notes.get(key)}
        self._notes |= changed
        return tuple((key, msgspec.json.encode(note)) for key, note in changed.items())


def _key(context: RequestContext, stored_id: StoredId) -> str:
    return f"model {sha256(context.owned_id(*stored_id).encode()).hexdigest()}"
