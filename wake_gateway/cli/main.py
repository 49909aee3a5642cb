"""The wake command."""

import sys

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.lazy import LazyGroup
from wake_gateway.cli.output import plain

_MODULES = {
    "demo": "demo",
    "init": "setup",
    "up": "run",
    "gateway": "run",
    "collector": "collector",
    "status": "status",
    "reload": "status",
    "token": "token",
    "halt": "halts",
    "lift": "halts",
    "halts": "halts",
    "charter": "charters",
    "quarantine": "quarantine",
    "agents": "fleet",
    "origins": "fleet",
    "state": "state",
    "log": "log",
    "why": "provenance",
    "blast": "provenance",
    "audit": "provenance",
    "ui": "ui",
}


@click.group(
    cls=LazyGroup, modules=_MODULES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option("--config", metavar="FILE", help="The wake.toml to use. Default: $WAKE_CONFIG, else this folder's.")
@click.version_option(package_name="wake-gateway", prog_name="wake")
def wake(config: str | None) -> None:
    """A flight recorder and brake for fleets of AI agents."""


def main() -> None:
    try:
        wake(prog_name="wake")
    except (WakeError, OSError) as error:
        click.echo(f"wake: {plain(str(error), lines=True)}", err=True)
        sys.exit(1)
