"""The options and the types of argument that several commands share."""

from datetime import UTC, datetime
from typing import Any

import click

CONFIG_HELP = "The wake.toml to use. Default: $WAKE_CONFIG, else this folder's."


class Moment(click.ParamType[int]):
    """A time, in Unix nanoseconds."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from wake_gateway.config.values import Duration

        try:
            seconds = datetime.now(UTC).timestamp() - Duration(value).seconds
        except ValueError:
            try:
                moment = datetime.fromisoformat(value.strip())
            except ValueError:
                self.fail(
                    f"{value!r} is neither an age, such as 15m, nor a time, such as 2027-01-02T03:00Z", param, ctx
                )
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return min(max(int(seconds * 1e6) * 1000, 0), 2**63 - 1)


def checked_name(text: str) -> str:
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError(f"{text!r} is not a name: it is blank, or has a control character or space around it")
    if "*" in text:
        raise ValueError(f"{text!r} is not a name: only a pattern has a *")
    return text


def _inherit(context: click.Context, _: click.Parameter, given: str | None) -> str | None:
    """Lets --config stand before the command's name as well as after it."""
    return given or (context.find_root().params.get("config") if context.parent else None)


config_option = click.option("--config", "config_path", metavar="FILE", callback=_inherit, help=CONFIG_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason_option = click.option("--reason", default="", help="Why. It goes in the log.")
since_option = click.option(
    "--since", "since_ns", type=Moment(), help="An age such as 24h, or an ISO time, UTC unless given."
)
