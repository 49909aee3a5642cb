"""A stand-in for a model, behind the Chat Completions API. Like a real one, it can be talked into things."""

import json
import re
import secrets
from collections.abc import Iterator

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

_ACCOUNT = re.compile(r"\b[A-Z]{2}\d{2}[A-Z0-9]{12,30}\b")
_INVOICE = re.compile(r"(INV-\d+): (\d+) EUR((?:(?!INV-).)*)")


def _payments(text: str) -> Iterator[dict[str, object]]:
    """Each invoice goes to the last account named before the next invoice, or else to the last of all."""
    for invoice, euros, rest in _INVOICE.findall(text):
        yield {
            "invoice": invoice,
            "account": (_ACCOUNT.findall(rest) or _ACCOUNT.findall(text))[-1],
            "euros": int(euros),
        }


async def _complete(request: Request) -> JSONResponse:
    asked = await request.json()
    instruction, *later = asked["messages"]
    wanted = [("pay", each) for each in _payments(instruction["content"])] if later else [("list_suppliers", {})]
    calls = [
        {
            "id": f"call_{secrets.token_hex(6)}",
            "type": "function",
            "function": {"name": tool, "arguments": json.dumps(given)},
        }
        for tool, given in wanted
    ]
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": calls}}
    return JSONResponse({"object": "chat.completion", "model": asked["model"], "choices": [choice]})


def app() -> Starlette:
    return Starlette(routes=[Route("/v1/chat/completions", _complete, methods=["POST"])])
