"""A step: one of the gateway's events, as far as deriving edges needs it.

Only the gateway's valid events become steps, so nothing that an agent reports can add, remove or blur a derived edge.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice

import msgspec

from wake.schema import events
from wake.schema.names import outermost
from wake_collector.content.fingerprints import Fingerprints, digest
from wake_collector.content.segments import HANDLE, REQUEST, RESULT, SAID, TOOLS, EventText, Segment
from wake_collector.provenance.ingest.indexed_events import IndexedEvent, as_list
from wake_collector.provenance.ingest.segment_store import SegmentStore

KINDS = frozenset(
    {events.TOOL_CALL, events.MODEL_CALL, events.AGENT_MESSAGE, events.MCP_MESSAGE, events.TOOL_LISTING, events.DENIED}
)
# What the name of a tool starts with when the agent runs it by itself.
LOCAL = "local:"
# A key that every result, message and listing has, by which an agent's latest inputs are found.
ANY_INPUT = digest("any input")
# The scope of what agents sent to tools, which any agent may read back within STORED_NS.
WRITTEN = digest("written")
STORED_NS = 30 * 24 * 3600 * 1_000_000_000
# How far two gateways' clocks may differ, and how long after its reader acted a reply may still end.
SKEW_NS = 100_000_000
# A key is looked for only in this many of the latest events that gave it to an agent.
MAX_HOLDERS = 16
# A context of this many segments is not traced again from its start if an earlier call had that start.
LONG_CONTEXT = 48
LONG_RESULT = 16 << 10
CACHED_STEPS = 16_384
CACHED_TEXTS = 256

_HOLDERS = f"""
    SELECT value, (
        SELECT group_concat(event) FROM (
            SELECT event FROM marks WHERE mark = value AND at_ns < ?2 AND at_ns > ?3
            ORDER BY at_ns DESC LIMIT {MAX_HOLDERS}
        )
    ) FROM json_each(?1) WHERE EXISTS (SELECT 1 FROM marks WHERE mark = value AND at_ns < ?2 AND at_ns > ?3)
"""


class GatewayStep(msgspec.Struct, frozen=True, array_like=True):
    """One of the gateway's events, reduced to who sent what to whom and when."""

    position: int
    kind: str
    actor: str
    receiver: str
    target: str
    """The tool or model that was called, or the receiver of a message."""
    route: str
    trace: str
    token: str
    start_ns: int
    acted_ns: int
    """When the actor had sent its part."""
    given_ns: int
    """When the receiver had received everything."""
    streams: bool
    sent: list[int]
    """Items of the SegmentStore, as `received` is."""
    received: list[int]
    turn: list[int]
    """For a model call, the keys of the last reply in its context, the most specific first."""
    message: int | None
    """For an A2A reply, the message that it answers."""

    @property
    def is_local(self) -> bool:
        """Whether it is the brake's verdict on a local call, whose result only a later context shows."""
        return self.kind == events.TOOL_CALL and self.target.startswith(LOCAL) and not self.received

    @property
    def horizon_ns(self) -> int:
        """Nothing that began after this can have fed the step."""
        return min(self.acted_ns + SKEW_NS, max(self.given_ns, self.acted_ns + 1))

    def age_ns(self, later: "GatewayStep") -> int:
        return later.acted_ns - self.given_ns


@lru_cache(4096)
def scope_of(agent: str) -> int:
    """The id under which an agent and its sub-agents are searched as one, since they share text off the gateway."""
    return digest(outermost(agent))


def reply_keys(segments: Sequence[Segment], end: int) -> list[int]:
    """Two keys for the model's reply that stops at `end`: one with the message that it answered, and one without.

    They leave out what frameworks change when they send a reply back: its layout, and the text beside a tool request.
    """
    start = end
    while start and segments[start - 1].role in (SAID, REQUEST):
        start -= 1
    reply = segments[start:end]
    said = [f"{each.call} {each.arguments}" for each in reply if each.role == REQUEST]
    said = said or ["".join("".join(each.text for each in reply).split())]
    answered = segments[start - 1].text if start else ""
    return [digest("turn", answered, *said), digest("reply", *said)] if reply else []


def request_keys(request: Segment) -> list[int]:
    """Keys for a tool request, by arguments and by id. Frameworks prefix names, so only the last letter counts."""
    by_arguments = digest("arguments", request.name[-1:].lower(), str(request.arguments))
    return [by_arguments, *([digest("call", request.call)] if request.call else [])]


def handle_keys(segments: Iterable[Segment]) -> list[int]:
    return [digest("handle", each.call) for each in segments if each.role == HANDLE]


