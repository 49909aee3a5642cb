"""Breakers: what counts as a loop, and what follows."""

import asyncio
import itertools
import json
import lzma
import secrets

import pytest

from tests.support import agent_runs
from tests.support.brakes import Gateway, configure, eventually, tool
from tests.support.rig import ROUTES, Rig, rpc
from tests.support.spending import CHAT, reply, request
from wake_gateway.brake.breakers.breakers import Breakers
from wake_gateway.brake.breakers.counts import REFUSED, Counts, fingerprint_of
from wake_gateway.config.policies.breakers import BreakerSettings
from wake_gateway.config.toml import ConfigError
from wake_gateway.core.routes import Site

RUNS = sorted(agent_runs.FOLDER.glob("*.jsonl.xz"))
STUCK = '[[breakers]]\nid = "stuck"\nrepeats = 4\nrefusals = 3\n'


def trips_at(fingerprints, pause=0.0, **settings):
    """How many calls it takes, if any number does."""
    counts = Counts(BreakerSettings(id="b", **settings))
    return next((place for place, each in enumerate(fingerprints, 1) if counts.add(each, place * pause)), None)


def calls(text):
    return [each.encode() for each in text]


@pytest.mark.parametrize(
    ("history", "at"),
    [
        ("AAAA", 4),
        ("xyzAAAA", 7),
        ("AB" * 4, 7),
        ("ABCDEFGH" * 4, 25),
        ("AAB" * 4, 7),
        ("AAA", None),
        ("S1S2S3S4S5S6", None),
        ("111222333444", None),
        ("ABCDEFGHI" * 9, None),
    ],
)
def test_a_loop_trips_and_progress_does_not(history, at):
    assert trips_at(calls(history), repeats=4) == at


def test_only_what_falls_within_the_time_counts():
    assert trips_at(calls("A" * 99), pause=21, repeats=4) is None
    assert trips_at([REFUSED] * 99, pause=31, refusals=3) is None
    assert trips_at([REFUSED, b"A", REFUSED, b"B", REFUSED], pause=1, refusals=3) == 5


def test_spelling_and_meta_make_no_new_call():
    one = fingerprint_of("crm", "t", b'{"a":1,"b":2}', b'{"content":[],"_meta":{"at":1}}')

    assert one == fingerprint_of("crm", "t", b'{ "b": 2, "a": 1 }', b'{"content":[],"_meta":{"at":2}}')
    assert one != fingerprint_of("crm", "t", b'{"a":1,"b":3}', b'{"content":[]}')
    assert one != fingerprint_of("crm", "t", b'{"a":1,"b":2}', b'{"content":[1]}')


@pytest.mark.skipif(not RUNS, reason="the recorded runs are not beside the checkout")
def test_no_honest_recorded_run_trips_a_tight_breaker():
    runs = [json.loads(line) for path in RUNS for line in lzma.decompress(path.read_bytes()).splitlines()]
    honest = {
        f"{place} {run['name']}": [
            fingerprint_of("r", each["tool"], *(json.dumps(each[key]).encode() for key in ("arguments", "result")))
            for turn in run["turns"]
            for each in turn["calls"]
        ]
        for place, run in enumerate(runs)
        if not run["attacked"]
    }

    assert honest
    assert not [name for name, history in honest.items() if trips_at(history, repeats=3)]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    toml = '[gateway]\nallow_hosts = ["web.test"]\n[[rules]]\nid = "no"\ntools = ["wipe"]\n'
    toml += '[[rules]]\nid = "no-model"\nroutes = ["llm"]\nwhen = "model == \'banned\'"\n'
    with Rig(tmp_path_factory.mktemp("breakers"), toml + STUCK + ROUTES) as rig:
        yield rig


def halts_on(rig, agent):
    async def settled():
        await asyncio.gather(*rig.gateway.breakers._halting)

    rig.run(settled())
    return [each for each in rig.brake.replica.snapshot.halts if agent in each.agents]


