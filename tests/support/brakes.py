"""A real brake with no proxy around it, and the callers and calls to put to it."""

import asyncio
import json
import secrets
import tempfile
import tomllib

from tests.support.ports import PATIENCE
from wake.schema.names import names_under
from wake_gateway.brake.brake import Brake
from wake_gateway.brake.control.commands import ControlService
from wake_gateway.brake.control.queries import ControlQueries
from wake_gateway.brake.policy.verdict import Call
from wake_gateway.brake.state import setup
from wake_gateway.brake.state.key import KEY_FILE
from wake_gateway.config.file import load_config
from wake_gateway.identity.caller import Caller

OPERATOR = "on-call"
SHARED_KEY = secrets.token_hex(32)


def caller(name, *earlier, subject=None, token=None, cut=False):
    """`earlier` are the actors before it, and `subject` is a user unless it has called as an agent."""
    agents = frozenset(each for actor in (name, *earlier) for each in names_under(actor))
    users = frozenset(names_under(subject) if subject else ()) - agents
    actors = (name, *earlier) if subject else ()
    fields = {"actors": actors, "subject": subject or name, "token_id": token, "chain_truncated": cut}
    return Caller(name=name, identity=name, under=agents | users, perhaps_users=users, **fields)


def _as_caller(who):
    return caller(who) if isinstance(who, str) else who


def tool(who, name="lookup", route="crm", **fields):
    return Call(_as_caller(who), route, f"/mcp/{route}", tool=name, **fields)


def message(who, receiver):
    return Call(_as_caller(who), receiver, f"/a2a/{receiver}", receiver=receiver, is_message=True)


def other(who, receiver=None):
    """A request that is neither a tool call nor a message."""
    return Call(_as_caller(who), receiver or "crm", "/other", receiver=receiver)


class Exchange:
    def __init__(self, who, receiver=None):
        self.caller, self.receiver, self.denials = _as_caller(who), receiver, []

    def cut(self, denial):
        self.denials.append(denial)


def configure(folder, text="", url=None, lease="60s"):
    folder.mkdir(exist_ok=True)
    shared = f'\n[state]\nurl = "{url}"\nlease = "{lease}"\n' if url else ""
    (folder / "wake.toml").write_text(text + shared)
    return load_config(folder / "wake.toml")


class Gateway:
    """`async with Gateway(config)` starts a brake on a state that it makes if need be."""

    def __init__(self, config, *, create=True):
        if create:
            setup.create(config)
        if config.state.url and not (config.home / "keys").exists():
            (key := config.home / KEY_FILE).parent.mkdir(parents=True, exist_ok=True)
            key.write_text(SHARED_KEY)
        self.config, self.events = config, []

    async def __aenter__(self):
        self.brake = Brake(self.config, self.events.append)
        self.control, self.queries = ControlService(self.brake), ControlQueries(self.brake)
        try:
            await self.brake.start()
        except BaseException:
            self.brake.store.close()
            raise
        return self

    async def __aexit__(self, *_):
        await self.brake.stop()

    async def restart(self):
        await self.__aexit__()
        await self.__aenter__()

    async def halt(self, *agents, **options):
        return await self.control.halt(OPERATOR, agents, **{"force": True} | options)

    async def charter(self, text, **options):
        return await self.control.put_charter(OPERATOR, tomllib.loads(text), **options)

    async def denial(self, *calls):
        return (await admit(self.brake, calls)).denial

    async def cause(self, *calls):
        denial = await self.denial(*calls)
        return denial and denial.causes[0]

    async def why(self, *calls):
        denial = await self.denial(*calls)
        return denial and denial.details["why"]

    async def read(self, who, name, route="web"):
        await settled(self.brake.add_origin(_as_caller(who), route, f"tool:{name}"))

    async def send(self, who, receiver):
        await settled(self.brake.propagate_origins(_as_caller(who), receiver, receiver))

    async def hear(self, who, sender):
        await settled(self.brake.add_origin(_as_caller(who), sender, f"agent:{sender}", sender))

    async def record_success(self, call, task=None):
        await settled(self.brake.record_success(call, completed_task=task))

    def open(self, who, receiver=None):
        exchange = Exchange(who, receiver)
        self.brake.track(exchange)
        return exchange

    def changes(self):
        return [(each.attributes["wake.brake.action"], json.loads(each.payload)) for each in self.events]


async def admit(brake, calls):
    """Both steps of admission, as an exchange takes them."""
    for call in calls:
        brake.screen(call.caller, call.receiver)
    verdict = await brake.evaluate(calls)
    committed = verdict if verdict.denial else await brake.commit(calls)
    return committed if committed.denial else verdict


async def settled(future):
    if future is not None:
        await asyncio.wrap_future(future)


async def eventually(condition):
    """The first true value of `condition`, which may be async."""
    async with asyncio.timeout(PATIENCE):
        while not (value := await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.01)
    return value


def lose_state(home):
    """In one step, since a running gateway may make a file there while the folder is being emptied."""
    (home / "state").rename(tempfile.mkdtemp(prefix="lost-", dir=home.parent))
