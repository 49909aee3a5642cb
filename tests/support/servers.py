"""Servers on the official MCP and A2A packages."""

import asyncio
import threading
from typing import Annotated

import anyio
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.streamable_http import EventMessage, EventStore
from pydantic import BaseModel
from starlette.applications import Starlette


class Consent(BaseModel):
    agreed: bool


def ask_consent() -> Elicit[Consent]:
    return Elicit("May I?", Consent)


class Tools:
    """`ran` lists the tools that were reached. `slow` and `resumed` go on only once `release` is set."""

    def __init__(self):
        self.ran, self.cancelled = [], []
        self.release = threading.Event()

    def server(self):
        server = MCPServer("tools", log_level=None)

        @server.tool()
        def lookup(order: str) -> str:
            self.ran.append("lookup")
            return f"order {order} has shipped"

        @server.tool()
        def wipe() -> str:
            self.ran.append("wipe")
            return "wiped"

        @server.tool()
        def broken() -> str:
            raise ValueError("no such order")

        @server.tool()
        def careful(consent: Annotated[Consent, Resolve(ask_consent)]) -> str:
            self.ran.append("careful")
            return f"agreed: {consent.agreed}"

        @server.tool()
        async def slow(context: Context, tag: str = "") -> str:
            self.ran.append(f"slow{tag}")
            await context.report_progress(1, 2, "half way")
            await self._wait(tag)
            return "done at last"

        @server.tool()
        async def resumed(context: Context, tag: str = "") -> str:
            await context.report_progress(1, 2, "hanging up")
            await context.close_sse_stream()
            self.ran.append(f"resumed{tag}")
            if tag:
                await self._wait(tag)
            return "back again"

        @server.resource("notes://today")
        def notes() -> str:
            return "buy milk"

        @server.prompt()
        def greeting(name: str) -> str:
            return f"Greet {name}."

        return server

    async def _wait(self, tag):
        try:
            while not self.release.is_set():
                await anyio.sleep(0.02)
        except anyio.get_cancelled_exc_class():
            self.cancelled.append(tag)
            raise


class Replay(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        position = int(last_event_id)
        stream = self.events[position - 1][0]
        for number, (stream_id, message) in enumerate(self.events[position:], position + 1):
            if stream_id == stream and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream


class Clerk(AgentExecutor):
    """Answers "quick" with a message, fails on "fail", waits on "wait", and otherwise completes a task."""

    def __init__(self):
        self.heard, self.cancelled, self.headers = [], [], []
        self.release = threading.Event()

    async def execute(self, context, event_queue):
        text = context.get_user_input()
        self.heard.append(text)
        self.headers.append(context.call_context.state["headers"])
        if text.startswith("quick"):
            return await event_queue.enqueue_event(new_text_message(f"re: {text}"))
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        while text.startswith("wait") and not self.release.is_set():
            await asyncio.sleep(0.02)
        await updater.add_artifact([new_text_part(f"re: {text}")])
        return await (updater.failed() if text.startswith("fail") else updater.complete())

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    def app(self, url, base=""):
        """Both versions and both bindings beneath `base`, and a gRPC interface that nothing serves."""
        interfaces = [
            AgentInterface(url=url + base + path, protocol_binding=binding, protocol_version=version)
            for binding, path in (("JSONRPC", "" if base else "/"), ("HTTP+JSON", "/rest"), ("GRPC", "/grpc"))
            for version in ("1.0", "0.3")
        ]
        capabilities = AgentCapabilities(streaming=True, push_notifications=True, extended_agent_card=True)
        card = AgentCard(
            name="clerk", description="-", version="1", capabilities=capabilities, supported_interfaces=interfaces
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card, extended_agent_card=card)
        routes = create_agent_card_routes(card) + create_jsonrpc_routes(handler, base or "/", enable_v0_3_compat=True)
        return Starlette(
            routes=routes + create_rest_routes(handler, enable_v0_3_compat=True, path_prefix=f"{base}/rest")
        )
