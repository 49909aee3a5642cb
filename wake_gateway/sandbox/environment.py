"""The command's environment: a few harmless variables of the parent's, and those that lead its clients to Wake."""

import re
from collections.abc import Mapping, Sequence

from wake_gateway.sandbox.link import PLACEHOLDER, Ports, RouteInfo
from wake_gateway.sandbox.providers import PROVIDERS

# A secret can have any name, so only these pass.
_INHERITED = re.compile(
    r"""
    PATH | USER | LOGNAME | SHELL | TZ | LANG | LANGUAGE | LC_[A-Z]+ | EDITOR | VISUAL | PAGER | CI
    | TERM | TERMINFO | COLORTERM | TERM_PROGRAM | (NO|FORCE)_COLOR | COLUMNS | LINES
    | VIRTUAL_ENV | CONDA_PREFIX | JAVA_HOME | GOROOT | PYTHON(PATH|UNBUFFERED|DONTWRITEBYTECODE|UTF8|IOENCODING)
    | GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL) | DO_NOT_TRACK | (CLAUDE_CODE_)?DISABLE_[A-Z_]+ | ENABLE_TOOL_SEARCH
    | (ANTHROPIC|OPENAI|GEMINI)_([A-Z_]+_)?MODEL
    """,
    re.VERBOSE,
)
_CA_VARIABLES = (
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO AWS_CA_BUNDLE PIP_CERT"
)


def inherited(parent: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in parent.items() if _INHERITED.fullmatch(name)}


def url_at(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def leading_to_wake(agent: str, ports: Ports, routes: Sequence[RouteInfo], ca_file: str) -> dict[str, str]:
    variables = {
        "WAKE_AGENT": agent,
        "WAKE_URL": url_at(ports.routes),
        "WAKE_RULES_URL": url_at(ports.rules),
        "WAKE_ENDPOINT": url_at(ports.collector),
        "WAKE_TOKEN": PLACEHOLDER,
        "NODE_USE_ENV_PROXY": "1",
    } | dict.fromkeys(_CA_VARIABLES.split(), ca_file)
    proxy = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), url_at(ports.proxy)) | {"NO_PROXY": "127.0.0.1,localhost,::1"}
    variables |= proxy | {name.lower(): value for name, value in proxy.items()}
    for name, provider in PROVIDERS.items():
        if route := route_of(name, routes):
            variables[provider.url_variable] = f"{url_at(ports.routes)}/model/{route.name}"
            variables[next(iter(provider.keys))] = PLACEHOLDER
    return variables


def route_of(provider: str, routes: Sequence[RouteInfo]) -> RouteInfo | None:
    """The one that has the provider's name, or else the first."""
    serving = [each for each in routes if each.provider == provider]
    return min(serving, key=lambda each: each.name != provider, default=None)
