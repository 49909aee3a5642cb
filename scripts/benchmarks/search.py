"""How long the console's search takes on a large log, from a warm index. It shares its log with `provenance`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from scripts.benchmarks.provenance import IBAN, grown
from scripts.benchmarks.row import Row
from tests.support.console import Console, without_gateway

ROUNDS = 5
# Each has the parameters of a search, and whether it finds anything.
SEARCHES = {
    "the last digits of an account": ({"search": IBAN[-9:]}, True),
    "two Chinese characters that no event has": ({"search": "上海"}, False),
    "a number that nearly matches many": ({"search": "1234567890123"}, False),
    "four digits that many events have": ({"search": "4711"}, True),
    "a word that half of the events have": ({"search": "lookup"}, True),
    "a common text, in a tool that was called once": ({"search": "e", "tool": "wrong_pay"}, True),
    "a common text, in a busy tool that never has it": ({"search": "lookup", "tool": "pay"}, False),
}


def rows(quick):
    count = 30_000 if quick else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        history = without_gateway(grown(Path(os.environ.get("WAKE_BENCH_LOGS", folder)), count))
        with Console(history.home.parent) as console, console.client(console.token()) as client:
            for name, (wanted, finds) in SEARCHES.items():
                times = [timed(client, wanted, finds) for _ in range(ROUNDS + 1)][1:]
                yield Row(f"search of {count:,} events for {name}", statistics.median(times), "s", at_most=1)


def timed(client, wanted, finds):
    started = time.monotonic()
    found = client.get("/api/events", params=wanted).raise_for_status().json()
    assert bool(found) == finds, wanted
    return time.monotonic() - started
