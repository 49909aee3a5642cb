"""wake halt, quarantine, lift and halts."""

from typing import Any

import click

from wake_gateway.brake.control.client import Control, GatewayDown
from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.brake.policy.directives import Halt, Quarantine
from wake_gateway.cli.changes import report
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_listing
from wake_gateway.config.values import Duration, format_time
from wake_gateway.display import plain

force_option = click.option("--force", is_flag=True, help="Accept a name that is under no listed or seen agent.")
wait_option = click.option(
    "--wait",
    type=Duration,
    default="5s",
    metavar="TIME",
    help="How long to wait for it to be confirmed. Default: 5s.",
)


def _check_arguments(kind: type[Halt | Quarantine], **arguments: Any) -> None:
    try:
        kind(id="", **arguments)
    except ValueError as error:
        raise click.UsageError(plain(str(error))) from None


@click.command()
@click.argument("agents", nargs=-1, metavar="[AGENT]...")
@click.option("--token", "tokens", multiple=True, metavar="JTI", help="Halt the token with this id.")
@click.option("--fleet", is_flag=True, help="Halt every agent.")
@click.option("--reason", default="", help="Why. It goes in the log, and halted agents are told.")
@force_option
@wait_option
@json_option
@config_option
def halt(
    agents: tuple[str, ...],
    tokens: tuple[str, ...],
    fleet: bool,
    reason: str,
    force: bool,
    wait: Duration,
    as_json: bool,
    config_path: str | None,
) -> None:
    """Stop agents now: refuse their calls, and cut those under way.

    A name covers its sub-agents: support, support/researcher or support/researcher#7. Exits 0 only once the halt is on
    disk, no covered byte can pass, and every SDK process that it concerns has it.
    """
    if fleet == bool(agents or tokens):
        raise click.UsageError("name agents or a --token to halt, or else give --fleet")
    scope = {"agents": agents, "tokens": tokens, "fleet": fleet}
    _check_arguments(Halt, **scope)
    try:
        control = Control.find(config_path)
        outcome = control.ask(ChangeResult, "halt", **scope, reason=reason, force=force, wait=wait.seconds)
    except GatewayDown as error:
        raise GatewayDown(
            f"NOTHING WAS HALTED: {error}.\nCalls may still be passing. If there are other replicas, run this on one "
            "of their machines now. If not, stop the agent or the gateway, and halt once the gateway answers."
        ) from None
    cut = f"Cut {outcome.cut} exchange{'s' * (outcome.cut != 1)} under way."
    done = f"Halted {outcome.scope}." if outcome.confirmed else f"Ordered a halt of {outcome.scope}, NOT confirmed."
    report(outcome, as_json, f"{done} {cut} To undo: wake lift {outcome.id}")


@click.command()
@click.option("--lock", multiple=True, metavar="AGENT", help="Refuse this agent's writes and deletes.")
@click.option("--written-by", multiple=True, metavar="AGENT", help="Hide the entries that this agent wrote.")
@click.option(
    "--origin", "origins", multiple=True, metavar="ORIGIN", help="Hide entries with this origin. May end in *."
)
@click.option("--write", "writes", multiple=True, metavar="EVENT", help="Hide the entry that this write made.")
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Hide this ENTRY or STORE/ENTRY. May end in *.")
@click.option("--unlabeled", is_flag=True, help="Hide the entries that no label vouches for.")
@reason_option
@force_option
@wait_option
@json_option
@config_option
def quarantine(reason: str, force: bool, wait: Duration, as_json: bool, config_path: str | None, **chosen: Any) -> None:
    """Lock agents' memory, or hide entries from every agent.

    The SDK's memory adapter enforces it. Hidden entries stay in their store, as evidence. `wake lift` ends it.
    With no SDK process to enforce it, it stands, and the command exits 1.
    """
    _check_arguments(Quarantine, **chosen)
    control = Control.find(config_path)
    outcome = control.ask(ChangeResult, "quarantine", selectors=chosen, reason=reason, force=force, wait=wait.seconds)
    if warnings := [f"{each}." for each in outcome.unconfirmed if each.startswith("Nothing enforces")]:
        headline = f"It stands, for SDK processes that start later: {outcome.scope}."
    else:
        headline = f"Quarantined: {outcome.scope}."
    report(outcome, as_json, *warnings, f"{headline} To undo: wake lift {outcome.id}")


@click.command()
@click.argument("name", metavar="ID")
@reason_option
@wait_option
@json_option
@config_option
def lift(name: str, reason: str, wait: Duration, as_json: bool, config_path: str | None) -> None:
    """End a halt or a quarantine.

    Exits 0 only once every gateway has the lift, and the halt's sandboxes and AWS sessions are free again.
    """
    outcome = Control.find(config_path).ask(ChangeResult, "lift", id=name, reason=reason, wait=wait.seconds)
    report(outcome, as_json, f"Lifted {outcome.id} ({outcome.scope}).")


@click.command()
@json_option
@config_option
def halts(as_json: bool, config_path: str | None) -> None:
    """List the halts and quarantines in force."""
    control = Control.find(config_path)
    directives = control.ask(list[Halt], "halts") + control.ask(list[Quarantine], "quarantines")
    columns = ("ID", "Covers", "Since", "Operator", "Reason")
    rows = ((each.id, each.scope, format_time(each.since), each.operator, each.reason) for each in directives)
    print_listing(directives, as_json, columns, rows, "No halt or quarantine is in force.")
