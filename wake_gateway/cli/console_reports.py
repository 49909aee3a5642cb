"""Gives the console the work of `wake usage`, `tools` and `rules test`. Each reads wake.toml again."""

from collections import defaultdict
from hashlib import sha256
from pathlib import Path

from wake_collector.console.reports import ChangedTool, UsageSeries
from wake_collector.provenance.index import Index
from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.policies import PolicyReport, policies_in
from wake_gateway.brake.tools.pins import MAX_DEFINITION_BYTES, RouteReport, ToolChange
from wake_gateway.cli.commands.tools import diff_of
from wake_gateway.config.file import load_config

MAX_DIFFS = 20


class ConsoleReports:
    """The console's `Reports`. What is slow to import waits until a view asks for it."""

    def __init__(self, path: Path, control: Control) -> None:
        self._path, self._control = path, control

    def policies(self) -> list[PolicyReport]:
        return policies_in(load_config(self._path))

    def changed_tools(self) -> tuple[list[ChangedTool], int]:
        waiting = [(route, each) for route in self._control.ask(list[RouteReport], "tools") for each in route.changes]
        return [_changed(*each) for each in waiting[:MAX_DIFFS]], len(waiting[MAX_DIFFS:])

    def usage(self, index: Index, start: int, step: int, steps: int) -> UsageSeries:
        from wake_gateway.brake.spend.series import usage_series

        return usage_series(index, load_config(self._path), start, step, steps)

    def trial(self, index: Index, since_ns: int) -> tuple[int, int, dict[str, list[str]]]:
        from wake_gateway.brake.replay.trial import try_rules

        trial, fired = try_rules(index, load_config(self._path), since_ns), defaultdict(list)
        for event in trial.events:
            for cause in set(event.causes):
                fired[cause].append(event.id)
        return trial.calls, trial.unjudged, dict(fired)


def _changed(route: RouteReport, change: ToolChange) -> ChangedTool:
    listed, review = change.listed.encode(), route.review or ""
    # A definition that is cut short may have changed beyond the cut, which can lie in a character.
    version = review if len(listed) > MAX_DEFINITION_BYTES - 4 else sha256(listed).hexdigest()
    return ChangedTool(route.route, change.tool, change.pinned is None, version, review, diff_of(change))
