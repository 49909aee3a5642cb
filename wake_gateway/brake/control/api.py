"""The control API: JSON-RPC at POST /, for operators alone."""

import asyncio
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from aiohttp import web
from jsonrpcserver import Error, Success, async_dispatch

from wake_collector.errors import WakeError
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.commands import ControlService
from wake_gateway.brake.control.queries import ControlQueries
from wake_gateway.identity.svids.tls import peer_chain

MAX_REQUEST_BYTES = 2 << 20
REFUSED = 1
INVALID_PARAMS = -32602

type Method = Callable[..., Awaitable[Any]]


def control_app(
    brake: Brake, operator: Callable[[tuple[bytes, ...]], str | None], methods: Mapping[str, Method]
) -> web.Application:
    """`operator` names the operator whose certificates these are. Each of `methods` takes that name first."""
    service, queries = ControlService(brake), ControlQueries(brake)
    ours: list[Method] = [service.halt, service.lift, service.quarantine, service.put_charter, service.end_charter]
    ours += [service.clear_origins, service.reset, queries.unenforced]
    ours += [queries.halts, queries.quarantines, queries.charters, queries.agents, queries.origins]
    ours += [queries.open_calls, queries.policies, queries.requests]
    ours += [brake.approvals.approvals, brake.approvals.approve, brake.approvals.deny]
    ours += [brake.pinning.tools, brake.pinning.approve_tools]
    named = {each.__name__: each for each in ours} | {**methods}
    table = {name: _checked(method, brake.replica.precedence.note_operator) for name, method in named.items()}

    async def answer(request: web.Request) -> web.Response:
        tls = request.transport.get_extra_info("ssl_object") if request.transport else None
        name = operator(peer_chain(tls) if tls else ())
        if name is None:
            return web.Response(status=403, text="this certificate is not an operator's: see [identity] operators")
        body = (await request.read()).decode(errors="replace")
        # An operator who hangs up must not leave a change half made.
        reply = await asyncio.shield(async_dispatch(body, table, context=name))
        return web.Response(text=reply, content_type="application/json")

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.router.add_post("/", answer)
    return app


def _checked(method: Method, on_call: Callable[[], None]) -> Callable[..., Any]:
    """`method` with its arguments checked against its annotations, and its errors worded for a person."""
    types = typing.get_type_hints(method)

    async def call(operator: str, /, **given: Any) -> Any:
        on_call()
        arguments = {}
        for name, value in given.items():
            if name not in types or name in ("operator", "return"):
                return Error(INVALID_PARAMS, f"unknown parameter {name}: is this `wake` newer than the gateway?")
            try:
                arguments[name] = msgspec.convert(value, types[name])
            except ValueError as error:
                return Error(INVALID_PARAMS, f"{name}: {error}")
        try:
            return Success(msgspec.to_builtins(await method(operator, **arguments)))
        except (WakeError, ValueError, OSError) as error:
            return Error(REFUSED, str(error))

    return call
