"""Gives the console the work of `wake usage`, `tools` and `rules test`. Each reads wake.toml again."""

from collections import defaultdict
from pathlib import Path

from wake_collector.console.reports import ChangedTool, UsageSeries
from wake_collector.provenance.index import Index
from wake_gateway.brake.control.client import Control
from wake_gateway.brake.control.policies import PolicyReport, policies_in
from wake_gateway.brake.tools.pins import RouteReport
from wake_gateway.cli.commands.tools import diff_of
from wake_gateway.config.file import load_config


class ConsoleReports:
    """The console's `Reports`. What is slow to import waits until a view asks for it."""

    def __init__(self, path: Path, control: Control) -> None:
        self._path, self._control = path, control

    def policies(self) -> list[PolicyReport]:
        return policies_in(load_config(self._path))

    def changed_tools(self) -> list[ChangedTool]:
        return [
            ChangedTool(route.route, change.tool, change.pinned is None, route.review or "", diff_of(change))
            for route in self._control.ask(list[RouteReport], "tools")
            for change in route.changes
        ]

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
