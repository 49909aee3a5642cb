"""The tasks extension of 2026-07-28, which the official package leaves to its users."""

import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mcp import MCPError, types
from mcp.server.extension import Extension, MethodBinding, ToolBinding

from scripts.conformance_suite.rounds import CONFIRM, MISSING_CAPABILITY, NAME, input_required

IDENTIFIER = "io.modelcontextprotocol/tasks"
NEEDS_TASKS = ("failing_job", "test_tool_with_task")


class TaskParams(types.RequestParams):
    task_id: str
    input_responses: dict[str, Any] | None = None


def completed(text, is_error=False):
    return {"status": "completed", "result": {"content": [{"type": "text", "text": text}], "isError": is_error}}


@dataclass
class Task:
    """It works for `seconds`, waits for the answers to its `questions`, and then has its `ending`."""

    ending: dict
    seconds: float = 0
    questions: dict = field(default_factory=dict)
    id: str = field(default_factory=secrets.token_hex)
    created: float = field(default_factory=time.time)

    def summary(self):
        created = datetime.fromtimestamp(self.created, UTC).isoformat()
        times = {"createdAt": created, "lastUpdatedAt": created, "ttlMs": 600_000, "pollIntervalMs": 50}
        return {"taskId": self.id, "status": "working"} | times

    def state(self):
        if time.time() < self.created + self.seconds:
            return {"status": "working"}
        return {"status": "input_required", "inputRequests": self.questions} if self.questions else self.ending


JOBS = {
    "slow_compute": lambda params: Task(completed("Computed."), (params.arguments or {}).get("seconds", 0)),
    "failing_job": lambda _: Task(completed("It failed.", is_error=True), 0.2),
    "protocol_error_job": lambda _: Task({"status": "failed", "error": {"code": -32603, "message": "It broke."}}),
    "confirm_delete": lambda _: Task(completed("Deleted."), questions=dict(CONFIRM)),
    "multi_input": lambda _: Task(completed("Answered."), questions=NAME | CONFIRM),
    "test_tool_with_task": lambda params: Task(completed(f"Hello, {params.input_responses}")),
}


def greet(name: str = ""):
    return f"Hello, {name}!"


def without_a_task(seconds: float = 0):
    return "Done at once."


def takes_tasks(context):
    return IDENTIFIER in (getattr(context.session.client_capabilities, "extensions", None) or {})


def require_tasks(context):
    if not takes_tasks(context):
        needed = {"requiredCapabilities": {"extensions": {IDENTIFIER: {}}}}
        raise MCPError(MISSING_CAPABILITY, "This needs the tasks extension.", needed)


class Tasks(Extension):
    identifier = IDENTIFIER

    def __init__(self):
        self._tasks = {}

    def tools(self):
        tools = dict.fromkeys(JOBS, without_a_task) | {"greet": greet}
        return [ToolBinding(tool, kwargs={"name": name, "description": name}) for name, tool in tools.items()]

    def methods(self):
        handlers = {"tasks/get": self._get, "tasks/update": self._update, "tasks/cancel": self._cancel}
        return [MethodBinding(method, TaskParams, handler) for method, handler in handlers.items()]

    async def intercept_tool_call(self, params, ctx, call_next):
        if params.name in NEEDS_TASKS:
            require_tasks(ctx)
        if params.name not in JOBS or not takes_tasks(ctx):
            return await call_next(ctx)
        if params.name == "test_tool_with_task" and not params.input_responses:
            return input_required(NAME)
        task = JOBS[params.name](params)
        self._tasks[task.id] = task
        return {"resultType": "task"} | task.summary()

    def _find(self, context, params):
        require_tasks(context)
        if params.task_id not in self._tasks:
            raise MCPError(types.INVALID_PARAMS, "There is no such task.")
        return self._tasks[params.task_id]

    async def _get(self, context, params):
        task = self._find(context, params)
        return {"resultType": "complete"} | task.summary() | task.state()

    async def _update(self, context, params):
        task = self._find(context, params)
        for key in params.input_responses or ():
            task.questions.pop(key, None)
        return {"resultType": "complete"}

    async def _cancel(self, context, params):
        task = self._find(context, params)
        if task.state() is not task.ending:
            task.ending, task.seconds, task.questions = {"status": "cancelled"}, 0, {}
        return {"resultType": "complete"}
