"""Each agent's share of the gateway: its rate of calls, its open calls and its memory. Sub-agents use their agent's."""

import asyncio
from functools import lru_cache
from time import monotonic

from wake.schema.names import outermost
from wake_gateway.config.gateway import GatewaySettings
from wake_gateway.protocols.http import Problem, Refused

MAX_CONNECTIONS = 10_000
BURST_SECONDS, LONE_BURST_SECONDS = 1, 10
"""An agent may make this many seconds' worth of calls at once: more while no other agent is calling."""
CONTENDED_SECONDS = 1
HEAVY_SHARE = 0.25
"""While others are calling, the calls that an agent makes past this share of its rate start one at a time."""
PROMPT_REFUSALS_PER_SECOND, PROMPT_REFUSALS_BURST = 100, 200
MAX_REFUSAL_DELAY_SECONDS = 1
"""A refusal that comes at once would only make a tight loop spin faster, so those past the rate above wait."""
LOGGED_REFUSALS_PER_SECOND, LOGGED_REFUSALS_BURST = 10, 1000
"""Past this, an agent's refusals are counted in the log, and not logged one by one."""
UNCOUNTED_BYTES = 8 << 10
"""Whatever holds less is bounded well enough by the number of connections."""
IDLE_SECONDS = 120
"""After this long, every allowance of an idle agent is full again, so its share can be forgotten."""

agent_of = lru_cache(1 << 15)(outermost)


class TokenBucket:
    """A token bucket, kept as the time at which it will be full again."""

    __slots__ = ("_full_at",)

    def __init__(self) -> None:
        self._full_at = 0.0

    def take(self, per_second: float, burst: float, patience: float = 0) -> float:
        """How long until there is a token. It is taken if that is no longer than `patience`."""
        now = monotonic()
        self._full_at = min(max(self._full_at, now), now + burst / per_second + patience)
        full_at = self._full_at + 1 / per_second
        wait = max(0.0, full_at - now - burst / per_second)
        if wait <= patience:
            self._full_at = full_at
        return wait


class Share:
    """What one agent uses now."""

    __slots__ = (
        "_logged",
        "_prompt",
        "agent",
        "bytes",
        "calls",
        "inflating",
        "light_calls",
        "must_queue",
        "open",
        "outgrown",
        "queue",
        "resting_until",
        "used",
    )

    def __init__(self, agent: str) -> None:
        self.agent = agent
        self.open = self.bytes = 0
        self.used = self.resting_until = 0.0
        self.light_calls, self.must_queue = TokenBucket(), False
        self.calls, self._prompt, self._logged = TokenBucket(), TokenBucket(), TokenBucket()
        self.inflating, self.queue = asyncio.Lock(), asyncio.Lock()
        self.outgrown: tuple[int, float] = (0, 0.0)
        """The room that a body lately outgrew as it was decompressed, and until when not to try in as little."""

    def refusal_delay(self) -> float:
        wait = self._prompt.take(PROMPT_REFUSALS_PER_SECOND, PROMPT_REFUSALS_BURST, MAX_REFUSAL_DELAY_SECONDS)
        return min(wait, MAX_REFUSAL_DELAY_SECONDS)

    async def take_turn(self) -> None:
        """Another agent's call then waits behind one of this one's calls, and not behind all that are ready."""
        async with self.queue:
            await asyncio.sleep(0)

    def may_log_refusal(self) -> bool:
        return not self._logged.take(LOGGED_REFUSALS_PER_SECOND, LOGGED_REFUSALS_BURST)


class Shares:
    """Every agent's `Share`. No agent may hold more than is still free, so some is always left for the others."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.settings = settings
        self.max_connections = MAX_CONNECTIONS
        self.unidentified = Share("")
        self.open = self.bytes = 0
        self._shares: dict[str, Share] = {}
        # The last two agents whose calls were let in.
        self._latest = self._previous = self.unidentified

    def of(self, name: str) -> Share:
        agent = agent_of(name)
        share = self._shares.get(agent) or self._shares.setdefault(agent, Share(agent))
        share.used = monotonic()
        return share

    def open_call(self, share: Share) -> Problem | None:
        """Counts a call until `close_call`, or says why there is no room for it."""
        rate = self.settings.agent_calls_per_second
        if share.open >= min(self.settings.agent_open_calls, self.max_connections - self.open):
            return _too_many(share, f"has {share.open:,} calls open, which is its limit (gateway.agent_open_calls)")
        is_contended = self.is_contended(share)
        share.must_queue = is_contended and share.light_calls.take(rate * HEAVY_SHARE, rate * HEAVY_SHARE) > 0
        if share.calls.take(rate, rate * (BURST_SECONDS if is_contended else LONE_BURST_SECONDS)):
            return _too_many(share, f"makes more than {rate:,} calls a second (gateway.agent_calls_per_second)")
        if share is not self._latest:
            self._latest, self._previous = share, self._latest
        share.open += 1
        self.open += 1
        return None

    def is_contended(self, share: Share) -> bool:
        """Whether another agent has called just now."""
        other = self._previous if share is self._latest else self._latest
        return other is not self.unidentified and monotonic() - other.used < CONTENDED_SECONDS

    def close_call(self, share: Share) -> None:
        share.open -= 1
        self.open -= 1

    def room_for(self, share: Share) -> int:
        """How many more bytes the agent may hold."""
        return max(0, (self.settings.max_buffer_bytes - self.bytes - share.bytes) // 2)

    def room_to_inflate(self, share: Share) -> int:
        """Finding that a compressed body doesn't fit is costly, so it is found out once a second at most."""
        room, (outgrown, until) = self.room_for(share), share.outgrown
        return 0 if room <= outgrown and monotonic() < until else room

    def note_outgrown(self, share: Share, room: int) -> None:
        if room:
            share.outgrown = (room + (1 << 20), monotonic() + 1)

    def forget_idle(self, now: float) -> None:
        self._shares = {
            agent: share
            for agent, share in self._shares.items()
            if share.open or share.bytes or now - share.used < IDLE_SECONDS
        }


class Reservation:
    """What one exchange or connection holds of its agent's memory."""

    __slots__ = ("_held", "share", "shares")

    def __init__(self, shares: Shares) -> None:
        self.shares, self.share = shares, shares.unidentified
        self._held = 0

    @property
    def is_scarce(self) -> bool:
        """Whether the agent has nearly used its share."""
        return self.shares.room_for(self.share) < self.shares.settings.max_buffer_bytes // 16

    def resize(self, size: int) -> None:
        """Raises NoRoom, and then holds what it held before."""
        if (size := size if size > UNCOUNTED_BYTES else 0) == self._held:
            return
        if (more := size - self._held) > 0 and more > self.shares.room_for(self.share):
            raise NoRoom(self.share)
        self.share.bytes += more
        self.shares.bytes += more
        self._held = size


class NoRoom(Refused):
    """The agent's calls already hold its share of the memory for bodies."""

    def __init__(self, share: Share) -> None:
        why = f"the calls of {share.agent} already hold its share of the gateway's memory (gateway.max_buffer_bytes)"
        super().__init__(503, f"Wake refused this call: {why}. Let others finish, and try again.", "overloaded")
        self.after_sending = Problem(503, f"Wake can't pass this reply on: {why}. The call did reach its upstream.")


def _too_many(share: Share, why: str) -> Problem:
    return Problem(429, f"Wake refused this call: {share.agent} {why}. Slow down, and try again.", ("rate-limited",))
