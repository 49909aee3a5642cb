import asyncio
import functools
import logging

import pytest
from agents import Agent, RunConfig, Runner, function_tool, handoff, set_tracing_disabled, trace
from agents.mcp import MCPServerStreamableHttp
from agents.testing import ScriptedModel, assistant_message, function_call

from tests.support.frameworks import OpenAIMock, openai_processor
from tests.support.intake import ancestors
from tests.support.ports import PATIENCE
from wake import Recorder, links
from wake.mcp import http_client
from wake.quarantine import Quarantine
from wake_gateway.demo.serving import serving
from wake_gateway.demo.tools import crm

pytestmark = pytest.mark.anyio

ORDER = "Order 1234 was paid in full on the third of May."
LOOKUP = [("lookup", {"order": "1234"})]


def lookup(order: str) -> str:
    return ORDER


@function_tool
def whoami() -> str:
    return links.headers()["wake-parents"]


@pytest.fixture
def processor(intake, port):
    with Quarantine(port.url, agent="support") as quarantine:
        port.set(quarantine)
        with openai_processor(Recorder("support", intake.url), quarantine) as installed:
            yield installed
    assert installed.recorder.health().failed == 0
    assert installed._spans == installed._traces == {}


@pytest.fixture
def api():
    scripts = {
        "triage": [[("transfer_to_refunds", {})], "Nobody to hand to"],
        "refunds": [LOOKUP, lambda result: result],
        "boss": [[("ask", {"input": "Look up order 1234 for me, please"})] * 5, lambda result: result],
        "asker": [[("whoami", {})], lambda result: result],
        "writer": [lambda prompt: f"In short: {prompt}"],
    }
    with OpenAIMock(**scripts) as served:
        yield served


def refunds(api, kind="responses"):
    return Agent("refunds", model=api.model("refunds", kind), tools=[function_tool(lookup)])


def boss(api, worker=None):
    return Agent("boss", model=api.model("boss"), tools=[(worker or refunds(api)).as_tool("ask", "Asks")])


