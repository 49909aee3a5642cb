"""Wake with everything on, and the proxies that it is compared with."""

import json
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

import psutil

from scripts.benchmarks.traffic import load, texts
from tests.support.ports import free_port, is_listening, wait_for
from tests.support.stack import BIN, ROOT, Stack, route

SIZES = (1 << 10, 100 << 10, 4 << 20)
EVENTS = 200
CPU_CLOCK = 2
NEVER = 'forbid(principal, action, resource == Wake::Tool::"wipe");'
POLICIES = {
    "when": """[[rules]]\nid = "no-drop"\ntools = ["*"]\nwhen = 'args.text.contains("DROP TABLE")'""",
    "values": '[[flow.rules]]\nid = "payee"\ntools = ["*"]\nforbid_origins = ["tool:inbox"]\n'
    'arguments = ["account"]\nvouched_by = ["user", "tool:suppliers"]',
    "limit": '[[limits]]\nid = "daily"\ncalls = 1000000000\nper = "24h"',
    "breaker": '[[breakers]]\nid = "stuck"\nrepeats = 1000\naction = "notify"',
}
FASTMCP = """
import asyncio, sys
from fastmcp import Client
from fastmcp.server import create_proxy

async def main():
    async with Client(sys.argv[1]) as client:
        options = dict(stateless_http=True, json_response=True, log_level="error", show_banner=False)
        await create_proxy(client).run_async(transport="http", host="127.0.0.1", port=int(sys.argv[2]), **options)

asyncio.run(main())
"""
LITELLM_DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
LITELLM_SETTINGS = {"LITELLM_LOG": "ERROR"} | {f"LITELLM_LOCAL_{each}": "True" for each in LITELLM_DOWNLOADS}
NGINX = """daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{
  access_log off; keepalive_requests 1000000;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream u {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://u; proxy_http_version 1.1; proxy_set_header Connection ""; }}
  }}
}}"""


class Proxy:
    def __init__(self, pid, port):
        self.process, self.port = psutil.Process(pid), port

    def cpu_seconds(self):
        """Of all its threads, by the kernel's own clock for that process, which is finer than its ticks."""
        return time.clock_gettime(~self.process.pid << 3 | CPU_CLOCK)

    def settle(self, request, calls):
        """Waits for work that outlasts the last reply."""

    def cost(self, requests, count, connections=32, run=load.run, **options):
        """CPU µs per call. No two requests are the same."""
        if len(requests) < count:
            requests = [texts.renewed(each) for each in islice(cycle(requests), count)]
        before = self.cpu_seconds()
        run(self.port, requests, count, connections, **options)
        self.settle(requests[0], count)
        return (self.cpu_seconds() - before) / count * 1e6


class Wake(Proxy):
    def __init__(self, stack, listener="listen"):
        super().__init__(stack.gateway.pid, stack.ports[listener])
        self.stack, self.token = stack, stack.token("support/researcher", subject="user-1", via=["support"])
        stack.flush()
        self.entries = self.log_size()

    def log_size(self):
        return int((self.stack.home / "log" / "checkpoint").read_text().splitlines()[1])

    def cost(self, *arguments, **options):
        self.stack.flush()
        self.entries = self.log_size()
        return super().cost(*arguments, **options)

    def settle(self, request, calls):
        """Signing and export are part of the cost, and every event must arrive."""
        self.entries += calls * (2 if b"SendMessage" in request[:2000] else 1)
        wait_for(lambda: self.log_size() >= self.entries, "every event in the log")
        assert self.log_size() == self.entries


def side_by_side(rounds, *measures):
    """The median of each measure, taken in turns after one round to warm up."""
    taken = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*taken[1:], strict=True)]


@contextmanager
def process(command, port, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=ROOT, **options) as started:
        try:
            wait_for(lambda: is_listening(port) or started.poll() is not None, str(command[0]))
            assert started.poll() is None, command
            yield Proxy(started.pid, port)
        finally:
            started.kill()


