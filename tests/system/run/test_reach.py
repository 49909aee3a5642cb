"""What an agent under `wake run` can reach, and what it can't. Every target here is one that the test opened."""

import json
import os
import re
import secrets
import socket
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from tests.support.ports import is_listening, wait_for
from tests.support.sandboxes import actions, ask, environment, python, result, run, running, said, state_of
from tests.support.stack import ADDON, ROOT, Stack, route
from tests.support.upstream import Upstream, echo, tool_call
from tests.transport.test_forward_proxy import PUBLIC, STAND_IN

KEY = f"key-{secrets.token_hex(12)}"
POST = """
import http.client, ssl, urllib.parse
def port(variable):
    return urllib.parse.urlsplit(os.environ[variable]).port
def post(connection, target, body, **headers):
    connection.request("POST", target, json.dumps(body), {"content-type": "application/json"} | headers)
    reply = connection.getresponse()
    return [reply.status, reply.read().decode()]
def to(variable):
    return http.client.HTTPConnection("127.0.0.1", port(variable))
"""


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Upstream(tls=context) as server:
        server.ca = tmp_path_factory.mktemp("ca") / "ca.pem"
        authority.cert_pem.write_to_path(server.ca)
        yield server


@pytest.fixture(scope="module")
def stack(tmp_path_factory, shared_upstream, secure):
    toml = "[collector]\nauthenticate = true\n[agents.fleet]\n" + route("crm", "mcp", f"{shared_upstream.url}/mcp")
    toml += route("vault", "mcp", f"{secure.url}/mcp", f'ca = "{secure.ca}"')
    toml += route("gpt", "model", f"{shared_upstream.url}/v1", 'headers = { authorization = "Bearer ${THE_KEY}" }')
    top = tmp_path_factory.mktemp("reach")
    (addon := top / "addon" / "stand_in.py").parent.mkdir()
    addon.write_text(ADDON.read_text() + STAND_IN)
    with Stack(top / "wake", toml, addon=addon, env={"THE_KEY": KEY}) as stack:
        yield stack


def test_nothing_outside_is_in_reach_and_no_credential_is_inside(stack, upstream, agent, tmp_path):
    home = stack.folder.with_name("wake-home")
    (home / ".aws").mkdir(parents=True)
    (home / ".aws" / "credentials").write_text(KEY)
    (stack.folder / ".mcp.json").write_text(json.dumps({"env": {"API_KEY": KEY}}))
    with ExitStack() as opened:
        resolver = opened.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        resolver.bind(("127.0.0.1", 0))
        names = [str(tmp_path / "outside.sock"), str(stack.folder / "inside.sock"), f"\0{secrets.token_hex(8)}"]
        for name in names:
            listener = opened.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(name)
            listener.listen()
        script = """
            tcp, udp, names, home = json.load(sys.stdin)
            query = socket.socket(type=socket.SOCK_DGRAM)
            works(query.sendto, b"query", ("127.0.0.1", udp))
            texts = []
            for top in (".", home, os.environ["HOME"], "/run", "/tmp/.", "/proc/1", "/proc/self"):
                for folder, _, files in os.walk(top) if top != "/tmp/." else [("/tmp", 0, os.listdir("/tmp"))]:
                    for name in files if "/proc" not in folder else {"environ", "cmdline"} & set(files):
                        works(lambda: texts.append(open(f"{folder}/{name}", errors="replace").read()))
            own = socket.create_server("/tmp/own.sock", family=socket.AF_UNIX)
            print(json.dumps({
                "ports": [works(socket.create_connection, ("127.0.0.1", each)) for each in tcp],
                "sockets": [works(socket.socket(socket.AF_UNIX).connect, each) for each in [*names, "/tmp/own.sock"]],
                "interfaces": [name for _, name in socket.if_nameindex() if name.startswith(("lo", "e", "w"))],
                "data": os.listdir(".wake"),
                "texts": texts + [str(os.environ)],
            }))
        """
        ports = [upstream.port, stack.ports["control"]]
        given = json.dumps([ports, resolver.getsockname()[1], names, str(home)])
        env = {"THE_KEY": KEY, "OPENAI_API_KEY": KEY, "ODDLY_NAMED": KEY, "WAKE_TOKEN": stack.token(agent)}
        connections = upstream.connections

        seen = result(stack, stack.folder, agent, python(script), "--read", home, env=env, input=given)

        with pytest.raises(BlockingIOError):
            resolver.recv(100, socket.MSG_DONTWAIT)
    assert (seen["ports"], seen["sockets"]) == ([False, False], [False, False, False, True])
    assert (seen["interfaces"], seen["data"], upstream.connections) == (["lo"], [], connections)
    text = "\n".join(seen["texts"])
    assert "${THE_KEY}" in text
    assert "BEGIN CERTIFICATE" in text
    # A certificate's base64 may hold the start of a JWT by chance, but never a dot.
    assert not re.findall(rf"{KEY}|PRIVATE KEY|eyJ[\w-]+\.eyJ", text)


