"""wake stdio."""

import os
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import click

from wake_collector.errors import WakeError
from wake_gateway.cli.options import checked_name, config_option
from wake_gateway.config.file import ROUTE_NAME, Config, load_config
from wake_gateway.config.values import check_url

TOKEN_SECONDS = 24 * 3600


@click.command()
@click.argument("route")
@click.option(
    "--agent",
    type=checked_name,
    metavar="NAME",
    help="Call as this agent, with tokens from .wake/. Default: $WAKE_TOKEN_FILE or $WAKE_TOKEN.",
)
@click.option("--ca", envvar="WAKE_CA_FILE", type=click.Path(exists=True), help="The roots to trust, as PEM.")
@config_option
def stdio(route: str, agent: str | None, ca: str | None, config_path: str | None) -> None:
    """Serve an MCP route on stdin and stdout, for a client that speaks only stdio.

    The gateway is the one at $WAKE_URL, or else the one that wake.toml describes.
    """
    import asyncio
    import ssl

    from wake_gateway.transport.stdio.bridge import serve

    if not ROUTE_NAME.fullmatch(route):
        raise click.UsageError("ROUTE is the name of an MCP route, as in [routes.NAME]")
    token: Callable[[], str] = _given_token
    url = os.environ.get("WAKE_URL")
    # Under `wake run`, which sets WAKE_URL and WAKE_TOKEN, the relay adds the credential and .wake/ is out of reach.
    if not url or (agent is not None and not token()):
        config = load_config(config_path)
        url = url or config.gateway.url
        if agent is not None:
            token = _own_tokens(config, agent)
        if not token():
            raise click.UsageError("say who is calling: pass --agent NAME, or set WAKE_TOKEN or WAKE_TOKEN_FILE")
    try:
        check_url("WAKE_URL", url, "http://127.0.0.1:8080")
        tls = ssl.create_default_context(cafile=ca) if url.lower().startswith("https:") else None
    except ssl.SSLError:
        raise click.UsageError(f"{ca} holds no certificate in PEM") from None
    except ValueError as error:
        raise click.UsageError(f"can't use {url!r} as the gateway's address: {error}") from None
    asyncio.run(serve(f"{url.rstrip('/')}/mcp/{route}", token, tls))


def _given_token() -> str:
    """A file is read each time, since `wake token --renew` replaces it."""
    if not (file := os.environ.get("WAKE_TOKEN_FILE")):
        return os.environ.get("WAKE_TOKEN", "").strip()
    try:
        return Path(file).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise WakeError(f"can't read {file}, which WAKE_TOKEN_FILE names: {error.strerror}") from None


def _own_tokens(config: Config, agent: str) -> Callable[[], str]:
    """Each is replaced by half its life."""
    from wake_gateway.identity.issue import CredentialRequest

    request = CredentialRequest(config, agent, None, (), TOKEN_SECONDS, svid=False)
    for_period = lru_cache(1)(lambda _: request.issue().text)
    return lambda: for_period(time.time() // (TOKEN_SECONDS / 2))
