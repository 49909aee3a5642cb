"""wake demo."""

import textwrap
from pathlib import Path

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.output import say
from wake_gateway.display import plain

_SPEAKER_WIDTH = 22
_WIDTH = 110


class _Terminal:
    def __init__(self) -> None:
        self._steps = 0

    def heading(self, text: str) -> None:
        self._steps += 1
        click.secho(f"\n{self._steps}. {text}", bold=True)

    def line(self, speaker: str, text: str) -> None:
        margin = " " * (_SPEAKER_WIDTH + 3)
        wrapped = textwrap.fill(plain(text), _WIDTH, initial_indent=margin, subsequent_indent=margin).lstrip()
        click.echo(f"   {click.style(speaker.ljust(_SPEAKER_WIDTH), fg='cyan')}{wrapped}")

    def command(self, command: str, output: str) -> None:
        click.secho(f"   $ {command}", fg="green")
        say(textwrap.indent(output.rstrip(), "   "))


@click.command()
@click.option("--ui", is_flag=True, help="Afterwards, open the console on the wrong payment, until Ctrl-C.")
@click.option(
    "--keep",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Leave the demo's wake.toml and log in this folder, to try other commands on.",
)
def demo(ui: bool, keep: Path | None) -> None:
    """Run a small fleet through the real gateway, attack it, stop it, and find out why."""
    import asyncio
    import logging
    import signal
    import tempfile
    from contextlib import suppress

    try:
        from wake_gateway.demo.fleet import running_fleet
        from wake_gateway.demo.story import Story
    except ModuleNotFoundError as error:
        raise WakeError(
            f"the demo needs {error.name}, from the extra `demo`. In Wake's checkout: pip install '.[demo]'"
        ) from None

    # The agents' libraries log each cut stream as a fault of their own.
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="wake-demo-") as scratch,
        running_fleet(keep or Path(scratch), say) as fleet,
    ):
        wrong_payment = asyncio.run(Story(fleet, _Terminal()).tell())
        if ui:
            from wake_gateway.cli.commands.ui import serve_console

            with suppress(KeyboardInterrupt):
                serve_console(fleet.config, event=wrong_payment)
    if keep:
        say(f"\nThe demo's log is kept. Try: cd {keep} && wake blast tool:fetch_page")
