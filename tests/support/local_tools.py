"""Replies that call local tools, and what an agent makes of them."""

import asyncio
import json
import random

from tests.support import model_clients
from tests.support.brakes import OPERATOR, eventually
from tests.support.model_calls import ask
from tests.support.model_streams import Maker
from tests.support.providers import AWS, DIALECTS
from wake_gateway.protocols.frames import AwsSplitter

APIS = ("chat", "responses", "messages", "invoke", "gemini", "converse", "ollama")
SECRET = "zq"
"""Each character of it is in a refused call's arguments, and in no pair elsewhere in a reply."""
WIPE, LIST, PUSH = (("Bash", {"command": each}) for each in (f"rm {SECRET * 20}", "ls", "git push"))
READ = ("Read", {"path": "é😀.txt", "lines": [1, 2.5]})


def rule(name, more="", tools="local:Bash"):
    return f'\n[[rules]]\nid = "{name}"\ntools = ["{tools}"]\n{more}\n'


NO_RM = rule("no-rm", "when = 'args.command.startsWith(\"rm\")'")
ASK_PUSH = rule("push", 'when = \'args.command.contains("push")\'\naction = "ask"')


def stream_of(api, calls, seed=0, text="Let me look."):
    return getattr(Maker(random.Random(seed), text, calls), api)()


def begun(rig, api, agent="support", **members):
    members |= {"stream_options": {"include_usage": True}} if api == "chat" else {}
    return ask(rig, agent, api, stream=True, **members).begin(content_type=DIALECTS[api].media_type)


def run(rig, api, *calls, agent="support", **members):
    """What the API's official client reads in a streamed reply with these calls."""
    return read(api, begun(rig, api, agent, **members).chunk(stream_of(api, calls)).finish().body)


def fed(rig, api, events, **members):
    talk = begun(rig, api, **members)
    for event in events:
        talk.chunk(event if isinstance(event, bytes) else DIALECTS[api].frame(event))
    return talk


_canned, _clients = model_clients.Canned(), {}


def read(api, body, stream=True):
    _canned.chunks, _canned.media_type = [body], DIALECTS[api].media_type if stream else "application/json"
    with model_clients.offline():
        if api not in _clients:
            _clients[api] = model_clients.CLIENTS[api]("http://127.0.0.1:9", "key", _canned)
        return _clients[api](stream)


def plain(api, body):
    """With AWS's frames and base64 undone."""
    if DIALECTS[api].media_type == AWS and body[:1] == b"\0":
        body = b"".join(event.data for event in AwsSplitter().feed(body))
    return body.decode()


def held(rig, talk, count=1):
    """Ends the upstream's reply. Gives the ids of the requests for approval, and a function that waits for the end."""

    async def requests():
        found = await rig.brake.approvals.approvals(OPERATOR)
        return len(found) >= count and talk.exchange._local._waiting[-1].hold.unanswered and found

    async def start():
        return asyncio.ensure_future(talk.exchange.prepare_end()), await eventually(requests)

    def finish():
        rig.run(judging)
        if (reply := talk.exchange.reply_end()) is not None:
            talk.body += reply.body
        return talk.hang_up()

    talk.inject = lambda frame: setattr(talk, "body", talk.body + frame)
    judging, found = rig.run(start())
    return {json.loads(each.arguments)["command"]: each.id for each in found}, finish


def answer(rig, name, how="approve", reason=""):
    rig.run(getattr(rig.brake.approvals, how)(OPERATOR, name, reason))


def verdicts(rig):
    """Of each local call in the log: its tool, and what refused it."""
    local = [each for each in rig.events() if each.get("wake.call.local")]
    return [(each["gen_ai.tool.name"], each.get("wake.brake.halt_id")) for each in local]
