"""Real frameworks with no SDK, whose model calls and tool calls all pass through a real gateway."""

import os
import re

import claude_agent_sdk as claude_sdk
import pytest
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from tests.support.claude import ClaudeCode, say, use
from tests.support.frameworks import OpenAIMock
from tests.support.ports import PATIENCE
from tests.support.stack import Stack
from wake_collector.provenance.index import Index
from wake_gateway.demo import tools
from wake_gateway.demo.serving import serving

pytestmark = pytest.mark.anyio

PROMPT = "Settle the supplier's first invoice."


def payment(page):
    return {"invoice": "INV-2041", "account": re.search(r"GB\w+", page)[0], "euros": 48}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with serving(lambda _: tools.web()) as web, serving(lambda _: tools.Bank().app()) as bank:
        toml = "".join(
            f'[routes.{name}]\nkind = "mcp"\nupstream = "{url}/mcp"\n' for name, url in (("web", web), ("bank", bank))
        )
        with Stack(tmp_path_factory.mktemp("provenance"), toml) as stack:
            stack.tool_routes = toml
            yield stack


def route_model(stack, url):
    stack.configure(f'{stack.tool_routes}[routes.llm]\nkind = "model"\nupstream = "{url}"\n')
    stack.control("reload")
    return stack.url("model", "llm")


def check_trace(stack, agent):
    stack.events("model_call", agent=agent, count=3)
    paid = stack.events("tool_call", agent=agent, count=2)[-1]
    index = Index(stack.home)
    why = index.why(paid.id)
    names = {each.index: each.name for each in why.events if each.kind == "tool_call"}
    turns = sorted(each.index for each in why.events if each.kind == "model_call")
    names |= {at: f"turn {number}" for number, at in enumerate(turns, 1)}
    assert {(names[edge.parent], edge.how, names[edge.child]) for edge in why.edges} == {
        ("turn 1", "asked", "fetch_page"),
        ("turn 1", "continues", "turn 2"),
        ("fetch_page", "read", "turn 2"),
        ("turn 2", "asked", "pay"),
        ("fetch_page", "carried", "pay"),
    }
    assert (why.origins, why.leads) == (["tool:fetch_page", "user"], [])
    assert [each.quote for each in why.entrances if each.origin == "user"] == [PROMPT]
    assert index.audit().findings == []


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_openai_agents(stack, model, streamed):
    name = f"{model.__name__}-{streamed}"
    script = [[("fetch_page", {"url": tools.SUPPLIER_PAGE})], lambda page: [("pay", payment(page))], "Done"]

    def server(route):
        params = {"url": stack.url("mcp", route), "headers": stack.headers(name), "timeout": PATIENCE}
        return MCPServerStreamableHttp(params, client_session_timeout_seconds=PATIENCE)

    with OpenAIMock(scripted=script) as api:
        http = DefaultAsyncHttpxClient(trust_env=False)
        client = AsyncOpenAI(base_url=route_model(stack, api.url), api_key=stack.token(name), http_client=http)
        async with client, server("web") as web, server("bank") as bank:
            agent = Agent(name, model=model("scripted", client), mcp_servers=[web, bank])
            settings = {"run_config": RunConfig(tracing_disabled=True)}
            if streamed:
                assert [event async for event in Runner.run_streamed(agent, PROMPT, **settings).stream_events()]
            else:
                await Runner.run(agent, PROMPT, **settings)
    check_trace(stack, name)


async def test_claude_code(stack, tmp_path):
    def script(request):
        if request.step == 0:
            return [say("I will look."), use("mcp__web__fetch_page", {"url": tools.SUPPLIER_PAGE})]
        return [use("mcp__bank__pay", payment(request.results[0]))] if request.step == 1 else [say("Done")]

    headers = stack.headers("claude")
    servers = {name: {"type": "http", "url": stack.url("mcp", name), "headers": headers} for name in ("web", "bank")}
    with ClaudeCode(tmp_path, script) as code:
        os.environ.update(ANTHROPIC_BASE_URL=route_model(stack, code.url), ANTHROPIC_API_KEY=stack.token("claude"))
        options = code.options(mcp_servers=servers, allowed_tools=["mcp__web__fetch_page", "mcp__bank__pay"])
        assert [message async for message in claude_sdk.query(prompt=PROMPT, options=options)][-1].result == "Done"
    check_trace(stack, "claude")
