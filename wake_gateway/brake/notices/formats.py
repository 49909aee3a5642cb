"""A notice, and the request that carries it to each kind of receiver."""

import base64
import hmac
import html
from collections.abc import Sequence
from datetime import UTC, datetime
from urllib.parse import urlencode

import msgspec

from wake_gateway.config.policies.notify import NotifySettings

MAX_SLACK_CHARACTERS = 3000
MAX_PAGERDUTY_CHARACTERS = 1024
_SEVERITIES = {"halt": "critical", "unhealthy": "critical"}
_VIEWS = {"approval": "approvals", "breaker": "rules", "halt": "brake", "limit": "usage", "tool-changed": "rules"}


class Notice(msgspec.Struct, frozen=True):
    """One thing to tell. `subject` says what it is about, such as a halt's id, and `text` is one printable line."""

    kind: str
    subject: str
    text: str
    time: float


class Message(msgspec.Struct, frozen=True):
    """Notices of one kind that are sent together. `count` includes those that there was no room to list."""

    id: str
    notices: Sequence[Notice]
    count: int

    @property
    def summary(self) -> str:
        more = f" (and {self.count - 1:,} more of this kind)" if self.count > 1 else ""
        return f"Wake: {self.notices[0].text}{more}"


def body_of(message: Message, settings: NotifySettings, gateway: str, console: str | None = None) -> bytes:
    """`console` is the URL of `wake ui`, if that is known."""
    first = message.notices[0]
    link = console and _link(message, console)
    when = datetime.fromtimestamp(first.time, UTC).isoformat(timespec="seconds")
    listed = [{"subject": each.subject, "text": each.text} for each in message.notices]
    data = {"gateway": gateway, "count": message.count, "notices": listed} | ({"link": link} if link else {})
    if settings.style == "slack":
        return msgspec.json.encode(_for_slack(message, link))
    if settings.style == "webhook":
        return msgspec.json.encode({"type": first.kind, "timestamp": when, "text": message.summary, "data": data})
    payload = {
        "summary": message.summary[:MAX_PAGERDUTY_CHARACTERS],
        "source": gateway,
        "severity": _SEVERITIES.get(first.kind, "warning"),
        "timestamp": when,
        "class": first.kind,
        "custom_details": data,
    }
    event = {"routing_key": settings.routing_key, "event_action": "trigger", "dedup_key": message.id}
    links = {"links": [{"href": link, "text": "Open in Wake's console"}]} if link else {}
    return msgspec.json.encode(event | {"payload": payload} | links)


def headers_of(message: Message, body: bytes, settings: NotifySettings, now: float) -> dict[str, str]:
    """Those of the Standard Webhooks specification. A retry keeps the id, and has a new time."""
    headers = {"content-type": "application/json", "webhook-id": message.id, "webhook-timestamp": str(int(now))}
    if settings.secret is not None:
        signed = hmac.digest(settings.signing_key, f"{message.id}.{int(now)}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signed).decode()}"
    return headers


def _link(message: Message, console: str) -> str:
    """It holds no secret, so it opens only in a browser that the console already knows."""
    first = message.notices[0]
    query = f"?{urlencode({'id': first.subject})}" if first.kind == "approval" else ""
    return f"{console}#/{_VIEWS.get(first.kind, 'fleet')}{query}"


def _for_slack(message: Message, link: str | None) -> dict[str, object]:
    """Slack finds no mention, link or markup in a `plain_text` block. The top `text` holds only Wake's own words."""
    lines = [message.summary, *(each.text for each in message.notices[1:])]
    text = html.escape("\n".join(lines), quote=False)[:MAX_SLACK_CHARACTERS]
    parts = [{"type": "plain_text", "text": text, "emoji": False}]
    parts += [{"type": "mrkdwn", "text": f"<{link}|Open in Wake's console>"}] if link else []
    return {
        "text": f"Wake: {message.count:,} {message.notices[0].kind} notice{'s' * (message.count > 1)}",
        "blocks": [{"type": "section", "text": each} for each in parts],
    }
