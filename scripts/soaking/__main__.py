"""Runs three replicas on PostgreSQL through a series of faults, on loopback, and exits 1 on any miss. Linux only."""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

import msgspec

from scripts.soaking import record
from scripts.soaking.accounting import losable_approvals
from scripts.soaking.disks import SizeLimit, Tmpfs
from scripts.soaking.evidence import Check, Evidence
from scripts.soaking.features import judge_features
from scripts.soaking.judge import judge
from scripts.soaking.run import soak
from tests.support.postgres import programs

SPARE_SECONDS = 600


def parse():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=200_000, help="how many must reach the upstream")
    parser.add_argument("--rate", type=int, default=310, help="calls a second, at most")
    parser.add_argument("--no-mount", action="store_true", help="use a stand-in for full disks, even as root")
    parser.add_argument("--json", action="store_true")
    stage = parser.add_mutually_exclusive_group()
    stage.add_argument("--save", type=Path, metavar="DIR", help="only run, and keep the evidence in this new folder")
    stage.add_argument("--judge", type=Path, metavar="DIR", help="only judge the evidence that --save kept")
    arguments = parser.parse_args()
    if arguments.calls < 1000 or arguments.rate < 10:
        parser.error("it takes at least 1000 calls, at a rate of at least 10")
    if arguments.save and arguments.save.exists():
        parser.error(f"{arguments.save} exists already")
    if arguments.judge and not (arguments.judge / "evidence").exists():
        parser.error(f"{arguments.judge} holds no finished soak")
    if not arguments.judge and (sys.platform != "linux" or programs() is None):
        parser.error("it needs Linux and PostgreSQL's server programs (Debian: apt-get install postgresql)")
    return arguments


def run(folder, arguments):
    disks = (None if arguments.no_mount else Tmpfs.where_allowed()) or SizeLimit()
    # Both unwind the stack, which ends every process that the soak started.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("scripts/soak: stopped"))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("scripts/soak: it ran out of time"))
    signal.alarm(SPARE_SECONDS + 5 * arguments.calls // arguments.rate)
    soak(folder, disks, arguments.calls, arguments.rate, lambda line: print(line, file=sys.stderr, flush=True))
    signal.alarm(0)


def report(folder, as_json):
    evidence = msgspec.msgpack.decode((folder / "evidence").read_bytes(), type=Evidence)
    logged = record.Record.read(folder / ".wake")
    checks = judge(evidence, logged) + judge_features(evidence, logged)
    checks.append(Check("wake log verify", *record.verified(folder)))
    confirmed = {halt.id for halt in evidence.halts}
    checks.append(Check("wake audit", *record.audited(folder, confirmed, losable_approvals(evidence))))
    if as_json:
        print(json.dumps({"full_disk": evidence.full_disk, "checks": [check._asdict() for check in checks]}))
    else:
        for name, met, found in checks:
            print(f"{'ok' if met else 'MISS':4}  {name:28}{found.replace('\n', '\n' + ' ' * 34)}")
        print(f"Each full disk was {evidence.full_disk}.")
    return all(check.met for check in checks)


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory(prefix="wake-soak-") as temporary:
        folder = (arguments.save or arguments.judge or Path(temporary)).resolve()
        if not arguments.judge:
            run(folder, arguments)
        sys.exit(0 if arguments.save or report(folder, arguments.json) else 1)
