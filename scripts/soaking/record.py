"""What the log holds after a soak, and what Wake's own commands make of it."""

import json
import re
import subprocess
from collections import Counter

from tests.support.stack import BIN
from wake.schema import events
from wake_collector.log.reader import LogReader
from wake_collector.log.storage import open_storage
from wake_collector.record.entry import parse_entry
from wake_collector.verification.checker import load_log_key

COMMAND_SECONDS = 1800
_KINDS = {"mcp": events.TOOL_CALL, "model": events.MODEL_CALL, "a2a": events.AGENT_MESSAGE}


class Record:
    """`keys` counts events by what they are about, so one that is logged again under a new id still shows."""

    def __init__(self):
        self.keys, self.changes, self.gaps = Counter(), set(), Counter()
        self.certificates, self.interrupted = set(), 0
        self.floods = []
        """Each event that counts refusals, as the first one's number, the count, and whether it was interrupted."""
        self.tool_calls = {}
        """The index of each one's entry, by its number."""
        self.readable = set()
        """The calls whose text is in some file of the log."""

    @classmethod
    def read(cls, home):
        record, verifier = cls(), load_log_key(home / "public")
        reader = LogReader(open_storage(home / "log"), verifier)
        checkpoint = reader.checkpoint()
        for index, raw in reader.entries(checkpoint, 0, checkpoint.size):
            record._add(index, parse_entry(raw))
        record.readable = calls_in(home / "log")
        return record

    def _add(self, index, entry):
        attributes, kind = entry.attributes, entry.attributes[events.KIND]
        self.certificates.add(entry.certificate)
        self.interrupted += events.CALL_INTERRUPTED in attributes
        if kind == events.GAP:
            self.gaps[attributes[events.GAP_REASON]] += attributes[events.GAP_EVENTS]
            self.keys[attributes[events.EVENT_ID], kind, None] += 1
        elif kind == events.BRAKE:
            # A halt that was held in memory is rightly logged again when it is stored, so these go by their ids.
            self.keys[attributes[events.EVENT_ID], kind, None] += 1
            self.changes.add((attributes[events.BRAKE_ID], kind, attributes[events.BRAKE_ACTION]))
        else:
            number = int(entry.trace_id, 16) - 1
            self.keys[number, kind, attributes.get(events.A2A_DIRECTION)] += 1
            if kind == events.TOOL_CALL:
                self.tool_calls[number] = index
            if events.DENIED_COUNT in attributes:
                self.floods.append((number, attributes[events.DENIED_COUNT], events.CALL_INTERRUPTED in attributes))


def calls_in(folder):
    """The numbers of the calls whose arguments some file holds."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {int(number) for path in files for number in re.findall(rb"soak-(\d+)-[a-z]", path.read_bytes())}


def call_keys(number, call):
    """The events that a call is owed, going by what its caller and the upstream saw."""
    kind = _KINDS[call.route.partition("/")[0]]
    if call.arrivals:
        yield number, kind, "message" if kind == events.AGENT_MESSAGE else None
    if call.content_ns and kind == events.AGENT_MESSAGE:
        yield number, kind, "reply"
    if call.refused:
        yield number, events.DENIED, None


def verified(folder):
    status, report = _wake(folder, "log", "verify")
    counts = ", ".join(f"{report[name]:,} {name}" for name in ("valid", "invalid", "unverified", "tampered"))
    return status == 0 and report["valid"] == report["size"], counts


def audited(folder, confirmed, losable):
    """The faults must show as gaps.

    Calls may have passed a halt that was never `confirmed`, a `losable` approval may be missing, and that is all.
    """
    _, report = _wake(folder, "audit")
    findings = Counter(each["check"] for each in report["findings"])
    others = [each["message"] for each in report["findings"] if each["check"] not in ("gap", "unconfirmed-halt")]
    missing = tuple(f"approval:{each}, and ran with no such approval in the log" for each in losable)
    others = [message for message in others if not message.endswith(missing)]
    others += [
        f"{halt['id']} was confirmed, and the log says that it was not"
        for halt in report["halts"]
        if halt["id"] in confirmed and not halt["confirmed"]
    ]
    found = f"{len(report['halts']):,} halts checked in {report['events']:,} events; findings: {dict(findings)}"
    return "gap" in findings and not others, "\n".join([found, *others[:10]])


def _wake(folder, *arguments):
    command = [BIN / "wake", *arguments, "--json", "--config", folder / "wake.toml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_SECONDS)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)
