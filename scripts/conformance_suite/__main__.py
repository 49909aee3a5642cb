"""Runs the suite against the fixture server, directly and through a real gateway, and compares check by check."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from scripts.conformance_suite.fixture import make_app
from tests.support.stack import Stack, route
from wake_gateway.demo.serving import serving

REVISIONS = ("2025-11-25", "2026-07-28")
PRELOAD = Path(__file__).with_name("credential.mjs")


def run_suite(url, revision, folder, credential=None):
    """Each check's report, by its scenario, its id and how often that id has come before."""
    command = ["node", *(["--import", PRELOAD] if credential else []), os.environ["CONFORMANCE_PROGRAM"], "server"]
    command += ["--url", url, "--requirements", revision, "--output-dir", folder]
    env = {"PATH": os.environ["PATH"]} | (credential or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    checks, seen = {}, Counter()
    for path in sorted(folder.glob("*/checks.json")):
        scenario = re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name)
        for check in json.loads(path.read_text()):
            seen[scenario, check["id"]] += 1
            checks[scenario, check["id"], seen[scenario, check["id"]]] = check
    if not passed(checks):
        raise click.ClickException(f"no check passed at {url}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return checks


def passed(checks):
    return {key for key, check in checks.items() if check["status"] == "SUCCESS"}


def describe(key, checks):
    check = checks.get(key, {"status": "NOT RUN"})
    return f"{key[0]} {key[1]}: {check['status']} {check.get('errorMessage', '')[:300]}"


def compare(revision, direct, through):
    """Prints the outcome, and returns how many checks Wake made worse."""
    judged = [key for key, check in direct.items() if check["status"] not in ("INFO", "SKIPPED")]
    worse = sorted(passed(direct) - passed(through))
    print(f"{revision}: {len(passed(direct))} of {len(judged)} checks pass directly, and ", end="")
    print(f"{len(passed(direct)) - len(worse)} of those through Wake")
    for key in sorted(set(judged) - passed(direct)):
        print(f"  directly: {describe(key, direct)}")
    for key in worse:
        print(f"  THROUGH WAKE: {describe(key, through)}")
    return len(worse)


@click.command()
@click.argument("revisions", nargs=-1, type=click.Choice(REVISIONS))
@click.option("--adapter", type=click.Choice(["direct", "stock"]), default="direct")
def main(revisions, adapter):
    logging.disable()  # The suite makes the fixture fail on purpose.
    worse = 0
    with tempfile.TemporaryDirectory() as work, serving(make_app) as upstream:
        toml = route("fixture", "mcp", f"{upstream}/mcp")
        with Stack(Path(work, "wake"), toml, adapter=adapter, quiet=True) as stack:
            credential = {"WAKE_TOKEN": stack.token("suite"), "WAKE_ORIGIN": stack.base_url}
            for revision in revisions or REVISIONS:
                direct = run_suite(f"{upstream}/mcp", revision, Path(work, revision, "direct"))
                through = run_suite(stack.url("mcp", "fixture"), revision, Path(work, revision, "wake"), credential)
                worse += compare(revision, direct, through)
            stack.flush()
            print(f"Wake logged {len(stack.events('tool_call'))} tool calls")
            if "Traceback" in stack.output():
                raise click.ClickException(f"the gateway met a fault of its own:\n{stack.output()}")
    sys.exit(bool(worse))


main(prog_name="scripts/conformance")
