"""What the gateway's rules port tells SDKs.

An SDK asks `GET /v1/rules?process=ID&agent=NAME[&agent=NAME...][&have=VERSION][&wait=SECONDS][&leaving=1]`. The answer
comes at once unless `have` is the current version, and then at the next change or after `wait`. Asking with `have`
confirms that the process enforces that version. `leaving` says that it is exiting, so nobody need wait for it.
"""

from __future__ import annotations

from typing import Final

import msgspec

RULES_PATH: Final = "/v1/rules"
RULES_FORMAT: Final = 1


class HaltRule(msgspec.Struct, frozen=True):
    """A halt, less its token ids."""

    id: str
    fleet: bool = False
    agents: tuple[str, ...] = ()
    reason: str = ""


class QuarantineRule(msgspec.Struct, frozen=True):
    """Locks the agents in `lock`, and hides each entry that any other field selects.

    `origins` and `keys` are exact or end in `*`. A key is an entry, or `<store>/<entry>`.
    """

    id: str
    lock: tuple[str, ...] = ()
    written_by: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    unlabeled: bool = False
    reason: str = ""


class Rules(msgspec.Struct, frozen=True):
    """`hidden_by` is set when the gateway doesn't know its own state: everything is then refused under that id."""

    version: str
    halts: tuple[HaltRule, ...] = ()
    quarantines: tuple[QuarantineRule, ...] = ()
    hidden_by: str | None = None
    format: int = RULES_FORMAT
