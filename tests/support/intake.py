"""Stand-ins for the collector and the rules port, for tests of the SDK that script their answers.

Only the standard library is used, so that they also run in the environments of older Pythons and packages.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class Served:
    """A loopback server, as a context manager. `answer(request, body)` gives a status, a body and maybe headers."""

    def __init__(self, port=0, tls=None):
        served = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                status, body, *headers = served.answer(self, self.rfile.read(int(self.headers["content-length"] or 0)))
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {"content-length": len(body), **(headers[0] if headers else {})}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.server.handle_error = lambda *_: None
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()


class Recorded(dict):
    """An event's attributes, with short names for the common ones."""

    id = property(lambda self: self["wake.event.id"])
    kind = property(lambda self: self["wake.event.kind"])
    agent = property(lambda self: self["wake.agent.id"])
    instance = property(lambda self: self.get("wake.agent.instance"))
    tool = property(lambda self: self.get("gen_ai.tool.name"))
    parents = property(lambda self: set(self.get("wake.parents", ())))
    origins = property(lambda self: list(self.get("wake.origins", ())))
    payload = property(lambda self: json.loads(self["wake.payload"]))
    trace_id = ""


class Intake(Served):
    """Keeps the events that it is sent. `script(request, spans)` may give an answer in place of taking them."""

    def __init__(self, script=None, **options):
        super().__init__(**options)
        self.script = script
        self.spans = []
        self.requests = []

    def answer(self, request, body):
        spans = json.loads(body)["resourceSpans"][0]["scopeSpans"][0]["spans"]
        self.requests.append((request.headers, len(body)))
        if self.script and (scripted := self.script(request, spans)):
            return scripted
        self.spans += spans
        return 200, {}

    def events(self, *recorders, kind=None):
        """What has arrived once the recorders are flushed, in the order in which the events began."""
        for recorder in recorders:
            assert recorder.flush(90), recorder.health()
        found = []
        for span in sorted(self.spans, key=lambda span: int(span["startTimeUnixNano"])):
            event = Recorded((each["key"], _value(each["value"])) for each in span["attributes"])
            event.trace_id = span["traceId"]
            if "wake.event.kind" in event and kind in (None, event.kind):
                found.append(event)
        return found


def _value(value):
    ((kind, held),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in held["values"]]
    return int(held) if kind == "intValue" else held


class RulesPort(Served):
    """Serves the rules given to `set` by long poll, and keeps each query in `asked`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.changed = threading.Condition()
        self.rules = {"version": "0"}
        self.asked = []
        self.broken = False

    def set(self, *quarantines, **rules):
        """Returns once each of the quarantines holds the new rules."""
        with self.changed:
            self.rules = {"version": str(int(self.rules["version"]) + 1), **rules}
            self.changed.notify_all()
            assert self.changed.wait_for(lambda: all(map(self._confirmed, quarantines)), 90)

    def halt(self, quarantine, *agents):
        self.set(quarantine, halts=[{"id": "halt-1", "agents": agents, "reason": "drill"}])

    def _confirmed(self, quarantine):
        return any(
            ask.get("have") == [self.rules["version"]] and quarantine.agent in ask["agent"] for ask in self.asked
        )

    def answer(self, request, _body):
        ask = parse_qs(urlsplit(request.path).query)
        with self.changed:
            self.asked.append(ask)
            self.changed.notify_all()
            self.changed.wait_for(lambda: ask.get("have") != [self.rules["version"]], float(ask.get("wait", [0])[0]))
            return (503, b"broken") if self.broken else (200, self.rules)


def ancestors(event, events):
    """The ids of every event upstream of `event`. Fails on a cycle."""
    by_id = {each.id: each for each in events}
    found, waiting = set(), list(event.parents)
    while waiting:
        if (parent := waiting.pop()) not in found:
            found.add(parent)
            waiting += by_id[parent].parents if parent in by_id else ()
    assert event.id not in found, "an event is its own ancestor"
    return found


def context_of(event, events):
    """The content of each message that a model call read, with those in the calls that it continues."""
    by_id, payload = {each.id: each for each in events}, event.payload
    messages = payload["input"]
    while "continues" in payload:
        payload = by_id[payload["continues"]["event"]].payload
        messages = payload["input"] + messages
    return [message["content"] for message in messages]
