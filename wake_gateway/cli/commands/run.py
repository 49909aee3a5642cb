"""wake init, up, run, gateway and collector."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click

from wake_gateway.cli.options import checked_name, config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.file import ROUTES_VARIABLE, Config, Settings, find_config, load_config
from wake_gateway.config.toml import ConfigError, convert, read_bytes
from wake_gateway.config.trust import trust as trust_config
from wake_gateway.display import plain

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command()
@click.option("--collector", is_flag=True, help="For a machine with no gateway: leave the brake's state alone.")
@click.option("--trust", is_flag=True, help="Trust a wake.toml that lies where an agent could write, as it is now.")
@config_option
@json_option
def init(collector: bool, trust: bool, config_path: str | None, as_json: bool) -> None:
    """Make .wake/, with its keys and the brake's state, and a wake.toml. Nothing is overwritten."""
    from wake_gateway.runtime.home import create_config, create_home

    path = find_config(config_path)
    made_config = create_config(path, {})
    if trust:
        trust_config(path, read_bytes(path))
    config = load_config(path)
    made_home = not config.has_home
    keys = set(config.home.glob("keys/*"))
    create_home(config, with_state=not collector)
    made_keys = sorted(map(str, set(config.home.glob("keys/*")) - keys))
    if as_json:
        made = {"made_config": made_config, "made_home": made_home, "made_keys": made_keys}
        print_json({"config": str(path), "home": str(config.home)} | made)
        return
    say(f"{'Made' if made_config else 'Kept'} {path}")
    say(f"{'Made' if made_home else 'Kept'} {config.home}")
    for key in () if made_home else made_keys:
        say(f"Made {key}")
    if config.state.url and not collector:
        say("The brake's state is in PostgreSQL. Start this replica with `wake gateway`.")
    elif not (config.routes or collector):
        say(f"Next: add a route to {path.name}, then run `wake up`.")


def _routes(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, dict[str, str]]:
    routes = {}
    for pair in given:
        name, equals, url = pair.partition("=")
        if not equals or "://" in name or name in routes:
            raise click.BadParameter(
                f"{pair!r} must be NAME=URL, each with its own name: crm=http://127.0.0.1:7001/mcp"
            )
        routes[name] = {"kind": option.name or "", "upstream": url}
    try:
        convert({"routes": routes}, Settings, "")
    except ConfigError as error:
        raise click.BadParameter(str(error).removeprefix(": ")) from None
    return routes


@click.command()
@config_option
@click.option("--mcp", multiple=True, metavar="NAME=URL", callback=_routes, help="Serve this MCP server at /mcp/NAME.")
@click.option("--a2a", multiple=True, metavar="NAME=URL", callback=_routes, help="Serve this A2A agent at /a2a/NAME.")
@click.option("--for-runs", is_flag=True, hidden=True, help="Stop when the last `wake run` has ended.")
def up(config_path: str | None, mcp: dict[str, dict[str, str]], a2a: dict[str, dict[str, str]], for_runs: bool) -> None:
    """Run the gateway and the collector, until Ctrl-C. In a new folder, it does what `wake init` does first."""
    from wake_gateway.runtime.home import create_config, create_home
    from wake_gateway.runtime.on_demand import stop_after_last_run
    from wake_gateway.runtime.supervisor import Supervisor

    if both := mcp.keys() & a2a.keys():
        raise click.UsageError(f"--mcp and --a2a both name {', '.join(both)}: each route needs its own name")
    path, given = find_config(config_path), mcp | a2a
    # A misspelt path or a lost file must not start Wake with none of its rules.
    is_named = config_path or os.environ.get("WAKE_CONFIG")
    if (given or not is_named) and not path.with_name(".wake").exists() and create_config(path, given):
        say(f"Made {path}")
    stored = load_config(path).routes
    unsaved = {
        name: route
        for name, route in given.items()
        if name not in stored or (stored[name].kind, stored[name].upstream) != (route["kind"], route["upstream"])
    }
    if unsaved:
        os.environ[ROUTES_VARIABLE] = json.dumps(unsaved)
        say(f"For this run only, since {path.name} doesn't say the same: {', '.join(unsaved)}")
    config = load_config(path, serving=True)
    if not config.has_home:
        create_home(config)
        say(f"Made {config.home}")
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    with suppress(KeyboardInterrupt), Supervisor(config, _show) as supervisor:
        _print_next_steps(config)
        if for_runs:
            threading.Thread(target=stop_after_last_run, args=(config,), daemon=True).start()
        supervisor.watch()
    _show("Stopped.")


