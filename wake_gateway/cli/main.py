"""The entry point of the wake command, and the table of its commands."""

import sys
import threading

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.lazy import LazyGroup
from wake_gateway.cli.options import CONFIG_HELP
from wake_gateway.display import plain

# Each command is the function of the same name in this module of cli/commands/.
_MODULES = {
    "demo": "demo",
    "init": "run",
    "up": "run",
    "run": "run",
    "gateway": "run",
    "collector": "run",
    "status": "status",
    "reload": "status",
    "token": "token",
    "import": "clients.importing",
    "stdio": "clients.stdio",
    "halt": "halts",
    "lift": "halts",
    "halts": "halts",
    "approvals": "approvals",
    "approve": "approvals",
    "deny": "approvals",
    "charter": "charters",
    "quarantine": "halts",
    "agents": "fleet",
    "origins": "fleet",
    "tools": "tools",
    "state": "state",
    "log": "log",
    "erase": "erase",
    "why": "provenance",
    "blast": "provenance",
    "audit": "provenance",
    "indexer": "provenance",
    "usage": "history.usage",
    "rules": "history.rules",
    "ui": "ui",
}


@click.group(
    cls=LazyGroup, modules=_MODULES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option("--config", metavar="FILE", help=CONFIG_HELP)
@click.option("--supervised", is_flag=True, hidden=True, help="Stop when the `wake up` that started this has gone.")
@click.version_option(package_name="wake-gateway", prog_name="wake")
def wake(config: str | None, supervised: bool) -> None:
    """A flight recorder and brake for fleets of AI agents."""
    if supervised:
        from wake_gateway.runtime.supervisor import stop_with_supervisor

        threading.Thread(target=stop_with_supervisor, daemon=True).start()


def main() -> None:
    try:
        wake(prog_name="wake")
    except (WakeError, OSError) as error:
        click.echo(f"wake: {plain(str(error), lines=True)}", err=True)
        sys.exit(1)
