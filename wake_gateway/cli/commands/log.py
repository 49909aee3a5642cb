"""wake log: verify the record, and prove single events."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.lazy import LazyGroup
from wake_gateway.cli.options import config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.cli.progress import ProgressDisplay
from wake_gateway.config.values import format_time
from wake_gateway.display import plain

if TYPE_CHECKING:
    from wake_collector.verification.report import LogFinding, ProofReport, Report

_HEADINGS = {
    "tampered": "TAMPERED: what is stored is not what the log's key signed",
    "unverified": "UNVERIFIED: in the log and marked valid, but not by these keys. Is the trust folder complete?",
    "invalid": "Logged as invalid: the collector kept these as evidence. This is not tampering",
}


@click.group(cls=LazyGroup, modules={"tail": "events", "show": "events"})
def log() -> None:
    """Read, verify and prove the record."""


@log.command()
@click.argument("target", required=False, metavar="[DIR, URL or PROOF]")
@click.option("--trust", type=Path, metavar="DIR", help="The public keys. Default: .wake/public.")
@click.option("--since", type=Path, metavar="CHECKPOINT", help="A checkpoint saved earlier, which the log must extend.")
@click.option("--save", type=Path, metavar="FILE", help="Keep the checkpoint here if all is well, for a later --since.")
@json_option
@config_option
def verify(
    target: str | None,
    trust: Path | None,
    since: Path | None,
    save: Path | None,
    as_json: bool,
    config_path: str | None,
) -> None:
    """Check every entry, signature and payload of a log, or one proof.

    With a target and --trust it needs no wake.toml. Exits 1 unless everything verifies.
    """
    from wake_collector.durable import replace_durably
    from wake_collector.log.storage import open_storage
    from wake_collector.verification.proof import verify_proof
    from wake_collector.verification.verify import verify_log

    target, trust, anchor = _with_defaults(target, trust, config_path)
    report: Report | ProofReport
    if "://" not in target and Path(target).exists() and not Path(target).is_dir():
        if since or save:
            raise click.UsageError("--since and --save are for a whole log, not for a proof")
        report = verify_proof(Path(target), trust)
        lines = _describe_proof(report)
    else:
        report = verify_log(open_storage(target), trust, since, partial(ProgressDisplay(), "Verifying"), anchor)
        if save and report.ok:
            replace_durably(save.resolve(), report.checkpoint.encode(), 0o644)
        lines = _describe_log(report)
    if as_json:
        print_json(report)
    else:
        say("\n".join(map(plain, lines)))
    sys.exit(0 if report.ok else 1)


@log.command()
@click.argument("event")
@click.option("--index", type=click.IntRange(0), help="The entry's index, which spares a search of the log.")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Where to write it. Default: standard output.")
@json_option
@config_option
def prove(event: str, index: int | None, output: Path | None, as_json: bool, config_path: str | None) -> None:
    """Write a self-contained proof of one event.

    EVENT is an event's id, or the start of one. The proof holds the payload too, unless that was erased, and
    `wake log verify FILE` checks it offline.
    """
    from wake_collector.log.reader import LogReader
    from wake_collector.log.storage import open_storage
    from wake_collector.record.trust import Trust
    from wake_collector.verification import proof
    from wake_collector.verification.checker import load_log_key

    location, public, _ = _with_defaults(None, None, config_path)
    reader = LogReader(open_storage(location), load_log_key(public))
    made = proof.prove(reader, Trust.load(public), event.strip(), index)
    if output:
        output.touch(0o600)
        output.write_bytes(made.text.encode())
    if as_json:
        print_json(made)
    elif output:
        say(f"Wrote the proof of event {plain(made.event)}, entry {made.index} of {made.size:,}, to {output}")
        if made.erased:
            say("Its payload was erased. The proof holds the signed erasure in its place.")
    else:
        click.echo(made.text.encode(), nl=False)


def _with_defaults(target: str | None, trust: Path | None, config_path: str | None) -> tuple[str, Path, Path | None]:
    """The log, the folder to trust, and for one's own log the collector's note of its last checkpoint."""
    if target and trust:
        return target, trust, None
    from wake_collector.log.anchor import anchor_in
    from wake_gateway.config.file import find_config, load_config

    if target and not find_config(config_path).exists():
        raise WakeError("name the folder of public keys with --trust: a log can't vouch for itself")
    config = load_config(config_path)
    anchor = None if target else anchor_in(config.home)
    return target or config.log.location(config.home), trust or config.home / "public", anchor


def _describe_log(report: "Report") -> Iterator[str]:
    if report.ok:
        yield f"Verified: {report.origin} is intact, with {_entries(report.size)}."
    else:
        yield f"FAILED: {report.origin} does not verify."
    if report.checkpoint:
        yield f"  valid events:  {report.valid:,}"
        yield f"  payload files: {report.payload_files:,}"
        if report.erased:
            yield f"  erased:        {report.erased:,} (payloads that a signed erasure event names)"
        yield f"  root hash:     {report.checkpoint.splitlines()[2]}"
    if report.ok and report.since is not None:
        yield f"  It extends the earlier checkpoint of {_entries(report.since)}."
    for kind in _HEADINGS:
        listed = [finding for finding in report.findings if finding.kind == kind]
        yield from _describe_findings(listed)
        if unlisted := getattr(report, kind) - len(listed):
            yield f"  and {unlisted:,} more"
    if report.restored:
        yield "Overwritten or deleted in the bucket, and read from locked versions. Find out who did that:"
        yield from (f"  {path}" for path in report.restored)


def _describe_proof(report: "ProofReport") -> Iterator[str]:
    if not report.ok:
        yield "FAILED: this is no proof of a valid event."
        yield from _describe_findings(report.findings)
        return
    yield f"Verified: this event is entry {report.index} of {report.origin}."
    yield f"  signer: {report.signer}"
    yield f"  received: {format_time((report.received_unix_nano or 0) / 1e9)}"
    yield from (f"  {name}: {value}" for name, value in (report.attributes or {}).items())
    if erased := report.erased:
        yield f"  payload: erased at {format_time(erased.time_ns / 1e9)} by {erased.operator} (entry {erased.index})"
        if erased.reason:
            yield f"  reason for erasing: {erased.reason}"
    if report.payload is not None:
        yield f"  payload: {report.payload[:2000]}{'… (--json gives it whole)' if report.payload[2000:] else ''}"


def _describe_findings(findings: list["LogFinding"]) -> Iterator[str]:
    if findings:
        yield _HEADINGS[findings[0].kind]
    for finding in findings:
        yield f"  {finding.message}{f' (event {finding.event})' if finding.event else ''}"


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"
