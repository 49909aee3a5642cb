"""What a rule on a local tool adds to a model's streamed reply."""

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load, texts
from scripts.benchmarks.traffic.proxies import EVENTS, Bench, Wake, side_by_side
from tests.support.stack import route

RULE = """[[rules]]\nid = "no-wipe"\ntools = ["local:Bash"]\nwhen = 'args.command.contains("rm -rf")'\n"""


class JudgingWake(Wake):
    def settle(self, request, calls):
        """Each reply's call has an event too."""
        super().settle(request, 2 * calls)


def rows(quick):
    body = texts.chat(1024, stream=True)
    with Bench() as bench:
        calling = route("calling", "model", f"{bench.url}/calling/{EVENTS}")
        plain, ruled = bench.wake(more=calling), JudgingWake(bench.wake(more=calling + RULE).stack)

        def cost(wake):
            request = load.request("/model/calling/chat/completions", body, wake.token)
            return lambda: wake.cost([request], 16, 8) / EVENTS

        with_rule, without = side_by_side(1 if quick else 5, cost(ruled), cost(plain))
        assert {each.kind for each in ruled.stack.logged() if "wake.call.local" in each} == {"tool_call"}
        work = "Model stream, half text and half one tool call, under a local rule, CPU per SSE event"
        yield Row(work, with_rule, "µs", without, "no local rule")
