"""A small MCP server on stdio whose tools misbehave on request. It runs as a script, and starts in milliseconds."""

import json
import os
import subprocess
import sys
import time

COMMAND = [sys.executable, "-I", "-S", __file__]


def stdio_route(name, command=COMMAND, more=""):
    return f'\n[routes.{name}]\nkind = "mcp"\ncommand = {json.dumps([str(each) for each in command])}\n{more}\n'


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


class Server:
    """Each public method is a tool. One that returns None doesn't answer."""

    def __init__(self):
        self.received, self.asking, self.request = [], None, None

    def about(self):
        return {"pid": os.getpid(), "cwd": os.getcwd(), "received": self.received}  # noqa: PTH109

    def environment(self):
        with open("/proc/self/environ") as file:  # noqa: PTH123
            return dict(pair.split("=", 1) for pair in file.read().split("\0") if pair)

    def echo(self, **arguments):
        return arguments

    def wait(self):
        if token := self.request["params"].get("_meta", {}).get("progressToken"):
            say(method="notifications/progress", params={"progressToken": token, "progress": 1})

    def ask(self):
        self.asking = self.request["id"]
        say(id=0, method="roots/list")

    def announce(self):
        say(id=self.request["id"], result={})
        say(method="notifications/tools/list_changed")

    def complain(self, text, times=1):
        print(text * times, file=sys.stderr, flush=True)
        return {}

    def die(self):
        print("out of luck", file=sys.stderr)
        sys.exit(3)

    def freeze(self):
        time.sleep(600)

    def babble(self, answers=False):
        print("Listening on stdio", flush=True)
        return {} if answers else None

    def flood(self):
        while True:
            say(method="notifications/message", params={"level": "info", "data": "more"})

    def ramble(self):
        while True:
            sys.stdout.write("a" * 65536)

    def grumble(self):
        while True:
            sys.stderr.write("y\n\n" * 20000)

    def hush(self):
        os.close(1)
        time.sleep(600)

    def breed(self):
        """A child, and a grandchild that leaves its parent and its session. Neither minds SIGTERM."""
        script = "trap '' TERM; setsid sh -c 'sleep 600 & echo $!'; exec sleep 600"
        child = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        return {"pids": [os.getpid(), child.pid, int(child.stdout.readline())]}

    def _take(self, message):
        self.received.append(message)
        self.request, method = message, message.get("method")
        if method is None:
            say(id=self.asking, result=message)
        elif method == "tools/call":
            if (result := getattr(self, message["params"]["name"])(**message["params"]["arguments"])) is not None:
                say(id=message["id"], result={"content": [], "structuredContent": result})
        elif method == "server/discover":
            say(id=message["id"], error={"code": -32601, "message": "Method not found"})
        elif method == "subscriptions/listen":
            meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
            say(method="notifications/subscriptions/acknowledged", params={"_meta": meta})
        elif "id" in message:
            say(id=message["id"], result={"protocolVersion": "2025-06-18"} if method == "initialize" else {})


if __name__ == "__main__":
    server = Server()
    for line in sys.stdin:
        server._take(json.loads(line))
