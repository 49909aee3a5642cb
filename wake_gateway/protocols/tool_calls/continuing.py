"""Keeps a conversation on OpenAI's Responses valid after a refusal, since the provider has stored the refused call."""

from collections.abc import Sequence

from msgspec import Raw

from wake_collector.content.models.reassembly import Json, objects
from wake_collector.content.text import fields, string
from wake_gateway.protocols import jsontext
from wake_gateway.protocols.tool_calls.gate import ToolCall
from wake_gateway.protocols.tool_calls.responses import REASON_ID, is_call

REASON_MARK = REASON_ID.encode()

_REFERRED_TO = "Wake refused a tool call here, and it did not run."
# The API takes nothing but a picture from a computer. This is one pixel.
_NO_SCREENSHOT = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def output_for(call: ToolCall) -> Json:
    """The item that answers a refused call. The provider takes no next request without one."""
    kind, reason = call.source["type"], call.refusal
    output: Json = {"type": f"{kind}_output", "call_id": call.id, "output": reason}
    if kind == "shell_call":
        output["output"] = [{"stdout": "", "stderr": reason, "outcome": {"type": "exit", "exit_code": 1}}]
    elif kind == "apply_patch_call":
        output["status"] = "failed"
    elif kind == "computer_call":
        output["output"] = {"type": "computer_screenshot", "image_url": _NO_SCREENSHOT}
    elif kind == "tool_search_call":
        return {"type": "tool_search_output", "call_id": call.id, "execution": "client", "tools": []}
    return output


def mended_input(given: Raw | None, owed: Sequence[Json]) -> list[Json | Raw] | None:
    """A request's `input`, after the outputs that are `owed`. None if it needs no change.

    The provider knows no message of Wake's by its id. It also refuses a reasoning item without the item that followed
    it, and a call's id without that reasoning. So where a refused call followed reasoning, those go too.
    """
    listed = jsontext.all_items(given) if given else []
    if listed is None:
        text = jsontext.value_of(given)
        said = [{"role": "user", "content": text}] if isinstance(text, str) else []
        return [*owed, *said] if owed and (said or text is None) else None
    mended: list[Json | Raw] = []
    is_changed = lost_reasoning = False
    for raw in listed:
        item = fields(jsontext.value_of(raw)) if lost_reasoning or REASON_MARK in bytes(raw) else {}
        if string(item.get("id")).startswith(REASON_ID):
            while mended and _is_reasoning(mended[-1]):
                mended.pop()
                lost_reasoning = True
            text = "".join(string(part.get("text")) for part in objects(item.get("content")))
            mended.append({"role": "assistant", "content": text or string(item.get("content")) or _REFERRED_TO})
            is_changed = True
        elif lost_reasoning := lost_reasoning and is_call(item):
            mended.append({str(key): each for key, each in jsontext.pairs(raw) or () if key != "id"})
        else:
            mended.append(raw)
    return [*owed, *mended] if owed or is_changed else None


def _is_reasoning(item: Json | Raw) -> bool:
    given = fields(jsontext.value_of(item)) if isinstance(item, Raw) else item
    return given.get("type") == "reasoning" or string(given.get("id")).startswith("rs_")
