"""What the SDK costs an agent's thread, and how soon a halt reaches a process."""

import statistics
import tempfile
import time
import uuid

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from scripts.benchmarks.row import Row
from tests.support.intake import Intake
from tests.support.stack import Stack
from wake import Recorder
from wake.langchain import WakeCallbackHandler
from wake.quarantine import Quarantine
from wake.stop import refusal

EVENTS = 1000
ROOM = 100_000


def text(number):
    return f"Order {number} left the warehouse on Monday, in parcel {number * 7919}, and is due by Friday. " * 4


def timed(work):
    start = time.thread_time()
    work()
    return (time.thread_time() - start) * 1e6


def recorded(record, *arguments):
    """The µs of the agent's thread, and the events."""
    with Intake() as intake:
        recorder = Recorder("support", intake.url, max_queue_size=ROOM)
        cost = timed(lambda: record(recorder, *arguments))
        return cost, intake.events(recorder)


def tool_calls(recorder, outputs, by_content):
    with recorder.run():
        with recorder.model_call("small") as plan:
            plan.output = "I will look up order number 1234"
        for output in outputs:
            with recorder.tool_call(
                "lookup", {"q": "order number 1234"}, parents=None if by_content else [plan]
            ) as call:
                call.output = output


def stock_spans(events):
    """The same attributes, with the ids and the payload's JSON made beforehand."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=ROOM))
    tracer, attributes = provider.get_tracer("bench"), [dict(event) for event in events]

    def record():
        with tracer.start_as_current_span("invoke_agent"):
            for each in attributes:
                with tracer.start_as_current_span("execute_tool lookup", attributes=each):
                    pass

    cost = timed(record)
    provider.force_flush()
    assert len(exporter.get_finished_spans()) == len(events) + 1
    provider.shutdown()
    return cost


def event_row(rounds, by_content):
    outputs, ours, stock = [text(number) for number in range(EVENTS)], [], []
    for _ in range(rounds):
        cost, (plan, *events) = recorded(tool_calls, outputs, by_content)
        assert [event.parents for event in events] == [{plan.id}] * EVENTS
        ours.append(cost / EVENTS)
        stock.append(stock_spans(events) / EVENTS)
    work = f"Record a tool call, parents {'by content' if by_content else 'by id'}"
    return Row(work, min(ours), "µs", min(stock), "a stock OpenTelemetry span", at_most=0.5)


def string_prompts(recorder, steps):
    with recorder.run():
        output = ""
        for number in range(steps):
            with recorder.model_call("small", f"Go on from this: {output}") as call:
                call.output = output = text(number)


def conversation(recorder, steps):
    """The callbacks of a LangGraph agent whose context grows by two messages a step, less LangGraph's own work."""
    handler, graph = WakeCallbackHandler(recorder), uuid.uuid4()
    messages = [HumanMessage("Where are my orders?")]
    handler.on_chain_start({}, {}, run_id=graph)
    for answer, reply, result, about in TURNS[:steps]:
        handler.on_chat_model_start({}, [messages], parent_run_id=graph, **about)
        handler.on_llm_end(reply, **about)
        handler.on_tool_start({"name": "lookup"}, "", parent_run_id=graph, tool_call_id=result.tool_call_id, **about)
        handler.on_tool_end(result, **about)
        messages += (answer, result)
    handler.on_chain_end({}, run_id=graph)


def turn(number):
    answer = AIMessage("", id=f"m{number}", tool_calls=[{"name": "lookup", "args": {}, "id": f"c{number}"}])
    reply = LLMResult(generations=[[ChatGeneration(message=answer)]])
    return answer, reply, ToolMessage(text(number), tool_call_id=f"c{number}"), {"run_id": uuid.uuid4()}


TURNS = [turn(number) for number in range(1000)]


def growth_row(rounds, work, record):
    costs = {100: [], 1000: []}
    for _ in range(rounds):
        for steps, found in costs.items():
            cost, events = recorded(record, steps)
            assert all(events[index].id in event.parents for index, event in enumerate(events[1:]))
            found.append(cost / steps)
    return Row(f"A step of a 1,000-step run, {work}", min(costs[1000]), "µs", min(costs[100]), "of 100", at_most=2)


def halt_rows(halts):
    """From asking the gateway's control API until it has the process's confirmation, which comes after enforcement."""
    times = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(folder, "[agents.support]\n", quiet=True) as stack,
        Quarantine(stack.rules_url, "support") as quarantine,
    ):
        for _ in range(halts):
            while refusal(quarantine, []):
                time.sleep(0.001)
            start = time.perf_counter()
            halt = stack.control("halt", agents=["support"])
            times.append((time.perf_counter() - start) * 1000)
            assert refusal(quarantine, []).halt_id == halt["id"]
            stack.control("lift", id=halt["id"])
    yield Row("A halt reaches a process and is confirmed, median", statistics.median(times), "ms", at_most=100)
    yield Row("A halt reaches a process and is confirmed, slowest", max(times), "ms", at_most=100)


def rows(quick):
    rounds = 3 if quick else 7
    yield event_row(rounds, by_content=False)
    yield event_row(rounds, by_content=True)
    yield growth_row(rounds, "linked by content", string_prompts)
    yield growth_row(rounds, "in one LangChain conversation", conversation)
    yield from halt_rows(5 if quick else 30)
