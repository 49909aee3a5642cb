"""Reads a poll of the rules port, and decides what its sender may see and be relied on for."""

import os
import re
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from wake.schema.names import lineage, outermost
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.rules_port.local_user import user_at
from wake_gateway.brake.state.runtime import digest
from wake_gateway.brake.tracking.sdk_processes import SdkProcess
from wake_gateway.config.patterns import MAX_NAME_LENGTH
from wake_gateway.identity.caller import Caller, Presented, Unidentified
from wake_gateway.identity.svids.tls import peer_chain
from wake_gateway.protocols.http import index

MAX_WAIT_SECONDS = 30
MAX_AGENTS = 256

_VERSION = re.compile(r"([0-9a-f]{1,32})\.([0-9]{1,18})")

type Identify = Callable[[Presented], Awaitable[Caller]]


class Poll(msgspec.Struct, frozen=True, kw_only=True):
    """An SDK process's request for the rules, once it is checked and its sender is known."""

    process: SdkProcess
    sender: str
    """Whose share of the port it uses: an agent's, or a local user's."""
    trusted_names: tuple[str, ...]
    """The names for which it may read the reasons of halts and locks."""
    withheld: tuple[str, ...]
    """The other agents that it runs, and has no credential for."""
    have: str
    wait: float


async def read_poll(request: web.Request, brake: Brake, identify: Identify, sandbox: str) -> Poll:
    """Raises the HTTP error to answer with."""
    query, is_local = request.query, brake.config.gateway.rules_listen.is_loopback and not sandbox
    agents, names = _names(request)
    caller = await _caller(request, identify, required=not is_local)
    proven = tuple(name for name in names if caller and caller.admitted and caller.name in lineage(name))
    if caller and not is_local:
        _require_own(caller, agents, proven)
    user = _local_user(request) if is_local else None
    have, secret = query.get("have", ""), query.get("secret", "")
    # The gateway's own user can make any agent's token, so asking it for one proves nothing more. But a single request,
    # such as one with curl, is no process, and a credential for another agent shows that this isn't the one named.
    if is_local and user == os.geteuid() and (have or secret) and (proven or not caller):
        proven = names
    trusted_names = names if is_local else proven
    # A name that is no agent of the fleet's is only a label, such as an OpenAI agent's, and no credential has it.
    withheld = tuple(name for name in names if name not in trusted_names and brake.agents.knows(name))
    sender = f"the agent {outermost(caller.name)}" if caller else f"the local user {user}"
    version = _VERSION.match(have)
    process = SdkProcess(
        id=query["process"],
        agents=() if query.get("leaving") == "1" else tuple(name for name in names if name not in withheld),
        epoch=version[1] if version else "",
        has=int(version[2]) if version else -1,
        key=sandbox + digest(repr((query["process"], secret, "" if secret else caller.name if caller else user))).hex(),
        proven=proven,
        sandbox=sandbox,
    )
    return Poll(
        process=process, sender=sender, trusted_names=trusted_names, withheld=withheld, have=have, wait=_wait(request)
    )


def _names(request: web.Request) -> tuple[list[str], tuple[str, ...]]:
    """The process's own agents, and then those together with the other agents that it runs."""
    query = request.query
    process, agents = query.get("process", ""), query.getall("agent", [])
    names = tuple(dict.fromkeys((*agents, *query.getall("run", ()))))
    if not process or not (agents or query.get("leaving") == "1") or not all(names):
        raise web.HTTPBadRequest(text="give process=ID and at least one agent=NAME")
    if len(names) > MAX_AGENTS or max(map(len, (process, *names))) > MAX_NAME_LENGTH:
        raise web.HTTPBadRequest(text=f"give at most {MAX_AGENTS} agents, and names of at most {MAX_NAME_LENGTH}")
    return agents, names


def _wait(request: web.Request) -> float:
    try:
        return max(0.0, min(float(request.query.get("wait", MAX_WAIT_SECONDS)), MAX_WAIT_SECONDS))
    except ValueError:
        raise web.HTTPBadRequest(text="wait must be a number of seconds") from None


async def _caller(request: web.Request, identify: Identify, *, required: bool) -> Caller | None:
    tls = request.get_extra_info("ssl_object")
    url = f"{request.scheme}://{request.headers.get('host', '')}{request.path}"
    try:
        return await identify(Presented(request.method, url, index(list(request.raw_headers)), peer_chain(tls)))
    except Unidentified as error:
        if not required:
            return None
        text = f"Off loopback, the rules port needs the agent's credential (WAKE_TOKEN, for the SDK): {error}"
        raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": 'Bearer realm="wake"'}) from None


def _require_own(caller: Caller, agents: list[str], proven: tuple[str, ...]) -> None:
    if not caller.admitted:
        raise web.HTTPForbidden(text=f"{caller.name} is not an agent of this fleet")
    if foreign := [name for name in agents if name not in proven]:
        raise web.HTTPForbidden(text=f"this credential is for {caller.name} and its sub-agents, not for {foreign[0]!a}")


def _local_user(request: web.Request) -> int | None:
    peer, own = request.get_extra_info("peername"), request.get_extra_info("sockname")
    return user_at(peer, own) if peer and own else None
