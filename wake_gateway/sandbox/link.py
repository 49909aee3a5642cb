"""What `wake run` and the gateway tell each other.

`wake run` listens on an abstract Unix socket, and gives its name and a ticket to the control API's `attach_sandbox`.
The gateway connects and shows the ticket. `wake run` then passes it the sockets that listen inside the sandbox, with
the final `SandboxSpec`. So the gateway accepts the agent's connections itself, and no process copies their bytes. Each
later packet is one message.
"""

from typing import Literal, NamedTuple

import msgspec

MAX_MESSAGE_BYTES = 64 << 10
MAX_CHANGES = 50
"""The most changes in one report."""
HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 10
"""A sandbox whose gateway says nothing for this long is frozen."""
PLACEHOLDER = "wake-run-adds-the-credential"
"""What the agent's environment holds in place of each key and token."""

REPLACED = "a file that Wake relies on was replaced"
"""The reason for the short freeze in which its guard is put back."""

type State = Literal["starting", "running", "freezing", "frozen", "suspended"]


class Ports(NamedTuple):
    """The loopback ports in a sandbox, in the order in which their sockets are passed."""

    routes: int
    proxy: int
    rules: int
    collector: int


class SandboxSpec(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a command."""

    id: str
    agent: str
    subject: str | None
    token_id: str
    since: float
    command: list[str]
    folder: str
    writable: list[str]
    guarded: list[str] = []
    """What the command can't change, although it lies in `writable`."""
    is_confined: bool
    charter: str | None = None
    """The id of a charter that ends with the run."""


class RouteInfo(msgspec.Struct, frozen=True):
    """A route that the agent may use."""

    name: str
    kind: str
    provider: str | None = None


class Guard(msgspec.Struct, frozen=True):
    """A file or folder that Wake relies on, so that no agent may change it."""

    path: str
    what: str
    is_secret: bool = False
    """Whether agents may not read it either."""
    is_optional: bool = False
    """Whether it does no harm for an agent to create it."""
    is_made: bool = False
    """Whether to make it as an empty folder where it is missing."""
    is_project: bool = False
    """Whether tools that run in it also read the folders above it."""


class Welcome(msgspec.Struct, frozen=True):
    """The answer to `attach_sandbox`. It describes the running gateway, which may differ from wake.toml."""

    routes: list[RouteInfo]
    guards: list[Guard]
    stopped: str | None
    """Why the agent may not run now."""


class Change(msgspec.Struct, frozen=True):
    """Something that happened to a sandbox, which the gateway records as an event."""

    number: int
    event_id: str
    action: Literal["start", "stop", "freeze", "thaw"]
    time_ns: int
    reason: str


class Report(msgspec.Struct, frozen=True):
    """A sandbox's state after it has acted on the order with this `serial`, and the changes not yet recorded."""

    serial: int
    state: State
    problem: str
    changes: list[Change]


class Order(msgspec.Struct, frozen=True, tag=True):
    """Whether the sandbox may run. The gateway repeats it as a heartbeat, and as the answer to each report."""

    serial: int
    freeze: str | None
    """The cause, such as a halt's id."""
    recorded: int
    """The number of the last change that is recorded."""


class Notice(msgspec.Struct, frozen=True, tag=True):
    """A line for the operator."""

    text: str


REPORT = msgspec.json.Decoder(Report)
FROM_GATEWAY: msgspec.json.Decoder[Order | Notice] = msgspec.json.Decoder(Order | Notice)
