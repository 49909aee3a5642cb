"""wake init."""

import click

from wake_gateway.cli.options import config_option, json_option
from wake_gateway.cli.output import print_json, say


@click.command()
@config_option
@json_option
def init(config_path: str | None, as_json: bool) -> None:
    """Make .wake/, with its keys and the brake's state, and a wake.toml. Nothing is overwritten."""
    from wake_gateway.config.file import find_config, load_config
    from wake_gateway.home import create_config, create_home

    path = find_config(config_path)
    made_config = create_config(path, {})
    config = load_config(path)
    made_home = not config.has_home
    create_home(config)
    if as_json:
        print_json({"config": str(path), "home": str(config.home), "made_config": made_config, "made_home": made_home})
        return
    say(f"{'Made' if made_config else 'Kept'} {path}")
    say(f"{'Made' if made_home else 'Kept'} {config.home}")
    if not config.routes:
        say(f"Next: add a route to {path.name}, then run `wake up`.")
