"""The Agents SDK's spans as runs and events."""

import contextlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

import msgspec
from agents import Agent, Usage, tracing
from agents.tracing import AgentSpanData, FunctionSpanData, GenerationSpanData, HandoffSpanData, ResponseSpanData, Span

from wake import stop
from wake._tracing import scope
from wake._tracing.runs import USER, Call, Run, Scope, loggable
from wake._tracing.steps import Step
from wake._tracing.traces import Received
from wake.openai_agents import responses
from wake.quarantine import Quarantine
from wake.recorder import Adapter, Recorder, shielded
from wake.schema import events
from wake.schema.link import NO_LINK


@dataclass
class _AgentLoop:
    """An agent's run, and where its loop has got to."""

    run: Run
    span: Span[Any]
    within: Scope | None
    instance_id: str | None
    response: Step | None = None
    results: list[Call] = field(default_factory=list)
    asked_ns: int = 0
    model_traces: bool = False
    hands_to: str | None = None


@dataclass
class _Tool:
    call: Call
    span: Span[Any]
    awaits_start: bool = False


class SpanRecorder(Adapter, tracing.TracingProcessor):
    """A trace processor that records the Agents SDK's spans as runs and events."""

    def __init__(self, recorder: Recorder, quarantine: Quarantine | None = None) -> None:
        Adapter.__init__(self, recorder, quarantine)
        self._traces: dict[str, Received] = {}
        # Each open span's agent, and the tool call that it is or is inside of.
        self._spans: dict[str, tuple[_AgentLoop | None, _Tool | None]] = {}
        # The runner ends one agent's span and starts the next one's in the same context.
        self._handing: ContextVar[_AgentLoop | None] = ContextVar("wake.handing", default=None)
        scope.locators.append(self._locate)

    @shielded
    def on_trace_start(self, trace: tracing.Trace) -> None:
        self._traces[trace.trace_id] = Received(NO_LINK)

    @shielded
    def on_trace_end(self, trace: tracing.Trace) -> None:
        self._traces.pop(trace.trace_id, None)

    @shielded
    def on_span_start(self, span: Span[Any]) -> None:
        data = span.span_data
        loop, tool = self._spans.get(span.parent_id or "", (None, None))
        if isinstance(data, AgentSpanData):
            loop, tool = self._start_agent(span, tool), None
        elif isinstance(data, FunctionSpanData):
            run = loop.run if loop and not tool else self.start(self._within(span))
            tool = _Tool(run.tool_call(data.name, None, [loop.response] if loop and not tool else ()), span)
        elif isinstance(data, (ResponseSpanData, GenerationSpanData)) and loop and not tool:
            loop.model_traces = True
        self._spans[span.span_id] = loop, tool

    @shielded
    def on_function_tool_call_id(self, span: Span[FunctionSpanData], call_id: str) -> None:
        if tool := self._spans[span.span_id][1]:
            call, tool.awaits_start = tool.call, True
            call.attributes[events.TOOL_CALL_ID] = loggable(call_id)
            call.run.remember(("result", call_id), call.step)
            if not call.step.parents:
                call.follow([call.run.recall(("asked", call_id))])

    @shielded
    def on_local_tool_start(self, span: Span[AgentSpanData]) -> None:
        if tool := self._current()[1]:
            tool.awaits_start = False

    @shielded
    def on_model_call_start(self, span: Span[AgentSpanData]) -> None:
        if loop := self._spans.get(span.span_id, (None,))[0]:
            loop.asked_ns, loop.model_traces = time_ns(), False

    @shielded
    def on_model_call_end(self, span: Span[AgentSpanData], usage: Usage) -> None:
        """A model of the app's own may make no span, and still it was called."""
        loop = self._spans.get(span.span_id, (None,))[0]
        if loop and not loop.model_traces:
            call = _model_call(loop.run, loop, None)
            call.count_tokens(vars(usage))
            call.end()

    @shielded
    def on_span_end(self, span: Span[Any]) -> None:
        data = span.span_data
        loop, tool = self._spans.pop(span.span_id, (None, None))
        if isinstance(data, (ResponseSpanData, GenerationSpanData)):
            own = None if tool else loop
            call = _model_call(own.run if own else self.start(self._within(span)), own, data)
            output = responses.output(call, data)
            _end(call, span, output, responses.said(output))
        elif isinstance(data, FunctionSpanData) and tool:
            _end_tool(tool, loop)
        elif isinstance(data, HandoffSpanData) and loop:
            loop.hands_to = data.to_agent
        elif isinstance(data, AgentSpanData) and loop:
            self._handing.set(loop if loop.hands_to else None)
            loop.run.end()

    def force_flush(self) -> None:
        self.recorder.flush()

    def shutdown(self) -> None:
        """The recorder flushes at exit by itself."""

    def refuse(self, agent: Agent[Any] | None, tool_name: str, call_id: str | None, refusal: stop.Refusal) -> None:
        """Records the current tool call as denied."""
        try:
            tool = self._current()[1]
            if tool and not tool.call.ended:
                _note_arguments(tool)
                tool.call.refuse(refusal)
            else:
                run = self.start(scope.current(), agent.name if agent else None)
                run.tool_call(tool_name, None, (), call_id).refuse(refusal)
        except Exception as error:
            self.recorder.count_failure(error)

    def placed(self, agent: Agent[Any]) -> Run | None:
        """The run of this agent that the current span is in, if that can be told."""
        loop = self._current()[0]
        return loop.run if loop and loop.run.agent == loggable(agent.name) else None

    def copies(self, agent: Agent[Any]) -> list[Run]:
        name = loggable(agent.name)
        return [loop.run for loop, _ in list(self._spans.values()) if loop and loop.run.agent == name]

    def _start_agent(self, span: Span[AgentSpanData], tool: _Tool | None) -> _AgentLoop:
        name, before = span.span_data.name, self._handing.get()
        self._handing.set(None)
        position = span.trace_id, span.parent_id
        if before and before.hands_to == name and (before.span.trace_id, before.span.parent_id) == position:
            run = self.start(before.within, name, before.instance_id)
            run.trace, run.place, run.opening = before.run.trace, before.run.place, ()
            run.open(before.run, None, [before.response, *(call.step for call in before.results)])
            return _AgentLoop(run, span, before.within, before.instance_id)
        within, instance_id = self._within(span), None
        if isinstance(within, Call):
            instance_id = tool.span.span_id if tool and tool.call is within else within.span_id
        if tool:
            tool.awaits_start = False
        return _AgentLoop(self.start(within, name, instance_id), span, within, instance_id)

    def _within(self, span: Span[Any]) -> Scope | None:
        return scope.current() or self._traces.get(span.trace_id)

    def _current(self) -> tuple[_AgentLoop | None, _Tool | None]:
        span = tracing.get_current_span() if self._spans else None
        return self._spans.get(span.span_id, (None, None)) if span else (None, None)

    def _locate(self) -> Run | Call | None:
        loop, tool = self._current()
        return tool.call if tool else loop.run if loop else None


