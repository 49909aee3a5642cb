"""What a soak saw from outside Wake. Times are nanoseconds on the wall clock, which the kernel stamps packets with."""

from msgspec import Struct

REPLICAS = 3
TARGET = "target"
"""The agent that is halted and lifted over and over."""
ROGUE = "rogue"
"""The agent that is halted once, for the whole run."""
SPENDER = "spender"
BUDGETS = 100


class Call(Struct, array_like=True, gc=False):
    """Its place in the list of calls is its number, which it carries in its body and as its trace id."""

    route: str
    tool: str
    under: str
    """The name that a halt would cover it by: its caller's outermost, or its receiver's."""
    streams: bool
    replica: int = -1
    sent_ns: int = 0
    arrivals: list[int] = []
    """Each time that the upstream received it."""
    content_ns: int = 0
    """When the last of the upstream's content reached the caller."""
    refused: bool = False


class Halt(Struct):
    """It stood at least from `confirmed_ns` until `lift_asked_ns`."""

    id: str
    agent: str
    replica: int
    asked_ns: int
    confirmed_ns: int
    cut: int
    lift_asked_ns: int = 1 << 63
    lifted_at: int | None = None
    """The replica that confirmed the lift."""


class Fault(Struct):
    name: str
    start_ns: int
    end_ns: int
    harms_replicas: bool
    fills_spool_of: int | None
    sign: str | None
    """What showed that it took effect."""


class Sample(Struct, array_like=True):
    at_ns: int
    memory: int
    files: int


class Evidence(Struct):
    wanted_calls: int
    budget: int
    full_disk: str
    start_ns: int = 0
    end_ns: int = 0
    gateway_starts: int = 0
    calls: list[Call] = []
    halts: list[Halt] = []
    faults: list[Fault] = []
    samples: dict[str, list[Sample]] = {}
    troubles: list[str] = []
    """Tracebacks, and processes that ended when they shouldn't have."""
