"""The [identity] and [agents] tables."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from wake_gateway.config.patterns import check_patterns
from wake_gateway.config.toml import ConfigError
from wake_gateway.config.values import Duration, Name, Section, is_loopback

SPIFFE_ID = re.compile(r"spiffe://([a-z0-9._-]+)(?:/(?!\.\.?(?:/|$))[A-Za-z0-9._-]+)+")
MIN_SVID_SECONDS = 2
NEEDS_BOTO3 = "aws_roles needs boto3: install wake-gateway[aws]"

_ROLE = re.compile(r"arn:aws[a-z-]*:iam::\d{12}:role/(?:[!-~]{1,510}/)?[\w+=,.@-]{1,64}", re.ASCII)


class AgentSettings(Section, frozen=True):
    """One [agents.NAME] table: the identities that stand for that agent, its tools and its AWS roles."""

    identities: tuple[Name, ...] = ()
    tools: tuple[str, ...] | None = None
    aws_roles: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_patterns("tools", self.tools)
        for identity in self.identities:
            check_name("identities", identity)
        for role in self.aws_roles:
            check_role(role)


class IssuerSettings(Section, frozen=True):
    """One [[identity.issuers]] table: an OIDC issuer, whom it may name, and where its keys are."""

    issuer: Name
    identities: tuple[Name, ...]
    audience: Name | None = None
    jwks_url: str | None = None
    jwks_file: Path | None = None
    ca: Path | None = None
    token_file: Path | None = None
    use_proxy: bool = True
    refresh: Duration = Duration("5m")

    def __post_init__(self) -> None:
        if has_spiffe_scheme(self.issuer):
            raise ValueError(f"issuer: {self.issuer} is a trust domain, whose keys come with identity.workload_api")
        if not self.identities:
            raise ValueError('identities: list whom this issuer may name, as ["support", "user-*"]')
        for pattern in self.identities:
            if "*" in pattern[:-1]:
                raise ValueError(f"identities: {pattern!r} may have * only at its end")
            if not pattern.endswith("*"):
                check_name("identities", pattern)
        if self.jwks_file and (self.jwks_url or self.ca or self.token_file):
            raise ValueError("jwks_file holds the keys, so jwks_url, ca and token_file would mean nothing beside it")
        if not self.jwks_file and not is_safe_for_keys(self.jwks_url or self.issuer):
            key = "jwks_url" if self.jwks_url else "without jwks_url or jwks_file, issuer"
            raise ValueError(f"{key} must be an https URL (http will do on loopback), since keys are fetched from it")


class IdentitySettings(Section, frozen=True):
    """The [identity] table: where Wake gets its own SVID, and whom it trusts."""

    workload_api: str | None = None
    svid: Path | None = None
    key: Path | None = None
    bundle: Path | None = None
    bundle_may_be_federated: bool = True
    jwt_bundle: Path | None = None
    svid_ttl: Duration = Duration("1h")
    audience: Name = "wake"
    client_ca: Path | None = None
    collector_ca: Path | None = None
    operators: tuple[Name, ...] = ()
    gateways: tuple[Name, ...] = ()
    collectors: tuple[Name, ...] = ()
    issuers: tuple[IssuerSettings, ...] = ()

    def __post_init__(self) -> None:
        files = (self.svid, self.key, self.bundle)
        if any((*files, self.jwt_bundle)) and not all(files):
            raise ValueError("svid, key and bundle go together, and jwt_bundle with them: set all three or none")
        if self.workload_api is not None and self.svid:
            raise ValueError("workload_api and svid are two sources for one SVID: keep one")
        if self.workload_api is not None and not self.workload_api.startswith(("unix:/", "/")):
            raise ValueError('workload_api must be a Unix socket\'s full path, as "unix:///run/spire/agent.sock"')
        if self.svid_ttl.seconds < MIN_SVID_SECONDS:
            raise ValueError(f"svid_ttl must be at least {MIN_SVID_SECONDS}s: certificates count whole seconds")
        for key in ("operators", "gateways", "collectors"):
            for spiffe_id in getattr(self, key):
                check_spiffe_id(key, spiffe_id)
        for spiffe_id in set(self.operators) & {*self.gateways, *self.collectors}:
            raise ValueError(f"operators: {spiffe_id} is a gateway or a collector. Give operators IDs of their own")
        names = [each.issuer for each in self.issuers]
        if len(set(names)) < len(names):
            raise ValueError(f"issuers: {max(names, key=names.count)} is listed twice")

    @property
    def uses_spire(self) -> bool:
        return self.workload_api is not None or self.svid is not None


def check_spiffe_id(key: str, text: str) -> None:
    if not SPIFFE_ID.fullmatch(text):
        raise ValueError(f'{key}: {text!r} is not a SPIFFE ID, such as "spiffe://example.org/agent/support"')


def check_role(arn: str) -> None:
    if not _ROLE.fullmatch(arn) or "*" in arn:
        raise ValueError(f'aws_roles: {arn!a} is not one role\'s ARN, such as "arn:aws:iam::123456789012:role/support"')
    if ":role/aws-service-role/" in arn or ":role/aws-reserved/" in arn:
        raise ValueError(f"aws_roles: AWS manages {arn}, and lets nobody add a policy to it")


def check_roles_agree(agents: Mapping[str, AgentSettings]) -> None:
    """IAM goes by a role's name alone, in any case, so two spellings would undo each other's denials."""
    spelt: dict[tuple[str, str], str] = {}
    for name, agent in agents.items():
        for arn in agent.aws_roles:
            if (other := spelt.setdefault((arn.split(":")[4], arn.rpartition("/")[2].lower()), arn)) != arn:
                raise ValueError(f"agents.{name}: aws_roles: {arn} and {other} are one role. Write them alike")


def require_boto3(agents: Mapping[str, AgentSettings], source: Path) -> None:
    """Only the gateway needs it."""
    for name, agent in agents.items():
        if agent.aws_roles and not find_spec("boto3"):
            raise ConfigError(f"{source}: agents.{name}: {NEEDS_BOTO3}")


def check_name(key: str, name: str) -> None:
    if not name or name != name.strip() or "*" in name or not name.isprintable():
        raise ValueError(f"{key}: {name!r} must be one exact name, with no *, control character or space around it")
    if has_spiffe_scheme(name):
        check_spiffe_id(key, name)


def is_safe_for_keys(url: str) -> bool:
    """Whether the URL is https or on loopback. Anyone who could alter fetched keys could pass for any caller."""
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0 or parts.scheme not in ("http", "https"):
            return False
        return parts.scheme == "https" or is_loopback(parts.hostname)
    except ValueError:
        return False


def has_spiffe_scheme(text: str) -> bool:
    return text.lower().startswith("spiffe:")
