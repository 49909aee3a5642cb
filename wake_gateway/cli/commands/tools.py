"""wake tools."""

import difflib
import json
import shlex
from collections.abc import Iterator

import click

from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.tools.pins import RouteReport, ToolChange
from wake_gateway.cli.changes import report
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_json, say


@click.command()
@click.argument("words", nargs=-1, metavar="[ROUTE | approve ROUTE [TOOL]...]")
@click.option("--review", metavar="ID", help="Approve only if nothing has changed since `wake tools` printed this.")
@reason_option
@json_option
@config_option
def tools(words: tuple[str, ...], review: str | None, reason: str, as_json: bool, config_path: str | None) -> None:
    """Show the new and changed tools of routes with pin_tools, or approve them."""
    match words:
        case ("approve", route, *names):
            given = {"route": route, "tools": names, "review": review, "reason": reason}
            outcome = Control.find(config_path).ask(ChangeResult, "approve_tools", **given)
            report(outcome, as_json, f"Approved on {outcome.id}: {outcome.scope}.")
        case () | (_,) if words != ("approve",):
            routes = Control.find(config_path).ask(list[RouteReport], "tools", route=next(iter(words), None))
            if as_json:
                print_json(routes)
            else:
                say("\n".join(line for each in routes for line in _lines(each)) or "No route has pin_tools = true.")
        case _:
            raise click.UsageError("give one ROUTE to show, or `approve ROUTE [TOOL]...`")


def _lines(route: RouteReport) -> Iterator[str]:
    if route.pinned is None:
        yield f"{route.route}: nothing is pinned yet, since no agent has had a complete listing"
        return
    yield f"{route.route}: {len(route.pinned):,} pinned, {len(route.changes):,} waiting for review"
    for change in route.changes:
        yield f"\n{'new' if change.pinned is None else 'changed'}: {json.dumps(change.tool)}"
        yield from (f"  {line}" for line in diff_of(change))
    if route.changes:
        yield f"\nTo approve: wake tools approve {shlex.quote(route.route)} --review {route.review}"


def diff_of(change: ToolChange) -> list[str]:
    lines = difflib.unified_diff(_in_ascii(change.pinned), _in_ascii(change.listed), lineterm="")
    return [line for line in list(lines)[2:] if not line.startswith("@@")]


def _in_ascii(definition: str | None) -> list[str]:
    """All else is escaped, since some invisible characters count as printable, and many letters have look-alikes."""
    if definition is None:
        return []
    try:
        return json.dumps(json.loads(definition), indent=2).splitlines()
    except (ValueError, RecursionError):
        return [ascii(definition), "(This definition is too long to show whole. The log has its listing.)"]
