"""The official filesystem, memory and everything servers give the same results through Wake as directly."""

import re
import shutil

import httpx2
import pytest
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tests.gateway.transport.test_stdio import until
from tests.support.bucket import lacking
from tests.support.ports import PATIENCE
from tests.support.stack import ROOT, Stack
from tests.support.stdio_server import stdio_route
from tests.system.test_stdio import bridge_to, patient_client  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*deprecated")]

NODE, SERVERS = ROOT / ".tools/node/bin", ROOT / ".tools/mcp-servers/node_modules/.bin"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def launch(name, data):
    arguments = [str(data)] * (name == "filesystem")
    env = {"PATH": str(NODE), "MEMORY_FILE_PATH": str(data / "memory.jsonl")}
    return StdioServerParameters(command=str(SERVERS / f"mcp-server-{name}"), args=arguments, env=env)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, data):
    if not ((NODE / "node").exists() and SERVERS.exists()):
        lacking("the official MCP servers", "them with scripts/test-servers")
    toml = ""
    for name in USES:
        server = launch(name, data)
        env = "".join(f'env.{key} = "{value}"\n' for key, value in server.env.items())
        toml += stdio_route(name, [server.command, *server.args], env)
    with Stack(tmp_path_factory.mktemp("official"), toml, collector=False) as stack:
        yield stack


async def use_filesystem(client, data, _):
    note, moved = str(data / "é.txt"), str(data / "sub" / "moved.txt")
    calls = [
        ("write_file", {"path": note, "content": "one\ntwo \u2028 🙂\n" + "long " * 60_000}),
        ("edit_file", {"path": note, "edits": [{"oldText": "one", "newText": "three"}]}),
        ("create_directory", {"path": str(data / "sub")}),
        ("move_file", {"source": note, "destination": moved}),
        ("read_text_file", {"path": moved}),
        ("read_text_file", {"path": note}),
        ("read_text_file", {"path": str(data.parent / "outside.txt")}),
        ("directory_tree", {"path": str(data)}),
        ("list_allowed_directories", {}),
    ]
    results = [await client.call_tool(*call) for call in calls]
    assert [each.is_error for each in results] == [False] * 5 + [True] * 2 + [False] * 2
    return results


async def use_memory(client, *_):
    entities = [{"name": name, "entityType": "person", "observations": ["likes tea"]} for name in ("Ada", "Bo")]
    calls = [
        ("create_entities", {"entities": entities}),
        ("create_relations", {"relations": [{"from": "Ada", "to": "Bo", "relationType": "knows"}]}),
        ("search_nodes", {"query": "tea"}),
        ("delete_entities", {"entityNames": ["Bo"]}),
        ("read_graph", {}),
    ]
    results = [await client.call_tool(*call) for call in calls]
    assert results[-1].structured_content == {"entities": entities[:1], "relations": []}
    return results


async def use_everything(client, _, heard):
    """It leaves out the one tool that fetches from the network."""
    progress = []

    async def note(*reported):
        progress.append(reported)

    calls = [
        ("trigger-sampling-request", {"prompt": "Hello"}),
        ("trigger-elicitation-request", {}),
        ("get-roots-list", {}),
        ("get-sum", {"a": 1, "b": 2.5}),
        ("get-sum", {"a": "one"}),
        ("get-tiny-image", {}),
        ("get-structured-content", {"location": "Chicago"}),
    ]
    await until(lambda: any("Roots updated" in repr(each) for each in heard))
    results = [await client.call_tool(*call) for call in calls]
    results.append(await client.call_tool("trigger-long-running-operation", {"duration": 0.1, "steps": 2}, None, note))
    assert all(map(re.search, ("sampled", "Ada", "project"), map(repr, results)))
    await until(lambda: len(progress) == 2)
    assert any("ToolListChanged" in repr(each) for each in heard)
    document = (resources := await client.list_resources()).resources[0].uri
    prompts = [await client.list_prompts(), await client.get_prompt("args-prompt", {"city": "Oslo"})]
    return [*results, progress, resources, await client.read_resource(document), *prompts]


USES = {"filesystem": use_filesystem, "memory": use_memory, "everything": use_everything}


async def results_of(name, data, transport):
    shutil.rmtree(data)
    data.mkdir()
    heard = []

    async def sample(*_):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="sampled"), model="scripted")

    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    async def roots(*_):
        return types.ListRootsResult(roots=[types.Root(uri=data.as_uri(), name="project")])

    async def hear(message):
        heard.append(message)

    callbacks = {"sampling_callback": sample, "elicitation_callback": elicit, "list_roots_callback": roots}
    async with Client(transport, message_handler=hear, read_timeout_seconds=PATIENCE, **callbacks) as client:
        results = await USES[name](client, data, heard)
        return [client.protocol_version, client.server_capabilities, await client.list_tools(), *results]


@pytest.mark.parametrize("name", USES)
async def test_the_same_results_through_a_route_as_directly(stack, data, agent, name):
    direct = await results_of(name, data, launch(name, data))

    async with httpx2.AsyncClient(headers=stack.headers(agent), trust_env=False, timeout=PATIENCE) as http:
        assert await results_of(name, data, streamable_http_client(stack.url("mcp", name), http_client=http)) == direct
    if name == "everything":
        assert await results_of(name, data, bridge_to(stack, name, agent)) == direct
    assert not [each for each in stack.control("status")["servers"] if each["last_error"]]
