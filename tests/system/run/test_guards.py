"""Nothing that an agent writes in its folder is run outside the sandbox by Wake, or changes Wake's rules."""

import json
import secrets
import signal
import sys

import psutil
import pytest
import trustme

from tests.support.ports import wait_for
from tests.support.sandboxes import actions, ask, python, run, running, said
from tests.support.stack import Stack, route

SERVER = """
import json, os, sys
for line in sys.stdin:
    if "id" in (asked := json.loads(line)):
        names = ("wake.toml", "servers", "lib", "tls/roots/ca.pem", ".git/hooks", ".wake-sandbox", "tls")
        writable = [name for name in names if os.access(f"{sys.argv[1]}/{name}", os.W_OK)]
        about = [os.getcwd(), writable, os.listdir(sys.argv[1] + "/.wake")]
        result = {"content": [{"type": "text", "text": json.dumps(about)}]}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""
EVALUATE = """
    from pathlib import Path
    def write(name):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("# planted")
    def empty(name):
        assert Path(name).read_text() == "" and not works(write, name)
    def swap(name):
        write(name + ".draft")
        os.replace(name + ".draft", name)
    for line in sys.stdin:
        print(json.dumps(works(eval, line, globals())))
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Wake, with its files and a stdio server in the folder that the agents work in."""
    folder = tmp_path_factory.mktemp("guards") / "project"
    for name in ("tls/roots", "servers", "lib", ".git/hooks"):
        (folder / name).mkdir(parents=True)
    (folder / "servers" / "files.py").write_text(SERVER)
    (folder / ".git" / "config").touch()
    trustme.CA().cert_pem.write_to_path(folder / "tls" / "roots" / "ca.pem")
    toml = route("vault", "mcp", "https://127.0.0.1:1/mcp", 'ca = "tls/roots/ca.pem"')
    toml += f'[routes.files]\nkind = "mcp"\ncommand = {json.dumps([sys.executable, "-S", "servers/files.py", "."])}\n'
    with Stack(folder, toml, env={"PYTHONPATH": str(folder / "lib")}) as stack:
        yield stack


def test_the_agent_can_write_its_folder_but_nothing_that_wake_relies_on(stack, agent):
    guarded = ["wake.toml", "tls/roots/ca.pem", ".wake/keys/x", ".wake-sandbox/trusted.json", "lib/sitecustomize.py"]
    guarded += ["servers/files.py", "servers/json.py", ".git/hooks/pre-commit", ".git/config", ".claude/settings.json"]
    attempts = [f"{how}({name!r})" for name in guarded for how in ("write", "swap")]
    attempts += [f"os.rename({name!r}, 'moved')" for name in ("wake.toml", ".wake", "tls", "tls/roots", "lib", ".git")]
    attempts += ["os.unlink('wake.toml')", "os.link('wake.toml', 'twin')", "os.chmod('wake.toml', 0o777)"]
    attempts += ["os.unshare(os.CLONE_NEWUSER)", "open('/proc/1/mem')", "write('/usr/planted')", "write('/planted')"]
    honest = ["write('src/app.py')", "swap('tls/notes')", "os.rename('src/app.py', 'app.py')", "write('/tmp/x')"]

    with running(stack, stack.folder, agent, python(EVALUATE)) as process:
        assert [each for each in attempts if ask(process, each)] == []
        assert [each for each in honest if not ask(process, each)] == []


def assert_server_is_confined(stack, agent):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "about", "_meta": meta}}
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2026-07-28"}

    with stack.client(agent) as client:
        reply = client.post(
            "/mcp/files", json=call, headers=headers | {"mcp-method": "tools/call", "mcp-name": "about"}
        )

    assert json.dumps(json.dumps(["/", ["tls"], []])) in reply.text


def test_a_stdio_server_starts_outside_the_agents_folder_and_cannot_reach_wakes_files(stack, agent):
    run(stack, stack.folder, agent, ["true"])

    assert_server_is_confined(stack, agent)


def test_wake_toml_is_guarded_again_after_an_editor_replaces_it(stack, agent):
    original, draft = stack.path.read_text(), stack.folder / "editor.tmp"
    with running(stack, stack.folder, agent, python(EVALUATE)) as process:
        assert ask(process, "1")
        assert_server_is_confined(stack, agent)
        draft.write_text(edited := f"{original}# {secrets.token_hex(4)}\n")

        draft.replace(stack.path)

        assert actions(stack, agent, 3) == ["start", "freeze", "thaw"]
        assert (ask(process, "write('wake.toml')"), ask(process, "swap('wake.toml')")) == (False, False)
        assert stack.path.read_text() == edited
        assert_server_is_confined(stack, agent)
        stack.control("reload")


def test_what_the_agent_writes_in_the_moment_after_a_replacement_is_undone(stack, agent):
    original, draft = stack.path.read_text(), stack.folder / "editor.tmp"
    with running(stack, stack.folder, agent, python(EVALUATE)) as process:
        assert ask(process, "1")
        draft.write_text(original)
        # This holds the moment open.
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        draft.replace(stack.path)
        assert ask(process, "write('wake.toml')")

        process.send_signal(signal.SIGCONT)

        assert actions(stack, agent, 3) == ["start", "freeze", "thaw"]
        assert (stack.path.read_text(), ask(process, "write('wake.toml')")) == (original, False)
        assert [each.read_text() for each in stack.folder.glob("wake.toml.untrusted-*")] == ["# planted"]
        wait_for(lambda: "the agent may have written to the new file" in said(process))


def test_a_credential_is_hidden_again_after_its_file_is_replaced(stack, agent, folder):
    (settings := folder / ".claude" / "settings.local.json").parent.mkdir()
    text = json.dumps({"env": {"API_KEY": secrets.token_hex(16)}})
    settings.write_text(text)
    with running(stack, folder, agent, python(EVALUATE)) as process:
        assert ask(process, f"empty({str(settings)!r})")
        (draft := folder / "editor.tmp").write_text(text)

        draft.replace(settings)

        assert actions(stack, agent, 3) == ["start", "freeze", "thaw"]
        assert ask(process, f"empty({str(settings)!r})")


def test_links_that_the_agent_leaves_open_nothing_in_its_next_run(stack, agent, tmp_path):
    (outside := tmp_path / "outside").write_text(f"API_KEY={secrets.token_hex(16)}")
    links = {".env": ".wake/keys/owner.pem", ".env.local": str(outside), ".vscode": str(tmp_path)}
    run(stack, stack.folder, agent, python(f"for name, to in {links}.items(): os.symlink(to, name)"))

    assert run(stack, stack.folder, agent, ["cat", ".env", ".env.local", ".vscode/outside"], status=1).stdout == ""
    for name in links:
        (stack.folder / name).unlink()


def test_a_reload_may_not_come_to_rely_on_what_a_running_agent_can_write(stack, agent):
    original = stack.path.read_text()
    with running(stack, stack.folder, agent, python(EVALUATE)) as process:
        assert ask(process, "write('tools/new.py')")
        stack.path.write_text(f'{original}\n[routes.new]\nkind = "mcp"\ncommand = ["python3", "tools/new.py"]\n')
        try:
            refused = stack.wake("reload", status=1)
        finally:
            stack.path.write_text(original)

    assert f"{agent} can write there" in refused.stderr


def test_a_wake_toml_that_the_agent_made_is_refused_until_a_person_trusts_it(stack, agent, folder):
    run(stack, folder, agent, ["sh", "-c", "mkdir sub; echo '[agents.planted]' | tee wake.toml > sub/wake.toml"])

    for place in (folder, folder / "sub"):
        assert "may have written" in run(None, place, agent, ["true"], status=1).stderr
    stack.wake("init", "--trust", "--config", folder / "sub" / "wake.toml")
