"""What a coding agent's session costs the log, the spool and the gateway, through a real mitmdump and collector."""

import asyncio
import itertools
import secrets
from functools import partial

from scripts.benchmarks.row import Row
from scripts.benchmarks.traffic import load
from scripts.benchmarks.traffic.proxies import Bench, side_by_side
from tests.support.coding_sessions import Conversation

MESSAGES = "/model/model/messages"
IMAGE_BYTES = 300_000
TURNS_A_CONNECTION = 20
EARLIER_LIMIT = 1 << 20
"""0.1.0 spooled this much of each context, once when the call began and again when it ended."""


def rows(quick):
    for image_bytes in (0, IMAGE_BYTES):
        short, per_turn = 20 if quick else 200, None
        for turns in (short, 10 * short):
            name = f"{turns:,} turns{' with images' * bool(image_bytes)}"
            with Bench() as bench:
                wake = bench.wake()
                last = talk(wake.port, MESSAGES, wake.token, turns, image_bytes)[-1] / 1e6
                wake.settle(b"", turns)
                wake.stack.wake("log", "verify")
                log, blocks = sizes_under(wake.stack.home / "log")
                yield Row(f"{name}: the log", log / 1e6, "MB", last, "the last context", at_most=3)
                yield Row(f"{name}: the log, in whole disk blocks", blocks / 1e6, "MB", last, "the last context")
                if per_turn:
                    yield Row(f"{name}: the log for a turn", log / turns, "B", per_turn, "at a tenth", at_most=1.2)
                    continue
                per_turn, bare = log / turns, bench.mitmdump()
                cost, baseline, floor = side_by_side(
                    1 if quick else 3,
                    partial(cpu_for, wake, MESSAGES, wake.token, turns, image_bytes),
                    partial(cpu_for, bare, "/model/1024", "none", turns, image_bytes),
                    partial(cpu_for, bench.copier(), "/model/1024", "none", turns, image_bytes),
                )
                yield Row(f"{name}: gateway CPU", cost, "s", baseline, "bare mitmdump", at_most=0.5)
                yield Row("  a proxy that only copies bytes", floor, "s", baseline, "bare mitmdump")
                yield spool_row(name, bench.wake(), turns, image_bytes)


def cpu_for(proxy, target, token, turns, image_bytes):
    """Of a session that the proxy has never seen."""
    before = proxy.cpu_seconds()
    talk(proxy.port, target, token, turns, image_bytes, seed=secrets.randbits(32))
    proxy.settle(b"", turns)
    return proxy.cpu_seconds() - before


def spool_row(name, wake, turns, image_bytes):
    """The collector is stopped, so that the spool holds the whole session."""
    wake.stack.stop_collector()
    sizes = talk(wake.port, MESSAGES, wake.token, turns, image_bytes)
    spool, earlier = sizes_under(wake.stack.home / "spool")[0], sum(2 * min(size, EARLIER_LIMIT) for size in sizes)
    wake.stack.start_collector()
    wake.settle(b"", turns)
    return Row(f"{name}: the spool", spool / 1e6, "MB", earlier / 1e6, "0.1.0's layout", at_most=0.1)


def talk(port, target, token, turns, image_bytes, seed=0):
    """The size of each context."""
    conversation, sizes = Conversation(turns + seed, image_bytes=image_bytes), []

    def requests():
        for _ in range(turns):
            sizes.append(len(context := conversation.turn()))
            yield load.request(target, context, token)

    remaining = requests()
    while len(sizes) < turns:
        asyncio.run(load.call(port, itertools.islice(remaining, TURNS_A_CONNECTION), 1))
    return sizes


def sizes_under(folder):
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum(each.st_size for each in found), sum(each.st_blocks * 512 for each in found)
