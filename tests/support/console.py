"""A real `wake ui`, and a headless Chromium to look at it with."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.ports import PATIENCE, free_port, wait_for

WIDTHS = (1280, 390)
# A label that spills out of its button takes the clicks that are meant for the next one.
FITS = "[...document.querySelectorAll('html, main, .button')].every((each) => each.scrollWidth <= each.clientWidth)"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Console:
    """Runs `wake ARGUMENTS` in `folder`, until the block ends with Ctrl-C."""

    def __init__(self, folder, arguments=("ui", "--no-browser"), env=None):
        self._out = folder / "console.out"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("WAKE_", "BROWSER"))}
        screenless = inherited | {"DISPLAY": "", "WAYLAND_DISPLAY": ""} | (env or {})
        with self._out.open("w") as out:
            command = [sys.executable, "-m", "wake_gateway", *arguments]
            self.process = subprocess.Popen(command, cwd=folder, env=screenless, stdout=out, stderr=out)

    def __enter__(self):
        try:
            wait_for(lambda: self.links or self.process.poll() is not None, "the console's link", 3 * PATIENCE)
            assert self.links, self.output
        except BaseException:
            self.stop()
            raise
        self.url = self.link.partition("/#")[0]
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.output, self.output

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(PATIENCE)

    @property
    def output(self):
        return self._out.read_text()

    @property
    def links(self):
        return re.findall(r"(http://\S+ticket=\S+)\n", self.output)

    @property
    def link(self):
        """The one that is still unused."""
        return self.links[-1]

    def client(self, token=None):
        headers = {"origin": self.url} | ({"authorization": f"Bearer {token}"} if token else {})
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=PATIENCE)

    def token(self):
        with self.client(self.link.partition("ticket=")[2]) as client:
            return client.post("/api/session").json()["token"]


@contextmanager
def chromium():
    path = shutil.which("chromium")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
        yield browser


@contextmanager
def visit(browser, link, **options):
    """A page in a fresh profile. It may not throw, break its own policy, open an alert or load from elsewhere."""
    faults, home = [], link.partition("#")[0]
    # With no GPU, an animation keeps a processor busy.
    usual = {"viewport": {"width": 1440, "height": 900}, "reduced_motion": "reduce"}
    with browser.new_context(**usual | options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((home, "blob:")) or faults.append(request.url))
        page.goto(link)
        yield page
    assert not faults


def go(page, view):
    page.goto(f"{page.url[: page.url.index('/', len('http://'))]}/#/{view}")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def poll(page):
    """Has the page ask again now, as it does when its tab comes back, and not after its pause."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def shows(page, locator, text):
    """Waits for it, without waiting out the page's pauses."""

    def is_shown():
        if text in "".join(locator.all_inner_texts()):
            return True
        poll(page)
        return page.wait_for_timeout(150)

    wait_for(is_shown, text)


def fits(page):
    return page.evaluate(FITS)


def at_each_width(page):
    """For looking at what is too costly to bring about twice."""
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        yield width
        assert fits(page), "something is too wide"


def row_of(page, agent):
    return page.locator(f'.agents tr[data-key="{agent}"]')


def without_gateway(history):
    """Points a made-up log's wake.toml at ports on which nothing listens."""
    ports = f'[gateway]\ncontrol_listen = "127.0.0.1:{free_port()}"\n[collector]\nlisten = "127.0.0.1:{free_port()}"\n'
    history.config.write_text(history.config.read_text() + ports)
    return history
