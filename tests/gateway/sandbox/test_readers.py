"""What a sandbox is built from, on made-up input: links, servers' command lines, roots and Codex's entries."""

import json
import os
import random
import tomllib
from pathlib import Path

import pytest
import tomlkit

from wake_collector.errors import WakeError
from wake_gateway.config.file import config_from, load_config
from wake_gateway.config.toml import ConfigError
from wake_gateway.config.trust import trust
from wake_gateway.protocols.jsonrpc import read_server_messages
from wake_gateway.sandbox import clients
from wake_gateway.sandbox.files import policy, server_code
from wake_gateway.sandbox.files.marks import marked
from wake_gateway.sandbox.files.view import View, follow
from wake_gateway.sandbox.link import RouteInfo
from wake_gateway.sandbox.roots import RootLimit
from wake_gateway.transport.stdio.conversation import START_SECONDS


def test_links_are_followed_as_the_kernel_follows_them(tmp_path):
    chance, found = random.Random(1), 0
    (tmp_path / "a" / "a" / "a").mkdir(parents=True)

    def path():
        return "/".join(chance.choices(["a", "a", "b", "c", "..", "."], k=chance.randint(1, 4)))

    for folder in (tmp_path, tmp_path / "a", tmp_path / "a" / "a"):
        (folder / "b").symlink_to(chance.choice(["a", "..", tmp_path / "a"]))
        (folder / "c").symlink_to(path())
    for each in filter(Path.exists, (tmp_path / path() for _ in range(500))):
        real, links = follow(each)
        assert (real, all(map(Path.is_symlink, links))) == (Path(os.path.realpath(each)), True)
        found += bool(links)
    assert found > 50
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(WakeError, match="too many links"):
        follow(tmp_path / "loop")


def guards_of(folder, command):
    config = config_from({"routes": {"own": {"kind": "mcp", "command": command}}}, folder / "wake.toml")
    return list(server_code.guards_of("own", config.routes["own"], config))


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        (["python3", "tools/server.py", "."], False),
        (["sh", "-c", "exec python3 ./tools/server.py --root=."], False),
        (["./tools/server.py"], False),
        (["python3", "server.py"], True),
        (["python3", "missing/server.py"], True),
        (["uv", "run", "--directory", "./tools", "serve"], True),
        (["npx", "."], True),
    ],
)
def test_a_servers_code_is_read_only_or_the_run_is_refused(tmp_path, command, is_refused):
    (tmp_path / "tools").mkdir()
    for name in ("server.py", "tools/server.py"):
        (tmp_path / name).touch()
    (view := View()).open(tmp_path, "write")

    if is_refused:
        with pytest.raises(WakeError, match="the stdio server own"):
            view.guard(guards_of(tmp_path, command))
    else:
        view.guard(guards_of(tmp_path, command))
        assert (view.access(tmp_path / "tools" / "json.py"), view.access(tmp_path / "notes")) == ("read", "write")


def test_a_script_is_guarded_among_any_other_arguments(tmp_path):
    chance = random.Random(2)
    pieces = ["-", "=", ".", "..", "/", " ", "'", "@", "é", "run", "cd", ".py", ".json", "conf", "--from", "x" * 300]
    for _ in range(300):
        words = ["".join(chance.choices(pieces, k=chance.randint(0, 4))) for _ in range(chance.randint(0, 4))]
        words.insert(chance.randint(0, len(words)), "tools/server.py")

        assert str(tmp_path / "tools") in [each.path for each in guards_of(tmp_path, ["python3", *words])]
        assert str(tmp_path / "tools/server.py") in [server_code.whole(each, tmp_path) for each in words]


def test_a_server_is_given_no_root_but_the_agents_folder():
    chance, limit, kept = random.Random(3), RootLimit(["/srv/my app"]), 0
    folders, ends = (
        ["/srv/my app", "/srv/my%20app", "/srv", "", "host/srv/my app"],
        ["", "/", "/..", "/x", "%2F..", "2"],
    )
    for _ in range(500):
        uris = [f"file://{chance.choice(folders)}{chance.choice(ends)}" for _ in range(3)]
        roots = [chance.choice([{"uri": uri}, {"uri": uri, "URI": "file:///"}, {"uri": [uri]}, uri]) for uri in uris]
        answer = {chance.choice(["roots", "Roots", "root\u017f"]): chance.choice([roots, roots, roots[0]])}
        call = {"method": "tools/call", "params": {"name": "t", "inputResponses": {"r": answer}}}
        [sent] = read_server_messages(json.dumps({"id": 1} | chance.choice([call, {"result": answer}])).encode())

        limited = limit(sent)

        text = bytes(limited.params if sent.method else limited.result).decode()
        assert text.count("file:") == text.count('{"uri":"file:///srv/my%20app"}')
        kept += text.count("file:")
    assert kept > 10


def test_codex_gets_each_route_whatever_the_projects_file_says(tmp_path, monkeypatch):
    chance, values = random.Random(4), ["x", 1, [], ["a", 2], {"a": "b"}, ['"\n']]
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / ".codex" / "config.toml").parent.mkdir()
    for _ in range(100):
        entry = {key: chance.choice(values) for key in chance.sample(["command", "url", "enabled_tools"], 2)}
        text = tomlkit.dumps({"mcp_servers": chance.choice([{"crm": entry}, {"crm": "x"}, "x"])})
        path.write_text(chance.choice([text, text, text[:-3]]))

        line = clients.configured(["codex"], "http://wake", [RouteInfo("crm", "mcp")], is_confined=True)

        servers = tomllib.loads("\n".join(line[2::2]))["mcp_servers"].values()
        assert [each["url"] for each in servers if each.get("enabled", True)] == ["http://wake/mcp/crm"]
        assert not [each for each in servers if {"url", "command"} <= each.keys()]


def test_codex_waits_for_a_route_as_long_as_the_project_says_or_else_as_the_gateway_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / ".codex" / "config.toml").parent.mkdir()
    path.write_text('[mcp_servers.slow]\ncommand = "npx"\nstartup_timeout_sec = 200\ntool_timeout_sec = 900.5')

    line = clients.configured(["codex"], "", [RouteInfo("slow", "mcp"), RouteInfo("crm", "mcp")], is_confined=True)

    servers = tomllib.loads("\n".join(line[2::2]))["mcp_servers"]
    assert (servers["wake_slow"]["startup_timeout_sec"], servers["wake_slow"]["tool_timeout_sec"]) == (200, 900.5)
    assert servers["crm"]["startup_timeout_sec"] >= START_SECONDS


def test_a_file_that_vanishes_from_a_listing_leaves_the_other_private_ones_hidden(tmp_path):
    for name in "abcd":
        (tmp_path / name).touch(0o600)
    found = policy._private_files(tmp_path)
    first, second, *others = (Path(each) for each in os.scandir(tmp_path))

    assert next(found) == first
    second.unlink()

    assert list(found) == others


def test_a_second_run_does_not_trust_what_the_first_ones_agent_has_just_written(tmp_path):
    (path := tmp_path / "sub" / "wake.toml").parent.mkdir()
    with marked(tmp_path, tmp_path.parent / "wake.toml"):
        path.write_text("")
        trust(path, b"")
        path.write_text("[agents.planted]")

        with marked(tmp_path, path), pytest.raises(ConfigError, match="may have written"):
            load_config(path)
