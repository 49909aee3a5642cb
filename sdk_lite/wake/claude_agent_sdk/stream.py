"""Which session a stream or a hook belongs to, and how long sessions are kept."""

import atexit
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from claude_agent_sdk import ResultMessage, SystemMessage

from wake._export.process import state_lock
from wake._tracing.runs import Scope
from wake.claude_agent_sdk.session import Session
from wake.claude_agent_sdk.uses import ToolUse
from wake.recorder import Adapter
from wake.schema.events import new_span_id

MAX_SESSIONS: Final = 1024

_live: weakref.WeakSet[Session] = weakref.WeakSet()


class SessionTable:
    """The sessions by id. Any may be resumed, so one is dropped only for room, the longest idle first."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._by_id: OrderedDict[str, Session] = OrderedDict()

    def get(self, id: str) -> Session:
        with state_lock:
            sessions = self._by_id
            if id not in sessions:
                if len(sessions) >= MAX_SESSIONS:
                    idle = next((key for key, session in sessions.items() if not session.busy), next(iter(sessions)))
                    sessions.pop(idle).abort()
                sessions[id] = Session(self._adapter)
                _live.add(sessions[id])
            sessions.move_to_end(id)
            return sessions[id]

    def waiting(self, wanted: Callable[[ToolUse], bool]) -> list[tuple[Session, ToolUse]]:
        """The wanted tool uses that have yet to run, in every session."""
        with state_lock:
            sessions = [session for session in self._by_id.values() if session.uses]
        uses = ((session, use) for session in sessions for use in list(session.uses.values()))
        return [(session, use) for session, use in uses if not (use.running or use.call.ended) and wanted(use)]


class Stream:
    """The messages of one query, or of one turn of a client."""

    def __init__(self, sessions: SessionTable, within: Scope | None, prompt: object) -> None:
        self._sessions, self._within, self._prompt = sessions, within, prompt
        self._session: Session | None = None
        self._early: list[object] = []
        self._at_result = False

    def read(self, message: object) -> None:
        fields = message.data if isinstance(message, SystemMessage) else vars(message)
        if (id := fields.get("session_id")) and (session := self._sessions.get(id)) is not self._session:
            self._join(session)
        self._at_result = isinstance(message, ResultMessage)
        if self._session:
            self._session.read(message)
        else:
            # A turn may open with a background subagent's tool result, which names no session.
            self._early.append(message)

    def end(self) -> None:
        if self._early:
            self._join(self._sessions.get(new_span_id()))
        self._leave()

    def _join(self, session: Session) -> None:
        self._leave()
        self._session, early, self._early = session, self._early, []
        session.begin(self._within, self._prompt)
        for message in early:
            session.read(message)

    def _leave(self) -> None:
        if session := self._session:
            session.readers -= 1
            # An abandoned stream may be closed only once the next has begun.
            if not session.readers:
                if not self._at_result:
                    session.abort()
                session.main.suspend()


@atexit.register
def _exiting() -> None:
    """A subagent may still have been at work in the background. This runs before the recorders' last flush."""
    for session in list(_live):
        session.abort()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)