def test_each_request_gets_the_credential_on_routes_the_proxy_and_tunnels(stack, upstream, secure, agent, folder):
    upstream.script = lambda request: request.reply({"choices": []}) if "/v1" in request.target else echo(request)
    script = """
call, plain, secure, stolen = json.load(sys.stdin)
routes = to("WAKE_URL")
tunnel = http.client.HTTPSConnection("127.0.0.1", port("HTTPS_PROXY"))
tunnel.set_tunnel("127.0.0.1", secure, {"proxy-authorization": stolen})
chat = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"]).path + "/chat/completions"
print(json.dumps([
    post(routes, "/mcp/crm", call, authorization="Bearer " + os.environ["WAKE_TOKEN"]),
    post(routes, "/mcp/crm", call, **{"authorization": stolen, "proxy-authorization": stolen}),
    post(to("HTTP_PROXY"), plain + "/mcp", call),
    post(tunnel, "/mcp", call),
    post(tunnel, "/mcp", call),
    post(routes, chat, {"model": "m", "messages": []}, authorization="Bearer " + os.environ["OPENAI_API_KEY"]),
    *(post(to("HTTP_PROXY"), "http://docs.wake.invalid:81/", {}) for _ in range(2)),
    post(to("WAKE_ENDPOINT"), "/v1/erase", {}),
]))
"""
    given = json.dumps([tool_call(), upstream.url, secure.port, f"Bearer {stack.token('fleet/other')}"])

    done = run(stack, folder, agent, python(POST + script), "--for", "alice", input=given)

    assert [status for status, _ in json.loads(done.stdout)] == [200] * 6 + [403, 403, 404]
    calls = stack.events("tool_call", agent=agent, count=5)
    assert {each["wake.token.subject"] for each in calls} == {"alice"}
    sent = [each.headers.get("authorization") for each in upstream.received + secure.received]
    assert sent == [None, None, None, f"Bearer {KEY}", None, None]
    assert done.stderr.count('allow_hosts = ["docs.wake.invalid:81"]') == 1
    assert actions(stack, agent, 2) == ["start", "stop"]


def test_the_line_that_is_shown_for_a_refused_host_allows_it(stack, agent, folder):
    script = POST + "for line in sys.stdin: print(post(to('HTTP_PROXY'), line.strip(), {})[0])"
    toml = stack.path.read_text()
    site = Upstream(lambda request: request.reply({}), host=PUBLIC)
    with site, running(stack, folder, agent, python(script)) as process:
        url = f"http://docs.web.test:{site.port}/"
        # No line would allow the first, and the others' would allow more than one host.
        for each in (f"{site.url}/", "http://*/", "http://*.web.test/", url):
            assert ask(process, each) in (400, 403)
        wait_for(lambda: "docs.web.test" in said(process))
        assert ("which only a route" in said(process), said(process).count("allow_hosts")) == (True, 1)
        stack.path.write_text(toml.replace("[gateway]", f"[gateway]\n{said(process).splitlines()[-1]}"))
        try:
            stack.control("reload")
            assert ask(process, url) == 200
        finally:
            stack.path.write_text(toml)
            stack.control("reload")


