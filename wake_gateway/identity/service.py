"""The entry point to this package, for the gateway and the collector."""

import asyncio
import contextlib
import ssl
from collections.abc import Coroutine, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cryptography import x509

from wake_collector.record.svid import Svid
from wake_gateway.config.file import Config
from wake_gateway.config.gateway import RouteSettings
from wake_gateway.config.identity import check_spiffe_id
from wake_gateway.config.toml import ConfigError
from wake_gateway.identity.authenticator import Authenticator
from wake_gateway.identity.caller import Caller, Presented, Unidentified
from wake_gateway.identity.directory import Directory
from wake_gateway.identity.expirations import Expirations
from wake_gateway.identity.local import OWNER_ID, Role, trust_domain_of
from wake_gateway.identity.svids import contexts
from wake_gateway.identity.svids.certificates import Roots, chain_pem, verify_svid
from wake_gateway.identity.svids.keyring import Keyring
from wake_gateway.identity.svids.sources import read_setting
from wake_gateway.identity.tokens.binding import ClaimProof, UsedProofs
from wake_gateway.identity.tokens.headers import why_not_ours
from wake_gateway.identity.tokens.issuers import Issuers
from wake_gateway.identity.tokens.jwks import KeySet
from wake_gateway.identity.tokens.keys import read_jwks

_NEED_RESTART = ("workload_api", "svid", "key", "bundle", "bundle_may_be_federated", "jwt_bundle")


