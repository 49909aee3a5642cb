"""wake rules test and suggest."""

from collections import Counter
from pathlib import Path

import click

from wake_gateway.cli.commands.provenance import configured_index
from wake_gateway.cli.options import config_option, json_option, since_option
from wake_gateway.cli.output import print_json, print_table, say

SHOWN_CALLS = 20


@click.group()
def rules() -> None:
    """Try rules on the log, or draft some from it. Needs no gateway, and applies nothing."""


@rules.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@since_option
@json_option
@config_option
def test(file: Path | None, since_ns: int | None, as_json: bool, config_path: str | None) -> None:
    """Show what the rules, limits and tool lists in FILE, or else in wake.toml, would have refused or asked about."""
    from wake_gateway.brake.replay.trial import try_rules, with_rules_from
    from wake_gateway.brake.tools.lists import NOT_ALLOWED
    from wake_gateway.config.file import load_config
    from wake_gateway.config.values import format_time

    config = with_rules_from(file, load_config(config_path)) if file else load_config(config_path)
    titles = {f"policy:{rule.id}": rule.title for rule in (*config.rules, *config.flow.rules)}
    titles |= {f"limit:{limit.id}": f"limit {limit.id}" for limit in config.limits}
    if any(agent.tools is not None for agent in config.agents.values()):
        titles[NOT_ALLOWED] = "agents' tool lists"
    if not titles:
        say(f"{file or config.path} has no [[rules]], [[flow.rules]], [[limits]] or tool lists to try.", error=True)
    trial = try_rules(configured_index(config_path), config, since_ns)
    if as_json:
        print_json(trial)
        return
    if latest := trial.events[-SHOWN_CALLS:]:
        rows = [
            (
                each.id,
                format_time(each.start_ns / 1e9),
                each.agent,
                each.tool or each.route,
                each.verdict,
                each.causes[0],
            )
            for each in latest
        ]
        print_table(("Event", "Time", "Agent", "Call", "Would be", "By"), rows)
        say(f"These are the latest of {len(trial.events):,}. --json lists all.\n" * (len(trial.events) > SHOWN_CALLS))
    counts = Counter(cause for each in trial.events for cause in set(each.causes))
    for cause, title in titles.items():
        say(f"{title}: {counts[cause]:,}")
    say(f"Calls: {trial.calls:,}. Refused: {trial.refused:,}. Asked: {trial.asked:,}. Reported: {trial.reported:,}.")
    if trial.unjudged:
        say(f"Not judged: {trial.unjudged:,}, since the log lacks what the rules need of them.")


@rules.command()
@since_option
@config_option
def suggest(since_ns: int | None, config_path: str | None) -> None:
    """Print a draft of rules, from the listed tools and the logged calls, for a person to edit."""
    from wake_gateway.brake.replay.suggestions import suggest_rules
    from wake_gateway.config.file import load_config

    say(suggest_rules(configured_index(config_path), load_config(config_path), since_ns))
