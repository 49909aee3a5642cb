"""Usage, a conversation and a large fleet, from a log alone."""

import base64
import csv
import re
import struct
import time
import zlib

import pytest
from playwright.sync_api import expect

from tests.support.console import Console, go, press, without_gateway
from tests.support.conversations import APIS, OTHER_APIS, Conversation
from tests.support.history import SECOND, id_of
from tests.support.spending import limit, reply, request
from tests.support.split_history import SplitHistory
from tests.support.stack import route
from wake.schema import events

PARENT = "accounts-payable-and-receivable-for-the-northern-region"
FORMULA = '=HYPERLINK("http://a.test","x")'
MARKUP = "<img src=x onerror=alert(1)>"


def png(width, height, rows=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = b"".join(b"\0" + bytes((x + y) % 256 for x in range(width)) for y in range(rows or height))
    head = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")


def image(data, kind="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": base64.b64encode(data).decode()}}


def spend(history, agent, model, read, written, at):
    named = {events.MODEL: model, events.ROUTE: "llm", events.INPUT_TOKENS: read, events.OUTPUT_TOKENS: written}
    history.event(events.MODEL_CALL, agent, {"input": request(), "output": reply(read, written)}, named, at=at)


def converse(history, api):
    """Two turns: a call through the gateway, and then a local one that is refused."""
    talk, agent = Conversation(api).user(f"Where is order A-1? {MARKUP}"), api.replace(".", "-")
    history.model(agent, *talk.turn("Let me look.", [("call_1", "lookup", {"order": "A-1"})]))
    history.tool(agent, "lookup", {"order": "A-1"}, "Shipped on Monday.")
    asked = [("call_2", "Bash", {"command": "printf 'a\\n' &amp; rm -r /srv"})]
    last = history.model(agent, *talk.result("call_1", "Shipped on Monday.").turn("Tidying up.", asked, "resp_2"))
    named = {events.TOOL_NAME: "local:Bash", events.HALT_ID: "policy:no-rm", events.CALL_LOCAL: True}
    named |= {events.TOOL_CALL_ID: "call_2"} if api != "ollama.chat" else {}
    history.event(events.DENIED, agent, {"halt": "policy:no-rm"}, named, parents=[last])
    return id_of(last)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    history = without_gateway(SplitHistory(tmp_path_factory.mktemp("log"), time.time_ns() - 23 * 3600 * SECOND))
    prices = "[prices.large]\ninput = 10\noutput = 50\n[prices.small]\ninput = 1\noutput = 5\n"
    limits = limit("usd = 20", 'callers = ["support"]', id="daily") + limit(
        "tokens = 200000", 'callers = ["billing"]', "3h"
    )
    history.config.write_text(history.config.read_text() + route("llm", "model", "http://a.test") + prices + limits)
    for number in range(230):
        history.tool(f"worker-{number:03}", "lookup")
    for hour in range(1, 21):
        spend(history, "support/writer", "large", 8000 * hour, 200, hour * 3600)
        spend(history, "billing", "small", 30_000, 1000, hour * 3600 + 600)
    spend(history, FORMULA, "homemade", 5000, 50, 21 * 3600)
    for name in ("invoices", "refunds", "reminders"):
        history.tool(f"{PARENT}/{name}", "lookup")
    history.last = {api: converse(history, api) for api in (*APIS, *OTHER_APIS)}
    remote = {"type": "image", "source": {"type": "url", "url": "http://a.test/pixel.png"}}
    drawing = image(b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>', "image/svg+xml")
    shown = [
        {"type": "text", "text": "What is this?"},
        image(png(320, 120)),
        remote,
        drawing,
        image(png(9000, 9000, 1)),
    ]
    history.last["images"] = id_of(history.model("viewer", *Conversation(APIS[2]).user(shown).turn("A gradient.")))
    talk = Conversation(APIS[0])
    turns = [talk.user(f"Question {number}").turn(f"Answer {number}") for number in range(1, 2001)]
    history.last["long"] = id_of(history.model("talker", *turns[-1]))
    erased = history.model("forgotten", request(text="a private matter"), reply(1, 1))
    history.last["erased"] = id_of(erased)
    history.erase(erased)
    return history


@pytest.fixture(scope="module")
def console(history):
    with Console(history.home.parent) as console:
        yield console


def test_usage_is_charted_by_agent_and_model_against_each_limit(page, history):
    go(page, "usage")
    total = sum(row["usd"] for row in history.json("usage"))
    expect(page.locator(".tile b").first).to_have_text(f"${total:.2f}")
    expect(page.locator(".totals tbody tr").first).to_contain_text(re.compile(r"support/writer.*\$17\.00$"))
    expect(page.locator(".chart rect.series-0")).to_have_count(20)
    expect(page.locator(".notice", has_text="not exact")).to_contain_text("leaves out homemade")
    daily = page.locator(".limit.warn")
    expect(daily).to_contain_text("dailysupport$17 of $20 in 24h")
    expect(daily.locator("path.allowed")).to_have_count(1)
    page.get_by_text("Model", exact=True).click()
    page.get_by_text("Tokens", exact=True).click()
    page.reload()
    expect(page.get_by_role("img", name="Tokens by model")).to_be_visible()
    expect(page.locator(".totals .tail").first).to_have_text("large")

    with page.expect_download() as saved:
        press(page, "Download CSV")
    rows = list(csv.DictReader(saved.value.path().read_text("utf-8-sig").splitlines()))
    assert sum(float(row["usd"]) for row in rows) == pytest.approx(total)
    assert f"'{FORMULA}" in {row["agent"] for row in rows}


def test_a_model_call_reads_the_same_on_every_api(page, history):
    for api in (*APIS, *OTHER_APIS):
        go(page, f"conversation?id={history.last[api]}")
        expect(page.locator("h1")).to_contain_text(api.replace(".", "-"))
        newest, earlier, instructions = page.locator(".turn").all()
        expect(newest).to_contain_text(re.compile("New in this turn.*Shipped on Monday.*Tidying up.*Calls Bash"))
        expect(newest.locator(".arguments dd")).to_have_text("printf 'a\\n' &amp; rm -r /srv")
        expect(newest.locator(".verdict-of")).to_contain_text(re.compile("^Refused .* by policy:no-rm"))
        expect(earlier).to_contain_text(MARKUP)
        expect(earlier.locator(".verdict-of .pill")).to_have_text("Allowed")
        expect(instructions).to_contain_text("You are a careful assistant.")


def test_images_are_shown_from_the_log_and_never_fetched_or_run(page):
    go(page, "events?agent=viewer")
    page.locator("a.row").click()
    expect(page.locator("figure img")).to_have_js_property("naturalWidth", 320)
    for words in ("http://a.test/pixel.png", "no PNG, JPEG, GIF or WebP", "too large to show"):
        expect(page.locator(".turn").first).to_contain_text(words)
    expect(page.locator("figure img")).to_have_count(1)
    page.get_by_role("link", name="Why").click()
    page.get_by_role("link", name="Conversation").click()
    expect(page.locator("figure img")).to_be_visible()


def test_a_long_conversation_opens_at_its_end_and_all_of_it_can_be_reached(page, history):
    go(page, f"conversation?id={history.last['long']}")
    expect(page.locator(".turn").first).to_contain_text("Question 2000")
    expect(page.locator(".turn")).to_have_count(20)
    press(page, "Show earlier turns")
    expect(page.locator(".turn").nth(39)).to_contain_text("Answer 1961")
    page.reload()
    expect(page.locator(".turn")).to_have_count(40)
    page.get_by_label("Go to turn").fill("700")
    page.keyboard.press("Enter")
    expect(page.locator(".turn").first).to_contain_text("Turn 700")


def test_an_erased_conversation_says_so(page, history):
    go(page, f"conversation?id={history.last['erased']}")
    expect(page.locator("main")).to_contain_text(re.compile("The payload is erased.* by dana: asked to be forgotten"))
    expect(page.locator("main")).not_to_contain_text("a private matter")


def test_a_large_fleet_is_searched_and_keeps_its_place_and_the_ends_of_names(page):
    go(page, "fleet")
    expect(page.locator(".agents tbody tr")).to_have_count(200)
    expect(page.locator(".more")).to_contain_text("The 200 last active of 245")
    ends = page.locator(f'tr[data-key^="{PARENT}"] .tail')
    expect(ends).to_have_count(3)
    for each in ends.all():
        box, text = each.bounding_box(), each.locator("bdi").bounding_box()
        assert text["width"] > box["width"]
        assert text["x"] + text["width"] == pytest.approx(box["x"] + box["width"], abs=1)

    page.get_by_label("Find an agent").fill("WORKER-0")
    expect(page.locator(".agents tbody tr")).to_have_count(100)
    listed = page.locator("a.agent")
    for key, focused in (("Enter", listed.first), ("j", listed.nth(1)), ("ArrowUp", listed.first)):
        page.keyboard.press(key)
        expect(focused).to_be_focused()
    row = page.locator('tr[data-key="worker-080"] .agent')
    row.click()
    expect(page.locator("h1")).to_have_text("Events")
    for again in (page.go_back, page.reload):
        again()
        expect(row).to_be_in_viewport()
        expect(page.get_by_label("Find an agent")).to_have_value("WORKER-0")


def test_without_a_gateway_the_inbox_is_unknown_and_the_rules_are_the_files(page):
    go(page, "approvals")
    expect(page.locator("main .empty h3")).to_have_text("Unknown")
    go(page, "rules")
    expect(page.locator(".notes")).to_contain_text("may not be in force")
    expect(page.locator(".policy h3")).to_have_text(["daily", "cap"])
