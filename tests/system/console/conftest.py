"""One browser for this folder. A file defines `console`, and its tests share one tab on it through `page`."""

import re

import pytest

from tests.support.console import WIDTHS, chromium, fits, visit


@pytest.fixture(scope="package")
def browser():
    # Not for the session: while Playwright runs, no other test on this thread can start an event loop.
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, console):
    with visit(browser, console.link, permissions=["clipboard-read", "clipboard-write"]) as tab:
        tab.wait_for_selector("h1")
        yield tab


@pytest.fixture(params=WIDTHS)
def width(request):
    return request.param


@pytest.fixture
def page(tab, console, width):
    """The shared tab at each width. It shows nothing until `go` opens a view."""
    tab.goto(f"{console.url}/icon.svg")
    tab.set_viewport_size({"width": width, "height": 800})
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    assert fits(tab), "something is too wide"


@pytest.fixture
def agent(request, width):
    """A short name that no other test of a shared gateway uses."""
    return f"{re.sub('[^a-z]', '', request.node.originalname[5:])[:14]}{width}"