async def run(agent, streamed=False, **options):
    if not streamed:
        return await Runner.run(agent, "Refund order 1234", **options)
    result = Runner.run_streamed(agent, "Refund order 1234", **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.parametrize("kind", ["responses", "chat"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("sensitive", [True, False])
async def test_responses_tools_and_handoffs_are_linked(intake, processor, api, kind, streamed, sensitive):
    triage = Agent("triage", model=api.model("triage", kind), handoffs=[refunds(api, kind)])
    result = await run(triage, streamed, run_config=RunConfig(trace_include_sensitive_data=sensitive))
    assert result.final_output == ORDER
    first, handed, asked, called, last = events = intake.events(processor.recorder)
    assert len({event.trace_id for event in events}) == 1
    assert [(event.agent, event.instance) for event in events] == [("triage", None)] + [("refunds", None)] * 4
    assert [event.origins for event in events] == [["user"], ["agent:triage"], [], ["tool:lookup"], []]
    earlier = {first.id} if sensitive else set()
    assert (handed.parents, asked.parents, called.parents) == ({first.id}, {handed.id} | earlier, {asked.id})
    assert last.parents == {asked.id, called.id} | earlier
    assert called.payload == ({"input": {"order": "1234"}, "output": ORDER} if sensitive else {})
    assert (ORDER in last["wake.payload"], last["gen_ai.usage.input_tokens"]) == (sensitive, 7)
    assert not sensitive or last["gen_ai.request.model"] == "refunds"


@pytest.mark.parametrize("emit_traces", [False, True])
async def test_a_model_of_the_apps_own_is_recorded_once(intake, processor, emit_traces):
    steps = [[function_call("lookup", {"order": "1"}, call_id="a")], [assistant_message("Done")]]
    await run(Agent("refunds", model=ScriptedModel(steps, emit_traces=emit_traces), tools=[function_tool(lookup)]))
    asked, called, last = intake.events(processor.recorder)
    assert (asked.origins, called.parents, last.parents) == (["user"], {asked.id}, {asked.id, called.id})


async def test_a_tool_runs_with_its_event_current(intake, processor, api):
    result = await run(Agent("asker", model=api.model("asker"), tools=[whoami]))
    assert [result.final_output] == [event.id for event in intake.events(processor.recorder, kind="tool_call")]


async def test_runs_in_one_trace_link_by_content(intake, processor, api):
    with trace("report"):
        found = await run(refunds(api))
        await Runner.run(Agent("writer", model=api.model("writer")), f"Shorten: {found.final_output}")
    *_, answer, written = intake.events(processor.recorder)
    assert (written.trace_id, written.parents) == (answer.trace_id, {answer.id})


async def test_copies_of_an_agent_used_as_a_tool_keep_to_their_own_steps(intake, processor, api):
    await run(boss(api))
    events = intake.events(processor.recorder)
    instances = {event.id: event.instance for event in events}
    assert len(set(instances.values()) - {None}) == 5
    for event in events:
        if event.instance:
            assert event.instance.startswith("refunds#span_")
            assert event["wake.agent.lineage"] == ["boss"]
            assert {instances[parent] for parent in ancestors(event, events)} <= {None, event.instance}
    assert ancestors(events[-1], events) == {event.id for event in events[:-1]}


async def test_a_call_that_waits_for_approval_is_recorded_when_it_runs(intake, processor, api):
    @function_tool(name_override="lookup", needs_approval=True)
    def careful(order: str) -> str:
        return ORDER

    agent = Agent("refunds", model=api.model("refunds"), tools=[careful])
    paused = await run(agent)
    assert intake.events(processor.recorder, kind="tool_call") == []
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    await Runner.run(agent, state)
    asked, called, last = intake.events(processor.recorder)
    assert (called.parents, last.parents) == ({asked.id}, {asked.id, called.id})


@pytest.mark.parametrize("halted", ["refunds", "support"])
async def test_a_halt_refuses_tool_calls_in_words_that_the_model_reads(intake, port, processor, api, halted):
    agent = processor.guard(processor.guard(refunds(api)))
    port.halt(processor.quarantine, halted)
    assert "halt-1" in (await run(agent)).final_output
    asked, denied, told = intake.events(processor.recorder)
    assert (denied.kind, denied["wake.brake.halt_id"], denied.origins) == ("denied", "halt-1", [])
    assert (denied.parents, denied.id in told.parents) == ({asked.id}, True)
    assert denied.payload["input"] == {"order": "1234"}


@pytest.mark.parametrize("halted", ["boss", "refunds"])
async def test_a_refused_agent_tool_starts_no_run(intake, port, processor, api, halted):
    port.halt(processor.quarantine, halted)
    await run(processor.guard(boss(api)))
    assert len(intake.events(processor.recorder, kind="denied")) == 5
    assert {event.agent for event in intake.events()} == {"boss"}


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff])
@pytest.mark.parametrize("halted", ["triage", "refunds"])
async def test_no_handoff_is_offered_from_or_to_a_halted_agent(port, processor, api, wrap, halted):
    worker = refunds(api)
    triage = processor.guard(Agent("triage", model=api.model("triage"), handoffs=[wrap(worker)]))
    assert (await run(triage)).final_output == ORDER
    port.halt(processor.quarantine, halted)
    api.scripts["triage"] = ["Nobody to hand to"]
    await run(triage)
    assert not api.asked[-1].get("tools")


async def test_with_tracing_off_a_halt_on_the_caller_still_stops_its_sub_agents(intake, port, processor, api):
    @function_tool(name_override="lookup")
    async def halting(order: str) -> str:
        await asyncio.to_thread(port.halt, processor.quarantine, "boss")
        return ORDER

    api.scripts.update(
        boss=[[("ask", {"input": "Go"})], lambda result: result], refunds=[LOOKUP, *api.scripts["refunds"]]
    )
    agent = processor.guard(boss(api, Agent("refunds", model=api.model("refunds"), tools=[halting])))
    assert "halt-1" in (await run(agent, run_config=RunConfig(tracing_disabled=True))).final_output
    assert [(event.kind, event.agent) for event in intake.events(processor.recorder)] == [("denied", "refunds")]


async def test_a_halt_refuses_the_tools_of_an_mcp_server(intake, port, processor, api):
    api.scripts["refunds"] = [[("lookup_order", {"order": "1234"})], lambda result: result]
    with serving(lambda _: crm()) as url:
        factory = functools.partial(http_client, trust_env=False)
        params = {"url": f"{url}/mcp", "httpx_client_factory": factory, "timeout": PATIENCE}
        async with MCPServerStreamableHttp(params, client_session_timeout_seconds=PATIENCE) as server:
            agent = processor.guard(Agent("refunds", model=api.model("refunds"), mcp_servers=[server]))
            assert "shipped" in (await run(agent)).final_output
            port.halt(processor.quarantine, "refunds")
            assert "halt-1" in (await run(agent)).final_output
    assert [event.tool for event in intake.events(processor.recorder, kind="denied")] == ["lookup_order"]


async def test_a_long_run_is_recorded_as_continuations(intake, processor, api):
    api.scripts["refunds"] = [*[LOOKUP] * 20, "Done"]
    await run(refunds(api), max_turns=30)
    *earlier, last = events = intake.events(processor.recorder)
    assert last.payload["continues"] == {"event": earlier[-2].id, "messages": 39}
    assert ancestors(last, events) == {event.id for event in earlier}


async def test_stale_rules_refuse_every_call(processor, api):
    agent = processor.guard(refunds(api))
    processor.quarantine.close()
    assert "stale-rules" in (await run(agent)).final_output


def test_install_warns_when_tracing_is_off_and_guard_needs_rules(intake, caplog):
    set_tracing_disabled(True)
    try:
        with caplog.at_level(logging.WARNING, "wake"), openai_processor(Recorder("a", intake.url)) as processor:
            assert "tracing is off" in caplog.text
            with pytest.raises(ValueError, match="Quarantine"):
                processor.guard(Agent("a"))
    finally:
        set_tracing_disabled(False)
