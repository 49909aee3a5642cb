"""What each kind of policy adds to a call, and how fast `wake rules test` reads the log."""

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

        judged, paying = ruled["values"], texts.tool_call(1024, account="Acme")
        for turns in (1, 10 if quick else 2000):
            read_mail(judged, turns)
            each, without = side_by_side(rounds, partial(cost, judged, paying), partial(cost, plain, paying))
            yield Row(f"  with its values judged, after {turns:,} results", each, "µs", without, "none", at_most=1.25)

        (draft := bench.folder / "draft.toml").write_text(POLICIES["when"])

        def timed(*options):
            began = time.perf_counter()
            return plain.stack.wake_json("rules", "test", draft, *options)["calls"], time.perf_counter() - began

        timed()
        (calls, whole), (_, start) = (min(timed(*each) for _ in range(3)) for each in ((), ("--since", "1s")))
        yield Row(f"`wake rules test` of a `when` on {calls:,} calls, from a warm index", whole, "s")
        yield Row("  less the command's start", calls / (whole - start), "events/s", at_least=20_000)


def read_mail(wake, count):
    """Gives the caller a forbidden origin."""
    wake.cost([load.request("/mcp/mcp1024", texts.tool_call(0), wake.token)], 1, 1)
    wake.cost([load.request("/mcp/mcp1024", texts.tool_call(1024, "inbox", account="Acme"), wake.token)], count, 1)
