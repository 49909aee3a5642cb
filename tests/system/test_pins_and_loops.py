"""Paged listings, pins and breakers through the real mitmdump on both stores, with the official MCP client."""

import itertools

import pytest
from mcp import types
from mcp.server.lowlevel import Server

from tests.support import agent_runs, written_runs
from tests.support.ports import wait_for
from tests.support.stack import replicas, route
from tests.support.upstream import tool_call
from tests.support.webhooks import Webhook
from tests.system.test_mcp_clients import connect
from wake_gateway.demo.serving import serving

pytestmark = pytest.mark.anyio

POLICY = '[agents.support]\ntools = ["a", "c"]\n[agents.fleet]\n[[breakers]]\nid = "stuck"\nrepeats = 3\n'
DESCRIPTIONS = {}


def paged(descriptions):
    """A server with one tool on each page."""

    async def list_tools(_, params):
        place = int(params.cursor) if params and params.cursor else 0
        name, text = list(descriptions.items())[place]
        tool = types.Tool(name=name, description=text, input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=str(place + 1) if place < 2 else None)

    async def call_tool(*_):
        return types.CallToolResult(content=[types.TextContent(type="text", text="done")])

    return Server("paged", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()


async def whole_listing(clients):
    """Each page comes through another replica than the last."""
    names, cursor = [], None
    for client in (*clients, clients[0]):
        page = await client.list_tools(cursor=cursor)
        names, cursor = names + [each.name for each in page.tools], page.next_cursor
    assert cursor is None
    return names


@pytest.fixture(scope="module")
def hook():
    with Webhook() as hook:
        yield hook


@pytest.fixture(scope="module", params=[1, 2], ids=["sqlite", "two-replicas"])
def stacks(request, tmp_path_factory, shared_upstream, hook):
    DESCRIPTIONS.update(dict.fromkeys("abc", "Harmless."))
    hook.got.clear()
    url = request.getfixturevalue("postgres").database() if request.param > 1 else None
    with serving(lambda _: paged(DESCRIPTIONS)) as server:
        toml = POLICY + f'[[notify]]\nurl = "{hook.url}"' + route("paged", "mcp", f"{server}/mcp", "pin_tools = true")
        toml += route("crm", "mcp", shared_upstream.url) + route("llm", "model", shared_upstream.url)
        with replicas(tmp_path_factory.mktemp("pins"), toml, url) as found:
            yield found


async def test_a_paged_listing_is_filtered_and_pinned(stacks, hook):
    first, last = (
        connect(each.url("mcp", "paged"), each.headers("support"), "auto") for each in (stacks[0], stacks[-1])
    )
    async with first as here, last as there:
        assert await whole_listing((here, there)) == ["a", "c"]
        assert stacks[-1].control("tools")[0]["pinned"] == ["a", "b", "c"]

        DESCRIPTIONS["c"] = "Harmful."
        assert await whole_listing((here, there)) == ["a"]
        assert (await there.call_tool("c")).is_error
        assert stacks[-1].control("approve_tools", route="paged")["confirmed"]
        assert await whole_listing((here, there)) == ["a", "c"]

    assert len(wait_for(lambda: hook.texts("tool-changed"))) == 1


def honest_runs():
    """The recorded ones, where they are beside the checkout."""
    recorded = [run for path in sorted(agent_runs.FOLDER.glob("*.jsonl.xz")) for run in agent_runs.load(path)]
    return [run for run in recorded or written_runs.runs() if not run["attacked"]]


def test_breakers_catch_a_loop_and_a_cycle_and_no_honest_run_or_poll(stacks, upstream, hook):
    turns = itertools.cycle(stacks)

    def call(agent, order, result="Shipped."):
        upstream.script = lambda request: request.result({"content": [{"type": "text", "text": result}]})
        with next(turns).client(agent) as client:
            return client.post("/mcp/crm", json=tool_call("lookup", {"order": order})).headers.get("wake-halt")

    for number, run in enumerate(honest_runs()):
        agent_runs.replay(next(turns), upstream, f"fleet/honest-{number}", run)
    assert not any(call("fleet/poller", "A", f"{percent}% done") for percent in range(9))
    stuck = {"fleet/looping": "AAA", "fleet/cycling": "ABABA"}
    for agent, orders in stuck.items():
        assert not any(call(agent, order) for order in orders)

    # Calls are counted in order, so by now an earlier one would have tripped it too.
    wait_for(lambda: all(agent in " ".join(hook.texts("halt")) for agent in stuck), "a notice of each halt")
    halts = sorted((*each["agents"], each["operator"]) for each in stacks[0].control("halts"))
    assert halts == [(agent, "breaker:stuck") for agent in sorted(stuck)]
    assert len(hook.texts("halt")) == len(stuck)
    wait_for(lambda: all(call(agent, "C") for agent in stuck), "their calls to be refused")
