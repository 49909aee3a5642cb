"""Bounds a long context's tokens by what its provider counted in an earlier turn of the same conversation.

A bound of one token for each byte is about four times too high, and would leave much of a limit unused.
"""

import re
from hashlib import sha256

import msgspec

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.spend.demands import most_input
from wake_gateway.protocols.contexts import ModelContext

MAX_KNOWN_TURNS = 20_000
MAX_NEW_MESSAGES = 31
MARGIN_TOKENS = 100
"""A provider's template may differ a little between two calls, as when it holds the date."""

_DIGEST_BYTES = 16
_CACHE_MARK = re.compile(rb'"cache_control": ?\{"type": ?"ephemeral"(?:, ?"ttl": ?"\w\w")?\}')
_MAY_DEFER = re.compile(rb"defer|\\u00[4-7]")

type Turn = bytes
"""Stands for one request's exact context, on one route, from one agent."""
type KnownInputs = BoundedDict[Turn, int]
"""The input tokens that providers reported for recent requests."""


class Conversation:
    """A request as the latest `turn` of a conversation. Only requests with the same `scope` count as earlier turns."""

    def __init__(self, scope: str, context: ModelContext) -> None:
        self._context = context if context.count else ModelContext(context.body, context.members).divide()
        digests, self._marked_bytes = _history_digests(self._context)
        rest = sha256(scope.encode(errors="surrogatepass") + _digest_of_rest(self._context)).digest()[:_DIGEST_BYTES]
        self._turns = [rest + digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)]
        self.turn = self._turns[0]

    def most_input(self, known: KnownInputs) -> int | None:
        """None unless it only adds messages to a known turn."""
        context = self._context
        for added, turn in enumerate(self._turns):
            if (tokens := known.get(turn)) is not None:
                new = b"".join(context.message(place) for place in range(context.count - added, context.count))
                return tokens + most_input(new) + self._marked_bytes + _deferred_bytes(context) + MARGIN_TOKENS
        return None


def digest_of(context: ModelContext) -> bytes:
    """Of a divided context, without the cache's marks. Of a long conversation, only the new messages are hashed."""
    return _history_digests(context)[0][:_DIGEST_BYTES] + _digest_of_rest(context)


def _history_digests(context: ModelContext) -> tuple[bytes, int]:
    """Digests of the history, less none, one and more of its last messages, and the bytes that they leave out.

    Those are the cache's marks, which clients move on each turn.
    """

    def add(state: tuple[bytes, int], place: int) -> tuple[bytes, int]:
        digests, left_out = state
        text = message = bytes(context.message(place))
        if b'"cache_control"' in message:
            text = b"".join([piece.removesuffix(b" ").removesuffix(b",") for piece in _CACHE_MARK.split(message)])
        digest = sha256(digests[:_DIGEST_BYTES] + text).digest()[:_DIGEST_BYTES]
        return digest + digests[: MAX_NEW_MESSAGES * _DIGEST_BYTES], left_out + len(message) - len(text)

    return context.fold("digests", None, (bytes(_DIGEST_BYTES), 0), add)


def _digest_of_rest(context: ModelContext) -> bytes:
    """Of every member but the history."""
    standing, history = context.standing, context.history_key
    digest = context.remember("digest", standing, lambda: sha256(msgspec.msgpack.encode(standing)).digest())
    others = {key: text for key, text in context.members.items() if key != history and key not in standing}
    return sha256(digest + msgspec.json.encode(others)).digest()


def _deferred_bytes(context: ModelContext) -> int:
    """A new message may load a tool whose definition the provider had not counted. Its key could be escaped."""
    tools = context.standing.get("tools", b"")
    return context.remember("deferred", tools, lambda: len(tools) if _MAY_DEFER.search(tools) else 0)
