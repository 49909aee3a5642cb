"""wake log tail and show."""

import contextlib
from typing import Any

import click

from wake.schema import events
from wake_collector.errors import WakeError
from wake_gateway.cli.commands.provenance import configured_index, print_lines, require_intact
from wake_gateway.cli.options import Moment, config_option, json_option, since_option
from wake_gateway.cli.output import print_json

_KINDS = (
    *(events.TOOL_CALL, events.MODEL_CALL, events.AGENT_MESSAGE, events.MEMORY_READ, events.MEMORY_WRITE),
    *(events.DENIED, events.BRAKE, events.TOOL_LISTING, events.MCP_MESSAGE, events.GAP, events.ERASURE),
)


@click.command()
@click.option("-n", "--lines", "count", type=click.IntRange(0), default=20, show_default=True, help="How many events.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing events as they are logged.")
@click.option("--agent", metavar="NAME", help="This agent and its sub-agents, with the messages to and from them.")
@click.option("--tool", metavar="NAME", help="Calls to this tool. The name may end in *.")
@click.option("--kind", "kinds", type=click.Choice(_KINDS), multiple=True, metavar="KIND", help=f"{', '.join(_KINDS)}.")
@click.option("--trace", metavar="ID", help="This trace. The id may be shortened.")
@since_option
@click.option("--until", "until_ns", type=Moment(), help="The same forms as --since.")
@click.option("--refused", is_flag=True, help="Calls that were refused or cut.")
@click.option("--invalid", is_flag=True, help="Events whose signature doesn't hold.")
@click.option("-s", "--search", metavar="TEXT", help="Any part of a value or a rule's id, however it is spaced.")
@json_option
@config_option
def tail(count: int, follow: bool, as_json: bool, config_path: str | None, **wanted: Any) -> None:
    """Print the latest events, oldest first. With --json, one object a line."""
    from wake_collector.provenance.ingest.indexed_events import Filter
    from wake_collector.provenance.render.lines import listed

    index = configured_index(config_path)
    batches = index.follow(Filter(**wanted), count) if follow else [index.events(Filter(**wanted), count)]
    with contextlib.suppress(KeyboardInterrupt):
        for batch in batches:
            if as_json:
                for record in index.records(batch):
                    print_json(record)
            else:
                refs = index.short_refs(batch)
                print_lines(listed(event, refs) for event in batch)
            require_intact(index, batch)


@click.command()
@click.argument("event")
@json_option
@config_option
def show(event: str, as_json: bool, config_path: str | None) -> None:
    """Print one event with its attributes and payload.

    EVENT is an event's id, the start of one, or @ and its index in the log.
    """
    from wake_collector.provenance.render.reports import record_lines

    record = configured_index(config_path).record(event)
    if as_json:
        print_json(record)
    else:
        print_lines(record_lines(record))
    if record.payload_problem:
        raise WakeError(f"the log doesn't verify: {record.payload_problem}. Run `wake log verify`")
