"""Limits the MCP roots that a sandboxed agent gives a stdio server.

The server runs outside the sandbox, and some, such as the official filesystem server, take their client's roots in
place of the folders that they were given. A root must be exactly a folder that the agent may write, since the agent
could make any path below one a link.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from wake_gateway.protocols import jsontext
from wake_gateway.protocols.http import Refused
from wake_gateway.protocols.jsonrpc import ServerMessage


class RootLimit:
    """Drops the other roots from an answer to `roots/list`, whether it is a response or in `inputResponses`."""

    def __init__(self, writable: Iterable[str]) -> None:
        self._allowed = {f"file://{each}": Path(each).as_uri() for each in writable}

    def __call__(self, message: ServerMessage) -> ServerMessage:
        if message.method is None:
            return msgspec.structs.replace(message, result=self._answer(message.result))
        return msgspec.structs.replace(message, params=_changed(message.params, "inputresponses", self._answers))

    def _answers(self, answers: Raw) -> Raw:
        return _changed(answers, None, self._answer)

    def _answer(self, answer: Raw) -> Raw:
        return _changed(answer, "roots", self._kept)

    def _kept(self, roots: Raw) -> Raw:
        kept = []
        for root in jsontext.objects_in(jsontext.value_of(roots)):
            if uri := self._allowed.get(unquote(jsontext.text_at(root, "uri") or "").rstrip("/")):
                kept.append({"uri": uri} | ({"name": name} if (name := jsontext.text_at(root, "name")) else {}))
        return Raw(msgspec.json.encode(kept))


def _changed(text: Raw, name: str | None, change: Callable[[Raw], Raw]) -> Raw:
    """Changes the member of that name, or else all. Some parsers ignore a name's case."""
    if jsontext.opener(text) != b"{":
        return text
    if (pairs := jsontext.pairs(text)) is None:
        raise Refused(400, "Wake can't check the roots in this message, since it has too many members.")
    members = {str(key): value for key, value in pairs}
    changed = {key: change(value) for key, value in members.items() if name in (None, key.casefold())}
    return Raw(msgspec.json.encode(members | changed)) if changed else text
