"""Records LangChain and LangGraph: model calls, tool calls and retrievals, and stops a halted agent's tool calls."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Final, TypeVar, cast
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, ContentBlock, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from wake import stop
from wake._tracing import contexts, scope
from wake._tracing.contexts import ASSISTANT, TOOL, ContextMessage
from wake._tracing.payloads import to_json
from wake._tracing.runs import USER, Call, Run, Scope, tool_origin
from wake.quarantine import Quarantine
from wake.recorder import Adapter, Recorder, shielded

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langgraph.prebuilt.tool_node import ToolCallRequest


NODE: Final = "wake.langgraph.node"

T = TypeVar("T")

# On Python 3.10, LangChain hands an async node or tool no context, so the calls inside would lose their handler and
# parent. It does call the handler in the task that goes on to run them, where the handler leaves this trail.
_LOSES_CONTEXT: Final = sys.version_info < (3, 11)
_trail: ContextVar[tuple[tuple[WakeCallbackHandler, UUID], ...]] = ContextVar("wake.langchain_trail", default=())


class _Installed:
    """Stands in for the ContextVar that LangChain asks for, whose value wouldn't reach other threads."""

    handler: WakeCallbackHandler | None = None

    def get(self) -> WakeCallbackHandler | None:
        trail = _open_trail()
        return trail[-1][0] if trail else self.handler


_installed = _Installed()