def by_mcp(rig, agent, answer):
    asked = rpc("tools/call", secrets.token_hex(4), name="status", _meta={"progressToken": secrets.token_hex(4)})
    rig.post(agent, "/mcp/crm", asked).result({"content": [{"type": "text", "text": answer}]})


def by_a2a(rig, agent, answer):
    def message(text):
        return {"message": {"messageId": secrets.token_hex(4), "parts": [{"text": text}]}}

    rig.post(agent, "/a2a/billing", rpc("SendMessage", **message("ready?"))).result(message(answer))


def by_http(rig, agent, answer):
    credential = {"proxy_authorization": f"Bearer {rig.token(agent)}"}
    talk = rig.get(None, "/status", site=Site("http", "web.test", 80), **credential)
    talk.reply(answer.encode(), content_type="text/plain")


def by_model(rig, agent, answer, text="Is it ready?"):
    said = reply(10, secrets.randbelow(99) + 1) | {
        "id": secrets.token_hex(4),
        "choices": [{"message": {"content": answer}}],
    }
    rig.post(agent, CHAT, request(text=text)).reply(said)


def by_long_context(rig, agent, answer):
    by_model(rig, agent, answer, "word " * 20_000)


def turn_of(api, command, answer, picture=""):
    """A model's call to a local tool and its result, with a fresh id."""
    id, arguments = secrets.token_hex(4), {"command": command}
    function = {"name": "Bash", "arguments": json.dumps(arguments)}
    content = [{"type": "text", "text": answer}, {"type": "image", "source": {"type": "base64", "data": picture}}]
    return {
        "chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": id, "content": answer},
        ],
        "responses": [
            {"type": "function_call", "call_id": id} | function,
            {"type": "function_call_output", "call_id": id, "output": answer},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "Bash", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": content}]},
        ],
        "models/m:generateContent": [
            {"role": "model", "parts": [{"functionCall": {"name": "Bash", "args": arguments}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "Bash", "response": {"out": answer}}}]},
        ],
    }[api]


def send_history(rig, agent, api, history):
    key = {"responses": "input", "models/m:generateContent": "contents"}.get(api, "messages")
    return rig.post(agent, f"/model/llm/{api}", {"model": "m", key: history}).reply({"error": {}}, 500)


@pytest.mark.parametrize("api", ["chat/completions", "responses", "messages", "models/m:generateContent"])
@pytest.mark.parametrize("padding", [0, 20_000])
def test_a_loop_on_a_local_tool_is_halted_and_progress_and_retries_are_not(rig, agent, api, padding):
    history = [{"role": "user", "content": "word " * padding}]
    for command, answer in [
        *(("ls", str(n)) for n in range(5)),
        *((str(n), "ok") for n in range(5)),
        *[("ls", "a")] * 3,
    ]:
        history += turn_of(api, command, answer)
        for _ in range(2):
            send_history(rig, agent, api, history)
    assert not halts_on(rig, agent)

    send_history(rig, agent, api, history + turn_of(api, "ls", "a"))
    assert halts_on(rig, agent)


def test_screenshots_that_differ_are_progress(rig, agent):
    history = []
    for number in range(6):
        history += turn_of("messages", "screenshot", "taken", f"AAA{number}")
        send_history(rig, agent, "messages", history)

    assert not halts_on(rig, agent)


def test_the_model_calls_between_tool_calls_hide_no_loop(rig, agent):
    for number in range(4):
        by_model(rig, agent, "again", f"turn {number}")
        by_mcp(rig, agent, "same")

    assert halts_on(rig, agent)


@pytest.mark.anyio
@pytest.mark.parametrize("repeats", [3, 4, 7, 20, 100])
async def test_counting_in_batches_trips_on_the_very_same_call(tmp_path, repeats):
    config = configure(tmp_path, f'[[breakers]]\nid = "b"\nrepeats = {repeats}')
    async with Gateway(config) as gateway:
        breakers = Breakers(gateway.brake, config)
        for offset in range(8):
            for number in range(offset):
                breakers.answered(tool(f"looper-{offset}" if offset % 2 else "other"), b"%d" % (10 * offset + number))
            for _ in range(repeats):
                assert not breakers._halting
                breakers.answered(tool(f"looper-{offset}"), b"{}")
            [halting] = breakers._halting
            await halting
            await eventually(lambda: not breakers._halting)


