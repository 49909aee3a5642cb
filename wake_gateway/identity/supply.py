"""SVIDs and bundles from outside: the Workload API, or files that something else keeps fresh."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from wake_collector.errors import WakeError
from wake_collector.record.certificates import UNREADABLE
from wake_gateway.config.identity import IdentitySettings
from wake_gateway.identity.certificates import Credential, Roots
from wake_gateway.identity.keys import Key, read_jwks
from wake_gateway.identity.local import trust_domain_of

POLL_SECONDS = 0.5


class Supply(msgspec.Struct, frozen=True):
    credentials: tuple[Credential, ...]
    roots: Roots
    jwt_keys: Mapping[str, tuple[Key, ...]] = {}

    def choose(self, wanted: Collection[str]) -> Credential:
        """Processes of one user get all of that user's SVIDs, the default one first."""
        return next((each for each in self.credentials if each.spiffe_id in wanted), self.credentials[0])


def fetch_supply(settings: IdentitySettings) -> Supply:
    if settings.workload_api is None:
        return _parse_files(settings, _read_files(settings))
    from wake_gateway.identity import workload

    return workload.fetch(settings.workload_api)


async def follow_files(settings: IdentitySettings) -> AsyncGenerator[Supply | WakeError]:
    """Each new state of the files, or what is wrong with them."""
    seen, failed = None, True
    while True:
        try:
            contents = await asyncio.to_thread(_read_files, settings)
            if failed or contents != seen:
                supply = await asyncio.to_thread(_parse_files, settings, contents)
                seen, failed = contents, False
                yield supply
        except WakeError as error:
            # The files are not replaced all at once, so one bad reading is no news.
            if failed:
                yield error
            failed = True
        await asyncio.sleep(POLL_SECONDS)


def read_setting(key: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise WakeError(f"{key}: can't read {path}: {error.strerror}") from None


def _read_files(settings: IdentitySettings) -> dict[str, bytes]:
    paths = {key: getattr(settings, key) for key in ("svid", "key", "bundle", "jwt_bundle")}
    return {key: read_setting(f"identity.{key}", path) for key, path in paths.items() if path}


def _parse_files(settings: IdentitySettings, contents: Mapping[str, bytes]) -> Supply:
    def parse[T](key: str, what: str, parser: Callable[[bytes], T]) -> T:
        try:
            return parser(contents[key])
        except (TypeError, *UNREADABLE):
            raise WakeError(f"identity.{key}: {getattr(settings, key)} does not hold {what}") from None

    chain = parse("svid", "PEM certificates", x509.load_pem_x509_certificates)
    key = parse("key", "a PEM key with no password", lambda pem: load_pem_private_key(pem, None))
    roots = parse("bundle", "PEM certificates", x509.load_pem_x509_certificates)
    try:
        credential = Credential.of(key, chain)
    except UNREADABLE as error:
        raise WakeError(f"identity.svid and identity.key: {error}") from None
    domain = trust_domain_of(credential.spiffe_id)
    jwt_keys = {domain: parse("jwt_bundle", "a JWKS", read_jwks)} if settings.jwt_bundle else {}
    return Supply((credential,), {domain: tuple(roots)}, jwt_keys)
