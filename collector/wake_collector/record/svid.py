"""The X.509-SVID that the gateway signs with."""

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec


class Svid(msgspec.Struct, frozen=True):
    """`chain` is the leaf, then any intermediates. The key is P-256."""

    spiffe_id: str
    key: ec.EllipticCurvePrivateKey
    chain: tuple[x509.Certificate, ...]
