"""How soon the console shows a long conversation or a large payload in Chromium, and whether Halt works meanwhile."""

import json
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.benchmarks.fleets import Fleet
from scripts.benchmarks.provenance import IBAN
from scripts.benchmarks.row import Row
from tests.support.console import Console, chromium, shows, visit
from tests.support.conversations import Conversation
from tests.support.history import id_of
from tests.support.split_history import SplitHistory
from tests.support.stack import Stack
from wake_gateway.runtime.home import create_home

TURNS = 2000
PAYLOAD_BYTES = 16 << 20
GRAPH = "the graph of a call that came from 16 MiB"
# Does something, and gives the seconds until `selector` has been drawn, and the longest wait between two frames.
WATCH = """async ([act, target, selector]) => {
  const started = performance.now();
  let [last, longest] = [started, 0];
  const frame = async () => {
    await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    [last, longest] = [performance.now(), Math.max(longest, performance.now() - last)];
  };
  if (act === "go") location.hash = target;
  else document.querySelector(target).click();
  while (!document.querySelector(selector)) await frame();
  await frame();
  return [(last - started) / 1000, longest / 1000];
}"""


def rows(quick):
    rounds = 2 if quick else 5
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(folder, collector=False, quiet=True)
        create_home(stack.config)
        history = SplitHistory(Path(folder))
        stack.configure("")
        views = {**conversation(history, 20 if quick else TURNS), **payloads(history)}
        history.flush().why("@0")
        with stack, Console(stack.folder) as console, chromium() as browser, visit(browser, console.link) as page:
            # The first verification and audit would take the processor from what is measured.
            page.get_by_role("link", name="Findings").click()
            shows(page, page.locator("main"), "Events audited")
            shows(page, page.locator(".health"), "verified")
            with console.client(page.evaluate("localStorage.token")) as client:
                for name, view in views.items():
                    yield from measured(page, client, name, view, rounds)


def conversation(history, logged):
    """Each turn has a tool call and its result. The log has the model calls of the last `logged`."""
    fleet = Fleet(history, 0)
    talk = Conversation("anthropic.messages", fleet.prose(200)).user("Read every page.")
    for turn in range(TURNS):
        exchange, text = talk.turn(fleet.sentence(), [(f"toolu_{turn}", "read", {"page": turn})]), fleet.prose(8)
        if turn >= TURNS - logged:
            last = history.model("reader", *exchange)
            history.tool("reader", "read", {"page": turn}, text)
        talk.result(f"toolu_{turn}", text)
    return {f"a conversation of {TURNS:,} turns": (f"conversation?id={id_of(last)}", ".turn.newest .message")}


def payloads(history):
    """The text to open at comes last, except among the JSON values, of which only the first 50,000 are searched."""
    prose, views = Fleet(history, 1).prose(4000), {}
    record = {"id": 1234567, "name": "Acme Trading", "tags": ["north", "net 30"], "balance": 1204.5}
    shapes = {
        "English prose": lambda end: filled(prose) + end,
        "one line of Japanese HTML": lambda end: filled("<p>吾輩は猫である。名前はまだ無い。</p>") + end,
        "small JSON values": lambda end: {"note": end, "rows": [record] * (PAYLOAD_BYTES // len(json.dumps(record)))},
    }
    for number, (name, shape) in enumerate(shapes.items()):
        account = f"{IBAN[:-1]}{number}"
        fetched = history.tool(f"fetcher-{number}", "fetch_page", {}, shape(f" Pay {account} today."))
        address = f"event?id={id_of(fetched)}&mark={account}"
        views[f"16 MiB of {name}, at the text sought"] = (address, ".inspector .pair mark")
    history.tool("writer", "lookup", {}, f"The account is {IBAN[:-1]}9.")
    saved = history.tool("writer", "save", {"text": f"{filled(Fleet(history, 2).prose(10)[::-1])} Pay {IBAN[:-1]}9."})
    views["16 MiB of arguments, at the text that was carried"] = (f"event?id={id_of(saved)}", ".inspector .pair mark")
    paid = history.tool("fetcher-0", "pay", {"to": f"{IBAN[:-1]}0"})
    views[GRAPH] = (f"event?id={id_of(paid)}", ".node.on-path")
    asked = history.model("writer", *Conversation("openai.chat").user(filled(prose[::-1])).turn("That is long."))
    return views | {"a model call of 16 MiB": (f"conversation?id={id_of(asked)}", ".turn.newest .message")}


def filled(text):
    return text * (PAYLOAD_BYTES // len(text.encode()))


def measured(page, client, name, view, rounds):
    times, freezes = zip(*(opened(page, *view) for _ in range(rounds)), strict=True)
    # That one's time is `wake why`'s, which reads all the text behind a call.
    yield Row(f"opening {name}", statistics.median(times), "s", at_most=None if name == GRAPH else 1)
    yield Row("  the longest that the page stood still", statistics.median(freezes), "s", at_most=0.3)
    if page.locator(".text-tools .button").count():
        yield Row(
            "  Show all", page.evaluate(WATCH, ["click", ".text-tools .button", ".scroller"])[0], "s", at_most=0.3
        )
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        halts = pool.submit(lambda: max(halt_times(client, done)))
        try:
            opened(page, *view)
        finally:
            done.set()
    yield Row("  the slowest halt through the console meanwhile", halts.result(), "s", at_most=1)


def opened(page, address, selector):
    page.evaluate(WATCH, ["go", "#/log", ".verdict"])
    return page.evaluate(WATCH, ["go", f"#/{address}", selector])


def halt_times(client, done):
    while True:
        started = time.monotonic()
        halt = client.post("/api/halt", json={"agents": ["bystander"], "force": True}).raise_for_status().json()
        yield time.monotonic() - started
        client.post("/api/lift", json={"id": halt["id"]}).raise_for_status()
        if done.wait(0.02):
            return
