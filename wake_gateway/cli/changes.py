"""Prints what came of a change to the brake."""

import sys

from wake_gateway.brake.control.results import ChangeResult
from wake_gateway.cli.output import print_json, say
from wake_gateway.display import plain

LINES_SHOWN = 20


def report(outcome: ChangeResult, as_json: bool, *headlines: str) -> None:
    """Prints the result of a change, and exits 1 unless it is confirmed."""
    if as_json:
        print_json(outcome)
    else:
        lines = list(headlines)
        for group in outcome.cuts:
            receiver = f" to {group.receiver}" if group.receiver else ""
            lines.append(f"  cut {group.count} from {group.caller}{receiver}")
        lines += [
            f"  replica {each.name}: {each.state}" + f", cut {each.cut}" * bool(each.cut) for each in outcome.replicas
        ]
        confirmed = [each for each in outcome.processes if each.confirmed]
        processes = [f"SDK process {each.process} ({', '.join(each.agents)}): confirmed" for each in confirmed]
        lines += [f"  {line}" for line in _shortened(processes)]
        lines += [f"  {each.sentence}" for each in outcome.roles if each.confirmed]
        for line in (*lines, *(f"Note: {note}" for note in outcome.notes)):
            say(plain(line))
    if not outcome.confirmed:
        say("wake: the change stands, but is NOT confirmed:", error=True)
        for problem in _shortened(outcome.unconfirmed):
            say(plain(f"  {problem}"), error=True)
        sys.exit(1)


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - LINES_SHOWN
    return [*lines[:LINES_SHOWN], f"and {rest} more, which --json lists"] if rest > 0 else lines
