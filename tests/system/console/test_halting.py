"""Halting, lifting and live events, beside a real gateway and collector."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect

from tests.support.console import Console, at_each_width, go, poll, press, row_of, shows
from tests.support.ports import PATIENCE, wait_for
from tests.support.stack import Stack, route
from tests.support.upstream import Upstream, echo, tool_call

MARKUP = '<img src=x onerror=alert(1)><script>alert(2)</script>"><b id=planted>'


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def stack(tmp_path_factory, upstream):
    with Stack(tmp_path_factory.mktemp("fleet"), route("bank", "mcp", upstream.url)) as stack:
        yield stack


@pytest.fixture(scope="module")
def console(stack):
    with Console(stack.folder) as console:
        yield console


@pytest.fixture
def dialog(page, stack):
    yield page.get_by_role("dialog")
    for each in stack.control("halts"):
        stack.control("lift", id=each["id"])


def call(stack, agent, tool="lookup", **arguments):
    with stack.client(agent) as client:
        return client.post("/mcp/bank", json=tool_call(tool, arguments))


def halt_by_name(page, names, scope="Agents"):
    press(page, "Halt…")
    page.get_by_role("dialog").get_by_text(scope, exact=True).click()
    page.get_by_label("Names or ids").fill(names)
    page.keyboard.press("Enter")


def test_a_halt_needs_confirming_says_what_it_cut_and_can_be_lifted(page, dialog, stack, upstream, agent):
    call(stack, agent)
    go(page, f"fleet?search={agent}")
    press(row := row_of(page, agent), "Halt")
    expect(dialog.locator("h2")).to_have_text(f"Halt {agent}?")
    page.keyboard.press("Escape")
    expect(row.get_by_role("button")).to_be_focused()
    assert stack.control("halts") == []

    held = threading.Event()
    upstream.script = lambda request: (held.set(), request.hold()) if b"slow" in request.body else echo(request)
    slow = threading.Thread(target=call, args=(stack, agent, "slow"))
    slow.start()
    assert held.wait(PATIENCE)
    press(row, "Halt")
    page.keyboard.type("odd payments\n")
    expect(dialog).to_contain_text(re.compile(f"Confirmed.*1 exchange under way.*1 from {agent}"))
    slow.join()
    [halt] = stack.control("halts")
    assert (halt["agents"], halt["reason"]) == ([agent], "odd payments")
    assert call(stack, agent).headers["wake-halt"] == halt["id"]

    press(dialog, "Done")
    press(row, "Lift")
    press(dialog, "Lift")
    expect(dialog).to_contain_text(f"Lifted {agent}")
    assert "wake-halt" not in call(stack, agent).headers


def test_a_halt_that_covers_nobody_is_amber_and_its_notes_keep_their_case(page, dialog, stack):
    call(stack, "support/researcher")
    go(page, "brake")
    for scope, name in (("Agents", "support/reseacher"), ("Tokens", "billing")):
        halt_by_name(page, name, scope)
        expect(dialog.locator(".notice.warn")).to_contain_text(re.compile(f"covers nobody.*{name}"))
        expect(dialog.locator(".notice.good")).to_have_count(0)
        if scope == "Agents":
            expect(dialog.locator(".facts li").first).to_have_text(re.compile(f"^{name} "))
        press(dialog, "Done")


@pytest.mark.parametrize("width", [1280])
def test_findings_says_that_a_halt_held_only_if_it_refused_a_call(page, dialog, stack):
    call(stack, "cashier")
    mistyped, meant = (stack.control("halt", agents=[name], force=True)["id"] for name in ("cashire", "cashier"))
    call(stack, "cashier")
    stack.flush()
    go(page, "findings")
    held = page.locator(".order", has_text=meant).locator(".pill.good")
    wait_for(lambda: press(page, "Audit now") or page.wait_for_timeout(300) or held.count(), "the audit")
    expect(held).to_have_text("Held")
    expect(page.locator(".order", has_text=mistyped).locator(".pill.warn")).to_have_text("Refused no call")


def test_only_commas_separate_names(page, dialog, stack):
    call(stack, "Support Bot")
    call(stack, "intern")
    go(page, "brake")
    halt_by_name(page, " Support Bot , intern")
    expect(dialog).to_contain_text("Confirmed.")
    assert sorted(stack.control("halts")[0]["agents"]) == ["Support Bot", "intern"]
    assert "wake-halt" in call(stack, "Support Bot").headers


def test_an_unknown_name_is_refused_in_the_dialogs_own_terms(page, dialog, stack):
    call(stack, "intern")
    go(page, "brake")
    halt_by_name(page, "intren")
    expect(dialog.get_by_role("alert")).to_have_text(re.compile(r"^Nothing was halted\..*Did you mean intern\?$"))
    assert stack.control("halts") == []
    dialog.get_by_text("Whole fleet").click()
    expect(dialog.locator("h2")).to_have_text("Halt the whole fleet?")
    expect(dialog.locator(".notice")).to_have_count(0)
    expect(dialog.get_by_label("Halt this name even so")).to_be_hidden()

    dialog.get_by_text("Agents", exact=True).click()
    press(dialog, "Halt")
    dialog.get_by_label("Halt this name even so").check()
    press(dialog, "Halt")
    expect(dialog).to_contain_text("covers nobody")
    assert stack.control("halts")[0]["agents"] == ["intren"]


@pytest.mark.parametrize("width", [1280])
def test_a_halt_that_an_sdk_did_not_confirm_says_so_wherever_it_is_shown(page, dialog, stack):
    call(stack, "sleeper")
    go(page, "findings")
    with stack.client("sleeper") as client:
        client.get(f"{stack.rules_url}/v1/rules", params={"agent": "sleeper", "process": "sleepy"}).raise_for_status()
    halt_by_name(page, "sleeper")
    expect(dialog).to_contain_text(re.compile("NOT confirmed.*sleepy"))
    press(dialog, "Done")
    stack.flush()
    verdict = page.locator(".order", has_text="sleeper").locator(".pill")
    wait_for(lambda: press(page, "Audit now") or page.wait_for_timeout(300) or verdict.count(), "the audit")
    for _ in at_each_width(page):
        go(page, "findings")
        expect(verdict).to_have_text("Not confirmed")
        go(page, "brake")
        expect(page.locator(".order", has_text="sleeper")).to_contain_text("was NOT confirmed")
        go(page, "fleet")
        expect(row_of(page, "sleeper").locator(".standing .pill.warn")).to_have_text("Unconfirmed")


def test_markup_stays_text_and_a_quarantine_that_nothing_enforces_says_so(page, dialog, stack):
    stack.control("halt", agents=["<b>bold</b>"], reason=MARKUP, force=True)
    made = stack.control("quarantine", selectors={"lock": ["idle"]}, force=True)
    go(page, "brake")
    expect(page.locator(".order", has_text=made["id"])).to_contain_text("Nothing enforces this quarantine")
    press(page.locator(".order", has_text="<b>bold</b>"), "Lift")
    expect(dialog).to_contain_text(MARKUP)
    expect(page.locator("#planted, img[src=x]")).to_have_count(0)
    stack.control("lift", id=made["id"])


def test_a_charter_shows_its_true_time_and_follows_its_calls(page, stack, agent):
    for life in ("3h", "3d"):
        terms = {"id": agent + life, "agents": [agent + life], "expires_in": life, "budget": [{"calls": 3}]}
        stack.control("put_charter", terms=terms)
    go(page, "brake")
    hours, days = (page.locator(f'[data-key="{agent}{life}"]') for life in ("3h", "3d"))
    expect(hours).to_contain_text(re.compile(r"0 of 3.*(3 h|2 h 5\d min) left"))
    expect(days).to_contain_text("3 d left")
    call(stack, f"{agent}3h")
    shows(page, hours.locator(".meter"), "1 of 3")


def test_a_list_that_is_in_use_says_how_many_events_wait(page, stack, agent):
    call(stack, agent)
    page.mouse.move(0, 0)
    go(page, f"events?agent={agent}")
    rows, live = page.locator("a.row"), page.locator(".live")
    shows(page, rows, "lookup")
    expect(live).to_have_text("Live")
    page.keyboard.press("j")
    with stack.client(agent) as client:
        for _ in range(8):
            client.post("/mcp/bank", json=tool_call("file"))
    shows(page, live, "Paused, 8 new")
    expect(rows).to_have_count(1)
    live.get_by_role("button").click()
    expect(rows).to_have_count(9)
    expect(live).to_have_text("Live")

    rows.first.hover()
    call(stack, agent, "late")
    shows(page, live, "Paused, 1 new")
    expect(rows.first).to_contain_text("called file")
    page.mouse.move(0, 0)
    shows(page, rows.first, "called late")


def test_a_graph_says_that_it_is_a_snapshot(page, stack, agent):
    call(stack, agent, agent)
    stack.flush()
    go(page, f"origin?id=tool:{agent}")
    expect(page.locator(".node.event")).to_have_count(1)
    expect(page.locator(".summary")).to_contain_text("It is in 1 agent, and no later event")
    call(stack, agent, agent)
    stack.flush()
    shows(page, page.locator(".snapshot"), "The log has 1 newer event")
    press(page, "Trace again")
    expect(page.locator(".node.event")).to_have_count(2)


@pytest.mark.parametrize("width", [1280])
def test_a_check_clears_only_the_events_that_it_read(page):
    def overtaken(route):
        log = route.fetch().json()
        audit = {"events": read, "findings": [], "halts": [], "traced": 0, "actions": 0, "traced_share": None}
        verify = {"ok": True, "size": 0, "checkpoint": "old", "findings": [], "restored": []}
        for check, report in (("audit", audit), ("verify", verify)):
            log[check] = {"running": False, "last": {"report": report, "findings": 0, "finished": 0}}
        route.fulfill(json=log | {"size": 49})

    read = 0
    page.route(re.compile(r"/api/log\b"), overtaken)
    go(page, "log")
    expect(page.locator(".verdict h2")).to_have_text("Verifying…")
    expect(page.locator(".tile")).to_have_count(0)
    go(page, "findings")
    expect(page.locator(".empty h3")).to_have_text("Not audited yet")
    read = 40
    shows(page, page.locator(".empty"), "read 40 of the log's 49 events")
    expect(page.locator(".empty h3")).to_have_text("No findings so far")


@pytest.mark.parametrize("width", [1280])
def test_a_halt_that_another_brake_never_had_or_that_cannot_be_checked_did_not_hold(page):
    halt = {"event": "@0", "from_ns": 0, "confirmed": True, "refused": 1, "agents": ["a"]}
    halts = [halt | {"id": "halt-1", "elsewhere": 2}, halt | {"id": "halt-2", "agents": []}]
    report = {"events": 9, "findings": [], "halts": halts, "traced": 0, "actions": 0, "traced_share": None}
    audit = {"running": False, "last": {"report": report, "findings": 0, "finished": 0}}
    page.route(re.compile(r"/api/log\b"), lambda route: route.fulfill(json=route.fetch().json() | {"audit": audit}))
    go(page, "findings")
    expect(page.locator(".order .pill.warn")).to_have_text(["Scope unknown", "2 calls passed another brake"])
    expect(page.locator(".tile", has_text="Halts that held").locator("b")).to_have_text("0")


# Last, since it ruins the stack.
@pytest.mark.parametrize("width", [1280])
def test_the_worst_fault_comes_first(page, stack):
    go(page, "fleet")
    shutil.rmtree(stack.home / "state")
    stack.kill_collector()
    banners = page.locator("#banners .notice")
    shows(page, banners, "The collector is down")
    shows(page, banners, "can't read the brake's state")
    for _ in at_each_width(page):
        poll(page)
        expect(banners.first).to_have_class("notice bad")
        expect(banners.first.locator("strong")).to_be_in_viewport(ratio=1)
        expect(banners.last).to_have_class("notice warn")
