"""Takes the tracker's steps for a running gateway: in order for each agent, and on a thread if they are slow."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from msgspec import Raw

from wake.schema.names import outermost
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.flow import FlowRules
from wake_gateway.brake.policy.verdict import Call, Judgement, Trace
from wake_gateway.brake.state.key import StateKey
from wake_gateway.brake.state.key_claim import KeyClaim
from wake_gateway.brake.state.store import Store
from wake_gateway.brake.tracking.agents import AgentRegistry
from wake_gateway.brake.tracking.origins import LocalOrigins, SharedOrigins
from wake_gateway.brake.values.contexts import outline
from wake_gateway.brake.values.marks import UNFOLLOWED
from wake_gateway.brake.values.memory import Memory
from wake_gateway.brake.values.passages import Source, entering
from wake_gateway.brake.values.storage.interface import MARK_SECONDS
from wake_gateway.brake.values.storage.state import StateStorage
from wake_gateway.brake.values.tracker import Agent, Arrival, ModelReply, Tracker
from wake_gateway.brake.values.unread import Unread
from wake_gateway.identity.caller import Caller

QUICK_BYTES = 24 << 10
"""A step on more new text than this takes a thread."""
QUICK_INDEX_BYTES = 128 << 10
SHORT_CALL_BYTES = 4 << 10
"""Each phrase of a longer call may be sought in all that its agent has read, so that counts towards its size."""
MAX_MEMORY_BYTES, MAX_MEMORIES = 128 << 20, 16_384
"""Of all agents' journals, which take about twice this with their indexes."""
IDLE_SECONDS = 60
STREAM_SECONDS, REPLICA_SECONDS, POLL_SECONDS = 10, 0.2, 0.02
"""How long a call that nobody is known to have asked for waits for a reply that is still arriving."""


