"""From a proven SVID, a proven token or both, to the caller and the names that its calls are under."""

from collections.abc import Iterable

import msgspec

from wake.coverage import names_under_any
from wake_gateway.identity.caller import Caller, Unidentified
from wake_gateway.identity.local import trust_domain_of
from wake_gateway.identity.names import Directory
from wake_gateway.identity.tokens import Claims, attributes_of, delegation_of, identifier

UNKNOWN = "unknown"


class ProvenToken(msgspec.Struct, frozen=True):
    claims: Claims
    issuer: str
    bound_to_certificate: bool
    headers: frozenset[bytes]


def svid_caller(directory: Directory, spiffe_id: str) -> Caller:
    name = directory.name(spiffe_id, f"spiffe://{trust_domain_of(spiffe_id)}")
    admitted = directory.is_open or directory.listed(name) is not None
    return Caller(name=name, identity=spiffe_id, under=names_under_any([name, spiffe_id]), admitted=admitted)


def token_caller(directory: Directory, token: ProvenToken, svid: Caller | None) -> Caller:
    delegation = delegation_of(token.claims)
    subject, actors, holder = delegation.subject, delegation.actors, delegation.holder
    kept = [*actors, *filter(None, [subject])]
    names = {identity: directory.name(identity, token.issuer) for identity in (*kept, *delegation.beyond)}
    if not kept and svid is None:
        raise Unidentified("nameless", "the token names nobody: it needs a sub of 1 to 1,024 bytes")

    def under(identities: Iterable[str]) -> frozenset[str]:
        return names_under_any(name for identity in identities for name in (identity, names[identity]))

    if svid:
        name, identity, own = svid.name, svid.identity, svid.under
        is_its_own = token.bound_to_certificate or (holder is not None and name in under([holder]))
        # Someone else's token can only narrow what an SVID may do.
        unearned = frozenset() if is_its_own else under(kept) - own
    else:
        name, identity = (UNKNOWN, UNKNOWN) if holder is None else (names[holder], holder)
        own, is_its_own = names_under_any([name]), True
        unearned = own - under(kept)

    listed = {each for each in kept if directory.listed(names[each])}
    agents = own | under(each for each in kept if each in actors or each in listed or not delegation.delegated)
    return Caller(
        name=name,
        identity=identity,
        under=own | under(kept),
        perhaps_users=under(kept) - agents,
        unearned=unearned,
        actors=tuple(names[actor] for actor in actors),
        subject=subject and names[subject],
        token_id=identifier(token.claims.jti),
        cut=delegation.cut,
        admitted=directory.is_open or bool(svid and svid.admitted) or bool(is_its_own and listed),
        credential_headers=token.headers,
        attributes=attributes_of(token.claims, delegation),
    )
