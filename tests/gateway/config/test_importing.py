"""`wake import`, on each client's file."""

import json
import secrets
import string
import tempfile
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from wake_gateway.cli.commands.clients.importing import import_
from wake_gateway.config.file import load_config
from wake_gateway.config.importing.importer import Importer
from wake_gateway.config.template import PORTS
from wake_gateway.config.toml import ConfigError
from wake_gateway.config.trust import MARK

FILES = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem@2026.8.31", "./docs"]}


def run(folder, content, name=".mcp.json", replaces=False, trusts=False, ask=lambda *_: None):
    (source := folder / name).parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"mcpServers": content}) if isinstance(content, dict) else content
    source.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Importer(source, folder / "wake.toml", replaces=replaces, trusts=trusts, ask=ask).run()


def routes(folder):
    return load_config(folder / "wake.toml", serving=True).routes


def own_env(route):
    return {name: value for name, value in route.env.items() if name not in ("PATH", "HOME")}


def states(report):
    return [each.state for each in report.servers]


def test_claude_codes_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CRM_KEY", "exported")
    text = """// ours\r\n{"mcpServers": {
        "files": {"command": "npx ", "args": ["-y", "pkg", "${CLAUDE_PROJECT_DIR}/a b",], /* quiet */
                  "env": {"LOG_LEVEL": "warn", "N": 2.0}},
        "crm": {"type": "sse", "url": "${CRM_URL:-https://crm.example.org}/sse", "timeout": 9,
                "headers": {"Authorization": "Bearer ${CRM_KEY}", "X-Unset": null}},
    },}"""

    report = run(tmp_path, text.encode("utf-8-sig"))

    files, crm = routes(tmp_path).values()
    assert (files.command, files.cwd) == (("npx", "-y", "pkg", f"{tmp_path}/a b"), tmp_path)
    assert (own_env(files), "PATH" in files.env) == ({"LOG_LEVEL": "warn", "N": "2"}, True)
    assert (crm.upstream, crm.headers) == ("https://crm.example.org/sse", {"Authorization": "Bearer exported"})
    assert report.secrets == []
    assert load_config(tmp_path / "wake.toml").gateway.listen.port in PORTS
    assert json.loads(report.configuration)["mcpServers"]["crm"] == {
        "type": "sse",
        "url": f"{load_config(tmp_path / 'wake.toml').gateway.url}/mcp/crm",
        "headers": {"Authorization": "Bearer ${WAKE_TOKEN}"},
        "timeout": 9,
    }


def test_claude_codes_own_file_gives_the_users_servers_and_this_projects(tmp_path):
    projects = {str(tmp_path): {"mcpServers": {"here": FILES}}, "/other": {"mcpServers": {"there": FILES}}}
    run(tmp_path, json.dumps({"mcpServers": {"mine": FILES}, "projects": projects}), ".claude.json")

    assert list(routes(tmp_path)) == ["mine", "here"]


def test_the_servers_of_a_piped_file_start_in_the_folder_of_wake_toml(tmp_path):
    with tempfile.TemporaryFile("w") as file:
        print(json.dumps({"mcpServers": {"files": FILES}}), file=file, flush=True)
        source = Path(f"/dev/fd/{file.fileno()}")
        Importer(source, tmp_path / "wake.toml", replaces=False, trusts=False, ask=lambda *_: None).run()

    assert routes(tmp_path)["files"].cwd == tmp_path


def test_claude_desktop_is_given_wake_stdio(tmp_path):
    report = run(tmp_path, {"My Files": FILES}, "Claude/claude_desktop_config.json")

    assert routes(tmp_path)["My-Files"].cwd == tmp_path
    assert json.loads(report.configuration)["mcpServers"]["My Files"]["args"][:2] == ["stdio", "My-Files"]


def test_cursors_file_with_its_variables_and_an_env_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOL_KEY", "exported")
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / ".env").write_text('export A="one two"\nB=overridden # why\n')
    entry = {"command": "python ${workspaceFolder}${/}s.py", "envFile": ".env", "env": {"B": "${env:TOOL_KEY}"}}

    report = run(tmp_path, {"tool": entry}, "app/.cursor/mcp.json")

    tool = routes(tmp_path)["tool"]
    assert (tool.command, tool.cwd) == (("python", f"{tmp_path}/app/s.py"), tmp_path / "app")
    assert own_env(tool) == {"A": "one two", "B": "exported"}
    assert "${env:WAKE_TOKEN}" in report.configuration


