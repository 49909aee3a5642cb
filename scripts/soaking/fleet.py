"""Three gateways, a collector and PostgreSQL, set up as docs/replicas.md says."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from scripts.soaking.evidence import LIMIT_SECONDS, LIMITS, REPLICAS, TARGET, Sample
from scripts.soaking.upstream import MARK
from tests.support.ports import PATIENCE, free_port, wait_for
from tests.support.postgres import Link, Postgres, run_sql
from tests.support.stack import Stack, route
from wake_gateway.brake.control.client import Control
from wake_gateway.brake.state.journal import ORPHANED_SECONDS
from wake_gateway.runtime.home import create_home

LEASE_SECONDS = 2
SVID_SECONDS = 10
LINKED = 0
"""The replica that reaches the database over a link that can be broken. It is never killed."""

_TOML = """
[gateway]
metrics_listen = "{{metrics}}"
[collector]
listen = "127.0.0.1:{collector}"
tls = true
[identity]
svid_ttl = "{svid}s"
[[flow.rules]]
id = "no-pay-after-web"
tools = ["pay*"]
forbid_origins = ["tool:fetch_page"]
[[flow.rules]]
id = "payee"
tools = ["transfer"]
forbid_origins = ["tool:fetch_page"]
arguments = ["account"]
vouched_by = ["user", "tool:list_suppliers"]
[[rules]]
id = "refunds"
tools = ["refund"]
when = "args.ticket >= 0"
action = "ask"
[approvals]
hold = "1s"
expires = "10s"
[routes.hosted]
kind = "mcp"
command = {command}
"""
_LIMITS = "".join(
    f'[[limits]]\nid = "{agent}"\ncallers = ["{agent}"]\n{unit} = {allowed}\nper = "{LIMIT_SECONDS}s"\n'
    for agent, (unit, allowed, _) in LIMITS.items()
)
_SERVER = Path(__file__).with_name("stdio_server.py")


class _DurablePostgres(Postgres):
    """The tests' server skips fsync, which would flatter every halt's time."""

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        probe = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "wake"]
        wait_for(lambda: subprocess.run(probe).returncode == 0, "PostgreSQL")


class Fleet(ExitStack):
    def __init__(self, folder, disks, evidence):
        super().__init__()
        self.folder, self.disks, self.evidence = folder, disks, evidence
        self.upstream_port = free_port()
        self.http = self.enter_context(httpx.Client(trust_env=False, verify=False, timeout=PATIENCE))
        upstream = f"http://127.0.0.1:{self.upstream_port}"
        self._notes = folder / "stdio"
        command = json.dumps([sys.executable, "-I", "-S", str(_SERVER), str(self._notes), MARK.decode()])
        self._toml = _TOML.format(collector=free_port(), svid=SVID_SECONDS, command=command) + "".join(
            (
                _LIMITS,
                route("tools", "mcp", f"{upstream}/mcp"),
                route("peer", "a2a", f"{upstream}/a2a"),
                route(TARGET, "a2a", f"{upstream}/a2a"),
                route("llm", "model", f"{upstream}/v1"),
            )
        )

    def start(self):
        self._notes.mkdir(parents=True)
        self.postgres = self.enter_context(_DurablePostgres())
        self.url = self.postgres.database()
        self.link = self.enter_context(Link(self.postgres, self.url))
        self.hub = self._host("collector", self.url)
        create_home(self.hub.config)
        self.replicas = [
            self._host(f"replica-{number}", self.link.url if number == LINKED else self.url)
            for number in range(REPLICAS)
        ]
        for replica in self.replicas:
            less = shutil.ignore_patterns("log", "spool")
            shutil.copytree(self.hub.home, replica.home, ignore=less, dirs_exist_ok=True)
            self.start_gateway(replica)
        self.hub.start_collector()
        self.controls = [Control(replica.config) for replica in self.replicas]
        self.wait_until_ready()

    def start_gateway(self, replica):
        self.read_output(replica, "gateway")
        self.evidence.gateway_starts += 1
        replica.start_gateway(wait=False)

    def is_ready(self, replica):
        with suppress(httpx.TransportError):
            return self.http.get(f"http://127.0.0.1:{replica.ports['listen']}/readyz").status_code == 200
        return False

    def wait_until_ready(self):
        wait_for(lambda: all(map(self.is_ready, self.replicas)), "every replica to be ready")

    def spool(self, number):
        return self.controls[number].call("status")["spool"]

    def database_started(self):
        return run_sql(self.url, "SELECT pg_postmaster_start_time()")[0][0]

    def log_size(self):
        return int((self.hub.home / "log" / "checkpoint").read_text().splitlines()[1])

    def stdio_arrivals(self):
        """Each call that a stdio server read, as its number and the time."""
        return [map(int, line.split()) for notes in self._notes.iterdir() for line in notes.read_text().splitlines()]

    def sample(self):
        for host in (*self.replicas, self.hub):
            with suppress(psutil.Error):
                process = psutil.Process((host.gateway or host.collector).pid)
                if memory := process.memory_info().rss:
                    samples = self.evidence.samples.setdefault(f"{host.folder.name} (pid {process.pid})", [])
                    samples.append(Sample(time.time_ns(), memory, process.num_fds()))

    def stop(self):
        """Once the dead gateways' spools are sent too, which leaves each folder with the live one's part."""
        # A change whose replica died before logging it is left for minutes, which the soak skips.
        run_sql(self.url, f"UPDATE wake_unlogged SET made = made - {ORPHANED_SECONDS} RETURNING id")
        wait_for(lambda: not run_sql(self.url, "SELECT id FROM wake_unlogged"), "orphaned changes to be logged")
        for replica in self.replicas:
            wait_for(lambda replica=replica: len(list((replica.home / "spool").glob("[!.]*"))) == 1, "adopted spools")
            replica.flush()
        for host, name in (*((replica, "gateway") for replica in self.replicas), (self.hub, "collector")):
            if status := getattr(host, f"stop_{name}")():
                self.evidence.troubles.append(f"{host.folder.name} ended with status {status}")
            self.read_output(host, name)

    def read_output(self, host, name):
        output = host.output(name)
        with (self.folder / "output.txt").open("a") as everything:
            everything.write(f"--- {host.folder.name}\n{output}")
        if (start := output.find("Traceback")) >= 0:
            self.evidence.troubles.append(f"{host.folder.name} printed: {output[start:][:3000]}")

    def _host(self, name, url):
        toml = f'{self._toml}\n[state]\nurl = "{url}"\nlease = "{LEASE_SECONDS}s"\n'
        host = Stack(self.folder / name, toml, quiet=True)
        self.enter_context(self.disks.under(host.home))
        self.push(host)
        return host
