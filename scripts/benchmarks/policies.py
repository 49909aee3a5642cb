"""What each kind of policy adds to a call, and how fast `wake rules test` reads the log."""

import secrets
import time
from functools import partial

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import POLICIES, Bench, side_by_side

TARGETS = {"when": 1.05, "values": 1.25}


def cost(wake, body):
    return wake.cost([load.request("/mcp/mcp1024", body, wake.token)], 2000)


def rows(quick):
    body, rounds = texts.tool_call(1024), 1 if quick else 9
    with Bench() as bench:
        plain, ruled = bench.wake(policies=()), {name: bench.wake(policies=[name]) for name in POLICIES}
        without, *costs = side_by_side(rounds, *(partial(cost, each, body) for each in (plain, *ruled.values())))
        for name, each in zip(ruled, costs, strict=True):
            yield Row(
                f"1 KB tools/call under a {name} policy, CPU per call", each, "µs", without, "none", TARGETS.get(name)
            )

        yield from judging(bench.wake(agents="", policies=()), bench.wake(agents="", policies=["values"]), rounds)

        (draft := bench.folder / "draft.toml").write_text(POLICIES["when"])

        def timed(*options):
            began = time.perf_counter()
            return plain.stack.wake_json("rules", "test", draft, *options)["calls"], time.perf_counter() - began

        timed()
        (calls, whole), (_, start) = (min(timed(*each) for _ in range(3)) for each in ((), ("--since", "1s")))
        yield Row(f"`wake rules test` of a `when` on {calls:,} calls, from a warm index", whole, "s")
        yield Row("  less the command's start", calls / (whole - start), "events/s", at_least=20_000)


def judging(plain, ruled, rounds):
    """Each round is a new agent's, since its calls fill a tenth of what the brake keeps for one."""

    def measure(wake, tool, is_suspect, is_new, turns=0):
        token, body = wake.stack.token(f"agent-{secrets.token_hex(4)}"), texts.tool_call(1024, tool, account="Acme")
        for earlier in ("suppliers", "inbox") if is_suspect else ():
            wake.cost([load.request("/mcp/mcp1024", texts.tool_call(0, earlier), token)], 1, 1)
        if turns:
            ask_after(wake, token, turns)
        if is_new:
            return wake.cost([load.request("/mcp/mcp1024", body, token)], 1000)
        return wake.cost([load.request("/mcp/same", body, token)] * 1000, 1000)

    for name, *case in (
        ("new text, from a tool that vouches", "suppliers", False, True),
        ("judged after a forbidden result, with text seen before", "pay", True, False),
        ("judged after a forbidden result, with new text", "pay", True, True),
    ):
        each, without = side_by_side(rounds, partial(measure, ruled, *case), partial(measure, plain, *case))
        yield Row(f"  {name}", each, "µs", without, "none", at_most=1.25)
    long, short = side_by_side(
        min(rounds, 3), *(partial(measure, ruled, "pay", True, False, each) for each in (1000, 10))
    )
    yield Row("  judged in a conversation of 1,000 turns", long, "µs", short, "one of 10", at_most=1.25)


def ask_after(wake, token, turns):
    """A conversation whose user named the account. The model's reply holds it, so the calls that follow are its."""
    said = [{"role": "user", "content": "Pay Acme."}]
    for number in range(turns):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "Read", "arguments": "{}"}}
        text = texts.renewed(texts.prose(1024).encode()).decode()
        said += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text},
        ]
    wake.cost(
        [load.request("/model/model/chat/completions", texts.encoded({"model": "m-1", "messages": said}), token)], 1, 1
    )
