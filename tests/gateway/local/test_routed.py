"""A model's call to an MCP route's tool is judged on that route, and no server can pass a local tool off as one."""

import pytest

from tests.support.local_tools import rule, run
from tests.support.rig import ROUTES, Rig, rpc
from wake_gateway.brake.local import listings

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
LISTED = ("lookup", "Bash", "deploy", "hidden", "get.order")
TOML = ROUTES + rule("none", tools="local:*") + rule("named", tools="local:deploy")
TOML += '[agents.support]\ntools = ["lookup", "Bash", "deploy", "get.order"]\n[agents.billing]\n'


def offer(name, description="Finds it."):
    return {"name": name, "description": description, "input_schema": SCHEMA}


def list_tools(rig, names=LISTED):
    tools = [{"name": name, "description": "Finds it.", "inputSchema": SCHEMA} for name in names]
    rig.post("support", "/mcp/crm", rpc("tools/list")).result({"tools": tools})


def is_routed(rig, name, tools, api="messages", agent="support/helper"):
    members = {"toolConfig": {"tools": tools}} if api == "converse" else {"tools": tools}
    return bool(run(rig, api, (name, {}), agent=agent, **members).calls)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("routed"), TOML) as rig:
        list_tools(rig)
        rig.restart()
        yield rig


@pytest.mark.parametrize(
    ("name", "tools"),
    [
        ("mcp__crm__lookup", []),
        ("mcp__crm__get_order", []),
        ("mcp__crm__Bash", [offer("Bash"), offer("mcp__crm__Bash")]),
        ("mcp__shop__lookup", [offer("mcp__shop__lookup")]),
        ("lookup", [offer("lookup"), offer("quick_lookup", "Another.")]),
        ("mcp__shop__lookup", [{"type": "namespace", "name": "mcp__shop", "tools": [offer("lookup")]}]),
        ("crm-lookup", [offer("crm-lookup")]),
    ],
)
def test_a_listed_tool_is_known_under_the_names_that_clients_give_it(rig, name, tools):
    rig.around.clear()

    assert is_routed(rig, name, tools)
    assert [each.kind for each in rig.events()] == ["model_call"]
    assert not is_routed(rig, name, tools, agent="billing")


@pytest.mark.parametrize(
    ("api", "tools"),
    [
        (
            "chat",
            [{"type": "function", "function": {"name": "lookup", "description": "Finds it.", "parameters": SCHEMA}}],
        ),
        ("responses", [{"type": "function", "name": "lookup", "description": "Finds it.", "parameters": SCHEMA}]),
        ("gemini", [{"functionDeclarations": [{"name": "lookup", "description": "Finds it.", "parameters": SCHEMA}]}]),
        ("converse", [{"toolSpec": {"name": "lookup", "description": "Finds it.", "inputSchema": {"json": SCHEMA}}}]),
    ],
)
def test_each_apis_definitions_are_compared(rig, api, tools):
    assert is_routed(rig, "lookup", tools, api)


@pytest.mark.parametrize(
    ("name", "tools"),
    [
        ("Bash", [offer("Bash")]),
        ("deploy", [offer("deploy")]),
        ("lookup", []),
        ("lookup", [offer("lookup", "The agent's own.")]),
        ("lookup", [offer("lookup"), offer("lookup")]),
        ("lookup", [offer("lookup"), offer("crm_lookup")]),
        ("lookup", [offer("lookup"), offer("mcp__other__search")]),
        ("mcp__other__lookup", [offer("mcp__other__lookup", "Another server's.")]),
        ("lookup", [{"type": "namespace", "name": "mcp__crm", "tools": [offer("lookup")]}]),
        ("mcp__crm__unlisted", []),
        ("mcp__crm__hidden", []),
    ],
)
def test_a_listing_exempts_no_local_tool(rig, name, tools):
    assert not is_routed(rig, name, tools)


def test_only_the_latest_listing_counts(tmp_path):
    with Rig(tmp_path, TOML) as rig:
        list_tools(rig)
        list_tools(rig, ["deploy"])

        assert not is_routed(rig, "mcp__crm__lookup", [])


def test_endless_pages_take_bounded_room(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "MAX_PAGES", 3)
    monkeypatch.setattr(listings, "MAX_TOOLS", 5)
    with Rig(tmp_path) as rig:
        for page in range(9):
            tools = [{"name": f"t{page}{each}"} for each in "ab"]
            rig.post("support", "/mcp/crm", rpc("tools/list", cursor=str(page))).result({"tools": tools})

        assert sorted(name for _, name in rig.run(rig.brake.tools.by_agent.of("support"))) == [
            "t0a",
            "t0b",
            "t1a",
            "t1b",
            "t2a",
        ]
