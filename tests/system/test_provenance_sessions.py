"""A long session through a real gateway: indexed whole and once, and then erased from the index."""

import json

from tests.support.coding_sessions import Conversation
from tests.support.console import Console
from tests.support.stack import Stack, route
from tests.support.upstream import Upstream, tool_call

IBAN = "GB33BUKB20201555555555"
TURNS = 40


def answer(request):
    if request.json.get("method") == "tools/call":
        text = f"Wibblesworth banks at {IBAN}" if request.json["params"]["name"] == "fetch" else "done"
        request.result({"content": [{"type": "text", "text": text}]})
    else:
        request.reply({"type": "message", "content": [{"type": "text", "text": f"Pay {IBAN}"}]})


def test_a_session_is_traced_past_a_screenshot_and_erased_while_the_console_is_open(tmp_path):
    talk = Conversation(1, image_bytes=900_000, image_every=TURNS)
    with Upstream(answer) as upstream:
        toml = route("tools", "mcp", f"{upstream.url}/") + route("llm", "model", upstream.url)
        with Stack(tmp_path, toml) as stack, stack.client("coder") as coder:
            coder.post("/mcp/tools", json=tool_call("fetch"))
            for _ in range(TURNS):
                coder.post("/model/llm/messages", content=talk.turn()).raise_for_status()
            talk.say("user", {"type": "text", "text": f"Wibblesworth banks at {IBAN}"})
            coder.post("/model/llm/messages", content=talk.context()).raise_for_status()
            stack.events("model_call", count=TURNS + 1)
            last = stack.wake_json("log", "tail", "--kind", "model_call", "--search", "wibblesworth")
            assert last["payload"]["input"] == json.loads(talk.context())
            before = stack.wake_json("why", last["id"])
            assert "tool:fetch" in before["origins"]
            assert (stack.home / "index/index.db").stat().st_size < len(talk.context())

            with Console(stack.folder) as console, console.client(console.token()) as page:
                page.get("/api/events").raise_for_status()
                stack.wake("erase", "--search", "wibblesworth", "--reason", "ticket 7", "--yes")
                assert not any(b"wibblesworth" in each.read_bytes().lower() for each in stack.home.glob("index/*"))
                assert page.post("/api/event", json={"id": last["id"]}).json()["erased"].endswith(": ticket 7")
            after = stack.wake_json("why", last["id"])
            assert (after["origins"], len(after["edges"])) == (before["origins"], len(before["edges"]))
            assert after["event"]["erased"]["reason"] == "ticket 7"
            assert stack.wake_json("audit")["findings"] == []