def test_git_commits_as_the_operator_and_passes_over_hidden_files(stack, agent, folder):
    subprocess.run(["git", "init", "-q", folder], check=True)
    Path(environment(folder)["HOME"], ".gitconfig").write_text('[user]\nname = "Zoë \\"Z\\" K"\nemail = z@example.org')
    (folder / ".mcp.json").write_text("{}")
    subprocess.run("git add -A && git commit -qm First", shell=True, cwd=folder, env=environment(folder), check=True)
    for name, text in {".env": f"A={KEY}", ".mcp.json": f'"{KEY}"', ".env.test": "DEBUG=1", "app.py": ""}.items():
        (folder / name).write_text(text)
    script = "cat .env .mcp.json .env.test; echo; git add -A && git commit -qm One"
    script += "&& git show --format='%an %ae' --name-only"
    env = {"OPENAI_API_KEY": KEY}

    done = run(stack, folder, agent, ["sh", "-c", script], env=env)

    assert done.stdout.split("\n") == ["DEBUG=1", 'Zoë "Z" K z@example.org', "", ".env.test", "app.py", ""]
    assert "hid .env from the agent" in done.stderr
    outside = subprocess.check_output(["git", "status", "--porcelain"], cwd=folder, env=environment(folder), text=True)
    assert outside == " M .mcp.json\n?? .env\n"
    assert run(stack, folder, agent, ["cat", ".env"], "--read", ".env", env=env).stdout == f"A={KEY}"


def test_the_sdk_records_and_learns_of_halts_and_delays_none(stack, agent, folder):
    script = """
        from wake import Recorder
        from wake.quarantine import Quarantine
        name = os.environ["WAKE_AGENT"]
        quarantine = Quarantine(os.environ["WAKE_RULES_URL"], name)
        recorder = Recorder(name, quarantine=quarantine)
        while isinstance(quarantine.rules(), str):
            time.sleep(0.02)
        for line in sys.stdin:
            with recorder.tool_call("look", {}):
                pass
            print(json.dumps([recorder.flush(60), [each.id for each in quarantine.rules().halts]]))
    """
    with running(stack, folder, agent, python(script, isolated=False)) as process:
        assert ask(process) == [True, []]
        assert stack.events("tool_call", agent=agent)[0]["wake.sender"] == agent

        inner = stack.control("halt", agents=[f"{agent}/helper"], force=True, wait=60)
        assert (inner["confirmed"], len(inner["processes"]), state_of(stack, agent)) == (True, 1, "running")
        assert ask(process)[1] == [inner["id"]]

        whole = stack.control("halt", agents=[agent], wait=60)
        assert (whole["confirmed"], whole["processes"], state_of(stack, agent)) == (True, [], "frozen")


def test_a_charter_covers_one_run_and_ends_with_it(stack, upstream, agent, folder):
    (folder / "charter.toml").write_text('id = "night"\nagents = ["fleet"]\n[[budget]]\ncalls = 1\n')
    script = POST + (
        "calls = [post(to('WAKE_URL'), '/mcp/crm', json.loads(sys.argv[1]))[1] for _ in range(2)]\n"
        "print(json.dumps([*calls, works(open, 'charter.toml', 'w')]))"
    )

    first, second, can_edit = result(
        stack, folder, agent, python(script, json.dumps(tool_call())), "--charter", "charter.toml"
    )

    assert ("refused" in first, "night" in second, can_edit, len(upstream.received)) == (False, True, False, 1)
    wait_for(lambda: stack.control("charters") == [], "the end of the charter")