class WakeCallbackHandler(Adapter, BaseCallbackHandler):
    """The adapter for LangChain. Pass it in a run's `callbacks`, or `install()` it for every run in the process."""

    # Otherwise async runs call the handler on other threads, outside the context that says which run is current.
    run_inline = True
    # So that a refusal stops the tool. Nothing else here raises.
    raise_error = True

    def __init__(self, recorder: Recorder, quarantine: Quarantine | None = None) -> None:
        Adapter.__init__(self, recorder, quarantine)
        self._scopes: dict[UUID, Run | Call] = {}
        self._own_runs: dict[UUID, Run] = {}
        self._callers: dict[UUID, UUID | None] = {}

    def install(self) -> WakeCallbackHandler:
        """Records every run in the process that isn't given a handler of Wake's, in place of any installed before."""
        _installed.handler = self
        return self

    def uninstall(self) -> None:
        if _installed.handler is self:
            _installed.handler = None

    def wrap_tool_call(self, request: ToolCallRequest, execute: Callable[[ToolCallRequest], T]) -> T | ToolMessage:
        """For a ToolNode or a middleware: answers a call that a halt covers with the refusal, and doesn't run it."""
        return self._refuse(request) or execute(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[T]]
    ) -> T | ToolMessage:
        return self._refuse(request) or await execute(request)

    def middleware(self) -> AgentMiddleware[Any, Any]:
        """The two wrappers as a middleware for `create_agent`."""
        from langchain.agents.middleware import AgentMiddleware

        hooks = {hook.__name__: staticmethod(hook) for hook in (self.wrap_tool_call, self.awrap_tool_call)}
        return cast("AgentMiddleware[Any, Any]", type("WakeMiddleware", (AgentMiddleware,), hooks)())

    @shielded
    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **about: Any) -> None:
        self._scopes[run_id] = self._run_for(run_id, about.get("parent_run_id"))
        # The outermost chain may be a stream, and its task then goes on to code that is no part of it.
        if about.get("parent_run_id"):
            self._leave_trail(run_id)

    @shielded
    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._close(run_id)

    @shielded
    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        # LangChain reports no end for a call that is cancelled with its chain.
        for call_id, caller in list(self._callers.items()):
            if caller == run_id:
                self.on_tool_error(error, run_id=call_id)
        self._close(run_id)

    @shielded
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **about: Any
    ) -> None:
        run = self._run_for(run_id, about.get("parent_run_id"))
        self._open(run_id, contexts.model_call(run, _model(serialized, about), messages[0], _read), about)

    @shielded
    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: UUID, **about: Any) -> None:
        self.on_chat_model_start(serialized, [[HumanMessage(prompt) for prompt in prompts]], run_id=run_id, **about)

    @shielded
    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if call := self._close(run_id):
            generations = [each for batch in response.generations for each in batch]
            answers = [getattr(each, "message", None) or AIMessage(each.text) for each in generations]
            for answer in answers:
                _note_answer(call, answer)
            records = [_read(answer).record for answer in answers]
            texts = [(answer.content, [asked["args"] for asked in answer.tool_calls]) for answer in answers]
            call.end(records[0] if len(records) == 1 else records, text=texts)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **about: Any) -> None:
        """Raises AgentHalted if a halt covers the call, which then doesn't run, however it was made."""
        self._start_tool(serialized, input_str, run_id, about)
        if self.quarantine is None:
            return
        call = self._scopes.get(run_id)
        # A fault in recording leaves no call, and must neither stop the agent nor let a halted one through.
        refusal = (call.run if isinstance(call, Call) else self.recorder.current_run()).refusal(self.quarantine)
        if refusal:
            if refused := self._close(run_id):
                refused.refuse(refusal)
            raise stop.AgentHalted(*refusal)

    @shielded
    def _start_tool(self, serialized: Any, input_str: str, run_id: UUID, about: dict[str, Any]) -> None:
        run = self._run_for(run_id, about.get("parent_run_id"))
        name = (serialized or {}).get("name") or about.get("name") or "unknown"
        arguments = input_str if about.get("inputs") is None else about["inputs"]
        self._open(run_id, _tool_call(run, name, arguments, about.get("tool_call_id")), about)
        self._leave_trail(run_id)

    @shielded
    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if call := self._close(run_id):
            if not isinstance(output, ToolMessage):
                call.end(output)
                return
            if output.status == "error":
                call.fields["error"] = output.content
            call.end(output.content)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **about: Any) -> None:
        self.on_tool_start({"name": about.get("name") or "retriever"}, query, run_id=run_id, **about)

    @shielded
    def on_retriever_end(self, documents: Sequence[Document], *, run_id: UUID, **_: Any) -> None:
        if call := self._close(run_id):
            found = [{"content": each.page_content, "metadata": each.metadata} for each in documents]
            call.end(found, text=[each.page_content for each in documents])

    @shielded
    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if call := self._close(run_id):
            call.fail(error)

    on_llm_error = on_retriever_error = on_tool_error

    def _leave_trail(self, run_id: UUID) -> None:
        if _LOSES_CONTEXT and asyncio._get_running_loop():
            _trail.set((*_open_trail(), (self, run_id)))

    def _within(self, parent_id: UUID | None) -> Scope | None:
        return scope.innermost(self._scopes.get(parent_id) if parent_id else None, scope.current())

    def _run_for(self, run_id: UUID, parent_id: UUID | None) -> Run:
        within = self._within(parent_id)
        run = self._run_in(within)
        if run is not within:
            self._own_runs[run_id] = run
        return run

    def _run_in(self, within: Scope | None) -> Run:
        return within if isinstance(within, Run) and within.recorder is self.recorder else self.start(within)

    def _open(self, run_id: UUID, call: Call, about: dict[str, Any]) -> None:
        if node := (about.get("metadata") or {}).get("langgraph_node"):
            call.attributes[NODE] = str(node)
        self._scopes[run_id] = call
        self._callers[run_id] = about.get("parent_run_id") or next((id for _, id in reversed(_open_trail())), None)

    def _close(self, run_id: UUID) -> Call | None:
        self._callers.pop(run_id, None)
        closed, run = self._scopes.pop(run_id, None), self._own_runs.pop(run_id, None)
        if isinstance(closed, Call):
            return closed
        if run:
            run.end()
        return None

    def _refuse(self, request: ToolCallRequest) -> ToolMessage | None:
        if self.quarantine is None:
            return None
        asked, run = request.tool_call, None
        try:
            callbacks = (getattr(request.runtime, "config", None) or {}).get("callbacks")
            run = self._run_in(self._within(getattr(callbacks, "parent_run_id", None)))
            refusal = run.refusal(self.quarantine)
        except Exception as error:
            self.recorder.count_failure(error)
            refusal = stop.CHECK_FAILED
        if refusal is None:
            return None
        self._record_refusal(run, request, refusal)
        return ToolMessage(refusal.text, tool_call_id=asked["id"] or "", name=asked["name"], status="error")

    @shielded
    def _record_refusal(self, run: Run | None, request: ToolCallRequest, refusal: stop.Refusal) -> None:
        asked = request.tool_call
        _tool_call(run or Run(self.recorder), asked["name"], asked["args"], asked["id"]).refuse(refusal)

    def __deepcopy__(self, _memo: object) -> WakeCallbackHandler:
        """A copy of a configuration still reports to the one recorder."""
        return self


