"""The recorder, which also records with no framework, and the base class of the adapters for frameworks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final, TypeVar, cast

from wake._export import process
from wake._export.delivery import Delivery, Health
from wake._export.deltas import ContextDelta
from wake._export.endpoint import HttpEndpoint
from wake._export.tokens import Token
from wake._export.upload import Upload
from wake._tracing.runs import USER, Call, Run, Scope
from wake._tracing.scope import current, inside
from wake._tracing.steps import KnownIds
from wake.quarantine import Quarantine
from wake.schema import events
from wake.schema.events import Event, new_span_id
from wake.schema.otlp import TRACES_PATH
from wake.stop import AgentHalted

DEFAULT_ENDPOINT: Final = "http://localhost:4318"

Hook = TypeVar("Hook", bound=Callable[..., None])


class Recorder:
    """Sends an agent's events to the collector from a background thread. It never blocks or breaks the agent.

    `endpoint`, `token`, `token_file` and `ca_file` default to WAKE_ENDPOINT, WAKE_TOKEN, WAKE_TOKEN_FILE and
    WAKE_CA_FILE. `on_drop(count, reason)` runs on the background thread. With a `quarantine`, halts stop the runs and
    tool calls that are recorded here.
    """

    def __init__(
        self,
        agent: str,
        endpoint: str | None = None,
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        max_queue_size: int = 2048,
        max_queue_bytes: int = 64 << 20,
        on_drop: Callable[[int, str], object] | None = None,
        quarantine: Quarantine | None = None,
    ) -> None:
        if not agent or not isinstance(agent, str):
            raise ValueError("a Recorder needs its agent's name")
        if max_queue_size < 1 or max_queue_bytes < 1:
            raise ValueError("max_queue_size and max_queue_bytes must be at least 1")
        self._token = Token.given(token, token_file)
        collector = HttpEndpoint(endpoint or os.environ.get("WAKE_ENDPOINT") or DEFAULT_ENDPOINT, TRACES_PATH, ca_file)
        self._delivery = Delivery(Upload(collector, self._token), max_queue_size, max_queue_bytes, on_drop)
        self.agent = agent
        self.quarantine = quarantine
        self.known = KnownIds()
        self.put: Callable[[Event, ContextDelta | None], None] = self._delivery.put
        self.count_failure: Callable[[BaseException], None] = self._delivery.count_failure
        process.register(self._delivery)
        self.attach(quarantine)

    def attach(self, quarantine: Quarantine | None) -> None:
        """Has `quarantine` poll for this agent too, with this recorder's token if it has none of its own."""
        if quarantine:
            quarantine.adopt_token(self.agent, self._token)
            quarantine.watch(self.agent)

    def flush(self, timeout: float = 10.0) -> bool:
        """Sends what is queued. False if that takes over `timeout` seconds or events were lost since the last flush."""
        return self._delivery.flush(timeout)

    def health(self) -> Health:
        return self._delivery.health()

    def run(
        self, name: str | None = None, input: object = None, origin: str | None = None
    ) -> AbstractContextManager[Run]:
        """A run of the agent, or of the one named: the block's events share a trace. See `Adapter.agent`."""
        return Adapter(self).agent(name or self.agent, input, origin)

    def model_call(self, model: str, input: object = None, *, parents: Iterable[Call] | None = None) -> Call:
        """For a `with` block around a call to a model. Set `.output` in it. Parents are found by content by default."""
        return self.current_run().model_call(model, input, None if parents is None else [call.step for call in parents])

    def tool_call(
        self, tool: str, input: object = None, *, parents: Iterable[Call] | None = None, call_id: str | None = None
    ) -> Call:
        """As `model_call`, for a tool. Raises AgentHalted, before the block runs, if a halt covers the call."""
        run = self.current_run()
        call = run.tool_call(tool, input, None if parents is None else [call.step for call in parents], call_id)
        if self.quarantine and (refusal := run.refusal(self.quarantine)):
            call.refuse(refusal)
            raise AgentHalted(*refusal)
        return call

    def current_run(self) -> Run:
        """The run that an event made here and now belongs to. Outside any, a new one with a trace of its own."""
        scope = current()
        if type(scope) is Run and scope.recorder is self:
            return scope
        return Run(self, scope)


class Adapter:
    """Records a framework's runs with `recorder`, and stops them by the halts that `quarantine` holds."""

    def __init__(self, recorder: Recorder, quarantine: Quarantine | None = None) -> None:
        self.recorder = recorder
        self.quarantine = quarantine or recorder.quarantine
        recorder.attach(self.quarantine)

    def start(self, within: Scope | None, agent: str | None = None, instance_id: str | None = None) -> Run:
        run = Run(self.recorder, within, agent, instance_id)
        if self.quarantine:
            self.quarantine.watch(run.agent)
        return run

    @contextmanager
    def agent(self, name: str, input: object = None, origin: str | None = None) -> Iterator[Run]:
        """Names the agent behind the block's events. Inside another agent's run, this is a handoff to an instance.

        `input` is what the agent is handed, and `origin` where it came from when no agent sent it: by default, `user`.
        Raises AgentHalted, before the block runs, if a halt covers the run.
        """
        instance_id = new_span_id()
        run = self.start(current(), name, instance_id)
        run.span_id = instance_id
        starter = run.starter
        parents = [*run.find_parents(input, excerpt=True), *(() if run.call else starter.opening)] if starter else []
        if refusal := run.refusal(self.quarantine):
            attempt = (starter or run).message(starter or origin or USER, input, (*run.opening, *parents))
            attempt.fields["to"] = name
            attempt.attributes[events.RECEIVER] = name
            attempt.refuse(refusal)
            raise AgentHalted(*refusal)
        if starter or origin or (input is not None and run.faces_user):
            run.open(origin or starter or USER, input, parents)
        try:
            with inside(run):
                yield run
        finally:
            run.end()


def shielded(hook: Hook) -> Hook:
    """For an adapter's methods that only record: a fault in one is counted, and never reaches the agent."""

    @functools.wraps(hook)
    def shield(self: Adapter, /, *args: object, **kwargs: object) -> None:
        try:
            hook(self, *args, **kwargs)
        except Exception as error:
            self.recorder.count_failure(error)

    return cast("Hook", shield)
