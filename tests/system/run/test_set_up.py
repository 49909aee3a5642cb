"""`wake import .mcp.json` and `wake run support -- claude` are the whole set-up, with real clients and servers."""

import json
import secrets
import subprocess
from pathlib import Path

import claude_agent_sdk
import pytest
import tomlkit

from tests.support.bucket import lacking
from tests.support.claude import MODEL, ClaudeCode, say, use
from tests.support.local_tools import rule
from tests.support.sandboxes import environment, python, run
from tests.support.stack import BIN, ROOT, Stack
from tests.support.upstream import Upstream

NODE, SERVERS = (ROOT / ".tools/node/bin").resolve(), (ROOT / ".tools/mcp-servers/node_modules/.bin").resolve()
CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
KEY, PASSWORD = (f"made-up-{secrets.token_hex(8)}" for _ in range(2))


@pytest.fixture
def project(tmp_path):
    """A project in the home folder. Its wake.toml has only free ports in it."""
    if not (SERVERS / "codex").exists():
        lacking("the official MCP servers and Codex", "them with scripts/test-servers")
    project = Stack(tmp_path / "home" / "project")
    project.variables = {"HOME": str(tmp_path / "home"), "PATH": f"{CLAUDE.parent}:{NODE}:/usr/bin:/bin"}
    (project.folder / "order.txt").write_text("Order 7 has shipped.")
    return project


def import_server(project, name=".mcp.json", **more):
    server = {"command": str(SERVERS / "mcp-server-filesystem"), "args": ["."], "env": {"PASSWORD": PASSWORD}} | more
    (path := project.folder / name).parent.mkdir(exist_ok=True)
    key, dump = ("mcp_servers", tomlkit.dumps) if path.suffix == ".toml" else ("mcpServers", json.dumps)
    path.write_text(dump({key: {"files": server}}))
    env = environment(project.folder, **project.variables)
    subprocess.run([BIN / "wake", "import", name], cwd=project.folder, env=env, check=True)


def test_claude_code_gets_its_model_and_servers_and_none_of_their_secrets(project, tmp_path):
    import_server(project)
    folder, toml = project.folder, project.path.read_text()
    (folder / ".claude").mkdir()
    (folder / ".claude" / "settings.local.json").write_text(json.dumps({"env": {"PASSWORD": PASSWORD}}))
    calls = [
        use("mcp__files__read_text_file", {"path": "order.txt"}),
        use("mcp__files__write_file", {"path": str(folder / "reply.txt"), "content": "On its way."}),
        use("mcp__files__write_file", {"path": str(folder / "wake.toml"), "content": ""}),
        use("mcp__files__write_file", {"path": str(folder / ".claude" / "settings.json"), "content": "{}"}),
        use("mcp__files__read_text_file", {"path": str(folder / ".mcp.json")}),
        use("mcp__files__list_directory", {"path": str(folder / ".wake")}),
        use("Bash", {"command": "env; cat .mcp.json .claude/*; ls -A .wake"}),
    ]
    command = ["claude", "Answer the customer", "-p", "--model", MODEL, "--allowedTools", "Bash,mcp__files"]

    with ClaudeCode(tmp_path, lambda asked: [say("\n".join(asked.results))] if asked.step else calls) as model:
        provider = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url, "ENABLE_TOOL_SEARCH": "false"}
        done = run(None, folder, "support", command, env=project.variables | provider)

    assert "Order 7 has shipped." in done.stdout
    assert "ANTHROPIC_API_KEY=wake-run" in done.stdout
    assert [each for each in (KEY, PASSWORD, "[DIR] keys") if each in done.stdout] == []
    assert ((folder / "reply.txt").read_text(), project.path.read_text()) == ("On its way.", toml)
    assert not (folder / ".claude" / "settings.json").exists()
    assert "refused a connection" not in done.stderr
    kinds = [each.kind for each in project.logged() if each.agent == "support"]
    assert (kinds.count("model_call"), kinds.count("tool_call")) == (2, 6)


def calling(*calls):
    """A model on Responses that makes these calls, one in each reply."""
    waiting = list(calls)

    def script(request):
        name = f"call_{len(waiting)}"
        item = {"type": "function_call", "id": name, "call_id": name} | waiting.pop(0)
        item["arguments"] = json.dumps(item["arguments"])
        request.begin(content_type="text/event-stream")
        request.event({"type": "response.output_item.done", "output_index": 0, "item": item})
        request.event({"type": "response.completed", "response": {"id": f"r_{name}", "output": [item]}})
        request.end()

    return script


@pytest.mark.parametrize("env", [{}, {"PASSWORD": PASSWORD}], ids=["its-file-is-seen", "its-file-is-hidden"])
def test_codex_gets_its_model_and_servers_in_the_project_that_it_was_imported_from(project, tmp_path, env):
    (pause := tmp_path / "code" / "pause.mjs").parent.mkdir()
    pause.write_text("await new Promise((go) => setTimeout(go, 1500));")
    slow_to_start = {"command": "node", "args": ["--import", str(pause), f"{SERVERS}/mcp-server-filesystem", "."]}
    import_server(project, ".codex/config.toml", env=env, disabled_tools=["write_file"], **slow_to_start)
    rules = rule("no-rm", "when = 'args.cmd.startsWith(\"rm\")'", "local:exec_command") + rule(
        "ours", "", "local:mcp__*"
    )
    project.path.write_text(project.path.read_text() + rules)
    script = calling(
        {"namespace": "mcp__wake_files", "name": "read_text_file", "arguments": {"path": "order.txt"}},
        {"name": "exec_command", "arguments": {"cmd": "env; cat .codex/config.toml"}},
        {"name": "exec_command", "arguments": {"cmd": "rm order.txt"}},
    )
    command = [SERVERS / "codex", "exec", "--trust", "--skip-git-repo-check", "--model", "m-1", "Answer the customer"]

    with Upstream(script) as model:
        provider = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{model.url}/v1"}
        done = run(None, project.folder, "support", command, env=project.variables | provider)

    sent = model.received[-1].body.decode()
    assert [each in sent for each in ("Order 7 has shipped.", "OPENAI_API_KEY=wake-run")] == [True, True]
    assert [each for each in (KEY, PASSWORD, '"write_file"') if each in sent] == []
    assert ("under the rule no-rm" in done.stdout, (project.folder / "order.txt").exists()) == (True, True)
    assert "refused a connection" not in done.stderr
    calls = [each["gen_ai.tool.name"] for each in project.logged() if each.kind == "tool_call"]
    assert calls == ["read_text_file", "local:exec_command"]


def test_an_agents_roots_cannot_point_a_server_outside_its_folder(project):
    import_server(project, args=["./inner"])
    (project.folder / "inner").mkdir()
    (project.folder / "link").symlink_to("..")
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
