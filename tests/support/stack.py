"""A real mitmdump with Wake's addon, and a real collector, on free ports."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.ports import PATIENCE, free_port, wait_for
from wake_collector.log.note import NoteVerifier
from wake_collector.log.reader import LogReader
from wake_collector.log.storage import open_storage
from wake_collector.record.entry import parse_entry
from wake_collector.record.erasure import Erasures
from wake_collector.record.payloads import PayloadReader
from wake_collector.record.trust import Trust
from wake_gateway.brake.control.client import Control
from wake_gateway.config.file import load_config
from wake_gateway.identity.authority import issue_token
from wake_gateway.runtime.home import create_home

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ADDON = ROOT / "addons" / "wake.py"


class Logged(dict):
    """An event's attributes, with the rest of its entry beside them."""

    def __init__(self, entry, raw):
        super().__init__(entry.attributes)
        self.entry, self.raw = entry, raw
        self.id, self.kind, self.agent = (self.get(f"wake.{key}") for key in ("event.id", "event.kind", "agent.id"))
        self.parents, self.origins = list(self.get("wake.parents", [])), list(self.get("wake.origins", []))

    @property
    def payload(self):
        return json.loads(self.raw)


class Stack:
    """`toml` is the whole wake.toml, less the ports. `{proxy}` and `{metrics}` in it stand for free addresses."""

    default_adapter = "direct"

    def __init__(
        self, folder, toml="", *, adapter=None, collector=True, env=None, mitmdump=(), addon=ADDON, quiet=False
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path, self.home = self.folder / "wake.toml", self.folder / ".wake"
        self.ports = {name: free_port() for name in ("listen", "control", "rules", "collector", "proxy", "metrics")}
        self.adapter = adapter or self.default_adapter
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("WAKE_")} | (env or {})
        self.mitmdump, self.addon, self._quiet = list(mitmdump), addon, quiet
        self.gateway = self.collector = None
        self._wants_collector, self._logged = collector, []
        self.configure(toml)

    def configure(self, toml):
        """Writes wake.toml. A running gateway takes it at `wake reload`."""
        address = {name: f"127.0.0.1:{port}" for name, port in self.ports.items()}
        toml = toml.replace("{proxy}", address["proxy"]).replace("{metrics}", address["metrics"])
        defaults = {
            "gateway": {
                "listen": address["listen"],
                "control_listen": address["control"],
                "rules_listen": address["rules"],
            },
            "collector": {"listen": address["collector"]},
        }
        for table, keys in defaults.items():
            toml += "" if f"[{table}]" in toml else f"\n[{table}]\n"
            given = re.split(r"\n\s*\[", toml.partition(f"[{table}]")[2])[0]
            lines = [
                f'\n{key} = "{value}"' for key, value in keys.items() if not re.search(rf"^\s*{key} *=", given, re.M)
            ]
            toml = toml.replace(f"[{table}]", f"[{table}]{''.join(lines)}", 1)
        self.path.write_text(toml)

    @property
    def config(self):
        return load_config(self.path)

    def __enter__(self):
        try:
            if not self.home.exists():
                create_home(self.config)
            if self._wants_collector:
                self.start_collector(wait=False)
            self.start_gateway()
            if self._wants_collector:
                self._wait_until_ready("collector")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill_gateway()
        self.kill_collector()
        if not self._quiet:
            print(self.output("gateway"), self.output("collector"), sep="\n")

    def gateway_command(self):
        options = ["--set", f"wake_config={self.path}", "--set", f"wake_adapter={self.adapter}"]
        return [BIN / "mitmdump", "-s", self.addon, *options, *self.mitmdump]

    def start_gateway(self, wait=True):
        self._start("gateway", self.gateway_command(), wait)

    def start_collector(self, wait=True):
        self._start("collector", [BIN / "wake", "collector"], wait)

    def kill_gateway(self):
        _end(self.gateway, "kill")

    def kill_collector(self):
        _end(self.collector, "kill")

    def stop_gateway(self):
        """SIGTERM. Returns the exit status."""
        return _end(self.gateway, "terminate")

    def stop_collector(self):
        return _end(self.collector, "terminate")

    def output(self, name="gateway"):
        """What the latest such process has printed."""
        path = self.folder / f"{name}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def url(self, kind, name):
        return f"{self.base_url}/{kind}/{name}"

    @property
    def base_url(self):
        return self.config.gateway.url_of(self.config.gateway.listen)

    @property
    def collector_url(self):
        return self.config.collector.endpoint

    @property
    def rules_url(self):
        settings = self.config.gateway
        return settings.url_of(settings.rules_listen)

    def token(self, agent, subject=None, via=(), ttl=86400):
        return issue_token(self.config, agent, subject, via, ttl).text

    def headers(self, agent, **token):
        return {"authorization": f"Bearer {self.token(agent, **token)}"}

    def client(self, agent, **token):
        """An httpx client for the route listener."""
        headers = self.headers(agent, **token) if agent else {}
        return httpx.Client(base_url=self.base_url, headers=headers, trust_env=False, timeout=PATIENCE, verify=False)

    def wake(self, *arguments, status=0):
        """Runs the real command. `status=None` takes any exit status."""
        command = [BIN / "wake", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=280)
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    def wake_json(self, *arguments, status=0):
        done = self.wake(*arguments, "--json", status=status)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def control(self, method, **params):
        """The control API, without the cost of a process."""
        return Control(self.config).call(method, **params)

    def metric(self, name, **labels):
        """The sum of a metric's matching series. wake.toml must have `metrics_listen = "{metrics}"`."""
        text = httpx.get(f"http://127.0.0.1:{self.ports['metrics']}/metrics", trust_env=False, timeout=PATIENCE).text
        lines = [line for line in text.splitlines() if re.match(rf"{name}[{{ ]", line)]
        wanted = [line for line in lines if all(f'{key}="{value}"' in line for key, value in labels.items())]
        return sum(float(line.split()[-1]) for line in wanted)

    def logged(self):
        """Every event in the log now."""
        storage = open_storage(self.config.log.location(self.home))
        reader = LogReader(storage, NoteVerifier.parse((self.home / "public" / "log.vkey").read_text().strip()))
        checkpoint = reader.checkpoint()
        payloads, erasures = PayloadReader(reader), Erasures(Trust.load(self.home / "public"), len(self._logged))
        erasures.catch_up(reader, checkpoint)
        for index, raw in reader.entries(checkpoint, len(self._logged), checkpoint.size):
            entry = parse_entry(raw)
            self._logged.append(Logged(entry, None if index in erasures else payloads.whole(entry)))
        return list(self._logged)

    def events(self, kind=None, *, agent=None, where=None, count=1):
        """The matching events, once there are at least `count`."""

        def matching():
            found = [each for each in self.logged() if kind in (None, each.kind) and agent in (None, each.agent)]
            return [each for each in found if where is None or where(each)]

        wait_for(lambda: len(matching()) >= count, f"{count} {kind or 'events'} of {agent or 'anyone'} in the log")
        return matching()

    def flush(self):
        """Waits until every event that the gateway has finished is in the log."""
        wait_for(lambda: self.control("status")["spool"]["waiting"] == 0, "an empty spool")

    def _start(self, name, command, wait):
        with (self.folder / f"{name}.out").open("w") as out:
            env = self.env | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )
        setattr(self, name, process)
        if wait:
            self._wait_until_ready(name)

    def _wait_until_ready(self, name):
        process = getattr(self, name)
        wait_for(lambda: f"{name.title()} ready" in self.output(name) or process.poll() is not None, f"the {name}")
        assert process.poll() is None, self.output(name)


def _end(process, how):
    if process is None:
        return None
    getattr(process, how)()
    return process.wait(PATIENCE)


@contextmanager
def replicas(folder, toml, url=None):
    """One stack on SQLite or, with the `url` of a database, two that share it and a collector."""
    toml += f'[state]\nurl = "{url}"\nlease = "60s"\n' if url else ""
    with Stack(folder / "0", toml) as first:
        if url is None:
            yield [first]
            return
        toml += f'[collector]\nlisten = "127.0.0.1:{first.ports["collector"]}"\n'
        shutil.copytree(first.home, folder / "1" / ".wake", ignore=shutil.ignore_patterns("log", "spool", "collector"))
        with Stack(folder / "1", toml, collector=False) as second:
            yield [first, second]


def route(name, kind, upstream, more=""):
    return f'\n[routes.{name}]\nkind = "{kind}"\nupstream = "{upstream}"\n{more}\n'


def forbid(stack, tool):
    """Puts a charter that keeps every agent under `fleet` from one tool."""
    never = f'forbid(principal, action, resource == Wake::Tool::"{tool}");'
    stack.control("put_charter", terms={"id": f"no-{tool}", "agents": ["fleet"], "expires_in": "1h", "never": never})
