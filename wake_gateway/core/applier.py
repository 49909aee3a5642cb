"""Does what handlers ask for. It is their only way to the spool, the brake and the network."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from wake.schema import events
from wake.schema.names import outermost
from wake_gateway.brake.brake import MAX_ORIGIN_LENGTH, Brake
from wake_gateway.brake.breakers.breakers import Breakers
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.brake.values.tracker import Arrival, ModelReply
from wake_gateway.capture.fair_cache import FairCache
from wake_gateway.capture.recorder import Recorder
from wake_gateway.core.context import RequestContext
from wake_gateway.core.handlers import effects
from wake_gateway.core.handlers.denials import DeniedCall, denied_event
from wake_gateway.core.handlers.effects import Effect
from wake_gateway.core.interfaces import Downstream, Network
from wake_gateway.core.limits.shares import agent_of
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.http import Problem, size_of

MAX_TASK_BYTES = 64 << 20
"""Room for some 10,000 running tasks. Past it, a halt no longer cancels the oldest of the agent that has most."""
_TASK_BYTES = 4 << 10


class Applier:
    """Applies effects in order. It also keeps parked calls and running tasks within a halt's reach."""

    def __init__(self, brake: Brake, breakers: Breakers, recorder: Recorder, network: Network) -> None:
        self.streams: dict[RequestContext, Downstream] = {}
        """The caller's side of each admitted request that is still open."""
        self._brake = brake
        self._recorder = recorder
        self._network = network
        self._parked: dict[effects.ParkedCall, _Parked] = {}
        self._tasks: FairCache[str, effects.TaskRunning] = FairCache(MAX_TASK_BYTES)
        brake.on_stop(self._cancel_tasks)
        self._steps: dict[type[Effect], Callable[[Any], object]] = {
            effects.Begin: self._record,
            effects.Finish: self._record,
            effects.AddOrigin: lambda it: brake.add_origin(
                it.context.caller, it.context.route.name, it.origin, it.sender
            ),
            effects.PropagateOrigins: lambda it: brake.propagate_origins(
                it.context.caller, it.context.route.name, it.context.receiver
            ),
            effects.NoteResult: self._note_result,
            effects.NoteTalk: self._note_talk,
            effects.NoteReply: self._note_reply,
            effects.CountSuccess: lambda it: brake.record_success(it.call, completed_task=it.task),
            effects.Remember: lambda it: brake.remember(it.context.owner, it.owned_ids, it.continuations),
            effects.NoteTools: lambda it: brake.tools.listed(it.route, it.names),
            effects.NoteListing: lambda it: brake.tools.by_agent.listed(
                it.context.caller.name, it.context.route.name, it.page, it.digest, it.tools
            ),
            effects.PinListing: lambda it: brake.pinning.listed(it.route, it.page, it.shown),
            effects.CountAnswer: lambda it: breakers.answered(it.call, it.result, it.occasion),
            effects.Send: lambda it: network.send(it.outgoing),
            effects.Inject: self._inject,
            effects.ReportMisrouted: lambda it: brake.misrouted.report(it.report),
            effects.Park: self._park,
            effects.TaskRunning: self._note_task,
            effects.TaskStopped: self._forget_task,
        }

    def apply(self, wanted: Iterable[Effect], waits: list[Future[None]] | None = None) -> None:
        """Adds to `waits` the writes that are still under way. One effect that fails keeps none from the record."""
        failure = None
        for effect in wanted:
            try:
                result = self._steps[type(effect)](effect)
            except Exception as error:
                failure = failure or error
                continue
            if result is not None and waits is not None and isinstance(result, Future):
                waits.append(result)
        if failure is not None:
            raise failure

    def _record(self, effect: effects.Begin | effects.Finish) -> Future[None] | None:
        """An event names the brake's state as it was when its call was judged, though a reset may come later."""
        if epoch := self._brake.epoch():
            effect.event.attributes.setdefault(events.BRAKE_EPOCH, epoch)
        return self._recorder.record(effect.event, effect.payload, is_finished=type(effect) is effects.Finish)

    def _note_result(self, it: effects.NoteResult) -> Future[None] | None:
        origin = (it.context.route.name, it.origin[:MAX_ORIGIN_LENGTH])
        arrival = Arrival(
            origin, it.content, it.form, it.event.attributes[events.EVENT_ID] if it.event else None, it.call
        )
        content, caller = self._brake.content, it.context.caller
        return (
            None if content.leave_unread(caller, arrival) else self._brake.follow(content.note_result(caller, arrival))
        )

    def _note_talk(self, it: effects.NoteTalk) -> Future[None] | None:
        context, event = it.context, it.event.attributes[events.EVENT_ID]
        holders, other = self._brake.agents.holders(context.caller), context.receiver or ""
        origin = (context.route.name, f"agent:{other}" if it.is_reply else holders.origin)
        senders, receiver = ((outermost(other),), context.caller.name) if it.is_reply else (holders.read_from, other)
        arrival = Arrival(origin, it.content, "a2a", event)
        return self._brake.follow(
            self._brake.content.note_talk(senders, outermost(receiver), arrival, is_reply=it.is_reply)
        )

    def _note_reply(self, it: effects.NoteReply) -> Future[None] | None:
        origins = [(it.context.route.name, origin) for origin in it.origins]
        reply = ModelReply(it.reply, it.event.attributes[events.EVENT_ID], it.handles, origins)
        return self._brake.follow(self._brake.content.note_reply(it.context.caller, it.trace, reply, it.size))

    def _inject(self, effect: effects.Inject) -> None:
        if (stream := self.streams.get(effect.stream)) is not None:
            stream.inject(effect.frame)

    def _park(self, effect: effects.Park) -> None:
        if effect.is_parked and effect.call not in self._parked:
            self._parked[effect.call] = _Parked(effect.call, self.apply)
            self._brake.track(self._parked[effect.call])
        elif not effect.is_parked and (parked := self._parked.pop(effect.call, None)):
            self._brake.untrack(parked)

    def _note_task(self, task: effects.TaskRunning) -> None:
        size = _TASK_BYTES + len(task.cancellation.body) + 3 * len(task.context.head.target)
        self._tasks.put(agent_of(task.context.caller.name), task.key, task, size + size_of(task.context.head.fields))
        # It may have been on its way when the halt came.
        if denial := self._brake.halted(task.context.caller, task.context.receiver):
            self._cancel_task(task, denial)

    def _forget_task(self, stopped: effects.TaskStopped) -> Future[None] | None:
        if (task := self._tasks.pop(stopped.key)) is None or not stopped.is_completed:
            return None
        return self._brake.record_success(task.context.call(is_message=True), completed_task=task.task_id)

    def _cancel_tasks(self, judge: Callable[[Caller, str | None], Denial | None]) -> None:
        for task in list(self._tasks.values()):
            if denial := judge(task.context.caller, task.context.receiver):
                self._cancel_task(task, denial)

    def _cancel_task(self, task: effects.TaskRunning, denial: Denial) -> None:
        self._tasks.pop(task.key)
        problem = Problem(403, denial.message, denial.causes, {**denial.details, "asked_to_cancel": task.task_id})
        denied = DeniedCall("tasks/cancel", task.link, recorded_as=next(iter(task.link.parents), None))
        self.apply((denied_event(task.context, denied, problem, is_cut=False), effects.Send(task.cancellation)))


class _Parked:
    """A parked call, as the brake sees an exchange."""

    def __init__(self, call: effects.ParkedCall, apply: Callable[[list[Effect]], None]) -> None:
        self.caller, self.receiver = call.context.caller, call.context.receiver
        self._call = call
        self._apply = apply

    def cut(self, denial: Denial) -> None:
        out: list[Effect] = []
        self._call.cut(denial.problem(), out)
        self._apply(out)
