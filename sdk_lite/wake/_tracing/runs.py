"""An agent's run and the calls that it makes, each of which becomes an event. Every adapter is built on these."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from time import time_ns
from typing import Any, Final, NamedTuple, Protocol

from wake import stop
from wake._export.deltas import ContextDelta
from wake._tracing.content import texts_in
from wake._tracing.payloads import plain, snapshot, to_payload
from wake._tracing.steps import KnownIds, Place, Step, inherit
from wake._tracing.traces import Received, Trace, next_order
from wake.quarantine import Quarantine
from wake.schema import events
from wake.schema.events import MAX_PARENTS, Event, new_event_id, new_span_id
from wake.schema.link import Link

USER: Final = "user"
# A model chooses the name of the tool that it calls, and an entry of the log has room for only so much.
MAX_NAME_CHARACTERS: Final = 1024

_ACTS: Final = (events.MODEL_CALL, events.TOOL_CALL)
_TOKEN_COUNTS: Final = {"input_tokens": events.INPUT_TOKENS, "output_tokens": events.OUTPUT_TOKENS}

entered: ContextVar[Scope | None] = ContextVar("wake.scope", default=None)


class EventSink(Protocol):
    """What a run needs of its Recorder."""

    agent: str
    known: KnownIds
    put: Callable[[Event, ContextDelta | None], None]
    count_failure: Callable[[BaseException], None]


class Context(NamedTuple):
    """The messages of an earlier model call, which a later call may continue."""

    items: list[Any]
    step: Step
    delta: ContextDelta


class Run:
    """A run of `agent` (by default the recorder's) that starts `within` a scope, or begins a trace.

    With `instance_id`, a run that another started is the instance `<agent>#<instance_id>`. Without, a run inside one
    of the same recorder's is more work by that same agent or instance.
    """

    def __init__(
        self,
        recorder: EventSink,
        within: Scope | None = None,
        agent: str | None = None,
        instance_id: str | None = None,
    ) -> None:
        self.recorder = recorder
        self.span_id = new_span_id()
        self.order = next_order()
        self.start_ns = time_ns()
        self.call = within if isinstance(within, Call) else None
        self.starter: Run | None = self.call.run if self.call else within if isinstance(within, Run) else None
        self.agent = loggable(agent or recorder.agent)
        self.instance: str | None = None
        self.lineage: tuple[str, ...] = ()
        self.last: Step | None = None
        self.contexts: list[Context] = []
        # The steps that started the run. They are parents of each step until a model call has read them.
        self.opening: tuple[Step, ...] = ()
        self._unread: list[Step] = []
        self.trace: Trace
        self.place: Place = ((self.agent, self.span_id),)
        if starter := self.starter:
            self._start_under(starter, agent, instance_id)
        elif isinstance(within, Received):
            self.trace, self.opening, self._parent_id = within.trace, within.parents, within.span_id
        else:
            self.trace, self._parent_id = Trace(), ""
        # Only a run that nothing else started talks to a person. In others, a message in the user's role is an agent's.
        self.faces_user = self.starter is None and not self.opening
        self.attributes: dict[str, Any] = {events.AGENT: self.agent, events.CAPTURE: events.BY_SDK}
        if self.instance:
            self.attributes.update({events.INSTANCE: self.instance, events.LINEAGE: self.lineage})

    def _start_under(self, starter: Run, agent: str | None, instance_id: str | None) -> None:
        if instance_id:
            self.instance, self.lineage = f"{self.agent}#{instance_id}", (*starter.lineage, starter.name)
        elif agent is None and starter.recorder is self.recorder:
            self.agent, self.instance, self.lineage = starter.agent, starter.instance, starter.lineage
        self.trace, self._parent_id = starter.trace, (self.call or starter).span_id
        self.place = (*starter.place, (self.agent, instance_id or self._parent_id))
        if self.call:
            self.opening = (self.call.step.inside(),)

    @property
    def name(self) -> str:
        return self.instance or self.agent

    def names(self) -> list[str]:
        """Every name by which a halt or a lock covers the run."""
        return [self.name, self.recorder.agent, *(self.starter.names() if self.starter else ())]

    def refusal(self, quarantine: Quarantine | None) -> stop.Refusal | None:
        return stop.refusal(quarantine, self.names()) if quarantine else None

    def link(self) -> Link:
        """For a message that the run sends outside any call: it follows the run's last step."""
        parents, _ = inherit([self.last] if self.last else self.opening)
        return Link(self.trace.id, self.span_id, parents)

    def remember(self, key: Hashable, step: Step) -> None:
        """Notes the step behind one of the framework's ids."""
        self.recorder.known.remember(self.place, key, step)

    def recall(self, key: Hashable, *, anywhere: bool = True) -> Step | None:
        """Without `anywhere`, only what this run or one that started it remembered."""
        return self.recorder.known.recall(self.place, key, anywhere)

    def find_parents(self, value: object, *, excerpt: bool = False) -> list[Step]:
        """The earlier steps whose output is in `value`; with `excerpt`, also the one whose output it is taken from."""
        try:
            texts, outputs = texts_in(value), self.trace.outputs
            steps = outputs.within(texts, self.place)
            return steps + outputs.around(texts, self.place) if excerpt else steps
        except Exception as error:
            self.recorder.count_failure(error)
            return []

    def feed(self, step: Step) -> None:
        """Makes `step` a parent of the run's next model call or tool call."""
        self._unread.append(step)
        del self._unread[:-MAX_PARENTS]

    def _fed(self, found: Iterable[Step | None]) -> Iterable[Step | None]:
        if not self.opening and not self._unread:
            return found
        unread, self._unread = self._unread, []
        return (*self.opening, *unread, *found)

    def model_call(self, model: str | None, input: object, parents: Iterable[Step | None] | None = None) -> Call:
        """Begins a model call. Without `parents`, they are found by content."""
        model = loggable(model or "")
        found = self.find_parents(input) if parents is None else parents
        call = Call(self, events.MODEL_CALL, f"chat {model}".strip(), self._fed(found))
        call.attributes[events.OPERATION] = "chat"
        if model:
            call.attributes[events.MODEL] = model
        if input is not None:
            call.fields["input"] = snapshot(input)
        return call

    def tool_call(
        self, tool: str, input: object, parents: Iterable[Step | None] | None = None, call_id: str | None = None
    ) -> Call:
        """Begins a tool call. Without `parents`, they are found by content."""
        tool = loggable(tool)
        found = self.find_parents(input, excerpt=True) if parents is None else parents
        call = Call(self, events.TOOL_CALL, f"execute_tool {tool}", self._fed(found), (tool_origin(tool),))
        attributes = call.attributes
        attributes[events.OPERATION] = "execute_tool"
        attributes[events.TOOL_NAME] = tool
        if call_id:
            attributes[events.TOOL_CALL_ID] = loggable(call_id)
        if input is not None:
            call.fields["input"] = snapshot(input)
        return call

    def message(self, sender: Run | str, content: object, parents: Iterable[Step | None] = ()) -> Call:
        """Begins a message to this run, from another or an origin such as `user`. End it with `record(content)`."""
        name = sender if isinstance(sender, str) else sender.agent
        origin = loggable(name) if isinstance(sender, str) else f"agent:{name}"
        call = Call(self, events.AGENT_MESSAGE, f"message {self.agent}", parents, (origin,))
        call.fields.update({"from": name, "to": self.agent, "content": content})
        return call

    def open(self, sender: Run | str, content: object, parents: Iterable[Step | None] = ()) -> Step:
        """Records the message that hands the run its task, which feeds its next step."""
        message = self.message(sender, content, (*self.opening, *parents))
        message.step.is_task = True
        step = message.record(content)
        self.opening, self.faces_user = (step,), False
        return step

    def reply(self, content: object) -> Step:
        """Records the run's answer, in the name of the run that started it. It feeds what that run does next."""
        parents = self.find_parents(content, excerpt=True) or ([self.last] if self.last else self.opening)
        if self.starter is None:
            call = Call(self, events.AGENT_MESSAGE, f"message {USER}", parents)
            call.fields.update({"from": self.agent, "to": USER, "content": content})
            return call.record()
        step = self.starter.message(self, content, parents).record(content)
        if self.call and not self.call.ended:
            self.call.step.add_returned(step)
        else:
            self.starter.feed(step)
        return step

    def ended_step(self, step: Step, kind: str) -> None:
        """Notes that one of the run's steps has been recorded."""
        if kind in _ACTS or kind == events.AGENT_MESSAGE:
            self.last = self.trace.last = step
        if self.call and not self.call.ended:
            self.call.step.add_returned(step)
        if self.opening and kind == events.MODEL_CALL:
            self.opening = tuple(unread for unread in self.opening if unread.id not in step.parents)

    def end(self) -> None:
        """Sends the span that groups the run's events."""
        self.contexts.clear()
        attributes = {events.OPERATION: "invoke_agent", events.AGENT_NAME: self.agent}
        name = f"invoke_agent {self.agent}"
        span = Event(name, self.trace.id, self.span_id, self.start_ns, time_ns(), attributes, None, self._parent_id)
        self.recorder.put(span, None)


class Call:
    """An event that has its id and parents, and is recorded when it ends.

    As a context manager it is the current event, and ends with `output`, or with the error that left the block.
    `attributes`, `fields` (of the payload), `origins` and the times can be changed until then.
    """

    __slots__ = (
        "_outer",
        "attributes",
        "delta",
        "end_ns",
        "ended",
        "fields",
        "name",
        "order",
        "origins",
        "output",
        "run",
        "span_id",
        "start_ns",
        "step",
    )

    def __init__(
        self,
        run: Run,
        kind: str,
        name: str,
        parents: Iterable[Step | None] = (),
        origins: tuple[str, ...] = (),
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        parent_ids, upstream = inherit(parents)
        event_id = new_event_id()
        self.run = run
        self.name = name
        self.step = Step(event_id, upstream, parent_ids, run.place)
        self.origins = origins
        self.span_id = event_id[:4] + event_id[24:]
        self.attributes = own = run.attributes.copy()
        own[events.EVENT_ID] = event_id
        own[events.KIND] = kind
        if attributes:
            own.update(attributes)
        self.fields: dict[str, object] = {}
        self.output: object = None
        self.delta: ContextDelta | None = None
        self.ended = False
        self.order = next_order()
        self.start_ns = time_ns()
        self.end_ns = 0

    @property
    def id(self) -> str:
        return self.step.id

    def link(self) -> Link:
        return Link(self.run.trace.id, self.span_id, (self.step.id,))

    def follow(self, parents: Iterable[Step | None]) -> None:
        """Adds parents that were learnt after the call began."""
        parent_ids, upstream = inherit(parents)
        self.step.parents = tuple(dict.fromkeys((*self.step.parents, *parent_ids)))[-MAX_PARENTS:]
        self.step.upstream |= upstream

    def enter(self, origin: str) -> None:
        """Notes that content entered here. It is upstream at once, as a response's tools may run before it ends."""
        self.origins = tuple(sorted({*self.origins, origin}))
        self.step.upstream |= {origin}

    def count_tokens(self, usage: Mapping[str, Any] | None) -> None:
        for name, attribute in _TOKEN_COUNTS.items():
            if usage and type(count := usage.get(name)) is int and count:
                self.attributes[attribute] = count

    def end(self, output: object = None, *, text: object = None) -> Step:
        """Records the event with this output. Later inputs are searched for `text`, if given, and else for it."""
        if not self.ended and output is not None:
            self.fields["output"] = output
        return self.record(output if text is None else text)

    def fail(self, error: object) -> Step:
        described = f"{type(error).__name__}: {_message(error)}" if isinstance(error, BaseException) else error
        self.fields["error"] = described
        return self.record()

    def refuse(self, refusal: stop.Refusal) -> Step:
        """Records the call as denied. It never ran, so nothing entered."""
        self.attributes[events.KIND] = events.DENIED
        self.attributes[events.HALT_ID] = refusal.halt_id
        self.origins = ()
        self.fields["output"] = refusal.text
        return self.record()

    def record(self, text: object = None) -> Step:
        """Records the event as it stands, once. Never raises."""
        step, run = self.step, self.run
        if self.ended:
            return step
        self.ended = True
        try:
            attributes = self.attributes
            if step.parents:
                attributes[events.PARENTS] = step.parents
            if self.origins:
                attributes[events.ORIGINS] = self.origins
                if not step.upstream.issuperset(self.origins):
                    step.upstream = step.upstream.union(self.origins)
            payload, end_ns = to_payload(self.fields), self.end_ns or time_ns()
            event = Event(
                self.name, run.trace.id, self.span_id, self.start_ns, end_ns, attributes, payload, run.span_id
            )
            if self.delta:
                self.delta.event = event
            run.recorder.put(event, self.delta)
            run.ended_step(step, attributes[events.KIND])
            if text is not None:
                run.trace.outputs.add(step, text)
        except Exception as error:
            run.recorder.count_failure(error)
        return step

    def __enter__(self) -> Call:
        self._outer = entered.get()
        entered.set(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # As `scope.inside` does, without the cost of a generator for each event.
        if entered.get() is self:
            entered.set(self._outer)
        if error is None:
            self.end(self.output)
        else:
            self.fail(error)


Scope = Run | Call | Received
"""What running code can be inside of: a run, a call, or the handling of a received message."""


def loggable(name: object) -> str:
    """`name` in a length and an encoding that an event and a label can hold. A lone surrogate becomes its escape."""
    text = str(name)[:MAX_NAME_CHARACTERS]
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()[:MAX_NAME_CHARACTERS]


def tool_origin(tool: object) -> str:
    return f"tool:{loggable(tool)}"


def _message(error: BaseException) -> object:
    try:
        return str(error)
    except Exception:
        return plain(error)
