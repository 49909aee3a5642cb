"""Bounds a long context's tokens by what its provider counted in an earlier turn of the same conversation.

A bound of one token for each byte is about four times too high, and would leave much of a limit unused.
"""

import re
from hashlib import sha256

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.spend.demands import most_input
from wake_gateway.protocols.contexts import ModelContext

MAX_KNOWN_TURNS = 20_000
MAX_NEW_MESSAGES = 31
MARGIN_TOKENS = 100
"""A provider's template may differ a little between two calls, as when it holds the date."""

_DIGEST_BYTES = 16
_CACHE_MARK = re.compile(rb'"cache_control": ?\{"type": ?"ephemeral"(?:, ?"ttl": ?"\w\w")?\}')

type Turn = bytes
"""Stands for one request's exact context, on one route, from one agent."""
type KnownInputs = BoundedDict[Turn, int]
"""The input tokens that providers reported for recent requests."""


class Conversation:
    """A request as the latest `turn` of a conversation. Only requests with the same `scope` count as earlier turns."""

    def __init__(self, scope: str, context: ModelContext) -> None:
        self._context = context if context.count else ModelContext(context.body, context.members).divide()
        histories, self._marked_bytes = history_digests(self._context)
        rest = sha256(scope.encode(errors="surrogatepass") + digest_of_rest(self._context)).digest()[:_DIGEST_BYTES]
        self._turns = [rest + history for history in histories]
        self.turn = self._turns[0]

    def most_input(self, known: KnownInputs) -> int | None:
        """None unless it only adds messages to a known turn."""
        context = self._context
        for added, turn in enumerate(self._turns):
            if (tokens := known.get(turn)) is not None:
                new = b"".join(context.message(place) for place in range(context.count - added, context.count))
                return tokens + most_input(new) + self._marked_bytes + _deferred_bytes(context) + MARGIN_TOKENS
        return None


def history_digests(context: ModelContext) -> tuple[list[bytes], int]:
    """Digests of the history, less none, one and more of its last messages, and the bytes that they leave out.

    Those are the cache's marks, which clients move on each turn.
    """

    def add(state: tuple[bytes, int], place: int) -> tuple[bytes, int]:
        digests, left_out = state
        message = bytes(context.message(place))
        pieces = _CACHE_MARK.split(message) if b'"cache_control"' in message else [message]
        text = b"".join([piece.removesuffix(b" ").removesuffix(b",") for piece in pieces])
        digest = sha256(digests[:_DIGEST_BYTES] + text).digest()[:_DIGEST_BYTES]
        return digest + digests[: MAX_NEW_MESSAGES * _DIGEST_BYTES], left_out + len(message) - len(text)

    digests, left_out = context.fold("digests", None, (bytes(_DIGEST_BYTES), 0), add)
    return [digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)], left_out


def digest_of_rest(context: ModelContext) -> bytes:
    """Of every member but the history."""
    digest = sha256()
    for key, text in context.members.items():
        if key != context.history_key:
            digest.update(f"{key!a} {len(text)} ".encode())
            digest.update(text)
    return digest.digest()


def _deferred_bytes(context: ModelContext) -> int:
    """A new message may load a tool whose definition the provider had not counted. Its key could be escaped."""
    tools = bytes(context.members.get("tools", b""))
    return len(tools) if b"defer" in tools or re.search(rb"\\u00[4-7]", tools) else 0
