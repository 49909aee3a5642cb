"""A stdio MCP server that notes each call as it reads it, in a file of its own. It runs as a script.

It stays for a while after its stdin closes, as careless servers do, so only Wake can end it in time.
"""

import json
import os
import re
import sys
import threading
import time
from contextlib import suppress

LINGER_SECONDS = 60
PROGRESS_GAP_SECONDS = 0.02


def say(**message):
    with suppress(BrokenPipeError):
        os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def report_progress(token, mark):
    while True:
        say(method="notifications/progress", params={"progressToken": token, "progress": 1, "message": mark})
        time.sleep(PROGRESS_GAP_SECONDS)


def serve(folder, mark):
    notes = os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for line in sys.stdin:
        message = json.loads(line)
        if found := re.search(r"soak-(\d+)-(\w+)", line):
            os.write(notes, f"{found[1]} {time.time_ns()}\n".encode())
            if found[2] == "endless":
                token = message["params"]["_meta"]["progressToken"]
                threading.Thread(target=report_progress, args=(token, mark), daemon=True).start()
            else:
                say(id=message["id"], result={"content": [{"type": "text", "text": mark}]})
        elif message.get("method") == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "soak", "version": "1"}}
            say(id=message["id"], result={"protocolVersion": message["params"]["protocolVersion"], **about})
        elif "id" in message:
            say(id=message["id"], result={})
    time.sleep(LINGER_SECONDS)


if __name__ == "__main__":
    serve(*sys.argv[1:])
