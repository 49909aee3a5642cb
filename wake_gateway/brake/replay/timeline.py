"""Goes through the log in order of time, and follows origins and content as the gateway did."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from heapq import heappop, heappush

from msgspec.structs import replace

from wake.schema import events
from wake.schema.names import outermost
from wake_collector.provenance.ingest.entries import UNANSWERED
from wake_collector.provenance.ingest.indexed_events import IndexedEvent
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.evaluate import evaluate, rules_to_judge
from wake_gateway.brake.policy.flow import Origin
from wake_gateway.brake.policy.snapshot import PolicySnapshot
from wake_gateway.brake.policy.verdict import Call, Trace, Verdict
from wake_gateway.brake.replay.calls import CallReader, NotKept, caller_of
from wake_gateway.brake.replay.origins import Fleet
from wake_gateway.brake.values.contexts import outline
from wake_gateway.brake.values.memory import Memory
from wake_gateway.brake.values.passages import Source, entering
from wake_gateway.brake.values.service import MAX_MEMORIES
from wake_gateway.brake.values.storage.in_memory import MemoryStorage
from wake_gateway.brake.values.tracker import Agent, Tracker, note_asked
from wake_gateway.brake.values.unread import KEPT_RESULTS
from wake_gateway.identity.caller import Caller

KEPT_TRACES = 1 << 16


class Timeline:
    """What the brake would have known at each moment of the log. Content that the log lacks is left out."""

    def __init__(self, snapshot: PolicySnapshot, window: float, listed: Iterable[str], reader: CallReader) -> None:
        self._snapshot, self._flow, self._reader = snapshot, snapshot.flow, reader
        self._fleet, self._storage = Fleet(self._flow, window, listed), MemoryStorage()
        self._tracker = Tracker(self._flow, window, self._storage)
        self._memories = BoundedDict[str, Memory](MAX_MEMORIES)
        self._touched: set[str] = set()
        self._postponed = defaultdict[str, deque[IndexedEvent]](lambda: deque(maxlen=KEPT_RESULTS))
        self._traces = BoundedDict[str, Trace](KEPT_TRACES)
        self._now = 0.0

    def moments(self, by_start: Iterable[IndexedEvent]) -> Iterator[tuple[IndexedEvent, bool]]:
        """Pauses where each event's call was judged and, with True, where a model's local calls were."""
        waiting: list[tuple[int, int, IndexedEvent]] = []
        for event in by_start:
            while waiting and waiting[0][0] <= event.start_ns:
                yield from self._end(heappop(waiting)[2])
            if not event.from_gateway:
                continue
            if event.kind != events.BRAKE:
                heappush(waiting, (event.end_ns, event.index, event))
                if events.CALL_LOCAL not in event.attributes:
                    yield from self._begin(event, event.start_ns)
            elif event.text(events.BRAKE_ACTION) == "clear-origins":
                self._fleet.clear(self._reader.cleared_agent(event))
        while waiting:
            yield from self._end(heappop(waiting)[2])

    def verdict(self, event: IndexedEvent, calls: Sequence[Call]) -> Verdict:
        """Raises NotKept."""
        caller, judgements, calls = calls[0].caller, {}, list(calls)
        origins = {caller: self._fleet.origins_of(self._now, caller)}
        for position, call in enumerate(calls):
            if rules := rules_to_judge(call, self._snapshot, origins):
                call = calls[position] = self._traced(event, call)
                judgements[position] = self._tracker.judge(self._agent(caller.name), call, rules)
                if any("[redacted" in value.value for each in judgements[position].values() for value in each.values):
                    raise NotKept
        verdict = evaluate(calls, self._snapshot, origins, 0, judgements)
        note_asked(calls, verdict, judgements)
        return verdict

    def _begin(self, event: IndexedEvent, at_ns: int) -> Iterator[tuple[IndexedEvent, bool]]:
        self._now = self._storage.now = at_ns / 1e9
        caller, route = caller_of(event), event.text(events.ROUTE)
        self._fleet.saw(caller)
        if event.kind == events.MODEL_CALL and (events.ORIGINS in event.attributes or not self._is_idle(caller)):
            with suppress(NotKept):
                self._read_context(event, caller)
        yield event, False
        is_message = event.text(events.A2A_DIRECTION) == "message"
        if is_message or event.kind == events.TOOL_CALL:
            held = self._forbidden_in(caller)
            if held or self._flow.judges(caller):
                with suppress(NotKept):
                    for call in self._reader.calls(event)[:1]:
                        self._tracker.note_sent(self._agent(caller.name), self._traced(event, call), held)
        if is_message:
            self._fleet.send(self._now, caller, route, event.agent)
            holders = self._fleet.holders(caller)
            self._note_talk(event, holders.read_from, outermost(event.agent), (route, holders.origin))

    def _end(self, event: IndexedEvent) -> Iterator[tuple[IndexedEvent, bool]]:
        if events.CALL_LOCAL in event.attributes:
            yield from self._begin(event, event.end_ns)
            return
        self._now = self._storage.now = event.end_ns / 1e9
        direction = event.text(events.A2A_DIRECTION)
        if direction == "message" or UNANSWERED in event.attributes:
            return
        caller, route = caller_of(event), event.text(events.ROUTE)
        origins = [(route, each) for each in event.texts(events.ORIGINS)]
        for origin in origins:
            self._fleet.receive(self._now, caller, origin)
        if event.kind == events.MODEL_CALL:
            yield event, True
            if trace := self._traces.get(event.id):
                with suppress(NotKept):
                    self._tracker.note_reply(self._agent(caller.name), trace, self._reader.reply(event, origins))
        elif origins and direction == "reply":
            self._note_talk(event, [outermost(origins[0][1].removeprefix("agent:"))], caller.name, origins[0])
        elif origins and not self._flow.matters(origins[0]) and self._is_idle(caller):
            self._postponed[outermost(caller.name)].append(event)
        elif origins:
            self._enter(caller, self._note_result(self._agent(caller.name), event))

    def _read_context(self, event: IndexedEvent, caller: Caller) -> None:
        given, trace = outline(self._reader.prompt(event)), Trace()
        call = Call(caller, event.text(events.ROUTE), "", trace=trace)
        self._enter(
            caller, self._tracker.read_context(self._agent(caller.name), call, given, self._forbidden_in(caller))
        )
        self._traces.put(event.id, trace)

    def _note_result(self, agent: Agent, event: IndexedEvent) -> Collection[Source]:
        with suppress(NotKept):
            call = next((self._traced(event, each) for each in self._reader.calls(event)), None)
            origin = (event.text(events.ROUTE), event.texts(events.ORIGINS)[0])
            return self._tracker.note_arrival(agent, self._reader.arrival(event, origin, call))
        return ()

    def _note_talk(self, event: IndexedEvent, senders: Sequence[str], receiver: str, origin: Origin) -> None:
        held = self._fleet.forbidden_in(self._now, senders)
        if held or self._flow.judging_values or self._flow.matters(origin):
            with suppress(NotKept):
                arrival = self._reader.arrival(event, origin, None)
                if held and event.text(events.A2A_DIRECTION) == "reply":
                    self._tracker.note_answer(self._agent(senders[0]), origin[0], arrival.content, held)
                carried = self._fleet.carried(self._now, senders, outermost(receiver)) if held else ()
                self._tracker.note_arrival(self._agent(receiver), arrival, carried)

    def _traced(self, event: IndexedEvent, call: Call) -> Call:
        """With its arguments and its trace. A local call shares the turn of the model call that asked for it."""
        call = self._reader.with_arguments(event, call)
        if not call.is_local:
            if (trace := self._traces.get(event.id)) is None:
                self._traces.put(event.id, trace := Trace(url=self._reader.url(event)))
            return replace(call, trace=trace)
        if event.kind == events.MODEL_CALL or (trace := self._traces.get(event.id)) is None:
            asker = next(filter(None, map(self._traces.get, (event.id, *event.texts(events.PARENTS)))), Trace())
            trace = Trace(turns=asker.turns)
            if event.kind != events.MODEL_CALL:
                self._traces.put(event.id, trace)
        return replace(call, trace=trace)

    def _forbidden_in(self, caller: Caller) -> list[Origin]:
        return self._fleet.forbidden_in(self._now, self._fleet.holders(caller).read_from)

    def _is_idle(self, caller: Caller) -> bool:
        flow, is_touched = self._flow, outermost(caller.name) in self._touched
        return not (is_touched or flow.watches_local or flow.judges(caller) or self._storage.may_have_marks())

    def _enter(self, caller: Caller, sources: Collection[Source]) -> None:
        if sources:
            self._fleet.enter(self._now, caller, *entering(sources))

    def _agent(self, name: str) -> Agent:
        self._touched.add(name := outermost(name))
        if (memory := self._memories.get(name)) is None:
            self._memories.put(name, memory := Memory())
        agent = Agent(name, memory, self._now)
        for event in self._postponed.pop(name, ()):
            self._note_result(agent, event)
        return agent
