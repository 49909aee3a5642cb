"""Model traffic through Wake with everything on, beside LiteLLM's proxy."""

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import EVENTS, Bench, side_by_side


def rows(quick):
    with Bench() as bench:
        wake, litellm = bench.wake(), bench.litellm()
        for name, route, body, count, unit in (
            ("1 KB model call", "model", texts.chat(1024), 300, 1),
            ("Model call with a context of 500 KB", "model", texts.chat(500_000), 40, 1),
            ("Event of a model's stream", "events", texts.chat(1024, model="streams", stream=True), 16, EVENTS),
        ):

            def cost(proxy, target, body=body, count=count):
                requests = [load.request(target, texts.renewed(body), proxy.token) for _ in range(count)]
                return proxy.cost(requests, count, 8)

            ours, theirs = side_by_side(
                1 if quick else 3,
                lambda route=route: cost(wake, f"/model/{route}/chat/completions"),
                lambda: cost(litellm, "/chat/completions"),
            )
            yield Row(f"{name}, CPU for each", ours / unit, "µs", theirs / unit, "LiteLLM's proxy", at_most=0.2)
