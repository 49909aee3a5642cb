"""The TLS contexts of the gateway and the collector. Each follows the rotation of what it presents and trusts."""

import contextlib
import ssl
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from cryptography import x509

from wake_collector.errors import WakeError
from wake_collector.record.chains import UNREADABLE
from wake_gateway.identity.local import OWNER_SERVER_NAME
from wake_gateway.identity.svids.certificates import Roots, chain_pem, roots_pem
from wake_gateway.identity.svids.keyring import Keyring
from wake_gateway.identity.svids.sources import read_setting
from wake_gateway.identity.svids.tls import (
    RotatingContext,
    client_context,
    expect_spiffe_id,
    ignore_dates,
    server_context,
)

MAX_CONTEXTS = 256


class CertificateFiles:
    """A configured certificate and its key, read again when either changes."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._certificate, self._key = certificate, key
        self._stamp: object = None
        self._pem = self._read()

    def pem(self) -> bytes:
        # Halfway through a renewal the pair doesn't match, so the old pair stays in use.
        with contextlib.suppress(OSError, WakeError):
            stats = (self._certificate.stat(), self._key.stat())
            stamp = [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]
            if stamp != self._stamp:
                self._stamp = stamp
                self._pem = self._read()
        return self._pem

    def _read(self) -> bytes:
        pem = b"\n".join([read_setting("key", self._key), chain_pem(read_roots("certificate", self._certificate))])
        try:
            client_context(pem, b"")
        except OSError:
            raise WakeError(f"key: {self._key} is not the PEM key of {self._certificate}, or has a password") from None
        return pem


def read_roots(key: str, path: Path) -> tuple[x509.Certificate, ...]:
    try:
        return tuple(x509.load_pem_x509_certificates(read_setting(key, path)))
    except UNREADABLE:
        raise WakeError(f"{key}: {path} does not hold PEM certificates") from None


def by_host_name(roots: tuple[x509.Certificate, ...] | None) -> ssl.SSLContext:
    """Checks a server against these roots, else the system's, and presents nothing."""
    return _system_context() if roots is None else _client(b"", chain_pem(roots), ())


def listener(keyring: Keyring, pem: Callable[[], bytes], more_roots: Callable[[], bytes]) -> ssl.SSLContext:
    def build() -> ssl.SSLContext:
        return server_context(pem(), _all_roots_pem(keyring.roots) + more_roots(), ssl.CERT_OPTIONAL)

    return RotatingContext(ssl.PROTOCOL_TLS_SERVER, _cached(build, lambda: (pem(), keyring.roots, more_roots())))


def control(keyring: Keyring) -> ssl.SSLContext:
    """Starts each handshake with the local SVID and roots, so that nothing from SPIRE can lock the owner out."""

    def switch_unless_owner(connection: ssl.SSLObject, server_name: str | None, _: object) -> None:
        if server_name != OWNER_SERVER_NAME:
            connection.context = for_others()

    def build(pem: bytes, roots: Roots) -> ssl.SSLContext:
        context = server_context(pem, _all_roots_pem({**roots, **keyring.local_roots}), ssl.CERT_REQUIRED)
        context.sni_callback = switch_unless_owner
        # `Identity.operator` checks the dates, for each request.
        return ignore_dates(context)

    for_others = _cached(lambda: build(keyring.own().pem, keyring.roots), lambda: (keyring.own(), keyring.roots))
    return RotatingContext(ssl.PROTOCOL_TLS_SERVER, _cached(lambda: build(keyring.local().pem, {}), keyring.local))


def by_spiffe_id(
    keyring: Keyring, ids: Callable[[], tuple[str, ...]], roots: Callable[[], Roots], presents: bool = True
) -> ssl.SSLContext:
    """Presents the SVID, and checks that the server has one of these IDs."""
    return RotatingContext(
        ssl.PROTOCOL_TLS_CLIENT,
        lambda: _client(keyring.own().pem if presents else b"", roots_pem(roots(), ids()), ids()),
    )


def presenting(keyring: Keyring, roots: Callable[[], bytes], *, by_name: bool, presents: bool = True) -> ssl.SSLContext:
    """Presents the SVID to a server that has an ordinary certificate."""

    def build() -> ssl.SSLContext:
        context = client_context(keyring.own().pem if presents else b"", roots())
        context.check_hostname = by_name
        return context

    return RotatingContext(ssl.PROTOCOL_TLS_CLIENT, _cached(build, lambda: (keyring.own(), roots())))


@lru_cache(MAX_CONTEXTS)
def _client(pem: bytes, roots: bytes, spiffe_ids: tuple[str, ...]) -> ssl.SSLContext:
    context = client_context(pem, roots)
    return expect_spiffe_id(context, spiffe_ids) if spiffe_ids else context


@cache
def _system_context() -> ssl.SSLContext:
    context = client_context(b"", b"")
    context.load_default_certs()
    return context


def _cached(build: Callable[[], ssl.SSLContext], inputs: Callable[[], object]) -> Callable[[], ssl.SSLContext]:
    """Wraps `build`, so that it runs again only when `inputs` returns something new."""
    built: tuple[object, ssl.SSLContext] | None = None

    def current() -> ssl.SSLContext:
        nonlocal built
        now = inputs()
        if built is None or built[0] != now:
            built = (now, build())
        return built[1]

    return current


def _all_roots_pem(roots: Roots) -> bytes:
    return b"".join(map(chain_pem, roots.values()))
