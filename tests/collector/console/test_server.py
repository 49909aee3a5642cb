import shlex
import socket
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.console import Console, without_gateway
from tests.support.history import History, id_of
from tests.support.ports import wait_for

QUESTIONS = ["brake", "fleet", "log", "events", "names", "payload?id=0", "why?id=0", "blast?id=0", "origin?id=tool:pay"]
ORDERS = ["halt", "lift", "check", "event", "rows"]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = without_gateway(History(tmp_path_factory.mktemp("console")))
    history.tool("billing", "pay", {"account": 12345678901234567891}, "paid in full")
    history.event("tool_call", "odd", b'{"input": "half \\ud800 a pair"}')
    history.event("tool_call", "odd", b"\xff not JSON")
    history.tool("odd", "list", {"numbers": list(range(5000))})
    history.flush()
    return history


@pytest.fixture(scope="module")
def console(history):
    with Console(history.home.parent) as console:
        yield console


@pytest.fixture(scope="module")
def client(console):
    with console.client(console.token()) as client:
        yield client


def statuses(client, **headers):
    replies = [client.get(f"/api/{name}", headers=headers) for name in QUESTIONS]
    replies += [client.post(f"/api/{name}", json={"fleet": True}, headers=headers) for name in ORDERS]
    return {reply.status_code for reply in replies}


def test_it_listens_on_loopback_alone(console):
    listening = [each for each in psutil.Process(console.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_nothing_is_answered_without_the_token(console, client):
    assert {client.get(f"/api/{name}").status_code for name in QUESTIONS} == {200}
    ticket = console.link.partition("ticket=")[2]
    for given in (None, "wrong", ticket):
        with console.client(given) as stranger:
            assert statuses(stranger) == {401}
    assert statuses(client, authorization=b"Bearer \xff") == {401}


def test_a_ticket_works_once_and_the_token_is_never_printed(console):
    used = console.link
    token = console.token()
    with console.client(used.partition("ticket=")[2]) as again:
        assert again.post("/api/session").status_code == 401
    assert console.link != used
    assert not urlsplit(console.link).query
    assert token not in console.output


@pytest.mark.parametrize("host", ["evil.example:{port}", "127.0.0.1.evil.example:{port}", "127.0.0.1:1", "localhost"])
def test_another_host_is_refused(console, client, host):
    host = host.format(port=urlsplit(console.url).port)
    assert statuses(client, host=host, origin=f"http://{host}") == {403}
    assert client.get("/", headers={"host": host}).status_code == 403


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://127.0.0.1:1", ""])
def test_another_origin_is_refused(client, origin):
    assert statuses(client, origin=origin) == {403}


def test_an_order_needs_an_origin(client):
    request = client.build_request("POST", "/api/halt", json={"fleet": True})
    del request.headers["origin"]
    assert client.send(request).status_code == 403


@pytest.mark.parametrize(
    ("path", "status"), [("/", 200), ("/vendor/dagre.js", 200), ("/api/log", 200), ("/..%2faccess.py", 404)]
)
def test_every_reply_carries_the_policy(client, path, status):
    reply = client.get(path)
    assert reply.status_code == status
    assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert reply.headers["referrer-policy"] == "no-referrer"


def test_bad_input_is_named(client):
    assert "limit" in client.get("/api/events?limit=100000").text
    assert "agnet" in client.get("/api/events?agnet=billing").text
    assert client.post("/api/halt", content=b"\xff{").status_code == 400
    assert "name agents" in client.post("/api/halt", json={}).text
    assert "no event 'nope'" in client.get("/api/why?id=nope").json()["error"]
    assert client.get("/api/events", params={"search": '" OR \0 *', "before": 10**30}).status_code == 200


def test_payloads_keep_every_digit_and_odd_ones_are_served(client):
    first, half, raw, long = (client.post("/api/event", json={"id": f"@{at}"}).json() for at in range(4))
    assert {"part": "input", "label": "arguments.account", "text": "12345678901234567891", "marks": []} in first[
        "fields"
    ]
    assert half["fields"][0]["text"].startswith("half ")
    assert raw["fields"][0]["text"].endswith(" not JSON")
    assert long["has_more_fields"]
    assert "4999" in client.get("/api/payload?id=@3").text
    marked = client.post("/api/event", json={"id": "@3", "quotes": ["2345", "7"]}).json()
    assert (marked["skipped"], marked["has_more_fields"]) == (2000, True)
    assert [each["marks"] for each in marked["fields"] if each["text"] == "2345"] == [[[0, 4, 0]]]


def test_search_takes_words_or_an_id(client):
    [row] = client.get("/api/events?search=paid in fu").json()
    assert client.get(f"/api/events?search={row['ref'][:8]}").json() == [row]


def test_with_no_gateway_halts_are_unknown_and_not_none(client):
    halts = client.get("/api/brake").json()["halts"]
    assert halts["value"] is None
    assert halts["problem"]
    assert client.post("/api/halt", json={"agents": ["billing"]}).status_code == 503


def test_the_browser_is_given_a_private_file_and_not_the_link(tmp_path):
    history = without_gateway(History(tmp_path))
    event = id_of(history.tool("a", "b"))
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opening && mv {tmp_path}/opening {tmp_path}/opened\n')
    browser.chmod(0o700)
    with Console(tmp_path, ["ui", event], {"BROWSER": str(browser)}) as console:
        wait_for((tmp_path / "opened").exists, "the browser")
        page = Path(urlsplit((tmp_path / "opened").read_text().strip()).path)
        assert stat.S_IMODE(page.parent.stat().st_mode) == 0o700
        assert f"#/event?id={event}&amp;ticket=" in page.read_text()
        assert console.stop() == 0
    assert not page.parent.exists()


def test_a_port_in_use_is_named(history):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "wake_gateway", "ui", "--port", str(taken.getsockname()[1])]
        done = subprocess.run([*command, "--config", history.config], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("wake: can't listen on 127.0.0.1:")


def test_the_offered_check_names_the_log_wherever_it_is(tmp_path):
    history = without_gateway(History(tmp_path, tmp_path / "kept elsewhere"))
    history.tool("a", "lookup")
    history.flush()
    with Console(tmp_path) as console, console.client(console.token()) as client:
        command = client.get("/api/log").json()["verify_command"]
    assert "intact" in history.wake(*shlex.split(command)[1:])