def _tool_call(run: Run, name: str, arguments: object, call_id: str | None) -> Call:
    # Code that runs a model's tool calls itself often passes on the arguments alone.
    asker = run.recall(("asked", call_id)) if call_id else run.recall(_request_key(name, arguments), anywhere=False)
    call = run.tool_call(name, arguments, [asker] if asker else None, call_id)
    if call_id:
        run.remember(("result", call_id), call.step)
    return call


def _request_key(name: str, arguments: object) -> tuple[str, str, int]:
    return "request", name, hash(to_json(arguments))


def _note_answer(call: Call, answer: AIMessage) -> None:
    remember = functools.partial(call.run.remember, step=call.step)
    if answer.id:
        remember(("message", answer.id))
    for asked in answer.tool_calls:
        remember(("asked", asked["id"]))
        remember(_request_key(asked["name"], asked["args"]))
    call.count_tokens(answer.usage_metadata)
    # A tool that ran at the provider, such as web search, makes no callback: its result enters inside the answer.
    for block in () if isinstance(answer.content, str) else _blocks(answer):
        if block["type"] == "server_tool_call":
            call.enter(tool_origin(block.get("name") or "unknown"))


def _blocks(answer: AIMessage) -> Sequence[ContentBlock]:
    """In LangChain's standard form. A block that it can't translate must not cost the event."""
    try:
        return answer.content_blocks
    except Exception:
        return ()


def _read(message: BaseMessage) -> ContextMessage:
    content = message.content
    if isinstance(message, AIMessage):
        record: dict[str, object] = {"role": ASSISTANT, "content": content}
        if message.tool_calls:
            record["tool_calls"] = message.tool_calls
        return ContextMessage(ASSISTANT, ("message", message.id) if message.id else None, content, record)
    if isinstance(message, ToolMessage):
        record = {"role": TOOL, "content": content, "tool_call_id": message.tool_call_id}
        return ContextMessage(TOOL, ("result", message.tool_call_id), content, record, message.name or "unknown")
    role = USER if isinstance(message, HumanMessage) else getattr(message, "role", message.type)
    return ContextMessage(role, None, content, {"role": role, "content": content})


def _model(serialized: Any, about: dict[str, Any]) -> str | None:
    parameters = about.get("invocation_params") or {}
    named = (about.get("metadata") or {}).get("ls_model_name") or parameters.get("model")
    return cast("str | None", named or parameters.get("model_name") or (serialized or {}).get("name"))


def _locate() -> Run | Call | None:
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    run_id, found = getattr(callbacks, "parent_run_id", None), None
    if run_id:
        for handler in getattr(callbacks, "handlers", ()):
            if isinstance(handler, WakeCallbackHandler):
                found = scope.innermost(found, handler._scopes.get(run_id))
    for handler, run_id in _open_trail()[-1:]:
        found = scope.innermost(found, handler._scopes.get(run_id))
    return found


def _open_trail() -> list[tuple[WakeCallbackHandler, UUID]]:
    return [(handler, run_id) for handler, run_id in _trail.get() if run_id in handler._scopes]


scope.locators.append(_locate)
register_configure_hook(cast("Any", _installed), inheritable=True, handle_class=WakeCallbackHandler)