class Identity:
    """Authenticates callers and operators, and provides this process's SVID and TLS contexts."""

    def __init__(
        self,
        config: Config,
        claim_proof: ClaimProof | None = None,
        *,
        role: Role = "gateway",
        expirations: Expirations | None = None,
    ) -> None:
        self._expirations = expirations or Expirations()
        self._claim_proof = claim_proof or UsedProofs().claim
        self._keyring = Keyring(config, role, self._forget_callers)
        self._key_sets: dict[str, KeySet] = {}
        self._following: dict[KeySet, asyncio.Task[None]] = {}
        self._running = False
        self._certificate_files = cache(contexts.CertificateFiles)
        self.reload(config)

    async def start(self) -> None:
        """Succeeds even if SPIRE or an issuer is down, since the brake must work without them. See `problems`."""
        self._running = True
        self._follow_key_sets()
        await self._keyring.start()

    async def stop(self) -> None:
        tasks, self._running = list(self._following.values()), False
        self._follow_key_sets()
        await asyncio.gather(self._keyring.stop(), *tasks, return_exceptions=True)

    def reload(self, config: Config) -> None:
        """Raises, having changed nothing, if the configuration is bad."""
        for key in _NEED_RESTART:
            if getattr(config.identity, key) != getattr(self._keyring.config.identity, key):
                raise ConfigError(f"{config.path}: a change to identity.{key} needs a restart")
        authorities = _read_authorities(config, self._keyring.role)
        key_sets = self._key_sets_for(config, authorities)
        issuers = Issuers(config, self._keyring, key_sets)
        self._authenticator = Authenticator(
            Directory(config), issuers, self._keyring, self._claim_proof, self._expirations
        )
        self._audiences = issuers.audiences
        self._key_sets, self._authorities = key_sets, authorities
        self._client_ca = chain_pem(authorities[config.identity.client_ca]) if config.identity.client_ca else b""
        self._collector_contexts: dict[bool, ssl.SSLContext] = {}
        self._keyring.reload(config)
        self._follow_key_sets()

    def problems(self) -> list[str]:
        keyless = [each.problem for each in self._key_sets.values() if each.problem and not each.keys]
        return self._keyring.problems() + keyless

    def svid(self) -> Svid:
        """The SVID to sign with now."""
        return self._keyring.signing()

    def identify(self, presented: Presented) -> Coroutine[Any, Any, Caller]:
        """Raises Unidentified. Call it once for a request, since that uses up a DPoP proof."""
        return self._authenticator.identify(presented)

    def is_for_wake(self, token: bytes) -> bool:
        """Whether a JWT is addressed to Wake, whoever signed it."""
        return why_not_ours(token, self._audiences) is None

    def operator(self, chain: Sequence[bytes]) -> str | None:
        """The SPIFFE ID in this certificate chain, if it is valid now and belongs to the owner or an operator."""
        keyring = self._keyring
        # The owner must be able to halt even when the clock has gone back to before `wake init`.
        with contextlib.suppress(Unidentified):
            if verify_svid(chain, keyring.local_roots, may_be_early=True).spiffe_id == OWNER_ID:
                return OWNER_ID
        try:
            spiffe_id = verify_svid(chain, {**keyring.roots, **keyring.local_roots}).spiffe_id
        except Unidentified:
            return None
        listed = spiffe_id in keyring.config.identity.operators
        return spiffe_id if listed and spiffe_id not in keyring.ids_of("gateway") else None

    def listener_context(self, certificate: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
        """Presents the configured certificate, else the SVID."""

        def pem() -> bytes:
            return self._certificate_files(certificate, key).pem() if certificate and key else self._keyring.own().pem

        pem()  # Bad files should stop start-up, not the first caller.
        return contexts.listener(self._keyring, pem, lambda: self._client_ca)

    def control_context(self) -> ssl.SSLContext:
        return contexts.control(self._keyring)

    def upstream_context(self, route: RouteSettings) -> ssl.SSLContext:
        """The handshake checks the upstream's host name or SPIFFE ID, so the caller has nothing left to check."""
        if spiffe_id := route.spiffe_id:
            return contexts.by_spiffe_id(self._keyring, lambda: (spiffe_id,), lambda: self._upstream_roots(route))
        return contexts.by_host_name(self._authority(route.ca) if route.ca else None)

    def collector_context(self, *, presents: bool = True) -> ssl.SSLContext:
        """The same object until a reload, since HTTP clients keep their connections by it. It `presents` the SVID."""
        if presents not in self._collector_contexts:
            self._collector_contexts[presents] = self._new_collector_context(presents)
        return self._collector_contexts[presents]

    def _new_collector_context(self, presents: bool) -> ssl.SSLContext:
        keyring, config = self._keyring, self._keyring.config
        if config.identity.collector_ca:
            roots = chain_pem(self._authority(config.identity.collector_ca))
            return contexts.presenting(keyring, lambda: roots, by_name=True, presents=presents)
        if path := config.collector.certificate:
            # The collector presents this same file, so trust exactly that certificate, under any host name.
            return contexts.presenting(
                keyring,
                lambda: chain_pem(contexts.read_roots("collector.certificate", path)[:1]),
                by_name=False,
                presents=presents,
            )
        return contexts.by_spiffe_id(keyring, lambda: keyring.ids_of("collector"), lambda: keyring.roots, presents)

    def _upstream_roots(self, route: RouteSettings) -> Roots:
        if route.ca and route.spiffe_id:
            return {trust_domain_of(route.spiffe_id): self._authority(route.ca)}
        return self._keyring.roots

    def _authority(self, path: Path) -> tuple[x509.Certificate, ...]:
        return self._authorities.get(path) or contexts.read_roots("ca", path)

    def _key_sets_for(self, config: Config, authorities: dict[Path, tuple[x509.Certificate, ...]]) -> dict[str, KeySet]:
        key_sets = {}
        for index, settings in enumerate(config.identity.issuers):
            if settings.jwks_file:
                _check_jwks_file(f"identity.issuers[{index}].jwks_file", settings.jwks_file)
            if settings.token_file and self._keyring.role == "gateway":
                read_setting(f"identity.issuers[{index}].token_file", settings.token_file)
            proxy = config.gateway.outbound_proxy if settings.use_proxy else None
            tls = contexts.by_host_name(authorities[settings.ca] if settings.ca else None)
            key_sets[settings.issuer] = key_set = KeySet(settings, tls, proxy, self._forget_callers)
            if old := self._key_sets.get(settings.issuer):
                key_set.inherit(old)
        return key_sets

    def _follow_key_sets(self) -> None:
        wanted = set(self._key_sets.values()) if self._running else set()
        for key_set in self._following.keys() - wanted:
            self._following.pop(key_set).cancel()
        for key_set in wanted - self._following.keys():
            self._following[key_set] = asyncio.create_task(key_set.follow())

    def _forget_callers(self) -> None:
        self._authenticator.forget()


def _check_jwks_file(key: str, path: Path) -> None:
    try:
        read_jwks(read_setting(key, path))
    except ValueError as error:
        raise ConfigError(f"{key}: can't use {path}: {error}") from None


def _read_authorities(config: Config, role: Role) -> dict[Path, tuple[x509.Certificate, ...]]:
    """Every CA file that the configuration names."""
    paths = {"identity.client_ca": config.identity.client_ca, "identity.collector_ca": config.identity.collector_ca}
    paths |= {f"identity.issuers[{index}].ca": issuer.ca for index, issuer in enumerate(config.identity.issuers)}
    for name, route in config.routes.items() if role == "gateway" else ():
        paths[f"routes.{name}.ca"] = route.ca
        try:
            if route.spiffe_id:
                check_spiffe_id(f"routes.{name}.spiffe_id", route.spiffe_id)
        except ValueError as error:
            raise ConfigError(f"{config.path}: {error}") from None
    return {path: contexts.read_roots(key, path) for key, path in paths.items() if path}
