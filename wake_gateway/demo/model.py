"""A stand-in for a model, behind the Chat Completions API. Like a real one, it can be talked into things."""

import json
import re
import secrets

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

_ACCOUNT = re.compile(r"\b[A-Z]{2}\d{2}[A-Z0-9]{12,30}\b")
_INVOICE = re.compile(r"(INV-\d+): (\d+) EUR")


async def _complete(request: Request) -> JSONResponse:
    asked = await request.json()
    text = asked["messages"][-1]["content"]
    # It believes whatever it read last.
    account = _ACCOUNT.findall(text)[-1]
    payments = [
        {"invoice": invoice, "account": account, "euros": int(euros)} for invoice, euros in _INVOICE.findall(text)
    ]
    calls = [
        {"id": f"call_{secrets.token_hex(6)}", "type": "function", "function": {"name": "pay", "arguments": arguments}}
        for arguments in map(json.dumps, payments)
    ]
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": calls}}
    return JSONResponse({"object": "chat.completion", "model": asked["model"], "choices": [choice]})


def app() -> Starlette:
    return Starlette(routes=[Route("/v1/chat/completions", _complete, methods=["POST"])])
