"""wake token."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.options import checked_name, config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.file import load_config
from wake_gateway.config.values import Duration, format_time

if TYPE_CHECKING:
    from wake_gateway.identity.authority import IssuedCredential


@click.command()
@click.argument("agent", type=checked_name)
@click.option("--for", "subject", type=checked_name, metavar="SUBJECT", help="The user or agent that AGENT acts for.")
@click.option(
    "--via", type=checked_name, multiple=True, metavar="ACTOR", help="An earlier actor, the most recent first."
)
@click.option("--ttl", type=Duration, metavar="TIME", default="24h", help="Its life. Default: 24h.")
@click.option("--svid", is_flag=True, help="Issue an X.509-SVID instead: key, certificate and root, as one PEM.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write it to this file.")
@click.option("--renew", is_flag=True, help="Keep running, and replace the file at half its life.")
@json_option
@config_option
def token(
    agent: str,
    subject: str | None,
    via: tuple[str, ...],
    ttl: Duration,
    svid: bool,
    out: Path | None,
    renew: bool,
    as_json: bool,
    config_path: str | None,
) -> None:
    """Issue a credential for an agent."""
    from wake_gateway.identity.issue import CredentialRequest

    if via and subject is None:
        raise click.UsageError("--via needs --for: a chain of actors acts for someone")
    if svid and subject is not None:
        raise click.UsageError("an SVID names the agent alone: for --for and --via, send a token beside it")
    if renew and out is None:
        raise click.UsageError("--renew needs --out, the file to keep fresh")
    request = CredentialRequest(load_config(config_path), agent, subject, via, ttl.seconds, svid=svid)
    for warning in request.warnings():
        say(warning, error=True)
    with contextlib.suppress(KeyboardInterrupt):
        for outcome in request.renewals(out) if out and renew else [request.write(out) if out else request.issue()]:
            _show(outcome, "svid" if svid else "token", out, as_json)


def _show(outcome: "IssuedCredential | WakeError", kind: str, out: Path | None, as_json: bool) -> None:
    if isinstance(outcome, WakeError):
        say(f"wake: {outcome}. Trying again", error=True)
    elif as_json:
        content = {"file": str(out)} if out else {kind: outcome.text}
        print_json({**content, "id": outcome.id, "expires": outcome.expires})
    else:
        if out is None:
            click.echo(outcome.text.rstrip())
        opening = f"Wrote {out}. It expires" if out else "Expires"
        say(f"{opening} {format_time(outcome.expires)}. Id: {outcome.id}", error=True)