class ContentTracking:
    """Follows content into and out of agents, and judges values. Its coroutines raise StateError."""

    def __init__(
        self,
        store: Store,
        key: StateKey,
        origins: LocalOrigins | SharedOrigins,
        agents: AgentRegistry,
        flow: FlowRules,
        window: float,
    ) -> None:
        self.storage = StateStorage(store, key)
        self._claim = KeyClaim(store, key, MARK_SECONDS, self.storage.mark_all_routes)
        self._store, self._origins, self._agents = store, origins, agents
        self._memories = OrderedDict[str, Memory]()
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._replying = WeakValueDictionary[str, WeakSet[Trace]]()
        self._untouched = BoundedDict[str, bool](MAX_MEMORIES)
        self._unread = Unread()
        self._tasks: set[asyncio.Task[None]] = set()
        self.configure(flow, window)

    def configure(self, flow: FlowRules, window: float) -> None:
        self.is_on = bool(flow.rules or flow.watches_all)
        self._flow, self._window, self._tracker = flow, window, Tracker(flow, window, self.storage)
        # What was read from a message depends on the rules.
        self._memories.clear()

    def forget(self) -> None:
        self._memories.clear()
        self._untouched.clear()
        self.storage.forget()

    async def check_key(self) -> None:
        self.storage.has_wrong_key = await self._store.run_priority(self._claim.is_anothers)

    async def renew_key(self) -> None:
        self.storage.has_wrong_key = await self._store.run_background(self._claim.is_anothers, True)

    async def note_unfollowed(self, caller: Caller) -> None:
        """For a gateway with the wrong key. Origins need none, so they tell the other replicas."""
        await _written(self._origins.add(self._agents.sharing_with(caller), [UNFOLLOWED]))

    async def sweep(self) -> None:
        if self.is_on:
            await self._store.run_background(self.storage.sweep)

    async def shrink(self) -> None:
        """Past the bound, idle agents' memories go, to be read again when needed. Busy ones lose their older half."""
        now, memories, is_suspect = time.monotonic(), self._memories, self._tracker.journal.is_suspect
        self._unread.forget_idle(now)
        size = sum(each.size / (1 + each.must_shrink) for each in memories.values())
        while size > MAX_MEMORY_BYTES and now - (oldest := next(iter(memories.values()))).used > IDLE_SECONDS:
            size -= oldest.size / (1 + oldest.must_shrink)
            memories.popitem(last=False)
        if size <= MAX_MEMORY_BYTES:
            return
        # Forgetting suspect text makes rules ask more, so those who have none go first.
        share = MAX_MEMORY_BYTES / len(memories)
        large = [each for each in memories.values() if each.size > share / 2 and not each.must_shrink]
        for memory in sorted(large, key=lambda each: (any(map(is_suspect, list(each.sources))), -each.size)):
            if size > MAX_MEMORY_BYTES:
                memory.must_shrink, size = True, size - memory.size / 2

    def start(self, work: Coroutine[Any, Any, None]) -> Future[None] | None:
        """The work is done on return, or else when the future is."""
        task = asyncio.Task(work, eager_start=True, loop=asyncio.get_running_loop())
        if task.done():
            return task.result()
        done = Future[None]()

        def finish(_: object) -> None:
            self._tasks.discard(task)
            failure = asyncio.CancelledError() if task.cancelled() else task.exception()
            done.set_exception(failure) if failure else done.set_result(None)

        self._tasks.add(task)
        task.add_done_callback(finish)
        return done

    async def read_context(self, call: Call, trace: Trace, *, runs_tools: bool) -> None:
        """The origins of all that is in a model's context enter its caller again."""
        if trace.prompt is None:
            return
        prompt, trace.prompt, name = trace.prompt, None, outermost(call.caller.name)
        trace.replying = self._replying.setdefault(name, WeakSet())
        # A provider doesn't send a stored conversation again, so its turns can't be left unread.
        must_read = runs_tools or (prompt.is_stored and self._flow.judges(call.caller))
        if not must_read and await self._is_idle(call.caller):
            trace.is_followed = self._flow.judges(call.caller)
            if trace.is_followed:
                trace.replying.add(trace)
                self._unread.add_turn(name, call, prompt)
            return
        given = outline(prompt)
        held = await self._origins.forbidden_in(self._agents.holders(call.caller).read_from)
        memory = self._memories.get(name)
        size = given.new_bytes(memory) if memory and name not in self._locks else len(given.prompt.context.body)
        sources = await self._step(name, size, lambda agent: self._tracker.read_context(agent, call, given, held))
        trace.replying.add(trace)
        await self._enter(call.caller, sources)

    async def note_reply(self, caller: Caller, trace: Trace, reply: ModelReply, size: int) -> None:
        try:
            if reply.body is not None and not self._unread.add_reply(outermost(caller.name), trace, reply):
                await self._step(
                    outermost(caller.name), size, lambda agent: self._tracker.note_reply(agent, trace, reply)
                )
        finally:
            if trace.replying is not None:
                trace.replying.discard(trace)

    async def judge(self, call: Call, flow: FlowRules, rules: int) -> dict[int, Judgement]:
        """`rules` are places in `flow`, which a reload may have replaced meanwhile."""
        tracker = self._tracker if flow is self._flow else Tracker(flow, self._window, self.storage)
        name, size, began = outermost(call.caller.name), len(call.arguments or b""), time.monotonic()
        if size > SHORT_CALL_BYTES and (memory := self._memories.get(name)):
            size *= 1 + int(memory.size) // QUICK_INDEX_BYTES
        while True:
            found = await self._step(name, size, lambda agent: tracker.judge(agent, call, rules))
            # A client may act on a streamed call before the reply has ended, and perhaps on another replica.
            patience = STREAM_SECONDS if self._replying.get(name) else REPLICA_SECONDS * self.storage.is_shared
            is_settled = call.is_local or all(each.has_conversation or not each.values for each in found.values())
            if is_settled or time.monotonic() - began >= patience:
                return found
            await asyncio.sleep(max(POLL_SECONDS, (time.monotonic() - began) / 4))

    async def note_sent(self, call: Call) -> None:
        held = await self._origins.forbidden_in(self._agents.holders(call.caller).read_from)
        if held or (self._flow.judges(call.caller) and not await self._is_idle(call.caller)):
            name, size = outermost(call.caller.name), len(call.arguments or b"")
            await self._step(name, size, lambda agent: self._tracker.note_sent(agent, call, held), searches=bool(held))

    def leave_unread(self, caller: Caller, arrival: Arrival) -> bool:
        """The quick way for a result, if it is known without the store that no rule has a use for it yet."""
        name = outermost(caller.name)
        if is_idle := self.is_known_idle(caller) and not self._is_named(caller, arrival):
            self._unread.add_result(name, arrival)
        return is_idle

    async def note_result(self, caller: Caller, arrival: Arrival) -> None:
        name, size, step = outermost(caller.name), len(arrival.content), self._tracker.note_arrival
        is_idle = not self._flow.matters(arrival.origin) and await self._is_idle(caller)
        if is_idle and not self._is_named(caller, arrival):
            self._unread.add_result(name, arrival)
        elif is_idle:
            await self._run(name, size, lambda agent: step(agent, arrival), searches=False)
        elif sources := await self._step(name, size, lambda agent: step(agent, arrival), searches=False):
            await self._enter(caller, sources)

    async def note_talk(self, senders: Sequence[str], receiver: str, arrival: Arrival, *, is_reply: bool) -> None:
        """One agent's message or reply reaches another. `senders` hold the first one's origins."""
        tracker, size = self._tracker, len(arrival.content)
        held = await self._origins.forbidden_in(senders)
        carried = await self._origins.carried(senders, receiver) if held else ()
        if held and is_reply:
            content: bytes | Raw = arrival.content
            await self._step(
                senders[0], size, lambda agent: tracker.note_answer(agent, arrival.origin[0], content, held)
            )
        if held or self._flow.matters(arrival.origin) or (self._flow.judging_values and self.storage.may_have_marks()):
            await self._step(
                receiver, size, lambda agent: tracker.note_arrival(agent, arrival, carried), searches=False
            )
        elif self._flow.judging_values:
            # Stored at once, so that it can't pass for the user's words after a restart.
            await self._run(receiver, size, lambda agent: tracker.note_arrival(agent, arrival), searches=False)

    def _is_named(self, caller: Caller, arrival: Arrival) -> bool:
        flow = self._flow
        return flow.matters(arrival.origin) or bool(flow.listed_by(arrival.origin) and flow.judges(caller))

    def is_known_idle(self, caller: Caller) -> bool:
        """As `_is_idle`, where no store need be asked. One that shares an origin with another agent is not."""
        if not self._untouched.get(outermost(caller.name)) or self._flow.watches_local or self.storage.may_have_marks():
            return False
        return not self._origins.may_violate(self._agents.holders(caller).read_from, -1)

    async def _is_idle(self, caller: Caller) -> bool:
        """Whether no rule can have a use yet for what this caller reads, short of a result that the rule names."""
        name, storage = outermost(caller.name), self.storage
        # Another replica may have to judge its next call.
        if self._flow.watches_local or (storage.is_shared and self._flow.judges(caller)):
            return False
        if storage.is_warm and (known := self._untouched.get(name)) is not None:
            return known and not storage.may_have_marks()
        if not (storage.is_warm or storage.is_shared):
            await self._store.run_background(storage.warm)
        found = await self._store.query(storage.is_untouched, name)
        self._untouched.put(name, found := found and self._untouched.get(name, True))
        return found

    async def _enter(self, caller: Caller, sources: Collection[Source]) -> None:
        fresh, inherited = entering(sources)
        holders = self._agents.sharing_with(caller)
        for write in (
            fresh and self._origins.add(holders, fresh),
            inherited and self._origins.renew(holders, inherited),
        ):
            await _written(write or None)

    async def _step[T](self, name: str, size: int, work: Callable[[Agent], T], *, searches: bool = True) -> T:
        """From now on, all that reaches this agent is read."""
        self._untouched.put(name, False)
        if waiting := self._unread.take(name):
            tracker, last, size = self._tracker, work, size + waiting.size

            def work(agent: Agent) -> T:
                waiting.read(tracker, agent)
                return last(agent)

        return await self._run(name, size, work, searches=searches)

    async def _run[T](self, name: str, size: int, work: Callable[[Agent], T], *, searches: bool) -> T:
        if size <= QUICK_BYTES and self.storage.is_warm and name not in self._locks:
            agent = Agent(name, memory := self._memory(name), time.time())
            is_ready = self._tracker.journal.is_current(memory, agent.now) or not (
                memory.is_loaded or self.storage.has_rows(name)
            )
            if is_ready and not (searches and memory.unindexed_bytes > QUICK_INDEX_BYTES):
                return work(agent)
        lock = self._locks.setdefault(name, asyncio.Lock())
        await lock.acquire()
        running = self._store.run_background(self._slowly, work, Agent(name, self._memory(name), time.time()), searches)
        # The thread goes on even if the call is given up, and the next step must wait for it.
        running.add_done_callback(lambda _: lock.release())
        return await asyncio.shield(running)

    def _slowly[T](self, work: Callable[[Agent], T], agent: Agent, searches: bool) -> T:
        self.storage.warm()
        found = work(agent)
        if searches:
            agent.memory.index()
        return found

    def _memory(self, name: str) -> Memory:
        if (memory := self._memories.get(name)) is None:
            memory = self._memories[name] = Memory()
            if len(self._memories) > MAX_MEMORIES:
                self._memories.popitem(last=False)
        self._memories.move_to_end(name)
        memory.used = time.monotonic()
        return memory


async def _written(write: Future[None] | None) -> None:
    if write is not None:
        await asyncio.shield(asyncio.wrap_future(write))