class Bench(ExitStack):
    """Starts each part on demand, and stops them all at the end."""

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="wake-bench-")))
        self.upstream = self.serve("upstream")
        self.url = f"http://127.0.0.1:{self.upstream}"
        return self

    def serve(self, module, *arguments):
        """The port of one of this folder's upstreams."""
        port = free_port()
        command = [sys.executable, "-m", f"scripts.benchmarks.traffic.{module}", str(port), *arguments]
        return self.enter_context(process(command, port)).port

    def wake(
        self,
        gateway="",
        adapter="direct",
        listener="listen",
        halts=1,
        rules=1,
        charters=1,
        agents="[agents.support]",
        rate=10**6,
        more="",
        policies=POLICIES,
    ):
        """A JWT with a chain, a halt on someone else, `policies`, a charter, redaction, spool, signing and export."""
        gateway += f"\nagent_calls_per_second = {rate}" if rate else ""
        toml = f"[gateway]\n{gateway}\n{agents}\n{more}\n" + "".join(f"{POLICIES[each]}\n" for each in policies)
        toml += "".join(route(f"mcp{size}", "mcp", f"{self.url}/mcp/{size}") for size in SIZES)
        toml += route("same", "mcp", f"{self.url}/same/1024")
        toml += route("a2a", "a2a", f"{self.url}/a2a/1024") + route("model", "model", f"{self.url}/model/1024")
        toml += route("events", "model", f"{self.url}/events/{EVENTS}") + route(
            "endless", "model", f"{self.url}/endless/500"
        )
        for number in range(rules):
            tools = '["*"]' if number == 0 else f'["tool-{number}*"]'
            toml += f'[[flow.rules]]\nid = "r{number}"\ncallers = ["support"]\ntools = {tools}\n'
            toml += f'forbid_origins = ["tool:page{number}"]\n'
        stack = Stack(tempfile.mkdtemp(dir=self.folder), toml, adapter=adapter, quiet=True)
        self.enter_context(stack)
        for number in range(halts):
            stack.control("halt", agents=[f"other-{number}"], force=True)
        for number in range(charters):
            agents = ["support" if number == 0 else f"other-{number}"]
            terms = {
                "id": f"c{number}",
                "agents": agents,
                "expires_in": "1h",
                "never": NEVER,
                "budget": [{"calls": 10**9}],
            }
            stack.control("put_charter", terms=terms)
        return Wake(stack, listener)

    def mitmdump(self, *options, mode=None):
        port = free_port()
        mode = f"{mode or f'reverse:{self.url}'}@127.0.0.1:{port}"
        command = [BIN / "mitmdump", "-q", "--mode", mode, "--set", f"confdir={self.folder / 'mitmproxy'}", *options]
        return self.enter_context(process(command, port))

    def copier(self):
        port = free_port()
        command = [sys.executable, "-m", "scripts.benchmarks.traffic.copier", str(port), str(self.upstream)]
        return self.enter_context(process(command, port))

    def streaming_mitmdump(self):
        """Bare mitmdump holds a stream back until it ends, unless an addon says otherwise."""
        (script := self.folder / "stream.py").write_text("def responseheaders(flow): flow.response.stream = True")
        return self.mitmdump("-s", script)

    def fastmcp(self):
        port, quiet = (
            free_port(),
            {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off", "FASTMCP_LOG_LEVEL": "ERROR"},
        )
        command = [ROOT / ".venv-bench/bin/python", "-c", FASTMCP, f"{self.url}/mcp/1024", str(port)]
        return self.enter_context(process(command, port, env=quiet))

    def litellm(self):
        """With no database, no callbacks and no logs, and with its price list and tokenisers read from its package."""
        port, path = free_port(), self.folder / "litellm.json"
        models = [
            {"model_name": name, "litellm_params": {"model": "openai/m-1", "api_base": self.url + base, "api_key": "-"}}
            for name, base in (("m-1", "/model/1024"), ("streams", f"/events/{EVENTS}"))
        ]
        path.write_text(json.dumps({"model_list": models}))
        command = [ROOT / ".venv-litellm/bin/litellm", "--config", path, "--host", "127.0.0.1", "--port", str(port)]
        key = f"sk-{secrets.token_hex(24)}"
        started = self.enter_context(process(command, port, env=LITELLM_SETTINGS | {"LITELLM_MASTER_KEY": key}))
        started.token = key
        return started

    def nginx(self):
        if (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
            return None
        port, path = free_port(), self.folder / "nginx.conf"
        path.write_text(NGINX.format(folder=self.folder, upstream=self.upstream, port=port))
        return self.enter_context(process([program, "-e", "stderr", "-c", path], port))
