"""Limits under races and kills, and `wake usage`, through the real mitmdump and the real command."""

import http.client
import json
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.ports import PATIENCE
from tests.support.spending import CHAT, chunk, examples, limit, reply, request
from tests.support.stack import replicas, route
from tests.support.upstream import Upstream

CALLERS = 200
LIMITS = limit("usd = 0.5", 'callers = ["racer"]') + limit("tokens = 1500", 'callers = ["crasher"]', id="small")


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as running:
        yield running


@pytest.fixture(scope="module", params=[1, 2], ids=["sqlite", "two-replicas"])
def stacks(request, tmp_path_factory, upstream):
    folder, toml = tmp_path_factory.mktemp("spend"), route("llm", "model", f"{upstream.url}/v1") + LIMITS
    with replicas(
        folder, toml, request.getfixturevalue("postgres").database() if request.param > 1 else None
    ) as stacks:
        yield stacks


@contextmanager
def post(stack, headers, body):
    with closing(http.client.HTTPConnection("127.0.0.1", stack.ports["listen"], timeout=PATIENCE)) as connection:
        connection.request("POST", CHAT, json.dumps(body), headers | {"content-type": "application/json"})
        yield connection.getresponse()


def test_racing_streams_never_pass_a_limit_and_leave_little_of_it(stacks, upstream):
    """Each costs 0.01025 USD. No stream ends before 44 are open, which is all that their worst cases leave room for."""
    start, may_end, headers = threading.Barrier(CALLERS), threading.Event(), stacks[0].headers("racer")

    def stream(received):
        received.begin()
        received.event(chunk("hello"))
        if len(upstream.received) >= 44:
            may_end.set()
        may_end.wait(PATIENCE)
        received.event(chunk(read=100, written=1000))
        received.event("[DONE]")
        received.end()

    def call(number):
        start.wait()
        with post(stacks[number % len(stacks)], headers, request(text="word " * 80, stream=True)) as answer:
            assert (b"[DONE]" in answer.read()) == (answer.status == 200)
            return answer.getheader("wake-halt")

    upstream.script, upstream.received = stream, []
    with ThreadPoolExecutor(CALLERS) as pool:
        causes = list(pool.map(call, range(CALLERS)))

    sent = len(upstream.received)
    assert (causes.count(None), causes.count("limit:cap")) == (sent, CALLERS - sent)
    assert 0.85 * 0.5 < sent * 0.01025 <= 0.5
    stacks[0].events("model_call", agent="racer", count=sent)
    rows = stacks[0].wake_json(*shlex.split(examples("sh")[0])[1:])
    [row] = [each for each in rows if each["agent"] == "racer"]
    assert (row["input_tokens"], row["output_tokens"]) == (sent * 100, sent * 1000)
    assert row["usd"] == pytest.approx(sent * 0.01025)


def test_usage_outlasts_an_erasure_and_names_what_has_no_price(stacks, upstream):
    stack, upstream.script = stacks[0], lambda received: received.reply(reply(2000, 100, cached=1000))
    with stack.client("clerk", subject="ada") as client:
        for model in ("gpt-4o", "home-made\x1b[2J"):
            assert client.post(CHAT, json=request(model=model)).status_code == 200
    stack.events("model_call", agent="clerk", count=2)
    assert "Erased the payloads of 2 events" in stack.wake("erase", "--agent", "clerk", "--yes", status=None).stdout

    [row] = [line for line in stack.wake("usage", "--by", "user").stdout.splitlines() if line.startswith("ada")]

    assert row.split(None, 6)[1:6] == ["2", "4,000", "2,000", "200", "0.0047"]
    assert r"no price for home-made\x1b[2J" in row


def test_what_a_killed_gateway_reserved_stays_counted(stacks, upstream):
    upstream.script = lambda received: (received.begin(), received.event(chunk("hello")), received.hold())
    headers = stacks[0].headers("crasher")
    with post(stacks[-1], headers, request(stream=True)) as answer:
        assert answer.status == 200
        stacks[-1].kill_gateway()
    if len(stacks) == 1:
        stacks[0].start_gateway()
        [left_open] = stacks[0].events("model_call", agent="crasher")
        assert (left_open["wake.usage.estimated"], left_open["gen_ai.usage.input_tokens"]) == (True, 27)

    with post(stacks[0], headers, request(2000)) as refused, post(stacks[0], headers, request(9, stream=True)) as small:
        assert b"it has used 1,1" in refused.read()
        assert small.status == 200
