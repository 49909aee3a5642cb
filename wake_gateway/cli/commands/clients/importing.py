"""wake import."""

import sys
from pathlib import Path

import click

from wake_gateway.cli.options import config_option, json_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.file import find_config
from wake_gateway.display import plain


@click.command("import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Where a route of that name says something else, take the file's.")
@click.option("--trust", is_flag=True, help="Take a file that lies where an agent could write, as it is now.")
@config_option
@json_option
def import_(file: Path, replace: bool, trust: bool, config_path: str | None, as_json: bool) -> None:
    """Add a route for each MCP server in a file of Claude Code, Claude Desktop, Cursor, VS Code or Codex."""
    from wake_gateway.config.importing.importer import Importer

    report = Importer(file, find_config(config_path), replaces=replace, trusts=trust, ask=_ask).run()
    if as_json:
        print_json(report)
    else:
        for each in report.servers:
            detail = f": {each.reason}" if each.reason else f", at /mcp/{each.route}" if each.route else ""
            say(plain(f"{each.state:<10} {each.server}{detail}"), error=True)
        if report.secrets:
            say(f"Secrets are in {report.secrets_file}, and still in {file} until you take them out.", error=True)
        for name in report.unset:
            say(f"Wake won't start until {name} is set. Export it, or add it to {report.secrets_file}.", error=True)
        if any(each.route for each in report.servers):
            token = ", with a token from `wake token AGENT` in WAKE_TOKEN" * ("WAKE_TOKEN" in report.configuration)
            say("\nNext: `wake run AGENT -- COMMAND`. If Wake is running, run `wake reload` first.", error=True)
            say(f"Or give {report.client} these in place of its own{token}:\n", error=True)
            say(report.configuration)
    if any(each.state == "failed" for each in report.servers):
        raise SystemExit(1)


def _ask(question: str, is_secret: bool) -> str | None:
    if not sys.stdin.isatty():
        return None
    return str(click.prompt(plain(question), "", hide_input=is_secret, show_default=False, err=True))