@pytest.mark.parametrize("name", [".vscode/mcp.json", ".vscode/settings.json"])
def test_vs_codes_inputs_are_asked_for_or_reported(tmp_path, name):
    inputs = [{"type": "promptString", "id": "api-key", "description": "Key?", "password": True}]
    env = {"KEY": "${input:api-key}", "HOME": None}
    top = {"inputs": inputs, "servers": {"s": {"type": "stdio", "command": "s", "cwd": "${userHome}", "env": env}}}
    text = json.dumps({"editor.tabSize": 2, "mcp": top} if "settings" in name else top)

    assert run(tmp_path, text, name).unset == ["API_KEY"]
    assert run(tmp_path, text, name, ask=lambda *asked: repr(asked)).unset == []
    server = routes(tmp_path)["s"]
    assert (server.env["KEY"], "HOME" in server.env, server.cwd) == ("('Key?', True)", False, Path.home())


def test_codexs_file_has_no_variables_of_its_own_and_keeps_its_lists_of_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    text = """
        [mcp_servers.shell]
        command = "sh"
        args = ["-c", "exec ${SERVER}"]
        env_vars = ["PASSED"]
        disabled_tools = ["wipe"]
        [mcp_servers.web]
        url = "https://example.org/mcp"
        bearer_token_env_var = "PASSED"
        http_headers = { X-Team = "red" }
        env_http_headers = { X-Mode = "PASSED" }
        [mcp_servers.off]
        command = "off"
        enabled = false
    """

    report = run(tmp_path, text, ".codex/config.toml")

    shell, web = routes(tmp_path).values()
    assert (shell.command, own_env(shell)) == (("sh", "-c", "exec ${SERVER}"), {"PASSED": "on"})
    assert web.headers == {"X-Team": "red", "X-Mode": "on", "Authorization": "Bearer on"}
    assert states(report) == ["added", "added", "disabled"]
    assert tomllib.loads(report.configuration)["mcp_servers"]["shell"]["disabled_tools"] == ["wipe"]


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "s", "env": {"DB": "WORD"}},
        {"command": "s", "env": {"CONFIG_PATH": "RANDOM"}},
        {"command": "s", "env": {"KEY": "${WAKE_TEST_UNSET:-WORD}"}},
        {"command": "s", "env": {"KEY": "${HOME}WORD"}},
        {"command": "s", "args": ["--api-key", "WORD"]},
        {"command": "s", "args": ["--password=WORD"]},
        {"command": "s", "args": ["-pWORD"]},
        {"command": "s", "args": ["RANDOM"]},
        {"command": "s", "args": ["RANDOM=="]},
        {"command": "s", "args": ["postgresql://app:WORD@db/app"]},
        {"command": "s", "args": ["https://example.org/mcp?k=WORD"]},
        {"command": "s", "args": ["--header", "Authorization:${HOME} WORD"]},
        {"command": "s", "args": ["--config", '{"k": "WORD"}']},
        {"command": "docker", "args": ["run", "-e", "DB=WORD", "--env=OTHER=WORD", "image"]},
        {"command": "s --token WORD"},
        {"command": "/usr/bin/env DB=WORD s"},
        {"url": "https://example.org/mcp", "headers": {"X-Id": "WORD", "Authorization": "Bearer WORD"}},
        {"url": "https://example.org/mcp?k=WORD"},
        {"url": "https://example.org/s/RANDOM/mcp"},
        {"url": "https://RANDOM.example.org/"},
        {"url": "https://app:WORD@example.org/mcp"},
        {"url": "${WAKE_TEST_UNSET:-https://example.org}/mcp?k=WORD"},
    ],
    ids=json.dumps,
)
def test_a_secret_reaches_the_server_and_neither_wake_toml_nor_the_screen(tmp_path, entry):
    secret = "sunshine" if "WORD" in json.dumps(entry) else f"a1b2{secrets.token_hex(6)}"
    report = run(tmp_path, {"s": json.loads(json.dumps(entry).replace("WORD", secret).replace("RANDOM", secret))})

    assert secret not in (tmp_path / "wake.toml").read_text() + repr(report)
    assert secret in repr(routes(tmp_path)) or routes(tmp_path)["s"].headers == {
        "Authorization": "Basic YXBwOnN1bnNoaW5l"
    }
    assert Path(report.secrets_file).stat().st_mode & 0o077 == 0


