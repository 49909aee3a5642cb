"""The model providers whose clients take a base URL and a key from the environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from wake_gateway.config.gateway import RouteSettings


class Provider(NamedTuple):
    """`keys` maps each variable that may hold a key to the header that carries it, and that header's prefix."""

    upstream: str
    url_variable: str
    keys: dict[str, tuple[str, str]]


_BEARER, _GOOGLE = ("authorization", "Bearer "), ("x-goog-api-key", "")

PROVIDERS = {
    "anthropic": Provider(
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        {"ANTHROPIC_API_KEY": ("x-api-key", ""), "ANTHROPIC_AUTH_TOKEN": _BEARER},
    ),
    "openai": Provider("https://api.openai.com/v1", "OPENAI_BASE_URL", {"OPENAI_API_KEY": _BEARER}),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        {"GEMINI_API_KEY": _GOOGLE, "GOOGLE_API_KEY": _GOOGLE},
    ),
}


def routes_for_keys(environment: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """A model route for each provider whose key is set. It names the variable, and never holds the key."""
    routes = {}
    for name, provider in PROVIDERS.items():
        if variable := next(filter(environment.get, provider.keys), None):
            header, prefix = provider.keys[variable]
            upstream = environment.get(provider.url_variable, "").strip() or provider.upstream
            routes[name] = {"kind": "model", "upstream": upstream, "headers": {header: f"{prefix}${{{variable}}}"}}
    return routes


def provider_of(name: str, route: RouteSettings) -> str | None:
    """Whose clients a route serves, going by its name, its host, its key's header, or else a path that ends in /v1."""
    if route.kind != "model":
        return None
    if name in PROVIDERS:
        return name
    parts, headers = urlsplit(route.upstream), set(map(str.lower, route.headers))
    for candidate, provider in PROVIDERS.items():
        if parts.hostname == urlsplit(provider.upstream).hostname:
            return candidate
    if "x-api-key" in headers:
        return "anthropic"
    if _GOOGLE[0] in headers:
        return "gemini"
    return "openai" if parts.path.rstrip("/").endswith("/v1") else None
