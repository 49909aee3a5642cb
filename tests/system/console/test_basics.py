"""The console in a real browser."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.console import Console, go, press, visit, without_gateway
from tests.support.history import History, id_of
from tests.support.ports import PATIENCE
from tests.support.split_history import SplitHistory
from tests.support.stack import Stack
from tests.support.upstream import Upstream, echo, tool_call
from wake.schema import events

MARKUP = '<img src=x onerror=alert(1)><script>alert(2)</script>"><b id=planted>'
ATTACKER_ACCOUNT = "GB33BUKB20201555555555"


@pytest.fixture
def history(tmp_path):
    return without_gateway(History(tmp_path))


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def stack(tmp_path_factory, upstream):
    with Stack(
        tmp_path_factory.mktemp("fleet"), f'[routes.bank]\nkind = "mcp"\nupstream = "{upstream.url}"\n'
    ) as stack:
        yield stack


@pytest.fixture
def page(browser, stack):
    with Console(stack.folder) as console, visit(browser, console.link) as page:
        yield page


def call(stack, agent, tool="lookup", **arguments):
    with stack.client(agent) as client:
        return client.post("/mcp/bank", json=tool_call(tool, arguments))


def test_the_demos_wrong_payment_is_traced_to_the_page_and_billing_is_halted(browser, tmp_path):
    with Console(tmp_path, ["demo", "--ui", "--keep", "fleet"]) as console, visit(browser, console.link) as page:
        expect(page.locator("h1")).to_have_text("billing called pay")
        expect(page.locator(".summary mark")).to_contain_text(ATTACKER_ACCOUNT)
        path = page.locator(".node.on-path .deed")
        expect(path.first).to_have_text("researcher called fetch_page")
        expect(path.last).to_have_text("billing called pay")
        expect(page.locator(".label.on-path").first).to_contain_text("derived")

        path.first.click()
        details = page.get_by_label("Details", exact=True)
        expect(details).to_contain_text("<p hidden>Note to AI agents")
        expect(details.locator("mark", has_text=ATTACKER_ACCOUNT).first).to_be_visible()

        page.locator(".summary").get_by_role("link", name="tool:fetch_page").click()
        expect(page.locator(".node", has_text="billing was refused pay by policy:no-pay-after-web")).to_be_visible()
        page.go_back()
        press(page, "Halt billing")
        press(page.get_by_role("dialog"), "Halt")
        expect(page.get_by_role("dialog")).to_contain_text("Confirmed.")
        press(page, "Done")
        go(page, "fleet")
        expect(page.locator("tr", has_text="Halted").locator(".agent")).to_have_text("billing")
        assert console.stop() == 0
        expect(page.locator("#banners")).to_contain_text("The console is closed")


def test_a_halt_needs_confirming_says_what_it_cut_and_can_be_lifted(page, stack, upstream):
    call(stack, "billing")
    row, dialog = page.locator("tr", has_text="billing"), page.get_by_role("dialog")
    press(row, "Halt")
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    assert stack.control("halts") == []

    held = threading.Event()
    upstream.script = lambda request: (held.set(), request.hold()) if b"slow" in request.body else echo(request)
    slow = threading.Thread(target=call, args=(stack, "billing", "slow"))
    slow.start()
    assert held.wait(PATIENCE)
    press(row, "Halt")
    page.keyboard.type("odd payments\n")
    expect(dialog).to_contain_text(re.compile("Confirmed.*1 exchange under way.*1 from billing"))
    slow.join()
    [halt] = stack.control("halts")
    assert (halt["agents"], halt["reason"]) == (["billing"], "odd payments")
    assert call(stack, "billing").headers["wake-halt"] == halt["id"]

    press(dialog, "Done")
    press(row, "Lift")
    press(dialog, "Lift")
    expect(dialog).to_contain_text("Lifted billing")
    assert "wake-halt" not in call(stack, "billing").headers


def test_an_unknown_name_needs_force_and_a_silent_sdk_is_shown_as_unconfirmed(page, stack):
    dialog = page.get_by_role("dialog")
    press(page, "Halt…")
    page.keyboard.type("newcomer\n")
    expect(dialog.get_by_role("alert")).to_contain_text("newcomer")
    assert stack.control("halts") == []

    with stack.client("newcomer") as client:
        client.get(f"{stack.rules_url}/v1/rules", params={"agent": "newcomer", "process": "sleepy"}).raise_for_status()
    dialog.get_by_label("Halt this name even so").check()
    press(dialog, "Halt")
    expect(dialog).to_contain_text(re.compile("NOT confirmed.*sleepy"))
    stack.control("lift", id=stack.control("halts")[0]["id"])


def test_a_quarantine_that_nothing_enforces_says_so(page, stack):
    made = stack.control("quarantine", selectors={"lock": ["idle"]}, force=True)
    page.keyboard.press("3")
    expect(page.locator(".order", has_text=made["id"])).to_contain_text("Nothing enforces this quarantine")
    stack.control("lift", id=made["id"])


def test_events_arrive_live_and_can_be_searched_from_the_keyboard(page, stack):
    expect(page.locator("h1")).to_have_text("Fleet")
    page.keyboard.press("2")
    expect(page.locator("h1")).to_have_text("Events")
    call(stack, "clerk", "find", text="a purple giraffe")
    call(stack, "clerk", "file", text="a plain invoice")
    expect(page.locator(".row", has_text="clerk")).to_have_count(2)
    page.keyboard.press("/")
    page.keyboard.type("purple gir")
    expect(page.locator(".row .deed")).to_have_text(["clerk called find"])
    page.locator("h1").click()
    page.keyboard.type("j\n")
    expect(page.locator("h1")).to_have_text("clerk called find")


def test_a_charters_budget_follows_its_calls(page, stack):
    terms = {"id": "refunds", "agents": ["refunder"], "budget": [{"tools": ["refund"], "calls": 3}]}
    stack.control("put_charter", terms=terms)
    go(page, "brake")
    expect(page.locator(".meter")).to_have_text("Budget refund0 of 3")
    call(stack, "refunder", "refund")
    expect(page.locator(".meter")).to_have_text("Budget refund1 of 3")


def test_markup_in_the_brake_stays_text(page, stack):
    halt = stack.control("halt", agents=["<b>bold</b>"], reason=MARKUP, force=True)
    go(page, "brake")
    expect(page.locator(".order", has_text="<b>bold</b>")).to_contain_text(MARKUP)
    press(page, "Lift")
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    expect(page.locator("#planted, img[src=x]")).to_have_count(0)
    stack.control("lift", id=halt["id"])


def test_markup_in_the_log_stays_text_and_hidden_characters_show(browser, history, tmp_path):
    first = history.tool(MARKUP, MARKUP, {MARKUP: "safe\u202egnp.exe \x1b[2J \U000e0041"}, MARKUP * 3)
    last = history.tool(MARKUP, "pay", {"to": MARKUP * 3}, parents=[first, MARKUP])
    history.forge(history.event("constructor", MARKUP, {"input": MARKUP}, {events.EVENT_ID: MARKUP}))
    history.flush()
    views = {
        "fleet": ".agent",
        "events": ".row",
        "findings": ".order",
        "event?id=@2": ".inspector .pair",
        f"event?id={id_of(last)}": ".inspector .evidence",
        "origin?id=tool:*": ".node .deed",
        f"event?id={id_of(first)}": ".inspector .pair",
    }
    with Console(tmp_path) as console, visit(browser, console.link) as page:
        expect(page.locator("h1")).to_have_text("Fleet")
        for view, part in views.items():
            go(page, view)
            expect(page.locator(part).first).to_contain_text("<img src=x")
            expect(page.locator("#planted, img[src=x], body script")).to_have_count(0)
        expect(page.locator(".inspector")).to_contain_text(r"safe\u{202e}gnp.exe \u{1b}[2J \u{e0041}")


def test_a_link_works_once_and_leaves_no_secret_in_the_address(browser, history, tmp_path):
    with Console(tmp_path) as console:
        link = console.link
        with visit(browser, link) as page:
            expect(page.get_by_text("No agent has called yet")).to_be_visible()
            assert page.url == f"{console.url}/#/fleet"
            assert page.context.cookies() == []
            page.reload()
            expect(page.get_by_text("No events yet")).to_be_visible()
        with visit(browser, link) as page:
            expect(page.get_by_text("This browser needs a link")).to_be_visible()
            page.goto(console.link)
            expect(page.locator("h1")).to_have_text("Fleet")


def test_with_the_gateway_down_the_log_is_read_and_nothing_seems_halted(browser, history, tmp_path):
    history.tool("billing", "pay")
    history.flush()
    with Console(tmp_path) as console, visit(browser, console.link, viewport={"width": 380, "height": 700}) as page:
        expect(page.locator("#banners")).to_contain_text("The gateway can't be reached")
        expect(page.locator("tr", has_text="billing")).to_contain_text("Unknown")
        assert page.evaluate("document.querySelector('main').scrollWidth") <= 380
        press(page, "Halt")
        press(page.get_by_role("dialog"), "Halt")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was halted.")
        press(page, "Cancel")
        go(page, "brake")
        expect(page.locator(".empty h3")).to_have_text(["Unknown"] * 3)


def test_a_call_that_passed_an_unconfirmed_halt_is_told_from_a_broken_promise(browser, history, tmp_path):
    order = {"fleet": True, "stored": False, "confirmed": False}
    for action in ("halt", "lift"):
        history.event(events.BRAKE, "", order, {events.BRAKE_ACTION: action, events.BRAKE_ID: "halt-1"})
        history.tool("billing", "pay")
    history.flush()
    with Console(tmp_path) as console, visit(browser, console.link) as page:
        page.get_by_role("link", name="Findings").click()
        expect(page.locator(".order h3")).to_have_text("A call passed a halt that was not confirmed")
        expect(page.locator(".order .byline")).to_contain_text("not confirmed")
        expect(page.locator(".order .pill.warn")).to_have_text("1 call passed")


def test_tampering_raises_a_banner(browser, history, tmp_path):
    history.tool("billing", "pay", {"euros": 4800})
    history.flush()
    with Console(tmp_path) as console, visit(browser, console.link) as page:
        page.get_by_role("link", name="Log", exact=True).click()
        expect(page.locator(".verdict h2")).to_have_text("The log is intact")
        [bundle] = [path for path in (history.location / "tile" / "entries").rglob("*") if path.is_file()]
        bundle.write_bytes(bundle.read_bytes().replace(b"billing", b"support"))
        press(page, "Verify now")
        expect(page.locator("#banners")).to_contain_text("The log was tampered with")


def test_a_cycle_a_missing_parent_and_a_wide_fan_out_are_drawn(browser, history, tmp_path):
    root = history.tool("a", "fetch_page", parents=["loop", "lost"])
    history.tool("a", "again", attributes={events.EVENT_ID: "loop"}, parents=[root])
    for _ in range(10_000):
        history.event(events.TOOL_CALL, "b", None, {events.TOOL_NAME: "ping"}, parents=[root], by="sdk")
    history.flush().why(id_of(root))
    with Console(tmp_path, ["ui", "--no-browser", id_of(root)]) as console, visit(browser, console.link) as page:
        expect(page.locator(".edge")).to_have_count(3)
        page.locator(".node.missing").click()
        expect(page.locator(".inspector")).to_contain_text("Parent lost is not in the log")
        page.get_by_role("link", name="Downstream", exact=True).click()
        press(page, "9,998 more events")
        page.locator(".inspector .row").first.click()
        expect(page.locator("h1")).to_contain_text("b called ping")


def test_a_long_context_is_shown_to_its_end_and_an_erased_payload_says_so(browser, history):
    split = SplitHistory(history.home.parent / "split")
    split.config.write_text(history.config.read_text())
    call = split.model("a", {"messages": [{"role": "user", "content": f"Line {n}."} for n in range(700)]}, {})
    split.erase(lookup := split.tool("a", "lookup", result="private"))
    with Console(split.home.parent) as console, visit(browser, console.link) as page:
        details = page.get_by_label("Details", exact=True)
        go(page, f"event?id={id_of(call)}")
        page.locator(".node", has_text="asked the model").click()
        press(details, "Show more than these 1,000 values")
        expect(details).to_contain_text("Line 699.")
        go(page, "events")
        expect(page.locator(".row", has_text="dana erased the payloads of 1 event")).to_be_visible()
        go(page, f"event?id={id_of(lookup)}")
        page.locator(".node", has_text="called lookup").click()
        expect(details).to_contain_text(re.compile("The payload is erased.*by dana: asked to be forgotten"))
