"""wake usage."""

from typing import TYPE_CHECKING

import click
import msgspec

from wake.schema import events
from wake_gateway.cli.commands.provenance import configured_index
from wake_gateway.cli.options import config_option, json_option, since_option
from wake_gateway.cli.output import Row, print_listing

if TYPE_CHECKING:
    from wake_gateway.brake.spend.usage import UsageRow


@click.command()
@click.option("--by", type=click.Choice(("agent", "model", "user", "day")), default="agent", show_default=True)
@since_option
@json_option
@config_option
def usage(by: str, since_ns: int | None, as_json: bool, config_path: str | None) -> None:
    """Show the tokens and the cost of model calls, from the log. Needs no gateway."""
    from wake_collector.provenance.ingest.indexed_events import Filter
    from wake_gateway.brake.spend.prices import Prices
    from wake_gateway.brake.spend.usage import add_up
    from wake_gateway.config.file import load_config

    logged = configured_index(config_path).scan(Filter(kinds=(events.MODEL_CALL,), since_ns=since_ns))
    rows = add_up(logged, by, Prices(load_config(config_path).prices))
    listed = [{by: name} | msgspec.structs.asdict(row) for name, row in rows.items()]
    columns = (by.title(), "Calls", "Input", "Cached", "Output", "USD", "Notes")
    print_listing(listed, as_json, columns, map(_cells, rows, rows.values()), "The log has no such model calls.")


def _cells(name: str, row: "UsageRow") -> Row:
    notes = [f"{row.estimated_calls:,} estimated"] * bool(row.estimated_calls)
    notes += [f"{row.uncounted_calls:,} with no count"] * bool(row.uncounted_calls)
    notes += [f"no price for {', '.join(row.unpriced_models[:5])}"] * bool(row.unpriced_models)
    counts = (f"{each:,}" for each in (row.calls, row.input_tokens, row.cache_read_tokens, row.output_tokens))
    return name or "(none)", *counts, f"{row.usd:,.4f}", "; ".join(notes)
