"""The CPU of `wake agents` and `wake origins` on a large fleet: the whole command, and the gateway's part."""

import asyncio
import resource
import tempfile

import psutil

from scripts.benchmarks.row import Row
from tests.support.brakes import Gateway, caller, tool
from tests.support.stack import Stack
from wake_gateway.runtime.home import create_home

ORIGINS_EACH = 3


async def populate(config, agents):
    async with Gateway(config, create=False) as gateway:
        for number in range(agents):
            who = caller(f"agent-{number}", subject=f"user-{number}")
            await gateway.denial(tool(who))
            for origin in range(ORIGINS_EACH):
                await gateway.read(who, f"fetch_{origin}")


def cpu_seconds(stack):
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime, sum(psutil.Process(stack.gateway.pid).cpu_times()[:2])


def rows(quick):
    agents = 5000
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(folder, collector=False, quiet=True)
        create_home(stack.config)
        asyncio.run(populate(stack.config, agents))
        with stack:
            for command, count in (("agents", agents), ("origins", agents * ORIGINS_EACH)):
                spent = []
                for _ in range(2 if quick else 7):
                    before, lines = cpu_seconds(stack), stack.wake(command).stdout.count("\n")
                    assert lines == count + 1
                    spent.append([after - earlier for after, earlier in zip(cpu_seconds(stack), before, strict=True)])
                own, served = min(spent, key=sum)
                yield Row(f"`wake {command}` on {agents:,} agents, {count:,} rows, CPU", own + served, "s", at_most=0.5)
                yield Row("  of which the gateway's", served, "s")