def _model_call(run: Run, loop: _AgentLoop | None, data: ResponseSpanData | GenerationSpanData | None) -> Call:
    """Linked by the ids in its input or, when the input wasn't traced, by the order of the agent's loop."""
    call = data and responses.begin(run, data)
    results = loop.results if loop else []
    if not call:
        call = run.model_call(
            responses.model(data), None, [loop.response if loop else None, *(each.step for each in results)]
        )
        call.origins = (USER,) if run.faces_user and loop and not loop.response else ()
    else:
        # The spans of shell and computer tools give no id to find their results by.
        call.follow(each.step for each in results if events.TOOL_CALL_ID not in each.attributes)
    if loop:
        call.start_ns = loop.asked_ns or call.start_ns
        loop.response, loop.results = call.step, []
    return call


def _end_tool(tool: _Tool, loop: _AgentLoop | None) -> None:
    call, output = tool.call, tool.span.span_data.output
    if not call.ended:
        if tool.awaits_start:
            if output is None and not tool.span.error:
                # It waits for approval, and gets a new span if it ever runs.
                return
            call.origins = ()
        _note_arguments(tool)
        _end(call, tool.span, output, output)
    if loop and loop.run is call.run:
        loop.results.append(call)


def _note_arguments(tool: _Tool) -> None:
    if (arguments := tool.span.span_data.input) is not None:
        with contextlib.suppress(ValueError, TypeError, msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments)
        tool.call.fields["input"] = arguments


def _end(call: Call, span: Span[Any], output: object, text: object) -> None:
    if span.error:
        call.fields["error"] = span.error
    call.end(output, text=text)
