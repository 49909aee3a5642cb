"""Builds a Caller, with all the names that its calls are under, from a verified SVID, a verified token or both."""

from collections.abc import Iterable

import msgspec

from wake.schema.names import lineage, lineage_of_any, names_under_any, outermost
from wake_gateway.config.patterns import check_scope
from wake_gateway.identity.caller import Caller, Unidentified
from wake_gateway.identity.directory import Directory
from wake_gateway.identity.local import trust_domain_of
from wake_gateway.identity.tokens.claims import Claims, Delegation, attributes_of, delegation_of

UNKNOWN = "unknown"


class ProvenToken(msgspec.Struct, frozen=True):
    """A token whose signature and binding have been verified, and the headers that carried it."""

    claims: Claims
    issuer: str
    bound_to_certificate: bool
    headers: frozenset[bytes]


def svid_caller(directory: Directory, spiffe_id: str) -> Caller:
    name = directory.name(spiffe_id, f"spiffe://{trust_domain_of(spiffe_id)}")
    admitted = directory.is_open or directory.listed(name) is not None
    under = names_under_any([name, spiffe_id])
    unrelated = under - lineage_of_any([name, spiffe_id])
    return Caller(
        name=name, identity=spiffe_id, under=under, unearned=unrelated, unrelated=unrelated, admitted=admitted
    )


def token_caller(directory: Directory, token: ProvenToken, svid: Caller | None) -> Caller:
    stated = delegation_of(token.claims)
    names = _vouched_names(directory, stated, token.issuer)
    delegation = _with_listed_client(directory, stated, names)
    subject, actors, holder = delegation.subject, delegation.actors, delegation.holder
    kept = [*actors, *filter(None, [subject])]
    if not kept and svid is None:
        raise Unidentified("nameless", "the token names nobody: it needs a sub of 1 to 1,024 bytes")

    def family(identities: Iterable[str]) -> frozenset[str]:
        return lineage_of_any(name for identity in identities for name in (identity, names[identity]))

    clients = [each for each in delegation.clients if each in names and each not in kept]
    claimed = [directory.claimed_names(each, token.issuer) for each in delegation.clients if each not in names]
    if svid:
        name, identity, own = svid.name, svid.identity, svid.under - svid.unrelated
        is_its_own = token.bound_to_certificate or (holder is not None and name in family([holder]))
    else:
        name, identity = (UNKNOWN, UNKNOWN) if holder is None else (names[holder], holder)
        own, is_its_own = lineage_of_any([name]), True
    require_haltable(name)
    # When a token has an `act` chain, that says who acts. Its client's name can then stop a call, but not allow one.
    earned = family(kept if stated.delegated else [*kept, *clients])
    if svid:
        # Someone else's token can only narrow what an SVID may do.
        earned = own | earned if is_its_own else own

    listed = {each for each in kept if directory.listed(names[each])}
    agents = own | family(each for each in kept if each in actors or each in listed or not delegation.delegated)
    related = own | family([*kept, *clients])
    under = names_under_any(related.union(*claimed))
    return Caller(
        name=name,
        identity=identity,
        under=under,
        perhaps_users=related - agents,
        unearned=under - earned,
        unrelated=under - related,
        clients=(*(names[each] for each in clients), *(each[-1] for each in claimed if each)),
        actors=tuple(names[actor] for actor in actors),
        subject=subject and names[subject],
        token_id=token.claims.id,
        chain_truncated=delegation.chain_truncated,
        admitted=directory.is_open or bool(svid and svid.admitted) or bool(is_its_own and listed),
        credential_headers=token.headers,
        attributes=attributes_of(token.claims, stated),
    )


def require_haltable(name: str) -> None:
    """An agent that a halt can name neither itself nor through its parent would be stopped only by a token's id."""
    try:
        check_scope([outermost(name)], ())
    except ValueError:
        advice = "It may have no * and no invisible character, and may not end in a space, / or #"
        raise Unidentified("nameless", f"no halt could name {name[:140]!a}. {advice}") from None


def _vouched_names(directory: Directory, delegation: Delegation, issuer: str) -> dict[str, str]:
    """Names each identity in a token. An unvouched client is left out, and any other unvouched identity raises."""
    names = {each: name for each in delegation.clients if (name := directory.vouched_name(each, issuer))}
    # Auth0 gives a client that acts for itself the sub "<client>@clients".
    themselves = {f"{client}@clients": name for client, name in names.items()}
    for identity in filter(None, (*delegation.actors, delegation.subject, *delegation.beyond)):
        if identity in themselves:
            names[identity] = directory.vouched_name(identity, issuer) or themselves[identity]
        else:
            names[identity] = directory.name(identity, issuer)
    return names


def _with_listed_client(directory: Directory, delegation: Delegation, names: dict[str, str]) -> Delegation:
    """With no `act`, a client that is a listed agent acts for the `sub`, unless that is the agent or its sub-agent."""
    client = next((each for each in delegation.clients if each in names and directory.listed(names[each])), None)
    subject = delegation.subject
    if delegation.delegated or client is None or (subject and names[client] in lineage(names[subject])):
        return delegation
    return msgspec.structs.replace(delegation, actors=(client,), delegated=True)
