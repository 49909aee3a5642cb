"""The fixture's tools that answer `input_required`."""

from mcp import MCPError, types
from mcp.server.mcpserver import Context

MISSING_CAPABILITY = -32021
ROOTS = {"method": "roots/list", "params": {}}
SAMPLING = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": {"type": "text", "text": "Say hello."}}], "maxTokens": 50},
}


def question(field, kind="string"):
    schema = {"type": "object", "properties": {field: {"type": kind}}, "required": [field]}
    return {"method": "elicitation/create", "params": {"message": f"Your {field}?", "requestedSchema": schema}}


def input_required(requests, state=None):
    return types.InputRequiredResult.model_validate({"inputRequests": requests, "requestState": state})


def asking(*rounds, keeps_state=False):
    """A tool that asks each round's questions until they are answered."""

    def tool(context: Context):
        step, answers = int(context.request_state or 0), context.input_responses or {}
        step += rounds[step].keys() <= answers.keys()
        if step == len(rounds):
            return f"state-ok: {answers}"
        return input_required(rounds[step], str(step) if keeps_state else None)

    return tool


def within_capabilities(context: Context):
    offers = {"sampling": SAMPLING, "elicitation": question("name")}
    requests = {name: request for name, request in offers.items() if getattr(context.client_capabilities, name, None)}
    return input_required(requests) if requests and not context.input_responses else "Done."


def needing_sampling(context: Context):
    if not getattr(context.client_capabilities, "sampling", None):
        raise MCPError(MISSING_CAPABILITY, "This tool needs sampling.", {"requiredCapabilities": {"sampling": {}}})
    return "Done."


NAME = {"user_name": question("name")}
CONFIRM = {"confirm": question("ok", "boolean")}
TOOLS = {
    f"test_input_required_result_{name}": tool
    for name, tool in {
        "elicitation": asking(NAME),
        "sampling": asking({"capital_question": SAMPLING}),
        "list_roots": asking({"client_roots": ROOTS}),
        "request_state": asking(CONFIRM, keeps_state=True),
        "tampered_state": asking(CONFIRM, keeps_state=True),
        "multiple_inputs": asking(NAME | {"greeting": SAMPLING, "client_roots": ROOTS}, keeps_state=True),
        "multi_round": asking({"step1": question("name")}, {"step2": question("color")}, keeps_state=True),
        "capabilities": within_capabilities,
    }.items()
} | {"test_streaming_elicitation": asking(NAME), "test_missing_capability": needing_sampling}