def _variables(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    variables = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not name or not (equals or name in os.environ):
            raise click.BadParameter(f"{name!r} is not set here. Give NAME=VALUE, or the name of a variable that is")
        variables[name] = value if equals else os.environ[name]
    return variables


_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("agent", type=checked_name)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--for", "subject", type=checked_name, metavar="SUBJECT", help="The user or agent that AGENT acts for.")
@click.option("--charter", type=_EXISTING, metavar="FILE", help="Put this charter on the run, until it ends.")
@click.option("--read", multiple=True, type=_EXISTING, help="Let it read this file or folder too.")
@click.option("--write", multiple=True, type=_EXISTING, help="Let it write this file or folder too.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", callback=_variables, help="Give it this variable too.")
@click.option(
    "--no-sandbox", is_flag=True, help="Only point it at Wake. It can then go around Wake, and read its keys."
)
@config_option
def run(
    agent: str,
    command: tuple[str, ...],
    subject: str | None,
    charter: Path | None,
    read: tuple[Path, ...],
    write: tuple[Path, ...],
    env: dict[str, str],
    no_sandbox: bool,
    config_path: str | None,
) -> None:
    """Run a command as AGENT, in a sandbox whose only network is Wake. Starts Wake if it isn't running.

    The command can write in this folder, and holds no credential. A halt freezes it. Exits with its status.
    """
    from wake_gateway.cli.commands.charters import read_charter
    from wake_gateway.runtime.on_demand import running_wake
    from wake_gateway.sandbox.run import Run, RunRequest

    if no_sandbox and (read or write):
        raise click.UsageError("--read and --write open a sandbox further, so they mean nothing with --no-sandbox")
    terms = read_charter(charter) if charter else None
    prepared = Run(RunRequest(agent, command, subject, charter, terms, read, write, env, not no_sandbox), _tell)
    with running_wake(config_path, _tell) as config:
        status = prepared.execute(config)
    sys.exit(status)


def _tell(text: str) -> None:
    # The terminal may be in raw mode, where a line feed alone doesn't return to the margin.
    ending = "\r\n" if sys.stderr.isatty() else "\n"
    with suppress(OSError):
        click.echo(f"wake: {plain(text, lines=True)}\n".replace("\n", ending), err=True, nl=False)


@click.command(context_settings={"ignore_unknown_options": True})
@config_option
@click.argument("mitmdump_options", nargs=-1, type=click.UNPROCESSED)
def gateway(config_path: str | None, mitmdump_options: tuple[str, ...]) -> None:
    """Run the gateway alone, as `mitmdump -s addons/wake.py` does."""
    from wake_gateway.proxy.launch import run_gateway

    run_gateway(load_config(config_path, serving=True).path, list(mitmdump_options))


@click.command()
@config_option
@click.option("--standby", is_flag=True, help="If another collector holds the log, wait and take over when it ends.")
def collector(config_path: str | None, standby: bool) -> None:
    """Run the collector, which checks and signs events and writes the log."""
    import asyncio

    from wake_gateway.runtime.collector import run_collector

    logging.basicConfig(format="%(message)s")
    logging.getLogger("wake").setLevel(logging.INFO)
    asyncio.run(run_collector(load_config(config_path), standby=standby))


def _interrupt_once(*_: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: _show("Still stopping, so that every event reaches the log."))
    raise KeyboardInterrupt


def _show(line: str) -> None:
    # The terminal may have gone, and the gateway and the collector must still be stopped in order.
    with suppress(OSError):
        say(line, error=True)


def _print_next_steps(config: Config) -> None:
    lines = [
        "Wake is up. Point agents at:" if config.routes else f"Wake is up at {config.gateway.url}, with no routes."
    ]
    for name, route in config.routes.items():
        lines.append(f"  {config.gateway.url}/{route.kind}/{name}  ->  {route.destination}")
    if proxy := config.gateway.proxy_listen:
        url = config.gateway.url_of(proxy)
        lines.append(f"  {url}  as HTTPS_PROXY, trusting {config.home / 'public' / 'proxy-ca.pem'}")
    if not config.routes:
        lines.append(f"Add one to {config.path.name} and run `wake reload`, or start with --mcp NAME=URL.")
    agent = next(iter(config.agents), "my-agent")
    lines += [
        "",
        f"Get a token:     wake token {agent}    (send it as `Authorization: Bearer TOKEN`)",
        "Watch the log:   wake log tail --follow",
        f"Stop an agent:   wake halt {agent}",
        "Open a console:  wake ui",
        "Ctrl-C stops Wake.",
    ]
    say("\n".join(lines))
