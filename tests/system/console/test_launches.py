"""What needs a console of its own: the demo, a link, a damaged or large log, and replicas with a bucket."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.bucket import s3  # noqa: F401 (a fixture)
from tests.support.console import Console, at_each_width, go, press, row_of, shows, visit, without_gateway
from tests.support.history import History, id_of
from tests.support.ports import wait_for
from tests.support.stack import Stack, route
from tests.support.upstream import Upstream, tool_call
from wake.schema import events
from wake_collector.console.log_health import MAX_AUDITED_UNASKED

ATTACKER_ACCOUNT = "GB33BUKB20201555555555"


@pytest.fixture
def history(tmp_path):
    return without_gateway(History(tmp_path))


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
        expect(details.locator("mark", has_text=ATTACKER_ACCOUNT).first).to_be_in_viewport()

        page.locator(".summary").get_by_role("link", name="tool:fetch_page").click()
        expect(page.locator(".node", has_text="billing was refused pay").first).to_be_visible()
        page.go_back()
        press(page, "Halt billing")
        press(page.get_by_role("dialog"), "Halt")
        expect(page.get_by_role("dialog")).to_contain_text("Confirmed.")
        press(page, "Done")
        go(page, "fleet")
        expect(page.locator("tr", has_text="Halted").locator(".agent")).to_have_text("billing")
        assert console.stop() == 0
        shows(page, page.locator("#banners"), "The console is closed")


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


def change_an_entry(history):
    [bundle] = [path for path in (history.location / "tile" / "entries").rglob("*") if path.is_file()]
    bundle.write_bytes(bundle.read_bytes().replace(b"billing", b"support"))


def remove_the_checkpoint(history):
    (history.location / "checkpoint").unlink()


@pytest.mark.parametrize("damage", [change_an_entry, remove_the_checkpoint])
def test_damage_that_one_view_meets_turns_every_view_red(browser, history, tmp_path, damage):
    history.tool("billing", "pay", {"euros": 4800})
    history.tool("intern", "lookup")
    history.flush()
    with Console(tmp_path) as console, visit(browser, console.link) as page:
        page.get_by_role("link", name="Findings").click()
        shows(page, page.locator("main"), "No findings")
        shows(page, page.locator(".light", has_text="Log"), "verified")
        damage(history)
        press(page, "Audit now")
        banner = page.locator("#banners .bad").first
        shows(page, banner, "The log was tampered with")
        for _ in at_each_width(page):
            for view in ("Findings", "Fleet", "Events", "Usage", "Log"):
                go(page, view.lower())
                expect(page.locator("h1")).to_have_text(view)
                expect(banner).to_contain_text("The log was tampered with")
                expect(page.locator("body")).not_to_contain_text(re.compile("No findings|No events|intact|Logverified"))
        if damage is change_an_entry:
            press(page, "Verify now")
            shows(page, page.locator(".tile.bad"), "Tampered")
            assert sum(map(int, page.locator(".tile b").all_inner_texts())) == 2


def test_a_large_log_is_folded_paged_and_audited_only_when_asked(browser, history, tmp_path):
    root = history.tool("a", "fetch_page")
    for _ in range(MAX_AUDITED_UNASKED):
        history.event(events.TOOL_CALL, "b", None, {events.TOOL_NAME: "ping"}, parents=[root], by="sdk")
    history.flush()
    with Console(tmp_path, ["ui", "--no-browser", id_of(root)]) as console, visit(browser, console.link) as page:
        page.get_by_role("link", name="Downstream", exact=True).click()
        for _ in at_each_width(page):
            press(page, "19,998 more events")
            press(page, "Show more of the other 19,798")
            expect(page.locator(".inspector .row")).to_have_count(400)
        page.locator(".inspector .row").first.click()
        expect(page.locator("h1")).to_contain_text("b called ping")
        go(page, "findings")
        expect(page.locator(".empty h3")).to_have_text("Not audited yet")
        go(page, "events")
        page.get_by_role("link", name="Older").click()
        expect(page.locator("a.row").first).to_have_attribute("data-key", "19900")


def test_replicas_on_postgresql_are_halted_and_their_log_is_read_from_a_bucket(browser, tmp_path, postgres, s3):  # noqa: F811
    with Upstream() as upstream:
        toml = f'[state]\nurl = "{postgres.database()}"\nlease = "60s"\n[log]\nurl = "s3://{s3.bucket}/console"\n'
        toml += route("bank", "mcp", upstream.url) + '[approvals]\nhold = "1ms"\n'
        toml += '[[rules]]\nid = "payments"\ntools = ["pay"]\naction = "ask"\n'
        with Stack(tmp_path / "near", toml) as near:
            shutil.copytree(near.home, tmp_path / "far/.wake", ignore=shutil.ignore_patterns("spool", "collector"))
            toml += f'[collector]\nlisten = "127.0.0.1:{near.ports["collector"]}"\n'
            with (
                Stack(tmp_path / "far", toml, collector=False) as far,
                far.client("billing") as client,
                Console(near.folder) as console,
                visit(browser, console.link) as page,
            ):

                def refusal():
                    return client.post("/mcp/bank", json=tool_call("pay", {"euros": 4800})).headers.get("wake-halt")

                assert refusal().startswith("approval:")
                page.get_by_role("link", name="Approvals").click()
                shows(page, page.locator(".arguments"), "4800")
                page.keyboard.type("a\n")
                press(page, "Done")
                wait_for(lambda: refusal() is None, "the approved call")
                far.flush()
                go(page, "fleet")
                press(row_of(page, "billing"), "Halt")
                page.keyboard.press("Enter")
                for _ in at_each_width(page):
                    expect(page.get_by_role("dialog").locator("li", has_text=": confirmed")).to_have_count(2)
                assert refusal().startswith("halt-")
                press(page, "Done")
                go(page, "events?search=4800&kind=tool_call")
                page.locator("a.row").click()
                expect(page.locator(".inspector")).to_contain_text(re.compile("4800.*SignatureValid"))
                go(page, "log")
                shows(page, page.locator(".verdict h2"), "The log is intact")
                for _ in at_each_width(page):
                    expect(page.locator(".facts")).to_contain_text(f"s3://{s3.bucket}/console")