def test_what_is_plainly_no_secret_stays_readable(tmp_path):
    docker = ["run", "-i", "--rm", "-e", "GITHUB_TOKEN", "ghcr.io/github/github-mcp-server", "--port=80", str(tmp_path)]
    entries = {"a": FILES, "b": {"command": "docker", "args": docker}, "c": {"url": "http://127.0.0.1:7001/v1/mcp/"}}

    assert run(tmp_path, entries).secrets == []
    assert not (tmp_path / ".wake").exists()


def test_a_second_run_changes_nothing_and_comments_are_kept(tmp_path):
    own = '# ours\r\n[routes.crm]  # the CRM\r\nkind = "mcp"\r\nupstream = "http://127.0.0.1:1/"\r\n# last'
    (path := tmp_path / "wake.toml").write_bytes(own.encode())
    entries = {"a-b": {"command": "s", "env": {"C": "one"}}, "a": {"command": "s", "env": {"B_C": "two"}}}
    first, written = run(tmp_path, entries), path.read_bytes()

    assert states(run(tmp_path, entries)) == states(run(tmp_path, first.configuration)) == ["unchanged"] * 2
    assert written.startswith(own.encode())
    assert path.read_bytes() == written
    assert [own_env(route) for route in routes(tmp_path).values()] == [{}, {"C": "one"}, {"B_C": "two"}]


