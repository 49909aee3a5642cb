"""What the memory adapter adds to a LangGraph store and to a file, and the Claude adapter to a step of a run."""

import asyncio
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from claude_agent_sdk import AssistantMessage, ResultMessage, ToolResultBlock, ToolUseBlock, UserMessage
from langgraph.store.memory import InMemoryStore

from scripts.benchmarks.row import Row
from wake import Recorder
from wake.claude_agent_sdk import WakeClaudeAgent
from wake.langgraph import WakeStore
from wake.memory import Memory

FACTS = ("facts", "user-1")


class Counting(Recorder):
    """Counts its events in place of queueing them, so that only the agent's own thread is timed."""

    def __init__(self):
        super().__init__("bench")
        self.count = 0
        self.put = self._count

    def _count(self, event, part=None):
        self.count += event.payload is not None


def cost(work, rounds):
    """CPU µs for one call: the best of three."""
    best = float("inf")
    for _ in range(3):
        began = time.thread_time()
        for _ in range(rounds):
            work()
        best = min(best, time.thread_time() - began)
    return best / rounds * 1e6


def store_rows(name, value, rounds):
    recorder = Counting()
    stores = WakeStore(InMemoryStore(), Memory(recorder)), InMemoryStore()
    for verb, arguments in (("put", (FACTS, "k", value)), ("get", (FACTS, "k"))):
        wake, bare = (cost(partial(getattr(store, verb), *arguments), rounds) for store in stores)
        yield Row(f"WakeStore {verb}, {name}", wake, "µs", bare, "InMemoryStore")
    assert stores[0].get(FACTS, "k").value == value
    assert recorder.count == 6 * rounds + 1


def file_rows(size, rounds):
    text, recorder = "a note of ten\n" * (size // 14), Counting()
    memory = Memory(recorder)
    with tempfile.TemporaryDirectory() as folder:
        notes, bare = Path(folder, "notes"), Path(folder, "bare")

        def write_durably():
            with bare.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())

        for _ in range(17):
            memory.write_file(notes, text)
        name = f"{size // 1000} KB with 16 versions"
        written = cost(lambda: memory.write_file(notes, text), rounds)
        yield Row(f"write_file, {name}", written, "µs", cost(write_durably, rounds), "a synced write")
        read = cost(lambda: memory.read_file(notes), rounds)
        yield Row(f"read_file, {name}", read, "µs", cost(bare.read_text, rounds), "a plain read")
        assert memory.read_file(notes) == text
    assert recorder.count == 6 * rounds + 18


def claude_step(steps):
    """CPU µs for one response and its tool's result."""
    messages = []
    for step in range(steps):
        asking = [ToolUseBlock(f"t{step}", "search", {"q": f"question {step}"})]
        messages.append(AssistantMessage(asking, "model", message_id=f"m{step}", session_id="s"))
        messages.append(UserMessage([ToolResultBlock(f"t{step}", f"finding {step} of this run " * 40)]))
    messages.append(ResultMessage("success", 0, 0, False, steps, "s"))

    async def stream():
        for message in messages:
            yield message

    async def run():
        recorder = Counting()
        async for _ in WakeClaudeAgent(recorder).record(stream(), prompt="Go"):
            pass
        assert recorder.count == 2 * steps

    return cost(lambda: asyncio.run(run()), 1) / steps


def rows(quick):
    scale = 1 if quick else 5
    yield from store_rows("a 1 KB note", {"topic": "banks", "text": "a fact of ten " * 72}, 200 * scale)
    records = {"facts": [{"id": number, "text": "a fact of ten " * 6} for number in range(1000)]}
    yield from store_rows("1,000 records", records, 4 * scale)
    yield from file_rows(1000, 10 * scale)
    yield from file_rows(100_000, 4 * scale)
    yield Row("Claude adapter, a step of 1,000", claude_step(1000), "µs", claude_step(100), "a step of 100", at_most=2)
