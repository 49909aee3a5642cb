"""wake why, blast, audit and indexer."""

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.options import config_option, json_option, since_option
from wake_gateway.cli.output import print_json
from wake_gateway.cli.progress import ProgressDisplay
from wake_gateway.display import plain

if TYPE_CHECKING:
    from wake_collector.provenance.index import Index
    from wake_collector.provenance.ingest.indexed_events import IndexedEvent
    from wake_collector.provenance.render.lines import Line

_STYLES: dict[str, dict[str, Any]] = {
    "faint": {"dim": True},
    "strong": {"bold": True},
    "quote": {"fg": "yellow"},
    "origin": {"fg": "magenta", "bold": True},
    "alarm": {"fg": "red", "bold": True},
    "good": {"fg": "green"},
}

all_option = click.option("--all", "whole", is_flag=True, help="Leave nothing out of long lists.")


@click.command()
@click.argument("event")
@all_option
@json_option
@config_option
def why(event: str, whole: bool, as_json: bool, config_path: str | None) -> None:
    """Trace an event back to every origin behind it.

    EVENT is an event's id, or the start of one. `wake log tail` lists them.
    """
    index = configured_index(config_path)
    if as_json:
        print_json(found := index.why(event))
        require_intact(index, [*found.events, *found.possible])
    else:
        print_why(index, event, whole=whole)


@click.command()
@click.argument("subject", metavar="ORIGIN|EVENT")
@all_option
@json_option
@config_option
def blast(subject: str, whole: bool, as_json: bool, config_path: str | None) -> None:
    """Show all that an origin or event went on to touch, and the commands that would contain it.

    An ORIGIN is exact or ends in *: tool:fetch_page, agent:support, memory:notes/*. Nothing is halted for you.
    """
    from wake_collector.provenance.render.reports import blast_lines, blast_listed

    index = configured_index(config_path)
    found = index.blast(subject)
    if as_json:
        listed = [*found.starts, *found.events, *found.possible]
        print_json(found)
    else:
        listed = [*found.starts[:1], *blast_listed(found.events, whole), *blast_listed(found.possible, whole)]
        print_lines(blast_lines(found, index.short_refs(listed), whole=whole))
    require_intact(index, listed)


@click.command()
@since_option
@all_option
@json_option
@config_option
def audit(since_ns: int | None, whole: bool, as_json: bool, config_path: str | None) -> None:
    """Check the record for changed files, broken halts, false reports, tampered memory, leaks and gaps.

    Exits 1 on a finding.
    """
    from wake_collector.provenance.render.reports import audit_lines

    report = configured_index(config_path).audit(since_ns or 0)
    if as_json:
        print_json(report)
    else:
        print_lines(audit_lines(report, whole=whole))
    sys.exit(0 if report.ok else 1)


@click.command()
@config_option
def indexer(config_path: str | None) -> None:
    """Keep the index current at a low priority, until Ctrl-C. `wake up` does this too."""
    from wake_collector.provenance.indexer import Indexer, lower_priority
    from wake_gateway.config.file import load_config

    lower_priority()
    config = load_config(config_path)
    following = Indexer(config.home, config.log.location(config.home), lambda line: click.echo(plain(line)))
    click.echo("Indexer ready.")
    with suppress(KeyboardInterrupt):
        following.run()


def configured_index(config_path: str | None) -> "Index":
    from wake_collector.provenance.index import Index
    from wake_gateway.config.file import load_config

    config = load_config(config_path)
    return Index(config.home, config.log.location(config.home), ProgressDisplay())


def print_why(index: "Index", event: str, *, whole: bool = False) -> None:
    from wake_collector.provenance.render.lines import wrapped
    from wake_collector.provenance.render.tree import WhyTree

    found = index.why(event)
    tree = WhyTree(found, whole=whole)
    shown = set(tree.shown())
    listed = [each for each in (*found.events, *found.possible) if each.index in shown]
    lines = tree.lines(index.short_refs(listed))
    # A pipe has no width, unless COLUMNS gives it one.
    width = shutil.get_terminal_size((sys.maxsize, 0)).columns
    print_lines(part for line in lines for part in wrapped(line, width))
    require_intact(index, listed)


def require_intact(index: "Index", listed: Iterable["IndexedEvent"]) -> None:
    """Call it after printing: whoever damages the log must not also take away what the index remembers of it."""
    if damage := index.damage(listed):
        raise WakeError(
            f"the log no longer verifies: {damage[0].message}. This answer is from the index, which shows what the log "
            "held before. Keep a copy of the index, and run `wake log verify`"
        )


def print_lines(lines: Iterable["Line"]) -> None:
    for line in lines:
        click.echo(
            "".join(click.style(plain(text), **_STYLES[style]) if style else plain(text) for text, style in line)
        )
