"""All of a gateway's stdio servers: whose each is, how many may run, and when each is stopped or started again."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from wake_gateway.bounded import BoundedDict
from wake_gateway.brake.inflight import StopCheck
from wake_gateway.config.file import Config
from wake_gateway.config.gateway import AGENT_SERVER_SHARES, RouteSettings
from wake_gateway.core.limits.shares import agent_of
from wake_gateway.core.routes import Outgoing
from wake_gateway.display import plain
from wake_gateway.identity.caller import Caller
from wake_gateway.protocols import jsonrpc, jsontext, mcp
from wake_gateway.protocols.http import Problem, Refused
from wake_gateway.transport.stdio import messages
from wake_gateway.transport.stdio.conversation import Conversation
from wake_gateway.transport.stdio.process import GRACE_SECONDS
from wake_gateway.transport.stdio.session import Session
from wake_gateway.transport.stdio.status import ServerStatus
from wake_gateway.transport.stdio.upstream import StdioUpstream

IDLE_SECONDS = 15 * 60
SPARE_SECONDS = 5
"""When there is no room, a server that has been idle for this long gives up its place."""
SESSION_SECONDS = 24 * 3600
SESSIONS_PER_SERVER = 4
"""An agent may have this many sessions for each process that it may run."""
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.25, 60
AWAITED_BACKOFF_SECONDS = 4
"""A call waits this long for a restart. If that is further off, it gets an error at once."""
STEADY_SECONDS = 60
MAX_HISTORIES = 1000

_NO_SESSION = (
    "Wake has no such session: it has ended, or is on another gateway. Begin a new one. Sessions on a stdio route "
    "need a load balancer that keeps each client on one gateway."
)

logger = logging.getLogger("wake")


class _History:
    """How one caller's processes on one route have fared."""

    def __init__(self) -> None:
        self.restarts = 0
        self.backoff, self.not_before = 0.0, -math.inf
        self.has_failed = False
        self.reason = ""
        self.last_error: str | None = None


