"""Claude Code's real CLI, run offline against a scripted Messages API on loopback.

def script(request):
    if request.step == 0:
        return [use("mcp__crm__lookup_order", {"order": "1234"})]
    return [say(f"It is {request.results[0]}")]

with ClaudeCode(tmp_path, script) as code:
    options = code.options(mcp_servers={"crm": crm}, allowed_tools=["mcp__crm__lookup_order"])
    async for message in query(prompt="Where is my order?", options=options): ...
"""

import json
import os
import threading
import traceback
import uuid
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from claude_agent_sdk import ClaudeAgentOptions

from tests.support.ports import free_port

MODEL = "claude-sonnet-4-5"


def say(text):
    return {"type": "text", "text": text}


def use(name, arguments, id=None):
    return {"type": "tool_use", "id": id or f"toolu_{uuid.uuid4().hex[:20]}", "name": name, "input": arguments}


def text_of(content):
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)


class Request:
    """One request to the model, as a script sees it."""

    def __init__(self, body):
        self.body = body
        self.system = text_of(body.get("system", ""))
        said = [message["content"] for message in body["messages"] if message["role"] != "assistant"]
        roles = [message["role"] for message in body["messages"]]
        self.step = roles.count("assistant")
        self.first = text_of(said[0])
        self.text = "\n".join(map(text_of, said))
        since = len(roles) - roles[::-1].index("assistant") if self.step else 0
        new = [message["content"] for message in body["messages"][since:]]
        self.latest = "\n".join(map(text_of, new))
        blocks = [block for content in new if not isinstance(content, str) for block in content]
        self.results = [text_of(block.get("content", "")) for block in blocks if block["type"] == "tool_result"]


class ClaudeCode:
    """Serves `script(request) -> blocks`, on a thread per request, so a script may wait.

    The CLI inherits this process's environment, so inside the block that is emptied of all but what the CLI needs.
    """

    def __init__(self, folder, script):
        self.script = script
        self.requests = []
        self.failures = []
        self.home = folder / "claude-home"
        self.home.mkdir(exist_ok=True)
        self._exits = ExitStack()

    def __enter__(self):
        server = self._exits.enter_context(_Server(("127.0.0.1", free_port()), _Messages))
        server.code = self
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._exits.callback(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "PATH": os.defpath,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "not-a-key",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        self._exits.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        return self

    def __exit__(self, *error):
        self._exits.close()
        assert not self.failures, self.failures[0]

    def options(self, **settings):
        defaults = {"tools": [], "setting_sources": [], "model": MODEL, "cwd": self.home, "permission_mode": "default"}
        return ClaudeAgentOptions(**defaults | settings)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """The CLI hangs up when it is interrupted or exits, which is no failure."""


class _Messages(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path.partition("?")[0] != "/v1/messages":
            self.send_error(404)
            return
        code = self.server.code
        request = Request(json.loads(body))
        code.requests.append(request)
        try:
            blocks = code.script(request)
        except Exception:
            code.failures.append(traceback.format_exc())
            blocks = [say("The script failed.")]
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in _events(request.body["model"], blocks):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


def _events(model, blocks):
    """The stream for a response. `blocks` may be a generator that waits between them."""
    message = {"id": f"msg_{uuid.uuid4().hex[:20]}", "type": "message", "role": "assistant", "model": model}
    usage = {"input_tokens": 11, "output_tokens": 1}
    yield {"type": "message_start", "message": {**message, "content": [], "stop_reason": None, "usage": usage}}
    stop_reason = "end_turn"
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            stop_reason = "tool_use"
            start = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}
