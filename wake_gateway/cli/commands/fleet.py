"""wake agents and wake origins."""

from collections.abc import Sequence

import click

from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import MAX_ROWS, ChangeResult, LastSeen, OriginReport
from wake_gateway.cli.changes import report
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_listing, say
from wake_gateway.config.values import format_time


@click.command()
@click.argument("agent", required=False)
@json_option
@config_option
def agents(agent: str | None, as_json: bool, config_path: str | None) -> None:
    """Show who is calling, for whom, through which chain, and when last. AGENT keeps those under that name."""
    callers = Control.find(config_path).ask(list[LastSeen], "agents", agent=agent)
    _warn_if_truncated(callers)
    columns = ("Agent", "For", "Through", "Last call", "Halted by", "Identity")
    if_empty = "No such agent has called." if agent else "No agent has called yet."
    print_listing(callers, as_json, columns, map(_caller_row, callers), if_empty)


def _caller_row(seen: LastSeen) -> Sequence[str]:
    chain = [*(["(cut)"] if seen.cut else []), *reversed(seen.actors[1:])]
    last = format_time(seen.last_seen) if seen.last_seen else "never (SDK only)" if seen.via == "sdk" else "never"
    if seen.expired is not None:
        last += f", refused: its credential expired at {format_time(seen.expired)}"
    subject = "" if seen.subject in (seen.agent, seen.identity) else seen.subject or ""
    identity = "" if seen.identity == seen.agent else seen.identity
    return seen.agent, subject, " > ".join(chain), last, ", ".join(seen.halts), identity


@click.command()
@click.argument("words", nargs=-1, metavar="[AGENT | clear AGENT]")
@reason_option
@json_option
@config_option
def origins(words: tuple[str, ...], reason: str, as_json: bool, config_path: str | None) -> None:
    """Show what entered each agent within the flow window, or clear one agent's origins."""
    match words:
        case ("clear", agent):
            outcome = Control.find(config_path).ask(ChangeResult, "clear_origins", agent=agent, reason=reason)
            report(outcome, as_json, f"Cleared {outcome.scope} of {outcome.id}.")
        case () | (_,) if words != ("clear",):
            _show(Control.find(config_path).ask(list[OriginReport], "origins", agent=next(iter(words), None)), as_json)
        case _:
            raise click.UsageError("give one AGENT to show, or `clear AGENT`")


def _show(reports: Sequence[OriginReport], as_json: bool) -> None:
    _warn_if_truncated(reports)
    columns = ("Agent", "Origin", "Route", "Until")
    print_listing(reports, as_json, columns, map(_origin_row, reports), "Nothing has entered within the window.")


def _origin_row(entered: OriginReport) -> Sequence[str]:
    origin = f"every origin: {entered.why}" if entered.why else entered.origin
    return entered.agent, origin, entered.route or "", format_time(entered.until)


def _warn_if_truncated(rows: Sequence[object]) -> None:
    if len(rows) >= MAX_ROWS:
        say(f"wake: only the first {MAX_ROWS:,} rows are shown. Name an agent to see its own.", error=True)
