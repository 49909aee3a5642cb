"""wake approvals, approve and deny."""

import re

import click

from wake_gateway.brake.approvals.request import ApprovalRequest, OpenRequest
from wake_gateway.brake.control.client import Control
from wake_gateway.cli.options import config_option, json_option, reason_option
from wake_gateway.cli.output import print_json, say
from wake_gateway.config.values import format_time
from wake_gateway.display import plain

# Python counts these as printable, but they show as nothing: variation selectors, fillers and the blank Braille cell.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def _visible(text: str) -> str:
    return _BLANK.sub(lambda found: ascii(found[0])[1:-1], plain(text))


def _summary(request: ApprovalRequest) -> str:
    who = request.caller + (f" (for {request.user})" if request.user else "")
    if request.tool:
        return f"{who} calls {request.tool} on {request.route}"
    return f"{who} sends a message to {request.receiver}" if request.receiver else f"{who} calls {request.route}"


@click.command()
@json_option
@config_option
def approvals(as_json: bool, config_path: str | None) -> None:
    """List the calls that wait for a person."""
    requests = Control.find(config_path).ask(list[OpenRequest], "approvals")
    if as_json:
        print_json(requests)
        return
    for each in requests:
        rows = [("asked by", why) for why in each.why]
        rows += [("request", each.request), ("arguments", each.arguments or "none")]
        rows += [
            ("unvouched", value.reason) for value in each.values if not any(value.reason in why for why in each.why)
        ]
        rows += [("expires", format_time(each.expires))]
        say(_visible(f"{each.id}  {_summary(each)}"))
        for name, text in rows:
            say(f"  {name:<9}  {_visible(text)}")
    say("Answer with `wake approve ID` or `wake deny ID`." if requests else "No call waits for approval.")


@click.command()
@click.argument("request_id", metavar="ID")
@reason_option
@json_option
@config_option
def approve(request_id: str, reason: str, as_json: bool, config_path: str | None) -> None:
    """Let a waiting call through, once."""
    _answer("approve", request_id, reason, as_json, config_path)


@click.command()
@click.argument("request_id", metavar="ID")
@click.option("--reason", default="", help="Why. The agent is told, and it goes in the log.")
@json_option
@config_option
def deny(request_id: str, reason: str, as_json: bool, config_path: str | None) -> None:
    """Refuse a waiting call, or withdraw an unused approval."""
    _answer("deny", request_id, reason, as_json, config_path)


def _answer(method: str, request_id: str, reason: str, as_json: bool, config_path: str | None) -> None:
    request = Control.find(config_path).ask(ApprovalRequest, method, id=request_id, reason=reason)
    if as_json:
        print_json(request)
    else:
        until = f"The answer stands until {format_time(request.expires)}."
        say(_visible(f"{request.state.capitalize()} {request.id}: {_summary(request)}. {until}"))
