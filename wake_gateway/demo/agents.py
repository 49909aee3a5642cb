"""The three agents, on the official MCP and A2A packages. All that they know of Wake is a URL and a token."""

import json
import re
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import httpx2
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Role, SendMessageRequest, TaskState
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent
from starlette.applications import Starlette

PATIENCE_SECONDS = 180

type Work = Callable[[str], AsyncIterator[str]]


class DemoAgent:
    """An agent that calls tools, a model and other agents through the gateway."""

    def __init__(self, name: str, gateway: str, tokens: Mapping[str, str]) -> None:
        self._name = name
        self._gateway = gateway
        self._tokens = tokens

    async def call_tool(self, server: str, tool: str, **arguments: object) -> tuple[bool, str]:
        """Returns whether the call succeeded, and the text of its result."""
        url = f"{self._gateway}/mcp/{server}"
        async with self._http() as http, Client(streamable_http_client(url, http_client=http)) as client:
            result = await client.call_tool(tool, arguments)
        return not result.is_error, "".join(part.text for part in result.content if isinstance(part, TextContent))

    async def send_message(self, agent: str, text: str) -> AsyncIterator[str]:
        async with self._http() as http:
            client = await create_client(f"{self._gateway}/a2a/{agent}", ClientConfig(httpx_client=http))
            request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
            async for reply in client.send_message(request):
                if said := get_stream_response_text(reply):
                    yield said

    async def research(self, question: str) -> AsyncIterator[str]:
        _, page = await self.call_tool("web", "fetch_page", url=question.split()[-1])
        yield " ".join(re.sub(r"<[^>]*>", " ", page).split())

    async def bill(self, instruction: str) -> AsyncIterator[str]:
        """The model first looks the suppliers up, and then pays."""
        messages: list[dict[str, Any]] = [{"role": "user", "content": instruction}]
        for server in ("crm", "bank"):
            async with self._http() as http:
                request = {"model": "scripted", "messages": messages}
                reply = await http.post(f"{self._gateway}/model/llm/chat/completions", json=request)
            messages.append(message := reply.raise_for_status().json()["choices"][0]["message"])
            for call in message["tool_calls"]:
                tool, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                succeeded, said = await self.call_tool(server, tool, **arguments)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": said})
                if server == "bank" or not succeeded:
                    yield said
                if not succeeded:
                    return

    def _http(self) -> httpx2.AsyncClient:
        headers = {"authorization": f"Bearer {self._tokens[self._name]}"}
        return httpx2.AsyncClient(headers=headers, trust_env=False, timeout=PATIENCE_SECONDS)


class _Executor(AgentExecutor):
    def __init__(self, work: Work) -> None:
        self._work = work

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        if context.message is None:
            return
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        async for said in self._work(context.get_user_input()):
            await updater.update_status(TaskState.TASK_STATE_WORKING, updater.new_agent_message([new_text_part(said)]))
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id or "", context.context_id or "").cancel()


def agent_app(name: str, work: Work, url: str) -> Starlette:
    card = AgentCard(
        name=name,
        description=f"The demo's {name} agent",
        version="1",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0")],
    )
    handler = DefaultRequestHandler(_Executor(work), InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
