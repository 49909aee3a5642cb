"""Agents that talk A2A on the official package, linked as the SDK's manual shows."""

from a2a.client import ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Role, SendMessageRequest
from starlette.applications import Starlette

from wake import a2a as wake_a2a
from wake_gateway.demo.serving import serving


class Answering(AgentExecutor):
    def __init__(self, work, as_task):
        self.work, self.as_task = work, as_task

    async def execute(self, context, event_queue):
        if self.as_task:
            await event_queue.enqueue_event(task := new_task_from_user_message(context.message))
            updater = TaskUpdater(event_queue, task.id, task.context_id)
            with wake_a2a.received(context):
                answer = await self.work(context.get_user_input())
                await updater.complete(wake_a2a.link(updater.new_agent_message([new_text_part(answer)])))
            return
        with wake_a2a.received(context):
            answer = await self.work(context.get_user_input())
            reply = wake_a2a.link(new_text_message(answer, context_id=context.context_id))
        await event_queue.enqueue_event(reply)

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def peer(work, *, as_task=False, streaming=False):
    """Serves `await work(text) -> text`. A context manager that gives the URL."""

    def app(url):
        card = AgentCard(
            name="peer",
            description="Answers",
            version="1",
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="answer", name="answer", description="Answers", tags=["test"])],
            capabilities=AgentCapabilities(streaming=streaming),
            supported_interfaces=[AgentInterface(url=f"{url}/", protocol_binding="JSONRPC", protocol_version="1.0")],
        )
        handler = DefaultRequestHandler(Answering(work, as_task), InMemoryTaskStore(), card)
        return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])

    return serving(app)


async def ask(url, question, *, direct=False, **options):
    """The last thing that the agent at `url` says. `direct` is for when no gateway is between."""
    said = ""
    async with wake_a2a.http_client(trust_env=False, **options) as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        message = wake_a2a.link(new_text_message(question, role=Role.ROLE_USER))
        async for reply in client.send_message(SendMessageRequest(message=message)):
            if direct:
                wake_a2a.replied(reply)
            said = get_stream_response_text(reply) or "".join(part.text for part in reply.task.status.message.parts)
    return said