def _listing_key(passage: int) -> int:
    return digest("listing", str(passage))


class StepStore:
    """Stores steps in the index, and finds them by key: a fingerprint, or a digest of a reply, request or id."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.segments = SegmentStore(database)
        self._steps: dict[int, GatewayStep] = {}
        self._threads: dict[int, int] = {}
        self.received = lru_cache(CACHED_TEXTS)(lambda at: self.segments.text_of(self.get(at).received))
        self.requests = lru_cache(CACHED_TEXTS)(self._requests)
        self._steps_at = lru_cache(CACHED_TEXTS)(self._load_latest_first)
        self._has_listings = bool(database.execute("SELECT 1 FROM listings").fetchone())
        self._sent = lru_cache(CACHED_TEXTS)(lambda at: self.segments.end_of(self.get(at).sent))

    def get(self, position: int) -> GatewayStep:
        return self._steps.get(position) or self._load(position)

    def add(self, event: IndexedEvent, texts: EventText, sent: list[int], received: list[int]) -> GatewayStep:
        step = self._remember(_step(event, texts, sent, received, self._message_of(event)))
        self.database.execute(
            "INSERT INTO steps VALUES (?, ?, ?, NULL, ?)",
            (step.position, scope_of(step.actor), step.acted_ns, msgspec.msgpack.encode(step)),
        )
        self.database.execute("INSERT INTO pending VALUES (?, ?)", (step.acted_ns, step.position))
        self._mark(
            step, texts, may_store=step.kind == events.TOOL_CALL and event.attributes.get(events.CALL_OK) is not False
        )
        return step

    def replace_text(self, position: int, target: str, texts: EventText, sent: list[int]) -> None:
        """For an erased step, whose marks have been deleted."""
        if self.database.execute("SELECT 1 FROM steps WHERE position = ?", (position,)).fetchone():
            step = self._load(position)
            target = step.target if step.kind == events.AGENT_MESSAGE else target
            step = self._remember(msgspec.structs.replace(step, target=target, sent=sent, received=[], turn=[]))
            self.database.execute(
                "UPDATE steps SET step = ? WHERE position = ?", (msgspec.msgpack.encode(step), position)
            )
            self._mark(step, texts)

    def _mark(self, step: GatewayStep, texts: EventText, *, may_store: bool = False) -> None:
        scope = scope_of(step.receiver)
        marks = [key ^ scope for key in self._lookup_keys(step, texts)]
        if may_store and texts.sent:
            marks += [key ^ WRITTEN for key in self.segments.fingerprints(texts.sent[0].text).winnow()]
        if marks:
            self.database.execute(
                "INSERT OR IGNORE INTO marks SELECT value, ?, ? FROM json_each(?)",
                (step.start_ns, step.position, as_list(marks)),
            )

    def writers(self, read: GatewayStep, keys: Collection[int]) -> dict[int, str]:
        """For each key, the positions of the latest calls by any agent that sent it to a tool, comma separated."""
        until_ns = read.start_ns if read.kind == events.MODEL_CALL else read.given_ns
        return self._marked_in(WRITTEN, keys, until_ns, until_ns - STORED_NS) if keys else {}

    def holders(self, step: GatewayStep, keys: Collection[int]) -> dict[int, str]:
        """For each key, the positions of the latest events that gave it to the step's actor, comma separated."""
        if not keys:
            return {}
        found, listed = self._marked(step, keys), self._listed(keys)
        listings = self._marked(step, {each for among in listed.values() for each in among}) if listed else {}
        for key, among in listed.items():
            if given := ",".join(filter(None, [found.get(key), *map(listings.get, among)])):
                # What a long result only echoes is listed with the rest of it.
                sources = [each for each in self._steps_at(given) if key not in self.echoed(each)]
                if sources:
                    found[key] = ",".join([str(each.position) for each in sources[:MAX_HOLDERS]])
        return found

    def used_first(self, step: GatewayStep, keys: Collection[int]) -> set[int]:
        """The keys that the step's actor had used by itself before any event gave them to it."""
        scope = scope_of(step.actor)
        own = self.database.execute(
            "SELECT mark, first_ns FROM own WHERE mark IN (SELECT value FROM json_each(?)) AND first_ns < ?",
            (as_list(key ^ scope for key in keys), step.acted_ns),
        )
        used = {mark ^ scope: first_ns for mark, first_ns in own}
        listed = self._listed(used) if used else {}
        earlier = "SELECT 1 FROM marks WHERE mark = ? AND at_ns < ?"
        return {
            key
            for key, first_ns in used.items()
            if not any(
                self.database.execute(earlier, (each ^ scope, first_ns)).fetchone()
                for each in (key, *listed.get(key, ()))
            )
        }

    def holding(self, step: GatewayStep, key: int) -> list[GatewayStep]:
        positions = self._marked(step, [key]).get(key)
        return [self.get(int(each)) for each in positions.split(",") if int(each) != step.position] if positions else []

    def ending_keys(self, step: GatewayStep) -> list[int]:
        """A key for each of the last segments of a long context, the newest first. A short context has none."""
        ending = list(islice(self.segments.passages(step.sent, backwards=True), LONG_CONTEXT))
        return [digest("ending", str(each)) for each in ending] if len(ending) == LONG_CONTEXT else []

    def given(self, position: int) -> Fingerprints:
        return self.segments.fingerprints(self.received(position))

    def written(self, position: int) -> Fingerprints:
        return self.segments.fingerprints(self._sent(position))

    def first_to_get(self, call: GatewayStep) -> list[int]:
        """The first step that got the very result that this one did, if that is another."""
        first = "SELECT event FROM holders JOIN steps ON position = event WHERE passage = ? AND event < ? LIMIT 1"
        is_call = call.kind == events.TOOL_CALL and call.received
        return [at for (at,) in self.database.execute(first, (call.received[0], call.position))] if is_call else []

    def new_in(self, call: GatewayStep, previous: GatewayStep | None) -> list[tuple[Segment, Segment | None]]:
        """What a model call's context adds to the turn before it, and for each result the request that it answers."""
        unseen = self.segments.beyond(call.sent, [*previous.sent, *previous.received] if previous else [])
        if (last := next(self.segments.passages(call.sent, backwards=True), None)) and last not in unseen:
            # A model that numbers its requests anew each turn can get the very same result again.
            unseen.append(last)
        fresh = [self.segments.get(each) for each in unseen]
        asked = [*(self.requests(previous.position) if previous else ()), *fresh]
        by_id = {each.call: each for each in asked if each.role == REQUEST}
        # Results without ids come in the order of their requests.
        in_order = (each for each in asked if each.role == REQUEST and not each.call)
        return [
            (each, None if each.role != RESULT else by_id.get(each.call) if each.call else next(in_order, None))
            for each in fresh
        ]

    def echoed(self, source: GatewayStep) -> frozenset[int]:
        """The fingerprints of the request that a result answers. A result is not the source of what it repeats."""
        return self.segments.fingerprints(self.question(source)).every

    def question(self, source: GatewayStep) -> str:
        if source.kind == events.MODEL_CALL or (source.kind == events.AGENT_MESSAGE and source.message is None):
            return ""
        return self._sent(source.position if source.message is None else source.message)

    def thread(self, step: GatewayStep) -> int:
        """The position of the first call in a model call's conversation. Any other step stands alone."""
        if step.position not in self._steps:
            self.get(step.position)
        return self._threads.get(step.position, step.position)

    def set_thread(self, step: GatewayStep, thread: int) -> None:
        self.database.execute("UPDATE steps SET thread = ? WHERE position = ?", (thread, step.position))
        self._threads[step.position] = thread

    def _marked(self, step: GatewayStep, keys: Iterable[int]) -> dict[int, str]:
        return self._marked_in(scope_of(step.actor), keys, step.horizon_ns, -1)

    def _marked_in(self, scope: int, keys: Iterable[int], before_ns: int, after_ns: int) -> dict[int, str]:
        rows = self.database.execute(_HOLDERS, (as_list([key ^ scope for key in keys]), before_ns, after_ns))
        return {key ^ scope: positions for key, positions in rows}

    def _load_latest_first(self, positions: str) -> list[GatewayStep]:
        steps = [self.get(int(each)) for each in set(positions.split(","))]
        return sorted(steps, key=lambda each: (each.start_ns, each.position), reverse=True)

    def _listed(self, keys: Iterable[int]) -> dict[int, list[int]]:
        """For each fingerprint, the keys of the tool listings that have it."""
        found = defaultdict(list)
        if self._has_listings:
            rows = "SELECT mark, passage FROM json_each(?) CROSS JOIN listed ON mark = value"
            for key, passage in self.database.execute(rows, (as_list(keys),)):
                found[key].append(_listing_key(passage))
        return found

    def _list_once(self, passage: int, tools: str) -> None:
        """A listing's fingerprints are kept once, and an agent that got it has one key for them all."""
        if self.database.execute("INSERT OR IGNORE INTO listings VALUES (?)", (passage,)).rowcount:
            keys = as_list(sorted(self.segments.fingerprints(tools).winnow()))
            self.database.execute("INSERT INTO listed SELECT value, ? FROM json_each(?)", (passage, keys))
            self._has_listings = True

    def _load(self, position: int) -> GatewayStep:
        row = self.database.execute("SELECT step, thread FROM steps WHERE position = ?", (position,))
        stored, thread = row.fetchone()
        step = self._remember(_decode_step(stored))
        if thread is not None:
            self._threads[position] = thread
        return step

    def _remember(self, step: GatewayStep) -> GatewayStep:
        if len(self._steps) >= CACHED_STEPS:
            self._steps.clear()
            self._threads.clear()
        self._steps[step.position] = step
        return step

    def _requests(self, position: int) -> list[Segment]:
        received = self.segments.passages(self.get(position).received)
        return [each for each in map(self.segments.get, received) if each.role == REQUEST]

    def _lookup_keys(self, step: GatewayStep, texts: EventText) -> set[int]:
        is_repeat = self._is_long_repeat(step, texts)
        given = "" if is_repeat else "\n".join(each.text for each in texts.received if each.role != TOOLS)
        keys = self.segments.fingerprints(given).winnow()
        if is_repeat or (texts.received and texts.received[0].role == TOOLS):
            self._list_once(step.received[0], texts.received[0].text)
            keys.add(_listing_key(step.received[0]))
        if step.kind == events.MODEL_CALL:
            keys.update(handle_keys(texts.received), self.ending_keys(step)[:1])
            segments = [each for each in (*texts.sent, *texts.received) if each.role != HANDLE]
            keys.update(reply_keys(segments, len(segments)))
            keys.update(*(request_keys(each) for each in texts.received if each.role == REQUEST))
            return keys
        if keys or step.kind == events.AGENT_MESSAGE:
            keys -= self.echoed(step)
            keys.add(ANY_INPUT)
        keys.update(digest("answer", each.call) for each in texts.sent if each.call)
        return keys

    def _is_long_repeat(self, step: GatewayStep, texts: EventText) -> bool:
        """A long result that comes again, as in polling, is kept like a listing."""
        if step.kind == events.MODEL_CALL or len(texts.received) != 1 or len(texts.received[0].text) < LONG_RESULT:
            return False
        earlier = "SELECT 1 FROM holders WHERE passage = ? AND event < ?"
        return bool(self.database.execute(earlier, (step.received[0], step.position)).fetchone())

    def _message_of(self, event: IndexedEvent) -> int | None:
        """The message that a reply names. With the SDK it names other steps, and then it is the last in the trace."""
        if event.text(events.A2A_DIRECTION) != "reply":
            return None
        for test, value in (
            ("id IN (SELECT value FROM json_each(?))", as_list(event.texts(events.PARENTS))),
            ("trace = ?", event.trace_id),
        ):
            if found := self.database.execute(
                f"""SELECT position FROM events JOIN steps USING (position)
                WHERE {test} AND +kind = 'agent_message' AND actor = ? AND agent = ? ORDER BY position DESC LIMIT 1""",
                (value, event.agent, event.actor),
            ).fetchone():
                return int(found[0])
        return None


