"""What the control API answers. Field names are the wire format. The command line imports this, so it stays light."""

import msgspec

from wake_gateway.brake.policy.directives import Charter
from wake_gateway.display import first_few

MAX_ROWS = 20_000
"""The most agents or origins in one answer."""


class ReplicaReport(msgspec.Struct, frozen=True):
    """Whether one replica confirmed a change, and how many exchanges it cut."""

    name: str
    state: str
    """`confirmed`, `lost its lease` or `unconfirmed`."""
    cut: int = 0


class ReplicaStanding(msgspec.Struct, frozen=True):
    """One replica, as `wake status` shows it."""

    name: str
    has_lease: bool
    answered: bool
    """Whether it is the one that was asked."""
    agrees: bool
    """Whether its agents, routes and rules are those of the one that was asked."""


class ProcessReport(msgspec.Struct, frozen=True):
    """Whether one SDK process confirmed a change."""

    process: str
    agents: tuple[str, ...]
    confirmed: bool


class CutReport(msgspec.Struct, frozen=True):
    """How many exchanges between one caller and receiver a halt cut."""

    caller: str
    receiver: str | None
    count: int


class RoleReport(msgspec.Struct, frozen=True):
    """Which sessions of one AWS role are to be denied, and whether IAM is known to have that."""

    role: str
    denied: str
    """`all`, `named` or `none`."""
    sub_agents: tuple[str, ...]
    """Those whose sessions are named. Beside `all`, they did not fit in the role's policies."""
    confirmed: bool
    problem: str | None = None
    other_policies: tuple[str, ...] = ()
    """Halts' policies from another Wake, or from before a reset of the state."""

    @property
    def sentence(self) -> str:
        names = first_few(self.sub_agents)
        what = {"all": "every session denied", "named": f"the sessions of {names} denied", "none": "no session denied"}
        text = what[self.denied]
        if not self.confirmed:
            return f"AWS role {self.role}: NOT known to have {text}, and Wake keeps trying: {self.problem}"
        if self.denied == "all" and names:
            text += f", since its policies have no room to name {names}"
        if self.other_policies:
            text += f", except by {', '.join(self.other_policies)}, from another Wake or an earlier state"
        return f"AWS role {self.role}: {text}"


class ChangeResult(msgspec.Struct, kw_only=True):
    """What came of a change. It stands even when it is not `confirmed`, and `unconfirmed` then says why not."""

    id: str
    scope: str
    confirmed: bool = True
    cut: int = 0
    cuts: list[CutReport] = []
    replicas: list[ReplicaReport] = []
    processes: list[ProcessReport] = []
    roles: list[RoleReport] = []
    unconfirmed: list[str] = []
    unseen: list[str] = []
    """The agents and tokens in a halt from which the gateway knows of no call."""
    notes: list[str] = []


class CharterReport(msgspec.Struct, frozen=True):
    """A charter and its counts. `used` and `progress` follow the order of its `budget` and `done`."""

    id: str
    state: str
    """`active`, `done` or `expired`."""
    used: list[int | float]
    progress: list[int]
    charter: Charter


class LastSeen(msgspec.Struct, frozen=True):
    """One caller, as `wake agents` shows it. `cut` means that its chain of actors is truncated."""

    agent: str
    identity: str = ""
    subject: str | None = None
    actors: tuple[str, ...] = ()
    cut: bool = False
    last_seen: float | None = None
    halts: tuple[str, ...] = ()
    via: str = "gateway"
    """`gateway`, `sdk` for an agent that an SDK process polls for, or `listed` for one never seen."""
    expired: float | None = None
    """When its credential ended, if that is why its last call was refused."""
    token: str | None = None
    """The id of the token that it last used."""


class OriginReport(msgspec.Struct, frozen=True):
    """One origin that has entered an agent, and when it expires."""

    agent: str
    origin: str
    route: str | None
    until: float
    why: str | None = None
    """For `*`, why the agent counts as having every origin."""