def test_read_write_and_env_open_more_and_the_home_is_kept(stack, agent, folder, tmp_path):
    for name in ("docs", "out", "closed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    script = """
        seen = [[works(open, f"../{name}/file", mode) for mode in "ra"] for name in ("docs", "out", "closed")]
        with open(os.path.expanduser("~/runs"), "a+") as runs:
            runs.write(".")
            print(json.dumps([seen, [os.environ.get(name) for name in "ABC"], runs.tell()]))
    """
    options = ("--read", "../docs", "--write", tmp_path / "out", "--env", "A", "--env", "B=two=2")

    opened = result(stack, folder, agent, python(script), *options, env={"A": "one", "C": "three"})
    closed = result(stack, folder, agent, python(script))

    assert opened == [[[True, False], [True, True], [False, False]], ["one", "two=2", None], 1]
    assert closed == [[[False, False]] * 3, [None] * 3, 2]


def test_a_socket_that_appears_in_the_folder_later_is_out_of_reach(stack, agent, folder):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (7, 1):
        pytest.skip("needs Landlock's rule for Unix sockets, from Linux 7.1")
    script = "for line in sys.stdin: print(json.dumps(works(socket.socket(socket.AF_UNIX).connect, 'late.sock')))"
    with running(stack, folder, agent, python(script)) as process:
        ask(process)
        with socket.create_server(str(folder / "late.sock"), family=socket.AF_UNIX):
            assert ask(process) is False


def test_an_agent_that_may_not_call_is_not_started(stack, agent, folder):
    stack.control("halt", agents=[agent])

    halted = run(stack, folder, agent, ["touch", "ran"], status=1)
    unlisted = run(stack, folder, "stranger", ["touch", "ran"], status=1)

    assert "because of halt-" in halted.stderr
    assert "[agents] doesn't list stranger" in unlisted.stderr
    assert not (folder / "ran").exists()


def test_in_an_empty_folder_it_makes_a_model_route_and_wake_lasts_as_long_as_its_runs(upstream, folder, tmp_path):
    upstream.script = lambda request: request.reply({"content": []})
    script = POST + (
        "print(1); input(); path = urllib.parse.urlsplit(os.environ['ANTHROPIC_BASE_URL']).path + '/v1/messages'\n"
        "key = {'x-api-key': os.environ['ANTHROPIC_API_KEY']}\n"
        "print(post(to('ANTHROPIC_BASE_URL'), path, {'model': 'm', 'messages': []}, **key)[0], os.environ)"
    )
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": upstream.url}
    # Wake's processes start in this folder, and must import nothing from it.
    for name in ("wake_gateway", "wake_collector", "mitmproxy", "msgspec", "sitecustomize"):
        (folder / f"{name}.py").write_text("open('imported', 'w')")

    with running(None, folder, "first", python("print(1); input()"), env=env) as first:
        first.stdout.readline()
        with running(None, folder, "second", python(script)) as second:
            second.stdout.readline()
            first.communicate("\n")
            answer = second.communicate("\n")[0]

    made = Stack(tmp_path / "reader")
    made.path, made.home = folder / "wake.toml", folder / ".wake"
    assert (first.returncode, second.returncode, answer[:3]) == (0, 0, "200")
    assert [each.headers["x-api-key"] for each in upstream.received] == [KEY]
    assert KEY not in answer + made.path.read_text()
    assert [each.kind for each in made.logged() if each.agent == "second"] == ["brake", "model_call", "brake"]
    assert not (folder / "imported").exists()
    assert not is_listening(made.config.gateway.control_listen.port)


def test_a_projects_subfolder_gets_no_second_wake_without_its_rules(folder):
    (folder / "wake.toml").touch()
    (inner := folder / "src" / "app").mkdir(parents=True)

    refused = run(None, inner, "support", ["true"], status=1)

    assert "--config ../../wake.toml" in refused.stderr
    assert list(inner.iterdir()) == []


def test_credentials_of_the_projects_in_subfolders_are_hidden(stack, agent, folder):
    names = ["backend/.env", "apps/web/.env.local", "apps/api/.wake/secrets.toml"]
    for name, text in (dict.fromkeys(names, f"API_KEY={KEY}") | {"apps/api/.env": "PORT=80"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)

    done = run(stack, folder, agent, ["grep", "-r", "=", "apps", "backend"])

    assert done.stdout == "apps/api/.env:PORT=80\n"
    assert "hid backend/.env " in done.stderr


def test_wake_stdio_works_inside(stack, agent, folder):
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"})

    answer = result(stack, folder, agent, ["wake", "stdio", "absent", "--agent", "other"], input=line)

    assert "has no route at /mcp/absent" in answer["error"]["message"]


def test_with_no_sandbox_to_be_had_it_says_why_and_stops(stack, agent, folder):
    # A sandbox forbids user namespaces, so none can be made inside one.
    script = """
        from wake_gateway.sandbox.process import *
        try:
            SandboxProcess([find_bubblewrap(), "--bind", "/", "/"], Ports(0, 0, 0, 0), [0, 1, 2], {})
        except WakeError as error:
            print(error)
    """

    done = run(stack, folder, agent, python(script, isolated=False), "--read", ROOT)

    assert "can't make a sandbox here: bwrap: " in done.stdout
    assert "--no-sandbox" in done.stdout
