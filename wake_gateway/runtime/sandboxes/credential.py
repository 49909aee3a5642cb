"""The token that the gateway adds to each request from a sandbox."""

import time

from wake_gateway.config.file import Config
from wake_gateway.identity.authority import issue_token
from wake_gateway.identity.tokens.headers import PROXY_AUTHORIZATION, TOKEN_HEADERS
from wake_gateway.protocols.http import Head, index
from wake_gateway.sandbox.link import PLACEHOLDER, SandboxSpec

TTL_SECONDS = 7 * 86400
"""Long, since a stream is closed when the token that opened it expires."""
RENEW_SECONDS = 3600

_PLACEHOLDER = PLACEHOLDER.encode()
_QUERY_KEY = f"key={PLACEHOLDER}"


class SandboxCredential:
    """Renews one run's token, always under the same id, so that halts and charters on that id keep applying."""

    def __init__(self, config: Config, spec: SandboxSpec) -> None:
        self._spec = spec
        self.root_limit: object = None
        """Keeps the limit on the run's MCP roots alive, since each connection and request holds this credential."""
        self.issue(config)

    def issue(self, config: Config) -> None:
        spec = self._spec
        token = issue_token(config, spec.agent, spec.subject, (), TTL_SECONDS, token_id=spec.token_id)
        self._config, self._issued, self._header = config, time.time(), b"Bearer " + token.text.encode()

    def header(self) -> bytes:
        if not 0 <= time.time() - self._issued < RENEW_SECONDS:
            self.issue(self._config)
        return self._header

    def added_to(self, head: Head) -> Head:
        """Proxy-Authorization outranks the other headers, so a token that the agent has found gains it nothing."""
        fields = [
            (name, value)
            for name, value in head.fields
            if (key := name.lower()) != PROXY_AUTHORIZATION and not (key in TOKEN_HEADERS and _PLACEHOLDER in value)
        ]
        fields.append((PROXY_AUTHORIZATION, self.header()))
        target = head.target
        if _QUERY_KEY in target:
            path, _, query = target.partition("?")
            target = f"{path}?{'&'.join(pair for pair in query.split('&') if pair != _QUERY_KEY)}".removesuffix("?")
        return Head(head.method, target, fields, index(fields))
