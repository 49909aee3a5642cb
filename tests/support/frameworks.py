"""Models that follow a script, for LangChain and the OpenAI Agents SDK, with their own tracing kept local."""

import inspect
import itertools
import json
import os
from contextlib import contextmanager

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from tests.support.intake import Served

NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
}
os.environ.update(NO_TELEMETRY)


class ScriptedChat(BaseChatModel):
    """`script(messages)` gives a text, or a list of (tool, arguments). Ids of calls repeat from one run to the next."""

    script: object
    model_name: str = "scripted"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        answer = self.script(messages)
        if isinstance(answer, str):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(answer))])
        calls = [{"name": n, "args": args, "id": f"call_{len(messages)}_{i}"} for i, (n, args) in enumerate(answer)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def in_turn(*answers):
    """A script that gives the answer for the number of turns so far. One that is a function gets the last result."""

    def script(messages):
        answer = answers[sum(message.type == "ai" for message in messages)]
        return answer(messages[-1].text) if inspect.isfunction(answer) else answer

    return script


class OpenAIMock(Served):
    """The Responses and Chat Completions APIs. `scripts[model]` holds the answers by turn, as `in_turn` takes them."""

    def __init__(self, **scripts):
        super().__init__()
        self.scripts = scripts
        self.asked = []
        self.turns = {}
        self.ids = itertools.count()

    def model(self, name, api="responses"):
        from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        client = AsyncOpenAI(base_url=self.url, api_key="none", http_client=DefaultAsyncHttpxClient(trust_env=False))
        return (OpenAIResponsesModel if api == "responses" else OpenAIChatCompletionsModel)(name, client)

    def answer(self, request, body):
        asked = json.loads(body)
        self.asked.append(asked)
        items, model = asked.get("input") or asked["messages"], asked["model"]
        # The model's earlier turns are known by the ids of the calls that it made in them.
        turn = len({self.turns[key] for key in tuple(self.turns) if key.startswith(model) and key in body.decode()})
        answer = self.scripts[model][turn]
        if inspect.isfunction(answer):
            last = items[-1].get("output") or items[-1].get("content")
            answer = answer(last if isinstance(last, str) else last[0]["text"])
        number = next(self.ids)
        calls = [] if isinstance(answer, str) else answer
        calls = [(f"{model}-{number}-{i}.", name, json.dumps(args)) for i, (name, args) in enumerate(calls)]
        self.turns.update((call[0], number) for call in calls)
        shape = _response if "input" in asked else _completion
        whole, events = shape(number, model, None if calls else answer, calls)
        if not asked.get("stream"):
            return 200, whole, {"content-type": "application/json"}
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return 200, stream.encode(), {"content-type": "text/event-stream"}


def _response(number, model, text, calls):
    output = [
        {"type": "function_call", "id": f"fc_{number}_{i}", "call_id": call_id, "name": name, "arguments": arguments}
        for i, (call_id, name, arguments) in enumerate(calls)
    ]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": content}
    usage = {
        "input_tokens": 7,
        "output_tokens": 3,
        "total_tokens": 10,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": model, "status": "completed"}
    whole |= {"output": output or [message], "usage": usage}
    return whole, [{"type": "response.completed", "sequence_number": 0, "response": whole}]


def _completion(number, model, text, calls):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"index": i, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for i, (call_id, name, arguments) in enumerate(calls)
        ]
    head = {"id": f"chat_{number}", "created": 0, "model": model}
    head["usage"] = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]}
    return whole, [{**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}]


@contextmanager
def openai_processor(recorder, quarantine=None):
    """Wake as the Agents SDK's only trace processor, so that nothing is exported."""
    from agents import set_trace_processors

    from wake.openai_agents import install

    set_trace_processors([])
    try:
        yield install(recorder, quarantine=quarantine)
    finally:
        set_trace_processors([])
        recorder.flush(90)
