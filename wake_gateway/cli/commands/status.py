"""wake status and wake reload."""

import click

from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.results import RoleReport
from wake_gateway.cli.options import config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.file import load_config
from wake_gateway.config.values import format_time
from wake_gateway.display import plain

EXPIRED_SHOWN = 10


@click.command()
@config_option
@json_option
def status(config_path: str | None, as_json: bool) -> None:
    """Say how the gateway and the collector are. Exits 0 only when both are healthy."""
    from wake_gateway.runtime.health import collector_health, gateway_health

    config = load_config(config_path)
    gateway, collector = gateway_health(Control(config)), collector_health(config)
    is_healthy = gateway.healthy and collector.healthy
    if as_json:
        print_json({"healthy": is_healthy, "gateway": gateway, "collector": collector})
    else:
        for name, health in (("gateway", gateway), ("collector", collector)):
            say(f"{name:<10} {'healthy' if health.healthy else 'NOT HEALTHY':<12} {health.url or ''}".rstrip())
            for problem in health.problems:
                say(f"  {problem}")
        for other in collector.others:
            say(f"{'standby':<10} {other}")
        if spool := gateway.spool:
            halts = "unknown" if gateway.halts is None else f"{gateway.halts:,}"
            say(f"{'routes':<10} {', '.join(gateway.routes) or 'none'}")
            say(f"{'brake':<10} halts in force: {halts}; calls under way: {gateway.open_exchanges:,}")
            say(f"{'state':<10} {gateway.state}")
            for each in gateway.replicas:
                remarks = ", this one" * each.answered + ": lost its lease" * (not each.has_lease)
                say(f"{'replica':<10} {each.name}{remarks}")
            say(f"{'spool':<10} events waiting: {spool.waiting:,}; lost: {spool.lost:,}")
        for box in gateway.sandboxes:
            say(f"{'sandbox':<10} {box.id} of {plain(box.agent)}: {box.state} since {format_time(box.since)}")
        for server in gateway.servers:
            remarks = f"; restarts: {server.restarts:,}; last error: {server.last_error}" * bool(server.last_error)
            say(f"{'server':<10} {server.route} for {plain(server.agent)}: {server.state}{remarks}")
        _print_roles(gateway.aws_roles)
        for caller in gateway.expired[:EXPIRED_SHOWN]:
            say(f"{'refused':<10} {caller.agent}: its credential expired at {format_time(caller.expired or 0)}")
        if (more := len(gateway.expired) - EXPIRED_SHOWN) > 0:
            say(f"{'refused':<10} and {more:,} more, whom `wake agents` lists")
    if not is_healthy:
        raise SystemExit(1)


def _print_roles(roles: list[RoleReport]) -> None:
    """Those that are not confirmed are among the gateway's problems."""
    if roles:
        say(f"{'aws':<10} roles: {len(roles):,}; halted: {sum(role.denied != 'none' for role in roles):,}")
    for role in roles:
        if role.confirmed and (role.denied != "none" or role.other_policies):
            say(f"  {role.sentence}")


@click.command()
@config_option
@json_option
def reload(config_path: str | None, as_json: bool) -> None:
    """Apply an edit to agents, routes and rules, without dropping a stream. A bad edit changes nothing."""
    result = Control.find(config_path).call("reload")
    if as_json:
        print_json(result)
    else:
        say(f"Reloaded: {', '.join(result['changed']) or 'nothing had changed'}.")
        for note in result["notes"]:
            say(f"Note: {note}")
