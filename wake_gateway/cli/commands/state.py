"""wake state."""

import click

from wake_gateway.brake.control.client import Control, GatewayDown
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.cli.changes import report
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.file import load_config


@click.group()
def state() -> None:
    """Look after the brake's stored state."""


@state.command()
@click.option("--force", is_flag=True, help="Reset a state that is sound, or only out of reach.")
@reason_option
@json_option
@config_option
def reset(force: bool, reason: str, as_json: bool, config_path: str | None) -> None:
    """Start a fresh state after a loss. What is left of the old one is kept aside.

    Calls pass again at once. Run `wake halt` first for any agent that must stay stopped: that halt carries over.
    """
    try:
        outcome = Control.find(config_path).ask(ChangeResult, "reset", force=force, reason=reason)
    except GatewayDown as error:
        raise GatewayDown(f"{error}. It starts without a state, refuses every call, and logs the reset") from None
    report(outcome, as_json, f"The brake has a fresh state in {outcome.scope}.")


@state.command()
@json_option
@config_option
def move(as_json: bool, config_path: str | None) -> None:
    """Move the SQLite state to the PostgreSQL that [state] url names. Stop the gateway first."""
    from wake_gateway.brake.state.setup import move as move_state

    count, kept = move_state(load_config(config_path))
    if as_json:
        print_json({"orders": count, "kept": kept})
    else:
        say(f"Moved the state to PostgreSQL, with all its halts, quarantines and charters ({count}).")
        say(f"The SQLite files are in {kept}, and no gateway will use them.")
