"""Finds Wake's token among a request's headers, beside credentials that are meant for the upstream."""

import base64
from collections.abc import Mapping, Set

import msgspec

from wake_gateway.identity.caller import Unidentified
from wake_gateway.identity.tokens import Claims, Jwt, audiences_of, is_jwt, read_jwt

PROXY_AUTHORIZATION = b"proxy-authorization"
AUTHORIZATION = b"authorization"
API_KEY = b"x-api-key"


class Found(msgspec.Struct, frozen=True):
    token: Jwt[Claims] | None
    headers: frozenset[bytes]
    """Every header that holds a token for Wake. Clients send the same one in several."""
    otherwise: Unidentified
    """What to tell a caller that turns out to have no credential at all."""


def find_token(headers: Mapping[bytes, bytes], audiences: Set[str]) -> Found:
    """The first token that is addressed to Wake, as all that is in Proxy-Authorization is."""
    tokens: dict[bytes, Jwt[Claims]] = {}
    passed_over: list[Unidentified] = []
    for name in (PROXY_AUTHORIZATION, AUTHORIZATION, API_KEY):
        if not (value := headers.get(name)):
            continue
        # A repeated header could carry a token upstream behind another credential.
        texts = [_credential(each) for each in value.split(b",", 8)]
        if len(texts) > 1 and any(map(is_jwt, texts)):
            raise Unidentified("malformed", f"{name.decode()} holds more than one credential: send one")
        try:
            token = read_jwt(texts[0], Claims)
        except Unidentified as error:
            refusal = Unidentified(error.reason, f"{name.decode()}: {error}")
            if name == PROXY_AUTHORIZATION or (error.reason == "too-large" and is_jwt(texts[0]) and not tokens):
                raise refusal from None
            passed_over.append(refusal)
            continue
        if name == PROXY_AUTHORIZATION or not audiences.isdisjoint(audiences_of(token.claims)):
            tokens[name] = token
        else:
            passed_over.append(wrong_audience(audiences))
    missing = Unidentified("missing", "no credential: send a token as `Authorization: Bearer`, or an X.509-SVID")
    return Found(next(iter(tokens.values()), None), frozenset(tokens), next(iter(passed_over), missing))


def wrong_audience(audiences: Set[str]) -> Unidentified:
    return Unidentified(
        "audience", f"the token is for another audience: its aud must be {' or '.join(sorted(audiences))}"
    )


def _credential(value: bytes) -> bytes:
    scheme, _, credential = value.strip().rpartition(b" ")
    if scheme.strip().lower() != b"basic":
        return credential
    try:
        return base64.b64decode(credential).partition(b":")[2]
    except ValueError:
        return b""
