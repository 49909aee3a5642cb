"""wake ui."""

import sys
from typing import TYPE_CHECKING, Any

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.options import config_option
from wake_gateway.cli.output import say

if TYPE_CHECKING:
    from wake_collector.console.sources import Sources
    from wake_gateway.config.file import Config


@click.command()
@click.argument("event", required=False)
@click.option("--port", type=click.IntRange(0, 65535), metavar="PORT", help="Default: console.listen's, or any free.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@config_option
def ui(event: str | None, port: int | None, no_browser: bool, config_path: str | None) -> None:
    """Open the console: the fleet live, provenance graphs, and the brake.

    With EVENT, an event's id or the start of one, it opens on that event's graph. It listens on 127.0.0.1 alone.
    """
    from wake_gateway.config.file import load_config

    config = load_config(config_path)
    if port is None and config.console.listen:
        port = config.console.listen.port
    serve_console(config, port=port or 0, event=event, open_browser=not no_browser)


def serve_console(config: "Config", *, port: int = 0, event: str | None = None, open_browser: bool = True) -> None:
    """Prints the console's link, and blocks until Ctrl-C."""
    from wake_collector.console.launch import Launcher
    from wake_collector.console.server import serve

    if not config.home.is_dir():
        raise WakeError(f"there is no {config.home}. Run `wake up` first, or `wake demo --ui` to see the console")
    links: list[str] = []

    def announce(link: str) -> None:
        if links:
            say(f"That link is used. For another browser: {link}")
        else:
            say(f"Wake's console: {link}\nThe link works once. Ctrl-C closes the console.")
            if open_browser:
                launcher.open(link)
        links.append(link)

    with Launcher(config.home) as launcher:
        serve(_sources(config), port, event, announce)


def _sources(config: "Config") -> "Sources":
    from wake_collector.console.sources import GatewayUnreachable, Sources
    from wake_gateway.brake.control.client import Control, GatewayDown
    from wake_gateway.cli.console_reports import ConsoleReports
    from wake_gateway.runtime.health import collector_health, gateway_health

    control = Control(config)

    def call(method: str, **params: Any) -> Any:
        try:
            return control.call(method, **params)
        except GatewayDown as error:
            raise GatewayUnreachable(str(error)) from None

    return Sources(
        home=config.home,
        log=config.log.location(config.home),
        control=call,
        gateway_health=lambda: gateway_health(control),
        collector_health=lambda: collector_health(config),
        reports=ConsoleReports(config.path, control),
        wake=[sys.executable, "-P", "-m", "wake_gateway", "--config", str(config.path)],
    )
