"""X.509-SVIDs: holding one's own, and judging another's."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Self

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509 import verification
from cryptography.x509.oid import ExtendedKeyUsageOID

from wake_collector.record.certificates import MAX_CHAIN_CERTIFICATES, UNREADABLE
from wake_gateway.config.identity import SPIFFE_ID
from wake_gateway.identity.caller import Unidentified
from wake_gateway.identity.local import trust_domain_of

MAX_ID_BYTES = 1024

Roots = Mapping[str, tuple[x509.Certificate, ...]]
"""Each trust domain's roots, which vouch for that domain alone."""


class Credential(msgspec.Struct, frozen=True, eq=False):
    """An SVID with its key, of any type that TLS takes."""

    spiffe_id: str
    key: PrivateKeyTypes
    chain: tuple[x509.Certificate, ...]
    pem: bytes
    expires: float

    @classmethod
    def of(cls, key: PrivateKeyTypes, chain: Sequence[x509.Certificate]) -> Self:
        if key.public_key() != chain[0].public_key():
            raise ValueError("the key is not the certificate's")
        if (spiffe_id := spiffe_id_in(chain[0])) is None:
            raise ValueError("the certificate is not an X.509-SVID, which has one URI, a SPIFFE ID")
        return cls(spiffe_id, key, tuple(chain), key_pem(key) + chain_pem(chain), _expiry(chain))

    def chains_to(self, roots: Roots) -> bool:
        """Whether or not it is in date."""
        leaf = self.chain[0]
        at = min(max(datetime.now(UTC), leaf.not_valid_before_utc), leaf.not_valid_after_utc)
        return _path(self.chain, roots.get(trust_domain_of(self.spiffe_id), ()), at) is not None


class Peer(msgspec.Struct, frozen=True):
    spiffe_id: str
    expires: float


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def chain_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def roots_pem(roots: Roots, spiffe_ids: Iterable[str]) -> bytes:
    """The roots that can vouch for these IDs."""
    return b"".join(chain_pem(roots.get(domain, ())) for domain in sorted(set(map(trust_domain_of, spiffe_ids))))


def spiffe_id_in(certificate: x509.Certificate) -> str | None:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (x509.ExtensionNotFound, x509.UnsupportedGeneralNameType):
        return None
    uris = names.get_values_for_type(x509.UniformResourceIdentifier)
    return uris[0] if len(uris) == 1 and len(uris[0]) <= MAX_ID_BYTES and SPIFFE_ID.fullmatch(uris[0]) else None


def read_chain(chain: Sequence[bytes]) -> tuple[list[x509.Certificate], str | None]:
    """The certificates of a chain whose leaf is in date, and the SPIFFE ID that it claims."""
    if not 0 < len(chain) <= MAX_CHAIN_CERTIFICATES:
        raise Unidentified(
            "certificate", f"a chain must hold 1 to {MAX_CHAIN_CERTIFICATES} certificates, not {len(chain)}"
        )
    try:
        certificates = [x509.load_der_x509_certificate(each) for each in chain]
        spiffe_id = spiffe_id_in(certificates[0])
    except UNREADABLE:
        raise Unidentified("certificate", "the certificate can't be read") from None
    if (end := certificates[0].not_valid_after_utc) <= datetime.now(UTC):
        raise Unidentified("expired", f"the certificate expired at {end:%Y-%m-%d %H:%M:%SZ}: connect with a new one")
    return certificates, spiffe_id


def verify_svid(chain: Sequence[bytes], roots: Roots) -> Peer:
    """Who holds this chain, as of now."""
    certificates, spiffe_id = read_chain(chain)
    if spiffe_id is None:
        raise Unidentified("certificate", "the certificate is not an X.509-SVID, which has one URI, a SPIFFE ID")
    trusted = roots.get(trust_domain_of(spiffe_id))
    if not trusted:
        raise Unidentified("certificate", f"the trust domain of {spiffe_id} is not trusted here")
    path = _path(certificates, trusted, datetime.now(UTC))
    if path is None:
        raise Unidentified("certificate", f"the SVID of {spiffe_id} is not valid under its trust bundle")
    return Peer(spiffe_id, _expiry(path))


def _path(
    chain: Sequence[x509.Certificate], roots: Sequence[x509.Certificate], at: datetime
) -> list[x509.Certificate] | None:
    try:
        builder = verification.PolicyBuilder().store(verification.Store(list(roots))).time(at)
        builder = builder.extension_policies(ca_policy=_CA_POLICY, ee_policy=_LEAF_POLICY)
        return builder.build_client_verifier().verify(chain[0], list(chain[1:])).chain
    except (verification.VerificationError, *UNREADABLE):
        return None


def _expiry(chain: Iterable[x509.Certificate]) -> float:
    return min(each.not_valid_after_utc for each in chain).timestamp()


def _leaf_policy() -> verification.ExtensionPolicy:
    def is_no_ca(_: object, __: object, constraints: x509.BasicConstraints | None) -> None:
        if constraints and constraints.ca:
            raise ValueError("a CA is not a workload")

    def only_signs(_: object, __: object, usage: x509.KeyUsage | None) -> None:
        if usage and (usage.key_cert_sign or usage.crl_sign or not usage.digital_signature):
            raise ValueError("not the key usage of an SVID")

    def suits(_: object, __: object, purposes: x509.ExtendedKeyUsage | None) -> None:
        if purposes is not None and ExtendedKeyUsageOID.CLIENT_AUTH not in purposes:
            raise ValueError("not meant for a client")

    return (
        verification.ExtensionPolicy.permit_all()
        .require_present(x509.SubjectAlternativeName, _EITHER, None)
        .may_be_present(x509.BasicConstraints, _EITHER, is_no_ca)
        .may_be_present(x509.KeyUsage, _EITHER, only_signs)
        .may_be_present(x509.ExtendedKeyUsage, _EITHER, suits)
    )


_EITHER = verification.Criticality.AGNOSTIC
_CA_POLICY = verification.ExtensionPolicy.webpki_defaults_ca()
_LEAF_POLICY = _leaf_policy()
