"""The exchanges in progress, and how a halt cuts them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Protocol

import msgspec

from wake_collector.content.text import storable
from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.policy.verdict import Denial
from wake_gateway.identity.caller import Caller

REPORTED_CAUSES = 64
REPORTED_GROUPS = 20

logger = logging.getLogger(__name__)

type StopCheck = Callable[[Caller, str | None], Denial | None]
"""Gives the reason to stop the work between a caller and a receiver, if there is one."""


class Cuttable(Protocol):
    """An exchange that the brake can cut."""

    @property
    def caller(self) -> Caller: ...

    @property
    def receiver(self) -> str | None: ...

    def cut(self, denial: Denial) -> None:
        """Once this returns, no more of the exchange passes in either direction."""


class CutSummary(msgspec.Struct):
    """What one halt or charter cut. `between` has the caller, receiver and count of the largest groups."""

    count: int = 0
    failed: int = 0
    between: list[tuple[str, str | None, int]] = []


class InFlight:
    """This gateway's open exchanges, and a summary of what each recent cause cut."""

    def __init__(self) -> None:
        self.open: dict[int, Cuttable] = {}
        self.cuts = BoundedDict[str, CutSummary](REPORTED_CAUSES)
        self.after_stop: list[Callable[[StopCheck], None]] = []

    def cut(self, check: StopCheck) -> None:
        """Cuts each exchange that `check` refuses, and counts it under each of the causes."""
        groups: dict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
        failed: Counter[str] = Counter()
        for key, exchange in list(self.open.items()):
            # Cutting one exchange may end another.
            if key not in self.open or (denial := check(exchange.caller, exchange.receiver)) is None:
                continue
            pair = (storable(exchange.caller.name), exchange.receiver)
            try:
                exchange.cut(denial)
                self.open.pop(key, None)
            except Exception:
                logger.exception("Wake could not cut an exchange of %r", pair[0])
                failed.update(denial.causes)
            for cause in denial.causes:
                groups[cause][pair] += 1
        for cause, counts in groups.items():
            largest = [(*pair, count) for pair, count in counts.most_common(REPORTED_GROUPS)]
            self.cuts.put(cause, CutSummary(counts.total() - failed[cause], failed[cause], largest))