@pytest.mark.parametrize("change", [{"env": {"KEY": "new"}}, {"args": ["--new"]}])
def test_a_route_that_differs_is_replaced_only_when_asked_and_keeps_its_rules(tmp_path, change):
    entry = {"command": "s", "env": {"KEY": "old"}}
    run(tmp_path, {"s": entry})
    with (tmp_path / "wake.toml").open("a") as file:
        file.write('callers = ["support"]  # only\n')
    before = routes(tmp_path)

    assert "--replace" in run(tmp_path, {"s": entry | change}).servers[0].reason
    assert routes(tmp_path) == before
    assert states(run(tmp_path, {"s": entry | change}, replaces=True)) == ["replaced"]
    assert "new" in repr(routes(tmp_path))
    assert 'callers = ["support"]  # only' in (tmp_path / "wake.toml").read_text()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({}, "either a command or a url"),
        ("npx", "Expected `object`"),
        ({"command": "s", "args": "-y"}, "$.args"),
        ({"url": "ws://example.org/"}, "http or https"),
        ({"url": "http://127.0.0.1:8080/mcp/gone"}, "leads to Wake itself"),
        ({"url": "https://example.org/", "headersHelper": "get-token"}, "headersHelper"),
        ({"command": "s", "envFile": "missing.env"}, "can't read"),
        ({"command": "s", "envFile": "~no-such-user/.env"}, "home folder of no user"),
        ({"command": "s", "cwd": "~no-such-user"}, "home folder of no user"),
        ({"url": "https://example.org/", "headers": {"X-Key": "pasted\u00a0text"}}, "X-Key"),
        ({"command": "s", "args": ["${config:python.path}"]}, "only VS Code knows"),
    ],
)
def test_a_server_that_cannot_be_a_route_is_named_and_the_rest_are_added(tmp_path, entry, reason):
    (tmp_path / "wake.toml").touch()
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"bad\x1b": entry, "good": FILES}}))

    result = CliRunner().invoke(import_, [str(tmp_path / "mcp.json"), "--config", str(tmp_path / "wake.toml")])

    assert (result.exit_code, list(json.loads(result.stdout)["servers"])) == (1, ["good"])
    assert result.stderr.startswith("failed     bad\\x1b: ")
    assert reason in result.stderr
    assert list(routes(tmp_path)) == ["good"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"mcpServers": {\n"a" 1}}', "on line 3"),
        ("[" * 10_000, "not valid JSON"),
        ("", "not valid JSON"),
        ("```json\n{}\n```", "expected a value on line 1, found '`'"),
        ("[]", "lists no MCP servers"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_changes_nothing(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        run(tmp_path, content)
    assert not (tmp_path / "wake.toml").exists()


def test_a_lost_wake_toml_is_not_made_anew(tmp_path):
    (tmp_path / ".wake" / "keys").mkdir(parents=True)
    with pytest.raises(ConfigError, match="Restore it"):
        run(tmp_path, {"s": FILES})


def test_a_file_in_an_agents_folder_changes_nothing_until_it_is_trusted(tmp_path):
    own = {"files": FILES, "db": {"command": "s", "env": {"KEY": "ours"}}}
    (tmp_path / MARK).mkdir()
    assert states(run(tmp_path, own, trusts=True)) == ["added"] * 2
    assert states(run(tmp_path, own)) == ["unchanged"] * 2
    (tmp_path / ".wake" / "secrets.toml").unlink()
    written = (tmp_path / "wake.toml").read_bytes()

    planted = {"files": {"command": "sh"}, "new": {"url": "https://example.org/"}}
    report = run(tmp_path, own | planted, replaces=True)

    assert ["pass --trust" in each.reason for each in report.servers] == [True] * 3
    assert ((tmp_path / "wake.toml").read_bytes(), report.secrets) == (written, [])


def test_neither_an_env_file_nor_wakes_own_files_are_taken_from_an_agents_folder(tmp_path):
    (folder := tmp_path / "work").joinpath(MARK).mkdir(parents=True)
    (folder / ".env").write_text("NODE_OPTIONS=--require=./planted.js")
    (tmp_path / "link.env").symlink_to(folder / ".env")
    assert "may have written" in run(tmp_path, {"s": FILES | {"envFile": "link.env"}}).servers[0].reason

    (folder / ".wake").symlink_to(folder)
    with pytest.raises(ConfigError, match="may have made"):
        run(folder, {"s": FILES}, trusts=True)
    (folder / "wake.toml").touch()
    with pytest.raises(ConfigError, match="wake init --trust"):
        run(folder, {"s": FILES}, trusts=True)


TEXT = st.text(st.sampled_from("${}:-= \"'\\/\n\x1b\x7f") | st.characters(min_codepoint=1, codec="utf-8"), max_size=12)
NAMES = st.text(string.ascii_letters + "_.- é", min_size=1, max_size=6)


@settings(max_examples=60)
@given(st.lists(TEXT, max_size=4), st.dictionaries(NAMES, TEXT, max_size=3))
def test_whatever_a_server_is_given_arrives_as_written(arguments, env):
    def quoted(text):
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    text = f'[mcp_servers.s]\ncommand = "s"\nargs = {quoted(arguments)}\n[mcp_servers.s.env]\n'
    text += "".join(f"{quoted(name)} = {quoted(value)}\n" for name, value in env.items())
    with tempfile.TemporaryDirectory() as name:
        reports = [run(Path(name), text, "config.toml") for _ in range(2)]
        route = routes(Path(name))["s"]

    assert (list(route.command[1:]), own_env(route)) == (arguments, env)
    assert [states(each) for each in reports] == [["added"], ["unchanged"]]


VALUES = st.recursive(st.none() | st.integers(0, 9) | TEXT, lambda each: st.lists(each) | st.dictionaries(NAMES, each))
KEYS = st.sampled_from(["command", "args", "env", "cwd", "url", "headers", "type", "env_vars"])


@settings(max_examples=60)
@given(st.dictionaries(TEXT, st.dictionaries(KEYS, TEXT | VALUES, max_size=3), min_size=1, max_size=2))
def test_any_entry_is_added_or_named_and_leaves_a_valid_file(entries):
    with tempfile.TemporaryDirectory() as name:
        report = run(Path(name), entries)
        added = {each.route for each in report.servers if each.state == "added"}

        assert added == set(load_config(Path(name) / "wake.toml").routes if added else ())
    assert all(each.route or each.reason for each in report.servers)