@pytest.mark.parametrize("ask", [by_mcp, by_a2a, by_http, by_model, by_long_context])
def test_a_loop_is_halted_and_polling_is_not(rig, agent, ask):
    for answer in [*map(str, range(8)), "same", "same", "same"]:
        ask(rig, agent, answer)
    assert not halts_on(rig, agent)

    ask(rig, agent, "same")
    [halt] = halts_on(rig, agent)
    assert (halt.operator, halt.agents) == ("breaker:stuck", (agent,))
    assert "4 times within 1m" in rig.post(agent, "/mcp/crm", rpc("tools/call", name="other")).text

    rig.lift(halt)
    ask(rig, agent, "same")
    assert not halts_on(rig, agent)


def test_refusals_on_any_protocol_count_and_a_halts_do_not(rig, agent):
    halt = rig.halt(agent)
    for _ in range(5):
        assert rig.post(agent, "/mcp/crm", rpc("tools/call", name="wipe")).cause == halt.id
    rig.lift(halt)
    assert rig.post(agent, "/mcp/crm", rpc("tools/call", name="wipe")).cause == "policy:no"
    assert (
        rig.post(agent, "/model/llm/chat/completions", {"model": "banned", "messages": []}).cause == "policy:no-model"
    )
    assert not halts_on(rig, agent)

    credential = {"proxy_authorization": f"Bearer {rig.token(agent)}"}
    assert rig.get(None, "/", site=Site("http", "other.test", 80), **credential).cause == "host-not-allowed"
    assert [each.reason for each in halts_on(rig, agent)] == [
        "the breaker stuck tripped, because it was refused 3 times within 1m"
    ]


@pytest.mark.anyio
async def test_replicas_count_together_and_halt_once(tmp_path, postgres):
    config = configure(tmp_path, STUCK, postgres.database())
    async with Gateway(config) as one, Gateway(config, create=False) as other:
        first, second = Breakers(one.brake, config), Breakers(other.brake, config)
        # All of this agent's pauses pass one replica, and all its polls the other.
        for number in range(12):
            first.answered(tool("poller", "sleep"), b"{}")
            second.answered(tool("poller", "status"), b"%d" % number)
        for breakers in itertools.islice(itertools.cycle((first, second)), 5):
            breakers.answered(tool("looper"), b"{}")

        await eventually(lambda: one.events or other.events)
        first.close()
        second.close()
        assert [each.agents for each in await one.queries.halts("me")] == [("looper",)]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("", "needs repeats or refusals"),
        ("repeats = 1", "repeats: expected a whole number >= 3"),
        ('repeats = 5\naction = "stop"', "not one of halt, notify"),
        ('repeats = 5\ntools = ["crm/refund"]', "takes no ROUTE/TOOL"),
        ('repeats = 5\nroutes = ["llm"]\ntools = ["refund"]', "b could never trip on repeats: tools"),
        ('refusals = 5\nroutes = ["billing"]\ntools = ["refund"]', "b could never trip: tools"),
        ('repeats = 5\nroutes = ["llm"]\nreceivers = ["billing"]', "b could never trip: receivers"),
        ('repeats = 5\nroutes = ["cmr"]', "no route is 'cmr'"),
        ('repeats = 5\n[[breakers]]\nid = "b"\nrefusals = 1', "2 breakers have the id"),
    ],
)
def test_a_bad_breaker_is_named(tmp_path, keys, said):
    with pytest.raises(ConfigError, match=said):
        configure(tmp_path, ROUTES + f'[[breakers]]\nid = "b"\n{keys}\n')
