"""wake charter."""

import time
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import click

from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import ChangeResult, CharterReport
from wake_gateway.brake.policy.directives import Budget
from wake_gateway.cli.changes import report
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_json, print_listing, say
from wake_gateway.config.toml import expand_variables, read_table
from wake_gateway.config.values import format_time
from wake_gateway.display import plain

file_argument = click.argument("file", type=click.Path(path_type=Path))


@click.group()
def charter() -> None:
    """Set a run's stop conditions before it starts."""


@charter.command()
@file_argument
@json_option
@config_option
def check(file: Path, as_json: bool, config_path: str | None) -> None:
    """Check a charter's file, and show what it would enforce. Needs no gateway."""
    from wake_gateway.brake.policy.charter_spec import parse_charter

    compiled = parse_charter(read_charter(file), str(file), time.time())
    if as_json:
        fields = ("agents", "tokens", "expires", "never", "budget", "done")
        print_json({"id": compiled.name} | {field: getattr(compiled, field) for field in fields})
        return
    say(plain(f"The charter {compiled.name} is sound. It covers {compiled.scope}."))
    if compiled.expires:
        say(f"  expires: {format_time(compiled.expires)}, if put now")
    for line in (compiled.never or "").strip().splitlines():
        say(plain(f"  never: {line.expandtabs()}"))
    for field, tables in (("budget", compiled.budget), ("done", compiled.done)):
        for table in tables:
            say(plain(f"  {field}: {table.description}"))


@charter.command()
@file_argument
@click.option("--replace", is_flag=True, help="Replace a charter of the same id, with fresh counts and expiry.")
@reason_option
@json_option
@config_option
def put(file: Path, replace: bool, reason: str, as_json: bool, config_path: str | None) -> None:
    """Put a charter in force."""
    from wake_gateway.brake.policy.charter_spec import parse_charter

    terms = read_charter(file)
    parse_charter(terms, str(file), time.time())
    control = Control.find(config_path)
    outcome = control.ask(ChangeResult, "put_charter", terms=terms, source=file.name, replace=replace, reason=reason)
    report(outcome, as_json, f"{outcome.id} is in force on {outcome.scope}.")


@charter.command("list")
@json_option
@config_option
def list_charters(as_json: bool, config_path: str | None) -> None:
    """List the charters in force, with what each has used."""
    reports = Control.find(config_path).ask(list[CharterReport], "charters")
    columns = ("ID", "State", "Covers", "Expires", "Budget", "Done")
    print_listing(reports, as_json, columns, map(_row, reports), "No charter is in force.")


@charter.command()
@click.argument("name", metavar="ID")
@reason_option
@json_option
@config_option
def end(name: str, reason: str, as_json: bool, config_path: str | None) -> None:
    """End a charter. Until then, one that is done or expired goes on refusing calls."""
    outcome = Control.find(config_path).ask(ChangeResult, "end_charter", id=name, reason=reason)
    report(outcome, as_json, f"Ended {outcome.id}, which covered {outcome.scope}.")


def _row(listed: CharterReport) -> Sequence[str]:
    terms = listed.charter
    counts = _counts(listed.used, terms.budget), _counts(listed.progress, terms.done)
    return listed.id, listed.state, terms.scope, format_time(terms.expires) if terms.expires else "", *counts


def read_charter(path: Path) -> dict[str, Any]:
    """The file's table, in a form that JSON can carry."""
    table: dict[str, Any] = expand_variables(read_table(path), str(path))
    if isinstance(table.get("expires_at"), date):
        table["expires_at"] = table["expires_at"].isoformat()
    return table


def _counts(counts: Sequence[float], tables: Sequence[Budget]) -> str:
    return "; ".join(f"{round(count, 4)} of {table.description}" for count, table in zip(counts, tables, strict=True))
