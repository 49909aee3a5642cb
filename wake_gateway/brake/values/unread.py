"""What has reached agents that no rule suspects yet. It waits in memory, and is read if one comes to.

Losing it is safe. A model is sent its whole context again, and a call that nobody is known to have asked for gets no
help from any prompt.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from wake_gateway.brake.policy.verdict import Call, Prompt, Trace
from wake_gateway.brake.values.contexts import outline
from wake_gateway.brake.values.tracker import Agent, Arrival, ModelReply, Tracker

KEPT_RESULTS, MAX_RESULT_BYTES = 16, 16 << 10
KEPT_TURNS = 64
MAX_BYTES = 64 << 20
IDLE_SECONDS = 15 * 60
"""It is unredacted, so it doesn't stay for long."""


@dataclass(slots=True)
class _Turn:
    call: Call
    trace: Trace
    prompt: Prompt
    reply: ModelReply | None = None


@dataclass(slots=True)
class Backlog:
    """One agent's latest results, and the latest turn of each of its conversations."""

    results: deque[Arrival] = field(default_factory=deque)
    turns: dict[object, _Turn] = field(default_factory=dict)
    size: int = 0
    used: float = 0

    def read(self, tracker: Tracker, agent: Agent) -> None:
        for arrival in self.results:
            tracker.note_arrival(agent, arrival)
        for turn in self.turns.values():
            tracker.read_context(agent, turn.call, outline(turn.prompt), ())
            if turn.reply:
                tracker.note_reply(agent, turn.trace, turn.reply)


class Unread:
    """The backlogs of all agents. Past the bound, that of the agent that has been idle longest goes."""

    def __init__(self) -> None:
        self._backlogs = OrderedDict[str, Backlog]()
        self._size = 0

    def add_result(self, agent: str, arrival: Arrival) -> None:
        if (size := len(arrival.content)) <= MAX_RESULT_BYTES:
            results = (backlog := self._of(agent)).results
            results.append(Arrival(arrival.origin, bytes(arrival.content), arrival.form, arrival.event))
            self._grow(backlog, size - (len(results.popleft().content) if len(results) > KEPT_RESULTS else 0))

    def add_turn(self, agent: str, call: Call, prompt: Prompt) -> None:
        assert call.trace is not None
        backlog, size, name, earlier = self._of(agent), len(prompt.context.body), object(), list[object]()

        def note(last: object, place: int) -> object:
            earlier.append(last if place > 1 else None)
            return name

        # Each message is noted with the turn that first sent it, so a turn finds the one whose place it takes.
        prompt.context.fold("unread", None, None, note)
        oldest = [next(iter(backlog.turns))] if len(backlog.turns) >= KEPT_TURNS else []
        for each in (*earlier[:1], *oldest):
            if turn := backlog.turns.pop(each, None):
                size -= len(turn.prompt.context.body)
        backlog.turns[name], call.trace.unread = _Turn(replace(call, arguments=None), call.trace, prompt), name
        self._grow(backlog, size)

    def add_reply(self, agent: str, trace: Trace, reply: ModelReply) -> bool:
        """False if its turn has been read."""
        if (backlog := self._backlogs.get(agent)) and (turn := backlog.turns.get(trace.unread)):
            turn.reply = reply
        return trace.unread is not None

    def take(self, agent: str) -> Backlog | None:
        if backlog := self._backlogs.pop(agent, None):
            self._size -= backlog.size
            for turn in backlog.turns.values():
                turn.trace.unread = None
        return backlog

    def forget_idle(self, now: float) -> None:
        while self._backlogs and now - next(iter(self._backlogs.values())).used > IDLE_SECONDS:
            self._size -= self._backlogs.popitem(last=False)[1].size

    def _of(self, agent: str) -> Backlog:
        backlog = self._backlogs.get(agent) or self._backlogs.setdefault(agent, Backlog())
        self._backlogs.move_to_end(agent)
        backlog.used = time.monotonic()
        return backlog

    def _grow(self, backlog: Backlog, size: int) -> None:
        backlog.size += size
        self._size += size
        while self._size > MAX_BYTES:
            self._size -= self._backlogs.popitem(last=False)[1].size