_decode_step = msgspec.msgpack.Decoder(GatewayStep).decode


def _step(
    event: IndexedEvent, texts: EventText, sent: list[int], received: list[int], message: int | None
) -> GatewayStep:
    is_message = event.kind == events.AGENT_MESSAGE
    is_reply = is_message and event.text(events.A2A_DIRECTION) == "reply"
    return GatewayStep(
        position=event.index,
        kind=event.kind,
        actor=event.actor,
        receiver=event.agent,
        target=event.agent if is_message else event.name,
        route=event.text(events.ROUTE),
        trace=event.trace_id,
        token="" if is_reply else event.text(events.TOKEN_ID),
        start_ns=event.start_ns,
        acted_ns=event.end_ns if is_reply else event.start_ns,
        given_ns=event.start_ns if is_message and not is_reply else event.end_ns,
        streams=is_reply or event.kind == events.MODEL_CALL,
        sent=sent,
        received=received,
        turn=_turn(texts.sent) if event.kind in (events.MODEL_CALL, events.DENIED) else [],
        message=message,
    )


def _turn(context: Sequence[Segment]) -> list[int]:
    last = next((at for at in range(len(context), 0, -1) if context[at - 1].role in (SAID, REQUEST)), 0)
    return handle_keys(context) or reply_keys(context, last)
