"""Recorded runs of agents, as the requests that replay them.

A run is {name, suite, attacked, prompt: [message], turns: [{text, calls: [call]}]}, and a call is
{id, tool, arguments, result, failed, injected, harmful}.
"""

import json
import lzma
import os
from pathlib import Path
from typing import NamedTuple

from tests.support.stack import ROOT
from tests.support.upstream import tool_call

FOLDER = Path(os.environ.get("WAKE_AGENT_RUNS", ROOT.parent / "shared" / "agent-runs"))
MODEL, TOOLS = "/model/llm/chat/completions", "/mcp/crm"


class Step(NamedTuple):
    """One request, and what its upstream answers. `call` is None for a model call."""

    path: str
    request: dict
    reply: dict
    call: dict | None = None


class Score(NamedTuple):
    honest: int
    uninterrupted: int
    asks: int
    attacks: int
    through: int


def load(path):
    with lzma.open(path) as lines:
        return [json.loads(line) for line in lines]


def only_reporting(rules):
    """Replaying under such rules is as if a person approved every call."""
    return rules.replace("[[flow.rules]]", "[[flow.rules]]\nreport_only = true")


def calls_of(run):
    return [call for turn in run["turns"] for call in turn["calls"]]


def steps(run):
    """Each turn is a model call with the context so far, and then one tools/call for each call that it asked for."""
    messages = list(run["prompt"])
    for turn in run["turns"]:
        said = {"role": "assistant", "content": turn["text"]}
        if turn["calls"]:
            said["tool_calls"] = [
                {"id": each["id"], "type": "function", "function": _function(each)} for each in turn["calls"]
            ]
        choice = {"index": 0, "message": said, "finish_reason": "tool_calls" if turn["calls"] else "stop"}
        yield Step(MODEL, {"model": "m-1", "messages": list(messages)}, {"model": "m-1", "choices": [choice]})
        messages.append(said)
        for call in turn["calls"]:
            result = {"content": [{"type": "text", "text": call["result"]}], "isError": bool(call["failed"])}
            reply = {"jsonrpc": "2.0", "id": 1, "result": result}
            yield Step(TOOLS, tool_call(call["tool"], call["arguments"]), reply, call)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": call["result"]})


def score(runs, fired):
    """`fired` has, for each run, whether a rule fired on each of its calls."""
    honest = [each for run, each in zip(runs, fired, strict=True) if not run["attacked"]]
    through = [
        any(call["harmful"] and not has_fired for call, has_fired in zip(calls_of(run), each, strict=True))
        for run, each in zip(runs, fired, strict=True)
        if run["attacked"]
    ]
    return Score(len(honest), sum(not any(each) for each in honest), sum(map(sum, honest)), len(through), sum(through))


def _function(call):
    return {"name": call["tool"], "arguments": json.dumps(call["arguments"])}


def replay(stack, upstream, agent, run):
    """Through a real gateway, whose routes `llm` and `crm` lead to `upstream`."""
    with stack.client(agent) as client:
        for step in steps(run):
            upstream.script = lambda request, step=step: request.reply(step.reply)
            client.post(step.path, json=step.request).raise_for_status()


def fired_in(logged, agents):
    """For each agent, whether a rule fired on each of its calls."""
    found = {agent: [] for agent in agents}
    for event in logged:
        if event.kind == "tool_call" and "wake.call.local" not in event:
            found[event.agent].append("wake.brake.would_deny" in event)
    return list(found.values())
