"""What `wake status` shows of stdio servers. The command line imports this, so it stays light."""

import msgspec


class ServerStatus(msgspec.Struct, frozen=True):
    """One agent's processes on one stdio route."""

    route: str
    agent: str
    state: str
    """`starting`, `running`, `unresponsive`, `failed` or `stopped`."""
    processes: int = 0
    restarts: int = 0
    last_error: str | None = None