class StdioServers:
    """Serves stdio routes as MCP's HTTP transports do: a process for each session or, without one, for each caller."""

    def __init__(self, config: Config, halted: StopCheck) -> None:
        self._halted = halted
        self._routes: dict[str, RouteSettings] = {}
        self._max_servers = 0
        self._found: dict[Hashable, Session] = {}
        self._sessions: dict[str, dict[Session, Hashable]] = {}
        """By agent, each with its key in `_found`."""
        self._running: dict[Conversation, Session] = {}
        """Every process that takes up a place, which includes those that are stopping."""
        self._histories = BoundedDict[tuple[str, str], _History](MAX_HISTORIES)
        self._is_closed = False
        self.rewrites = WeakValueDictionary[str | None, Callable[[messages.Message], messages.Message]]()
        """By the id of each sandbox's token, what to do to its messages. Each lasts while its owner holds it."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        """A server whose route has changed finishes its calls first."""
        before, self._routes = self._routes, {name: each for name, each in config.routes.items() if each.command}
        self._max_servers = config.gateway.max_servers
        changed = {name for name, settings in before.items() if not self._is_current(name, settings)}
        for route, agent in [each for each in self._histories if each[0] in changed]:
            del self._histories[route, agent]
        for key in [key for key, each in self._found.items() if each.is_shared and each.route in changed]:
            del self._found[key]
        for session in self._all_sessions():
            self._retire(session, time.monotonic())

    def upstream(self) -> StdioUpstream:
        return StdioUpstream(self._serve)

    def stop_halted(self, check: StopCheck) -> None:
        """Sessions are kept, so that a client goes on after the lift, with a new process."""
        for conversation, session in list(self._running.items()):
            if check(session.caller, None) is not None:
                self._kill(conversation, "the agent that it ran for was stopped")

    def tick(self, now: float) -> None:
        for session in self._all_sessions():
            if session.conversation is not None:
                session.conversation.check(now)
            self._retire(session, now)

    async def close(self) -> None:
        self._is_closed = True
        for session in self._all_sessions():
            session.close("the gateway is shutting down")
        if self._running:
            await asyncio.wait([each.process.ended for each in self._running], timeout=4 * GRACE_SECONDS)

    def status(self) -> list[ServerStatus]:
        running: dict[tuple[str, str], list[Conversation]] = {key: [] for key in self._histories}
        for conversation, session in self._running.items():
            if session.conversation is conversation:
                running.setdefault((session.route, session.caller.name), []).append(conversation)
        rows = []
        for key, found in sorted(running.items()):
            history = self._histories.get(key) or _History()
            state = _state(found) if found else "failed" if history.has_failed else "stopped"
            rows.append(ServerStatus(*key, state, len(found), history.restarts, history.last_error))
        return rows

    def start(self, session: Session) -> Conversation:
        if (settings := self._routes.get(session.route)) is None or self._is_closed:
            raise Refused(503, "the gateway no longer runs that server")
        if self._halted(session.caller, None) is not None:
            raise Refused(503, "the agent that its server runs for is halted")
        history = self._history(session)
        if (delay := max(0, history.not_before - time.monotonic())) > AWAITED_BACKOFF_SECONDS:
            raise Refused(503, f"{history.reason}, and can be started again in {math.ceil(delay)} s")
        self._make_room(agent_of(session.caller.name))
        history.restarts += history.has_failed
        history.has_failed = False
        conversation = Conversation(_title(session), settings, session, delay)
        self._running[conversation] = session
        conversation.process.ended.add_done_callback(lambda _: self._running.pop(conversation, None))
        return conversation

    def note_failure(self, session: Session, conversation: Conversation, reason: str, detail: str) -> None:
        history, now = self._history(session), time.monotonic()
        # Some older servers exit when asked for their revision. That must not delay the session that follows.
        if conversation.has_answered or [call.method for call in conversation.calls.values()] != [messages.DISCOVER]:
            is_anew = now - history.not_before > STEADY_SECONDS
            history.backoff = FIRST_BACKOFF_SECONDS if is_anew else min(2 * history.backoff, MAX_BACKOFF_SECONDS)
            history.not_before = now + history.backoff
        history.has_failed, history.reason = True, reason
        history.last_error = f"{reason}. It last printed: {detail}" if detail else reason
        logger.warning("Wake: %s: %s", _title(session), history.last_error)

    def forget(self, session: Session) -> None:
        agent = agent_of(session.caller.name)
        if self._found.get(key := self._sessions.get(agent, {}).pop(session, None)) is session:
            del self._found[key]
        if not self._sessions.get(agent):
            self._sessions.pop(agent, None)

    def _serve(self, outgoing: Outgoing, reply: StdioUpstream) -> None:
        sent = jsonrpc.read_server_messages(outgoing.body) if outgoing.body else None
        try:
            if (caller := outgoing.caller) is None:
                raise Refused(404, "A stdio server has no documents.")
            if outgoing.method == "POST" and sent:
                self._post(outgoing, caller, sent, reply)
            elif outgoing.method == "DELETE" and (session := self._session_named(outgoing)):
                session.close("its session was ended")
                reply.end()
            elif outgoing.method == "GET":
                self._listen(outgoing, caller, reply)
            else:
                raise Refused(400, "Wake can't read this request as JSON-RPC.")
        except Refused as refusal:
            reply.refuse(refusal.problem, sent[0].id if sent and sent[0].method else None)

    def _post(self, outgoing: Outgoing, caller: Caller, sent: list[messages.Message], reply: StdioUpstream) -> None:
        if rewrite := self.rewrites.get(caller.token_id):
            sent = list(map(rewrite, sent))
        route, params = outgoing.route.name, messages.read_params(sent[0].params)
        reply.is_batch = jsontext.opener(outgoing.body) == b"["
        if sent[0].method == messages.INITIALIZE and sent[0].id is not None and not _endpoint_session(outgoing):
            session = self._begin_session(route, caller)
            reply.fields = [(mcp.SESSION_HEADER, session.id or b"")]
        elif (named := self._session_named(outgoing)) is not None:
            session = named
        else:
            # A server speaks one revision at a time, and callers who act for different users share nothing.
            needs_greeting = not params.meta.version and sent[0].method != messages.DISCOVER
            key = (route, caller.name, caller.under, caller.clients, needs_greeting)
            if (shared := self._found.get(key)) is None:
                shared = self._add(key, Session(self, route, caller))
                if needs_greeting:
                    shared.greet_in_callers_place()
            session, shared.caller = shared, caller
        session.post(sent, reply, params)

    def _listen(self, outgoing: Outgoing, caller: Caller, reply: StdioUpstream) -> None:
        if (session := self._session_named(outgoing)) is not None:
            session.listen(reply)
        elif any(name.lower() == b"mcp-protocol-version" and value > b"2025" for name, value in outgoing.fields):
            raise Refused(405, "Only a client with a session can listen on this route.")
        else:
            session = self._begin_session(outgoing.route.name, caller)
            session.serve_http_sse(reply)

    def _session_named(self, outgoing: Outgoing) -> Session | None:
        """The handler has already refused a session of another agent's."""
        for name, value in outgoing.fields:
            if name.lower() == mcp.SESSION_HEADER and value:
                break
        else:
            if not (value := _endpoint_session(outgoing)):
                return None
        if (session := self._found.get((outgoing.route.name, value))) is None:
            raise Refused(404, _NO_SESSION)
        return session

    def _begin_session(self, route: str, caller: Caller) -> Session:
        session_id = secrets.token_hex(16).encode()
        return self._add((route, session_id), Session(self, route, caller, session_id))

    def _add(self, key: Hashable, session: Session) -> Session:
        agent = agent_of(session.caller.name)
        if len(own := self._sessions.get(agent, {})) >= (limit := SESSIONS_PER_SERVER * self._agent_servers):
            if not (idle := [each for each in own if each.is_idle]):
                raise Refused(429, f"Wake refused this request: {agent} has {limit} sessions in use on stdio routes.")
            min(idle, key=lambda each: (each.conversation is not None, each.used)).close("it was idle")
        self._found[key], self._sessions.setdefault(agent, {})[session] = session, key
        return session

    @property
    def _agent_servers(self) -> int:
        return self._max_servers // AGENT_SERVER_SHARES

    def _make_room(self, agent: str) -> None:
        own = [each for each, session in self._running.items() if agent_of(session.caller.name) == agent]
        if len(own) >= self._agent_servers:
            self._evict(own, f"{agent} has {len(own)} stdio servers in use, which is one agent's share")
        elif len(self._running) >= self._max_servers:
            self._evict(list(self._running), f"the gateway has {len(self._running)} stdio servers in use, which is all")

    def _evict(self, among: list[Conversation], refusal: str) -> None:
        """One that never answered keeps its place until it has exited, which bounds the rate of starts."""
        now = time.monotonic()
        last_used = {
            each: session.used if session.conversation is each else 0
            for each in among
            if (session := self._running[each]).conversation is not each or session.is_idle
        }
        spare = [each for each, used in last_used.items() if now - used > SPARE_SECONDS and (used or each.has_answered)]
        if not spare:
            raise Refused(503, f"{refusal} of gateway.max_servers. End a session, or try again later")
        self._kill(oldest := min(spare, key=last_used.__getitem__), "it was idle")
        del self._running[oldest]

    def _kill(self, conversation: Conversation, why: str) -> None:
        if (session := self._running[conversation]).conversation is conversation:
            session.stop(session.problem(why), at_once=True)
        conversation.process.kill()

    def _retire(self, session: Session, now: float) -> None:
        """Stops a process that is idle or out of date, and ends a session that is of no more use."""
        if (conversation := session.conversation) is not None and not conversation.is_busy:
            idle = self._routes.get(session.route, conversation.settings).idle_timeout
            if not self._is_current(session.route, conversation.settings):
                session.stop(Problem(503, f"Wake has reloaded {session.route}. Make this call again."), at_once=False)
            elif session.is_idle and now - session.used > (idle.seconds if idle else IDLE_SECONDS):
                session.stop(session.problem("it was idle"), at_once=False)
        is_unused = session.is_idle and (session.is_shared or now - session.used > SESSION_SECONDS)
        if session.conversation is None and (is_unused or session.route not in self._routes):
            session.close("it is no longer served")

    def _is_current(self, route: str, settings: RouteSettings) -> bool:
        now = self._routes.get(route)
        return now is not None and (now.command, now.env, now.cwd) == (settings.command, settings.env, settings.cwd)

    def _history(self, session: Session) -> _History:
        key = (session.route, session.caller.name)
        self._histories.put(key, history := self._histories.get(key) or _History())
        return history

    def _all_sessions(self) -> list[Session]:
        return [session for own in self._sessions.values() for session in own]


def _endpoint_session(outgoing: Outgoing) -> bytes:
    """On HTTP+SSE, the session is named in the query."""
    query = outgoing.target.partition("?")[2]
    return "".join(mcp.sessions_in_query(query)[:1]).encode() if query else b""


def _title(session: Session) -> str:
    return plain(f"{session.route} for {session.caller.name}")


def _state(running: list[Conversation]) -> str:
    if any(each.is_unresponsive for each in running):
        return "unresponsive"
    return "running" if any(each.has_answered for each in running) else "starting"
