"""What a busy gateway freezes is freed all the same: by leaving no cycles, or else by a full collection."""

import asyncio
import gc
import json
import subprocess
import sys

import pytest

from tests.support.ports import free_port
from tests.support.rig import Rig, rpc
from tests.support.stack import route
from wake_gateway.config.values import Address
from wake_gateway.transport.listener import Listeners
from wake_gateway.transport.pool import Pool

ANSWER = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": []}}).encode()
WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER)
STREAM = b'HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {"choices":[]}\n\n'
CHAT = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "word " * 5000}]}
CALLS = [
    ("/mcp/crm", rpc("tools/call", name="lookup"), WHOLE),
    ("/mcp/crm", rpc("tools/call", name="lookup"), b"not HTTP"),
    ("/mcp/crm", {}, WHOLE),
    ("/a2a/peer", rpc("SendMessage", message={"messageId": "1", "parts": [{"text": "Hello"}]}), WHOLE),
    ("/model/llm/chat/completions", CHAT, STREAM),
]
LEAK = """
import gc, sys, weakref
from wake_gateway.runtime.garbage import MANY_CONNECTIONS, GarbageSchedule
class Node: pass
schedule, node = GarbageSchedule(), Node()
node.itself, is_alive = node, weakref.ref(node)
schedule.step(MANY_CONNECTIONS)
del node
schedule.step(MANY_CONNECTIONS)
print(bool(is_alive()))
heap = [[] for _ in range(2 * sys.getallocatedblocks())]
schedule.step(0)
print(bool(is_alive()))
"""


@pytest.mark.parametrize(("target", "body", "reply"), CALLS)
def test_a_call_and_its_connections_leave_no_cycle(tmp_path, target, body, reply):
    upstream, port, text = free_port(), free_port(), json.dumps(body).encode()
    toml = "".join(
        route(*each, f"http://127.0.0.1:{upstream}") for each in (("crm", "mcp"), ("peer", "a2a"), ("llm", "model"))
    )

    async def answer(reader, writer):
        await reader.read(1 << 20)
        writer.write(reply)
        if reply is STREAM:
            while await reader.read(1 << 20):
                pass
        writer.close()

    async def call(listeners, pool, head):
        await listeners.listen("listen", Address(f"127.0.0.1:{port}"), None)
        async with await asyncio.start_server(answer, "127.0.0.1", upstream):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(head.encode() + text)
            assert (await reader.read(1 << 20)).startswith(b"HTTP/1.1 ")
            writer.close()
            while listeners.count():
                await asyncio.sleep(0.001)
        pool.close_idle(float("inf"))
        listeners.stop_accepting()
        await asyncio.sleep(0)

    with Rig(tmp_path, toml) as rig:
        listeners = Listeners(rig.gateway, pool := Pool(None), None)
        head = f"POST {target} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {rig.token('support')}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(text)}\r\n\r\n"
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            rig.run(call(listeners, pool, head))
            gc.collect()
            left = {type(each).__name__ for each in gc.garbage if str(type(each).__module__).startswith("wake")}
        finally:
            gc.set_debug(0)
            gc.garbage.clear()

    assert left == set()


def test_a_frozen_cycle_is_freed_once_the_heap_has_doubled():
    assert subprocess.run([sys.executable, "-c", LEAK], capture_output=True, text=True).stdout == "True\nFalse\n"
