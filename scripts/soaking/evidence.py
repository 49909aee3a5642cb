"""What a soak saw from outside Wake. Times are nanoseconds on the wall clock, which the kernel stamps packets with."""

from typing import NamedTuple

from msgspec import Struct

REPLICAS = 3
TARGET = "target"
"""The agent that is halted and lifted over and over."""
ROGUE = "rogue"
"""The agent that is halted once, for the whole run."""
SPENDER = "spender"
BUDGETS = 100
ASKER = "asker"
"""The agent whose calls need a person's approval."""
FORGOTTEN = "forgotten"
"""The agent whose payloads are erased."""
HOSTED = "hosted"
"""The agent that calls the stdio route. It is halted less often than the target, so that its servers get to start."""
PAYER = "payer"
"""The agent that pays accounts from a directory, which vouches for them, and from a page, which doesn't."""
DIRECTORY, PAGE = "list_suppliers", "fetch_page"
INPUT_TOKENS, OUTPUT_TOKENS = 80, 20
LIMIT_SECONDS = 5
LIMITS = {"call-limited": ("calls", 10, 1), "token-limited": ("tokens", 1500, INPUT_TOKENS + OUTPUT_TOKENS)}
"""For each such agent: its limit's unit, what that allows in a period, and what one of its calls uses."""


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
    refused: str = ""
    """The cause, if it was."""
    refused_ns: int = 0
    caller: str = ""
    ticket: int = -1
    """Asked calls with the same ticket have the same arguments, and so race for one approval."""
    source: int = -1
    """Of a transfer: the number of the call whose result gave its account."""


class Halt(Struct):
    """It stood at least from `confirmed_ns` until `lift_asked_ns`."""

    id: str
    agents: list[str]
    replica: int
    asked_ns: int
    confirmed_ns: int
    cut: int
    lift_asked_ns: int = 1 << 63
    lifted_at: int | None = None
    """The replica that confirmed the lift."""


class Answer(Struct):
    """An operator's, to the request `id`. It may have taken effect even if it was never confirmed."""

    id: str
    ticket: int
    action: str
    replica: int
    asked_ns: int
    confirmed_ns: int = 0


class Erasure(Struct):
    """The log's size before and after `wake erase`, and the calls whose text the index then held."""

    size_before: int
    size_after: int
    in_index: set[int]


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
    answers: list[Answer] = []
    erasure: Erasure | None = None
    orphaned_servers: int = 0
    """The processes that gateways had under them when they were killed."""
    surviving_servers: int = 0
    faults: list[Fault] = []
    samples: dict[str, list[Sample]] = {}
    troubles: list[str] = []
    """Tracebacks, and processes that ended when they shouldn't have."""


class Check(NamedTuple):
    """What the judge made of it."""

    name: str
    met: bool
    found: str
