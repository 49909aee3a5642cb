"""Takes Wake's tokens out of a request's head. An upstream that got one could call Wake as that agent."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from wake_gateway.identity.caller import Caller
from wake_gateway.protocols.http import Head, Unreadable, index, without

SHORTEST_SIGNATURE = 43
MAX_TOKENS_READ = 16
_JWT = re.compile(rb"(?<![A-Za-z0-9_-])eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+")
_BASIC = re.compile(rb"basic +([A-Za-z0-9+/]+=*)", re.IGNORECASE)


def without_tokens(head: Head, caller: Caller, is_for_wake: Callable[[bytes], bool]) -> Head:
    """Drops each header and query parameter that holds the caller's token, or any other that is addressed to Wake."""

    def holds_token(text: bytes) -> bool:
        if len(text) < SHORTEST_SIGNATURE:
            return False
        if b"%" in text:
            text = unquote_to_bytes(text)
        if b"asic " in text or b"ASIC " in text:
            text += b" ".join(map(_base64_decoded, _BASIC.findall(text)))
        if caller.secret and caller.secret in text:
            return True
        tokens = _JWT.findall(text) if b"eyJ" in text else ()
        return len(tokens) > MAX_TOKENS_READ or any(map(is_for_wake, tokens))

    fields, target = without(head.fields, caller.credential_headers), head.target
    if holds_token(b"\n".join(map(b" ".join, fields))):
        fields = [field for field in fields if not holds_token(b" ".join(field))]
    if holds_token(target.encode("latin-1")):
        path, _, query = target.partition("?")
        if holds_token(path.encode("latin-1")):
            raise Unreadable("its path holds a Wake token, which no upstream may see. Send that in a header")
        kept = [pair for pair in query.split("&") if not holds_token(pair.encode("latin-1"))]
        target = f"{path}?{'&'.join(kept)}" if kept else path
    return Head(head.method, target, fields, index(fields))


def _base64_decoded(text: bytes) -> bytes:
    with suppress(ValueError):
        return b" " + base64.b64decode(text)
    return b""
