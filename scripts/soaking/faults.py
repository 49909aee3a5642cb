"""The faults. Each waits for a sign that it took effect, undoes itself, and returns that sign."""

import json
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from scripts.soaking.evidence import FORGOTTEN, Erasure
from scripts.soaking.fleet import LEASE_SECONDS, LINKED
from scripts.soaking.record import COMMAND_SECONDS, calls_in
from tests.support.ports import wait_for
from tests.support.stack import BIN

HOLD_SECONDS = 1.5
CROWDED = 1
"""The replica whose disk fills."""


class Step(NamedTuple):
    name: str
    act: Callable
    harms_replicas: bool = True
    fills_spool_of: int | None = None


def kill_replica(number):
    def act(fleet, halter):
        replica = fleet.replicas[number]
        servers = wait_for(lambda: _servers_of(replica), "a stdio server")
        halter.shunned, start = number, time.monotonic()
        replica.kill_gateway()
        status = replica.gateway.returncode
        fleet.start_gateway(replica)
        fleet.wait_until_ready()
        # Until the dead one's lease has run out, halts wait for it.
        time.sleep(max(0, start + LEASE_SECONDS - time.monotonic()))
        halter.shunned = None
        fleet.evidence.orphaned_servers += len(servers)
        fleet.evidence.surviving_servers += sum(map(_is_alive, servers))
        return f"it ended by signal {-status}"

    return act


def _servers_of(replica):
    """Empty until a keeper has started its server."""
    found = list(filter(_is_alive, psutil.Process(replica.gateway.pid).children(recursive=True)))
    return found if len(found) > 1 else []


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def erase(fleet, _halter):
    """The command reads and indexes the whole log, which takes a core away from the replicas."""
    before, command = fleet.log_size(), [BIN / "wake", "erase", "--agent", FORGOTTEN, "--yes", "--json"]
    done = subprocess.run(command, cwd=fleet.hub.folder, capture_output=True, text=True, timeout=COMMAND_SECONDS)
    assert done.stdout, done.stderr
    fleet.evidence.erasure = Erasure(before, fleet.log_size(), calls_in(fleet.hub.home / "index"))
    erased = json.loads(done.stdout)["erased"]
    return f"it erased the payloads of {erased:,} events" if erased else None


def kill_collector(fleet, _halter):
    fleet.hub.kill_collector()
    wait_for(lambda: fleet.spool(LINKED)["collector_error"], "a gateway to miss the collector")
    fleet.read_output(fleet.hub, "collector")
    waiting = fleet.spool(LINKED)["waiting"]
    fleet.hub.start_collector()
    return f"{waiting:,} events waited at one replica"


def restart_database(fleet, _halter):
    before = fleet.database_started()
    fleet.postgres.stop()
    wait_for(lambda: not any(map(fleet.is_ready, fleet.replicas)), "every replica to lose its lease")
    fleet.postgres.start()
    fleet.wait_until_ready()
    return "every replica lost its lease" if fleet.database_started() > before else None


def cut_off_replica(fleet, halter):
    replica = fleet.replicas[LINKED]
    name = f"(pid {replica.gateway.pid})"
    # The next halt must then hold on a replica that is passing the target's calls and can't hear of it.
    with halter.lifted:
        halter.lapsed, halter.shunned = set(), LINKED
        time.sleep(0.2)
        fleet.link.broken = True
    wait_for(lambda: any(each.endswith(name) for each in list(halter.lapsed)), "a halt without that replica")
    time.sleep(HOLD_SECONDS)
    fleet.link.broken = False
    fleet.wait_until_ready()
    halter.shunned = None
    return "a halt was confirmed once it had lost its lease"


def fill_gateway_disk(fleet, _halter):
    replica = fleet.replicas[CROWDED]
    _keep_full(fleet, replica, replica.gateway, lambda: fleet.spool(CROWDED)["lost"], "the gateway to lose an event")
    return f"it counted {fleet.spool(CROWDED)['lost']:,} lost events"


def fill_collector_disk(fleet, _halter):
    url = f"{fleet.hub.collector_url}/healthz"
    _keep_full(fleet, fleet.hub, fleet.hub.collector, lambda: fleet.http.get(url).status_code == 503, "a 503")
    wait_for(lambda: fleet.http.get(url).status_code == 200, "the collector to log again")
    return "its /healthz answered 503"


def _keep_full(fleet, host, process, shows, what):
    with fleet.disks.filled(host.home, process) as top_up:
        wait_for(lambda: top_up() or shows(), what)
        end = time.monotonic() + HOLD_SECONDS
        wait_for(lambda: top_up() or time.monotonic() > end)


# Kills come early, so that most processes live long enough to show a leak. So do the collector's faults: a gateway's
# first backlog raises its memory once, by the size of a full batch, and an erasure raises the collector's by the size
# of the log. Both belong to warm-up.
STEPS = (
    Step("killed collector", kill_collector, harms_replicas=False),
    Step("wake erase", erase),
    Step("full disk at the collector", fill_collector_disk, harms_replicas=False),
    Step("killed replica 1", kill_replica(1)),
    Step("killed replica 2", kill_replica(2)),
    Step("database restart", restart_database),
    Step(f"replica {LINKED} cut off", cut_off_replica),
    Step(f"full disk at replica {CROWDED}", fill_gateway_disk, harms_replicas=False, fills_spool_of=CROWDED),
    Step("killed replica 2 again", kill_replica(2)),
)
