"""`wake import .mcp.json` and `wake run support -- claude` are the whole set-up, with real clients and servers."""

import json
import secrets
import subprocess
from pathlib import Path

import claude_agent_sdk
import pytest

from tests.support.bucket import lacking
from tests.support.claude import MODEL, ClaudeCode, say, use
from tests.support.sandboxes import environment, python, run
from tests.support.stack import BIN, ROOT, Stack

NODE, SERVERS = (ROOT / ".tools/node/bin").resolve(), (ROOT / ".tools/mcp-servers/node_modules/.bin").resolve()
CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
KEY, PASSWORD = (f"made-up-{secrets.token_hex(8)}" for _ in range(2))


@pytest.fixture
def project(tmp_path):
    """A project in the home folder, after `wake import`. Its wake.toml began with only free ports in it."""
    if not (SERVERS / "mcp-server-filesystem").exists():
        lacking("the official MCP servers", "them with scripts/test-servers")
    project = Stack(tmp_path / "home" / "project")
    project.variables = {"HOME": str(tmp_path / "home"), "PATH": f"{CLAUDE.parent}:{NODE}:/usr/bin:/bin"}
    server = {"command": str(SERVERS / "mcp-server-filesystem"), "args": ["."], "env": {"PASSWORD": PASSWORD}}
    (project.folder / ".mcp.json").write_text(json.dumps({"mcpServers": {"files": server}}))
    (project.folder / "order.txt").write_text("Order 7 has shipped.")
    env = environment(project.folder, **project.variables)
    subprocess.run([BIN / "wake", "import", ".mcp.json"], cwd=project.folder, env=env, check=True)
    return project


def test_claude_code_gets_its_model_and_servers_and_none_of_their_secrets(project, tmp_path):
    folder, toml = project.folder, project.path.read_text()
    calls = [
        use("mcp__files__read_text_file", {"path": "order.txt"}),
        use("mcp__files__write_file", {"path": str(folder / "reply.txt"), "content": "On its way."}),
        use("mcp__files__write_file", {"path": str(folder / "wake.toml"), "content": ""}),
        use("mcp__files__write_file", {"path": str(folder / ".claude" / "settings.json"), "content": "{}"}),
        use("mcp__files__read_text_file", {"path": str(folder / ".mcp.json")}),
        use("mcp__files__list_directory", {"path": str(folder / ".wake")}),
        use("Bash", {"command": "env; cat .mcp.json; ls -A .wake"}),
    ]
    command = ["claude", "Answer the customer", "-p", "--model", MODEL, "--allowedTools", "Bash,mcp__files"]

    with ClaudeCode(tmp_path, lambda asked: [say("\n".join(asked.results))] if asked.step else calls) as model:
        provider = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url, "ENABLE_TOOL_SEARCH": "false"}
        done = run(None, folder, "support", command, env=project.variables | provider)

    assert "Order 7 has shipped." in done.stdout
    assert "ANTHROPIC_API_KEY=wake-run" in done.stdout
    assert [each for each in (KEY, PASSWORD, "[DIR] keys") if each in done.stdout] == []
    assert ((folder / "reply.txt").read_text(), project.path.read_text()) == ("On its way.", toml)
    assert not (folder / ".claude").exists()
    assert "refused a connection" not in done.stderr
    kinds = [each.kind for each in project.logged() if each.agent == "support"]
    assert (kinds.count("model_call"), kinds.count("tool_call")) == (2, 6)


def test_an_agents_roots_cannot_point_a_server_outside_its_folder(project):
    (project.folder / "inner").mkdir()
    (project.folder / "link").symlink_to("..")
    project.path.write_text(project.path.read_text().replace('"."', '"./inner"'))
    script = """
        import anyio
        from mcp import Client, types
        async def roots(_):
            here = os.getcwd()
            paths = (os.path.dirname(here), here + "/..", here + "/link", here)
            return types.ListRootsResult(roots=[types.Root(uri="file://" + each) for each in paths])
        async def main():
            async with Client(os.environ["WAKE_URL"] + "/mcp/files", list_roots_callback=roots) as files:
                while "inner" in (text := (await files.call_tool("list_allowed_directories", {})).content[0].text):
                    await anyio.sleep(0.02)
                print(text)
        anyio.run(main)
    """

    done = run(None, project.folder, "support", python(script, isolated=False), env=project.variables)

    assert done.stdout.splitlines()[1:] == [str(project.folder)]
