"""What the console needs of the gateway's package, which it may not import. The command line supplies it."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from wake_collector.provenance.index import Index


class UsageCell(msgspec.Struct, frozen=True, kw_only=True):
    """One agent's calls to one model in one step of time."""

    step: int
    agent: str
    model: str
    calls: int
    input_tokens: int
    cache_read_tokens: int
    output_tokens: int
    usd: float
    estimated_calls: int
    uncounted_calls: int
    unpriced_models: list[str]


class LimitChart(msgspec.Struct, frozen=True, kw_only=True):
    """One limit's count for one name, going by the log. `peaks` has the highest that it stood in each step."""

    id: str
    name: str | None
    """None if the limit counts each agent by itself, and none has used it."""
    unit: str
    allowed: float
    per: str
    used: float
    peaks: list[float]
    is_partial: bool
    """Whether the limit names paths that the log doesn't show, so that calls may be missing."""


class UsageSeries(msgspec.Struct, frozen=True):
    """The usage in `steps` steps of `step` seconds, from `start`. The fullest limit is first."""

    start: int
    step: int
    steps: int
    cells: list[UsageCell]
    limits: list[LimitChart]


class ChangedTool(msgspec.Struct, frozen=True):
    """A tool that waits for review. `version` identifies its definition, and `review` all that waits on its route."""

    route: str
    tool: str
    is_new: bool
    version: str
    review: str
    diff: list[str]


class Reports(Protocol):
    """The work of `wake usage`, `tools` and `rules test`. Each method blocks, and may raise WakeError."""

    def policies(self) -> Sequence[object]:
        """Those in wake.toml, as the control API's `policies` lists the ones in force."""

    def changed_tools(self) -> tuple[list[ChangedTool], int]:
        """The first of them, and how many more there are."""

    def usage(self, index: Index, start: int, step: int, steps: int) -> UsageSeries: ...

    def trial(self, index: Index, since_ns: int) -> tuple[int, int, dict[str, list[str]]]:
        """How many calls were tried, how many could not be judged, and by cause the events that it fires on."""
