"""A Claude Code session: its agent, its subagents and their tool uses, from the stream and from the hooks."""

from collections.abc import Iterator
from typing import Any, Final

from claude_agent_sdk import AssistantMessage, ResultMessage, SystemMessage, ToolResultBlock, ToolUseBlock, UserMessage

from wake._tracing.runs import MAX_NAME_CHARACTERS, USER, Run, Scope
from wake._tracing.scope import current
from wake.claude_agent_sdk.conversation import Conversation
from wake.claude_agent_sdk.uses import DEFAULT_SUBAGENT, AnyInstance, ToolUse
from wake.recorder import Adapter

MAX_OPEN_USES: Final = 4096
SEND_MESSAGE: Final = "SendMessage"


class Session:
    """One session's state. `readers` counts its open streams, and `lagging` says that a wait for one timed out."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.main = Conversation(adapter.start(current()))
        self.uses: dict[str, ToolUse] = {}
        self.readers = 0
        self.lagging = False
        self._has_prompt_hook = False
        # Every origin that may be behind a tool use that the stream hasn't shown yet.
        self.origins: frozenset[str] = frozenset()
        # A subagent is known to the stream by the tool use that started it, and to hooks and tasks by its agent_id.
        self._by_use: dict[str, Conversation] = {}
        self._by_agent_id: dict[str, Conversation] = {}
        self._working: set[Conversation] = set()
        # Subagents that another process started, which only their next message says the instance of.
        self._revived: list[tuple[ToolUse, dict[str, Any]]] = []

    @property
    def busy(self) -> bool:
        return bool(self.readers or self._working) or not all(use.call.ended for use in list(self.uses.values()))

    def begin(self, within: Scope | None, prompt: object) -> None:
        """A stream begins. Unless it is read inside some other run, it goes on in the last one's trace."""
        run = self._adapter.start(within)
        if within is None:
            run.trace, run.place = self.main.run.trace, self.main.run.place
        self.main.continue_in(run)
        self.readers += 1
        if not self._has_prompt_hook:
            self.main.prompt(prompt)

    def submitted(self, prompt: str) -> None:
        """Takes a prompt from a hook. Claude Code's own notices of finished tasks come this way too."""
        self._has_prompt_hook = True
        if not (self.origins - {USER} and prompt.startswith("<task-notification>")):
            self.main.prompt(prompt)

    def abort(self, only: Conversation | None = None) -> None:
        """Records what is still open, in one conversation or in all."""
        for conversation in (only,) if only else (self.main, *self._by_use.values()):
            conversation.end_response()
        for use in list(self.uses.values()):
            if only is None or use.asker is only:
                use.abort()

    def hooked(
        self, id: str, tool: str, input: dict[str, Any], agent_id: str | None, agent_type: str | None
    ) -> ToolUse:
        caller = self._by_agent_id.get(agent_id) if agent_id else self.main
        if (use := self.uses.get(id)) is None:
            use = self._open(caller.run if caller else self.any_instance(self._name(agent_type)), id, tool, input)
        use.agent_id = agent_id
        self._match(use)
        return use

    def names(self, use: ToolUse) -> list[str]:
        """Every name by which a halt covers the use."""
        caller, receiver = self._by_agent_id.get(use.agent_id or ""), self.receiver(use)
        return [*(caller or use.call).run.names(), *([receiver] if receiver else [])]

    def receiver(self, use: ToolUse) -> str | None:
        """The agent that the use would start."""
        return self._name(use.subagent_type) if use.subagent_type else None

    def any_instance(self, agent: str) -> Run:
        return AnyInstance(self.main.run, agent, self._instances)

    def read(self, message: object) -> None:
        self.lagging = False
        if isinstance(message, AssistantMessage):
            self._on_response(self._conversation(message.parent_tool_use_id), message)
        elif isinstance(message, UserMessage) and not isinstance(message.content, str):
            for block in message.content:
                if isinstance(block, ToolResultBlock):
                    self._on_result(self._conversation(message.parent_tool_use_id), block, message.tool_use_result)
        elif isinstance(message, SystemMessage):
            self._on_system(message.subtype, message.data)
        elif isinstance(message, ResultMessage):
            self.abort(self.main)

    def _name(self, subagent_type: str | None) -> str:
        return f"{self.main.run.agent}/{subagent_type or DEFAULT_SUBAGENT}"[:MAX_NAME_CHARACTERS]

    def _instances(self) -> Iterator[str]:
        for subagent in list(self._by_use.values()):
            yield subagent.run.name
        for use in list(self.uses.values()):
            if use.subagent_type and not use.refusal:
                yield f"{self.receiver(use)}#{use.id}"
        quarantine = self._adapter.quarantine
        if f"tool:{SEND_MESSAGE}" in self.origins and quarantine and not isinstance(rules := quarantine.rules(), str):
            # A message can revive an instance that this process never saw start.
            stopped = [*(halt.agents for halt in rules.halts), *(rule.lock for rule in rules.quarantines)]
            yield from (name for names in stopped for name in names if name.startswith(f"{self.main.run.agent}/"))

    def _open(self, run: Run, id: str, tool: str, input: dict[str, Any]) -> ToolUse:
        if len(self.uses) >= MAX_OPEN_USES:
            self.uses.pop(next(iter(self.uses))).abort()
        use = self.uses[id] = ToolUse(run, id, tool, input)
        use.call.step.upstream |= self.origins | ({USER} if self.main.run.faces_user else set())
        self.origins |= set(use.call.origins)
        if use.subagent_type:
            self.origins |= {f"agent:{run.agent}", f"agent:{self.receiver(use)}"}
        return use

    def _match(self, use: ToolUse) -> None:
        if use.agent_id and use.asker and use.asker.run.instance:
            self._by_agent_id.setdefault(use.agent_id, use.asker)

    def _conversation(self, started_by: str | None) -> Conversation:
        if started_by is None:
            return self.main
        if started_by not in self._by_use:
            if use := self.uses.get(started_by):
                self._start(use, {}, started_by)
            elif len(self._revived) == 1:
                self._start(*self._revived.pop(), started_by)
            else:
                self._by_use[started_by] = Conversation(self.any_instance(self._name("resumed")))
        return self._by_use[started_by]

    def _on_response(self, conversation: Conversation, message: AssistantMessage) -> None:
        response = conversation.respond(message)
        self.origins |= response.upstream
        for block in message.content:
            if isinstance(block, ToolUseBlock):
                use = self.uses.get(block.id) or self._open(conversation.run, block.id, block.name, block.input)
                use.asked_by(conversation, response)
                self._match(use)

    def _on_result(self, conversation: Conversation, result: ToolResultBlock, details: object) -> None:
        if (use := self.uses.get(result.tool_use_id)) is None:
            return
        details = details if isinstance(details, dict) else {}
        if use.subagent_type and details.get("agentId"):
            self._by_agent_id.setdefault(details["agentId"], self._conversation(use.id))
        del self.uses[use.id]
        if use.started:
            use.started.in_background |= details.get("status") == "async_launched"
            if not use.started.in_background:
                self._finish(use.started, result.content, "failed" if result.is_error else "completed")
        elif use.tool == SEND_MESSAGE and not result.is_error:
            to = str(use.input.get("to"))
            if receiver := self.main if to == "main" else self._by_agent_id.get(to):
                receiver.receive_from(conversation, use.input.get("message"), use.call.step)
        conversation.add_inputs(use.end(result))

    def _on_system(self, subtype: str, data: dict[str, Any]) -> None:
        if subtype == "init":
            self.main.add_inputs()
        elif subtype == "task_started":
            use = self.uses.get(data.get("tool_use_id", ""))
            # A shell command left in the background is a task too.
            if use is None or use.started or not (use.subagent_type or data.get("subagent_type")):
                return
            if use.tool == SEND_MESSAGE and data.get("task_id") not in self._by_agent_id:
                self._revived.append((use, data))
            else:
                self._start(use, data, use.id)
        elif subagent := self._by_agent_id.get(data.get("task_id", "")):
            patch = data.get("patch") or {}
            subagent.in_background |= bool(patch.get("is_backgrounded"))
            if subtype == "task_notification":
                self._finish(subagent, data.get("summary"), data.get("status"))
            elif patch.get("status") == "killed":
                # No notification need follow.
                self._finish(subagent, None, "stopped")

    def _start(self, use: ToolUse, task: dict[str, Any], instance_id: str) -> None:
        """A tool use has started a subagent, or resumed one, which stays the instance that it was."""
        asker = use.asker or self._by_agent_id.get(use.agent_id or "", self.main)
        if subagent := self._by_agent_id.get(task.get("task_id", "")):
            subagent.run.trace = asker.run.trace
        else:
            name = self._name(task.get("subagent_type") or use.subagent_type)
            subagent = Conversation(self._adapter.start(use.call, name, instance_id))
            subagent.run.opening, subagent.run.call = (), None
        if agent_id := task.get("task_id"):
            self._by_agent_id[agent_id] = subagent
        use.started = self._by_use[instance_id] = subagent
        self._working.add(subagent)
        subagent.asker, subagent.in_background, subagent.said = asker, bool(task.get("is_backgrounded")), ""
        subagent.receive_from(asker, task.get("prompt", use.input.get("prompt")), use.call.step)
        subagent.add_inputs()

    def _finish(self, subagent: Conversation, summary: object, status: object) -> None:
        if subagent in self._working and subagent.asker:
            self._working.remove(subagent)
            self.abort(subagent)
            answer = (subagent.said if status == "completed" else None) or summary
            subagent.asker.receive_from(subagent, answer, subagent.last, status=status)
            subagent.suspend()
