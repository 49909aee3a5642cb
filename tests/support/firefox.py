"""A headless Firefox, driven by WebDriver BiDi, since Playwright needs a build of its own."""

import itertools
import json
import re
import shutil
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.support.bucket import lacking
from tests.support.ports import PATIENCE, wait_for

ENTER = "\ue007"


class Tab:
    """`errors` has what the page threw, or logged as an error."""

    def __init__(self, socket):
        self._socket, self._ids, self.errors = socket, itertools.count(), []
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])
        self._context = self._send("browsingContext.getTree")["contexts"][0]["context"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def resize(self, width):
        self._send("browsingContext.setViewport", context=self._context, viewport={"width": width, "height": 800})

    def evaluate(self, expression):
        got = self._send("script.evaluate", expression=expression, target={"context": self._context}, awaitPromise=True)
        assert got["type"] == "success", got
        return got["result"].get("value")

    def shows(self, selector, text):
        texts = f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => each.textContent).join()"
        wait_for(lambda: text in self.evaluate(texts), f"{text!r} in {selector}")

    def click(self, selector):
        found = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{found}.scrollIntoView({{ block: 'center' }})")
        box = json.loads(self.evaluate(f"JSON.stringify({found}.getBoundingClientRect())"))
        move = {"type": "pointerMove", "x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._perform("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def type(self, text):
        self._perform("key", [{"type": way, "value": key} for key in text for way in ("keyDown", "keyUp")])

    def _perform(self, device, actions):
        sources = [{"type": device, "id": device, "actions": actions}]
        self._send("input.performActions", context=self._context, actions=sources)

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (got := json.loads(self._socket.recv(PATIENCE)))["type"] == "event":
            if got["params"]["level"] == "error":
                self.errors.append(got["params"]["text"])
        assert got["type"] == "success", got
        return got["result"]


@contextmanager
def firefox(folder):
    path = shutil.which("firefox-esr") or shutil.which("firefox") or lacking("Firefox", "firefox-esr")
    output, profile = folder / "firefox.out", folder / "profile"
    profile.mkdir()
    command = [path, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0", "about:blank"]
    # The second variable has it refuse every connection but to loopback.
    env = {"HOME": str(folder), "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
    with output.open("w") as out, subprocess.Popen(command, env=env, stdout=out, stderr=out) as process:
        try:
            address = wait_for(lambda: re.search(r"listening on (ws://\S+)", output.read_text()), "Firefox")[1]
            with connect(f"{address}/session", proxy=None, open_timeout=PATIENCE) as socket:
                yield (tab := Tab(socket))
            assert not tab.errors
        finally:
            process.kill()
